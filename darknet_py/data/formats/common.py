"""Steps that several formats share: reading files with progress, and turning pixel boxes into samples."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from darknet_py.data.accounting import LoadReport
from darknet_py.data.annotations import Annotation, ReferenceSize, align_annotations
from darknet_py.data.dataset import Sample
from darknet_py.data.index import DatasetIndex
from darknet_py.data.labels import clip_box
from darknet_py.data.selection import UNUSED_FILE
from darknet_py.errors import DarknetError, map_collecting_errors, raise_combined_errors
from darknet_py.ops.boxes import xyxy_to_cxcywh
from darknet_py.ops.image_io import read_image_size
from darknet_py.utils.messages import suggest_closest_match, truncate_repr
from darknet_py.utils.progress import create_progress_bar


def read_files[T, R](read: Callable[[T], R], items: Iterable[T], title: str) -> list[R]:
    """Apply `read` to each item under a progress bar, and raise all errors together."""
    return map_collecting_errors(read, create_progress_bar(items, title, unit="file"))


def map_class_ids(names: Sequence[str], used: Mapping[str, Path]) -> dict[str, int]:
    """Map `names` to their indices. Raise for each class of `used`, given with its source, that they lack."""
    class_ids = {name: class_id for class_id, name in enumerate(names)}
    raise_combined_errors(
        [
            DarknetError(
                f"has the class {truncate_repr(name)}, which --names lacks",
                path,
                hint=suggest_closest_match(name, names),
            )
            for name, path in used.items()
            if name not in class_ids
        ]
    )
    return class_ids


def build_samples(
    index: DatasetIndex,
    pairs: Sequence[tuple[str, Annotation]],
    names: list[str],
    sizes: ReferenceSize | None,
    report: LoadReport,
) -> dict[str, Sample]:
    """Convert (image name, annotation) pairs to samples with normalized boxes on the upright image."""
    annotations: dict[str, Annotation] = {}
    for image, annotation in pairs:
        if (first := annotations.setdefault(image, annotation)).boxes != annotation.boxes:
            message = f"has annotations that differ, in {first.source} and {annotation.source}"
            raise DarknetError(message, index.root / image, hint="keep one")
    used_files = {annotation.source for annotation in annotations.values()}
    report.record(UNUSED_FILE, {annotation.source for _, annotation in pairs} - used_files)
    class_ids = map_class_ids(names, {box.name: entry.source for entry in annotations.values() for box in entry.boxes})
    paths = [index.root / image for image in annotations]
    aligned = align_annotations(
        list(annotations.values()), paths, read_files(read_image_size, paths, "reading images"), sizes
    )
    samples = {}
    for image, path, annotation in zip(annotations, paths, aligned):
        xyxy = np.array([box.xyxy for box in annotation.boxes], float).reshape(-1, 4) / (annotation.size * 2)
        rows = []
        for box, (x, y, width, height) in zip(annotation.boxes, xyxy_to_cxcywh(xyxy).tolist()):
            if clipped := clip_box(x, y, width, height, f"{annotation.source} ({image})", report):
                rows.append((*clipped, class_ids[box.name], box.ignored))
        table = np.array(rows, np.float32).reshape(-1, 6)
        ignored = table[:, 5] == 1
        samples[image] = Sample(path, None, table[~ignored, :5], table[ignored, :5], label_file=annotation.source)
    return samples
