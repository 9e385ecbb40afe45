"""The geometry of training on tiles: how many an epoch has, where they are, and which boxes they show."""

import math

import numpy as np

from darknet_py.ops.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from darknet_py.types import Size

OBJECT_TILE_FRACTION = 0.75  # of the tiles are placed around a box, since objects may be sparse; the rest anywhere
# A box that a tile truncates is kept if each side retains this fraction, or this many pixels.
MIN_VISIBLE_FRACTION, MIN_VISIBLE_PIXELS = 0.25, 16


def count_epoch_tiles(size: Size, box_count: int, tile: int) -> int:
    """Return an image's tiles in one epoch: as many as cover it, but at most one per box, and at least one."""
    return max(1, min(math.ceil(size[0] / tile) * math.ceil(size[1] / tile), box_count))


def sample_tile_region(size: Size, boxes: np.ndarray, tile: int, rng: np.random.Generator) -> np.ndarray:
    """Return the xyxy pixels of a random tile of an image whose labels are the (n, 5) `boxes`."""
    extent = np.minimum(tile, size)
    if len(boxes) and rng.random() < OBJECT_TILE_FRACTION:
        top_left, bottom_right = cxcywh_to_xyxy(boxes[[rng.integers(len(boxes))]]).reshape(2, 2) * size
        start = top_left + (bottom_right - extent - top_left) * rng.random(2)
    else:
        start = rng.random(2) * size - extent / 2  # overshoots, or the image's borders would rarely be seen
    start = start.round().clip(0, size - extent).astype(int)
    return np.hstack((start, start + extent))


def crop_boxes(boxes: np.ndarray, size: Size, region: np.ndarray) -> np.ndarray:
    """Return the (n, 5) `boxes` that the xyxy `region` of an image shows, as fractions of that region."""
    extent = np.tile(region[2:] - region[:2], 2)
    visible = xyxy_to_cxcywh((cxcywh_to_xyxy(boxes) * np.tile(size, 2) - np.tile(region[:2], 2)).clip(0, extent))
    min_sizes = np.minimum(MIN_VISIBLE_FRACTION * boxes[:, 2:4] * size, MIN_VISIBLE_PIXELS)
    return np.column_stack((visible / extent, boxes[:, 4]))[(visible[:, 2:] > min_sizes).all(1)].astype(np.float32)
