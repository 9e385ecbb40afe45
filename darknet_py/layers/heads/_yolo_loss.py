"""The [yolo] loss, for both forks.

The deltas go to the logits without the logistic's slope, which makes them those of cross-entropy.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from darknet_py.layers.base import HeadDelta, LossContext
from darknet_py.layers.constants import get_constant

from . import _iou
from ._assigner import (
    OrderedScatter,
    compute_cell_indices,
    compute_focal_weight,
    compute_squared_costs,
    find_best_iou,
    flatten_targets,
)

if TYPE_CHECKING:
    from .yolo import Yolo


class Assignments(NamedTuple):
    """Candidate prediction-target pairs, in the order in which C visits them."""

    row: Tensor  # the prediction's index within the batch
    target: Tensor  # (pairs, 5)
    is_valid: Tensor  # whether the pair is assigned; values computed for other pairs are discarded


class YoloLoss:
    """The loss computation of one [yolo] head for one batch."""

    def __init__(self, head: Yolo, raw: Tensor, targets: Tensor, loss_context: LossContext) -> None:
        self.head, self.options, self.raw, self.targets, self.loss_context = (
            head,
            head.loss_options,
            raw,
            targets,
            loss_context,
        )
        self.geometry = head.get_geometry(raw, loss_context.size)
        predictions = head.to_predictions(raw)
        self.prediction_count = predictions.shape[1]
        boxes = head.decode_boxes(predictions, torch.arange(self.prediction_count, device=raw.device), self.geometry)
        self.best_iou, self.best_target_index = (tensors.flatten() for tensors in find_best_iou(boxes, targets))
        self.predictions, self.boxes = predictions.flatten(0, 1), boxes.flatten(0, 1)
        self.objectness = head.compute_objectness(self.predictions)

        self.assigned = self.pairs = self.assign_targets()
        self.high_iou_pairs = self.assign_high_iou_predictions() if self.options.truth_thresh < 1 else None
        if self.high_iou_pairs:
            self.pairs = Assignments(*(torch.cat(tensors) for tensors in zip(self.high_iou_pairs, self.assigned)))
        self.writes = OrderedScatter(self.pairs.row, self.pairs.is_valid, len(self.predictions))
        table = raw.new_zeros(self.writes.row_count, predictions.shape[2])
        self.delta = table[: len(self.predictions)]
        entries = head.objectness_entry, 1, head.classes
        self.box_delta, self.object_delta, self.class_delta = table.split(entries, 1)

    def compute_delta(self) -> HeadDelta:
        self.write_objectness_deltas()
        self.write_class_deltas()
        if self.head.boxes_add:
            self.box_delta.index_add_(0, self.writes.row_indices, self.compute_box_deltas(self.pairs))
        else:
            self.writes.write_rows(self.box_delta, self.compute_box_deltas(self.pairs))
        self.average_box_deltas()
        costs = self.compute_costs()
        if self.options.delta_normalizer != 1:
            self.delta *= self.options.delta_normalizer
        return HeadDelta(self.head.to_feature_map(self.delta, self.raw), costs)

    def assign_high_iou_predictions(self) -> Assignments:
        """Assign predictions whose IoU with a target exceeds `truth_thresh`. At the stock value of 1 there are none."""
        row = torch.arange(len(self.predictions), device=self.raw.device)
        target = self.targets[row // self.prediction_count, self.best_target_index]
        return Assignments(row, target, self.best_iou > max(self.options.truth_thresh, 0))

    def assign_targets(self) -> Assignments:
        """Assign each target, in its cell, to the anchor with the highest shape IoU and to any above `iou_thresh`."""
        head, (image_index, target, is_valid) = self.head, flatten_targets(self.targets)
        anchors, target_sizes = (
            get_constant(head.anchors, target) / get_constant(self.geometry.input_size, target),
            target[:, None, 2:4],
        )
        mask, anchor_iou = get_constant(head.mask, image_index), _iou.compute_shape_iou(anchors, target_sizes)
        is_assigned = anchor_iou.argmax(1, keepdim=True) == mask
        if self.options.iou_thresh < 1:
            if self.options.iou_thresh_kind != "iou":
                anchor_iou = _iou.compute_box_iou(
                    _iou.make_centered_boxes(anchors),
                    _iou.make_centered_boxes(target_sizes),
                    self.options.iou_thresh_kind,
                )
            is_assigned |= anchor_iou[:, mask] > self.options.iou_thresh
        first_row = (
            image_index * self.prediction_count
            + compute_cell_indices(self.get_target_position(target), self.geometry.grid_size) * head.boxes_per_cell
        )
        row = first_row[:, None] + torch.arange(head.boxes_per_cell, device=first_row.device)
        target = target[:, None].expand(-1, head.boxes_per_cell, -1)
        return Assignments(row.flatten(), target.flatten(0, 1), (is_assigned & is_valid[:, None]).flatten())

    def get_target_position(self, target: Tensor) -> Tensor:
        """Return the point of a target that x and y predict."""
        return target[:, :2]

    def compute_class_weights(self, pairs: Assignments) -> Tensor | float:
        """Compute (pairs, 1) weights that favor rare classes, or 1.0 without `counters_per_class`."""
        if not (counts := [max(count, 1) for count in self.options.counters_per_class]):  # C raises 0 to 1
            return 1.0
        weights = tuple(min(max(counts) / count, self.options.max_delta) for count in counts)
        return get_constant(weights, pairs.target)[pairs.target[:, 4:].long()]

    def write_objectness_deltas(self) -> None:
        options, objectness, assigned = self.options, self.objectness, self.assigned
        ignore_mask = self.best_iou > options.ignore_thresh
        if self.head.ignore_needs_class:
            ignore_mask &= (
                self.head.apply_logistic(self.predictions[:, self.head.objectness_entry + 1 :].amax(1)) > 0.25
            )
        target = torch.where(ignore_mask, self.best_iou if options.objectness_smooth else objectness, 0)
        writes = self.writes
        if self.high_iou_pairs:
            target = torch.where(
                self.high_iou_pairs.is_valid, self.best_iou**2 if options.objectness_smooth else 1, target
            )
            writes = OrderedScatter(assigned.row, assigned.is_valid, len(self.predictions))
        self.object_delta[: len(target), 0] = options.obj_normalizer * (target - objectness)
        values = self.compute_class_weights(assigned) * options.obj_normalizer * (1 - objectness[assigned.row, None])
        # With smoothing, C's process_batch writes a positive only where the delta is exactly 0 so far.
        mask = (self.object_delta[writes.row_indices] == 0) & writes.is_first if options.objectness_smooth else None
        writes.write_rows(self.object_delta, values, mask)

    def write_class_deltas(self) -> None:
        """Write class deltas: a prediction's first target sets every class, and a later one only its own class."""
        options, pairs, is_first = self.options, self.pairs, self.writes.is_first
        label, weight = pairs.target[:, 4:].long(), self.compute_class_weights(pairs)
        target = one_hot(label[:, 0], self.head.classes).float()
        is_target_class, probability = target.bool(), self.head.compute_probabilities(self.predictions[pairs.row])
        eps = options.label_smooth_eps
        values = error = (target * (1 - eps) + eps / 2 if eps else target) - probability
        if options.focal_loss:
            focal_delta = (target - probability) * compute_focal_weight(probability.gather(1, label))
            values = torch.where(is_first, focal_delta, weight * error)
        elif options.counters_per_class:  # cls_normalizer does nothing in C without them
            values = error * torch.where(
                is_first, torch.where(is_target_class, weight * options.cls_normalizer, 1), weight
            )
        if options.objectness_smooth and self.high_iou_pairs:
            high_iou_count = len(self.high_iou_pairs.row)
            smooth = weight * (self.best_iou[pairs.row, None] ** 2 - probability)
            values[:high_iou_count] = torch.where(is_target_class, smooth, values)[:high_iou_count]
        self.writes.write_rows(self.class_delta, values, is_target_class | is_first)

    def compute_residuals(self, pairs: Assignments) -> Tensor:
        """Compute (pairs, 4) encoded target coordinates minus predicted coordinates."""
        head, index = self.head, pairs.row % self.prediction_count
        position = self.get_target_position(pairs.target) * get_constant(self.geometry.grid_size, pairs.target)
        size_ratio = pairs.target[:, 2:4] / head.get_anchor_sizes(index, self.geometry)
        size = (size_ratio / 4).sqrt() if head.new_coords else size_ratio.log()
        encoded = torch.cat((position - head.compute_cell_coordinates(index, self.geometry), size), 1)
        return encoded - head.compute_coordinates(self.predictions[pairs.row])

    def compute_iou_gradient(self, pairs: Assignments) -> Tensor:
        return _iou.compute_iou_gradient(self.boxes[pairs.row], pairs.target[:, :4], self.options.iou_loss)

    def compute_iou_deltas(self, pairs: Assignments) -> Tensor:
        deltas = self.compute_iou_gradient(pairs)
        if not self.head.new_coords:
            deltas[:, 2:] *= self.head.compute_coordinates(self.predictions[pairs.row])[:, 2:].exp()
        return deltas

    def compute_box_deltas(self, pairs: Assignments) -> Tensor:
        weight = self.options.iou_normalizer * self.compute_class_weights(pairs)
        if self.options.iou_loss == "mse":
            return weight * compute_small_box_weight(pairs.target) * self.compute_residuals(pairs)
        return self.clamp_deltas(weight * self.compute_iou_deltas(pairs))

    def clamp_deltas(self, deltas: Tensor) -> Tensor:
        return deltas.nan_to_num(0, 0, 0).clamp(-self.options.max_delta, self.options.max_delta)

    def average_box_deltas(self) -> None:
        """With `iou_thresh`, divide a prediction's box delta by its number of positive class deltas."""
        if self.options.iou_thresh < 1:
            rows = self.writes.row_indices
            self.box_delta[rows] /= torch.where(self.object_delta[rows] != 0, self.count_positive_classes(), 1)

    def count_positive_classes(self) -> Tensor:
        return (self.class_delta[self.writes.row_indices] > 0).sum(1, keepdim=True).clamp(min=1)

    def compute_costs(self) -> Tensor:
        options, (row, target, is_valid) = self.options, self.assigned
        squares = compute_squared_costs(self.delta, self.head.objectness_entry)
        if options.iou_loss == "mse" or not options.show_details:
            return squares
        pair_iou = _iou.compute_box_iou(self.boxes[row], target[:, :4], "giou" if options.iou_loss == "giou" else "iou")
        iou_losses = torch.where(is_valid, 1 - pair_iou, 0).view(self.loss_context.subdivisions, -1)
        means = iou_losses.sum(1) / is_valid.view_as(iou_losses).sum(1).clamp(min=1)  # C takes one for each minibatch
        return torch.cat((options.iou_normalizer * means.sum()[None], options.obj_normalizer * squares[1:]))


def compute_small_box_weight(target: Tensor) -> Tensor:
    """Compute (targets, 1) weights, from 1 for a box that fills the image to 2 for a tiny one."""
    return 2 - target[:, 2:3] * target[:, 3:4]
