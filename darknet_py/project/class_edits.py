"""Cfg edits that change the class count."""

from collections import defaultdict

from darknet_py.cfg.edit import Edits, edit_sections
from darknet_py.graph import Graph
from darknet_py.layers.base import Head, Layer
from darknet_py.layers.heads.region import Region


def set_class_count(graph: Graph, class_count: int) -> Graph:
    """Return the graph with `class_count` classes."""
    return graph.rebuild_from_sections(edit_sections(graph.sections, make_class_edits(graph, class_count)))


def make_class_edits(graph: Graph, class_count: int) -> Edits:
    """Return the edits for `class_count` classes, in each head and in the layer that feeds it."""
    edits: Edits = defaultdict(dict)
    for head in graph.heads:
        section, layer = graph.get_section(head), graph.find_class_layer(head)
        if head in graph.detectors:
            edits[head.index + 1]["classes"] = class_count
            if isinstance(head, Region):  # without softmax, the forks' class scores differ
                edits[head.index + 1]["softmax"] = 1
        # These describe the old classes.
        edits[head.index + 1] |= dict.fromkeys(("tree", "map", "counters_per_class"))
        layer_section = graph.get_section(layer) if layer else section
        key = next((key for key in ("filters", "output") if key in layer_section.entries), None)
        if layer is None or key is None or not _is_only_input(graph, layer, head):
            raise section.make_error("is not fed by one layer whose filters or output could be set for new classes")
        output_count = layer_section.get_int(key, 1) + (class_count - head.classes) * head.channels_per_class
        edits[layer.index + 1][key] = output_count
    return edits


def _is_only_input(graph: Graph, layer: Layer, head: Head) -> bool:
    """Return whether `layer` is the head's only input and, for a classifier, has one channel per class."""
    if head in graph.classifiers and head.classes != layer.shape.channels:
        return False
    index, layer_index = head.index, layer.index
    while index > layer_index and len(graph.layers[index].inputs) == 1:
        index = graph.layers[index].inputs[0]
    return index == layer_index
