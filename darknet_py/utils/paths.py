"""Locating files: bundled, cached, below a directory, or referenced by another file."""

import filecmp
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from darknet_py.errors import DarknetError
from darknet_py.types import PathLike


def get_bundled_directory(name: str) -> Path:
    """Return the `cfg` or `weights` directory: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return (package / "bundled" if (package / "bundled").is_dir() else package.parent) / name


def get_cache_directory(name: str) -> Path:
    """Return the cache subdirectory `name`, such as `kernels` or `models`."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "darknet-py", name)


def get_file_identity(path: PathLike) -> tuple[int, int] | None:
    """Return the device and inode, which all links to a file share, or None if it does not exist."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _raise_error(error: OSError) -> None:
    raise error


def walk_files(
    top: str, onerror: Callable[[OSError], None] = _raise_error, skip: Callable[[str], bool] = lambda directory: False
) -> Iterator[str]:
    """Yield files recursively, except hidden ones and __MACOSX. A linked directory is visited once."""
    visited = set()
    for directory, children, names in os.walk(top, onerror=onerror, followlinks=True):
        if (real_path := os.path.realpath(directory)) in visited or (directory != top and skip(directory)):
            children.clear()
            continue
        visited.add(real_path)
        children[:] = sorted(child for child in children if not child.startswith((".", "__MACOSX")))
        yield from (os.path.join(directory, name) for name in sorted(names) if not name.startswith("."))


def resolve_path(
    name: str, referencing_file: Path, line: int | None = None, directories: Sequence[str] | None = None
) -> Path:
    """Resolve `name`, written in `referencing_file`, within `directories` (default: `get_search_directories`)."""
    directories = directories or get_search_directories(referencing_file, [name])
    candidate_paths = dict.fromkeys(
        os.path.join(directory, spelling) for directory in directories for spelling in get_spellings(name)
    )
    for candidate in candidate_paths:
        if os.path.isfile(candidate):
            return Path(candidate)
    if link := next(filter(os.path.islink, candidate_paths), None):
        hint = "restore the target, or run `init` again on the images where they are now"
        raise DarknetError(
            f"{link} is a link to {os.readlink(link)}, which does not exist", referencing_file, line, hint
        )
    tried = ", ".join(dict.fromkeys(map(os.path.abspath, candidate_paths)))
    raise DarknetError(f"cannot find {get_spellings(name)[0]}", referencing_file, line, f"tried {tried}")


def get_search_directories(referencing_file: Path, names: Iterable[str]) -> list[str]:
    """List the directories that the `names` in `referencing_file` may be relative to, in search order.

    These are the working directory, as in C, then the file's directory, then its parent, where C is started
    for a `cfg/my.data` that references `data/train.txt`. A working directory that has different files of the
    same names belongs to another dataset, and is not searched.
    """
    directory = os.path.dirname(referencing_file)
    local_directories = [directory, os.path.dirname(os.path.abspath(directory))]
    parent_directory, working_directory = Path(directory).resolve(), Path.cwd().resolve()
    if parent_directory == working_directory:
        return ["", local_directories[1]]
    is_descendant = parent_directory.is_relative_to(working_directory)
    directories = ["", *local_directories]
    for name in (spelling for written in names for spelling in get_spellings(written)):
        if os.path.isabs(name) or not os.path.isfile(name):
            continue
        local_path = next(
            filter(os.path.isfile, (os.path.join(local_directory, name) for local_directory in local_directories)), name
        )
        if os.path.samefile(name, local_path):
            continue
        if is_descendant and not filecmp.cmp(name, local_path, shallow=False):  # C, started here, would read the first
            message = f"{name} could mean {os.path.abspath(name)} or {os.path.abspath(local_path)}"
            raise DarknetError(message, referencing_file, hint="write the full path, or run from another directory")
        if not is_descendant:
            return local_directories
        directories = [*local_directories, ""]
    return directories


def get_spellings(name: str) -> list[str]:
    """List the paths that `name` may mean: as written, with Windows separators, and with shell quoting removed."""
    unquoted = re.sub(
        r"""\\([ ()\[\]&'!$,;])|(?<![^/])(["'])(.*?)\2(?![^/])""", lambda match: match[1] or match[3], name
    )
    name = name.strip('"')
    with_slashes = name.replace("\\ ", " ").replace("\\", "/")
    return [os.path.expanduser(path) for path in dict.fromkeys((name, with_slashes, unquoted))]
