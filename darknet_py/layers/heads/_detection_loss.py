"""The [detection] loss: squared error. Each cell's first target is assigned to its best-matching box."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from darknet_py.layers.base import LossContext

from ._assigner import OrderedScatter, compute_cell_indices, flatten_targets
from ._iou import compute_box_iou

if TYPE_CHECKING:
    from .detection import DetectionLayer


def compute_detection_delta(
    head: DetectionLayer, raw: Tensor, targets: Tensor, loss_context: LossContext
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Compute the deltas of the three tensors of `split_output`, and the costs."""
    options, geometry, (image_index, target, is_valid) = (
        head.loss_options,
        head.get_geometry(raw, loss_context.size),
        flatten_targets(targets),
    )
    classes, confidence, boxes = (part.flatten(0, 1) for part in head.split_output(raw))
    cell = compute_cell_indices(target[:, :2], geometry.grid_size)
    row = image_index * head.side**2 + cell
    position = target[:, :2] * head.side - head.compute_cell_coordinates(cell * head.boxes_per_cell, geometry)

    # C compares the boxes as if the cell were the image's first.
    target_boxes = torch.cat((position / head.side, target[:, 2:4]), 1)[:, None]
    predicted_boxes = head.decode_boxes(boxes[row], cell.new_zeros(()), geometry)
    best_iou, box_index = compute_box_iou(predicted_boxes, target_boxes).max(1)
    box_index = torch.where(best_iou > 0, box_index, (predicted_boxes - target_boxes).square().sum(2).argmin(1))

    cell_writes = OrderedScatter(row, is_valid, len(classes))
    box_writes = OrderedScatter(
        row * head.boxes_per_cell + box_index, is_valid & cell_writes.is_first[:, 0], confidence.numel()
    )
    d_classes, d_boxes = raw.new_zeros(cell_writes.row_count, head.classes), raw.new_zeros(box_writes.row_count, 4)
    d_confidence = pad(-options.noobject_scale * confidence.flatten(), (0, len(row)))
    class_one_hot = one_hot(target[:, 4].long(), head.classes)
    cell_writes.write_rows(d_classes, options.class_scale * (class_one_hot - classes[row]), cell_writes.is_first)
    d_confidence[box_writes.row_indices] = options.object_scale * (
        (best_iou if options.rescore else 1) - confidence[row, box_index]
    )
    encoded = torch.cat((position, target[:, 2:4].sqrt() if head.sqrt else target[:, 2:4]), 1)
    d_boxes[box_writes.row_indices] = options.coord_scale * (encoded - boxes[row, box_index])
    parts = tuple(table[: -len(row)].view(len(raw), -1) for table in (d_classes, d_confidence, d_boxes))
    return parts, torch.stack([part.square().sum() for part in reversed(parts)])
