"""Prepacked oneDNN convolutions. `torch.ops.mkldnn` is private, and this is the only file to use it."""

from functools import cache

import torch
from torch import Tensor

from darknet_py.layers.activation import apply_activation
from darknet_py.layers.convolutional import Convolutional

from .llvm.target import is_x86

_FUSED_ACTIVATIONS = {
    "linear": ("none", []),
    "leaky": ("leaky_relu", [0.1]),
    "relu": ("relu", []),
    "relu6": ("hardtanh", [0.0, 6.0]),
    "logistic": ("sigmoid", []),
    "swish": ("swish", []),
}


def is_available() -> bool:
    """Return whether `OneDnnConvolution` can run. Otherwise the backend uses `torch.conv2d`."""
    return is_x86() and _probe_operators()


@cache
def _probe_operators() -> bool:
    """Call both private operators once, since a torch release may remove them or change their arguments."""
    geometry = [0, 0], [1, 1], [1, 1], 1
    try:
        ones = torch.ones(1, 1, 1, 1, dtype=torch.float32, device="cpu")
        weights = torch.ops.mkldnn._reorder_convolution_weight(ones, *geometry, [1, 1, 1, 1])
        torch.ops.mkldnn._convolution_pointwise.default(ones, weights, None, *geometry, "none", [], "")
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


class OneDnnConvolution:
    """A convolution with its bias and activation, on channels-last tensors of any size."""

    def __init__(self, layer: Convolutional, weights: Tensor, biases: Tensor) -> None:
        self._geometry = [layer.padding] * 2, list(layer.stride), [layer.dilation] * 2, layer.groups
        output_strides = zip(layer.shape[1:], layer.stride)
        kernel_extent = (layer.size - 1) * layer.dilation + 1
        typical_shape = [
            1,
            layer.channels,
            *(max(kernel_extent, output_size * stride) for output_size, stride in output_strides),
        ]
        self._weights = torch.ops.mkldnn._reorder_convolution_weight(weights, *self._geometry, typical_shape)
        self._biases = biases
        self._fused_activation = _FUSED_ACTIVATIONS.get(layer.activation, _FUSED_ACTIVATIONS["linear"])
        self._unfused_activation = "linear" if layer.activation in _FUSED_ACTIVATIONS else layer.activation

    def __call__(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        convolve = torch.ops.mkldnn._convolution_pointwise.default
        return apply_activation(
            self._unfused_activation,
            convolve(x, self._weights, self._biases, *self._geometry, *self._fused_activation, ""),
        )
