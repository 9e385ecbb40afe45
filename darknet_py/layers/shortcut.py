"""[shortcut]: the previous output plus earlier ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section

from .activation import apply_activation, read_activation
from .base import Context, Layer, Param, ParamRole, Tensors

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Shortcut(Layer):
    """The result has the previous layer's shape. Other inputs are added where they overlap it."""

    sections = ("shortcut",)
    sums_inputs = True
    activation: str
    alpha: float  # pjreddie's fixed factors for the previous output and the other one
    beta: float
    weights_type: str  # AlexeyAB's learned factors, one for each input or for each of its channels
    weights_normalization: str

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Shortcut:
        others = ctx.resolve_inputs(section, "from")
        for index in others:
            shape = ctx.get_shape(index)
            ratios = {
                (other_length // output_length, output_length // other_length)
                for output_length, other_length in zip(ctx.shape[1:], shape[1:])
            }
            if len(ratios) > 1:
                raise ctx.make_shape_error(section, f"cannot add layer {index} ({shape}) to {ctx.shape}")
        weights_types = ("none", "per_feature", "per_layer", "per_channel")
        normalizations = ("none", "relu", "avg_relu", "softmax")
        return cls(
            inputs=(ctx.previous, *others),
            shape=ctx.shape,
            activation=read_activation(section, "linear"),
            alpha=section.get_float("alpha", 1),
            beta=section.get_float("beta", 1),
            weights_type=section.get_choice("weights_type", "none", weights_types),
            weights_normalization=section.get_choice("weights_normalization", "none", normalizations),
        )

    def params(self) -> tuple[Param, ...]:
        if self.weights_type == "none":
            return ()
        channels = self.shape.channels if self.weights_type == "per_channel" else 1
        return (Param("weights", (len(self.inputs), channels, 1, 1), ParamRole.DECAYED, fill=1),)

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        from ._overlay import match_shape

        x, *others = inputs
        weights = None if self.weights_type == "none" else self._normalize_weights(p["weights"])
        total = x if weights is None else x * weights[0]
        for input_index, other in enumerate(others, 1):
            term = match_shape(other, x) if self.beta == 1 else self.beta * match_shape(other, x)
            total = total + (term if weights is None else term * weights[input_index])
            if self.alpha != 1:
                total = total + (self.alpha - 1) * x * match_shape(other.new_ones(other.shape), x)
        return apply_activation(self.activation, total)

    def describe(self) -> str:
        return ", ".join(map(str, self.inputs[1:]))

    def _normalize_weights(self, weights: Tensor) -> Tensor:
        if self.weights_normalization == "none":
            return weights
        softmax = self.weights_normalization == "softmax"
        positive_weights = (weights - weights.amax(0)).exp() if softmax else weights.clamp(min=0.001)
        return positive_weights / (1e-4 + positive_weights.sum(0))
