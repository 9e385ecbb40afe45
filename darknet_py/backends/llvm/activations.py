"""Activations that kernels apply while a result is still in a register."""

from __future__ import annotations

import math
from collections.abc import Callable

from .ir import Vector

_ROUNDING_BIAS = 1.5 * 2**23 + 127  # adding this leaves round(x) + 127, a float's exponent, in the low bits
_EXP2_COEFFICIENTS = (1.0, 0.69314697, 0.24022120, 0.05550713, 0.00967554, 0.00132765)  # 2**x on ±0.5, to 3e-7


def _emit_exp(x: Vector, sign: int, limit: float) -> Vector:
    """Emit exp(sign * x), with the exponent clamped to [-87, `limit`]."""
    power = (x * (sign / math.log(2))).maximum(-125).minimum(limit / math.log(2))
    rounded = power + _ROUNDING_BIAS
    fraction = power - (rounded - _ROUNDING_BIAS)
    result = x.f.make_constant(_EXP2_COEFFICIENTS[-1])
    for coefficient in reversed(_EXP2_COEFFICIENTS[:-1]):
        result = result * fraction + coefficient
    return result * rounded.shift_bits(23)


def _emit_mish(x: Vector) -> Vector:
    # tanh(log(1 + e)) = n / (n + 2) with n = e * (e + 2), which is 1 in float32 from x = 10 on.
    e = _emit_exp(x, 1, 20)
    n = e * (e + 2)
    return x * (n / (n + 2))


ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "linear": lambda x: x,
    "leaky": lambda x: x.apply_leaky(0.1),
    "relu": lambda x: x.maximum(0),
    "ramp": lambda x: x.maximum(0) + x * 0.1,
    "relu6": lambda x: x.maximum(0).minimum(6),
    "logistic": lambda x: x.f.make_constant(1) / (_emit_exp(x, -1, 87) + 1),
    "swish": lambda x: x / (_emit_exp(x, -1, 87) + 1),
    "mish": _emit_mish,
}
