"""Darknet's mAP, on cases worked out from its definition."""

import tracemalloc

import numpy as np
import pytest
from pytest import approx

from darknet_py import Detections
from darknet_py.evaluation import matcher, score_results, voc
from darknet_py.evaluation.label_issues import compute_confusion_pairs
from darknet_py.evaluation.pictures import find_worst_images, save_pictures

A, B, C, FAR = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10), (100, 100, 110, 110)


@pytest.mark.parametrize(
    ("points", "expected"),
    [(0, (1 + 3 / 4 + 3 / 4) / 4), (11, (3 * 1 + 5 * 3 / 4) / 11), (101, (26 * 1 + 50 * 3 / 4) / 101)],
)
def test_ap_is_taken_under_the_precision_envelope(points, expected):
    # Ranks 1, 3 and 4 match three of four labels: precisions 1, 2/3 and 3/4, whose envelope is 1, 3/4, 3/4.
    assert voc.compute_average_precision(np.array([1, 3, 4]), 4, points) == approx(expected)


def test_a_recall_exactly_on_a_point_reaches_it():
    assert voc.compute_average_precision(np.array([1, 2, 3]), 10, 11) == approx(4 / 11)


def test_the_higher_scoring_duplicate_is_the_true_positive(make_report):
    report = make_report(([(0, *A)], [(0, *A, 0.3), (0, 0, 0, 10, 8, 0.9)]), classes=1)
    assert report.value == 1
    assert report.counts == approx((0.25, 1, 1, 0, 0.8 / 2))


def test_a_detection_whose_best_label_is_matched_tries_no_other(make_report):
    report = make_report(([(0, *A), (0, 0, 0, 10, 12)], [(0, *A, 0.9), (0, *A, 0.8)]), classes=1)
    assert (report.value, report.counts.tp, report.counts.fp, report.counts.fn) == (0.5, 1, 1, 1)


def test_detections_are_ranked_across_images_and_matched_per_image(make_report):
    first, second = ([(0, *A)], [(0, *A, 0.5)]), ([(0, *B)], [(0, *A, 0.9), (0, *B, 0.7)])
    assert make_report(first, second, classes=1).value == approx(2 / 3)


def test_a_class_without_ground_truth_counts_as_zero_and_is_reported(make_report):
    report = make_report(([(0, *A)], [(0, *A, 0.9), (1, *A, 0.8)]))
    assert (report.value, report.map_of_present_classes, report.classes[1].counts.fp) == (0.5, 1, 1)
    assert "the others average 100.00%" in str(report)


@pytest.mark.parametrize("points", [0, 11])
def test_no_detections_give_zeros(make_report, points):
    report = make_report(([(0, *A)], []), ([], []), points=points)
    counts = report.counts
    assert (report.value, counts.precision, counts.recall, counts.f1, counts.fn) == (0, 0, 0, 0, 1)


def test_both_thresholds_must_be_exceeded(make_report):
    report = make_report(([(0, *A), (0, *B)], [(0, 0, 0, 10, 5, 0.9), (0, *B, 0.25)]), classes=1)
    assert (report.value, report.counts.tp, report.counts.fp) == (0.25, 0, 1)


def test_a_difficult_label_is_excluded_from_the_counts(make_report):
    report = make_report(([(0, *A, True), (0, *B)], [(0, *A, 0.9), (0, *A, 0.8), (0, *B, 0.7)]), classes=1)
    assert (report.value, report.counts[1:4]) == (1, (1, 0, 0))


def test_the_best_threshold_gives_the_best_f1(make_report):
    detections = [(0, *A, 0.9), (0, *FAR, 0.8), (0, *B, 0.7), (0, *FAR, 0.5), (0, *FAR, 0.4)]
    best = make_report(([(0, *A), (0, *B)], detections), classes=1).best
    assert (best.thresh, best.f1) == approx((0.6, 4 / 5))


def test_matching_in_blocks_changes_nothing(make_report, monkeypatch):
    monkeypatch.setattr(matcher, "MAX_PAIRS_PER_CHUNK", 6)
    detections = [(0, *box, 0.9 - n / 10) for n, box in enumerate((A, A, B, FAR, C))]
    assert make_report(([(0, *A), (0, *B), (0, *C)], detections)).classes[0].ranks.tolist() == [1, 3, 5]


def test_report_lines_match_the_c_format(make_report):
    lines = str(make_report(([(0, *A), (1, *B)], [(0, *A, 0.9)]))).split("\n")
    assert "class_id = 0, name = a, ap = 100.00%   \t (TP = 1, FP = 0) " in lines
    assert " for conf_thresh = 0.25, precision = 1.00, recall = 0.50, F1-score = 0.67 " in lines
    assert " for conf_thresh = 0.25, TP = 1, FP = 0, FN = 1, average IoU = 100.00 % " in lines
    assert lines[-1] == " mean average precision (mAP@0.50) = 0.500000, or 50.00 % "


def test_confusion_pairs_separate_misclassifications_from_false_negatives(make_report):
    detections = [(1, *A, 0.95), (0, *A, 0.9), (1, *B, 0.8), (0, *C, 0.1)]
    report = make_report(([], []), ([(0, *A), (0, *B), (1, *C)], detections), ([(0, *A)], []))
    assert sorted(compute_confusion_pairs(report).tolist()) == [[0, -1], [0, 1], [0, 1], [1, -1]]
    assert find_worst_images(report) == [1, 2, 0]


@pytest.mark.parametrize(
    ("labels", "detections", "expected"),
    [
        pytest.param([(0, *A)], [(1, *A, 0.9), (0, *A, 0.4)], [[0, 1]], id="wrong class scores higher"),
        pytest.param([(0, *A)], [(0, *A, 0.9), (1, *A, 0.4)], [[0, 0]], id="right class scores higher"),
        pytest.param([(0, *A), (1, *A)], [(1, *A, 0.9), (0, *A, 0.4)], [[0, 0], [1, 1]], id="two labels"),
        pytest.param([(0, *A)], [(0, *A, 0.9), (0, *A, 0.8), (1, *B, 0.5)], [[-1, 0], [-1, 1], [0, 0]], id="extra"),
        pytest.param([(0, *A), (0, *B, True)], [(1, *B, 0.9)], [[0, -1]], id="ignored label"),
    ],
)
def test_the_confusion_matrix_counts_the_top_class_of_each_label(make_report, labels, detections, expected):
    assert sorted(compute_confusion_pairs(make_report((labels, detections))).tolist()) == expected


def test_plots_render_class_names_literally(make_report, tmp_path):
    report = make_report(([(0, *A), (1, *B)], [(0, *A, 0.9), (1, *C, 0.9)]), names=["$\\nothing{$", "_b"])
    paths = save_pictures(report, tmp_path / "new")
    assert [path.name for path in paths] == ["confusion.png", "curves.png", "worst.jpg"]
    assert all(path.stat().st_size > 5000 for path in paths)


def test_a_false_positive_ranks_first_among_equal_scores(make_report):
    true_positive, false_positive = ([(0, *A)], [(0, *A, 0.5)]), ([], [(0, *A, 0.5)])
    assert (
        make_report(true_positive, false_positive, classes=1).value
        == make_report(false_positive, true_positive, classes=1).value
        == 0.5
    )


def test_curves_and_best_threshold_are_per_class(make_report):
    detections = [(0, *A, 0.9), (0, *FAR, 0.7), (1, *B, 0.3), (1, *FAR, 0.1)]
    first, second = make_report(([(0, *A), (1, *B)], detections)).classes
    assert (first.best.thresh, second.best.thresh, first.best.f1, second.best.f1) == approx((0.8, 0.2, 1, 1))
    threshold_indices = [50, 100, 500]  # thousandths; a score at a threshold is not above it
    assert second.curves.precision[threshold_indices].tolist() == [0.5, 1, 0]
    assert second.curves.recall[threshold_indices].tolist() == [1, 1, 0]


def test_many_false_positives_are_scored_exactly_in_bounded_memory(make_eval_case, monkeypatch):
    monkeypatch.setattr(voc, "SPOOL_BYTES", 1 << 16)
    image_count, detection_count = 40, 20_000
    eval_set, _ = make_eval_case(*[([(0, *A)], [])] * image_count)
    scores = np.random.default_rng(0).permutation(
        np.linspace(0.01, 0.9, image_count * detection_count, dtype=np.float32)
    )
    scores = np.sort(scores.reshape(image_count, detection_count))[:, ::-1]

    def generate_detections():
        for image_index in range(image_count):
            boxes = np.tile(np.float32(FAR), (detection_count, 1))
            boxes[2 * image_index] = A
            yield Detections(
                boxes, scores[image_index].copy(), np.arange(detection_count) % 2, eval_set.names, (200, 200)
            )

    tracemalloc.start()
    report = score_results(eval_set, generate_detections())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20  # the detections themselves take 22 MB
    ranks = sorted(
        int((scores[:, ::2] >= scores[image_index, 2 * image_index]).sum()) for image_index in range(image_count)
    )
    precisions = [tp_count / rank for tp_count, rank in enumerate(ranks, 1)]
    assert report.classes[0].ap == approx(np.mean([max(precisions[n:]) for n in range(image_count)]))
    assert report.counts.fp == (scores > 0.25).sum() - image_count
