"""Transfer weights from the cfg that they were trained with to an edited cfg."""

import logging
from collections import defaultdict, deque
from collections.abc import Hashable

import numpy as np

from darknet_py.graph import Graph
from darknet_py.layers.base import INPUT_INDEX, Layer
from darknet_py.layers.connected import Connected
from darknet_py.layers.convolutional import Convolutional
from darknet_py.layers.local import Local
from darknet_py.types import PathLike

from .channels import ChannelTies, is_depthwise, mixes_channels, trace_channels
from .cut import NEW_CHANNEL, select_channels
from .init import initialize_weights
from .io import LayerWeights, LoadedWeights, read_weights

logger = logging.getLogger(__name__)
_UNMATCHED = -2  # a channel of a layer that the source graph lacks


def read_edited_weights(path: PathLike, source: Graph, target: Graph, upto: int | None = None) -> LoadedWeights:
    """Read weights that were trained with `source` for `target`, and log the layers that differ."""
    weights_file = read_weights(path, source, partial=True, upto=upto)
    layer_pairs = match_layers(source, target)
    layer_weights = _transfer_layers(source, target, layer_pairs, weights_file.layer_weights)
    missing_layers = [
        layer.index for layer in target.layers if layer.parameter_count and layer.index not in layer_weights
    ]
    changes = defaultdict(list)
    for source_layer, layer in layer_pairs:
        if layer.index in layer_weights and layer.shape.channels != source_layer.shape.channels:
            changes["narrowed" if layer.shape.channels < source_layer.shape.channels else "widened"].append(layer.index)
    summary = "".join(
        f"; {change}: {', '.join(map(str, indices))}"
        for change, indices in (changes | {"starting fresh": missing_layers}).items()
        if indices
    )
    logger.log(
        logging.WARNING if summary else logging.INFO,
        f"{target.path}: {len(layer_weights):,} layers take their weights from {source.path.name}{summary}",
    )
    return LoadedWeights(weights_file.header, layer_weights, tuple(missing_layers))


def match_layers(source: Graph, target: Graph) -> list[tuple[Layer, Layer]]:
    """Return the (source, target) layer pairs of the best order-preserving alignment. Ties favor earlier layers."""
    codes: dict[Hashable, int] = {}
    source_codes, target_codes = (
        np.array([[codes.setdefault(key, len(codes)) for key in keys] for keys in _describe_layers(graph)])
        for graph in (source, target)
    )
    if np.array_equal(source_codes[:, 0], target_codes[:, 0]):
        return list(zip(source.layers, target.layers))
    # scores[i, j] is the best total for the first i source layers and the first j target layers.
    scores = np.zeros((len(source_codes) + 1, len(target_codes) + 1), np.int32)
    for row, layer_codes in enumerate(source_codes):
        is_equal = target_codes == layer_codes
        pair_scores = is_equal[:, 0] * (is_equal @ (3, 3, 2, 1))
        paired_scores = scores[row, :-1] + pair_scores
        best_scores = np.maximum(scores[row, 1:], paired_scores)
        scores[row + 1, 1:] = np.maximum.accumulate(best_scores)
    layer_pairs, row, column = [], len(source_codes), len(target_codes)
    while row and column:
        if scores[row, column] == scores[row - 1, column]:
            row -= 1
        elif scores[row, column] == scores[row, column - 1]:
            column -= 1
        else:
            row, column = row - 1, column - 1
            layer_pairs.append((source.layers[row], target.layers[column]))
    return layer_pairs[::-1]


def _describe_layers(graph: Graph) -> list[tuple[Hashable, ...]]:
    """Return for each layer the key that a match requires, then three that make it better, in descending weight."""
    # The rows of a class layer mean something else for another class count or number of anchors.
    head_layouts = {
        layer.index: (head.classes, layer.shape.channels)
        for head in graph.heads
        if (layer := graph.find_class_layer(head))
    }
    descriptions: list[tuple[Hashable, ...]] = []
    for layer in graph.layers:
        layout: Hashable = tuple(param.name for param in layer.params())
        if isinstance(layer, Convolutional):
            layout = layout, layer.size, is_depthwise(layer)
        elif isinstance(layer, Connected):
            layout = layout, layer.fan_in // layer.channels
        elif isinstance(layer, Local):
            layout = layer.params()
        elif layer.params():
            layout = layout, len(layer.inputs), getattr(layer, "weights_type", None)
        required_key: Hashable = layer.sections, layout, head_layouts.get(layer.index)
        stride = round(graph.net.width / layer.shape.width)
        descriptions.append((required_key, stride, layer.shape.channels, getattr(layer, "activation", None)))
    return descriptions


def _transfer_layers(
    source: Graph, target: Graph, layer_pairs: list[tuple[Layer, Layer]], source_weights: LayerWeights
) -> LayerWeights:
    source_ties, target_ties = trace_channels(source), trace_channels(target)
    magnitudes = _compute_magnitudes(source, source_ties, source_weights)
    source_ids = np.full(target_ties.id_count, _UNMATCHED)  # by target id
    for source_index, index in [(INPUT_INDEX, INPUT_INDEX), *((old.index, new.index) for old, new in layer_pairs)]:
        source_runs, target_runs = _split_runs(source_ties, source_index), _split_runs(target_ties, index)
        if len(source_runs) != len(target_runs):
            source_runs, target_runs = [source_ties.ids[source_index]], [target_ties.ids[index]]
        for candidate_ids, ids in zip(source_runs, target_runs):
            candidate_ids, ids = (
                candidate_ids[~np.isin(candidate_ids, source_ids[ids])],
                ids[source_ids[ids] == _UNMATCHED],
            )
            ranking = np.argsort(-magnitudes[candidate_ids], kind="stable")
            chosen_indices = np.sort(ranking[: len(ids)])
            chosen_ids = candidate_ids[chosen_indices]
            source_ids[ids] = np.pad(chosen_ids, (0, len(ids) - len(chosen_ids)), constant_values=NEW_CHANNEL)
    initial_weights, layer_weights = initialize_weights(target), {}
    for old, new in layer_pairs:
        if old.index in source_weights:
            input_indices, output_indices = (
                _locate_ids(source_ties.ids[source_index], source_ids[target_ties.ids[index]])
                for source_index, index in ((old.inputs[0], new.inputs[0]), (old.index, new.index))
            )
            layer_weights[new.index] = select_channels(
                old, new, source_weights[old.index], input_indices, output_indices, initial_weights[new.index]
            )
    return layer_weights


def _split_runs(ties: ChannelTies, layer_index: int) -> list[np.ndarray]:
    """Split a layer's channel ids into runs of one signature, such as the slices that a [route] reads."""
    ids = ties.ids[layer_index]
    return np.split(ids, np.flatnonzero(np.diff(ties.signatures[ids])) + 1)


def _compute_magnitudes(graph: Graph, ties: ChannelTies, layer_weights: LayerWeights) -> np.ndarray:
    """Return for each channel id the energy of the weights that write it, times that of the weights that read it."""
    write_energy, read_energy = np.zeros((2, ties.id_count))
    for layer in graph.layers:
        if mixes_channels(layer) and (tensors := layer_weights.get(layer.index)):
            input_ids, groups = ties.ids[layer.inputs[0]], getattr(layer, "groups", 1)
            energy = np.square(tensors["weights"]).reshape(layer.shape.channels, len(input_ids) // groups, -1).sum(2)
            row_energy = np.square(tensors["scales"]) if "scales" in tensors else energy.sum(1)
            column_energy = energy.reshape(groups, -1, energy.shape[1]).sum(1).ravel()
            np.add.at(write_energy, ties.ids[layer.index], row_energy / (row_energy.mean() or 1))
            np.add.at(read_energy, input_ids, column_energy / (column_energy.mean() or 1))
    return write_energy * read_energy


def _locate_ids(source_ids: np.ndarray, requested_ids: np.ndarray) -> np.ndarray:
    """Return the index in `source_ids` of each requested id. The n-th repeat of an id takes its n-th occurrence.

    An id that `source_ids` lacks, as after an inserted or deleted layer, takes the next unused index.
    """
    indices_by_id: dict[int, deque[int]] = defaultdict(deque)
    for index, channel_id in enumerate(source_ids.tolist()):
        indices_by_id[channel_id].append(index)
    indices = np.array(
        [queue.popleft() if (queue := indices_by_id.get(channel_id)) else NEW_CHANNEL for channel_id in requested_ids]
    )
    unresolved = np.flatnonzero((indices == NEW_CHANNEL) & (requested_ids != NEW_CHANNEL))
    unused_indices = np.setdiff1d(np.arange(len(source_ids)), indices)[: len(unresolved)]
    indices[unresolved[: len(unused_indices)]] = unused_indices
    return indices
