"""Assign each image to train, valid or test: by earlier projects, by the data set, or else by `partition`."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from darknet_py.data.dataset import SPLITS, AnnotatedDataset, Sample
from darknet_py.data.path_resolver import parse_split_name
from darknet_py.errors import DarknetError, raise_combined_errors

from .duplicates import Fingerprint, compute_fingerprints, group_duplicates, is_near_duplicate
from .partition import partition_samples
from .records import SplitRecord, match_records
from .sources import find_sources

logger = logging.getLogger(__name__)
_KEPT_MESSAGE = "keep the split that they had in the earlier project"
_JOINED_MESSAGE = "move to the split of a duplicate that is in valid or test"


def resolve_split_conflict(splits: Collection[str | None]) -> str | None:
    """Return the split of an image that is listed in several: test, else valid, else train."""
    return next((split for split in reversed(SPLITS) if split in splits), None)


def assign_splits(
    samples: Sequence[Sample], history: Sequence[SplitRecord]
) -> tuple[list[SplitRecord], list[SplitRecord]]:
    """Set the split of every sample; duplicates of an image get the same one.

    The `history` of the starting weights takes precedence over the splits that the samples have.

    Returns:
        The record of each sample, and the records of `history` that no sample replaces.
    """
    _clear_single_split(samples)
    paths = [sample.image.resolve() for sample in samples]
    samples_by_path = defaultdict(list)
    for path, sample in zip(paths, samples):
        samples_by_path[path].append(sample)
    images = list(dict.fromkeys([*samples_by_path, *(record.image for record in history if record.image.is_file())]))
    results = list(compute_fingerprints(images, "reading images"))
    raise_combined_errors([result for result in results[: len(samples_by_path)] if isinstance(result, Exception)])
    fingerprints = [result for result in results if isinstance(result, Fingerprint)]
    previous_splits, older_records = _apply_history(history, fingerprints, len(samples_by_path))
    groups = []
    moved_images: dict[str, list[Path]] = defaultdict(list)
    for indices in group_duplicates(fingerprints):
        members = [sample for index in indices for sample in samples_by_path[fingerprints[index].image]]
        previous = next((split for split in SPLITS if any(split in previous_splits[i] for i in indices)), None)
        split = previous or resolve_split_conflict({sample.split for sample in members})
        for sample in members:
            if sample.split not in (None, split):
                moved_images[_KEPT_MESSAGE if previous else _JOINED_MESSAGE].append(sample.image)
            sample.split = split
        if members:  # the largest file is probably the original
            _, checksum = max((fingerprints[index].byte_count, fingerprints[index].digest) for index in indices)
            groups.append((checksum, members))
    by_path = {fingerprint.image: fingerprint for fingerprint in fingerprints}
    thumbnails = {sample.image: by_path[path].thumbnail for sample, path in zip(samples, paths)}
    partition_samples(groups, find_sources(thumbnails))
    for message, moved in moved_images.items():
        logger.warning(f"{len(moved):,} images {message}: {moved[0]}")
    for split in SPLITS[:2]:
        if not any(sample.split == split for sample in samples):
            hint = "add other images: copies of one stay together, and none that was trained on is scored"
            raise DarknetError(f"no image is left for {split}", hint=hint)
    records = [_make_record(sample.split or "train", by_path[path]) for sample, path in zip(samples, paths)]
    return records, older_records


def _apply_history(
    history: Sequence[SplitRecord], fingerprints: Sequence[Fingerprint], image_count: int
) -> tuple[dict[int, set[str]], list[SplitRecord]]:
    """Return the previous splits by fingerprint index, and the records not among the first `image_count` images."""
    previous_splits = defaultdict(set)
    older_records = []
    for record, index in zip(history, match_records(history, fingerprints)):
        if index is not None:
            previous_splits[index].add(record.split)
            record = record if record.digest else _make_record(record.split, fingerprints[index])
            if index < image_count and is_near_duplicate(record.thumbnail, fingerprints[index].thumbnail):
                continue
        if record.digest:
            older_records.append(record)
    return previous_splits, older_records


def _make_record(split: str, fingerprint: Fingerprint) -> SplitRecord:
    return SplitRecord(split, fingerprint.image, fingerprint.digest, fingerprint.thumbnail)


def resolve_dataset_splits(datasets: Sequence[AnnotatedDataset], paths: Sequence[Path]) -> None:
    """Clear the split of each data set without valid images, unless another data set is the valid split.

    A directory's name may give its split, as in `init photos/train photos/valid`.
    """
    for dataset, path in zip(datasets, paths) if len(datasets) > 1 else ():
        directory = Path(os.path.abspath(path))
        split = parse_split_name(directory.parent.name if directory.name == "images" else directory.name)
        if split and path.is_dir() and all(sample.split in (None, "train") for sample in dataset.samples):
            for sample in dataset.samples:
                sample.split = split
    split_sets = [{sample.split for sample in dataset.samples} for dataset in datasets]
    if not any("valid" in splits and not splits & {"train", None} for splits in split_sets):
        for dataset, splits in zip(datasets, split_sets):
            if "train" in splits:
                _clear_single_split(dataset.samples)


def _clear_single_split(samples: Sequence[Sample]) -> None:
    """Clear the split of a data set that is all train, all valid or all test."""
    splits = {sample.split for sample in samples}
    if "valid" not in splits:
        single_split = "test" if splits == {"test"} else "train"
    elif not splits & {"train", None}:
        single_split = "valid"
    else:
        return
    for sample in samples:
        if sample.split == single_split:
            sample.split = None
