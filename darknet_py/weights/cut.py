"""Select channels of a layer's tensors, and cut channels out of a cfg and its weights."""

import numpy as np

from darknet_py.cfg.edit import Edits
from darknet_py.graph import Graph
from darknet_py.layers.base import Layer
from darknet_py.layers.connected import Connected
from darknet_py.layers.convolutional import Convolutional
from darknet_py.layers.local import Local
from darknet_py.layers.shortcut import Shortcut

from .channels import ChannelTies, is_depthwise
from .io import LayerWeights

NEW_CHANNEL = -1  # in an array of channel indices: the source has no such channel


def make_cut_edits(graph: Graph, ties: ChannelTies, keep_mask: np.ndarray) -> Edits:
    """Return the cfg edits that remove the channel ids for which `keep_mask` is False."""
    edits: Edits = {}
    for layer in graph.layers:
        channel_count = int(keep_mask[ties.ids[layer.index]].sum())
        if isinstance(layer, Convolutional | Connected) and channel_count != layer.shape.channels:
            edits[layer.index + 1] = {"output" if isinstance(layer, Connected) else "filters": channel_count}
            if is_depthwise(layer):
                edits[layer.index + 1]["groups"] = int(keep_mask[ties.ids[layer.inputs[0]]].sum())
    return edits


def cut_weights(
    graph: Graph, cut_graph: Graph, layer_weights: LayerWeights, ties: ChannelTies, keep_mask: np.ndarray
) -> LayerWeights:
    """Return the weights of `cut_graph`, which is `graph` after `make_cut_edits` with the same `keep_mask`."""
    indices = {index: np.flatnonzero(keep_mask[ids]) for index, ids in ties.ids.items()}
    return {
        layer.index: select_channels(
            layer, cut_layer, layer_weights[layer.index], indices[layer.inputs[0]], indices[layer.index]
        )
        for layer, cut_layer in zip(graph.layers, cut_graph.layers)
        if layer.parameter_count
    }


def select_channels(
    source: Layer,
    target: Layer,
    tensors: dict[str, np.ndarray],
    input_indices: np.ndarray,
    output_indices: np.ndarray,
    initial_tensors: dict[str, np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """Return the tensors of `target`, gathered from the `tensors` of `source`.

    The index arrays give the source's channel for each of the target's input and output channels. A NEW_CHANNEL
    input gets zero weights, so that it changes no result. A NEW_CHANNEL output is taken from `initial_tensors`.
    """
    if isinstance(target, Local):  # it is never cut
        return tensors
    selected = {}
    for param in target.params():
        values, axis = tensors[param.name], int(isinstance(target, Shortcut))
        if param.name == "weights" and isinstance(source, Convolutional | Connected):
            values = _select_kernel(source, target, values, input_indices, output_indices).reshape(param.shape)
        elif param.shape[axis] == target.shape.channels:
            values = values.take(output_indices, axis)
        else:  # one factor for all channels, as in a per_feature [shortcut]
            selected[param.name] = values
            continue
        if initial_tensors:
            is_new = output_indices == NEW_CHANNEL
            values.swapaxes(0, axis)[is_new] = initial_tensors[param.name].swapaxes(0, axis)[is_new]
        selected[param.name] = values
    return selected


def _select_kernel(
    source: Convolutional | Connected,
    target: Layer,
    kernel: np.ndarray,
    input_indices: np.ndarray,
    output_indices: np.ndarray,
) -> np.ndarray:
    """Return the (filters, group channels, taps) weights. A filter's input indices are relative to its group."""
    source_groups, target_groups = getattr(source, "groups", 1), getattr(target, "groups", 1)
    group_channels = source.channels // source_groups
    group_starts = output_indices // (len(kernel) // source_groups) * group_channels
    columns = input_indices.reshape(target_groups, -1).repeat(len(output_indices) // target_groups, 0)
    columns -= group_starts[:, None]
    is_present = (columns >= 0) & (columns < group_channels)
    selected = kernel.reshape(len(kernel), group_channels, -1)[output_indices[:, None], columns * is_present]
    selected[~is_present] = 0
    return selected
