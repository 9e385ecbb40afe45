"""[local]: a convolution with its own kernel and bias at every position."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section
from darknet_py.utils import limits

from . import window
from .activation import apply_activation, read_activation
from .base import Context, Layer, Param, Tensors

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Local(Layer):
    """A locally connected layer."""

    sections = ("local",)
    fan_in: int
    size: int
    stride: int
    pad: int  # here an amount, not a flag
    activation: str

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Local:
        size, stride = (section.get_int(key, 1, 1, limits.MAX_WINDOW_SIZE) for key in ("size", "stride"))
        pad = section.get_int("pad", 0, 0, limits.MAX_WINDOW_SIZE)
        if pad and 2 * pad != size - 1:  # C's output size and its arithmetic would disagree
            raise section.make_error("needs pad=0, or an odd size with pad=(size - 1) / 2", "pad")
        return cls(
            inputs=(ctx.previous,),
            shape=window.compute_output_shape(
                ctx.shape, section.get_int("filters", 1, 1), size, (stride, stride), 2 * pad
            ),
            fan_in=ctx.shape.channels * size**2,
            size=size,
            stride=stride,
            pad=pad,
            activation=read_activation(section, "logistic"),
        )

    def params(self) -> tuple[Param, ...]:
        filters, height, width = self.shape
        return Param("biases", self.shape), Param.make_kernel((height * width, filters, self.fan_in), self.fan_in)

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        from torch.nn.functional import unfold

        patches = unfold(inputs[0], self.size, padding=self.pad, stride=self.stride)
        x = (p["weights"] @ patches.permute(2, 1, 0)).permute(2, 1, 0)
        return apply_activation(self.activation, x.reshape(-1, *self.shape) + p["biases"])

    def describe(self) -> str:
        return f"{window.format_window(self.size, (self.stride, self.stride))} {self.activation}"
