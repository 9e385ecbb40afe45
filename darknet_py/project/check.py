"""Validate a dataset and compute its statistics, for `check`."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import numpy as np

from darknet_py.data.accounting import LoadReport
from darknet_py.data.class_labels import make_class_resolver
from darknet_py.data.datafile import DataFile, read_data_file, read_names, resolve_listed_images
from darknet_py.data.dataset import MAX_CLASSES, SPLITS
from darknet_py.data.labels import check_labels, find_label_path
from darknet_py.data.load import is_dataset_path, load_dataset
from darknet_py.data.merge import find_spelling_conflicts
from darknet_py.data.splits.duplicates import Fingerprint, compute_fingerprints, group_duplicates
from darknet_py.data.splits.records import find_replaced_images
from darknet_py.data.splits.sources import find_sources
from darknet_py.errors import DarknetError
from darknet_py.factory import read_graph
from darknet_py.graph import Graph
from darknet_py.layout import ProjectLayout
from darknet_py.ops.image_io import write_image
from darknet_py.types import PathLike
from darknet_py.utils.overwrite import IMAGE_FILE_TYPE, check_overwrite

from .report import DatasetReport, SplitData
from .statistics import add_box_statistics, draw_sample_sheet

LabelReader = Callable[[Path], np.ndarray]  # image path -> (N, 5) boxes


def check_data(
    data: PathLike,
    cfg: PathLike | None = None,
    picture: PathLike | None = None,
    *,
    weights: PathLike | None = None,
    dialect: str | None = None,
) -> DatasetReport:
    """Decode every image and read every label of a dataset. Errors are collected in the result, not raised.

    Args:
        data: A .data file, a project directory, or any dataset that `init_project` reads.
        cfg: The network to check against; by default the cfg named like the .data file, if there is one.
        picture: Where to save a sheet of augmented samples, which needs a cfg.
        weights: The starting weights, by default the project's. They select the dialect, as in training.
        dialect: "pjreddie" or "alexeyab", to override that selection.

    Returns:
        The problems, warnings and statistics; `ok` is true if there is no problem.

    Raises:
        DarknetError: `data` is a .data file that cannot be parsed, or `picture` would replace an input.
    """
    path, report, graph = _find_data_file(Path(data)), DatasetReport(), None
    data_file = None if is_dataset_path(path) else read_data_file(path)
    if cfg is None and data_file and path.with_suffix(".cfg").is_file():
        cfg = path.with_suffix(".cfg")
    if cfg is not None:
        start_weights_path = ProjectLayout.from_file(Path(cfg)).start_weights_path
        with _collect_errors(report):
            graph = read_graph(cfg, weights or (start_weights_path if start_weights_path.is_file() else None), dialect)
            from darknet_py.training.checks import check_graph

            check_graph(graph)
    is_classifier = bool(
        graph.classifiers and not graph.detectors if graph else data_file and data_file.has_key("labels")
    )
    if data_file:
        class_count = _read_class_count(data_file, graph, is_classifier, report)
        load_report = LoadReport()
        _read_lists(data_file, _make_label_reader(data_file, class_count, is_classifier, report, load_report), report)
        _add_losses(load_report, report)
        report.warnings += map(str, find_spelling_conflicts(report.names))
        with _collect_errors(report):
            fingerprints = [
                fingerprint for split_data in report.splits.values() for fingerprint in split_data.fingerprints
            ]
            for error in find_replaced_images(
                data_file, [fingerprint.image for fingerprint in fingerprints], fingerprints
            ):
                report.add_problem(error)
    else:
        class_count = _read_other_dataset(path, is_classifier, report)
    _count_classes(report, class_count)
    _find_duplicates(report)
    _find_shared_sources(report)
    train_split = report.splits.get("train")
    if train_split and not is_classifier and any(len(boxes) for boxes in train_split.labels):
        add_box_statistics(train_split, graph, report)
    is_labeled = train_split and (not is_classifier or all(map(len, train_split.labels)))
    if train_split and train_split.images and is_labeled and graph and graph.heads and picture:
        check_overwrite(
            picture,
            (image for split_data in report.splits.values() for image in split_data.listed_images),
            IMAGE_FILE_TYPE,
        )
        with _collect_errors(report):
            write_image(picture, draw_sample_sheet(graph, train_split, report.names))
            report.picture = Path(picture)
    return report


@contextmanager
def _collect_errors(report: DatasetReport) -> Iterator[None]:
    try:
        yield
    except (DarknetError, OSError) as error:
        report.add_problem(error)


def _find_data_file(path: Path) -> Path:
    """Return the only .data file in the directory `path`, or else `path`."""
    files = list(path.glob("*.data"))
    return files[0] if len(files) == 1 else path


def _read_lists(data: DataFile, read_label: LabelReader, report: DatasetReport) -> None:
    for split in (split for split in SPLITS if split == "train" or data.has_key(split)):
        with _collect_errors(report):
            images, missing_image_errors = resolve_listed_images(data.resolve_file(split))
            for error in missing_image_errors:
                report.add_problem(error)
            _read_split(split, images, read_label, report)
    if not data.has_key("valid"):
        report.warnings.append(f"{data.path}: has no valid list, so scores will be of the training images")


def _read_other_dataset(path: Path, is_classifier: bool, report: DatasetReport) -> int:
    """Read a dataset as `init` does, and return its class count."""
    with _collect_errors(report):
        dataset = load_dataset(path, is_classifier, unlabelled="skip", max_loss=1)
        _add_losses(dataset.report, report)
        report.problems += map(str, find_spelling_conflicts(dataset.names))
        report.names = dataset.names
        boxes_by_image = {
            sample.image: _make_full_image_box(sample.class_id) if is_classifier else sample.boxes
            for sample in dataset.samples
        }
        for split in SPLITS:
            if images := [sample.image for sample in dataset.samples if (sample.split or "train") == split]:
                _read_split(split, images, boxes_by_image.__getitem__, report)
    return len(report.names)


def _add_losses(load_report: LoadReport, report: DatasetReport) -> None:
    """Add the data losses that `init` rejects as problems, and the smaller ones as warnings."""
    report.problems += map(str, load_report.find_errors())
    report.warnings += load_report.list_warnings()


def _make_full_image_box(class_id: int) -> np.ndarray:
    """Return a classifier's label as a box that covers the image."""
    return np.array([[0.5, 0.5, 1, 1, class_id]], np.float32)


def _read_class_count(data: DataFile, graph: Graph | None, is_classifier: bool, report: DatasetReport) -> int:
    """Return the class count, or 0 if none is declared. Declarations that differ are a problem."""
    count_by_source = {}
    if graph and graph.heads:
        count_by_source[str(graph.path)] = graph.classes
    for key in ("labels", "names"):
        with _collect_errors(report):
            if data.has_key(key) and (is_classifier or key == "names"):
                report.names = read_names(data.resolve_file(key))
                count_by_source[str(data.resolve_file(key))] = len(report.names)
    with _collect_errors(report):
        if data.has_key("classes"):
            count_by_source[str(data.path)] = data.section.get_int("classes", 0, 1, MAX_CLASSES)
    if len(set(count_by_source.values())) > 1:
        summary = ", ".join(f"{count} in {source}" for source, count in count_by_source.items())
        report.problems.append(f"the number of classes differs: {summary}; `darknet-py init` sets them all")
    if graph and graph.heads and (label_class_count := graph.heads[-1].label_class_count) != graph.classes:
        report.names = []
        return label_class_count
    return next(iter(count_by_source.values()), 0)


def _make_label_reader(
    data: DataFile, class_count: int, is_classifier: bool, report: DatasetReport, load_report: LoadReport
) -> LabelReader:
    if not is_classifier:
        return lambda image: _read_boxes(find_label_path(image), class_count or MAX_CLASSES, report, load_report)
    with _collect_errors(report):
        resolve_class_id = make_class_resolver(data, class_count)
        return lambda image: _make_full_image_box(resolve_class_id(image))
    return lambda image: np.zeros((0, 5), np.float32)


def _read_boxes(path: Path, class_count: int, report: DatasetReport, load_report: LoadReport) -> np.ndarray:
    boxes, errors = check_labels(path, class_count, None, load_report)
    for error in errors:
        report.add_problem(error)
    if duplicate_count := len(boxes) - len(set(map(bytes, boxes))):
        message = f"{duplicate_count} of its lines repeat another"
        report.add_warning(DarknetError(message, path, hint="each counts as its own object"))
    return boxes


def _read_split(split: str, images: list[Path], read_label: LabelReader, report: DatasetReport) -> None:
    split_data = report.splits[split] = SplitData(images)
    for result, image in zip(compute_fingerprints(images, f"checking {split}"), images):
        if not isinstance(result, Fingerprint):
            report.add_problem(result)
        with _collect_errors(report):
            boxes = read_label(image)
            if isinstance(result, Fingerprint):
                split_data.fingerprints.append(result)
                split_data.labels.append(boxes)


def _count_classes(report: DatasetReport, class_count: int) -> None:
    class_ids_by_split = {split: split_data.get_class_ids() for split, split_data in report.splits.items()}
    class_count = class_count or max(
        (int(class_ids.max(initial=-1)) + 1 for class_ids in class_ids_by_split.values()), default=0
    )
    report.names = [*report.names[:class_count], *map(str, range(len(report.names), class_count))]
    for split, class_ids in class_ids_by_split.items():
        report.counts[split] = np.bincount(class_ids, minlength=class_count).tolist()
        absent_names = [name for name, count in zip(report.names, report.counts[split]) if not count]
        if report.splits[split].images and not len(class_ids):
            report.problems.append(f"{split} has no labelled object")
        elif absent_names and len(class_ids):
            effect = "cannot be learnt" if split == "train" else "cannot be scored"
            report.warnings.append(
                f"{len(absent_names)} classes are not in {split}, and {effect}: {_format_first_names(absent_names)}"
            )


def _find_duplicates(report: DatasetReport) -> None:
    """Report images that are in two splits, under any name and at any size, and those that a list names twice."""
    for split, split_data in report.splits.items():
        if repeated_paths := [
            name for name, count in Counter(map(os.path.abspath, split_data.listed_images)).items() if count > 1
        ]:
            report.warnings.append(
                f"{split} lists {len(repeated_paths):,} images more than once: {_format_first_names(repeated_paths)}"
            )
    entries = [
        (split, fingerprint) for split, split_data in report.splits.items() for fingerprint in split_data.fingerprints
    ]
    with _collect_errors(report):
        for group in group_duplicates([fingerprint for _, fingerprint in entries]) if len(report.splits) > 1 else ():
            fingerprint_by_split = dict(entries[index] for index in reversed(group))
            for first_split, second_split in combinations(
                (split for split in SPLITS if split in fingerprint_by_split), 2
            ):
                message = f"is in {first_split} and also in {second_split}"
                if fingerprint_by_split[first_split].digest != fingerprint_by_split[second_split].digest:
                    message += f", resized or saved again, as {fingerprint_by_split[second_split].image}"
                elif fingerprint_by_split[first_split].image != fingerprint_by_split[second_split].image:
                    message += f", as {fingerprint_by_split[second_split].image}"
                hint = "this leakage inflates the score; `init` keeps duplicates in one split"
                report.add_problem(DarknetError(message, fingerprint_by_split[first_split].image, hint=hint))


def _find_shared_sources(report: DatasetReport) -> None:
    """Warn about evaluation images whose source video or photo is also in the train split."""
    thumbnails = {
        fingerprint.image: fingerprint.thumbnail
        for split_data in report.splits.values()
        for fingerprint in split_data.fingerprints
    }
    sources = {image: source._replace(frame_index=None) for image, source in find_sources(thumbnails).items()}
    train_sources = {sources.get(image) for image in report.splits.get("train", SplitData([])).images} - {None}
    for split, split_data in report.splits.items():
        if split != "train" and (
            images := [image for image in split_data.images if sources.get(image) in train_sources]
        ):
            message = f"{len(images):,} images in {split} share a video or photo with train"
            report.warnings.append(f"{message}, so the score may be higher than on new scenes: {images[0]}")


def _format_first_names(names: Sequence[str]) -> str:
    return ", ".join([*names[:10], "..."] if len(names) > 10 else names)
