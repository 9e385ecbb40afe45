"""Locate and parse Darknet's text label files."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from darknet_py.errors import DarknetError, map_collecting_errors, raise_combined_errors
from darknet_py.types import PathLike
from darknet_py.utils import limits
from darknet_py.utils.files import iterate_lines, read_text
from darknet_py.utils.messages import truncate_repr
from darknet_py.utils.paths import get_search_directories

from .accounting import ChangeReason, LoadReport

CENTER_TOLERANCE = 0.01  # maximum distance of a box's center outside the image, as a fraction of the image size
EMPTY_BOX = ChangeReason(
    "boxes", "have no area inside their image and are dropped", "loss", "check the unit and order of the coordinates"
)
CLIPPED_BOX = ChangeReason(
    "boxes",
    "extend past the image and are clipped",
    "loss",
    "the coordinates may follow another convention: text labels hold center x, center y, width and height, "
    "VOC two corners, and COCO left, top, width and height",
    dropped=False,
)
MAX_OVERHANG = 0.02  # fraction of the image size by which a box may pass the edge without counting as repaired
LabelRow = tuple[float, float, float, float, float]
ExtraColumns = Literal["polygons", "keypoints"] | None  # what an Ultralytics set's longer rows hold
_IMAGE_DIRECTORY = re.compile(r"JPEGImages|[iI]mages|\braw\b")


def get_label_path_candidates(image: PathLike) -> list[str]:
    """List the possible label paths: beside `image` (AlexeyAB), or under `labels` for `images` (pjreddie)."""
    directory, name = os.path.split(os.path.splitext(os.path.abspath(image))[0] + ".txt")
    matches = list(_IMAGE_DIRECTORY.finditer(directory))
    label_directories = [f"{directory[: match.start()]}labels{directory[match.end() :]}" for match in reversed(matches)]
    return [os.path.join(parent, name) for parent in (directory, *label_directories)]


def has_label_file(image: PathLike) -> bool:
    """Return whether `image` has a label file where Darknet looks for one."""
    return any(map(os.path.isfile, get_label_path_candidates(image)))


def find_label_path(image: PathLike) -> Path:
    """Return the image's label file. Raise if there is none, or if several differ."""
    candidates = get_label_path_candidates(image)
    existing = [path for path in candidates if os.path.isfile(path)]
    if not existing:
        hint = f"tried {', '.join(candidates)}. An empty file there marks a background image"
        raise DarknetError("has no label file", image, hint=hint)
    if len(existing) > 1 and len({tuple(read_text(path, limits.MAX_LABEL_BYTES).split()) for path in existing}) > 1:
        raise DarknetError(f"has label files that differ: {' and '.join(existing)}", image, hint="keep one")
    return Path(existing[0])


def read_labels(
    path: PathLike, class_count: int, extra_columns: ExtraColumns = None, report: LoadReport | None = None
) -> np.ndarray:
    """Read a label file as (N, 5) float32 rows: center x, center y, width, height in image fractions, and class."""
    boxes, errors = check_labels(path, class_count, extra_columns, report or LoadReport())
    raise_combined_errors(errors[:1])
    return boxes


def check_labels(
    path: PathLike, class_count: int, extra_columns: ExtraColumns, report: LoadReport
) -> tuple[np.ndarray, list[DarknetError]]:
    """Return the clipped boxes of the valid lines, and an error for each invalid line."""
    rows, errors = [], []
    for line_number, line in iterate_lines(read_text(path, limits.MAX_LABEL_BYTES)):
        try:
            for x, y, width, height, class_id in _parse_line(line, class_count, extra_columns):
                if box := clip_box(x, y, width, height, f"{path}:{line_number}", report):
                    rows.append((*box, class_id))
        except DarknetError as error:
            errors.append(DarknetError(error.message, path, line_number, error.hint))
    return np.array(rows, np.float32).reshape(-1, 5), errors


def clip_box(
    x: float, y: float, width: float, height: float, location: str, report: LoadReport
) -> tuple[float, float, float, float] | None:
    """Count a normalized cxcywh box in `report` and clip it to the image. Return None if no area remains."""
    report.seen["boxes"] += 1
    left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    overhang = max(-left, -top, right - 1, bottom - 1)
    left, top, right, bottom = max(left, 0), max(top, 0), min(right, 1), min(bottom, 1)
    if min(right - left, bottom - top) <= 1e-9:
        report.record(EMPTY_BOX, [location])
        return None
    if overhang > MAX_OVERHANG:
        report.record(CLIPPED_BOX, [location])
    return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top


def read_all_labels(images: Sequence[PathLike], class_count: int) -> list[np.ndarray]:
    """Read each image's boxes. All missing or invalid label files are reported in one error."""
    report = LoadReport()
    labels = map_collecting_errors(lambda image: read_labels(find_label_path(image), class_count, None, report), images)
    report.log_warnings()
    return labels


def read_difficult_boxes(path: Path, image_count: int, class_count: int) -> list[np.ndarray]:
    """Read each image's difficult boxes. As in C, they are the labels of the path on the same line of `path`."""
    lines = [line.replace("\\", "/") for _, line in iterate_lines(read_text(path, limits.MAX_TEXT_BYTES))]
    if len(lines) != image_count:
        raise DarknetError(f"has {len(lines):,} lines for {image_count:,} images", path, hint="give one for each")
    directories, image_paths = get_search_directories(path, (f"{os.path.splitext(line)[0]}.txt" for line in lines)), []
    for line in lines:
        candidates = [os.path.join(directory, line) for directory in directories]
        image_paths.append(next(filter(has_label_file, candidates), line))
    return read_all_labels(image_paths, class_count)


def _parse_line(line: str, class_count: int, extra_columns: ExtraColumns) -> list[LabelRow]:
    fields = line.replace(",", ".").split()  # decimal commas
    field_count = len(fields)
    # C reads five numbers at a time and ignores line breaks.
    has_complete_boxes = field_count % 5 == 0 and all(field.isdecimal() for field in fields[5::5])
    is_polygon = extra_columns == "polygons" and field_count > 5 and field_count % 2 == 1
    if not (has_complete_boxes or is_polygon or (extra_columns == "keypoints" and field_count > 5)) or ", " in line:
        raise DarknetError(f"{truncate_repr(line)} is not `class x y width height`", hint=_get_column_hint(line))
    try:
        values = [float(field) for field in fields]
    except ValueError:
        hint = "write five numbers; the class is its line in the .names file, counted from 0"
        raise DarknetError(f"{truncate_repr(line)} has text where a number belongs", hint=hint) from None
    if not math.isfinite(sum(values)):
        raise DarknetError(f"{truncate_repr(line)} has a value that is not finite")
    if extra_columns is None and field_count > 5 and field_count % 2 == 1 and max(values[1:]) <= 1:
        hint = f"write one box on each line. {_get_column_hint(line)}"
        raise DarknetError(f"{truncate_repr(line)} could be {field_count // 5} boxes or one polygon", hint=hint)
    if is_polygon:
        (left, *_, right), (top, *_, bottom) = sorted(values[1::2]), sorted(values[2::2])
        values = [values[0], (left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
    elif extra_columns == "keypoints":
        values = values[:5]
    return [_validate_box(line, class_count, *values[start : start + 5]) for start in range(0, len(values), 5)]


def _validate_box(
    line: str, class_count: int, class_id: float, x: float, y: float, width: float, height: float
) -> LabelRow:
    if min(width, height) < 0:
        raise DarknetError(f"{truncate_repr(line)} has a negative size")
    if not (class_id.is_integer() and 0 <= class_id < class_count):
        hint = f"with classes={class_count} it must be an integer from 0 to {class_count - 1}"
        raise DarknetError(f"class {class_id:g} does not exist", hint=hint)
    if max(x, y, width, height) > 2:
        hint = "divide x and width by the image's width, and y and height by its height"
        raise DarknetError(f"{truncate_repr(line)} seems to be in pixels", hint=hint)
    if min(x, y) < -CENTER_TOLERANCE or max(x, y) > 1 + CENTER_TOLERANCE:
        raise DarknetError(f"{truncate_repr(line)} has its center outside the image", hint="x and y run from 0 to 1")
    return x, y, width, height, class_id


def _get_column_hint(line: str) -> str:
    column_count = len(line.split())
    if column_count == 1 or ", " in line or ";" in line:
        return "separate the five values with spaces"
    if column_count == 6:
        return "remove the sixth column (a score or a track number?), or use a class number for a name"
    if column_count > 6:
        return "`init` makes boxes of polygons and keypoints, if it is given the set's Ultralytics YAML file"
    return "a value is missing"
