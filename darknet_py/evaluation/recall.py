"""`detector recall`: the class-agnostic recall of a detector's proposals."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from darknet_py.engine import Engine
from darknet_py.inference.decode import check_finite, decode_heads
from darknet_py.ops.boxes import compute_pairwise_iou, cxcywh_to_xyxy
from darknet_py.ops.nms import apply_batched_nms
from darknet_py.ops.resize import ResizePlan
from darknet_py.utils.arrays import Array, to_numpy

from .protocol import EvalProtocol, EvalSet

if TYPE_CHECKING:
    from darknet_py.model import Model

MIN_OBJECTNESS, NMS_THRESHOLD = 0.001, 0.4  # fixed in C


class RecallTotals(NamedTuple):
    """Totals over the first images of a list."""

    image_count: int = 0
    matched_count: int = 0
    ground_truth_count: int = 0
    proposal_count: int = 0
    iou_sum: float = 0.0  # of each ground-truth box's highest IoU

    @property
    def recall(self) -> float:
        return self.matched_count / max(self.ground_truth_count, 1)

    @property
    def average_iou(self) -> float:
        return self.iou_sum / max(self.ground_truth_count, 1)

    def __str__(self) -> str:
        """Format the totals as C's progress line."""
        return (
            f"{self.image_count - 1:5} {self.matched_count:5} {self.ground_truth_count:5}\tRPs/Img: "
            f"{self.proposal_count / self.image_count:.2f}"
            f"\tIOU: {self.average_iou:.2%}\tRecall:{self.recall:.2%}"
        )


def iterate_recall_totals(model: "Model", eval_set: EvalSet) -> Iterator[RecallTotals]:
    """Yield the totals after each image."""
    task = model.create_task(partial(_decode_proposals, eval_set.protocol), eval_set.protocol.fitting)
    totals = RecallTotals()
    for (_, ground_truth), _, proposals, _ in task.run_batches(
        zip(eval_set.images, eval_set.ground_truths), itemgetter(0)
    ):
        best_ious = compute_pairwise_iou(ground_truth.scale_boxes((1, 1))[~ground_truth.ignored], proposals).max(
            1, initial=0
        )
        totals = RecallTotals(
            totals.image_count + 1,
            totals.matched_count + int((best_ious > eval_set.iou_thresh).sum()),
            totals.ground_truth_count + len(best_ious),
            totals.proposal_count + len(proposals),
            totals.iou_sum + float(best_ious.sum()),
        )
        yield totals


def _decode_proposals(
    protocol: EvalProtocol, engine: Engine, head_outputs: list[Array], plans: Sequence[ResizePlan]
) -> Iterator[np.ndarray]:
    """Yield each image's (N, 4) xyxy boxes in fractions of it, after class-agnostic NMS by objectness."""
    decoded = decode_heads(engine.graph, head_outputs, protocol.size)
    for plan, boxes, objectness in zip(plans, *map(to_numpy, decoded[:2])):
        check_finite(engine.graph, objectness)
        mask = objectness > protocol.min_score
        check_finite(engine.graph, boxes[mask])
        xyxy = cxcywh_to_xyxy(plan.map_boxes_to_source(boxes[mask]))
        yield xyxy[apply_batched_nms(xyxy, objectness[mask], np.zeros(len(xyxy), int), protocol.nms)]
