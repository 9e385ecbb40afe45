"""Build an evaluation set from a project, or from any data set that `init` reads, matching classes by name."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from darknet_py.data.datafile import read_data_file
from darknet_py.data.dataset import SPLITS, AnnotatedDataset, Sample, make_placeholder_names
from darknet_py.data.merge import normalize_class_name, renumber_boxes
from darknet_py.errors import DarknetError
from darknet_py.inference.options import DEFAULT_THRESH
from darknet_py.layout import ProjectLayout
from darknet_py.model_info import ModelInfo
from darknet_py.types import PathLike

from .ground_truth import make_ground_truth
from .protocol import EvalSet, Metric, attach_ground_truth, build_protocol, check_scoring_options, count_train_overlap

logger = logging.getLogger(__name__)


def find_own_data_file(info: ModelInfo, data: PathLike) -> Path | None:
    """Return the .data file of the project directory `data` if the model's cfg is that project's, or else None."""
    project = ProjectLayout.find(Path(data))
    is_own = project and os.path.realpath(project.cfg_path) == os.path.realpath(info.path)
    return project.data_path if project and is_own else None


def build_dataset_eval_set(
    info: ModelInfo,
    dataset: AnnotatedDataset,
    path: PathLike,
    metric: Metric | None = None,
    *,
    names: Sequence[str],
    split: str = "valid",
    thresh: float = DEFAULT_THRESH,
    iou_thresh: float = 0.5,
    points: int = 0,
    top: int | None = None,
    **protocol_options: Any,
) -> EvalSet:
    """Build the set for a model with the classes `names`, from the `dataset` at `path`. `evaluate` has the options."""
    check_scoring_options(metric, thresh, iou_thresh, points, top)
    protocol = build_protocol(info, metric, **protocol_options)
    samples, source = _select_samples(dataset, path, split)
    model_ids = _match_classes(dataset.names, names, path, info.path)
    if protocol.metric == "top":
        samples = [sample for sample in samples if model_ids[sample.class_id] >= 0]
        if not samples:
            raise DarknetError(f"has no image of the classes of {info.path.name}", path)
    eval_set = EvalSet(protocol, [sample.image for sample in samples], list(names), source=source)
    with suppress(DarknetError, OSError):  # only a project's model has a train list
        overlap_count = count_train_overlap(read_data_file(info.path.with_suffix(".data")), eval_set.images)
        eval_set = replace(eval_set, train_overlap_count=overlap_count)
    if protocol.metric == "top":
        class_ids = [int(model_ids[sample.class_id]) for sample in samples]
        return replace(eval_set, class_ids=class_ids, top=min(top or 1, info.classes))
    class_map = tuple(dict.fromkeys(model_ids[model_ids >= 0].tolist()))
    id_map = np.array([class_map.index(model_id) if model_id >= 0 else -1 for model_id in model_ids])
    ground_truths = [
        make_ground_truth(renumber_boxes(sample.boxes, id_map), renumber_boxes(sample.ignored, id_map))
        for sample in samples
    ]
    has_names = dataset.names != make_placeholder_names(len(dataset.names))
    label_names = [dataset.names[model_ids.tolist().index(i)] if has_names else names[i] for i in class_map]
    eval_set = replace(eval_set, names=label_names, class_map=class_map)
    return attach_ground_truth(eval_set, ground_truths, f"the labels of {source}", thresh, iou_thresh, points)


def _select_samples(dataset: AnnotatedDataset, path: PathLike, split: str) -> tuple[list[Sample], str]:
    """Return the samples of `split` and their description. Without valid images, use the test ones, or else all."""
    splits = [name for name in SPLITS if any(sample.split == name for sample in dataset.samples)]
    if split == "valid" and split not in splits:
        split = "test" if "test" in splits else "all"
    if split == "all":
        return dataset.samples, str(path)
    if split not in splits:
        raise DarknetError(f"has no split {split!r}", path, hint=f"choose from {', '.join([*splits, 'all'])}")
    return [sample for sample in dataset.samples if sample.split == split], f"the {split} split of {path}"


def _match_classes(label_names: Sequence[str], names: Sequence[str], path: PathLike, model_path: Path) -> np.ndarray:
    """Return the model's class id for each of `label_names`, or -1 where it has no such class."""
    label_count = len(label_names)
    is_unnamed = list(label_names) == make_placeholder_names(label_count)
    if label_count <= len(names) and (is_unnamed or list(names) == make_placeholder_names(len(names))):
        if list(label_names) != list(names[:label_count]):
            logger.warning(f"{path if is_unnamed else model_path}: has no class names, so classes are matched by id")
        return np.arange(label_count)
    class_ids = {normalize_class_name(name): class_id for class_id, name in enumerate(names)}
    exact_class_ids = {name: class_id for class_id, name in enumerate(names)}
    model_ids = np.array([exact_class_ids.get(n, class_ids.get(normalize_class_name(n), -1)) for n in label_names], int)
    unmatched_names = [name for name, model_id in zip(label_names, model_ids) if model_id < 0]
    if len(unmatched_names) == label_count:
        hint = f"its classes start with {', '.join(label_names[:5])}, and the model's with {', '.join(names[:5])}"
        raise DarknetError(f"has none of the classes of {model_path.name}", path, hint=hint)
    if unmatched_names:
        logger.warning(
            f"{path}: {len(unmatched_names)} classes are not scored, since {model_path.name} lacks them: "
            f"{', '.join(unmatched_names[:10])}"
        )
    return model_ids
