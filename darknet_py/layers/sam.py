"""[sam] and [scale_channels]: an earlier output, multiplied by the previous one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from darknet_py.cfg.sections import Section

from .activation import apply_activation, read_activation
from .base import Context, Layer, Shape, Tensors

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Sam(Layer):
    """The previous output has a factor for every value."""

    sections: ClassVar[tuple[str, ...]] = ("sam",)
    activation: str

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Sam:
        other = ctx.resolve_inputs(section, "from")[0]
        shape = ctx.get_shape(other)
        if ctx.shape != (factor_shape := cls.get_factor_shape(section, shape)):
            raise ctx.make_shape_error(
                section, f"needs an input of {factor_shape} to scale layer {other}, not {ctx.shape}"
            )
        return cls(inputs=(ctx.previous, other), shape=shape, activation=read_activation(section, "linear"))

    @staticmethod
    def get_factor_shape(section: Section, shape: Shape) -> Shape:
        return shape

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        return apply_activation(self.activation, inputs[1] * inputs[0])

    def describe(self) -> str:
        return str(self.inputs[1])


class ScaleChannels(Sam):
    """The previous output has a factor for each channel, or with `scale_wh` for each cell."""

    sections = ("scale_channels",)

    @staticmethod
    def get_factor_shape(section: Section, shape: Shape) -> Shape:
        return shape._replace(channels=1) if section.get_bool("scale_wh") else Shape(shape.channels, 1, 1)
