"""Accuracy on a labeled dataset: Darknet's mAP, the COCO metrics, and a classifier's top-k.

`evaluate` calls `build_eval_set`, which reads the labels, and `score_model`, which may be distributed over ranks.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

from darknet_py.data.datafile import DataFile
from darknet_py.data.load import is_dataset_path, load_dataset
from darknet_py.distributed import SINGLE_PROCESS, DistributedContext
from darknet_py.errors import DarknetError
from darknet_py.inference.options import DEFAULT_THRESH
from darknet_py.job import CHUNK_SIZE, Job, split_into_chunks
from darknet_py.types import Fitting, PathLike

from .coco import CocoReport, score_coco
from .datasets import build_dataset_eval_set, find_own_data_file
from .predict import predict_chunks, predict_shard
from .protocol import EvalSet, Metric, build_eval_set
from .top_k import TopKReport, score_top_k
from .voc import VocReport, score_voc

if TYPE_CHECKING:
    from darknet_py.inference.predictor import Predictor

__all__ = ["EvalSet", "Report", "build_eval_set", "evaluate", "predict_shard", "score_model", "score_results"]
Report = VocReport | CocoReport | TopKReport


@overload
def evaluate(
    model: "Predictor",
    data: PathLike | DataFile,
    metric: Literal["voc"],
    *,
    split: str = ...,
    annotations: PathLike | None = ...,
    thresh: float = ...,
    iou_thresh: float = ...,
    points: int = ...,
    names: Sequence[str] | None = ...,
    fitting: Fitting | None = ...,
    min_score: float | None = ...,
    nms: float | None = ...,
    tile: int | None = ...,
) -> VocReport: ...
@overload
def evaluate(
    model: "Predictor",
    data: PathLike | DataFile,
    metric: Literal["coco"],
    *,
    split: str = ...,
    annotations: PathLike | None = ...,
    thresh: float = ...,
    names: Sequence[str] | None = ...,
    fitting: Fitting | None = ...,
    min_score: float | None = ...,
    nms: float | None = ...,
    tile: int | None = ...,
) -> CocoReport: ...
@overload
def evaluate(
    model: "Predictor",
    data: PathLike | DataFile,
    metric: Literal["top"],
    *,
    split: str = ...,
    top: int | None = ...,
    names: Sequence[str] | None = ...,
    fitting: Fitting | None = ...,
) -> TopKReport: ...
@overload
def evaluate(
    model: "Predictor",
    data: PathLike | DataFile,
    metric: Metric | None = ...,
    *,
    split: str = ...,
    annotations: PathLike | None = ...,
    thresh: float = ...,
    iou_thresh: float = ...,
    points: int = ...,
    top: int | None = ...,
    names: Sequence[str] | None = ...,
    fitting: Fitting | None = ...,
    min_score: float | None = ...,
    nms: float | None = ...,
    tile: int | None = ...,
) -> VocReport | Any: ...
def evaluate(
    model: "Predictor",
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
) -> Report:
    """Score a model on a labeled dataset.

    Args:
        model: A model or a loaded export.
        data: A .data file; or a project or any other dataset that `init_project` reads, whose classes are
            matched to the model's by name.
        metric: "voc" (as `detector map`; a detector's default), "coco", or "top" (a classifier's default).
        split: The .data key that lists the images, or a dataset's split or "all". A dataset without valid
            images has its test images scored, or else all.
        annotations: A COCO JSON file to take the ground truth from, in place of the label files.
        thresh: The score above which TP, FP and FN are counted.
        iou_thresh: For "voc", the IoU that a true positive must exceed.
        points: For "voc", the number of recalls that AP averages over. 0 gives the area under the curve.
        top: For "top", the k of top-k accuracy. The default is the .data file's `top`, or 1.
        names: The model's class names. The default is `model.names`.
        fitting: How images are resized to the input. The default is that of C's command.
        min_score: Drop detections at or below this score. The default is that of C's command.
        nms: The IoU threshold of NMS. The default is that of C's command.
        tile: Detect in tiles of this many pixels, or with 0 in whole images. The default is as the model was trained.

    Returns:
        The metric's report. `report.value` is the headline figure, from 0 to 1.

    Raises:
        DarknetError: A label or image is invalid, or the metric or an option does not suit the model.
        OSError: A file cannot be opened.
    """
    options: dict[str, Any] = {"split": split, "thresh": thresh, "iou_thresh": iou_thresh, "points": points, "top": top}
    options |= {"fitting": fitting, "min_score": min_score, "nms": nms, "tile": tile}
    options["names"] = model.names if names is None else names
    if not isinstance(data, DataFile) and is_dataset_path(Path(data)):
        own_data_file = find_own_data_file(model.info, data)
        if not own_data_file or split == "all":
            if annotations is not None:
                raise DarknetError("has its own labels, so `annotations` cannot be given", data)
            dataset = load_dataset(Path(data), not model.info.is_detector)
            dataset.report.log_warnings()
            return score_model(model, build_dataset_eval_set(model.info, dataset, data, metric, **options))
        data = own_data_file
    return score_model(model, build_eval_set(model.info, data, metric, annotations=annotations, **options))


def score_model(model: "Predictor", eval_set: EvalSet, context: DistributedContext = SINGLE_PROCESS) -> Report:
    """Run this rank's shard of the images, and return the report for all of them."""
    return score_results(eval_set, predict_shard(model, eval_set, context), context)


def score_as_job(
    model: "Predictor", eval_set: EvalSet, context: DistributedContext, keep_detections: bool = False
) -> Report:
    """Do as `score_model`, saving a detector's progress so that the same call continues after a stop.

    A VOC report's pictures and label issues need `keep_detections`, which takes memory for each image.
    """
    if eval_set.protocol.metric == "top":
        return score_model(model, eval_set, context)
    chunks, options = split_into_chunks(0, len(eval_set.images)), (eval_set.protocol, eval_set.class_map)
    job = Job(model, context, eval_set.images, chunks, options)
    with closing(job.run_shard(partial(predict_chunks, model, eval_set))) as shard:
        results = (replace(entry.detections, names=eval_set.names) for entry in chain.from_iterable(shard))
        report = score_results(eval_set, results, replace(context, block_size=CHUNK_SIZE), keep_detections)
    job.remove_progress()
    return report


def score_results(
    eval_set: EvalSet,
    results: Iterable[Any],
    context: DistributedContext = SINGLE_PROCESS,
    keep_detections: bool = True,
) -> Report:
    """Compute the report from each image's Detections or top class ids, consuming `results` one at a time."""
    if eval_set.protocol.metric == "top":
        return score_top_k(eval_set, context.gather_shards(results))
    if eval_set.protocol.metric == "coco":
        return score_coco(eval_set, results, context)
    return score_voc(eval_set, results, context, keep_detections)


def convert_to_voc_report(report: VocReport | CocoReport) -> VocReport:
    """Return the report for the same detections, matched by Darknet's rule."""
    return report if isinstance(report, VocReport) else score_voc(report.eval_set, report.detections)
