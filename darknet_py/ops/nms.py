"""Non-maximum suppression."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .boxes import compute_center_distance, compute_iou

_BLOCK_SIZE = 96  # boxes that are compared at once, which bounds the memory
NmsFunction = Callable[[np.ndarray, np.ndarray, float, float | None], np.ndarray]  # as `compute_nms_keep_mask`


def compute_nms_keep_mask(
    boxes: np.ndarray, group_ids: np.ndarray, iou_threshold: float, diou_exponent: float | None
) -> np.ndarray:
    """Run greedy NMS within each group.

    Args:
        boxes: (4, N) xyxy coordinates, sorted by group and then by descending score.
        group_ids: (N,) Boxes in different groups never suppress each other.
        iou_threshold: Suppress a box whose IoU with a kept box exceeds this value.
        diou_exponent: Exponent of the DIoU distance term, or None for standard NMS.

    Returns:
        (N,) boolean keep mask.
    """
    compute_matrix = partial(_compute_suppression_matrix, boxes, iou_threshold, diou_exponent)
    keep_mask, start = np.ones(len(group_ids), bool), 0
    while len(block := start + np.flatnonzero(keep_mask[start:])[:_BLOCK_SIZE]):
        suppresses = np.triu(compute_matrix(block, block) & (group_ids[block, None] == group_ids[block]), 1)
        block_mask = np.ones(len(block), bool)
        # Each iteration fixes at least one more row, and a few iterations usually fix them all.
        while not np.array_equal(block_mask, next_mask := ~suppresses[block_mask].any(0)):
            block_mask = next_mask
        keep_mask[block] = block_mask
        start, last_group = int(block[-1]) + 1, group_ids[block[-1]]
        keep_indices = block[block_mask & (group_ids[block] == last_group)]
        remaining = start + np.flatnonzero(keep_mask[start : np.searchsorted(group_ids, last_group, "right")])
        for offset in range(0, len(remaining), 4 * _BLOCK_SIZE):
            chunk = remaining[offset : offset + 4 * _BLOCK_SIZE]
            keep_mask[chunk] = ~compute_matrix(keep_indices, chunk).any(0)
    return keep_mask


def apply_batched_nms(
    xyxy: np.ndarray,
    scores: np.ndarray,
    group_ids: np.ndarray,
    iou_threshold: float,
    diou_exponent: float | None = None,
    nms_function: NmsFunction = compute_nms_keep_mask,
) -> np.ndarray:
    """Return the indices of the (N, 4) boxes that greedy NMS keeps in each group, by descending score.

    As in C, `iou_threshold=0` keeps every box.
    """
    order = np.argsort(-scores, kind="stable")
    if not iou_threshold or len(order) < 2:
        return order
    group_order = np.argsort(group_ids[order], kind="stable")
    rows, keep_mask = order[group_order], np.empty(len(order), bool)
    keep_mask[group_order] = nms_function(xyxy.T.take(rows, 1), group_ids[rows], iou_threshold, diou_exponent)
    return order[keep_mask]


def _compute_suppression_matrix(
    boxes: np.ndarray, iou_threshold: float, diou_exponent: float | None, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return whether each of the (4, N) boxes indexed by `rows` would suppress each one indexed by `columns`."""
    first, second = boxes.take(rows, 1), boxes.take(columns, 1)
    iou = compute_iou(first[:, :, None], second[:, None])
    matrix = iou > iou_threshold
    if diou_exponent is not None:  # the distance term only lowers the IoU, so few pairs need it
        i, j = np.divmod(np.flatnonzero(matrix), len(columns))
        matrix[i, j] = iou[i, j] - compute_center_distance(first[:, i], second[:, j]) ** diou_exponent > iou_threshold
    return matrix
