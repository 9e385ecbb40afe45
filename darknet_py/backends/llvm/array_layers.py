"""Run a layer that has no kernel on NumPy arrays, through torch only if NumPy cannot compute it."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from darknet_py.graph import Graph
from darknet_py.layers.activation import apply_activation
from darknet_py.layers.base import Layer
from darknet_py.utils.arrays import to_numpy
from darknet_py.utils.extras import explain_missing_package
from darknet_py.weights.io import LayerWeights

ArrayFunction = Callable[..., np.ndarray]  # of (N, C, H, W) arrays


@explain_missing_package()
def build_array_function(layer: Layer, graph: Graph, layer_weights: LayerWeights) -> tuple[str, ArrayFunction]:
    """Return the name of the library that runs `layer`, and its forward function."""
    if layer.supports_numpy:
        parameters: Any = SimpleNamespace(training=False)
        forward: Callable[..., Any] = layer.forward  # annotated for tensors
        return "NumPy", partial(forward, parameters)
    from darknet_py.backends.eager import build_layer_forward

    return "torch", _wrap_torch_function(build_layer_forward(layer, graph, layer_weights))


def build_array_activation(name: str) -> ArrayFunction:
    """Return a function that applies the activation `name` to its first argument, and adds the others."""
    return _wrap_torch_function(lambda x, *addends: sum(addends, apply_activation(name, x)))


@explain_missing_package()
def _wrap_torch_function(function: Callable[..., Any]) -> ArrayFunction:
    import torch

    return lambda *inputs: to_numpy(
        function(*(torch.from_numpy(array).contiguous(memory_format=torch.channels_last) for array in inputs))
    )
