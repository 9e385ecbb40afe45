"""[region]: the head of YOLOv2 and YOLO9000."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.dialect import Dialect
from darknet_py.cfg.sections import Section
from darknet_py.layers.base import Context, HeadDelta, LossContext, Tensors
from darknet_py.layers.constants import get_constant
from darknet_py.types import Size
from darknet_py.utils.arrays import Array, compute_sigmoid, compute_softmax, concatenate, get_namespace

from .detector import Anchors, Detector, HeadAugmentationOptions, HeadGeometry, read_anchors
from .tree import WordTree, read_map, read_tree

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class RegionLossOptions:
    """The loss keys of [region]."""

    thresh: float = 0.5
    coord_scale: float = 1.0
    object_scale: float = 1.0
    noobject_scale: float = 1.0
    class_scale: float = 1.0
    bias_match: bool = False
    rescore: bool = False
    focal_loss: bool = False


@dataclass(frozen=True, kw_only=True)
class Region(Detector):
    """The YOLOv2 head, whose predictions have the layout of [yolo]'s."""

    sections = ("region",)
    anchors: Anchors  # in cells
    softmax: bool
    tree: WordTree | None
    map: tuple[int, ...]  # the network's class for each class of the training labels
    loss_options: RegionLossOptions
    dialect: Dialect

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Region:
        section.reject_keys("background", "classfix")
        if section.get_int("coords", 4) != 4:
            raise section.make_error("supports only coords=4; masks and keypoints belong to private forks", "coords")
        section.ignore_keys("max", "log", "sqrt", "absolute", "mask_scale")
        anchors, classes = read_anchors(section), section.get_int("classes", 20, 1)
        head = cls(
            inputs=(ctx.previous,),
            shape=ctx.shape,
            classes=classes,
            boxes_per_cell=len(anchors),
            sampling=section.read_options(HeadAugmentationOptions),
            anchors=anchors,
            softmax=section.get_bool("softmax"),
            tree=read_tree(section, classes),
            map=read_map(path, classes) if (path := section.get_path("map")) else (),
            loss_options=section.read_options(RegionLossOptions),
            dialect=ctx.dialect,
        )
        head.validate_input(section, ctx, ctx.shape.channels, f"{len(anchors)} * ({classes} + 5)")
        return head

    @property
    def label_class_count(self) -> int:
        return len(self.map) or self.classes

    def get_anchor_unit(self, size: Size) -> tuple[float, float]:
        return size[0] / self.shape.width, size[1] / self.shape.height

    def decode_boxes(self, predictions: Array, index: Array, geometry: HeadGeometry) -> Array:
        center = self.compute_cell_coordinates(index, geometry) + compute_sigmoid(predictions[..., :2])
        size = (
            get_namespace(index).exp(predictions[..., 2:4])
            * get_constant(self.anchors, predictions)[index % self.boxes_per_cell]
        )
        return concatenate((center, size), -1) / get_constant(geometry.grid_size * 2, predictions)

    def compute_probabilities(self, predictions: Array) -> Array:
        logits = predictions[..., 5:]
        if self.tree:
            return self.tree.compute_softmax(logits)
        if self.softmax:
            return compute_softmax(logits)
        return compute_sigmoid(logits) if self.dialect.region_logistic_classes else logits

    def compute_scores(self, predictions: Array, hier: float | None) -> Array:
        objectness, probability = (
            self.compute_objectness(predictions)[..., None],
            self.compute_probabilities(predictions),
        )
        if self.tree:
            probability = self.tree.compute_absolute_probabilities(probability)
        if not self.tree or hier is None:
            return objectness * probability
        xp = get_namespace(predictions)
        class_ids = xp.arange(self.classes, device=predictions.device)
        if self.dialect.tree_descends:
            return xp.where(class_ids == self.tree.find_top_class(probability, hier)[..., None], objectness, 0)
        deepest = xp.amax(xp.where(probability > hier, class_ids, -1), -1)[..., None]
        return xp.where(class_ids == deepest, probability, 0)

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        predictions, by_cell = self.to_predictions(inputs[0]), self.dialect.region_output_by_cell
        position = predictions[..., :2] if by_cell else compute_sigmoid(predictions[..., :2])
        output = concatenate(
            (
                position,
                predictions[..., 2:4],
                compute_sigmoid(predictions[..., 4:5]),
                self.compute_probabilities(predictions),
            ),
            -1,
        )
        return output.reshape(inputs[0].shape) if by_cell else self.to_feature_map(output, inputs[0])

    def compute_delta(self, raw: Tensor, targets: Tensor, loss_context: LossContext) -> HeadDelta:
        from ._region_loss import compute_region_delta

        return compute_region_delta(self, raw, targets, loss_context)

    def describe(self) -> str:
        return f"num={self.boxes_per_cell} classes={self.classes}"
