"""CreateML JSON, as LabelImg writes it for each image and Roboflow for each split."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from darknet_py.data.accounting import LoadReport
from darknet_py.data.annotations import AnnotatedBox, Annotation, compute_enclosing_box, parse_number
from darknet_py.data.dataset import AnnotatedDataset, LoadOptions, Sample, make_placeholder_names
from darknet_py.data.index import DatasetIndex
from darknet_py.data.selection import record_orphan_files, select_samples
from darknet_py.errors import DarknetError
from darknet_py.utils import limits
from darknet_py.utils.files import read_text
from darknet_py.utils.overwrite import make_signature_matcher

from .common import build_samples

_CREATEML_FILE = make_signature_matcher(
    "CreateML JSON", rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"image"\s*:\s*"[^{]*"annotations"\s*:\s*\['
)


def detect(index: DatasetIndex) -> bool:
    """Return whether the directory has a CreateML file."""
    return any(_find_files(index))


def load(index: DatasetIndex, options: LoadOptions) -> AnnotatedDataset | None:
    """Load the directory's CreateML files. Return None if they name none of its images."""
    report = LoadReport()
    samples, names = add_samples(index, {}, options.names or [], options, report)
    if not samples:
        return None
    return AnnotatedDataset(
        select_samples(index, samples, names, options.unlabelled, report), names, "createml", report
    )


def add_samples(
    index: DatasetIndex, samples: Mapping[str, Sample], names: list[str], options: LoadOptions, report: LoadReport
) -> tuple[dict[str, Sample], list[str]]:
    """Extend `samples` and `names` with the other images that CreateML files label. LabelImg mixes its formats."""
    if names and names == make_placeholder_names(len(names)):  # class ids without names cannot be matched
        return dict(samples), names
    pairs, orphans = [], []
    for name in _find_files(index):
        annotations = _read_annotations(index.root / name)
        # In a file for one image, the stated name goes stale when both files are renamed.
        paired_image = index.resolver.find_labeled_image(name) if len(annotations) == 1 else None
        images = [paired_image or index.resolver.find_image(annotation.file_name, name) for annotation in annotations]
        pairs += [(image, entry) for image, entry in zip(images, annotations) if image and image not in samples]
        orphans += [index.root / name] * images.count(None)
    record_orphan_files(orphans, report)
    report.seen["label files"] += len({annotation.source for _, annotation in pairs})
    used_names = {box.name for _, annotation in pairs for box in annotation.boxes}
    names = options.names or [*names, *sorted(used_names.difference(names))]
    return {**samples, **build_samples(index, pairs, names, options.sizes, report)}, names


def _find_files(index: DatasetIndex) -> Iterator[str]:
    return (name for name in index.files[".json"] if _CREATEML_FILE.matches(index.root / name))


def _read_annotations(path: Path) -> list[Annotation]:
    text = read_text(path, limits.MAX_TEXT_BYTES)
    try:
        return [
            Annotation(path, str(entry["image"]), (0, 0), list(map(_parse_box, entry["annotations"])))
            for entry in json.loads(text)
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DarknetError(f"is not valid CreateML JSON: {cause}", path, hint="export it again") from None


def _parse_box(entry: dict[str, Any]) -> AnnotatedBox:
    """Parse one annotation, whose coordinates are its center and size in pixels."""
    x, y, width, height = (parse_number(entry["coordinates"][key], key) for key in ("x", "y", "width", "height"))
    return AnnotatedBox(
        " ".join(entry["label"].split()),
        compute_enclosing_box(x - width / 2, y - height / 2, x + width / 2, y + height / 2),
    )
