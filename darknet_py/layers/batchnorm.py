"""[batchnorm]: batch normalization as a separate layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section

from .base import Context, Layer, Param, Tensors

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Batchnorm(Layer):
    """Batch normalization, with a bias only in the AlexeyAB dialect."""

    sections = ("batchnorm",)
    biases: bool

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Batchnorm:
        return cls(inputs=(ctx.previous,), shape=ctx.shape, biases=ctx.dialect.batchnorm_biases)

    def params(self) -> tuple[Param, ...]:
        channels = self.shape.channels
        biases = (Param("biases", (channels,)),) if self.biases else ()
        return *biases, *Param.make_batch_norm(channels)

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        return p.norm(inputs[0])
