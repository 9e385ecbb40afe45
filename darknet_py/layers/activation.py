"""Darknet's activation functions, and the [activation] section."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING

from darknet_py.cfg.sections import Section

from .base import Context, Layer, Tensors

if TYPE_CHECKING:
    from torch import Tensor


def _apply_stair(x: Tensor) -> Tensor:
    floor = x.floor()
    return (x / 2).floor() + (x - floor) * (floor % 2)


def _apply_piecewise_linear(x: Tensor, low: float, high: float, inner_slope: float, outer_slope: float) -> Tensor:
    """Apply `inner_slope` between `low` and `high`, and `outer_slope` beyond them."""
    clamped = x.clamp(low, high)
    return inner_slope * clamped + outer_slope * (x - clamped)


def _normalize_channels(x: Tensor) -> Tensor:
    return x / (1e-4 + x.sum(1, keepdim=True))


# Each takes torch.nn.functional too, since reading a cfg must not import torch.
ACTIVATIONS: dict[str, Callable[[ModuleType, Tensor], Tensor]] = {
    "linear": lambda ops, x: x,
    "leaky": lambda ops, x: ops.leaky_relu(x, 0.1),
    "revleaky": lambda ops, x: ops.leaky_relu(x, 0.1),
    "relie": lambda ops, x: ops.leaky_relu(x, 0.01),
    "relu": lambda ops, x: ops.relu(x),
    "relu6": lambda ops, x: ops.relu6(x),
    "ramp": lambda ops, x: ops.relu(x) + 0.1 * x,
    "logistic": lambda ops, x: x.sigmoid(),
    "loggy": lambda ops, x: (x / 2).tanh(),
    "tanh": lambda ops, x: x.tanh(),
    "hardtan": lambda ops, x: ops.hardtanh(x),
    "lhtan": lambda ops, x: _apply_piecewise_linear(x, 0, 1, 1, 0.001),
    "plse": lambda ops, x: _apply_piecewise_linear(x, -4, 4, 0.125, 0.01) + 0.5,
    "stair": lambda ops, x: _apply_stair(x),
    "elu": lambda ops, x: ops.elu(x),
    "selu": lambda ops, x: 1.0507 * ops.elu(x, 1.6732),  # C's rounded constants
    "swish": lambda ops, x: ops.silu(x),
    "mish": lambda ops, x: ops.mish(x),
    "hard_mish": lambda ops, x: x * (x / 2 + 1).clamp(0, 1),
    "gelu": lambda ops, x: ops.gelu(x, approximate="tanh"),
    "normalize_channels": lambda ops, x: _normalize_channels(ops.relu(x)),
    "normalize_channels_softmax": lambda ops, x: _normalize_channels(x.exp()),
    "normalize_channels_softmax_maxval": lambda ops, x: _normalize_channels((x - x.amax(1, keepdim=True)).exp()),
}


def read_activation(section: Section, default: str) -> str:
    """Read and validate the section's `activation` key."""
    return section.get_choice("activation", default, ACTIVATIONS)


def apply_activation(name: str, x: Tensor) -> Tensor:
    """Apply the Darknet activation function `name`."""
    from torch.nn import functional

    return ACTIVATIONS[name](functional, x)


@dataclass(frozen=True, kw_only=True)
class Activation(Layer):
    """An activation function as a separate layer."""

    sections = ("activation", "logistic", "empty", "silence")
    activation: str

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Activation:
        activation = read_activation(section, "linear") if section.name == "activation" else "linear"
        if section.name == "logistic":
            activation = "logistic"
            section.training_errors.append(section.make_error("has a loss of its own in C, which is not supported"))
        return cls(inputs=(ctx.previous,), shape=ctx.shape, activation=activation)

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        return apply_activation(self.activation, inputs[0])

    def describe(self) -> str:
        return self.activation
