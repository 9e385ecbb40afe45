"""A classifier's images, as `train/cat/1.jpg`, `cat/train/1.jpg` or `cat/1.jpg`."""

import os
from pathlib import Path

from darknet_py.data.accounting import LoadReport
from darknet_py.data.dataset import AnnotatedDataset, LoadOptions, Sample
from darknet_py.data.index import DatasetIndex
from darknet_py.data.path_resolver import find_split_in_path
from darknet_py.data.selection import select_samples

from .common import map_class_ids

_RESERVED_NAMES = ("train", "val", "valid", "validation", "test", "images", "jpegimages")


def detect(index: DatasetIndex) -> bool:
    """Return whether the directory has images in subdirectories."""
    return any("/" in image for image in index.images)


def load(index: DatasetIndex, options: LoadOptions) -> AnnotatedDataset | None:
    """Load each image with the class that its directory names. Return None if no directory names a class."""
    if not (labels := _label_directories(index)):
        return None
    names, report = options.names or sorted({name for name, _ in labels.values()}), LoadReport()
    class_ids = map_class_ids(names, {name: index.root / directory for directory, (name, _) in labels.items()})
    samples = {
        image: Sample(index.root / image, label[1] or "train", class_id=class_ids[label[0]])
        for image in index.images
        if (label := labels.get(os.path.dirname(image)))
    }
    return AnnotatedDataset(
        select_samples(index, samples, names, "skip", report, is_subset=True), names, "folders", report
    )


def _label_directories(index: DatasetIndex) -> dict[str, tuple[str, str | None]]:
    """Map each directory that holds a class's images to its class name and split."""
    directories = {os.path.dirname(image) for image in index.images} - {""}
    # A directory called `train` is a class only among other classes, as in CIFAR-100.
    class_directories = {path for path in directories if os.path.basename(path).lower() not in _RESERVED_NAMES}
    parents = {os.path.dirname(path) for path in class_directories}
    ancestors = {parent.as_posix() for path in class_directories for parent in Path(path).parents}
    labels = {}
    for directory in directories:
        parent, name = os.path.split(directory)
        if parent in parents:
            labels[directory] = name, index.get_split(parent)
        elif parent and parent not in ancestors and os.path.basename(parent).lower() not in _RESERVED_NAMES[1:]:
            labels[directory] = (
                os.path.basename(parent),
                find_split_in_path(name) or index.get_split(os.path.dirname(parent)),
            )
    return labels
