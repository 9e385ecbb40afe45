"""Match C's detections with this package's, and separate real differences from those due to rounding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from darknet_py.inference.detections import Detections
from darknet_py.model import Model
from darknet_py.ops.boxes import compute_pairwise_iou
from darknet_py.ops.image_io import ImageLike
from darknet_py.ops.nms import apply_batched_nms
from darknet_py.types import Fitting

from .report import ResultPair, ScoredResult
from .tolerances import Tolerance

HIER_THRESHOLD = 0.5  # C's default
MAX_DETECTIONS = 1000  # per image; random weights give very many


def convert_to_detections(rows: np.ndarray, template: Detections) -> Detections:
    """Convert C's rows of left, top, right, bottom, score and class, with the names and size of `template`."""
    rows = rows[np.argsort(-rows[:, 4], kind="stable")]
    return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(np.intp), template.names, template.size)


@dataclass
class DetectionComparator:
    """Compares the detections above `thresh` in one image."""

    model: Model
    image: ImageLike
    thresh: float
    nms: float
    tolerance: Tolerance
    fitting: Fitting | None = None
    pixel_nms: bool = False
    clip: Callable[[Detections], np.ndarray] = lambda detections: detections.xyxy  # the boxes as C would report them
    label: str = ""  # of the image

    def build_pairs(self, reference: Detections, actual: Detections) -> list[ResultPair]:
        """Return a pair for every detection in `reference` or `actual`, by descending score."""
        reference, actual = (detections[detections.confidence > self.thresh] for detections in (reference, actual))
        matched_rows = self._match_detections(reference, actual)
        results = [self._make_pair(reference[i], actual[j], True) for i, j in enumerate(matched_rows) if j >= 0]
        reference_unmatched, actual_unmatched = matched_rows < 0, ~np.isin(range(len(actual)), matched_rows)
        if reference_unmatched.any() or actual_unmatched.any():
            results += self._pair_unmatched(reference, actual, reference_unmatched, actual_unmatched)
        return sorted(results, key=lambda pair: -(pair.c or pair.actual or ScoredResult(0)).score)

    @cached_property
    def _candidates(self) -> Detections:
        """Return this package's detections before NMS, down to slightly below `thresh`."""
        min_score = min(max(self.thresh - self.tolerance.score, self.thresh / 2), 1)
        return self.model.detect(self.image, min_score, 0, hier=HIER_THRESHOLD, fitting=self.fitting, tile=0)

    def _match_detections(self, expected: Detections, actual: Detections, clipped: bool = True) -> np.ndarray:
        """Return, for each expected detection, the row of `actual` that equals it within the tolerance, or -1."""
        boxes, pixel_tolerance = (
            self.clip(actual) if clipped else actual.xyxy,
            self.tolerance.compute_pixel_limits(actual.xyxy),
        )
        matched_rows, unmatched_mask = np.full(len(expected), -1), np.ones(len(actual), bool)
        for index, (box, score, class_id) in enumerate(zip(expected.xyxy, expected.confidence, expected.class_id)):
            rows = np.flatnonzero(unmatched_mask & (actual.class_id == class_id))
            box_error = abs(boxes[rows] - box).max(1) / pixel_tolerance[rows]
            error = np.maximum(box_error, abs(actual.confidence[rows] - score) / self.tolerance.score)
            if (error <= 1).any():
                matched_rows[index] = rows[np.nanargmin(error)]
                unmatched_mask[matched_rows[index]] = False
        return matched_rows

    def _pair_unmatched(
        self, reference: Detections, actual: Detections, reference_unmatched: np.ndarray, actual_unmatched: np.ndarray
    ) -> Iterator[ResultPair]:
        """Pair unmatched detections. One agrees only if it is a pre-NMS candidate that rounding could drop."""
        reference_rows = self._match_detections(reference, self._candidates)
        actual_rows = self._match_detections(actual, self._candidates, clipped=False)
        reference_ties = self._is_droppable(reference_unmatched, reference_rows, actual_rows)
        actual_ties = self._is_droppable(actual_unmatched, actual_rows, reference_rows)
        yield from (self._make_pair(reference[i], None, True) for i in np.flatnonzero(reference_ties))
        yield from (self._make_pair(None, actual[j], True) for j in np.flatnonzero(actual_ties))
        yield from self._pair_differences(
            reference[reference_unmatched & ~reference_ties], actual[actual_unmatched & ~actual_ties]
        )

    def _is_droppable(self, unmatched: np.ndarray, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        """Return which `unmatched` detections one implementation could keep and the other drop by rounding alone.

        `rows` and `other_rows` are each implementation's detections as indices into the candidates, or -1.
        """
        droppable, tie, iou_tolerance = unmatched & (rows >= 0), self.tolerance.tie, self.tolerance.iou
        detections = self._candidates[rows[droppable]]
        same_output, other_output = (
            self._candidates[candidate_rows[candidate_rows >= 0]] for candidate_rows in (rows, other_rows)
        )
        at_threshold = detections.confidence < self.thresh + tie
        may_be_suppressed = self._is_suppressed(detections, other_output, self.nms - iou_tolerance, tie)
        must_be_suppressed = self._is_suppressed(detections, same_output, self.nms + iou_tolerance, 0)
        droppable[droppable] = (at_threshold | may_be_suppressed) & ~must_be_suppressed
        return droppable

    def _is_suppressed(self, detections: Detections, competitors: Detections, nms: float, tie: float) -> np.ndarray:
        """Return which `detections` NMS would suppress if the `competitors` scored `tie` higher."""
        box_scale = np.array(1 if self.pixel_nms else detections.size * 2)
        exponent = self.model.graph.detectors[-1].nms_exponent
        candidate_pairs = (
            (detections.class_id[:, None] == competitors.class_id)
            & (detections.confidence[:, None] < competitors.confidence + tie)
            & (compute_pairwise_iou(detections.xyxy, competitors.xyxy) > nms)
        )
        suppressed = np.zeros(len(detections), bool)
        for i, j in np.argwhere(candidate_pairs):
            box_pair = np.stack((competitors.xyxy[j], detections.xyxy[i])) / box_scale
            suppressed[i] |= len(apply_batched_nms(box_pair, np.ones(2), np.zeros(2, int), nms, exponent)) == 1
        return suppressed

    def _pair_differences(self, reference: Detections, actual: Detections) -> Iterator[ResultPair]:
        """Yield the detections that differ, pairing those that overlap and have the same class."""
        iou = np.nan_to_num(compute_pairwise_iou(reference.xyxy, self.clip(actual)))
        iou[reference.class_id[:, None] != actual.class_id] = 0
        unmatched_mask = np.ones(len(actual), bool)
        for i, row_iou in enumerate(iou):
            rows = np.flatnonzero(unmatched_mask & (row_iou > 0.5))
            if len(rows):
                unmatched_mask[j := rows[row_iou[rows].argmax()]] = False
            yield self._make_pair(reference[i], actual[j] if len(rows) else None, False)
        yield from (self._make_pair(None, actual[j], False) for j in np.flatnonzero(unmatched_mask))

    def _make_pair(self, reference: Detections | None, actual: Detections | None, agrees: bool) -> ResultPair:
        """Make a pair from at most one reference and one actual detection."""
        reference_result = actual_result = None
        if reference:
            class_id, reference_result = (
                reference.class_id[0],
                ScoredResult(float(reference.confidence[0]), tuple(reference.xyxy[0].tolist())),
            )
        if actual:
            class_id, actual_result = (
                actual.class_id[0],
                ScoredResult(float(actual.confidence[0]), tuple(self.clip(actual)[0].tolist())),
            )
        return ResultPair(self.model.names[class_id], reference_result, actual_result, agrees, self.label)
