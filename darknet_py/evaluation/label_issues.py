"""Compare detections with labels: the confusion matrix, and the labels that are likely wrong."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from darknet_py.inference.detections import Detections
from darknet_py.ops.boxes import compute_pairwise_ioa, compute_pairwise_iou
from darknet_py.ops.nms import apply_batched_nms

from .ground_truth import GroundTruth
from .voc import VocReport

MAX_MATRIX_CLASSES = 30  # more would be illegible
MATCH_IOU_THRESHOLD = 0.5  # above it, a detection and a label are the same object
MIN_SUSPICION = 0.15  # lower values are mostly false negatives of a weak model
IssueType = Literal["missing", "spurious", "misclassed"]
ISSUE_TYPES: tuple[IssueType, ...] = ("missing", "spurious", "misclassed")


class LabelIssue(NamedTuple):
    """A label that is likely wrong, or an object that likely lacks one."""

    suspicion: float  # from 0 to 1; a ranking score, not a probability
    issue_type: IssueType
    label_class_id: int | None  # None for "missing"
    detected_class_id: int | None  # None for "spurious"
    xyxy: tuple[float, ...]  # in pixels of the image


def find_label_issues(report: VocReport) -> list[list[LabelIssue]]:
    """Return each image's label issues, by descending suspicion."""
    recalls = np.array([class_score.counts.recall for class_score in report.classes])
    issues_by_image = []
    for detections, ground_truth in zip(report.detections, report.eval_set.ground_truths):
        issues = _find_image_issues(detections, ground_truth, recalls, report.eval_set.thresh)
        issues.sort(key=lambda issue: -issue.suspicion)
        issues_by_image.append([issue for issue in issues if issue.suspicion >= MIN_SUSPICION])
    return issues_by_image


def _find_image_issues(
    detections: Detections, ground_truth: GroundTruth, recalls: np.ndarray, thresh: float
) -> list[LabelIssue]:
    """Return one image's label issues. `recalls` holds each class's recall over the data set."""
    boxes, scores, issues = ground_truth.scale_boxes(detections.size), detections.confidence, []
    iou = compute_pairwise_iou(detections.xyxy, boxes)
    overlapping, same_class = iou > MATCH_IOU_THRESHOLD, detections.class_id[:, None] == ground_truth.class_id
    unmatched = (scores > thresh) & ~(overlapping & same_class).any(1)
    for column in np.flatnonzero(~ground_truth.ignored):
        class_id, box = int(ground_truth.class_id[column]), tuple(boxes[column].tolist())
        label_score = float(scores[overlapping[:, column] & same_class[:, column]].max(initial=0))
        conflicting_rows = np.flatnonzero(overlapping[:, column] & unmatched & (scores > label_score))
        if len(conflicting_rows):
            suspicion = float(scores[conflicting_rows[0]]) - label_score
            issues.append(
                LabelIssue(suspicion, "misclassed", class_id, int(detections.class_id[conflicting_rows[0]]), box)
            )
        elif label_score <= thresh and thresh > 0:
            # A false negative is weak evidence if the class has low recall, or is detected nearby.
            nearby_score = float((scores * iou[:, column])[same_class[:, column]].max(initial=0))
            suspicion = recalls[class_id] * (1 - label_score / thresh) * (1 - nearby_score) / 2
            issues.append(LabelIssue(float(suspicion), "spurious", class_id, None, box))
    unlabeled_rows = np.flatnonzero((scores > thresh) & ~overlapping.any(1))
    group_ids = np.zeros(len(unlabeled_rows), int)
    for row in unlabeled_rows[
        apply_batched_nms(detections.xyxy[unlabeled_rows], scores[unlabeled_rows], group_ids, MATCH_IOU_THRESHOLD)
    ]:
        if (
            compute_pairwise_ioa(detections.xyxy[[row]], boxes[ground_truth.ignored]).max(initial=0)
            <= MATCH_IOU_THRESHOLD
        ):  # not inside an ignored box, such as a crowd
            suspicion = float(scores[row] * (1 - iou[row, same_class[row]].max(initial=0)))
            box = tuple(detections.xyxy[row].clip(0, detections.size * 2).tolist())
            issues.append(LabelIssue(suspicion, "missing", None, int(detections.class_id[row]), box))
    return issues


def compute_confusion_pairs(report: VocReport) -> np.ndarray:
    """Return (N, 2) pairs of true and predicted class ids, with -1 for a false positive or a miss."""
    eval_set, pairs = report.eval_set, []
    for detections, ground_truth in zip(report.detections, eval_set.ground_truths):
        pairs += _pair_classes(detections[detections.confidence > eval_set.thresh], ground_truth, eval_set.iou_thresh)
    return np.array(pairs, int).reshape(-1, 2)


def _pair_classes(detections: Detections, ground_truth: GroundTruth, iou_threshold: float) -> list[tuple[int, int]]:
    """Give each label the class of the highest-scoring detection on it, whether or not that class is right.

    Darknet reports a box once for each class above the threshold. Those lower-scoring classes are not counted.
    """
    iou_matrix = compute_pairwise_iou(detections.xyxy, ground_truth.scale_boxes(detections.size))
    predicted = np.full(len(ground_truth.class_id), -1)
    false_positives = []
    for class_id, ious in zip(detections.class_id.tolist(), iou_matrix):
        candidates = (ious > iou_threshold) & ~ground_truth.ignored
        # Of overlapping labels, such as a rider and a bicycle, prefer an unmatched one of the same class.
        preferred = candidates & (ground_truth.class_id == class_id) & (predicted < 0)
        if candidates.any():
            index = np.where(preferred if preferred.any() else candidates, ious, 0).argmax()
            if predicted[index] < 0:
                predicted[index] = class_id
            elif predicted[index] == class_id:  # a duplicate
                false_positives.append((-1, class_id))
        elif not (ious > iou_threshold).any():
            false_positives.append((-1, class_id))
    counted = ~ground_truth.ignored
    return [*zip(ground_truth.class_id[counted].tolist(), predicted[counted].tolist()), *false_positives]


def build_confusion_matrix(pairs: np.ndarray, names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the headings and the counts by true and predicted class. The least frequent classes share one row."""
    frequency = np.bincount(pairs[pairs >= 0], minlength=len(names))
    shown_class_ids = np.sort(np.argsort(-frequency, kind="stable")[:MAX_MATRIX_CLASSES])
    headings = [names[class_id] for class_id in shown_class_ids.tolist()]
    if len(names) > MAX_MATRIX_CLASSES:
        headings.append("(others)")
    class_to_index = np.full(len(names) + 1, len(shown_class_ids))
    class_to_index[shown_class_ids], class_to_index[-1] = np.arange(len(shown_class_ids)), len(headings)
    if (pairs < 0).any():
        headings.append("(nothing)")
    counts = np.zeros((len(headings), len(headings)), int)
    np.add.at(counts, tuple(class_to_index[pairs].T), 1)
    return headings, counts


def compute_cell_shades(counts: np.ndarray) -> np.ndarray:
    """Map counts to shades from 0 to 1, by a square root so that small counts stay visible."""
    return np.sqrt(counts / max(counts.max(), 1))
