"""[connected]: a matrix over the whole flattened input."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section

from .activation import apply_activation, read_activation
from .base import Context, Layer, Param, Shape, Tensors

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class Connected(Layer):
    """A fully connected layer."""

    sections = ("connected", "conn")
    channels: int  # of the input
    fan_in: int
    activation: str
    batch_normalize: bool

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Connected:
        return cls(
            inputs=(ctx.previous,),
            shape=Shape(section.get_int("output", 1, 1), 1, 1),
            channels=ctx.shape.channels,
            fan_in=ctx.shape.size,
            activation=read_activation(section, "logistic"),
            batch_normalize=section.get_bool("batch_normalize"),
        )

    def params(self) -> tuple[Param, ...]:
        outputs = self.shape.channels
        norm = Param.make_batch_norm(outputs) if self.batch_normalize else ()  # last, unlike a convolution's
        return Param("biases", (outputs,)), Param.make_kernel((outputs, self.fan_in), self.fan_in), *norm

    def create_modules(self) -> dict[str, nn.Module]:
        from torch import nn

        return {"linear": nn.Linear(self.fan_in, self.shape.channels, not self.batch_normalize, "meta")}

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        x = p.linear(inputs[0].flatten(1))[:, :, None, None]
        return apply_activation(self.activation, p.norm(x) if self.batch_normalize else x)

    def describe(self) -> str:
        return self.activation

    @property
    def flops(self) -> int:
        return 2 * self.fan_in * self.shape.channels
