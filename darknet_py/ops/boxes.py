"""Box geometry in NumPy: format conversions, IoU and IoA.

`xyxy` is left, top, right and bottom; `cxcywh` is center x, center y, width and height.
"""

import numpy as np

_MIN_DENOMINATOR = 1e-30  # makes the ratios of empty boxes 0, not NaN


def cxcywh_to_xyxy(boxes: np.ndarray) -> np.ndarray:
    """Convert (N, 4) boxes, keeping their unit. Further columns are dropped."""
    center, half_size = boxes[:, :2], boxes[:, 2:4] / 2
    return np.concatenate((center - half_size, center + half_size), 1)


def xyxy_to_cxcywh(boxes: np.ndarray) -> np.ndarray:
    """Convert (N, 4) boxes, keeping their unit. Further columns are dropped."""
    top_left, bottom_right = boxes[:, :2], boxes[:, 2:4]
    return np.concatenate(((top_left + bottom_right) / 2, bottom_right - top_left), 1)


def compute_pairwise_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute the (N, M) intersection over union of (N, 4) and (M, 4) xyxy boxes."""
    return compute_iou(*_broadcast_pairs(a, b))


def compute_pairwise_ioa(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute the (N, M) intersection of (N, 4) and (M, 4) xyxy boxes, over the area of the box from `a`."""
    a, b = _broadcast_pairs(a, b)
    return _compute_intersection(a, b) / np.maximum(_compute_area(a), _MIN_DENOMINATOR)


def compute_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute the elementwise IoU of (4, ...) xyxy coordinates that broadcast together."""
    intersection = _compute_intersection(a, b)
    return intersection / np.maximum(_compute_area(a) + _compute_area(b) - intersection, _MIN_DENOMINATOR)


def compute_center_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute DIoU's term for (4, ...) xyxy coordinates: squared center distance over squared enclosing diagonal."""
    offset = ((a[:2] + a[2:] - b[:2] - b[2:]) / 2) ** 2
    enclosing_size = (np.maximum(a[2:], b[2:]) - np.minimum(a[:2], b[:2])) ** 2
    return offset.sum(0) / np.maximum(enclosing_size.sum(0), _MIN_DENOMINATOR)


def _broadcast_pairs(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.ascontiguousarray(a.T)[:, :, None], np.ascontiguousarray(b.T)[:, None]


def _compute_intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    width = np.minimum(a[2], b[2]) - np.maximum(a[0], b[0])
    height = np.minimum(a[3], b[3]) - np.maximum(a[1], b[1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def _compute_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])
