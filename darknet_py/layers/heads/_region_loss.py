"""The [region] loss: squared error on boxes and objectness, cross-entropy on classes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from darknet_py.layers.base import HeadDelta, LossContext
from darknet_py.layers.constants import get_constant

from ._assigner import (
    OrderedScatter,
    compute_cell_indices,
    compute_focal_weight,
    compute_squared_costs,
    find_best_iou,
    flatten_targets,
)
from ._iou import compute_box_iou, compute_shape_iou
from ._yolo_loss import compute_small_box_weight

if TYPE_CHECKING:
    from .region import Region

_WARM_UP_IMAGES = 12800  # until then every prediction is regressed toward its anchor


def compute_region_delta(head: Region, raw: Tensor, targets: Tensor, loss_context: LossContext) -> HeadDelta:
    """Compute the delta and costs of a [region] head."""
    options, geometry, predictions = (
        head.loss_options,
        head.get_geometry(raw, loss_context.size),
        head.to_predictions(raw),
    )
    prediction_count, grid, anchors = (
        predictions.shape[1],
        get_constant(geometry.grid_size, raw),
        get_constant(head.anchors, raw),
    )
    boxes = head.decode_boxes(predictions, torch.arange(prediction_count, device=raw.device), geometry)
    ignore_mask = find_best_iou(boxes, targets)[0].flatten() > options.thresh
    predictions, boxes = predictions.flatten(0, 1), boxes.flatten(0, 1)
    logistic_mask = get_constant((True, True, False, False, True), raw, torch.bool)
    output = torch.where(logistic_mask, predictions[:, :5].sigmoid(), predictions[:, :5])

    # Assign each target to the prediction in its cell whose anchor, or predicted box, has the highest shape IoU.
    image_index, target, is_valid = flatten_targets(targets)
    first_row = (
        image_index * prediction_count + compute_cell_indices(target[:, :2], geometry.grid_size) * head.boxes_per_cell
    )
    cell_rows = first_row[:, None] + torch.arange(head.boxes_per_cell, device=raw.device)
    shapes = anchors / grid if options.bias_match else boxes[cell_rows, 2:]
    anchor = compute_shape_iou(shapes, target[:, None, 2:4]).argmax(1)
    row = first_row + anchor
    writes = OrderedScatter(row, is_valid, len(predictions))

    table = predictions.new_zeros(writes.row_count, predictions.shape[1])
    delta = table[: len(predictions)]
    delta[:, 4] = torch.where(ignore_mask, 0, -options.noobject_scale * output[:, 4])
    delta[:, :4] = _compute_warm_up_delta(output[:, :4], len(raw), loss_context)
    position = target[:, :2] * grid - head.compute_cell_coordinates(row % prediction_count, geometry)
    size = (target[:, 2:4] * grid / anchors[anchor]).log()
    weight = options.coord_scale * (compute_small_box_weight(target) if head.dialect.region_small_box_weight else 1)
    confidence = compute_box_iou(boxes[row], target[:, :4])[:, None] if options.rescore else 1
    d_box = weight * (torch.cat((position, size), 1) - output[row, :4])
    writes.write_rows(table[:, :5], torch.cat((d_box, options.object_scale * (confidence - output[row, 4:5])), 1))
    writes.write_rows(
        table[:, 5:], *_compute_class_deltas(head, predictions[row], target[:, 4].long(), writes.is_first)
    )

    costs = compute_squared_costs(delta, 4)
    delta[:, :5] *= torch.where(logistic_mask, output * (1 - output), 1)
    if head.dialect.region_cost_at_logits:
        costs = compute_squared_costs(delta, 4)
    return HeadDelta(head.to_feature_map(delta, raw), costs)


def _compute_warm_up_delta(coordinates: Tensor, image_count: int, loss_context: LossContext) -> Tensor:
    """Compute the delta of (predictions, 4) coordinates during warm-up, which may end between subdivisions."""
    remaining_subdivisions = torch.arange(loss_context.subdivisions - 1, -1, -1, device=coordinates.device)
    is_warm_up = (
        loss_context.seen - remaining_subdivisions * (image_count // loss_context.subdivisions) < _WARM_UP_IMAGES
    )
    delta = 0.01 * (get_constant((0.5, 0.5, 0, 0), coordinates) - coordinates)
    return torch.where(is_warm_up[:, None, None], delta.unflatten(0, (loss_context.subdivisions, -1)), 0).flatten(0, 1)


def _compute_class_deltas(
    head: Region, predictions: Tensor, labels: Tensor, is_first: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the class deltas that each target writes, and the mask of entries to write."""
    labels = get_constant(head.map, labels)[labels] if head.map else labels
    probability = head.compute_probabilities(predictions)
    if head.tree:
        path, group_mask = head.tree.compute_path_masks(labels)
        return head.loss_options.class_scale * (path.float() - probability), group_mask
    class_one_hot = one_hot(labels, head.classes)
    values = head.loss_options.class_scale * (class_one_hot - probability)
    if head.loss_options.focal_loss:
        values = values * compute_focal_weight(probability.gather(1, labels[:, None]))
    multi_label = head.dialect.region_logistic_classes and not head.softmax
    return values, class_one_hot.bool() | is_first if multi_label else None
