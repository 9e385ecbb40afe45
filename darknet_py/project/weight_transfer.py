"""Transfer a model's weights to a network with other classes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from darknet_py.data.dataset import make_placeholder_names
from darknet_py.data.merge import normalize_class_name
from darknet_py.graph import Graph
from darknet_py.layers.base import Head
from darknet_py.layers.heads.detection import DetectionLayer
from darknet_py.layers.heads.detector import Detector
from darknet_py.weights.init import initialize_weights
from darknet_py.weights.io import LayerWeights

from .start_model import StartModel

CLASS_PRIOR = 0.01  # the probability of a detector's new class, before any training
NEW_ROW_GAIN = 0.05  # scales the initial weights of a head's new rows


def transfer_weights(
    start_model: StartModel, graph: Graph, names: Sequence[str], rename: Mapping[str, str]
) -> tuple[LayerWeights, list[str]]:
    """Return weights for `graph`, initialized where `start_model` has none, and the transferred class names."""
    layer_weights = initialize_weights(graph)
    old_graph = start_model.weights_graph or start_model.graph
    old_weights = start_model.read_layer_weights()
    is_complete = all(layer.index in old_weights for layer in old_graph.layers if layer.parameter_count)
    old_names = list(start_model.names) or make_placeholder_names(old_graph.classes)
    old_ids = _match_classes(old_names, names, rename)
    is_unnamed = make_placeholder_names(old_graph.classes) in (old_names, names)
    if is_unnamed and not old_ids and old_graph.classes == graph.classes:  # assume that the classes are unchanged
        old_ids = {class_id: class_id for class_id in range(graph.classes)}
    for old_head, head in zip(old_graph.heads, graph.heads):
        layer = graph.find_class_layer(head)
        assert layer  # `make_class_edits` checked it
        tensors = layer_weights[layer.index]
        shared_rows, class_rows = _get_row_indices(head)
        if "weights" in tensors:
            _init_new_class_rows(head, tensors, class_rows)
        old_shared_rows, old_class_rows = _get_row_indices(old_head)
        for name, values in old_weights.pop(layer.index, {}).items():
            tensors[name][shared_rows] = values[old_shared_rows]
            target_rows, source_rows = class_rows[:, list(old_ids)], old_class_rows[:, list(old_ids.values())]
            tensors[name][target_rows] = values[source_rows]
    known_names = [names[class_id] for class_id in old_ids] if is_complete else []
    return {index: tensors | old_weights.get(index, {}) for index, tensors in layer_weights.items()}, known_names


def _match_classes(old_names: Sequence[str], new_names: Sequence[str], rename: Mapping[str, str]) -> dict[int, int]:
    """Map the id of each new class with a matching old name to its old id; for merged classes, to the first."""
    exact_ids: dict[str, int] = {}
    for class_id, name in enumerate(old_names):
        exact_ids.setdefault(rename.get(name, name), class_id)
    normalized_ids = {normalize_class_name(name): class_id for name, class_id in reversed(exact_ids.items())}
    old_ids = (exact_ids.get(name, normalized_ids.get(normalize_class_name(name))) for name in new_names)
    return {class_id: old_id for class_id, old_id in enumerate(old_ids) if old_id is not None}


def _get_row_indices(head: Head) -> tuple[np.ndarray, np.ndarray]:
    """Return a head's input indices: the box and objectness rows, and the class rows as (anchors, classes)."""
    if not isinstance(head, Detector):
        return np.zeros(0, int), np.arange(head.classes)[None]
    rows = np.arange(head.compute_filter_count(head.classes))
    if isinstance(head, DetectionLayer):
        class_row_count = head.side**2 * head.classes
        return rows[class_row_count:], rows[:class_row_count].reshape(-1, head.classes)
    shared_rows, class_rows = np.split(rows.reshape(head.boxes_per_cell, -1), [head.objectness_entry + 1], axis=1)
    return shared_rows, class_rows


def _init_new_class_rows(head: Head, tensors: dict[str, np.ndarray], class_rows: np.ndarray) -> None:
    """Scale down the random weights, whose large gradients would destroy the pretrained features."""
    if isinstance(head, DetectionLayer):  # its outputs are linear
        return
    tensors["weights"] *= NEW_ROW_GAIN
    if isinstance(head, Detector):
        tensors["biases"][class_rows] = math.log(CLASS_PRIOR / (1 - CLASS_PRIOR))
