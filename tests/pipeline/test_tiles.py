"""Tiles, and the merging of their boxes."""

import cv2
import numpy as np
import pytest

import darknet_py as dn
from darknet_py.inference.tiles import compute_tile_boxes, merge_tile_detections
from darknet_py.ops.boxes import compute_pairwise_iou


@pytest.mark.parametrize("size", [(1000, 700), (101, 100), (50, 3000), (20, 20)])
def test_tiles_cover_the_image_and_overlap_as_asked(size):
    tiles = compute_tile_boxes(size, (100, 80), 0.25)
    covered = np.zeros(size[::-1], bool)
    for left, top, right, bottom in tiles:
        covered[top:bottom, left:right] = True
    assert covered.all() and (tiles[:, 2:] <= size).all()
    assert (np.diff(np.unique(tiles[:, 0])) <= 75).all() and (np.diff(np.unique(tiles[:, 1])) <= 60).all()


def test_a_perfect_detector_gives_each_object_once_however_the_tiles_cut_it():
    size = 1000, 800
    # Small; in an overlap; across an edge; across nine tiles; and two that touch.
    objects = np.float32([(10, 10, 40, 40), (170, 20, 195, 60), (130, 100, 260, 140), (400, 300, 800, 700)])
    objects = np.vstack((objects, np.float32([(100, 500, 180, 560), (180, 500, 260, 560)])))
    regions, tile_detections = compute_tile_boxes(size, (200, 200), 0.2), []
    for region in regions:
        boxes = (objects - np.tile(region[:2], 2)).clip(0, 200).astype(np.float32)
        boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]
        tile_detections.append(dn.Detections(boxes, np.ones(len(boxes)), np.zeros(len(boxes), int), ["a"], (200, 200)))
    assert sorted(merge_tile_detections(tile_detections, regions, size).xyxy.tolist()) == sorted(objects.tolist())


def test_tiling_detects_objects_that_one_pass_misses(demo_image):
    model, small = (
        dn.load("demo"),
        cv2.resize(cv2.imread(str(demo_image)), (192, 144), interpolation=cv2.INTER_AREA),
    )
    large = np.full((720, 960, 3), 128, np.uint8)
    large[300:444, 500:692] = small
    expected = model.detect(small, 0.5)

    def count_matches(detections):
        iou = compute_pairwise_iou(expected.xyxy + np.float32([500, 300, 500, 300]), detections.xyxy)
        return ((iou > 0.5) & (expected.class_id[:, None] == detections.class_id)).sum(1).tolist()

    assert (
        count_matches(dn.detect_tiled(model, large, 0.5))
        == [1] * len(expected)
        != count_matches(model.detect(large, 0.5))
    )
    assert len(dn.detect_tiled(model, np.zeros((300, 300, 3), np.uint8), 0.99)) == 0


@pytest.mark.parametrize(("tile", "overlap"), [((1, 1), 0.2), ((100, 100), 1.0)])
def test_invalid_tile_size_or_overlap_is_rejected(tile, overlap):
    with pytest.raises(dn.DarknetError, match="cannot cut tiles"):
        compute_tile_boxes((5000, 5000), tile, overlap)
