"""A classifier's labels: each image's class is the line of the `labels` file that occurs in its path."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from darknet_py.errors import DarknetError, map_collecting_errors
from darknet_py.types import PathLike
from darknet_py.utils.messages import truncate_repr

from .datafile import DataFile, read_names
from .path_resolver import parse_split_name


def read_class_ids(data: DataFile, images: Sequence[PathLike], class_count: int) -> np.ndarray:
    """Return (N,) int64 class ids. All images without exactly one class are reported together."""
    return np.array(map_collecting_errors(make_class_resolver(data, class_count), images), np.int64)


def make_class_resolver(data: DataFile, class_count: int) -> Callable[[PathLike], int]:
    """Return a function that maps an image's path to its class id.

    C searches the whole path, so `bobcat/` and `/education/` both count as `cat`. Here a parent directory named
    for a class has priority, then the path component nearest to the image that contains a label. The directory of
    a split has the lowest priority, since a class may be called `train` too.
    """
    path = data.resolve_file("labels")
    class_ids: dict[str, int] = {}
    for class_id, line in enumerate(read_names(path, class_count)):
        if class_ids.setdefault(line.strip("/\\"), class_id) != class_id:
            raise DarknetError(
                f"{truncate_repr(line)} is given twice", path, class_id + 1, "give each class a unique label"
            )
    lengths = {len(label) for label in class_ids}

    @cache
    def is_split_directory(directory: Path) -> bool:
        """Return whether `directory` is named like a split and has no sibling that is another class."""
        siblings = (directory.parent / label for label in class_ids if not parse_split_name(label))
        return bool(parse_split_name(directory.name)) and not any(map(os.path.isdir, siblings))

    def resolve_class(image: PathLike) -> int:
        image_path = Path(os.path.abspath(image))
        parts = ["" if is_split_directory(parent) else parent.name for parent in reversed(image_path.parents)]
        labels = _find_labels([*parts, image_path.name], class_ids, lengths)
        labels = labels or _find_labels(image_path.parts, class_ids, lengths)
        if len(labels) != 1:
            cause = f"fits the labels {' and '.join(labels)}" if labels else f"has no label of {path} in it"
            hint = "put each image in a directory that is named for its class"
            raise DarknetError(f"the path {cause}", image, hint=hint)
        return class_ids[labels[0]]

    return resolve_class


def _find_labels(parts: Sequence[str], class_ids: dict[str, int], lengths: set[int]) -> list[str]:
    """Return the labels in the last matching component of `parts`, preferring delimited tokens to substrings."""
    if parts[-2] in class_ids:
        return [parts[-2]]
    for level, part in enumerate([os.path.splitext(parts[-1])[0], *parts[-2::-1]]):
        substrings = {part[start : start + n] for n in lengths for start in range(len(part))} & class_ids.keys()
        tokens = {label for label in substrings if re.search(rf"(?<![^\W_]){re.escape(label)}(?![^\W_])", part)}
        if labels := tokens or (substrings if level < 2 else None):
            return sorted(
                label
                for label in labels
                if not any(label != other_label and label in other_label for other_label in labels)
            )
    return []
