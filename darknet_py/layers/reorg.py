"""[reorg] and [reorg3d]: blocks of cells become channels, or the reverse."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from darknet_py.cfg.sections import Section
from darknet_py.utils import limits
from darknet_py.utils.arrays import Array, permute_axes

from .base import Context, Layer, Shape, Tensors


@dataclass(frozen=True, kw_only=True)
class Reorg(Layer):
    """YOLOv2's layer. It is not space-to-depth, since C reads the input under the wrong shape."""

    sections: ClassVar[tuple[str, ...]] = ("reorg",)
    supports_numpy = True
    stride: int
    reverse: bool

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Reorg:
        if section.get_int("extra", 0):
            raise section.make_error("with extra belongs to Go networks, which are out of scope", "extra")
        section.reject_keys("flatten")
        stride, reverse = section.get_int("stride", 1, 1, limits.MAX_WINDOW_SIZE), section.get_bool("reverse")
        channels, height, width = ctx.shape
        unit = stride ** (4 if reverse and section.name == "reorg3d" else 2)
        if (reverse or section.name == "reorg") and channels % unit:
            raise section.make_error(f"needs a multiple of {unit} channels, not {channels}", "stride")
        if not reverse and (height % stride or width % stride):
            raise ctx.make_shape_error(section, f"cannot cut {ctx.shape} into blocks of {stride}")
        shape = _compute_output_shape(ctx.shape, stride, reverse)
        return cls(inputs=(ctx.previous,), shape=shape, stride=stride, reverse=reverse)

    def forward(self, p: Tensors, /, *inputs: Array) -> Array:
        (x,), s = inputs, self.stride
        before = Shape(x.shape[1], x.shape[2], x.shape[3])
        after = _compute_output_shape(before, s, self.reverse)
        channels, height, width = self.get_deep_shape(before, after)
        channels //= s * s
        if self.reverse:
            x = permute_axes(x.reshape(-1, s, s, channels, height, width), 0, 3, 4, 1, 5, 2)
        else:
            x = permute_axes(x.reshape(-1, channels, height, s, width, s), 0, 3, 5, 1, 2, 4)
        return x.reshape(-1, *after)

    def get_deep_shape(self, before: Shape, after: Shape) -> Shape:
        """Return the shape that C assumes for the tensor with more channels."""
        return before

    def describe(self) -> str:
        return f"{'x' if self.reverse else '/'}{self.stride}"


class Reorg3d(Reorg):
    """True space-to-depth, with the position in the block as the slowest index.

    `reverse=1` is not its inverse: C's forward_reorg_layer reads the input under the output's shape.
    """

    sections = ("reorg3d",)

    def get_deep_shape(self, before: Shape, after: Shape) -> Shape:
        return after


def _compute_output_shape(shape: Shape, stride: int, reverse: bool) -> Shape:
    channels, height, width = shape
    if reverse:
        return Shape(channels // stride**2, height * stride, width * stride)
    return Shape(channels * stride**2, height // stride, width // stride)
