"""Match one image's detections to its ground truth, by the rule of Darknet's `detector map`."""

from typing import NamedTuple

import numpy as np

from darknet_py.inference.detections import Detections
from darknet_py.ops.boxes import compute_pairwise_iou

from .ground_truth import GroundTruth

MAX_PAIRS_PER_CHUNK = 1 << 20  # bounds the memory of matching a crowded image


class DetectionMatches(NamedTuple):
    """The matching result for one image's detections, which are sorted by descending score."""

    ground_truth_index: np.ndarray  # (n,) of the box that a true positive matched, else -1
    iou: np.ndarray  # (n,) with that box, else 0
    counted: np.ndarray  # (n,) False for a detection that matches only an ignored box

    @property
    def true_positive(self) -> np.ndarray:
        """(n,) mask of the true positives."""
        return self.ground_truth_index >= 0


def match_detections(detections: Detections, ground_truth: GroundTruth, iou_thresh: float) -> DetectionMatches:
    """Match each detection to the box of its class with the highest IoU. A box's first match is the true positive.

    Unlike in COCO, a detection whose best box is already matched does not try another.
    """
    detection_count, boxes = len(detections), ground_truth.scale_boxes(detections.size).astype(np.float32)
    best_index, iou, matches_ignored = (
        np.zeros(detection_count, int),
        np.zeros(detection_count),
        np.zeros(detection_count, bool),
    )
    candidate_rows = np.flatnonzero(np.isin(detections.class_id, ground_truth.class_id))
    chunk_size = max(1, MAX_PAIRS_PER_CHUNK // max(len(boxes), 1))
    for start in range(0, len(candidate_rows) if len(boxes) else 0, chunk_size):
        rows = candidate_rows[start : start + chunk_size]
        iou_matrix = np.nan_to_num(compute_pairwise_iou(detections.xyxy[rows], boxes))
        iou_matrix[detections.class_id[rows, None] != ground_truth.class_id] = 0
        matches_ignored[rows] = (iou_matrix[:, ground_truth.ignored] > iou_thresh).any(1)
        iou_matrix[:, ground_truth.ignored] = 0
        best_index[rows], iou[rows] = iou_matrix.argmax(1), iou_matrix.max(1)
    is_matched = iou > iou_thresh
    _, first_matches = np.unique(best_index[is_matched], return_index=True)
    true_positive = np.zeros(detection_count, bool)
    true_positive[np.flatnonzero(is_matched)[first_matches]] = True
    return DetectionMatches(
        np.where(true_positive, best_index, -1), np.where(true_positive, iou, 0), is_matched | ~matches_ignored
    )
