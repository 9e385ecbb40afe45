"""[avgpool]: the mean of each channel over the whole image."""

from __future__ import annotations

from dataclasses import dataclass

from darknet_py.cfg.sections import Section
from darknet_py.utils.arrays import Array

from .base import Context, Layer, Shape, Tensors


@dataclass(frozen=True, kw_only=True)
class Avgpool(Layer):
    """Global average pooling."""

    sections = ("avgpool", "avg")
    supports_numpy = True

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Avgpool:
        return cls(inputs=(ctx.previous,), shape=Shape(ctx.shape.channels, 1, 1))

    def forward(self, p: Tensors, /, *inputs: Array) -> Array:
        return inputs[0].mean((2, 3), keepdims=True)
