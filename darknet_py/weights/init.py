"""Random weights: for the start of training, and for comparisons and benchmarks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from darknet_py.graph import Graph
from darknet_py.layers.base import Param

from .io import LayerWeights

_HEAD_WEIGHT_STD = 0.003


def initialize_weights(graph: Graph, seed: int = 0) -> LayerWeights:
    """Return initial weights for training. Unlike in C, variances start at 1 and objectness starts low."""
    rng = np.random.default_rng(seed)
    layer_weights = {
        layer.index: {param.name: _sample_param(param, rng) for param in layer.params()}
        for layer in graph.layers
        if layer.parameter_count
    }
    for head in graph.heads:
        if layer := graph.find_class_layer(head):
            head.init_bias(tensors := layer_weights[layer.index])
            if graph.settings.recipe == "dynamic" and "weights" in tensors:  # its loss needs boxes near their anchors
                tensors["weights"] *= _HEAD_WEIGHT_STD / tensors["weights"].std()
    return layer_weights


def generate_random_weights(graph: Graph, seed: int = 0) -> LayerWeights:
    """Return random, non-identity weights that keep activations near 1, for comparisons and benchmarks."""
    rng = np.random.default_rng(seed)
    residual_indices = {layer.inputs[0] for layer in graph.layers if layer.sums_inputs}
    layer_weights: LayerWeights = {}
    for layer in graph.layers:
        for param in layer.params():
            values = _sample_param(param, rng)
            if not param.std:
                values += rng.uniform(-0.2, 0.2, param.shape).astype(np.float32)
            elif layer.index in residual_indices or layer.index in graph.outputs:
                values *= 0.3  # or each shortcut would double the variance, and the heads saturate
            layer_weights.setdefault(layer.index, {})[param.name] = values
    return layer_weights


def generate_benchmark_weights(
    graph: Graph, run_network: Callable[[LayerWeights], Sequence[Any]], few_objects: bool = False
) -> LayerWeights:
    """Return random weights scaled so that head inputs are near 1; a deep network would otherwise saturate.

    `run_network` returns the heads' inputs for some image. `few_objects` gives a trained model's sparsity.
    """
    layer_weights = generate_random_weights(graph)
    heads_by_layer = {
        graph.find_class_layer(head): (head, raw) for head, raw in zip(graph.heads, run_network(layer_weights))
    }
    for layer, (head, raw) in heads_by_layer.items():
        if layer and "weights" in layer_weights[layer.index]:
            layer_weights[layer.index]["weights"] /= max(1, float((raw**2).mean()) ** 0.5)
            if few_objects:
                layer_weights[layer.index]["weights"] /= 10
                head.init_bias(layer_weights[layer.index])
    return layer_weights


def _sample_param(param: Param, rng: np.random.Generator) -> np.ndarray:
    if param.std:
        return rng.standard_normal(param.shape, np.float32) * np.float32(param.std)
    return np.full(param.shape, param.fill, np.float32)
