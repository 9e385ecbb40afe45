"""Index a data set's directory: its files, image lists and declared split."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from darknet_py.data.manifest import OutputManifest
from darknet_py.errors import DarknetError, map_collecting_errors
from darknet_py.layout import ProjectLayout
from darknet_py.utils import limits
from darknet_py.utils.files import iterate_lines, read_text
from darknet_py.utils.messages import truncate_repr
from darknet_py.utils.paths import walk_files

from .datafile import IMAGE_SUFFIXES, DataFile, read_data_file
from .dataset import SPLITS
from .labels import get_label_path_candidates
from .path_resolver import ImagePathResolver, find_split_in_path, parse_split_name
from .splits.assign import resolve_split_conflict
from .yaml_file import DataYaml, is_data_yaml, read_yaml

logger = logging.getLogger(__name__)
DARKMARK_CACHE = "darkmark_image_cache"  # DarkMark's resized copies, tiles and crops of the originals
UNSUPPORTED_SUFFIXES = (".jp2", ".j2k", ".jxl", ".heic", ".heif", ".dng", ".mpo", ".pfm", ".exr", ".dcm", ".gif")
_LIST_NAME = re.compile(r"(?:[0-9]{4}_)?(?:train|trainval|val|valid|validation|test)(?:[0-9]{4})?\.(?:txt|list)")


@dataclass(frozen=True)
class DatasetIndex:
    """The files below `root`. Their names are relative to it, with forward slashes."""

    root: Path
    files: dict[str, list[str]]  # by lower-case suffix
    drawn_count: int = 0  # images that `detect` drew on, which are not among the files

    @cached_property
    def images(self) -> list[str]:
        return sorted(name for suffix in IMAGE_SUFFIXES for name in self.files[suffix])

    @cached_property
    def resolver(self) -> ImagePathResolver:
        return ImagePathResolver(self.images)

    @cached_property
    def yaml(self) -> DataYaml | None:
        """The Ultralytics file in the root directory."""
        paths = [self.root / name for name in self.files[".yaml"] + self.files[".yml"] if "/" not in name]
        files = [read_yaml(path) for path in paths if is_data_yaml(path)]
        files = [file for file in files if file.entries] or files  # a model's file may have names too
        self._check_agreement({file.path.name: (file.names, file.entries) for file in files})
        return files[0] if files else None

    @cached_property
    def data_files(self) -> list[DataFile]:
        """The .data files in the root directory."""
        return [read_data_file(self.root / name) for name in self.files[".data"] if "/" not in name]

    @cached_property
    def declared_splits(self) -> dict[str, list[str]]:
        """Each split's lists or directories, as a .data or YAML file in the root directory declares them."""
        declarations = {
            data.path.name: {key: [get_basename(data.section.get_text(key))] for key in SPLITS if data.has_key(key)}
            for data in self.data_files
        }
        self._check_agreement(declarations)
        return next(iter(declarations.values()), self.yaml.entries if self.yaml else {})

    @cached_property
    def list_splits(self) -> dict[str, str]:
        """The split of each image list."""
        basenames = {name: get_basename(name) for name in self.files[".txt"] + self.files[".list"]}
        declared = {get_basename(value): split for split in SPLITS for value in self.declared_splits.get(split, ())}
        lists = {
            name: find_split_in_path(basename) or "train"
            for name, basename in basenames.items()
            if _LIST_NAME.fullmatch(basename)
        }
        if {"train.txt", "val.txt"} <= {basenames[name] for name in lists}:
            lists = {name: split for name, split in lists.items() if basenames[name] != "trainval.txt"}
        lists |= {name: declared[basename] for name, basename in basenames.items() if basename in declared}
        # VOC's lists for its other tasks have the same names, and an image may be called test.jpg.
        main_lists = {name: split for name, split in lists.items() if "imagesets/main/" in name.lower()}
        return main_lists or {name: split for name, split in lists.items() if not self.is_label_file(name)}

    def read_listed_splits(self) -> dict[str, set[str]]:
        """Map each image that a list names to its splits. Lists of DarkMark's cache say nothing of the originals."""
        splits: dict[str, set[str]] = defaultdict(set)
        if not any(is_darkmark_cache_list(self.root / name) for name in self.list_splits):
            for name, split in self.list_splits.items():
                for image in self.resolve_list(name):
                    splits[image].add(split)
        return splits

    def resolve_list(self, name: str) -> list[str]:
        """Return the images that the list `name` refers to, although its paths may be stale."""

        def resolve_line(entry: tuple[int, str]) -> str:
            if image := self.resolver.find_image(entry[1].strip('"'), name):
                return image
            message = f"no image in {self.root} is {truncate_repr(entry[1])}"
            raise DarknetError(message, self.root / name, entry[0], "add it, or remove the line")

        return map_collecting_errors(resolve_line, iterate_lines(read_text(self.root / name, limits.MAX_TEXT_BYTES)))

    def get_split(self, directory: str, class_names: Collection[str] = ()) -> str | None:
        """Return the split of `directory`: as declared, else where the tree branches into splits, else by its name."""
        for split in SPLITS:
            for value in self.declared_splits.get(split, ()):
                if (path := value.replace("\\", "/").strip("./")) and f"/{path}/" in f"/{directory}/":
                    return split
        parts, casefolded_names = directory.split("/"), {name.casefold() for name in class_names}
        unclaimed = ["" if part.casefold() in casefolded_names else part for part in parts]
        for depth, part in enumerate(parts):
            if parse_split_name(part) and len(self._child_splits[tuple(parts[:depth])]) > 1:
                return resolve_split_conflict({parse_split_name(name) for name in (part, *unclaimed[depth:])})
        return find_split_in_path("/".join(unclaimed))

    def pair_label_files(self, files: Iterable[str], get_stated_image: Callable[[str], str]) -> dict[str, str]:
        """Map each of `files` that has an image to it, by the file's name or else the name that it states."""
        pairs = {}
        for name in files:
            if image := self.resolver.find_labeled_image(name) or self.resolver.find_image(
                get_stated_image(name), name
            ):
                pairs[name] = image
        # Where a file's image is gone, an image with its stem in another split or directory is a different one.
        directories = {name: (os.path.dirname(name), os.path.dirname(image)) for name, image in pairs.items()}
        shared_directories = {
            directory for directory, image_directory in directories.values() if directory == image_directory
        }
        valid_pairs = {
            pair
            for pair in set(directories.values())
            if pair[0] == pair[1]
            or not (pair[0] in shared_directories or len(set(map(self.get_split, pair)) - {None}) > 1)
        }
        return {name: image for name, image in pairs.items() if directories[name] in valid_pairs}

    def is_label_file(self, name: str) -> bool:
        """Return whether Darknet would read the file `name` as an image's labels."""
        path, images = os.path.abspath(self.root / name), self.resolver.get_same_stem_images(f"{Path(name).stem}.jpg")
        return any(path in get_label_path_candidates(self.root / image) for image in images)

    @cached_property
    def _child_splits(self) -> dict[tuple[str, ...], set[str]]:
        """The splits that each directory's subdirectories are named for."""
        splits = defaultdict(set)
        for directory in {os.path.dirname(image) for image in self.images}:
            parts = tuple(directory.split("/"))
            for depth, part in enumerate(parts):
                if split := parse_split_name(part):
                    splits[parts[:depth]].add(split)
        return splits

    def _check_agreement(self, files: Mapping[str, object]) -> None:
        if any(content != next(iter(files.values())) for content in files.values()):
            message = f"has several data sets, in {' and '.join(files)}"
            raise DarknetError(message, self.root, hint="name one of these files in place of the directory")


def scan_directory(root: Path) -> DatasetIndex:
    """Index the files below `root`."""
    files, drawn_images = defaultdict(list), list[str]()
    for path in _find_files(root, drawn_images):
        name = path.removeprefix(os.path.join(root, "")).replace(os.sep, "/")
        files[os.path.splitext(name)[1].lower()].append(name)
    return DatasetIndex(root, files, len(drawn_images))


def is_darkmark_cache_list(path: Path) -> bool:
    """Return whether the image list `path` names files in a DarkMark cache, and is not itself inside one."""
    return DARKMARK_CACHE not in os.path.abspath(path) and DARKMARK_CACHE in read_text(path, limits.MAX_TEXT_BYTES)


def get_basename(path: str) -> str:
    """Return the lower-case last component of a path that may be quoted or come from another system."""
    return path.strip('"').replace("\\", "/").rpartition("/")[2].lower()


def _find_files(root: Path, drawn_images: list[str]) -> Iterator[str]:
    """Yield the files below `root`, except generated ones. Images that `detect` drew on go into `drawn_images`."""
    generated_paths: set[str] = set()

    def read_manifest(directory: str) -> OutputManifest:
        manifest = OutputManifest(directory)
        generated_paths.update(os.path.abspath(os.path.join(directory, name)) for name in manifest.list_drawn_images())
        return manifest

    def should_skip(directory: str) -> bool:
        name = os.path.basename(directory)
        if read_manifest(directory).list_labeled_images() and not find_split_in_path(name):
            logger.warning(f"{directory}: a model's labels are left out; to add them, name it as a second set")
            return True
        return name == DARKMARK_CACHE or bool(ProjectLayout.find(Path(directory)))

    for directory in (root, *Path(os.path.abspath(root)).parents):
        read_manifest(os.fspath(directory))
    for path in walk_files(os.fspath(root), skip=should_skip):
        if generated_paths and os.path.abspath(path) in generated_paths:
            drawn_images.append(path)
        else:
            yield path
