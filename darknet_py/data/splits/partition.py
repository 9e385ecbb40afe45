"""Partition the images that have no split yet into train and valid."""

import hashlib
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from darknet_py.data.dataset import SPLITS, Sample

from .sources import ImageSource

logger = logging.getLogger(__name__)
VALID_FRACTION = 0.2
MAX_FRACTION = 0.25  # whole videos are added to valid up to this fraction
TOLERATED_FRACTIONS = (0.1, 0.35)  # a video is cut only if no whole one gives a fraction in this range
MAX_HASHED_SIZE = 10  # a larger group of copies could skew the fraction, so it is placed like a video


class SampleBlock(NamedTuple):
    """Samples that should share a split."""

    digest: bytes  # orders the blocks pseudo-randomly
    frames: list[list[Sample]]  # in time order; the samples of one frame are never separated
    is_video: bool = False

    @property
    def size(self) -> int:
        return sum(map(len, self.frames))


def partition_samples(groups: Sequence[tuple[bytes, list[Sample]]], sources: Mapping[Path, ImageSource]) -> None:
    """Set the split of each sample that has none. `groups` are the duplicates of each image, with its digest."""
    unassigned = [sample for _, samples in groups for sample in samples if sample.split is None]
    blocks = _build_blocks(groups, sources)
    counts = Counter((sample.class_id, sample.split) for _, samples in groups for sample in samples)
    for class_id, class_blocks in blocks.items():
        _partition_class(sorted(class_blocks, key=lambda block: block.digest), counts, class_id)
    if valid_count := sum(sample.split == "valid" for sample in unassigned):
        logger.info(f"Of the {len(unassigned):,} images without a split, {valid_count:,} go to valid")


def _build_blocks(
    groups: Sequence[tuple[bytes, list[Sample]]], sources: Mapping[Path, ImageSource]
) -> dict[int, list[SampleBlock]]:
    """Return each class's unassigned blocks. New images of a source that has a split join it instead."""
    blocks = defaultdict(list)
    frames_by_source: dict[tuple[int, str, str], dict[int | None, list[Sample]]] = {}
    groups_by_source = defaultdict(list)
    for digest, samples in groups:
        candidates = (sources[sample.image] for sample in samples if sample.image in sources)
        if source := min(candidates, key=lambda source: (source[:2], source.frame_index or 0), default=None):
            key = samples[0].class_id, source.name, source.directory
            frames_by_source.setdefault(key, {}).setdefault(source.frame_index, []).extend(samples)
            groups_by_source[key].append(samples)
        elif samples[0].split is None:
            blocks[samples[0].class_id].append(SampleBlock(digest, [samples]))
    for key, frames in frames_by_source.items():
        class_id, name, _ = key
        for samples in frames.values():
            _extend_split(samples)
        all_samples = list(chain(*frames.values()))
        if len({sample.split for sample in all_samples} - {None}) == 1:
            _extend_split(all_samples)
        is_video = None not in frames
        if is_video:
            parts = [frames[index] for index in sorted(frames, key=lambda index: index or 0)]
        else:  # many copies may be tiles, or unrelated photos with a generic name, so they can be cut like a video
            parts = sorted(groups_by_source[key], key=lambda samples: min(sample.image for sample in samples))
        if parts := [samples for samples in parts if samples[0].split is None]:
            blocks[class_id].append(SampleBlock(hashlib.sha256(os.fsencode(name)).digest(), parts, is_video))
    return blocks


def _extend_split(samples: list[Sample]) -> None:
    """Give the unassigned samples the split of the others; train, if those have several."""
    splits = {sample.split for sample in samples}
    split = next((split for split in SPLITS if split in splits), None)
    for sample in samples:
        sample.split = sample.split or split


def _partition_class(blocks: list[SampleBlock], counts: Counter[tuple[int, str | None]], class_id: int) -> None:
    """Assign single images by their hash, then use the videos to bring valid close to `VALID_FRACTION`."""
    valid_count = counts[class_id, "valid"]
    total_count = valid_count + counts[class_id, "train"] + sum(block.size for block in blocks)
    large_blocks = []
    for block in blocks:
        _set_split(block.frames, "train")
        if block.is_video or block.size > MAX_HASHED_SIZE:
            large_blocks.append(block)
        elif int.from_bytes(block.digest[:8]) < VALID_FRACTION * 2**64:
            valid_count += _set_split(block.frames, "valid")
    train_blocks = []
    for block in large_blocks:
        if valid_count < VALID_FRACTION * total_count and valid_count + block.size <= MAX_FRACTION * total_count:
            valid_count += _set_split(block.frames, "valid")
        else:
            train_blocks.append(block)
    min_count, max_count = (fraction * total_count for fraction in TOLERATED_FRACTIONS)
    for block in sorted(train_blocks, key=lambda block: block.size):
        if valid_count >= min_count:
            break
        if valid_count + block.size <= max_count:
            valid_count += _set_split(block.frames, "valid")
            continue
        for frame in reversed(block.frames[1:]):  # the end of the video, so that there is only one boundary
            if valid_count >= VALID_FRACTION * total_count or (valid_count and valid_count + len(frame) > max_count):
                break
            valid_count += _set_split([frame], "valid")
    # A tiny class still gets both splits.
    if not valid_count and blocks[0].size < total_count:
        _set_split(min(blocks, key=lambda block: block.size > MAX_HASHED_SIZE).frames, "valid")
    elif valid_count == total_count:
        _set_split(blocks[-1].frames, "train")


def _set_split(frames: list[list[Sample]], split: str) -> int:
    """Set the split of all samples in `frames`, and return their number."""
    for sample in chain(*frames):
        sample.split = split
    return sum(map(len, frames))
