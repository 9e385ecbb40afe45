"""IoU and non-maximum suppression."""

import tracemalloc
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from darknet_py.backends.llvm import target as llvm_target
from darknet_py.backends.llvm.nms import NmsKernel
from darknet_py.ops.boxes import compute_pairwise_iou, cxcywh_to_xyxy
from darknet_py.ops.nms import apply_batched_nms, compute_nms_keep_mask


@pytest.fixture(scope="module", params=["NumPy", 8, 16])
def nms_function(request):
    """The kernel with 16 lanes is AVX-512's, which LLVM splits for AVX2."""
    if request.param == "NumPy":
        return compute_nms_keep_mask
    if not llvm_target.detect_host():
        pytest.skip("this CPU gets no compiled kernels")
    return NmsKernel(replace(llvm_target.detect_host(), lanes=request.param))


def generate_random_boxes(count, classes, seed=0):
    rng = np.random.default_rng(seed)
    xywh = np.hstack((rng.random((count, 2)), rng.uniform(0.1, 0.4, (count, 2)))).astype(np.float32)
    return cxcywh_to_xyxy(xywh), rng.random(count, np.float32), rng.integers(0, classes, count)


def test_iou_follows_the_formula():
    a, b = np.float32([[0, 0, 2, 2]]), np.float32([[1, 1, 3, 3], [2, 0, 3, 2], [1, 1, 1, 1]])
    np.testing.assert_allclose(compute_pairwise_iou(a, b), [[1 / 7, 0, 0]])


@pytest.mark.parametrize(("count", "classes"), [(2, 1), (50, 3), (1500, 1), (1500, 7), (400, 200)])
def test_nms_keeps_what_opencv_keeps(count, classes, nms_function):
    xyxy, confidence, class_id = generate_random_boxes(count, classes)
    boxes = np.hstack((xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2])).astype(float)
    expected = cv2.dnn.NMSBoxesBatched(boxes, confidence, class_id.astype(np.int32), 0, 0.45)
    assert apply_batched_nms(xyxy, confidence, class_id, 0.45, None, nms_function).tolist() == list(expected)


@pytest.mark.parametrize("exponent", [None, 0.6])
def test_nms_is_the_greedy_rule(exponent, nms_function):
    xyxy, confidence, class_id = generate_random_boxes(700, 2)
    low, high = xyxy[:, :2], xyxy[:, 2:]
    centers = (low + high) / 2
    squared_distance = ((centers[:, None] - centers) ** 2).sum(2)
    diagonal = ((np.maximum(high[:, None], high) - np.minimum(low[:, None], low)) ** 2).sum(2)
    penalty = 0 if exponent is None else (squared_distance / diagonal) ** exponent  # DIoU's
    suppression_matrix = (compute_pairwise_iou(xyxy, xyxy) - penalty > 0.3) & (class_id[:, None] == class_id)
    expected = []
    for row in np.argsort(-confidence):
        if not suppression_matrix[row, expected].any():
            expected.append(row)
    assert apply_batched_nms(xyxy, confidence, class_id, 0.3, exponent, nms_function).tolist() == expected


def test_a_suppressed_box_suppresses_nothing(nms_function):
    left = np.arange(301, dtype=np.float32)  # a chain, in which each box overlaps only its neighbours enough
    xyxy = np.stack((left, 0 * left, left + 3, 0 * left + 1), 1)
    assert apply_batched_nms(xyxy, -left, np.zeros(301, int), 0.4, None, nms_function).tolist() == list(
        range(0, 301, 2)
    )


def test_nms_of_zero_only_sorts():
    xyxy, confidence, class_id = generate_random_boxes(30, 1)
    assert apply_batched_nms(xyxy, confidence, class_id, 0).tolist() == np.argsort(-confidence).tolist()


def test_a_hundred_thousand_boxes_need_no_table_of_all_pairs():
    boxes = generate_random_boxes(100_000, 1)
    tracemalloc.start()
    keep_indices = apply_batched_nms(*boxes, 0.2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(keep_indices) and peak < 20e6


def apply_naive_nms(rows, iou_threshold):
    """Run greedy NMS on (left, top, width, height, score, group) rows, in exact arithmetic."""

    def suppresses(a, b):
        width, height = (max(0, min(a[i] + a[i + 2], b[i] + b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
        union = a[2] * a[3] + b[2] * b[3] - width * height
        return a[5] == b[5] and width * height > iou_threshold * union

    keep_indices = []
    for index in sorted(range(len(rows)), key=lambda index: -rows[index][4]):
        if not any(suppresses(rows[keep_index], rows[index]) for keep_index in keep_indices):
            keep_indices.append(index)
    return keep_indices


# Small integers give tied scores, duplicate and empty boxes, and IoUs that equal the threshold exactly.
@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(*[st.integers(0, 4)] * 5, st.integers(0, 1)), max_size=20),
    repeat_count=st.sampled_from([1, 12]),
    iou_threshold=st.sampled_from([0.125, 0.25, 0.5, 0.75, 1.0]),
)
def test_nms_equals_a_naive_loop(nms_function, rows, repeat_count, iou_threshold):
    rows = [(left + shift, *rest) for shift in range(repeat_count) for left, *rest in rows]  # spans several blocks
    table = np.array(rows, np.float32).reshape(-1, 6)
    xyxy = np.hstack((table[:, :2], table[:, :2] + table[:, 2:4]))
    actual = apply_batched_nms(xyxy, table[:, 4], table[:, 5].astype(int), iou_threshold, None, nms_function)
    assert actual.tolist() == apply_naive_nms(rows, iou_threshold)
