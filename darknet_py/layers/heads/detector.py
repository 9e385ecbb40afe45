"""The base class of detection heads, and the steps that decode their predictions.

A prediction is one anchor in one cell. Predictions are in C's order: by row, column and then anchor.
Decoding takes NumPy arrays or torch tensors, and returns the same type.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from darknet_py.cfg.sections import Section, declare_option
from darknet_py.layers.base import Context, Head
from darknet_py.types import Size
from darknet_py.utils import limits
from darknet_py.utils.arrays import Array, cast_indices, compute_sigmoid, get_namespace, permute_axes

if TYPE_CHECKING:
    import numpy as np

Anchors = tuple[tuple[float, float], ...]
OBJECT_PRIOR = 0.01  # the objectness of an untrained head


@dataclass(frozen=True)
class HeadAugmentationOptions:
    """The augmentation keys of a head. C takes them from the last one."""

    jitter: float = declare_option(0.2, 0, 1)
    random: float = declare_option(0.0, 0, 100)
    resize: float = declare_option(1.0, 0.01, 100)


class HeadGeometry(NamedTuple):
    """A head's grid size and the network's input size."""

    grid_size: Size  # cells
    input_size: Size  # the network's input, in pixels


class DecodedPredictions(NamedTuple):
    """Boxes, objectness and class scores, before thresholding and NMS."""

    boxes: Array  # (..., 4) center x, center y, width and height, as fractions of the network's input
    objectness: Array  # (...)
    scores: Array  # (..., classes), objectness included


@dataclass(frozen=True, kw_only=True)
class Detector(Head):
    """A head that predicts boxes."""

    objectness_entry: ClassVar[int] = 4  # the box's entries come before it, and the classes after it

    boxes_per_cell: int  # predictions in each grid cell
    sampling: HeadAugmentationOptions
    nms_exponent: float | None = None  # of DIoU NMS's distance term; None is standard NMS
    anchors: Anchors = ()
    mask: tuple[int, ...] = ()  # the anchors that this head predicts with; empty for all
    map: tuple[int, ...] = ()  # the network's class for each class of the labels, where the two differ

    def get_anchor_unit(self, size: Size) -> tuple[float, float]:
        """Return the width and height, in input pixels, of one unit of `anchors`."""
        return 1, 1

    def to_predictions(self, raw: Array) -> Array:
        """Reshape the head's input to (N, predictions, entries). For a channels-last input this is a view."""
        return permute_axes(raw, 0, 2, 3, 1).reshape(raw.shape[0], -1, raw.shape[1] // self.boxes_per_cell)

    def to_feature_map(self, predictions: Array, raw: Array) -> Array:
        """Invert `to_predictions`, giving the shape of `raw`."""
        return permute_axes(predictions.reshape(raw.shape[0], *raw.shape[2:], raw.shape[1]), 0, 3, 1, 2)

    def get_geometry(self, raw: Array, size: Size) -> HeadGeometry:
        return HeadGeometry((raw.shape[3], raw.shape[2]), size)

    def compute_cell_coordinates(self, index: Array, geometry: HeadGeometry) -> Array:
        """Return the (..., 2) grid column and row of the predictions at `index`."""
        cell = index // self.boxes_per_cell
        return cast_indices(
            get_namespace(index).stack((cell % geometry.grid_size[0], cell // geometry.grid_size[0]), -1)
        )

    def decode_boxes(self, predictions: Array, index: Array, geometry: HeadGeometry) -> Array:
        """Decode `predictions`, whose indices are `index`, to (..., 4) normalized cxcywh boxes."""
        raise NotImplementedError

    def compute_objectness(self, predictions: Array) -> Array:
        return compute_sigmoid(predictions[..., self.objectness_entry])

    def compute_scores(self, predictions: Array, hier: float | None) -> Array:
        """Compute (..., classes) scores. A word tree selects one class by `hier`, or scores all if it is None."""
        raise NotImplementedError

    def compute_candidate_mask(self, predictions: Array, thresh: float) -> Array:
        """Return the mask of predictions whose score can exceed `thresh`."""
        return self.compute_objectness(predictions) > thresh

    def decode(self, raw: Array, size: Size, hier: float | None = 0.5) -> DecodedPredictions:
        """Decode every prediction of every image.

        Args:
            raw: The head's (N, C, H, W) input, as `Model.predict` returns it.
            size: The network input's width and height, in pixels.
            hier: A word tree's threshold, or None to score every class.

        Returns:
            (N, P, 4) cxcywh boxes as fractions of the input, (N, P) objectness and (N, P, classes) scores.
        """
        predictions = self.to_predictions(raw)
        index = get_namespace(raw).arange(predictions.shape[1], device=raw.device)
        boxes = self.decode_boxes(predictions, index, self.get_geometry(raw, size))
        return DecodedPredictions(boxes, self.compute_objectness(predictions), self.compute_scores(predictions, hier))

    def compute_filter_count(self, classes: int) -> int:
        """Return the number of outputs that the preceding layer needs for `classes` classes."""
        return self.boxes_per_cell * (classes + self.objectness_entry + 1)

    @property
    def channels_per_class(self) -> int:
        return self.compute_filter_count(1) - self.compute_filter_count(0)

    @property
    def box_count(self) -> int:
        return self.boxes_per_cell * self.shape.height * self.shape.width

    def init_bias(self, tensors: dict[str, np.ndarray]) -> None:
        # At C's initial objectness of 0.5, thousands of background predictions dominate the first updates.
        if "biases" in tensors and tensors["biases"].size == self.compute_filter_count(self.classes):
            logit = math.log(OBJECT_PRIOR / (1 - OBJECT_PRIOR))
            tensors["biases"].reshape(self.boxes_per_cell, -1)[:, self.objectness_entry] = logit

    def validate_input(self, section: Section, ctx: Context, actual_count: int, formula: str) -> None:
        """Raise, at the line to change, unless the previous layer has the output count that this head needs."""
        expected_count = self.compute_filter_count(self.classes)
        if actual_count == expected_count:
            return
        source = ctx.sections[max(ctx.previous, 0)]
        requirement = f"the [{section.name}] on line {section.line} needs {expected_count} = {formula}"
        for key in ("filters", "output"):
            if key in source.entries:
                raise source.make_error(
                    f"has {key}={source.get_value(key)} but {requirement}", key, f"set {key}={expected_count}"
                )
        raise source.make_error(f"gives {actual_count} channels but {requirement}")


def read_anchors(section: Section) -> Anchors:
    """Read `num` anchors. As in C, surplus values are ignored and missing ones are 0.5."""
    anchor_count = section.get_int("num", 1, 1, limits.MAX_ANCHORS)
    values = section.get_floats("anchors", 0)
    if 0 in values:
        message = "has an anchor with a width or height of 0, which matches no box"
        section.training_errors.append(section.make_error(message, "anchors", "make it 1"))
    if values and len(values) != 2 * anchor_count:
        section.add_warning(
            f"has {len(values)} numbers in anchors, but num={anchor_count} takes {2 * anchor_count}", "anchors"
        )
    values = (values + (0.5,) * 2 * anchor_count)[: 2 * anchor_count]
    return tuple(zip(values[::2], values[1::2]))
