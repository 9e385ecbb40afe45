"""Merge data sets by class name, and rename, join or drop classes."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from unicodedata import normalize

import numpy as np

from darknet_py.errors import DarknetError, raise_combined_errors
from darknet_py.utils.messages import suggest_closest_match, truncate_repr
from darknet_py.utils.shell import split_class_list

from .accounting import MAX_LOSS_FRACTION, ChangeReason, LoadReport
from .dataset import AnnotatedDataset, Sample
from .splits.assign import resolve_split_conflict
from .splits.duplicates import compute_digest

logger = logging.getLogger(__name__)
# Darknet's coco.names uses the VOC names of these classes.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


ERASED_BOX = ChangeReason(
    "boxes",
    "are erased by a later data set that lists their class but has no box of it",
    "loss",
    "if that class was not labeled there, name the later data set first",
)


def normalize_class_name(name: str) -> str:
    """Remove case, whitespace and dashes from `name`, and replace a VOC synonym with COCO's name."""
    normalized = re.sub(r"[\s_-]", "", normalize("NFKC", name).casefold())
    return _SYNONYMS.get(normalized, normalized)


def find_misplaced_class(names: Sequence[str], other_names: Sequence[str]) -> str | None:
    """Return the first of `names` that has another index in `other_names`."""
    normalized = [normalize_class_name(name) for name in other_names]
    known_names = set(normalized)
    for name, other in zip_longest(names, normalized[: len(names)]):
        if normalize_class_name(name) in known_names and normalize_class_name(name) != other:
            return name
    return None


def find_spelling_conflicts(names: Sequence[str], distinct: Sequence[Collection[str]] = ()) -> list[DarknetError]:
    """Return an error for each second spelling of a class, unless both spellings are in one of `distinct`."""
    spellings, errors = dict[str, str](), []
    for name in names:
        other = spellings.setdefault(normalize_class_name(name), name)
        # The case of a single character is its meaning.
        if (
            other != name
            and len(normalize_class_name(name)) > 1
            and not any({name, other} <= set(group) for group in distinct)
        ):
            hint = f"`init --rename '{name}={other}'` joins them; to keep both, list both in --names or --classes"
            errors.append(DarknetError(f"{other!r} and {name!r} could be one class or two", hint=hint))
    return errors


def merge_datasets(
    datasets: Sequence[AnnotatedDataset],
    rename: Mapping[str, str],
    keep: Sequence[str] | None,
    known_names: Collection[str],
    max_loss: float = MAX_LOSS_FRACTION,
) -> AnnotatedDataset:
    """Merge data sets by class name. For an image in several, the last that labels a class gives its boxes.

    Args:
        datasets: The data sets, in ascending priority.
        rename: New class names by old name.
        keep: The classes to keep after renaming, in order, or None for all.
        known_names: The model's classes, which `rename` and `keep` may name too.
        max_loss: The fraction of boxes that data sets without any box of their class may erase.
    """
    names = _select_names(datasets, rename, keep, known_names)
    class_ids = {name: class_id for class_id, name in enumerate(names)}
    samples: list[Sample] = []
    indices_by_digest: dict[bytes, list[int]] = defaultdict(list)
    report = LoadReport()
    for dataset in datasets:
        id_map = np.array([class_ids.get(rename.get(name, name), -1) for name in dataset.names], int)
        complete_names = set(dataset.names if dataset.complete_names is None else dataset.complete_names)
        complete_ids = id_map[[name in complete_names for name in dataset.names]] if dataset.names else id_map
        renumbered = _renumber_samples(dataset, id_map)
        absent_ids = np.setdiff1d(complete_ids, _list_class_ids(renumbered))
        earlier_count, updated_images = len(samples), []
        for sample in renumbered:
            indices = indices_by_digest[compute_digest(sample.image)] if len(datasets) > 1 else []
            if indices and indices[0] < earlier_count:
                for index in indices:
                    old_sample = samples[index]
                    report.seen["boxes"] += old_sample.box_count
                    report.record(
                        ERASED_BOX, [old_sample.image] * np.isin(_list_class_ids([old_sample]), absent_ids).sum()
                    )
                    samples[index] = _update_sample(
                        old_sample, sample, np.union1d(complete_ids, _list_class_ids([sample]))
                    )
                updated_images.append(sample.image)
            else:
                indices.append(len(samples))
                samples.append(sample)
        if updated_images:
            count, example = len(updated_images), updated_images[0]
            logger.warning(f"{count:,} images are in two sets, and take the later one's labels: {example}")
    raise_combined_errors(report.find_errors(max_loss))
    report.log_warnings()
    if {sample.split for sample in samples} == {"test"}:
        hint = "add a data set to train on. To split these images instead, rename their directory, list or COCO file"
        raise DarknetError("is in the test split, as are all other images", samples[0].image, hint=hint)
    return AnnotatedDataset(samples, names, datasets[0].format)


def _select_names(
    datasets: Sequence[AnnotatedDataset],
    rename: Mapping[str, str],
    keep: Sequence[str] | None,
    known_names: Collection[str],
) -> list[str]:
    """Return the merged class names, after `rename` and `keep`."""
    original_names = dict.fromkeys(name for dataset in datasets for name in dataset.names)
    _check_class_names(rename, [*original_names, *known_names], "--rename")
    names = list(dict.fromkeys(rename.get(name, name) for name in original_names))
    if keep is not None:
        valid_names = [*names, *(rename.get(name, name) for name in known_names)]
        keep = [name for text in keep for name in split_class_list(text, valid_names)]
        _check_class_names(keep, valid_names, "--classes")
    kept_names = list(dict.fromkeys(names if keep is None else keep))
    kept_spellings = set(map(normalize_class_name, kept_names))
    distinct = [keep or (), known_names, *(dataset.names for dataset in datasets if dataset.names_requested)]
    raise_combined_errors(
        find_spelling_conflicts([name for name in names if normalize_class_name(name) in kept_spellings], distinct)
    )
    return kept_names


def _check_class_names(requested: Collection[str], names: Sequence[str], option: str) -> None:
    for name in requested:
        if name not in names:
            hint = suggest_closest_match(name, names) or f"the classes start with {', '.join(names[:10])}"
            raise DarknetError(f"{option} names {truncate_repr(name)}, which is no class here", hint=hint)


def _renumber_samples(dataset: AnnotatedDataset, id_map: np.ndarray) -> list[Sample]:
    """Copy the samples with their class ids mapped through `id_map`, where -1 drops a class."""
    if dataset.format == "folders":
        samples = [replace(sample, class_id=int(id_map[sample.class_id])) for sample in dataset.samples]
        return [sample for sample in samples if sample.class_id >= 0]
    return [
        replace(sample, boxes=renumber_boxes(sample.boxes, id_map), ignored=renumber_boxes(sample.ignored, id_map))
        for sample in dataset.samples
    ]


def renumber_boxes(boxes: np.ndarray, id_map: np.ndarray) -> np.ndarray:
    """Copy (N, 5) boxes with their class ids mapped through `id_map`, where -1 drops a box."""
    boxes = boxes.copy()
    boxes[:, 4] = id_map[boxes[:, 4].astype(int)]
    return boxes[boxes[:, 4] >= 0]


def _list_class_ids(samples: Sequence[Sample]) -> np.ndarray:
    return np.concatenate([[], *(boxes[:, 4] for sample in samples for boxes in (sample.boxes, sample.ignored))])


def _update_sample(old_sample: Sample, new_sample: Sample, replaced_ids: np.ndarray) -> Sample:
    """Return `new_sample` with the boxes of `old_sample` whose class is not in `replaced_ids`."""
    boxes, ignored = (
        np.vstack((old_boxes[~np.isin(old_boxes[:, 4], replaced_ids)], new_boxes))
        for old_boxes, new_boxes in ((old_sample.boxes, new_sample.boxes), (old_sample.ignored, new_sample.ignored))
    )
    return replace(
        new_sample, split=resolve_split_conflict({old_sample.split, new_sample.split}), boxes=boxes, ignored=ignored
    )
