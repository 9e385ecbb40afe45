"""Darknet's data files: .data, .names and image lists."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from darknet_py.cfg.sections import Section, parse_sections
from darknet_py.errors import DarknetError, raise_combined_errors
from darknet_py.layout import BACKUP_NAME, ProjectLayout
from darknet_py.types import PathLike
from darknet_py.utils import limits
from darknet_py.utils.files import iterate_lines, read_text
from darknet_py.utils.messages import suggest_closest_match
from darknet_py.utils.paths import get_search_directories, get_spellings, resolve_path

logger = logging.getLogger(__name__)
_KNOWN_KEYS = (
    "classes train valid test names labels backup results eval map top leaves difficult difficult_test "
    "saveweights savelast"
)
_IMAGENET_NAME_COUNTS = 21_842, 1000  # lines in Darknet's list, and the prefix that its classifiers use
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".jfif", ".avif")


@dataclass(frozen=True)
class DataFile:
    """A .data file. Its paths are resolved on access, so unused keys may be stale."""

    section: Section

    @property
    def path(self) -> Path:
        return self.section.path

    def has_key(self, key: str) -> bool:
        """Return whether `key` has a non-empty value."""
        return bool(self.section.get_text(key))

    def resolve_file(self, key: str) -> Path:
        """Return the existing file that `key` names, or raise DarknetError."""
        if not self.has_key(key):
            similar_key = next((other for other in self.section.entries if suggest_closest_match(other, [key])), None)
            hint = (
                f"is {similar_key} misspelt?"
                if similar_key and similar_key != key
                else f"add a line such as {key} = {key}.txt"
            )
            if similar_key != key and similar_key in _KNOWN_KEYS.split():
                hint = f"did you mean {similar_key}?"
            raise DarknetError(f"has no {key} entry", self.path, hint=hint)
        full_value, stripped_value, _ = self._parse_path_value(key)
        if full_value != stripped_value:
            with suppress(DarknetError):
                return resolve_path(full_value, self.path, directories=self._search_directories)
        return resolve_path(stripped_value, self.path, self.section.entries[key].line, self._search_directories)

    def read_images(self, key: str) -> list[Path]:
        """Read the image list that `key` names. As in C, a missing valid list defaults to the train list."""
        if key == "valid" and not any(suggest_closest_match(other, [key]) for other in self.section.entries):
            logger.warning(f"{self.path}: has no valid list, so the score is of the training images")
            key = "train"
        return read_image_list(self.resolve_file(key))

    def read_names(self, class_count: int | None = None) -> list[str] | None:
        """Read the class names, or return None if there is no `names` entry."""
        return read_names(self.resolve_file("names"), class_count) if self.has_key("names") else None

    def read_classifier_names(self, class_count: int) -> list[str]:
        """Read a classifier's class names, which default to its labels."""
        return read_names(self.resolve_file("names" if self.has_key("names") else "labels"), class_count)

    def resolve_directory(self, key: str) -> Path:
        """Return the `backup` or `results` directory, which need not exist.

        It is beside the .data file if it exists there, and otherwise, as in C, in the working directory.
        A project's `backup` is always inside the project, where later projects search for it.
        """
        full_value, stripped_value, comment = self._parse_path_value(key)
        project = ProjectLayout.from_file(self.path)
        if key == "backup" and full_value == BACKUP_NAME and project.image_directory.is_dir():
            return project.backup.directory
        if (
            full_value == stripped_value
            or re.match(r"#[0-9]", comment)
            or os.path.isdir(self._locate_directory(full_value))
        ):
            return self._locate_directory(full_value or key)
        if os.path.isdir(self._locate_directory(stripped_value)):
            return self._locate_directory(stripped_value)
        message = f"{key} could be the directory {full_value!r}, or {stripped_value!r} with a comment"
        raise self.section.make_error(message, key, "put the path in double quotes")

    def resolve_output_directory(self, key: str) -> Path:
        """Return the `backup` or `results` directory to write to, whose parent must exist.

        A missing parent is most often a drive that is not mounted, and files written there would be lost.
        """
        directory = self.resolve_directory(key)
        if not os.path.isdir(directory.parent):
            hint = "mount the drive, correct the path, or create that directory"
            raise self.section.make_error(f"has {key}={directory}, but {directory.parent} does not exist", key, hint)
        return directory

    def _locate_directory(self, name: str) -> Path:
        """Return the spelling of a directory that exists, or else one whose parent does."""
        paths = [Path(spelling) for spelling in reversed(get_spellings(name)) if "\\" not in spelling] or [Path(name)]
        paths.sort(key=lambda path: -len(path.parts))  # `runs\(old)` is in `runs`, if that exists
        existing = (base / path for path in paths for base in (self.path.parent, Path()) if os.path.isdir(base / path))
        return next(existing, None) or next((path for path in paths if os.path.isdir(path.parent)), paths[0])

    def _parse_path_value(self, key: str) -> tuple[str, str, str]:
        """Return the value of `key` with and without a possible trailing comment, and that comment."""
        text = self.section.entries[key].text.strip() if key in self.section.entries else ""
        if quoted := re.match(r'"([^"]*)"(?![/\\])', text):
            return quoted[1], quoted[1], ""
        stripped_value = self.section.get_text(key)
        full_value = re.sub(r"\s+[#;]\s[^/\\]*$", "", text) if stripped_value else ""
        return full_value, stripped_value, full_value[len(stripped_value) :].strip()

    @cached_property
    def _search_directories(self) -> list[str]:
        keys = ("train", "valid", "test", "names", "labels")
        return get_search_directories(self.path, [name for key in keys for name in self._parse_path_value(key)[:2]])


def read_data_file(path: PathLike) -> DataFile:
    """Parse a .data file, and warn about unknown or repeated keys."""
    if os.path.isdir(path):
        raise DarknetError("is a directory", path, hint="name the .data file in it, or make one with `init`")
    (section,) = parse_sections(read_text(path, limits.MAX_CFG_BYTES), Path(path), implicit="data")
    if "[net]" in section.entries:
        raise DarknetError("is a cfg, not a .data file", path, hint="the order is DATA CFG WEIGHTS")
    section.ignore_keys(*_KNOWN_KEYS.split())
    section.log_warnings()
    return DataFile(section)


def read_names(path: PathLike, class_count: int | None = None) -> list[str]:
    """Read one class name per line. Raise if `class_count` is given and differs from the number of names."""
    text = read_text(path, limits.MAX_TEXT_BYTES)
    if undecodable := re.search("[\udc80-\udcff]", text):
        line = text.count("\n", 0, undecodable.start()) + 1
        raise DarknetError("is not UTF-8 text", path, line, "save it as UTF-8 (in Notepad: Save As, Encoding)")
    lines = list(iterate_lines(text))
    if (len(lines), class_count) == _IMAGENET_NAME_COUNTS:
        lines = lines[:class_count]
    for position, (line_number, _) in enumerate(lines, 1):
        if line_number != position:
            hint = "C counts it as a class, which shifts the names after it; remove it or name that class"
            raise DarknetError("is a blank line among the names", path, position, hint)
    if class_count is not None and len(lines) != class_count:
        message = f"has {len(lines)} names, but the network has {class_count} classes"
        hint = "give one name a line, for each class"
        if len(lines) == class_count + 1 and "background" in lines[0][1].lower():
            hint = "remove the first, since Darknet has no class for the background"
        raise DarknetError(message, path, hint=hint)
    return [name for _, name in lines]


def read_image_list(path: PathLike) -> list[Path]:
    """Return the images that a list file names, one a line. All that are missing are reported together."""
    images, errors = resolve_listed_images(Path(path))
    raise_combined_errors(errors)
    return images


def resolve_listed_images(path: Path) -> tuple[list[Path], list[DarknetError]]:
    """Return the images of a list file that exist, and an error for each that does not."""
    lines = list(iterate_lines(read_text(path, limits.MAX_TEXT_BYTES)))
    if not lines:
        raise DarknetError("lists no images", path, hint="give one image path a line")
    directories, images, errors = get_search_directories(path, (line for _, line in lines)), [], []
    for line_number, line in lines:
        try:
            images.append(resolve_path(line, path, line_number, directories))
        except DarknetError as error:
            errors.append(error)
    return images, errors
