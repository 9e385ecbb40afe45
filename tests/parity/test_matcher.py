"""Which differences between reference and actual detections rounding can explain."""

from types import SimpleNamespace

import numpy as np
import pytest

from darknet_py.comparison.matcher import DetectionComparator
from darknet_py.comparison.tolerances import FLOAT16_TOLERANCE, FLOAT32_TOLERANCE
from darknet_py.inference.detections import Detections

# Boxes of 100 x 100: their left edge and their score. A shift of s gives an IoU of (100 - s) / (100 + s).
BEST = 0, 0.9
TIED = 5, 0.89995
WORSE = 5, 0.8
AT_IOU_THRESHOLD = 100 / 3, 0.7  # an IoU of 0.5 with BEST
LOW_IOU = 40, 0.7  # 0.43 with BEST, and 0.48 with TIED
OVERLAPS_TIED = 37, 0.7  # 0.46 with BEST, and 0.52 with TIED
LOW_SCORE = 300, 0.25005


def make_detections(*boxes):
    left, scores = np.float32(boxes).reshape(-1, 2).T
    xyxy = np.float32([0, 0, 100, 100]) + left[:, None] * np.float32([1, 0, 1, 0])
    return Detections(xyxy, scores, np.zeros(len(scores), int), ["thing"], (500, 500))


def build_pairs(reference, actual, before_nms, tolerance):
    graph = SimpleNamespace(detectors=[SimpleNamespace(nms_exponent=None)])
    model = SimpleNamespace(graph=graph, names=["thing"], detect=lambda *_, **__: make_detections(*before_nms))
    return DetectionComparator(model, "a.jpg", 0.25, 0.5, tolerance).build_pairs(
        make_detections(*reference), make_detections(*actual)
    )


@pytest.mark.parametrize(
    ("reference", "actual", "before_nms", "expected"),
    [
        ([BEST], [TIED], [BEST, TIED], True),
        (
            [BEST, OVERLAPS_TIED],
            [TIED],
            [BEST, TIED, OVERLAPS_TIED],
            True,
        ),  # the tie decides whether a third box is suppressed
        ([BEST, LOW_IOU], [TIED], [BEST, TIED, LOW_IOU], False),
        ([BEST], [TIED], [TIED], False),  # we never had C's box
        ([BEST], [WORSE], [BEST, WORSE], False),
        ([BEST], [BEST, WORSE], [BEST, WORSE], False),  # too little suppression
        ([BEST, LOW_IOU], [BEST], [BEST, LOW_IOU], False),  # too much
        ([BEST, AT_IOU_THRESHOLD], [BEST], [BEST, AT_IOU_THRESHOLD], True),
        ([BEST], [BEST, AT_IOU_THRESHOLD], [BEST, AT_IOU_THRESHOLD], True),
        ([LOW_SCORE], [], [(300, 0.24995)], True),
        ([LOW_SCORE], [], [], False),
        ([], [LOW_SCORE], [LOW_SCORE], True),
        ([], [BEST], [BEST], False),
    ],
)
def test_unmatched_detection_agrees_only_if_rounding_explains_it(reference, actual, before_nms, expected):
    pairs = build_pairs(reference, actual, before_nms, FLOAT32_TOLERANCE)
    assert all(pair.agrees for pair in pairs) == expected
    assert sum(pair.c is not None for pair in pairs) == len(reference)
    assert sum(pair.actual is not None for pair in pairs) == len(actual)


def test_tie_between_matched_boxes_may_suppress_a_third():
    near_duplicate, third = (2.9, 0.899), (33, 0.7)  # IoU 0.504 with BEST, and 0.537 with the near duplicate
    assert all(
        pair.agrees
        for pair in build_pairs([BEST, third], [near_duplicate], [BEST, near_duplicate, third], FLOAT16_TOLERANCE)
    )
    assert not all(
        pair.agrees
        for pair in build_pairs(
            [near_duplicate, third], [near_duplicate], [BEST, near_duplicate, third], FLOAT16_TOLERANCE
        )
    )
