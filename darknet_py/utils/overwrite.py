"""The check that an output replaces no input and no file of another type."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from darknet_py.errors import DarknetError
from darknet_py.types import PathLike


class FileType(NamedTuple):
    """A file type that an output may overwrite, with a predicate that recognizes it."""

    name: str  # for error messages, such as "an image"
    matches: Callable[[Path], bool]


def make_signature_matcher(name: str, pattern: bytes) -> FileType:
    """Return the file type whose first 4 kB match the regular expression `pattern`."""

    def matches(path: Path) -> bool:
        with open(path, "rb") as file:
            return bool(re.match(pattern, file.read(4096), re.DOTALL))

    return FileType(name, matches)


IMAGE_FILE_TYPE = make_signature_matcher(
    "an image",
    rb"\xff\xd8|\x89PNG|BM|II[*+]|MM\0[*+]|RIFF....WEBP|GIF8|P[1-7]\s|....ftypavi|....jP  |%PDF|(?=<).*<svg",
)
JSON_ARRAY_FILE_TYPE = make_signature_matcher("a JSON array of results", rb"\s*\[\s*([]{]|\Z)")


def check_overwrite(
    output: PathLike, inputs: Iterable[PathLike | None] = (), file_type: FileType | None = None
) -> None:
    """Raise if `output` would replace an input, through any path or link, or a file that is not of `file_type`."""
    if not os.path.isfile(output):
        return
    for path in inputs:
        if path is not None and os.path.exists(path) and os.path.samefile(output, path):
            raise DarknetError("is an input, and would be overwritten", output, hint="name another file")
    if not os.stat(output).st_mode & 0o222:  # a rename would replace it all the same
        raise DarknetError("is write-protected", output, hint="name another file")
    if file_type and os.path.getsize(output) and not file_type.matches(Path(output)):
        message = f"would be overwritten, but it is not {file_type.name}"
        raise DarknetError(message, output, hint="name another file, or remove this one")
