"""Load a data set with the reader for its format, and check that everything in it is accounted for."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import get_args

from darknet_py.errors import DarknetError, raise_combined_errors
from darknet_py.layout import ProjectLayout
from darknet_py.utils.limits import check_fractions
from darknet_py.utils.overwrite import make_signature_matcher

from .accounting import MAX_LOSS_FRACTION
from .annotations import ReferenceSize
from .datafile import read_data_file
from .dataset import AnnotatedDataset, DatasetFormat, LoadOptions
from .dataset import UnlabeledPolicy as UnlabeledPolicy
from .formats import coco, createml, darknet, image_directory, ultralytics, voc
from .index import UNSUPPORTED_SUFFIXES, DatasetIndex, is_darkmark_cache_list, scan_directory
from .selection import list_label_candidates
from .yaml_file import read_yaml

logger = logging.getLogger(__name__)
# Each module has detect(index) and load(index, options). The first that finds labels for an image is used.
_READERS = {
    None: (voc, coco, ultralytics, darknet, createml),
    "voc": (voc,),
    "coco": (coco,),
    "darknet": (ultralytics, darknet),
    "createml": (createml,),
    "folders": (image_directory,),
}
_DATA_FILE = make_signature_matcher("a .data file", rb"(\xef\xbb\xbf|.*\n)?\s*(train|valid)\s*=")
_CVAT_FILE = make_signature_matcher("CVAT's XML", rb".*<annotations>")


def load_dataset(
    path: Path,
    classifier: bool,
    names: list[str] | None = None,
    format: DatasetFormat | None = None,
    unlabelled: UnlabeledPolicy = "error",
    sizes: ReferenceSize | None = None,
    max_loss: float = MAX_LOSS_FRACTION,
) -> AnnotatedDataset:
    """Load a data set, and log how many images, label files and boxes were seen, kept and dropped.

    Args:
        path: A directory, or a .data, COCO or Ultralytics YAML file.
        classifier: Whether to read a class for each image instead of boxes.
        names: All class names; for text labels, in the order of their ids.
        format: The labels to read. By default, the first format that is found.
        unlabelled: What to do with an image that has no labels.
        sizes: Which image size pixel boxes refer to, where the stated and the actual size differ.
        max_loss: The fraction of the images, label files or boxes that may be lost or repaired.

    Returns:
        The data set. A sample's split is None where the data set declares none.

    Raises:
        DarknetError: If the data set is invalid or ambiguous, or loses more than `max_loss`.
    """
    for value, literal in (
        (format or "voc", DatasetFormat),
        (unlabelled, UnlabeledPolicy),
        (sizes or "actual", ReferenceSize),
    ):
        if value not in get_args(literal):
            raise DarknetError(f"{value!r} is not one of {', '.join(get_args(literal))}")
    if format and (format == "folders") != classifier:
        raise DarknetError(f"the format {format} does not suit a {'classifier' if classifier else 'detector'}")
    check_fractions(max_loss=max_loss)
    dataset = _load_path(path, "folders" if classifier else format, LoadOptions(names, unlabelled, sizes))
    samples, report = dataset.samples, dataset.report
    report.check_balance(
        {
            "images": len(samples),
            "label files": len({sample.label_file for sample in samples} - {None}),
            "boxes": sum(sample.box_count for sample in samples),
        }
    )
    logger.info(f"{path}: {report.format_totals()}")
    raise_combined_errors(report.find_errors(max_loss))
    return replace(dataset, names_requested=bool(names))


def is_dataset_path(path: Path) -> bool:
    """Return whether `path` is a directory or a COCO or Ultralytics file, as opposed to a .data file."""
    return path.is_dir() or path.suffix.lower() in (".json", ".yaml", ".yml")


def _load_path(path: Path, format: DatasetFormat | None, options: LoadOptions) -> AnnotatedDataset:
    if project := ProjectLayout.find(path):
        path = project.data_path
    if path.is_dir():
        return _load_directory(scan_directory(path), format, options)
    suffix, directory = path.suffix.lower(), Path(os.path.abspath(path)).parent
    if suffix == ".json" and format != "folders":
        return coco.load_file(path, options)
    if suffix in (".yaml", ".yml") and format != "folders":
        if (yaml := read_yaml(path)).entries:
            return ultralytics.load_yaml_file(yaml, options)
        index = scan_directory(directory)
        index.files.update({".yaml": [path.name], ".yml": [], ".data": []})
        return _load_directory(index, "darknet", options)
    if suffix != ".data" and not _DATA_FILE.matches(path):
        hint = "give a directory (unpack an archive first), or a .data, COCO .json or Ultralytics .yaml file"
        raise DarknetError("is not a data set", path, hint=hint)
    if format in ("voc", "coco", "createml"):
        raise DarknetError(f"has text labels, not {format}", path, hint="name the images' directory")
    data = read_data_file(path)
    if not project and data.has_key("train") and is_darkmark_cache_list(data.resolve_file("train")):
        return _load_directory(scan_directory(directory), "darknet", options)
    return darknet.load_data_file(data, options, format == "folders")


def _load_directory(index: DatasetIndex, format: DatasetFormat | None, options: LoadOptions) -> AnnotatedDataset:
    for reader in _READERS[format]:
        if reader.detect(index) and (dataset := reader.load(index, options)):
            return dataset
    raise _explain_missing_labels(index, format)


def _explain_missing_labels(index: DatasetIndex, format: DatasetFormat | None) -> DarknetError:
    """Return the error for a directory in which no reader found a labeled image."""
    if not index.images and index.drawn_count:
        hint = "run `detect --labels` again into a new directory, which also saves clean images"
        return DarknetError("holds only images with the boxes drawn in", index.root, hint=hint)
    if not index.images:
        suffixes = ", ".join(suffix for suffix in UNSUPPORTED_SUFFIXES if index.files[suffix])
        hint = (
            f"convert its {suffixes} files to JPEG or PNG" if suffixes else "name the directory with images and labels"
        )
        return DarknetError("holds no images", index.root, hint=hint)
    hint = "export the labels as YOLO text, Pascal VOC XML or COCO JSON"
    candidates = list_label_candidates(index)
    unread = (
        name for name in candidates if index.resolver.find_labeled_image(name) or _CVAT_FILE.matches(index.root / name)
    )
    if format == "folders":
        hint = "a classifier needs one directory for each class"
    elif name := next(unread, None):
        hint = f"{name} is in a format that is not read{f' with --format {format}' if format else ''}; {hint}"
    elif candidates and not candidates[0].lower().endswith(".json"):
        hint = f"a label file has its image's name, but no image is named like {candidates[0]}"
    return DarknetError(f"has {len(index.images):,} images, but no labels for them", index.root, hint=hint)
