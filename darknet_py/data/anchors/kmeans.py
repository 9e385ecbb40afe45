"""k-means on box sizes with the distance 1 − IoU. Sizes and anchors are (n, 2) widths and heights."""

import numpy as np

from darknet_py.errors import DarknetError

MAX_SAMPLE_COUNT = 10_000  # boxes that are clustered; the IoU is measured on all
RESTART_COUNT = 5
MAX_ITERATIONS = 100


def compute_shape_iou(box_sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return the (anchors, boxes) IoU of boxes that share their center."""
    width, height = box_sizes.T
    anchor_width, anchor_height = anchors.T[..., None]
    intersection = np.minimum(width, anchor_width) * np.minimum(height, anchor_height)
    return intersection / (width * height + anchor_width * anchor_height - intersection)


def compute_best_iou(box_sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Return each box's IoU with its best anchor, or 0 if there are no anchors."""
    best_iou = np.zeros(len(box_sizes))
    for anchor in anchors:
        np.maximum(best_iou, compute_shape_iou(box_sizes, anchor[None])[0], out=best_iou)
    return best_iou


def compute_average_iou(box_sizes: np.ndarray, anchors: np.ndarray) -> float:
    """Return the mean of the boxes' IoUs with their best anchors."""
    return float(compute_best_iou(box_sizes, anchors).mean())


def cluster_box_sizes(box_sizes: np.ndarray, count: int) -> np.ndarray:
    """Return `count` anchors by ascending area: the best of several seeded k-means++ runs."""
    if not 1 <= count <= min(len(box_sizes), 1000):
        raise DarknetError(f"cannot make {count} anchors from {len(box_sizes):,} boxes")
    rng = np.random.default_rng(0)
    box_sizes = box_sizes[np.lexsort(box_sizes.T)]  # makes the result independent of the list's order
    box_sizes = np.asfortranarray(rng.choice(box_sizes, min(MAX_SAMPLE_COUNT, len(box_sizes)), replace=False), float)
    results = [_run_kmeans(box_sizes, _sample_initial_anchors(box_sizes, count, rng)) for _ in range(RESTART_COUNT)]
    best = max(results, key=lambda anchors: compute_average_iou(box_sizes, anchors))
    return best[np.argsort(best.prod(1), kind="stable")]


def _sample_initial_anchors(box_sizes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    anchors = []
    distance = np.ones(len(box_sizes))
    for _ in range(count):
        weight = distance**2 + 1e-12
        anchors.append(rng.choice(box_sizes, p=weight / weight.sum()))
        distance = np.minimum(distance, 1 - compute_shape_iou(box_sizes, anchors[-1][None])[0])
    return np.array(anchors)


def _run_kmeans(box_sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    for _ in range(MAX_ITERATIONS):
        cluster_ids = compute_shape_iou(box_sizes, anchors).argmax(0)
        member_counts = np.bincount(cluster_ids, minlength=len(anchors))[:, None]
        sums = np.stack([np.bincount(cluster_ids, column, len(anchors)) for column in box_sizes.T], 1)
        previous = anchors
        anchors = np.where(member_counts, sums / np.maximum(member_counts, 1), anchors)
        if np.allclose(previous, anchors, rtol=1e-3):
            break
    return anchors
