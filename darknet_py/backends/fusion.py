"""Fuse a graph's layers into fewer operations, and fold batch norm into the weights."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from darknet_py.graph import Graph, find_required_layers
from darknet_py.layers.base import BATCH_NORM_EPS, INPUT_INDEX, Layer
from darknet_py.layers.convolutional import Convolutional
from darknet_py.layers.dropout import Dropout
from darknet_py.layers.maxpool import Maxpool
from darknet_py.layers.route import Route
from darknet_py.layers.shortcut import Shortcut
from darknet_py.weights.io import LayerWeights

_MONOTONIC_ACTIVATIONS = ("linear", "leaky", "relu", "relu6", "logistic")  # these commute with max pooling


@dataclass(frozen=True)
class FusedOp:
    """A layer, with the following shortcut or max pool if a convolution can compute that too."""

    layer: Layer
    inputs: tuple[int, ...]  # with a shortcut, the second is the addend
    shortcut: Shortcut | None = None
    pool: Maxpool | None = None

    @property
    def last(self) -> Layer:
        """The layer whose output this operation produces."""
        return self.shortcut or self.pool or self.layer

    @property
    def convolution(self) -> Convolutional | None:
        """The layer, if it is a convolution that `fold_batch_norm` and an activation describe in full."""
        layer = self.layer
        if isinstance(layer, Convolutional) and not (layer.xnor or layer.binary or layer.antialiasing):
            return layer
        return None


def is_unweighted_sum(layer: Layer, graph: Graph) -> bool:
    """Return whether `layer` is a shortcut that adds inputs of its output shape, with no factors."""
    return (
        isinstance(layer, Shortcut)
        and (layer.alpha, layer.beta, layer.weights_type) == (1, 1, "none")
        and all(index != INPUT_INDEX and graph.layers[index].shape == layer.shape for index in layer.inputs)
    )


def fuse_layers(graph: Graph) -> tuple[list[FusedOp], list[int]]:
    """Return the fused operations in order, and the layer indices of the network's outputs."""
    aliases: dict[int, int] = {}
    fused_ops: dict[int, FusedOp] = {}
    for layer in find_required_layers(graph):
        inputs = tuple(aliases.get(index, index) for index in layer.inputs)
        if isinstance(layer, Dropout) or (isinstance(layer, Route) and len(inputs) == layer.groups == 1):
            aliases[layer.index] = inputs[0]
        else:
            fused_ops[layer.index] = FusedOp(layer, inputs)
    outputs = [aliases.get(index, index) for index in graph.outputs]
    reader_counts = Counter([*outputs, *(index for fused_op in fused_ops.values() for index in fused_op.inputs)])
    for index, fused_op in list(fused_ops.items()):
        input_index = fused_op.inputs[0]
        if (
            input_index != INPUT_INDEX
            and reader_counts[input_index] == 1
            and (merged_op := _fuse_pair(fused_ops[input_index], fused_op, graph))
        ):
            fused_ops[index] = merged_op
            del fused_ops[input_index]
    return list(fused_ops.values()), outputs


def _fuse_pair(first: FusedOp, second: FusedOp, graph: Graph) -> FusedOp | None:
    conv, layer = first.convolution, second.layer
    if conv is None or first.last is not conv or conv.groups > 1:
        return None
    if isinstance(layer, Shortcut) and is_unweighted_sum(layer, graph):
        can_fuse = len(layer.inputs) == 2 and layer.activation == "linear"
        return FusedOp(conv, (*first.inputs, second.inputs[1]), shortcut=layer) if can_fuse else None
    if isinstance(layer, Maxpool) and conv.activation in _MONOTONIC_ACTIVATIONS:
        halves_size = (layer.size, layer.stride, layer.antialiasing, layer.depth) == (2, (2, 2), 0, 0)
        is_even = layer.padding < 2 and conv.shape.height % 2 == conv.shape.width % 2 == 0
        return replace(first, pool=layer) if halves_size and is_even else None
    return None


@np.errstate(over="ignore", invalid="ignore")  # the check of the output reports these
def compute_folding_factors(layer: Convolutional, layer_weights: LayerWeights) -> tuple[np.ndarray, np.ndarray]:
    """Return each filter's factor and new bias, which together apply the layer's batch norm."""
    tensors = layer_weights[layer.owner_index]
    if not layer.batch_normalize:
        return np.ones(layer.filters, np.float32), tensors["biases"].copy()
    factors = tensors["scales"] / np.sqrt(tensors["rolling_variance"] + np.float32(BATCH_NORM_EPS))
    return factors, tensors["biases"] - tensors["rolling_mean"] * factors


@np.errstate(over="ignore", invalid="ignore")
def fold_batch_norm(layer: Convolutional, layer_weights: LayerWeights) -> tuple[np.ndarray, np.ndarray]:
    """Return new (filters, channels, size, size) weights and biases that include the layer's batch norm."""
    factors, biases = compute_folding_factors(layer, layer_weights)
    weights = layer_weights[layer.owner_index]["weights"].reshape(layer.filters, -1, layer.size, layer.size)
    return weights * factors[:, None, None, None], biases
