"""Assign targets to predictions as C's loops do, without loops or device synchronization."""

import torch
from torch import Tensor

from ._iou import compute_box_iou

_TARGET_CHUNK_SIZE = 32  # bounds the memory of the prediction-by-target IoU matrix


def flatten_targets(targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the image index, the values and the validity of each row of padded (N, T, 5) targets."""
    rows = targets.flatten(0, 1)
    return torch.arange(len(rows), device=rows.device) // targets.shape[1], rows, rows[:, 2] > 0


def find_best_iou(boxes: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the highest IoU of (N, P, 4) boxes with a target of the same image, and the first such target's index."""
    first, *others = targets[:, None].split(_TARGET_CHUNK_SIZE, 2)
    best_iou, best_index = compute_box_iou(boxes[:, :, None], first).max(-1)
    for chunk_index, chunk in enumerate(others, 1):
        value, index = compute_box_iou(boxes[:, :, None], chunk).max(-1)
        best_index = torch.where(value > best_iou, index + chunk_index * _TARGET_CHUNK_SIZE, best_index)
        best_iou = torch.maximum(best_iou, value)
    return best_iou, best_index


def compute_cell_indices(points: Tensor, grid: tuple[int, int]) -> Tensor:
    """Return the row-major index of the grid cell that contains each of (..., 2) normalized points."""
    column, row = ((points[..., i] * length).long().clamp(0, length - 1) for i, length in enumerate(grid))
    return row * grid[0] + column


class OrderedScatter:
    """Ordered writes of entries to the rows of a table.

    An entry that is not `is_valid` gets a scratch row after the table's `size` rows. Filtering it out would
    require a device synchronization.
    """

    def __init__(self, row: Tensor, is_valid: Tensor, size: int) -> None:
        self._order = torch.arange(len(row), device=row.device)
        self.row_indices, self.row_count = torch.where(is_valid, row, self._order + size), size + len(row)
        first_writers = row.new_full((self.row_count,), len(row)).scatter_reduce_(
            0, self.row_indices, self._order, "amin"
        )
        self._first_writer = first_writers[self.row_indices]
        self.is_first = (self._first_writer == self._order)[:, None]  # whether no earlier entry has the same row

    def write_rows(self, table: Tensor, values: Tensor, mask: Tensor | None = None) -> None:
        """Set `table[row_indices] = values` where `mask` is set; of several writes to one element, the last wins."""
        order = self._order[:, None] if mask is None else torch.where(mask, self._order[:, None], -1)
        last = order.scatter_reduce(0, self._first_writer[:, None].expand_as(order), order, "amax")[self._first_writer]
        if mask is None:
            table[self.row_indices] = values[last[:, 0]]
        else:
            written = values.gather(0, last.clamp(min=0).expand_as(values))
            table[self.row_indices] = torch.where(last >= 0, written, table[self.row_indices])


def compute_squared_costs(delta: Tensor, objectness_entry: int) -> Tensor:
    """Sum the squares of (predictions, entries) deltas for each of COST_COMPONENTS."""
    squares = delta.square().sum(0).tensor_split((objectness_entry, objectness_entry + 1))
    return torch.stack([component.sum() for component in squares])


def compute_focal_weight(probability: Tensor) -> Tensor:
    """Compute the factor by which the AlexeyAB fork's `focal_loss` scales a prediction's class deltas."""
    p = probability + 1e-15
    return 0.5 * (1 - p) * (1 - p - 2 * p * p.log())
