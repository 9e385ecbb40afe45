"""[yolo]: the head of YOLOv3 and later. Its loss is in `_yolo_loss.py`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from darknet_py.cfg.sections import Section, declare_option
from darknet_py.layers.base import Context, HeadDelta, LossContext, Tensors
from darknet_py.layers.constants import get_constant
from darknet_py.utils.arrays import Array, compute_sigmoid, concatenate, get_namespace

from .detector import Anchors, Detector, HeadAugmentationOptions, HeadGeometry, read_anchors

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

IOU_TYPES = ("iou", "giou", "diou", "ciou")


@dataclass(frozen=True)
class YoloLossOptions:
    """The loss keys of [yolo]. All but the first two are the AlexeyAB fork's."""

    ignore_thresh: float = 0.5
    truth_thresh: float = 1.0
    iou_thresh: float = 1.0
    iou_thresh_kind: str = declare_option("iou", choices=IOU_TYPES)
    iou_loss: str = declare_option("mse", choices=("mse", *IOU_TYPES))
    iou_normalizer: float = 1.0
    obj_normalizer: float = 1.0
    cls_normalizer: float = 1.0
    delta_normalizer: float = 1.0
    uc_normalizer: float = 1.0
    max_delta: float = declare_option(float("inf"), 0)
    objectness_smooth: bool = False
    focal_loss: bool = False
    label_smooth_eps: float = declare_option(0.0, 0, 1)
    counters_per_class: tuple[float, ...] = declare_option((), 0)
    show_details: bool = True


@dataclass(frozen=True, kw_only=True)
class Yolo(Detector):
    """A head whose predictions hold x, y, width, height, objectness and the classes."""

    sections: ClassVar[tuple[str, ...]] = ("yolo",)
    anchors: Anchors  # of all heads, in input pixels
    mask: tuple[int, ...]  # the anchors of this head
    scale_x_y: float
    new_coords: bool  # the layer before has already applied the logistic function
    loss_options: YoloLossOptions
    boxes_add: bool
    ignore_needs_class: bool

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Yolo:
        section.reject_keys("embedding_layer")
        section.reject_keys("map", training=True)
        section.ignore_keys("max", "beta1", "track_history_size", "sim_thresh", "track_ciou_norm")
        section.ignore_keys("dets_for_track", "dets_for_show")
        anchors = read_anchors(section)
        mask = section.get_ints("mask") or tuple(range(len(anchors)))
        if not 0 <= min(mask) <= max(mask) < len(anchors):
            message = f"mask={section.get_value('mask')[:40]} has an anchor index out of range"
            raise section.make_error(message, "mask", f"num={len(anchors)} provides 0 to {len(anchors) - 1}")
        if 0 < (listed_count := len(section.get_floats("anchors")) // 2) <= max(mask):  # two stock cfgs run like this
            message = f"mask names anchor {max(mask)}, but only {listed_count} are listed, so it would learn nothing"
            section.training_errors.append(section.make_error(message, "anchors", f"list {len(anchors)} anchors"))
        nms_kind = section.get_choice("nms_kind", "default", ("default", "greedynms", "diounms"))
        beta_nms = section.get_float("beta_nms", 0.6, 0)
        head = cls(
            inputs=(ctx.previous,),
            shape=ctx.shape,
            classes=section.get_int("classes", 20, 1),
            boxes_per_cell=len(mask),
            sampling=section.read_options(HeadAugmentationOptions),
            # Despite its name, C's greedynms is DIoU NMS with a fixed exponent.
            nms_exponent={"default": None, "greedynms": 0.6, "diounms": beta_nms}[nms_kind],
            anchors=anchors,
            mask=mask,
            scale_x_y=section.get_float("scale_x_y", 1, 0),
            new_coords=section.get_bool("new_coords"),
            loss_options=section.read_options(YoloLossOptions, iou_normalizer=ctx.dialect.iou_normalizer),
            boxes_add=ctx.dialect.yolo_boxes_add,
            ignore_needs_class=ctx.dialect.yolo_ignore_needs_class,
        )
        formula = f"{len(mask)} * ({head.classes} + {cls.objectness_entry + 1})"
        head.validate_input(section, ctx, ctx.shape.channels, formula)
        if len(head.loss_options.counters_per_class) not in (0, head.classes):
            message = f"needs one of counters_per_class for each of its {head.classes} classes"
            section.training_errors.append(section.make_error(message, "counters_per_class"))
        return head

    def apply_logistic(self, x: Array) -> Array:
        return x if self.new_coords else compute_sigmoid(x)

    def compute_coordinates(self, predictions: Array) -> Array:
        """Compute (..., 4) values: the position within the cell, and the encoded width and height."""
        position = self.apply_logistic(predictions[..., :2])
        if self.scale_x_y != 1:
            position = position * self.scale_x_y - (self.scale_x_y - 1) / 2
        return concatenate((position, predictions[..., 2:4]), -1)

    def get_anchor_sizes(self, index: Array, geometry: HeadGeometry) -> Array:
        """Return the (..., 2) anchors of the predictions at `index`, as fractions of the input."""
        width, height = geometry.input_size
        sizes = tuple((self.anchors[i][0] / width, self.anchors[i][1] / height) for i in self.mask)
        return get_constant(sizes, index, get_namespace(index).float32)[index % self.boxes_per_cell]

    def decode_boxes(self, predictions: Array, index: Array, geometry: HeadGeometry) -> Array:
        coordinates = self.compute_coordinates(predictions)
        center = (self.compute_cell_coordinates(index, geometry) + coordinates[..., :2]) / get_constant(
            geometry.grid_size, predictions
        )
        size_ratio = (
            4 * coordinates[..., 2:] ** 2 if self.new_coords else get_namespace(index).exp(coordinates[..., 2:])
        )
        return concatenate((center, size_ratio * self.get_anchor_sizes(index, geometry)), -1)

    def compute_objectness(self, predictions: Array) -> Array:
        return self.apply_logistic(predictions[..., self.objectness_entry])

    def compute_probabilities(self, predictions: Array) -> Array:
        return self.apply_logistic(predictions[..., self.objectness_entry + 1 :])

    def compute_scores(self, predictions: Array, hier: float | None) -> Array:
        return self.compute_objectness(predictions)[..., None] * self.compute_probabilities(predictions)

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        predictions = self.to_predictions(inputs[0])
        return self.to_feature_map(
            concatenate((self.compute_coordinates(predictions), self.apply_logistic(predictions[..., 4:])), -1),
            inputs[0],
        )

    def compute_delta(self, raw: Tensor, targets: Tensor, loss_context: LossContext) -> HeadDelta:
        from ._yolo_loss import YoloLoss

        return YoloLoss(self, raw, targets, loss_context).compute_delta()

    def init_bias(self, tensors: dict[str, np.ndarray]) -> None:
        super().init_bias(tensors)
        # IoU has almost no gradient at the extreme box sizes that random weights produce from trained features.
        if self.loss_options.iou_loss != "mse" and "weights" in tensors:
            tensors["weights"] *= 0.05

    def describe(self) -> str:
        return f"mask={','.join(map(str, self.mask))} classes={self.classes}"
