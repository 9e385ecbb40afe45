"""The [Gaussian_yolo] loss, where it differs from the [yolo] loss."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ._assigner import compute_squared_costs
from ._yolo_loss import Assignments, YoloLoss, compute_small_box_weight

if TYPE_CHECKING:
    from .gaussian_yolo import GaussianYolo

_SIGMA_OFFSET = 0.3  # C adds it to sigma in the density's normalizer


class GaussianYoloLoss(YoloLoss):
    """The [yolo] loss with a Gaussian likelihood for each box coordinate."""

    head: GaussianYolo

    def get_target_position(self, target: Tensor) -> Tensor:
        return target[:, :2] + self.head.reference_point * target[:, 2:4]

    def compute_iou_gradient(self, pairs: Assignments) -> Tensor:
        d_center, d_size = super().compute_iou_gradient(pairs).split(2, 1)
        return torch.cat((d_center + self.head.reference_point * d_size, d_size), 1)

    def compute_box_deltas(self, pairs: Assignments) -> Tensor:
        """Compute the deltas of each coordinate's negative log likelihood; they vanish below a likelihood of 1e-9."""
        sigma = self.head.compute_uncertainties(self.predictions[pairs.row])
        z_score = self.compute_residuals(pairs) / sigma
        density = (-(z_score**2) / 2).exp() / (math.sqrt(2 * math.pi) * (sigma + _SIGMA_OFFSET))
        weight = compute_small_box_weight(pairs.target) / 2 * density / (density + 1e-9)
        d_mean = weight * z_score / sigma if self.options.iou_loss == "mse" else self.compute_iou_deltas(pairs)
        d_mean = d_mean * self.options.iou_normalizer * self.compute_class_weights(pairs)
        d_sigma = self.options.uc_normalizer * weight * (z_score**2 / sigma - 1 / (sigma + _SIGMA_OFFSET))
        return self.clamp_deltas(torch.stack((d_mean, d_sigma), -1).flatten(1))

    def average_box_deltas(self) -> None:
        self.box_delta[self.writes.row_indices] /= self.count_positive_classes()

    def compute_costs(self) -> Tensor:
        return compute_squared_costs(self.delta, self.head.objectness_entry)
