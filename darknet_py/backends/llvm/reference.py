"""A convolution kernel's float32 result at a sample of pixels, in NumPy, for checking the int16 kernels."""

from collections.abc import Callable
from itertools import product

import numpy as np

from .layout import ConvSpec

_SAMPLE_COUNT = 64  # output pixels, each with all its channels
_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda x: x,
    "leaky": lambda x: np.maximum(x, 0.1 * x),
    "relu": lambda x: np.maximum(x, 0),
    "ramp": lambda x: np.maximum(x, 0) + 0.1 * x,
    "relu6": lambda x: np.clip(x, 0, 6),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "swish": lambda x: x / (1 + np.exp(-x)),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
}


@np.errstate(all="ignore")
def sample_outputs(
    conv: ConvSpec, feature_maps: list[np.ndarray], weights: np.ndarray, biases: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the kernel's output and the reference, as (pixels, channels), for an ungrouped, undilated `conv`.

    `feature_maps` are the (H, W, C) source, target and residual, after the kernel has run.
    """
    source, target, residual = feature_maps
    pixel_indices = np.random.default_rng(0).permutation(conv.target.pixel_count)[:_SAMPLE_COUNT]
    rows, columns = np.divmod(pixel_indices, conv.target.width)
    padded = np.pad(source, [(conv.padding, conv.padding)] * 2 + [(0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (conv.size, conv.size), (0, 1))
    windows = windows[:: conv.stride[0], :: conv.stride[1]]
    sums = [
        np.tensordot(windows[rows * conv.pool + y, columns * conv.pool + x], weights, ([1, 2, 3], [1, 2, 3]))
        for y, x in product(range(conv.pool), repeat=2)
    ]
    reference = _ACTIVATIONS[conv.activation](np.stack(sums) + biases).max(0)
    return target[rows, columns], reference + residual[rows, columns] if conv.residual else reference
