"""[dropout]: zeroes values at random during training."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section

from .base import Context, Layer, Tensors

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Dropout(Layer):
    """Dropout, which C applies in place."""

    sections = ("dropout",)
    in_place = True
    is_stochastic = True
    probability: float

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Dropout:
        section.reject_keys("dropblock", training=True)
        section.ignore_keys("dropblock_size_rel", "dropblock_size_abs")
        probability = section.get_float("probability", ctx.dialect.dropout_probability, 0, 1)
        return cls(inputs=(ctx.previous,), shape=ctx.shape, probability=probability)

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        from torch.nn.functional import dropout

        return dropout(inputs[0], self.probability) if p.training else inputs[0]

    def describe(self) -> str:
        return f"{self.probability:g}"
