"""Decide which images belong to a data set and to which split, and record why the others do not."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from darknet_py.errors import DarknetError

from .accounting import ChangeReason, LoadReport
from .class_names import NAME_FILE_NAMES
from .dataset import Sample, UnlabeledPolicy
from .index import UNSUPPORTED_SUFFIXES, DatasetIndex, get_basename
from .splits.assign import resolve_split_conflict

logger = logging.getLogger(__name__)
UNSUPPORTED_IMAGE = ChangeReason("images", "have an unsupported file type", "loss", "convert them to JPEG or PNG")
UNLABELED_IMAGE = ChangeReason("images", "have no labels and are dropped")
UNLISTED_IMAGE = ChangeReason("images", "have labels but are in no image list and are dropped")
UNSPLIT_IMAGE = ChangeReason(
    "images", "have labels but are in no split", "loss", "move them into the directory of a split, or out of the set"
)
ORIGINAL_IMAGE = ChangeReason("images", "are outside the split that has an image of their name and are dropped")
UNUSED_IMAGE = ChangeReason("images", "are masks, previews or unlisted images without labels", "silent")
ORPHAN_FILE = ChangeReason("label files", "have no image", "loss", "restore the images, or remove these files")
UNREAD_FILE = ChangeReason(
    "label files", "are in another format than the rest and are not read", "loss", "export all labels in one format"
)
UNUSED_FILE = ChangeReason("label files", "belong to dropped images, or repeat another file", "silent")
UNUSED_BOX = ChangeReason("boxes", "belong to dropped images", "silent")
_PREVIEW_NAME = re.compile(r"((^|/)predictions|-batch)\.jpg$")  # left by `detect` and `check`, where they ran


def select_samples(
    index: DatasetIndex,
    samples: Mapping[str, Sample],
    names: Collection[str],
    unlabeled_policy: UnlabeledPolicy,
    report: LoadReport,
    is_subset: bool = False,
) -> list[Sample]:
    """Return the data set's samples, with the split that their list or directory gives.

    Args:
        index: The directory, all of whose images are accounted for in `report`.
        samples: The labeled images, by their name in `index`.
        names: The class names. A directory named for a class is not a split.
        unlabeled_policy: What to do with the other images.
        report: Receives the images seen, and everything that is dropped.
        is_subset: Whether the user named one label file, so that other images may have labels elsewhere.
    """
    report.seen["images"] += len(index.images)
    record_unsupported_images(index, report)
    listed = index.read_listed_splits()
    directories = {os.path.dirname(image) for image in samples}
    unlabeled = [image for image in listed or index.images if image not in samples and not _PREVIEW_NAME.search(image)]
    if unlabeled_policy == "background":
        stems = {Path(image).stem for image in samples}  # masks and previews have their image's name
        unlabeled = [name for name in unlabeled if os.path.dirname(name) in directories or Path(name).stem not in stems]
    if not is_subset or unlabeled_policy == "background":
        check_unread_labels(index, unlabeled, unlabeled_policy, report)
    report.record(UNUSED_IMAGE, set(index.images).difference(samples, unlabeled))
    if unlabeled_policy == "error" and not listed:  # a directory without any labels was not meant to have them
        images_in_unlabeled_directories = [image for image in unlabeled if os.path.dirname(image) not in directories]
        report.record(UNLABELED_IMAGE, (index.root / image for image in images_in_unlabeled_directories))
        unlabeled = [image for image in unlabeled if os.path.dirname(image) in directories]
    backgrounds = {image: Sample(index.root / image) for image in unlabeled}
    if apply_unlabeled_policy(
        [sample.image for sample in backgrounds.values()], len(samples), unlabeled_policy, report
    ):
        samples = {**samples, **backgrounds}
    selected = (
        _select_listed_samples(samples, listed, report)
        if listed
        else _select_by_directory(index, samples, names, report)
    )
    dropped = set(samples.values()).difference(selected)
    report.record(UNUSED_BOX, (sample.image for sample in dropped for _ in range(sample.box_count)))
    unused_files = {sample.label_file for sample in dropped} - {sample.label_file for sample in selected}
    report.record(UNUSED_FILE, unused_files - {None})
    return selected


def apply_unlabeled_policy(
    images: Sequence[Path], labeled_count: int, unlabeled_policy: UnlabeledPolicy, report: LoadReport
) -> bool:
    """Apply `unlabeled_policy` to `images`, and return whether they are kept as backgrounds."""
    if images and unlabeled_policy == "error":
        message = f"has no labels ({len(images):,} of the {len(images) + labeled_count:,} images have none)"
        hint = "pass --unlabelled background if they show no object, or --unlabelled skip to leave them out"
        raise DarknetError(message, images[0], hint=hint)
    if unlabeled_policy == "skip":
        report.record(UNLABELED_IMAGE, images)
    return unlabeled_policy == "background"


def check_unread_labels(
    index: DatasetIndex, images: Collection[str], unlabeled_policy: UnlabeledPolicy, report: LoadReport
) -> None:
    """Reject, or record for `skip`, the label files of `images` that the reader did not read.

    One click switches LabelImg's format, and the images labeled after it must not be treated as backgrounds.
    """
    stems, images = {Path(image).stem.casefold().partition(".")[0] for image in images}, set(images)
    files = (name for name in list_label_candidates(index) if get_basename(name).partition(".")[0] in stems)
    pairs = index.pair_label_files(files, lambda name: "")
    paths = [
        index.root / name for name, image in pairs.items() if image in images and os.path.getsize(index.root / name)
    ]
    if paths and unlabeled_policy != "skip":
        count_suffix = f" (and {len(paths) - 1:,} more like it)" if len(paths) > 1 else ""
        message = f"is the only label of its image, but is in another format than the rest{count_suffix}"
        raise DarknetError(message, paths[0], hint=UNREAD_FILE.hint)
    report.seen["label files"] += len(paths)
    report.record(UNREAD_FILE, paths)


def list_label_candidates(index: DatasetIndex) -> list[str]:
    """List the files that may hold labels in any format."""
    files = index.files[".xml"] + index.files[".txt"] + index.files[".json"]
    return [name for name in files if get_basename(name) not in NAME_FILE_NAMES and name not in index.list_splits]


def record_unsupported_images(index: DatasetIndex, report: LoadReport) -> None:
    """Count the images that have an unsupported suffix, and no converted copy, as seen and lost."""
    names = (name for suffix in UNSUPPORTED_SUFFIXES for name in index.files[suffix])
    paths = [index.root / name for name in names if not index.resolver.get_same_stem_images(f"{Path(name).stem}.jpg")]
    report.seen["images"] += len(paths)
    report.record(UNSUPPORTED_IMAGE, paths)


def record_orphan_files(paths: Sequence[Path], report: LoadReport) -> None:
    """Count label files without an image as seen and lost."""
    report.seen["label files"] += len(paths)
    report.record(ORPHAN_FILE, paths)


def assign_listed_splits(samples: Iterable[Sample], splits: Sequence[set[str]]) -> None:
    """Set each sample's split with `resolve_split_conflict`, or to None if all are listed as both train and valid."""
    is_unsplit = all(
        split_names == {"train", "valid"} for split_names in splits
    )  # Ultralytics needs both keys, split or not
    if not is_unsplit and (shared_count := sum(len(split_names) > 1 for split_names in splits)):
        logger.warning(f"{shared_count:,} images are listed for several splits; test keeps them, or else valid")
    for sample, split_names in zip(samples, splits):
        sample.split = None if is_unsplit else resolve_split_conflict(split_names)


def _select_listed_samples(
    samples: Mapping[str, Sample], listed: Mapping[str, set[str]], report: LoadReport
) -> list[Sample]:
    report.record(UNLISTED_IMAGE, (sample.image for image, sample in samples.items() if image not in listed))
    selected = {image: samples[image] for image in listed if image in samples}
    assign_listed_splits(selected.values(), [listed[image] for image in selected])
    return list(selected.values())


def _select_by_directory(
    index: DatasetIndex, samples: Mapping[str, Sample], names: Collection[str], report: LoadReport
) -> list[Sample]:
    splits = {directory: index.get_split(directory, names) for directory in set(map(os.path.dirname, samples))}
    for image, sample in samples.items():
        sample.split = sample.split or splits[os.path.dirname(image)]
    ordered = [samples[image] for image in sorted(samples)]
    present_splits = {sample.split for sample in ordered}
    unsplit = [sample for sample in ordered if not sample.split]
    if {"train", "valid"} <= present_splits:
        # Beside a split, the other images are often the originals that it was copied from.
        stems = {sample.image.stem for sample in ordered if sample.split}
        for sample in unsplit:
            report.record(ORIGINAL_IMAGE if sample.image.stem in stems else UNSPLIT_IMAGE, [sample.image])
        return [sample for sample in ordered if sample.split]
    for sample in unsplit if "valid" in present_splits else ():
        sample.split = "train"
    return ordered
