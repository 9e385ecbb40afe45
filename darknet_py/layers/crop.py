"""[crop]: a window of the image, mapped to [-1, 1]; central, or random in training."""

from __future__ import annotations

from dataclasses import dataclass

from darknet_py.cfg.sections import Section
from darknet_py.utils.arrays import Array, get_namespace

from .base import Context, Layer, Shape, Tensors


@dataclass(frozen=True, kw_only=True)
class Crop(Layer):
    """A center crop, or in training a random crop with flip and shift."""

    sections = ("crop",)
    supports_numpy = True
    is_stochastic = True
    flip: bool
    shift: float  # the range of a random offset for each channel
    noadjust: bool

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Crop:
        section.reject_keys("angle", training=True)
        section.reject_keys("saturation", "exposure", training=True, neutral=1)
        height = section.get_int("crop_height", 1, 1, ctx.shape.height)
        width = section.get_int("crop_width", 1, 1, ctx.shape.width)
        return cls(
            inputs=(ctx.previous,),
            shape=Shape(ctx.shape.channels, height, width),
            flip=section.get_bool("flip"),
            shift=section.get_float("shift", 0),
            noadjust=section.get_bool("noadjust"),
        )

    def forward(self, p: Tensors, /, *inputs: Array) -> Array:
        (x,), xp = inputs, get_namespace(inputs[0])
        _, height, width = self.shape
        max_offsets = x.shape[2] - height, x.shape[3] - width
        top, left = (
            int(xp.randint(max_offset + 1, ())) if p.training else max_offset // 2 for max_offset in max_offsets
        )
        x = x[:, :, top : top + height, left : left + width]
        x = x if self.noadjust else 2 * x - 1
        if p.training:
            x = x.flip(3) if self.flip and xp.rand(()) < 0.5 else x
            x = x + self.shift * (xp.rand_like(x[:, :, :1, :1]) - 0.5)
        return x
