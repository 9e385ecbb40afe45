"""[upsample]: each cell repeated; a negative stride sums blocks instead."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section
from darknet_py.utils import limits

from .base import Context, Layer, Shape, Tensors

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Upsample(Layer):
    """Nearest-neighbor upsampling, multiplied by `scale`."""

    sections = ("upsample",)
    stride: int
    scale: float

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Upsample:
        stride = section.get_int("stride", 2, -limits.MAX_WINDOW_SIZE, limits.MAX_WINDOW_SIZE)
        height, width = (length * stride if stride >= 0 else length // -stride for length in ctx.shape[1:])
        shape = Shape(ctx.shape.channels, height, width)
        return cls(inputs=(ctx.previous,), shape=shape, stride=stride, scale=section.get_float("scale", 1))

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        from torch.nn.functional import avg_pool2d, interpolate

        (x,) = inputs
        if self.stride < 0:
            return avg_pool2d(x, -self.stride) * (self.scale * self.stride**2)
        x = interpolate(x, (x.shape[2] * self.stride, x.shape[3] * self.stride), mode="nearest")
        return x if self.scale == 1 else x * self.scale

    def describe(self) -> str:
        return f"x{self.stride}"
