"""[detection]: the head of YOLOv1."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section
from darknet_py.layers.base import Context, HeadDelta, LossContext, Tensors
from darknet_py.types import Size
from darknet_py.utils import limits
from darknet_py.utils.arrays import Array, compute_softmax, concatenate, get_namespace

from .detector import Detector, HeadAugmentationOptions, HeadGeometry

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


@dataclass(frozen=True)
class DetectionLossOptions:
    """The loss keys of [detection]."""

    coord_scale: float = 1.0
    object_scale: float = 1.0
    noobject_scale: float = 1.0
    class_scale: float = 1.0
    rescore: bool = False


@dataclass(frozen=True, kw_only=True)
class DetectionLayer(Detector):
    """The input is flat: all cells' classes, then their confidences, then their boxes. All are linear."""

    sections = ("detection",)
    side: int
    softmax: bool
    sqrt: bool  # sizes are predicted as their square roots
    loss_options: DetectionLossOptions

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> DetectionLayer:
        section.reject_keys("forced", "random", training=True)
        section.ignore_keys("max", "reorg")
        section.get_int("coords", 4, 4, 4)
        head = cls(
            inputs=(ctx.previous,),
            shape=ctx.shape,
            classes=section.get_int("classes", 1, 1),
            boxes_per_cell=section.get_int("num", 1, 1, limits.MAX_ANCHORS),
            sampling=section.read_options(HeadAugmentationOptions),
            side=section.get_int("side", 7, 1, limits.MAX_INPUT_SIZE),
            softmax=section.get_bool("softmax"),
            sqrt=section.get_bool("sqrt"),
            loss_options=section.read_options(DetectionLossOptions),
        )
        formula = f"{head.side} * {head.side} * ({head.classes} + 5 * {head.boxes_per_cell})"
        head.validate_input(section, ctx, ctx.shape.size, formula)
        return head

    def compute_filter_count(self, classes: int) -> int:
        return self.side**2 * (classes + 5 * self.boxes_per_cell)

    @property
    def box_count(self) -> int:
        return self.side**2 * self.boxes_per_cell

    def init_bias(self, tensors: dict[str, np.ndarray]) -> None:
        """Do nothing, since a linear confidence already starts at 0."""

    def split_output(self, raw: Array) -> tuple[Array, Array, Array]:
        """Split into (N, cells, classes) probabilities, (N, cells, num) confidences and (N, cells, num, 4) boxes."""
        flat, cell_count = raw.reshape(raw.shape[0], -1), self.side**2
        start, stop = cell_count * self.classes, cell_count * self.classes + self.box_count
        classes = flat[:, :start].reshape(-1, cell_count, self.classes)
        confidence = flat[:, start:stop].reshape(-1, cell_count, self.boxes_per_cell)
        boxes = flat[:, stop:].reshape(-1, cell_count, self.boxes_per_cell, 4)
        return compute_softmax(classes) if self.softmax else classes, confidence, boxes

    def to_predictions(self, raw: Array) -> Array:
        classes, confidence, boxes = self.split_output(raw)
        classes = get_namespace(raw).broadcast_to(classes[:, :, None], (*confidence.shape, self.classes))
        return concatenate((boxes, confidence[..., None], classes), 3).reshape(-1, self.box_count, 5 + self.classes)

    def get_geometry(self, raw: Array, size: Size) -> HeadGeometry:
        return HeadGeometry((self.side, self.side), size)

    def decode_boxes(self, predictions: Array, index: Array, geometry: HeadGeometry) -> Array:
        center = (self.compute_cell_coordinates(index, geometry) + predictions[..., :2]) / self.side
        return concatenate((center, predictions[..., 2:4] ** 2 if self.sqrt else predictions[..., 2:4]), -1)

    def compute_objectness(self, predictions: Array) -> Array:
        return predictions[..., 4]

    def compute_scores(self, predictions: Array, hier: float | None) -> Array:
        return predictions[..., 4:5] * predictions[..., 5:]

    def compute_candidate_mask(self, predictions: Array, thresh: float) -> Array:
        return (self.compute_scores(predictions, None) > thresh).any(-1)  # a linear class value can exceed 1

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        return _concatenate_parts(self.split_output(inputs[0]), inputs[0])

    def compute_delta(self, raw: Tensor, targets: Tensor, loss_context: LossContext) -> HeadDelta:
        from ._detection_loss import compute_detection_delta

        parts, costs = compute_detection_delta(self, raw, targets, loss_context)
        return HeadDelta(_concatenate_parts(parts, raw), costs)

    def describe(self) -> str:
        return f"side={self.side} num={self.boxes_per_cell} classes={self.classes}"


def _concatenate_parts(parts: tuple[Array, ...], raw: Array) -> Array:
    return concatenate([part.reshape(raw.shape[0], -1) for part in parts], 1).reshape(raw.shape)
