"""Run a model on an EvalSet's images, as its protocol specifies."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from darknet_py.distributed import SINGLE_PROCESS, DistributedContext
from darknet_py.inference.decode import find_top_classes
from darknet_py.inference.detections import Detections
from darknet_py.job import Entry
from darknet_py.utils.progress import create_progress_bar

from .protocol import EvalSet

if TYPE_CHECKING:
    from darknet_py.inference.predictor import Predictor


def predict_shard(model: "Predictor", eval_set: EvalSet, context: DistributedContext = SINGLE_PROCESS) -> Iterator[Any]:
    """Yield the Detections, or the top class ids, of each image in this rank's shard."""
    return _predict_images(model, eval_set, context.select_shard(eval_set.images))


def predict_chunks(model: "Predictor", eval_set: EvalSet, chunks: list[range]) -> Generator[Entry]:
    """Yield a `Job`'s entry for each image of `chunks`."""
    images = [eval_set.images[index] for chunk in chunks for index in chunk]
    yield from map(Entry, chain.from_iterable(chunks), _predict_images(model, eval_set, images))


def _predict_images(model: "Predictor", eval_set: EvalSet, images: Sequence[Path]) -> Iterator[Any]:
    protocol = eval_set.protocol
    if protocol.metric == "top":
        scores = model.classify_stream(images, protocol.fitting)
        results: Iterator[Any] = (find_top_classes(probabilities, eval_set.top) for probabilities in scores)
    else:
        stream = model.detect_stream(
            images,
            protocol.min_score,
            protocol.nms,
            classes=eval_set.class_map or None,
            hier=None,
            fitting=protocol.fitting,
            tile=protocol.tile,
            pixel_nms=protocol.metric == "coco",
        )
        results = (_align_with_labels(detections, eval_set) for detections in stream)
    with create_progress_bar(results, "evaluating", len(images)) as bar:
        yield from bar


def _align_with_labels(detections: Detections, eval_set: EvalSet) -> Detections:
    """Map to the labels' class ids, and for COCO clip the boxes to the image as `detector valid` does."""
    if eval_set.class_map:
        rows, class_id = (detections.class_id[:, None] == eval_set.class_map).nonzero()
        detections = replace(detections[rows], class_id=class_id)
    if eval_set.protocol.metric == "coco":
        detections = replace(detections, xyxy=detections.xyxy.clip(0, np.array(detections.size * 2, np.float32)))
    return replace(detections, names=eval_set.names)
