"""[Gaussian_yolo]: a [yolo] head that also predicts how uncertain each coordinate is."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from darknet_py.cfg.sections import Section
from darknet_py.layers.base import Context, HeadDelta, LossContext, Tensors
from darknet_py.utils.arrays import Array, compute_sigmoid, concatenate, get_namespace

from .detector import HeadGeometry
from .yolo import Yolo

if TYPE_CHECKING:
    from torch import Tensor


_REFERENCE_POINTS = {"center": 0.0, "left_top": -0.5, "right_bottom": 0.5}


@dataclass(frozen=True, kw_only=True)
class GaussianYolo(Yolo):
    """A [yolo] head in which each of x, y, width and height is followed by its uncertainty."""

    sections = ("Gaussian_yolo",)
    objectness_entry = 8
    reference_point: float = 0.0  # the offset of x and y from the center, in box sizes

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> GaussianYolo:
        section.reject_keys("new_coords")
        section.reject_keys("objectness_smooth", "focal_loss", training=True)
        head = cast(GaussianYolo, super().parse(section, ctx))
        return replace(
            head, reference_point=_REFERENCE_POINTS[section.get_choice("yolo_point", "center", _REFERENCE_POINTS)]
        )

    def compute_coordinates(self, predictions: Array) -> Array:
        return super().compute_coordinates(predictions[..., 0:8:2])

    def compute_uncertainties(self, predictions: Array) -> Array:
        return compute_sigmoid(predictions[..., 1:8:2])

    def decode_boxes(self, predictions: Array, index: Array, geometry: HeadGeometry) -> Array:
        boxes = super().decode_boxes(predictions, index, geometry)
        position, size = boxes[..., :2], boxes[..., 2:]
        return concatenate((position - self.reference_point * size if self.reference_point else position, size), -1)

    def compute_scores(self, predictions: Array, hier: float | None) -> Array:
        return super().compute_scores(predictions, hier) * (
            1 - self.compute_uncertainties(predictions).mean(-1)[..., None]
        )

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        predictions = self.to_predictions(inputs[0])
        pairs = self.compute_coordinates(predictions), self.compute_uncertainties(predictions)
        box = get_namespace(predictions).stack(pairs, -1).reshape(*predictions.shape[:2], 8)
        return self.to_feature_map(concatenate((box, compute_sigmoid(predictions[..., 8:])), -1), inputs[0])

    def compute_delta(self, raw: Tensor, targets: Tensor, loss_context: LossContext) -> HeadDelta:
        from ._gaussian_loss import GaussianYoloLoss

        return GaussianYoloLoss(self, raw, targets, loss_context).compute_delta()
