"""Build an evaluation set: its images, ground truth and protocol."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, Literal, Self, get_args

from darknet_py.data.class_labels import read_class_ids
from darknet_py.data.datafile import DataFile, read_data_file
from darknet_py.data.dataset import make_placeholder_names
from darknet_py.data.formats.coco import read_coco
from darknet_py.data.merge import find_misplaced_class
from darknet_py.data.splits.records import find_replaced_images
from darknet_py.errors import DarknetError, raise_combined_errors
from darknet_py.inference.options import DEFAULT_THRESH
from darknet_py.layers.heads.tree import read_map
from darknet_py.model_info import ModelInfo
from darknet_py.types import Fitting, PathLike, Size
from darknet_py.utils.limits import check_fractions
from darknet_py.utils.paths import get_file_identity

from .ground_truth import GroundTruth, load_coco_ground_truth, load_label_ground_truth

logger = logging.getLogger(__name__)
_TRAIN_OVERLAP_WARNING = "are in the train list too, so the model may score higher than on new images"
Metric = Literal["voc", "coco", "top"]
MAP_MIN_SCORE, MAP_NMS = 0.005, 0.45  # fixed in C's `detector map`


@dataclass(frozen=True)
class EvalProtocol:
    """The settings that a metric depends on, apart from the weights and the images."""

    metric: Metric
    size: Size
    fitting: Fitting
    dialect: str
    min_score: float = 0.0  # detections at or below it are dropped
    nms: float = 0.0
    tile: int = 0  # the side of a tile in image pixels; 0 for whole images

    def as_dict(self) -> dict[str, Any]:
        """Return the `protocol` record of --json."""
        return {
            "metric": self.metric,
            "size": self.size,
            "fitting": self.fitting,
            "dialect": self.dialect,
            "min_score": self.min_score,
            "nms": self.nms,
        } | ({"tile": self.tile} if self.tile else {})

    def __str__(self) -> str:
        text = f"input {self.size[0]} x {self.size[1]}, {self.fitting}, dialect {self.dialect}"
        text += f", tiles of {self.tile}" if self.tile else ""
        return text if self.metric == "top" else f"{text}, scores above {self.min_score:g}, NMS {self.nms:g}"


@dataclass(frozen=True, eq=False, repr=False)
class EvalSet:
    """The images, ground truth and options of one evaluation."""

    protocol: EvalProtocol
    images: list[Path]
    names: list[str]  # of the labels' classes
    class_map: tuple[int, ...] = ()  # the network's class id for each of `names`, if the two differ
    source: str = ""  # description of the ground truth's origin
    ground_truths: Sequence[GroundTruth] = ()  # per image, for a detector
    class_ids: Sequence[int] = ()  # per image, for a classifier
    thresh: float = DEFAULT_THRESH
    iou_thresh: float = 0.5
    points: int = 0
    top: int = 1
    train_overlap_count: int = 0  # images that are also in the train list

    @property
    def conditions(self) -> str:
        """The protocol, and any overlap with the train list, as printed above the metrics."""
        if not self.train_overlap_count:
            return str(self.protocol)
        return f"{self.protocol}\n{self.train_overlap_count:,} of these images {_TRAIN_OVERLAP_WARNING}"

    def exclude_images(self, excluded: Collection[Path]) -> Self:
        """Return a copy without the `excluded` images and their labels."""
        keep_mask = [image not in excluded for image in self.images]
        return replace(
            self,
            images=list(compress(self.images, keep_mask)),
            ground_truths=list(compress(self.ground_truths, keep_mask)),
            class_ids=list(compress(self.class_ids, keep_mask)),
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that a detector's --json records have in common."""
        return {
            "protocol": self.protocol.as_dict(),
            "truths_from": self.source,
            "images": len(self.images),
            "also_in_train": self.train_overlap_count,
        }


def build_eval_set(
    info: ModelInfo,
    data: PathLike | DataFile,
    metric: Metric | None = None,
    *,
    split: str = "valid",
    annotations: PathLike | None = None,
    thresh: float = DEFAULT_THRESH,
    iou_thresh: float = 0.5,
    points: int = 0,
    top: int | None = None,
    names: Sequence[str] | None = None,
    fitting: Fitting | None = None,
    min_score: float | None = None,
    nms: float | None = None,
    tile: int | None = None,
) -> EvalSet:
    """Read and validate all labels before any inference. `evaluate` documents the options."""
    check_scoring_options(metric, thresh, iou_thresh, points, top)
    data = data if isinstance(data, DataFile) else read_data_file(data)
    eval_set = build_unlabeled_eval_set(
        info, data, metric, split=split, names=names, fitting=fitting, min_score=min_score, nms=nms, tile=tile
    )
    raise_combined_errors(list(find_replaced_images(data, eval_set.images)))
    list_path = data.resolve_file(split if data.has_key(split) else "train")  # as in C, train is the fallback for valid
    eval_set = replace(eval_set, train_overlap_count=count_train_overlap(data, eval_set.images))
    if eval_set.train_overlap_count and list_path != data.resolve_file("train"):
        logger.warning(f"{list_path}: {eval_set.train_overlap_count:,} of its images {_TRAIN_OVERLAP_WARNING}")
    if eval_set.protocol.metric == "top":
        if data.has_key("leaves"):
            raise data.section.make_error("leaves is not supported", "leaves", "the tree's own leaves are ranked")
        top = data.section.get_int("top", 1, 1) if top is None else top
        class_ids = read_class_ids(data, eval_set.images, info.classes).tolist()
        return replace(eval_set, class_ids=class_ids, top=min(top, info.classes), source=str(list_path))
    if annotations is None:
        source = f"the labels of {list_path}"
        ground_truths = load_label_ground_truth(data, split, eval_set.images, len(eval_set.names))
    else:
        source = str(annotations)
        ground_truths = load_coco_ground_truth(read_coco(annotations), annotations, eval_set.images, eval_set.names)
    return attach_ground_truth(eval_set, ground_truths, source, thresh, iou_thresh, points)


def build_unlabeled_eval_set(
    info: ModelInfo,
    data: DataFile,
    metric: Metric | None,
    *,
    split: str = "valid",
    names: Sequence[str] | None = None,
    fitting: Fitting | None = None,
    min_score: float | None = None,
    nms: float | None = None,
    tile: int | None = None,
) -> EvalSet:
    """Build a set without ground truth."""
    protocol = build_protocol(info, metric, fitting=fitting, min_score=min_score, nms=nms, tile=tile)
    if protocol.metric == "top":
        return EvalSet(protocol, data.read_images(split), data.read_classifier_names(info.classes))
    class_map = read_map(data.resolve_file("map"), info.classes) if data.has_key("map") else info.class_map
    dataset_names = data.read_names() or []
    if class_map and len(dataset_names) == len(class_map) < info.classes:
        return EvalSet(protocol, data.read_images(split), dataset_names, class_map)
    if len(dataset_names) > info.classes:
        message = f"has {len(dataset_names)} names, but {info.path.name} has {info.classes} classes"
        raise DarknetError(message, data.resolve_file("names"), hint="is this the model that was trained on this set?")
    if names and names != make_placeholder_names(len(names)) and find_misplaced_class(dataset_names, names):
        message = "has the model's classes in another order, so each would be scored against another's labels"
        hint = f"`darknet-py init {data.path} --from {info.path} --classes ...` renumbers the labels"
        raise DarknetError(message, data.resolve_file("names"), hint=hint)
    names = data.read_names(info.classes) or names or make_placeholder_names(info.classes)
    return EvalSet(
        protocol, data.read_images(split), [names[class_id] for class_id in class_map] or list(names), class_map
    )


def build_protocol(
    info: ModelInfo,
    metric: Metric | None,
    *,
    fitting: Fitting | None = None,
    min_score: float | None = None,
    nms: float | None = None,
    tile: int | None = None,
) -> EvalProtocol:
    """Fill in the defaults: those of C's `detector map` for "voc", and of `detector valid` for "coco"."""
    metric = metric or ("voc" if info.is_detector else "top")
    if metric not in get_args(Metric):
        raise DarknetError(f"unknown metric {metric!r}", hint="choose from voc, coco and top")
    if not (info.is_classifier if metric == "top" else info.is_detector):
        model_type, other_command = (
            ("classifier", "detector map") if metric == "top" else ("detector", "classifier valid")
        )
        hint = f"use `{other_command}`" if info.is_detector or info.is_classifier else None
        raise DarknetError(f"is not a {model_type}", info.path, hint=hint)
    size, dialect = info.input_size, info.dialect
    if metric == "top":
        fitting = fitting or ("square" if dialect.valid_crops_first else "crop")
        return EvalProtocol(metric, size, fitting, dialect.name)
    defaults = (MAP_MIN_SCORE, MAP_NMS) if metric == "voc" else (dialect.valid_thresh, dialect.valid_nms)
    min_score, nms = defaults[0] if min_score is None else min_score, defaults[1] if nms is None else nms
    check_fractions(min_score=min_score, nms=nms)
    return EvalProtocol(
        metric, size, fitting or info.fitting, dialect.name, min_score, nms, info.tile if tile is None else tile
    )


def check_scoring_options(
    metric: Metric | None, thresh: float, iou_thresh: float, points: int, top: int | None
) -> None:
    """Raise DarknetError if one of these options of `evaluate` is invalid."""
    if points < 0 or points == 1 or points > 100_000:
        raise DarknetError(f"points={points} is not possible", hint="use 0, 11 (VOC 2007) or 101 (COCO)")
    if metric == "coco" and (points or iou_thresh != 0.5):
        raise DarknetError("the COCO metrics have their own -points and -iou_thresh", hint="leave them out")
    check_fractions(thresh=thresh, iou_thresh=iou_thresh)
    if top is not None and top < 1:
        raise DarknetError(f"top={top} is not 1 or more")


def attach_ground_truth(
    eval_set: EvalSet, ground_truths: Sequence[GroundTruth], source: str, thresh: float, iou_thresh: float, points: int
) -> EvalSet:
    """Return `eval_set` with a detector's ground truth and matching options. Raise if there is no box."""
    if all(ground_truth.ignored.all() for ground_truth in ground_truths):
        raise DarknetError(f"there is no box to find in {source}", hint="mAP needs labelled objects")
    thresh = max(thresh, eval_set.protocol.min_score)  # lower scores are already dropped
    return replace(
        eval_set, ground_truths=ground_truths, source=source, thresh=thresh, iou_thresh=iou_thresh, points=points
    )


def count_train_overlap(data: DataFile, images: Sequence[Path]) -> int:
    """Count the `images` that are in the train list under any name or link. `darknet-py check` finds copies too."""
    try:
        train_identities = set(map(get_file_identity, data.read_images("train")))
    except DarknetError:  # an evaluation-only machine may lack the train images
        return 0
    return sum(get_file_identity(image) in train_identities for image in images)
