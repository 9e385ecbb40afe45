"""The loss of `recipe=dynamic` for [yolo] heads: dynamic label assignment, GIoU, and objectness towards the IoU.

The loss is a sum over images, so an update does not depend on the split into passes and processes. No shape
depends on a value, so a CUDA graph can capture it.
"""

from collections.abc import Sequence
from itertools import accumulate, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from darknet_py.layers.constants import get_constant
from darknet_py.layers.heads._iou import compute_box_iou
from darknet_py.layers.heads._loss import NetworkLoss
from darknet_py.layers.heads.yolo import Yolo
from darknet_py.types import Size

MAX_POSITIVES = 10  # predictions assigned to one target
BOX_LOSS_WEIGHT = 5.0
IOU_EXPONENT, SCORE_EXPONENT = 3, 0.5  # of the two factors of a candidate's matching quality
_NEIGHBOR_OFFSETS = tuple(product((-1, 0, 1), repeat=2))  # in cells, from the cell of a target's center
_MAX_LOG_SIZE_RATIO = 8  # of a box to its anchor; keeps exp() finite
_EPS = 1e-9


class HeadPredictions(NamedTuple):
    """The P predictions of all heads, concatenated in the heads' order."""

    boxes: Tensor  # (N, P, 4) cxcywh, as fractions of the input
    logits: Tensor  # (N, P, 1 + classes): objectness, then each class


class Assignment(NamedTuple):
    """The K best candidates of each of T targets."""

    indices: Tensor  # (N, T, K) into the P predictions
    is_positive: Tensor  # (N, T, K), whether the candidate is trained towards this target
    objectness: Tensor  # (N, P), a positive's IoU with its target, and otherwise 0


def compute_dynamic_loss(
    heads: Sequence[Yolo], head_outputs: Sequence[Tensor], targets: Tensor, input_size: Size
) -> NetworkLoss:
    """Compute the mean loss per image from the heads' raw inputs, with `targets` as in `Head.compute_delta`.

    The `parts`, which are only logged, are per positive, because the positive count grows as the boxes improve.
    """
    predictions = decode_predictions(heads, head_outputs, input_size)
    assignment = assign_targets(predictions, targets, *find_candidates(heads, head_outputs, targets))
    box_losses = compute_giou_loss(_gather_rows(predictions.boxes, assignment.indices), targets[:, :, None, :4])
    class_logits = _gather_rows(predictions.logits, assignment.indices)[..., 1:]
    one_hot = targets[:, :, None, 4:] == torch.arange(class_logits.shape[-1], device=targets.device)
    class_losses = binary_cross_entropy_with_logits(
        class_logits, one_hot.float().expand_as(class_logits), reduction="none"
    )
    objectness_losses = binary_cross_entropy_with_logits(
        predictions.logits[..., 0], assignment.objectness, reduction="none"
    )
    box_sums, class_sums = ((x * assignment.is_positive).sum((1, 2)) for x in (box_losses, class_losses.sum(-1)))
    parts = torch.stack((BOX_LOSS_WEIGHT * box_sums, objectness_losses.sum(1), class_sums))  # (3, N)
    positive_counts = assignment.is_positive.sum((1, 2)).clamp(min=1)
    return NetworkLoss(parts.sum(0).mean(), (parts.detach() / positive_counts).mean(1))


def decode_predictions(heads: Sequence[Yolo], head_outputs: Sequence[Tensor], input_size: Size) -> HeadPredictions:
    """Decode every prediction in float32, by its own head's rule."""
    boxes, logits = [], []
    for head, raw in zip(heads, head_outputs):
        rows = head.to_predictions(raw).float()
        positions, sizes, scores = rows.split((2, 2, rows.shape[2] - 4), -1)
        coordinates = torch.cat((positions, sizes.clamp(max=_MAX_LOG_SIZE_RATIO)), -1)
        indices = torch.arange(rows.shape[1], device=raw.device)
        boxes.append(head.decode_boxes(coordinates, indices, head.get_geometry(raw, input_size)))
        logits.append(scores.logit(1e-7) if head.new_coords else scores)
    return HeadPredictions(torch.cat(boxes, 1), torch.cat(logits, 1))


def find_candidates(heads: Sequence[Yolo], head_outputs: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (N, T, C) indices of all predictions in the 3 × 3 cells around each target, and their validity."""
    prediction_counts = (head.boxes_per_cell * raw.shape[2] * raw.shape[3] for head, raw in zip(heads, head_outputs))
    indices, is_valid = [], []
    for head, raw, first_index in zip(heads, head_outputs, accumulate(prediction_counts, initial=0)):
        grid_size = get_constant((raw.shape[3], raw.shape[2]), targets, torch.long)
        offsets = get_constant(_NEIGHBOR_OFFSETS, targets, torch.long)
        cells = (targets[:, :, None, :2] * grid_size).long() + offsets  # (N, T, 9, 2)
        is_inside = ((cells >= 0) & (cells < grid_size)).all(-1, keepdim=True)
        cell_indices = (cells[..., 1:] * raw.shape[3] + cells[..., :1]) * is_inside
        anchor_indices = torch.arange(first_index, first_index + head.boxes_per_cell, device=targets.device)
        indices.append((cell_indices * head.boxes_per_cell + anchor_indices).flatten(2))
        is_valid.append(is_inside.expand(-1, -1, -1, head.boxes_per_cell).flatten(2))
    return torch.cat(indices, 2), torch.cat(is_valid, 2) & (targets[..., 2:3] > 0)


@torch.no_grad()
def assign_targets(predictions: HeadPredictions, targets: Tensor, candidates: Tensor, is_valid: Tensor) -> Assignment:
    """Assign each target its k best `candidates`, where k is the sum of its highest IoUs, and at least 1.

    A prediction that several targets select goes to the one with which it has the highest IoU.
    """
    logits, max_count = predictions.logits, min(MAX_POSITIVES, candidates.shape[2])
    ious = compute_box_iou(_gather_rows(predictions.boxes, candidates), targets[:, :, None, :4]) * is_valid
    objectness_indices = candidates * logits.shape[2]
    objectness, class_probabilities = (
        logits.flatten(1).gather(1, indices.flatten(1)).view_as(ious).sigmoid()
        for indices in (objectness_indices, objectness_indices + 1 + targets[..., 4:].long())
    )
    quality = (objectness * class_probabilities + _EPS) ** SCORE_EXPONENT * (ious + 1e-4) ** IOU_EXPONENT * is_valid
    positive_counts = ious.topk(max_count).values.sum(-1, keepdim=True).floor().clamp(min=1)
    ranking = quality.topk(max_count).indices
    is_selected = is_valid.gather(2, ranking) & (torch.arange(max_count, device=targets.device) < positive_counts)
    indices, selected_ious = candidates.gather(2, ranking).flatten(1), ious.gather(2, ranking) * is_selected
    max_ious = logits.new_zeros(logits.shape[:2]).scatter_reduce_(1, indices, selected_ious.flatten(1), "amax")
    is_positive = is_selected & (selected_ious == max_ious.gather(1, indices).view_as(ranking))
    return Assignment(indices.view_as(ranking), is_positive, max_ious)


def compute_giou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """Compute 1 - GIoU of (..., 4) cxcywh boxes. Unlike `compute_box_iou`, its backward pass never synchronizes."""
    (centers, sizes), (target_centers, target_sizes) = boxes.chunk(2, -1), targets.chunk(2, -1)
    # Along one axis, two intervals overlap and span mean_size -/+ the larger of these two distances.
    mean_sizes = (sizes + target_sizes) / 2
    distances = torch.maximum((centers - target_centers).abs(), (sizes - target_sizes).abs() / 2)
    intersection = _compute_area((mean_sizes - distances).clamp(min=0))
    union = _compute_area(sizes) + _compute_area(target_sizes) - intersection + _EPS
    return 2 - intersection / union - union / (_compute_area(mean_sizes + distances) + _EPS)


def _compute_area(sizes: Tensor) -> Tensor:
    return torch.mul(*sizes.unbind(-1))


def _gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return the (N, T, K, E) rows of (N, P, E) `values` at (N, T, K) `indices`."""
    rows = values.gather(1, indices.flatten(1)[..., None].expand(-1, -1, values.shape[2]))
    return rows.view(*indices.shape, -1)
