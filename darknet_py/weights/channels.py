"""Follow channels through a graph, to find which of them can be removed, and only together."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from darknet_py.graph import Graph
from darknet_py.layers.activation import Activation
from darknet_py.layers.avgpool import Avgpool
from darknet_py.layers.base import INPUT_INDEX, Layer
from darknet_py.layers.batchnorm import Batchnorm
from darknet_py.layers.connected import Connected
from darknet_py.layers.convolutional import Convolutional
from darknet_py.layers.dropout import Dropout
from darknet_py.layers.maxpool import LocalAvgpool, Maxpool
from darknet_py.layers.route import Route
from darknet_py.layers.sam import Sam
from darknet_py.layers.shortcut import Shortcut
from darknet_py.layers.upsample import Upsample

_CHANNELWISE_TYPES = Activation, Avgpool, Batchnorm, Dropout, LocalAvgpool, Maxpool, Upsample


@dataclass(frozen=True)
class ChannelTies:
    """An id for each channel of each layer's output. Channels with the same id can only be removed together.

    Each of `groups` is a (slices, width) array of removable ids. A valid cut keeps the same number of ids, at least
    one, in every slice of a group. There are several slices where a [route] or a convolution has `groups`.
    """

    ids: dict[int, np.ndarray]  # by layer index, INPUT_INDEX included
    groups: list[np.ndarray]
    signatures: np.ndarray  # by id; equal for ids that occur in the same slices of the same layers

    @property
    def id_count(self) -> int:
        return len(self.signatures)


def is_depthwise(layer: Layer) -> bool:
    """Return whether `layer` is a convolution with one group for each input channel."""
    return isinstance(layer, Convolutional) and layer.groups == layer.channels > 1


def mixes_channels(layer: Layer) -> bool:
    """Return whether `layer` computes new channels as weighted sums of its input channels."""
    return isinstance(layer, Convolutional | Connected) and not is_depthwise(layer)


def trace_channels(graph: Graph) -> ChannelTies:
    """Compute the channel ties of `graph`. The input and output of any other layer type cannot be cut."""
    tracer = _ChannelTracer(graph)
    tie_labels = _label_components(tracer.id_count, tracer.ties)
    balance_ties = [(slices[0], other) for slices in tracer.partitions for other in slices[1:]]
    balance_labels = _label_components(tracer.id_count, tracer.ties + balance_ties)
    roots, final_ids = np.unique(tie_labels, return_inverse=True)
    # A signature is the sum of a random 64-bit value for each tensor and slice that contains the id.
    signatures, rng = np.zeros(len(roots), np.uint64), np.random.default_rng(0)
    for ids in (*tracer.ids.values(), *(ids for slices in tracer.partitions for ids in slices)):
        np.add.at(signatures, final_ids[ids], rng.integers(1 << 64, dtype=np.uint64))
    is_removable = ~np.isin(balance_labels[roots], balance_labels[np.concatenate(tracer.fixed_ids)])
    columns, columns_by_signature = defaultdict(list), defaultdict(list)
    for channel_id in np.argsort(signatures, kind="stable"):
        if is_removable[channel_id]:
            columns[balance_labels[roots[channel_id]]].append(channel_id)
    for _, column in sorted(columns.items()):
        columns_by_signature[signatures[column].tobytes()].append(column)
    return ChannelTies(
        {index: final_ids[ids] for index, ids in tracer.ids.items()},
        [np.array(group_columns).T for group_columns in columns_by_signature.values()],
        signatures,
    )


class _ChannelTracer:
    """Assigns provisional channel ids layer by layer, and collects the constraints between them."""

    def __init__(self, graph: Graph) -> None:
        self.id_count = 0
        self.ids = {INPUT_INDEX: self._allocate_ids(graph.input.channels)}
        self.fixed_ids = [self.ids[INPUT_INDEX]]
        self.ties: list[tuple[np.ndarray, np.ndarray]] = []
        self.partitions: list[np.ndarray] = []  # (slices, width) ids, whose slices must keep equal widths
        self._shared_indices = {layer.owner_index for layer in graph.layers if layer.owner_index != layer.index}
        for layer in graph.layers:
            self.ids[layer.index] = self._trace_layer(layer, [self.ids[index] for index in layer.inputs])
            if getattr(layer, "activation", "").startswith("normalize_channels"):
                self.fixed_ids.append(self.ids[layer.index])
        self.fixed_ids += [self.ids[index] for index in graph.outputs]

    def _trace_layer(self, layer: Layer, inputs: list[np.ndarray]) -> np.ndarray:
        if isinstance(layer, Convolutional):
            return self._trace_convolution(layer, inputs[0])
        if isinstance(layer, Connected):
            return self._allocate_ids(layer.shape.channels)
        if isinstance(layer, Route):
            return np.concatenate([self._partition_ids(ids, layer.groups)[layer.group_id] for ids in inputs])
        if isinstance(layer, Shortcut):  # inputs of different depths are added where they overlap
            self.ties += [(inputs[0][: len(other)], other[: len(inputs[0])]) for other in inputs[1:]]
            return inputs[0]
        if isinstance(layer, Sam):
            if len(inputs[0]) == len(inputs[1]):  # with scale_wh, one channel scales all
                self.ties.append((inputs[0], inputs[1]))
            return inputs[1]
        if isinstance(layer, _CHANNELWISE_TYPES) and not getattr(layer, "depth", 0):
            return inputs[0]
        output_ids = self._allocate_ids(layer.shape.channels)
        self.fixed_ids += [*inputs, output_ids]
        return output_ids

    def _trace_convolution(self, layer: Convolutional, input_ids: np.ndarray) -> np.ndarray:
        if is_depthwise(layer):
            output_ids = np.repeat(input_ids, layer.filters // layer.channels)
        else:
            output_ids = self._allocate_ids(layer.filters)
            self._partition_ids(input_ids, layer.groups)
            self._partition_ids(output_ids, layer.groups)
        if layer.binary or layer.xnor:  # a filter's magnitude is a mean over its input channels
            self.fixed_ids.append(input_ids)
        if layer.owner_index in self._shared_indices:
            self.fixed_ids += [input_ids, output_ids]
        return output_ids

    def _partition_ids(self, ids: np.ndarray, slice_count: int) -> np.ndarray:
        slices = ids.reshape(slice_count, -1)
        if slice_count > 1:
            self.partitions.append(slices)
        return slices

    def _allocate_ids(self, count: int) -> np.ndarray:
        self.id_count += count
        return np.arange(self.id_count - count, self.id_count)


def _label_components(node_count: int, edges: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Label each node with the smallest node of its connected component. `edges` are pairs of node arrays."""
    labels, endpoints = np.arange(node_count), np.hstack([np.zeros((2, 0), int), *map(np.stack, edges)])
    while (labels[endpoints[0]] != labels[endpoints[1]]).any():
        np.minimum.at(labels, labels[endpoints].max(0), labels[endpoints].min(0))
        while (labels[labels] != labels).any():
            labels = labels[labels]
    return labels
