"""Box conversions, IoA and the mapping of boxes through a letterbox."""

import numpy as np

from darknet_py.ops.boxes import compute_pairwise_ioa, cxcywh_to_xyxy, xyxy_to_cxcywh
from darknet_py.ops.resize import ResizePlan


def test_box_formats_convert_both_ways():
    xyxy, cxcywh = np.float32([[1, 2, 5, 10]]), np.float32([[3, 6, 4, 8]])
    np.testing.assert_array_equal(xyxy_to_cxcywh(xyxy), cxcywh)
    np.testing.assert_array_equal(cxcywh_to_xyxy(cxcywh), xyxy)


def test_ioa_divides_by_the_first_box_and_is_zero_for_an_empty_one():
    boxes = np.float32([[0, 0, 2, 2], [1, 0, 5, 4], [1, 1, 1, 1]])
    np.testing.assert_allclose(compute_pairwise_ioa(boxes, boxes[:2]), [[1, 2 / 4], [2 / 16, 1], [0, 0]])


def test_letterbox_mappings_account_for_the_padding():
    plan = ResizePlan((200, 100), (100, 100), "letterbox")  # 25 rows of padding above and below
    source_boxes, input_boxes = np.float32([[0.1, 0.2, 0.3, 0.4]]), np.float32([[0.1, 0.35, 0.3, 0.2]])
    np.testing.assert_allclose(plan.map_boxes_to_input(source_boxes), input_boxes, atol=1e-6)
    np.testing.assert_allclose(plan.map_boxes_to_source(input_boxes), source_boxes, atol=1e-6)
