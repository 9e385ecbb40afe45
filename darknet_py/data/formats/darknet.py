"""Darknet's text labels: in a directory, or behind the image lists of a .data file."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from darknet_py.data.accounting import LoadReport
from darknet_py.data.class_labels import read_class_ids
from darknet_py.data.class_names import (
    NameLists,
    add_local_names,
    check_class_count,
    choose_names,
    find_name_lists,
    unify_names,
)
from darknet_py.data.datafile import DataFile, read_image_list, read_names
from darknet_py.data.dataset import MAX_CLASSES, SPLITS, AnnotatedDataset, LoadOptions, Sample, make_placeholder_names
from darknet_py.data.index import DatasetIndex
from darknet_py.data.labels import (
    ExtraColumns,
    find_label_path,
    get_label_path_candidates,
    has_label_file,
    read_difficult_boxes,
    read_labels,
)
from darknet_py.data.merge import renumber_boxes
from darknet_py.data.selection import (
    UNUSED_BOX,
    UNUSED_FILE,
    apply_unlabeled_policy,
    assign_listed_splits,
    check_unread_labels,
    record_orphan_files,
    select_samples,
)
from darknet_py.errors import DarknetError, map_collecting_errors
from darknet_py.utils.overwrite import make_signature_matcher

from . import createml
from .common import map_class_ids, read_files

logger = logging.getLogger(__name__)
LABEL_FILE_TYPE = make_signature_matcher("a label file", rb"(\xef\xbb\xbf)?\s*[0-9]+([ \t]+[-0-9.,e]+){4}")


def detect(index: DatasetIndex) -> bool:
    """Return whether the directory has text files."""
    return bool(index.files[".txt"])


def load(index: DatasetIndex, options: LoadOptions) -> AnnotatedDataset | None:
    """Load the directory's text labels. Return None if none belongs to an image."""
    files, report = [name for name in index.files[".txt"] if name not in index.list_splits], LoadReport()
    if not (all_pairs := index.pair_label_files(files, lambda name: "")):
        return None
    unpaired = (index.root / name for name in files if name not in all_pairs)
    record_orphan_files([path for path in unpaired if LABEL_FILE_TYPE.matches(path)], report)
    pairs = _drop_redundant_label_files(index, all_pairs)
    labeled = [Sample(index.root / image, label_file=index.root / name) for name, image in pairs.items()]
    extra_columns = index.yaml.extra_columns if index.yaml else None
    names = _read_boxes(labeled, find_name_lists(index, pairs), options.names, extra_columns, report)
    samples: dict[str, Sample] = {}
    for image, sample in zip(pairs.values(), labeled):
        if (first := samples.setdefault(image, sample)) is sample:
            continue
        if not np.array_equal(first.boxes, sample.boxes):
            message = f"has label files that differ: {first.label_file} and {sample.label_file}"
            raise DarknetError(message, sample.image, hint="keep one")
        report.record(UNUSED_FILE, [sample.label_file])
        report.record(UNUSED_BOX, [sample.label_file] * sample.box_count)
    samples, names = createml.add_samples(index, samples, names, options, report)
    return AnnotatedDataset(select_samples(index, samples, names, options.unlabelled, report), names, "darknet", report)


def load_data_file(data: DataFile, options: LoadOptions, classifier: bool) -> AnnotatedDataset:
    """Load the images that the lists of a .data file name, with their boxes or classes."""
    lists, report = _read_lists(data), LoadReport()
    declared = {data.resolve_file("names"): data.read_names() or []} if data.has_key("names") else {}
    if classifier:
        samples, labels = _build_listed_samples(lists, report), read_names(data.resolve_file("labels"))
        names = unify_names(declared.values(), options.names, data.path)
        for sample, class_id in zip(samples, read_class_ids(data, [sample.image for sample in samples], len(labels))):
            sample.class_id = int(class_id)
        return AnnotatedDataset(samples, names if names and len(names) == len(labels) else labels, "folders", report)
    if names := options.names or data.read_names():
        check_class_count(data, names)
    dataset = load_image_lists(lists, data.path, declared, None, options, report)
    samples_by_path = {str(sample.image): sample for sample in dataset.samples}
    for split, key in ("valid", "difficult"), ("test", "difficult_test"):
        if split in lists and data.has_key(key):
            difficult = read_difficult_boxes(data.resolve_file(key), len(lists[split]), len(dataset.names))
            for image, boxes in dict(zip(map(os.path.abspath, lists[split]), difficult)).items():
                if listed := samples_by_path.get(image):
                    report.seen["boxes"] += len(boxes) - len(listed.ignored)
                    listed.ignored = boxes
    return dataset


def load_image_lists(
    lists: Mapping[str, Sequence[Path]],
    source: Path,
    declared: NameLists,
    extra_columns: ExtraColumns,
    options: LoadOptions,
    report: LoadReport,
) -> AnnotatedDataset:
    """Load each split's images, which the file `source` names, with the labels that Darknet would read."""
    samples = _build_listed_samples(lists, report)
    labeled = [sample for sample in samples if has_label_file(sample.image)]
    for sample, path in zip(labeled, map_collecting_errors(find_label_path, (sample.image for sample in labeled))):
        sample.label_file = path
    unlabeled = [sample.image for sample in samples if not sample.label_file]
    _check_unlabeled_images(unlabeled, options, report)
    if not apply_unlabeled_policy(unlabeled, len(labeled), options.unlabelled, report):
        samples = labeled
    label_files = {sample.label_file for sample in labeled if sample.label_file}
    directories = {path.parent for path in label_files}
    name_lists = {path: add_local_names(declared, source.parent, path, label_files) for path in sorted(directories)}
    names = _read_boxes(labeled, name_lists or {source.parent: declared}, options.names, extra_columns, report)
    return AnnotatedDataset(samples, names, "darknet", report)


def _check_unlabeled_images(images: Sequence[Path], options: LoadOptions, report: LoadReport) -> None:
    """Check the directories where the labels of `images` would be for labels in another format."""
    images_by_directory = defaultdict(list)
    for image in images:
        images_by_directory[image.parent].append(image)
    for directory, paths in images_by_directory.items():
        files = defaultdict(list)
        label_directories = filter(os.path.isdir, map(os.path.dirname, get_label_path_candidates(paths[0])))
        for path in (os.path.join(parent, name) for parent in label_directories for name in os.listdir(parent)):
            files[os.path.splitext(path)[1].lower()].append(Path(os.path.relpath(path, directory)).as_posix())
        check_unread_labels(DatasetIndex(directory, files), [path.name for path in paths], options.unlabelled, report)


def _read_lists(data: DataFile) -> dict[str, list[Path]]:
    required = "valid" if data.has_key("valid") and not data.has_key("train") else "train"
    lists = {required: data.read_images(required)}
    for split in (split for split in SPLITS if data.has_key(split) and split != required):
        try:
            path = data.resolve_file(split)
        except DarknetError as error:  # tutorials copy the line, and never write the list
            logger.warning(f"{error}. The set is read without it")
        else:
            lists[split] = read_image_list(path) if os.path.getsize(path) else []
    return lists


def _build_listed_samples(lists: Mapping[str, Sequence[Path]], report: LoadReport) -> list[Sample]:
    splits = defaultdict(set)
    for split, images in lists.items():
        for image in images:
            splits[os.path.abspath(image)].add(split)
    samples = [Sample(Path(image)) for image in splits]
    assign_listed_splits(samples, list(splits.values()))
    report.seen["images"] += len(samples)
    return samples


def _read_boxes(
    samples: Sequence[Sample],
    name_lists: Mapping[Path, NameLists],
    requested: list[str] | None,
    extra_columns: ExtraColumns,
    report: LoadReport,
) -> list[str]:
    """Fill in the boxes of `samples`, and return the class names. Directories that disagree are matched by name."""
    local_names = {
        directory: choose_names(lists, requested, directory) or [] for directory, lists in name_lists.items()
    }
    shared_names = unify_names(local_names.values(), requested, next(iter(name_lists)))
    names = (
        shared_names
        or requested
        or list(dict.fromkeys(name for directory_names in local_names.values() for name in directory_names))
    )

    def read_sample(sample: Sample) -> None:
        assert sample.label_file
        directory_names = local_names[sample.label_file.parent] if shared_names is None else shared_names
        if shared_names is None and not directory_names:
            hint = "put the classes.txt that numbers these labels into it"
            raise DarknetError(
                "has no class names, and those of the others differ", sample.label_file.parent, hint=hint
            )
        sample.boxes = read_labels(sample.label_file, len(directory_names) or MAX_CLASSES, extra_columns, report)
        if shared_names is None:
            used = {directory_names[int(class_id)]: sample.label_file for class_id in sample.boxes[:, 4]}
            class_ids = map_class_ids(names, used)
            sample.boxes = renumber_boxes(sample.boxes, np.array([class_ids.get(name, -1) for name in directory_names]))

    read_files(read_sample, samples, "reading labels")
    report.seen["label files"] += len({sample.label_file for sample in samples})
    if not names and (labels := [sample.boxes for sample in samples if len(sample.boxes)]):
        logger.warning("no file names the classes, so their ids are used as names; --names gives them names")
        return make_placeholder_names(int(np.concatenate(labels)[:, 4].max()) + 1)
    return names


def _drop_redundant_label_files(index: DatasetIndex, pairs: dict[str, str]) -> dict[str, str]:
    """Where an image has a label file that Darknet would read, drop its other label files from `pairs`."""
    counts = Counter(pairs.values())
    preferred = {
        name: image
        for name, image in pairs.items()
        if counts[image] > 1 and os.path.abspath(index.root / name) in get_label_path_candidates(index.root / image)
    }
    resolved_images = set(preferred.values())
    return {name: image for name, image in pairs.items() if name in preferred or image not in resolved_images}
