"""The mAP of Darknet's `detector map`, which is PASCAL VOC's."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np

from darknet_py.distributed import SINGLE_PROCESS, DistributedContext
from darknet_py.inference.detections import Detections

from .ground_truth import GroundTruth
from .matcher import match_detections
from .protocol import EvalSet

SCORE_THRESHOLDS = np.arange(1001) / 1000  # at which the curves are sampled
MAX_RETAINED_DETECTIONS = 300  # per image, for plots, plus two for each ground-truth box
# An untrained head has 250,000 false positives per image, and AP needs every score. Above this many
# bytes they are spooled to a temporary file, and read back in chunks of this size.
SPOOL_BYTES = 16 << 20


class DetectionCounts(NamedTuple):
    """The TP, FP and FN counts for detections with a score above `thresh`."""

    thresh: float
    tp: int
    fp: int
    fn: int
    average_iou: float  # as in C, a false positive counts as 0

    @property
    def precision(self) -> float:
        return self.tp / max(self.tp + self.fp, 1)

    @property
    def recall(self) -> float:
        return self.tp / max(self.tp + self.fn, 1)

    @property
    def f1(self) -> float:
        return 2 * self.tp / max(2 * self.tp + self.fp + self.fn, 1)

    def as_dict(self) -> dict[str, Any]:
        """Return the counts and their ratios as a --json record."""
        return {
            "thresh": self.thresh,
            "tp": self.tp,
            "fp": self.fp,
            "fn": self.fn,
            "average_iou": self.average_iou,
            "precision": self.precision,
            "recall": self.recall,
            "f1": self.f1,
        }


class ThresholdCurves(NamedTuple):
    """The true and false positive counts above each of `SCORE_THRESHOLDS`."""

    tp: np.ndarray
    fp: np.ndarray
    ground_truth_count: int

    @property
    def precision(self) -> np.ndarray:
        return self.tp / np.maximum(self.tp + self.fp, 1)

    @property
    def recall(self) -> np.ndarray:
        return self.tp / max(self.ground_truth_count, 1)

    @property
    def f1(self) -> np.ndarray:
        return 2 * self.tp / np.maximum(self.tp + self.fp + self.ground_truth_count, 1)

    def find_best_f1_index(self, min_score: float) -> int:
        """Return the index of the threshold with the highest F1; among ties, the middle one."""
        f1 = np.where(min_score <= SCORE_THRESHOLDS, self.f1, -1)
        best_indices = np.flatnonzero(f1 == f1.max())
        return int(best_indices[len(best_indices) // 2])


@dataclass(frozen=True)
class ClassScore:
    """One class's AP, counts and curves."""

    name: str
    ground_truth_count: int
    ap: float
    counts: DetectionCounts
    best: DetectionCounts  # at this class's threshold with the best F1
    curves: ThresholdCurves = field(repr=False, compare=False)
    ranks: np.ndarray = field(repr=False, compare=False)  # of the true positives among the class's detections


@dataclass(frozen=True, repr=False, eq=False)
class VocReport:
    """Darknet's mAP, with the counts and curves of each class and of all classes together."""

    eval_set: EvalSet
    detections: Sequence[Detections]  # each image's highest-scoring; empty without `keep_detections`
    classes: list[ClassScore]
    counts: DetectionCounts  # of all classes
    best: DetectionCounts  # at the threshold with the best F1
    curves: ThresholdCurves

    @property
    def value(self) -> float:
        """The mAP. As in C, a class without ground truth counts as 0."""
        return float(np.mean([class_score.ap for class_score in self.classes]))

    @property
    def map_of_present_classes(self) -> float:
        """The mAP over the classes that have ground truth."""
        return float(np.mean([class_score.ap for class_score in self.classes if class_score.ground_truth_count]))

    def as_dict(self) -> dict[str, Any]:
        """Return the record that --json prints."""
        record = self.eval_set.as_dict()
        record["protocol"] |= {"iou_thresh": self.eval_set.iou_thresh, "points": self.eval_set.points}
        return record | {
            "map": self.value,
            "map_of_present_classes": self.map_of_present_classes,
            "counts": self.counts.as_dict(),
            "best_f1": self.best.as_dict(),
            "classes": [
                {
                    "class_id": class_id,
                    "name": class_score.name,
                    "truths": class_score.ground_truth_count,
                    "ap": class_score.ap,
                }
                | class_score.counts.as_dict()
                | {"best_f1": class_score.best.as_dict()}
                for class_id, class_score in enumerate(self.classes)
            ],
        }

    def __repr__(self) -> str:
        """Format the report. C's lines keep their spacing, since scripts search for them."""
        eval_set, counts, best = self.eval_set, self.counts, self.best
        detection_count = self.curves.tp[0] + self.curves.fp[0]
        lines = [
            f"Darknet (VOC) mAP of {len(eval_set.images):,} images, against {eval_set.source}",
            eval_set.conditions,
            f"\n detections_count = {detection_count}, unique_truth_count = {self.curves.ground_truth_count}  ",
            *(
                f"class_id = {class_id}, name = {class_score.name}, ap = {class_score.ap:.2%}   \t "
                f"(TP = {class_score.counts.tp}, FP = {class_score.counts.fp}) "
                for class_id, class_score in enumerate(self.classes)
            ),
            f"\n for conf_thresh = {counts.thresh:.2f}, precision = {counts.precision:.2f}, "
            f"recall = {counts.recall:.2f}, F1-score = {counts.f1:.2f} ",
            f" for conf_thresh = {counts.thresh:.2f}, TP = {counts.tp}, FP = {counts.fp}, FN = {counts.fn}, "
            f"average IoU = {100 * counts.average_iou:.2f} % ",
            f" the best F1 is {best.f1:.2f}, at -thresh {best.thresh:g} "
            f"(precision {best.precision:.2f}, recall {best.recall:.2f})",
        ]
        if absent_class_count := sum(not class_score.ground_truth_count for class_score in self.classes):
            lines.append(
                f" {absent_class_count} classes have no truth and count as 0; "
                f"the others average {self.map_of_present_classes:.2%}"
            )
        points, iou = eval_set.points, eval_set.iou_thresh
        curve = f"{points} Recall-points" if points else "Area-Under-Curve for each unique Recall"
        lines += [
            f"\n IoU threshold = {100 * iou:2.0f} %, used {curve} ",
            f" mean average precision (mAP@{iou:.2f}) = {self.value:f}, or {100 * self.value:.2f} % ",
        ]
        return "\n".join(lines)


def compute_precision_envelope(ranks: np.ndarray, ground_truth_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the recall and the interpolated precision at each true positive. `ranks` start at 1."""
    true_positive_counts = np.arange(1, len(ranks) + 1)
    return true_positive_counts / max(ground_truth_count, 1), np.maximum.accumulate(
        (true_positive_counts / ranks)[::-1]
    )[::-1]


def compute_average_precision(ranks: np.ndarray, ground_truth_count: int, points: int = 0) -> float:
    """Compute the area under the precision envelope, or its mean at `points` evenly spaced recalls."""
    recall, precision = compute_precision_envelope(ranks, ground_truth_count)
    if not points:
        return float(precision.sum() / max(ground_truth_count, 1))
    return float(np.append(precision, 0)[np.searchsorted(recall, np.arange(points) / (points - 1))].mean())


def score_voc(
    eval_set: EvalSet,
    results: Iterable[Detections],
    context: DistributedContext = SINGLE_PROCESS,
    keep_detections: bool = True,
) -> VocReport:
    """Compute Darknet's mAP. Among equal scores, whose order is unspecified in C, a false positive ranks first."""
    class_count, thresholds = len(eval_set.names), np.append(SCORE_THRESHOLDS, eval_set.thresh)
    with SpooledTemporaryFile(SPOOL_BYTES) as fp_key_file:
        pairs = zip(results, context.select_shard(eval_set.ground_truths), strict=True)
        shard_matches = (
            _match_image(image_detections, ground_truth, eval_set.iou_thresh, fp_key_file, keep_detections)
            for image_detections, ground_truth in pairs
        )
        detections, keys_by_image, ious_by_image = zip(*context.gather_shards(shard_matches))
        tp_keys, ious = np.concatenate(keys_by_image), np.concatenate(ious_by_image)
        order = np.argsort(tp_keys)
        tp_keys, ious = tp_keys[order], ious[order]
        # A key plus 1 is the next possible score, so it turns "at least" into "above".
        threshold_keys = _encode_sort_keys(np.arange(class_count)[:, None], thresholds).ravel() + 1
        fp_counts = np.sum(
            context.all_gather(_count_keys_in_file(fp_key_file, np.concatenate((tp_keys, threshold_keys)))), 0
        )
    fp_before_tp, fp = fp_counts[: len(tp_keys)], fp_counts[len(tp_keys) :].reshape(class_count, -1)
    tp = _count_keys_at_least(tp_keys, threshold_keys).reshape(class_count, -1)
    label_class_ids = np.concatenate(
        [ground_truth.class_id[~ground_truth.ignored] for ground_truth in eval_set.ground_truths]
    )
    ground_truth_counts, class_ends = np.bincount(label_class_ids, minlength=class_count).tolist(), tp[:, 0].cumsum()

    def sum_counts(class_ids: Sequence[int], threshold_index: int) -> DetectionCounts:
        iou_sum = sum(
            ious[class_ends[class_id] - tp[class_id, threshold_index] : class_ends[class_id]].sum()
            for class_id in class_ids
        )
        tp_count, fp_count = int(tp[class_ids, threshold_index].sum()), int(fp[class_ids, threshold_index].sum())
        fn_count = sum(ground_truth_counts[class_id] for class_id in class_ids) - tp_count
        return DetectionCounts(
            float(thresholds[threshold_index]),
            tp_count,
            fp_count,
            fn_count,
            float(iou_sum / max(tp_count + fp_count, 1)),
        )

    class_scores, min_score = [], eval_set.protocol.min_score
    for class_id, name in enumerate(eval_set.names):
        class_tp_count, class_end = int(tp[class_id, 0]), int(class_ends[class_id])
        ranks = np.arange(1, class_tp_count + 1) + fp_before_tp[class_end - class_tp_count : class_end][::-1]
        curves, ap = (
            ThresholdCurves(tp[class_id, :-1], fp[class_id, :-1], ground_truth_counts[class_id]),
            compute_average_precision(ranks, ground_truth_counts[class_id], eval_set.points),
        )
        class_scores.append(
            ClassScore(
                name,
                ground_truth_counts[class_id],
                ap,
                sum_counts([class_id], -1),
                sum_counts([class_id], curves.find_best_f1_index(min_score)),
                curves,
                ranks,
            )
        )
    all_class_ids, curves = (
        list(range(class_count)),
        ThresholdCurves(tp.sum(0)[:-1], fp.sum(0)[:-1], len(label_class_ids)),
    )
    return VocReport(
        eval_set,
        detections if keep_detections else (),
        class_scores,
        sum_counts(all_class_ids, -1),
        sum_counts(all_class_ids, curves.find_best_f1_index(min_score)),
        curves,
    )


def _match_image(
    detections: Detections, ground_truth: GroundTruth, iou_thresh: float, fp_key_file: IO[bytes], keep_detections: bool
) -> tuple[Detections | None, np.ndarray, np.ndarray]:
    """Write the false positives' keys. Return the top detections, and the true positives' keys and IoUs."""
    matches, keys = (
        match_detections(detections, ground_truth, iou_thresh),
        _encode_sort_keys(detections.class_id, detections.confidence),
    )
    fp_key_file.write(keys[matches.counted & ~matches.true_positive].tobytes())
    # a slice would keep the full arrays in memory
    top_rows = np.arange(min(len(detections), MAX_RETAINED_DETECTIONS + 2 * len(ground_truth.class_id)))
    top_detections = detections[top_rows] if keep_detections else None
    return top_detections, keys[matches.true_positive], matches.iou[matches.true_positive]


def _encode_sort_keys(class_id: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return int64 keys that sort by class and then by score. Positive floats sort in the order of their bits."""
    return class_id.astype(np.int64) << 32 | scores.astype(np.float32).view(np.int32)


def _count_keys_at_least(sorted_keys: np.ndarray, query_keys: np.ndarray) -> np.ndarray:
    """Count, for each of `query_keys`, the `sorted_keys` of its class with at least its score."""
    next_class = ((query_keys >> 32) + 1) << 32
    return np.searchsorted(sorted_keys, next_class) - np.searchsorted(sorted_keys, query_keys)


def _count_keys_in_file(key_file: IO[bytes], query_keys: np.ndarray) -> np.ndarray:
    key_file.seek(0)
    counts = np.zeros(len(query_keys), np.int64)
    while chunk := key_file.read(SPOOL_BYTES):
        counts += _count_keys_at_least(np.sort(np.frombuffer(chunk, np.int64)), query_keys)
    return counts
