"""Represent pixel boxes from XML and JSON labels, and align them with the upright image."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from darknet_py.errors import DarknetError, raise_combined_errors
from darknet_py.ops.image_io import read_image_header
from darknet_py.types import Size
from darknet_py.utils.messages import truncate_repr

BoxXyxy = tuple[float, float, float, float]
ReferenceSize = Literal["stated", "actual"]
MAX_EXTENT = 1.05  # times the image size; a box that extends further refers to another size


class AnnotatedBox(NamedTuple):
    """One object of an annotation, in pixels."""

    name: str  # of the class
    xyxy: BoxXyxy
    ignored: bool = False  # difficult, or a crowd: neither a true positive nor a false negative
    area: float | None = None  # of the segmentation, which determines COCO's small, medium and large


@dataclass(frozen=True)
class Annotation:
    """One image's record in a label file."""

    source: Path
    file_name: str  # untrusted: only ever compared with the names of files that exist
    size: Size  # as stated in the label file; 0 if it is missing
    boxes: list[AnnotatedBox]
    id: int | str = 0
    is_exif_oriented: bool = False  # the tool annotates the EXIF-oriented image, whatever size it states


def parse_number(value: Any, field_name: str) -> float:
    """Parse a finite number, which may be a string with a decimal comma."""
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) < 1e15:
        cause = "is missing" if value is None else f"is {truncate_repr(str(value))}, not a number"
        raise DarknetError(f"{field_name} {cause}")
    return result


def parse_flag(value: Any, field_name: str) -> bool:
    """Parse a boolean that may be text or a number. A missing value is false."""
    text = str(value).strip().lower()
    return text not in ("", "none", "false", "no", "unspecified") and (
        text in ("true", "yes") or bool(parse_number(value, field_name))
    )


def compute_enclosing_box(x1: float, y1: float, x2: float, y2: float, degrees: float = 0) -> BoxXyxy:
    """Return the xyxy box around two corners in any order, after rotating them by `degrees` about their center."""
    width, height = abs(x2 - x1), abs(y2 - y1)
    if not degrees:
        return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    width, height = width * cos + height * sin, width * sin + height * cos
    return (x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2


def align_annotations(
    annotations: Sequence[Annotation],
    images: Sequence[Path],
    actual_sizes: Sequence[Size],
    sizes: ReferenceSize | None = None,
) -> list[Annotation]:
    """Convert `annotations` to pixels of their EXIF-oriented `images`, whose sizes are `actual_sizes`.

    If the stated size differs, either the image was resized after labeling or the tool wrote a wrong size.
    The boxes of all images with the same two sizes usually show which; otherwise `sizes` must specify it.
    """
    aligned = _apply_exif_orientation(annotations, images, actual_sizes, sizes)
    mismatches = defaultdict(list)
    for index, (annotation, size) in enumerate(zip(aligned, actual_sizes)):
        if annotation.boxes and min(annotation.size) > 0 and annotation.size != size:
            mismatches[annotation.size, size].append(index)
    errors = []
    for (stated_size, size), indices in mismatches.items():
        reference_size = sizes or _infer_reference_size(
            [box for i in indices for box in aligned[i].boxes], stated_size, size
        )
        if reference_size == "stated":
            for index in indices:
                aligned[index] = _scale_boxes(aligned[index], size)
        elif reference_size is None:
            count_suffix = f" (and {len(indices) - 1:,} more like it)" if len(indices) > 1 else ""
            message = f"gives the size {stated_size[0]} x {stated_size[1]}, but {images[indices[0]]} is "
            hint = "correct it, or give init --sizes stated (resized after labelling) or --sizes actual"
            source = aligned[indices[0]].source
            errors.append(DarknetError(f"{message}{size[0]} x {size[1]}{count_suffix}", source, hint=hint))
    max_coordinates = [max(box.xyxy) for annotation in annotations for box in annotation.boxes]
    if max_coordinates and 0 < max(max_coordinates) <= MAX_EXTENT:
        hint = "multiply them by the image's width and height"
        errors.append(DarknetError("has boxes in fractions, not pixels", annotations[0].source, hint=hint))
    raise_combined_errors(errors)
    return [replace(annotation, size=size) for annotation, size in zip(aligned, actual_sizes)]


def _are_within_size(boxes: Sequence[AnnotatedBox], size: Size) -> bool:
    return all(box.xyxy[2] <= MAX_EXTENT * size[0] and box.xyxy[3] <= MAX_EXTENT * size[1] for box in boxes)


def _infer_reference_size(boxes: Sequence[AnnotatedBox], stated_size: Size, actual_size: Size) -> ReferenceSize | None:
    """Return the size that `boxes` refer to, or None if it is ambiguous."""
    in_stated, in_actual = _are_within_size(boxes, stated_size), _are_within_size(boxes, actual_size)
    if in_actual and (not in_stated or max(abs(a - b) for a, b in zip(stated_size, actual_size)) <= 1):
        return "actual"
    # Swapped width and height mean that the image was rotated after labeling, in an unknown direction.
    return "stated" if in_stated and not in_actual and stated_size != actual_size[::-1] else None


def _scale_boxes(annotation: Annotation, size: Size) -> Annotation:
    scale_x, scale_y = size[0] / annotation.size[0], size[1] / annotation.size[1]
    boxes = [
        AnnotatedBox(
            name, (x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y), ignored, area and area * scale_x * scale_y
        )
        for name, (x1, y1, x2, y2), ignored, area in annotation.boxes
    ]
    return replace(annotation, boxes=boxes, size=size)


def _apply_exif_orientation(
    annotations: Sequence[Annotation], images: Sequence[Path], actual_sizes: Sequence[Size], sizes: ReferenceSize | None
) -> list[Annotation]:
    """Apply the EXIF rotation to the boxes of annotations whose width and height are swapped.

    If any such box fits only the upright image, the tool drew on upright images, and no box is rotated.
    """
    aligned, rotated = list(annotations), {}
    for index, (annotation, size) in enumerate(zip(annotations, actual_sizes)):
        if annotation.boxes and annotation.size != size and annotation.size == size[::-1]:
            orientation = read_image_header(images[index]).orientation
            if orientation > 4:
                rotated[index] = orientation, _infer_reference_size(annotation.boxes, annotation.size, size)
    any_upright = any(evidence == "actual" for _, evidence in rotated.values())
    for index, (orientation, _) in rotated.items():
        annotation, size = annotations[index], actual_sizes[index]
        upright = sizes == "actual" if sizes else annotation.is_exif_oriented or any_upright
        if upright and _are_within_size(annotation.boxes, size):
            aligned[index] = replace(annotation, size=size)
        else:
            aligned[index] = _rotate_boxes(annotation, orientation, size)
    return aligned


def _rotate_boxes(annotation: Annotation, orientation: int, actual_size: Size) -> Annotation:
    def rotate_point(x: float, y: float) -> tuple[float, float]:
        return actual_size[0] - y if orientation in (6, 7) else y, actual_size[1] - x if orientation in (7, 8) else x

    boxes = [
        box._replace(xyxy=compute_enclosing_box(*rotate_point(*box.xyxy[:2]), *rotate_point(*box.xyxy[2:])))
        for box in annotation.boxes
    ]
    return replace(annotation, boxes=boxes, size=actual_size)
