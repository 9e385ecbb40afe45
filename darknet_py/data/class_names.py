"""Decide which file names the class ids of a directory's text labels."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from darknet_py.errors import DarknetError
from darknet_py.utils.messages import truncate_repr

from .datafile import DataFile, read_names
from .dataset import make_placeholder_names
from .index import DatasetIndex, get_basename
from .merge import find_misplaced_class

CLASSES_FILE = "classes.txt"
NAME_FILE_NAMES = (CLASSES_FILE, "labels.txt", "_darknet.labels")
NameLists = dict[Path, list[str]]  # class names by the file that has them


def read_declared_names(index: DatasetIndex) -> NameLists:
    """Read the class names that the root directory's .data and YAML files declare."""
    declared = {}
    for data in (data for data in index.data_files if data.has_key("names")):
        try:
            paths = [data.resolve_file("names")]
        except DarknetError:  # the path is from another machine
            basename = get_basename(data.section.get_text("names"))
            files = index.files[os.path.splitext(basename)[1]]
            paths = [index.root / name for name in files if get_basename(name) == basename]
        for path in paths:
            declared[path] = read_names(path)
            check_class_count(data, declared[path])
    if index.yaml and index.yaml.names != make_placeholder_names(len(index.yaml.names)):
        declared[index.yaml.path] = index.yaml.names
    return declared


def check_class_count(data: DataFile, names: list[str]) -> None:
    """Raise if the `classes` of `data` is not the length of `names`."""
    if data.section.get_int("classes", len(names)) != len(names):
        message = f"has classes={data.section.get_value('classes')}, but there are {len(names)} names"
        raise data.section.make_error(message, "classes", "correct one of them, or each class may get the wrong name")


def add_local_names(declared: NameLists, root: Path, directory: Path, label_files: Collection[Path]) -> NameLists:
    """Return `declared`, and each classes.txt from `directory` up to `root` that extends or contradicts it."""
    name_lists, root = dict(declared), Path(os.path.abspath(root))
    parents = [parent for parent in Path(os.path.abspath(directory)).parents if parent.is_relative_to(root)]
    for path in (parent / CLASSES_FILE for parent in (directory, *parents)):
        if path.is_file() and path not in label_files:
            names = read_names(path)
            # A list that only spells or translates the names differently does not renumber anything.
            if all(names[: len(other)] == other or find_misplaced_class(names, other) for other in declared.values()):
                name_lists[path] = names
    return name_lists


def find_name_lists(index: DatasetIndex, pairs: Mapping[str, str]) -> dict[Path, NameLists]:
    """Map each directory of the label files in `pairs` to the name lists that may number its classes.

    A declaration comes first, then the files beside the labels or their images. Failing both, the files in the
    nearest parent directory compete with those that belong to no labels.
    """
    image_directories = {(index.root / name).parent: (index.root / image).parent for name, image in pairs.items()}
    if declared := read_declared_names(index):
        label_files = {index.root / name for name in pairs}
        return {path: add_local_names(declared, index.root, path, label_files) for path in image_directories}
    files = _list_name_files(index)
    claimed_directories = {
        parent for pair in image_directories.items() for path in pair for parent in (path, *path.parents)
    }
    unclaimed_files = [path for path in files if path.parent not in claimed_directories]
    name_lists = {}
    for directory, image_directory in image_directories.items():
        sibling_files = [path for path in files if path.parent in (directory, image_directory)]
        ancestor_files = ([path for path in files if path.parent == parent] for parent in directory.parents)
        name_lists[directory] = _read_name_files(
            index, sibling_files or next(filter(None, ancestor_files), []) + unclaimed_files or files
        )
    return name_lists


def choose_names(name_lists: NameLists, requested: list[str] | None, directory: Path) -> list[str] | None:
    """Return the longest of `name_lists` if the others are its prefixes. Otherwise `requested` must choose."""
    paths = {tuple(" ".join(name.split()) for name in names): path for path, names in name_lists.items()}
    longest = max(paths, key=len, default=())
    if conflicting := next((names for names in paths if names != longest[: len(names)]), None):
        if requested:
            return requested
        message = f"has class names that differ, in {paths[longest]} and {paths[conflicting]}"
        hint = "remove the file that these labels were not written with, or give the other as --names"
        raise DarknetError(message, directory, hint=hint)
    return name_lists[paths[longest]] if paths else None


def unify_names(name_lists: Iterable[list[str]], requested: list[str] | None, root: Path) -> list[str] | None:
    """Return one list whose positions fit all of `name_lists`, or None if their classes must be matched by name."""
    name_lists = list(name_lists)
    longest = max(name_lists, key=len, default=[])
    if any(names != longest[: len(names)] for names in name_lists):
        return None
    if requested and (name := find_misplaced_class(longest, requested)):
        message = f"numbers its classes in another order than --names, starting with {truncate_repr(name)}"
        raise DarknetError(message, root, hint="leave --names out; --classes sets the project's order")
    return requested or longest


def find_class_order(index: DatasetIndex, used_names: Collection[str]) -> list[str]:
    """Order `used_names` as the directory's names file does if it has them all, or else alphabetically."""
    ordered = []
    with suppress(DarknetError):  # the labels have their own names, so these files decide nothing else
        name_lists = read_declared_names(index) or _read_name_files(index, _list_name_files(index))
        ordered = [
            name for name in dict.fromkeys(choose_names(name_lists, None, index.root) or ()) if name in used_names
        ]
    return ordered if len(ordered) == len(used_names) else sorted(used_names)


def _list_name_files(index: DatasetIndex) -> list[Path]:
    texts = (name for name in index.files[".txt"] + index.files[".labels"] if get_basename(name) in NAME_FILE_NAMES)
    return [index.root / name for name in (*index.files[".names"], *texts) if not index.is_label_file(name)]


def _read_name_files(index: DatasetIndex, paths: list[Path]) -> NameLists:
    """Read `paths`, except a .names file that contradicts a declared class count, and labels.txt beside a .names."""
    counts = {data.section.get_int("classes", 0) for data in index.data_files if data.has_key("classes")}
    if any(path.suffix.lower() == ".names" for path in paths):
        paths = [path for path in paths if path.suffix.lower() == ".names" or path.name.lower() == CLASSES_FILE]
    name_lists = {path: read_names(path) for path in paths}
    return {
        path: names
        for path, names in name_lists.items()
        if path.suffix.lower() != ".names" or not counts or len(names) in counts
    }
