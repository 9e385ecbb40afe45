"""Resolve image paths in lists and annotations that are stale or come from another machine."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from unicodedata import normalize
from urllib.parse import unquote

from darknet_py.errors import DarknetError

from .datafile import IMAGE_SUFFIXES

_SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(?:(train(?:ing|val)?)|(val(?:id|idation)?|dev)|(test(?:ing)?))(?:set|data)?(?![a-z])"
)


def find_split_in_path(path: str) -> str | None:
    """Return train, valid or test, by the last component of `path` that mentions exactly one of them."""
    for part in reversed(_split_path(path)):
        if len(groups := {match.lastindex or 0 for match in _SPLIT_PATTERN.finditer(part)}) == 1:
            return ("train", "valid", "test")[groups.pop() - 1]
    return None


def parse_split_name(name: str) -> str | None:
    """Return the split if all of `name` denotes one, as `val` or `train2017` but not `field_test`."""
    return find_split_in_path(name) if _SPLIT_PATTERN.fullmatch(name.lower().rstrip("0123456789")) else None


class ImagePathResolver:
    """Resolve paths among known image names, ignoring case, so that none can lead to any other file."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_stem: dict[str, set[str]] = defaultdict(set)
        self._by_key: dict[tuple[str, object], set[str]] = defaultdict(set)
        for name in names:
            self._by_stem[_get_stem(name)].add(name)
        for stem, candidates in self._by_stem.items():
            for name in candidates if len(candidates) > 1 else ():
                *directories, basename = _split_path(name)
                keys = (name, basename, find_split_in_path("/".join(directories)), *directories)
                for key in (*keys, *_list_suffixes(("/", *directories))):
                    self._by_key[stem, key].add(name)

    def find_image(self, name: str, referencing_file: str = "") -> str | None:
        """Return the image that `name` in `referencing_file` refers to. Its suffix may be missing."""
        if _get_stem(name) not in self._by_stem:
            name = unquote(name)  # Label Studio writes URLs
        stem, candidates = _get_stem(name), self.get_same_stem_images(name)
        if len(candidates) > 1:
            (*directories, basename), referencing_directories = _split_path(name), _split_path(referencing_file)[:-1]
            # In descending reliability: whole paths, their suffixes, the split, single directories.
            path_suffixes = _list_suffixes(("/", *directories)) if directories else []
            paths = (("/", *referencing_directories, *directories), *path_suffixes, ("/", *referencing_directories))
            components = sorted(
                (*directories, *referencing_directories),
                key=lambda component: len(self._by_key.get((stem, component), ())),
            )
            split = find_split_in_path(referencing_file) or ""
            for key in (name, *paths, split, *components, basename, "jpegimages", "images"):
                candidates = candidates & self._by_key.get((stem, key), set()) or candidates
        if len(candidates) > 1:
            message = f"could mean the image {' or '.join(sorted(candidates)[:3])}"
            raise DarknetError(message, referencing_file or name, hint="rename or remove one of them")
        return next(iter(candidates), None)

    def get_same_stem_images(self, name: str) -> set[str]:
        """Return the images with the stem of `name`, in any directory."""
        return self._by_stem.get(_get_stem(name), set())

    def find_labeled_image(self, label: str) -> str | None:
        """Return the image of a label file: `a.txt`, `a.jpg.txt` and `a.xml.txt` may all go with `a.jpg`."""
        label_stem = os.path.splitext(os.path.basename(label))[0]
        stems = label_stem, re.sub(r"(?i)\.(xml|json|txt)$", "", label_stem), strip_upload_hash(label_stem)
        for stem in dict.fromkeys(stems):
            # The added suffix prevents a dot in the stem from being parsed as a suffix.
            if image := self.find_image(f"{stem}.jfif", label) or self.find_image(stem, label):
                return image
        return None


def strip_upload_hash(name: str) -> str:
    """Remove the eight hexadecimal digits that Label Studio prepends to each uploaded file's name."""
    return re.sub(r"(?<![^/\\])[0-9a-f]{8}(?:-|__)(?=[^/\\]*$)", "", name)


def _list_suffixes(parts: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [parts[start:] for start in range(len(parts))]


def _split_path(name: str) -> tuple[str, ...]:
    return tuple(part for part in re.split(r"[/\\]", normalize("NFC", name).casefold()) if part not in ("", ".", ".."))


def _get_stem(name: str) -> str:
    basename = normalize("NFC", name).replace("\\", "/").rpartition("/")[2].casefold()
    stem, suffix = os.path.splitext(basename)
    return stem if suffix in IMAGE_SUFFIXES else basename
