"""Load ground-truth boxes from Darknet label files or a COCO annotation file."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from darknet_py.data.annotations import Annotation, align_annotations
from darknet_py.data.datafile import DataFile
from darknet_py.data.formats.coco import CocoFile
from darknet_py.data.labels import read_all_labels, read_difficult_boxes
from darknet_py.data.merge import normalize_class_name
from darknet_py.data.path_resolver import ImagePathResolver
from darknet_py.errors import DarknetError, raise_combined_errors
from darknet_py.ops.boxes import cxcywh_to_xyxy
from darknet_py.ops.image_io import read_image_size
from darknet_py.types import PathLike, Size

logger = logging.getLogger(__name__)


class GroundTruth(NamedTuple):
    """The ground-truth boxes of one image."""

    xyxy: np.ndarray  # (n, 4) in an image of `size`
    class_id: np.ndarray  # (n,)
    ignored: np.ndarray  # (n,) difficult, or a crowd
    area: np.ndarray  # (n,) NaN where only the box is known
    size: Size = (1, 1)

    def scale_boxes(self, size: Size) -> np.ndarray:
        """Return the (n, 4) xyxy boxes scaled to an image of `size` (width, height)."""
        return self.xyxy * np.tile(np.divide(size, self.size), 2)


def load_label_ground_truth(data: DataFile, split: str, images: Sequence[Path], class_count: int) -> list[GroundTruth]:
    """Load each image's label file, and its difficult boxes if the .data file lists them for `split`."""
    labels = read_all_labels(images, class_count)
    key = "difficult" if split == "valid" else f"difficult_{split}"
    difficult_labels = (
        read_difficult_boxes(data.resolve_file(key), len(images), class_count)
        if data.has_key(key)
        else [image_labels[:0] for image_labels in labels]
    )
    return list(map(make_ground_truth, labels, difficult_labels))


def make_ground_truth(boxes: np.ndarray, ignored_boxes: np.ndarray) -> GroundTruth:
    """Build one image's ground truth from (n, 5) label rows."""
    rows = np.vstack((boxes, ignored_boxes))
    ignored = np.arange(len(rows)) >= len(boxes)
    return GroundTruth(cxcywh_to_xyxy(rows), rows[:, 4].astype(int), ignored, np.full(len(rows), np.nan))


def load_coco_ground_truth(
    coco: CocoFile, path: PathLike, images: Sequence[Path], names: Sequence[str]
) -> list[GroundTruth]:
    """Load each image's boxes from a COCO file, omitting the categories that `names` lacks."""
    if not coco.has_annotations:
        raise DarknetError("has no annotations", path, hint="`detector valid` writes results to upload")
    category_to_class = map_categories_to_classes(coco, path, names)
    ground_truths = []
    for annotation in align_annotations(
        find_image_annotations(coco, path, images), images, [read_image_size(image) for image in images]
    ):
        boxes = [box for box in annotation.boxes if box.name in category_to_class]
        ground_truths.append(
            GroundTruth(
                np.array([box.xyxy for box in boxes], float).reshape(-1, 4),
                np.array([category_to_class[box.name] for box in boxes], int),
                np.array([box.ignored for box in boxes], bool),
                np.array([box.area for box in boxes], float),
                annotation.size,
            )
        )
    return ground_truths


def find_image_annotations(coco: CocoFile, path: PathLike, images: Sequence[Path]) -> list[Annotation]:
    """Return each image's entry in the COCO file, matched by file name."""
    entries = {entry.file_name: entry for entry in coco.images}
    if len(entries) < len(coco.images):
        duplicate_name = next(entry.file_name for entry in coco.images if entries[entry.file_name] is not entry)
        raise DarknetError(f"lists the image {duplicate_name} twice", path, hint="merge the two entries")
    resolver, errors = ImagePathResolver(entries), []
    matched_images: dict[str, Path] = {}
    for image in images:
        # A project of `init` links to the images under other names.
        name = resolver.find_image(str(image)) or resolver.find_image(os.path.realpath(image))
        if name is None:
            errors.append(DarknetError(f"is not among the images of {path}", image))
        elif name in matched_images:
            errors.append(DarknetError(f"and {matched_images[name]} are the same image in {path}", image))
        else:
            matched_images[name] = image
    raise_combined_errors(errors)
    return [entries[name] for name in matched_images]


def map_categories_to_classes(coco: CocoFile, path: PathLike, names: Sequence[str]) -> dict[str, int]:
    """Map category names to class ids: by name, or else by position if no matching name contradicts that."""
    name_to_class_id = {normalize_class_name(name): class_id for class_id, name in enumerate(names)}
    name_to_class_id |= {name: class_id for class_id, name in enumerate(names)}
    category_to_class = {
        category: name_to_class_id.get(category, name_to_class_id.get(normalize_class_name(category), -1))
        for category in coco.categories
    }
    matched = {name: class_id for name, class_id in category_to_class.items() if class_id >= 0}
    if len(matched) == len(category_to_class):
        return matched
    if len(set(matched.values())) == len(names):
        logger.warning(f"{path}: {len(category_to_class) - len(matched)} categories that the model lacks are left out")
        return matched
    positional_mapping = {name: class_id for class_id, name in enumerate(coco.categories)}
    unmatched_category = next(name for name in category_to_class if name not in matched)
    if len(positional_mapping) == len(names) and matched.items() <= positional_mapping.items():
        assigned_name = names[positional_mapping[unmatched_category]]
        logger.warning(
            f"{path}: categories are matched to classes in order, such as {unmatched_category} to {assigned_name}"
        )
        return positional_mapping
    hint = "give the classes the categories' names, in the .names file"
    raise DarknetError(f"the model has no class for the category {unmatched_category!r}", path, hint=hint)
