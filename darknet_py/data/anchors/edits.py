"""Read the anchors of a cfg, and make the edits that change them."""

import numpy as np

from darknet_py.cfg.edit import Edits
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.layers.heads.detector import Anchors, Detector

from .kmeans import cluster_box_sizes

UNMATCHABLE_SIZE = 99_999  # an anchor this large is no box's best; 1,1 would be that of the smallest boxes


def has_anchors(graph: Graph) -> bool:
    """Return whether any head predicts relative to anchors."""
    return any(head.anchors for head in graph.detectors)


def get_anchor_heads(graph: Graph) -> list[Detector]:
    """Return the heads that have anchors, or raise if there is none."""
    if not has_anchors(graph):
        raise DarknetError("has no head with anchors", graph.path, hint="only [yolo] and [region] use them")
    return [head for head in graph.detectors if head.anchors]


def get_anchor_unit(graph: Graph, head: Detector) -> np.ndarray:
    """Return the width and height, in input pixels, of the unit of the head's anchors."""
    return np.array(head.get_anchor_unit(graph.input_size), float)


def get_anchor_sizes(graph: Graph, unused: bool = False) -> np.ndarray:
    """Return the (n, 2) anchors that some mask uses, or with `unused` the others, in input pixels."""
    used_anchors = _get_used_anchors(graph)
    heads = {head.anchors: head for head in get_anchor_heads(graph)}
    rows = [
        anchor * get_anchor_unit(graph, head)
        for anchors, head in heads.items()
        for index, anchor in enumerate(anchors)
        if ((anchors, index) in used_anchors) != unused
    ]
    return np.reshape(rows, (-1, 2))


def copy_anchors(graph: Graph, source: Graph) -> Edits:
    """Return the edits that give `graph` the anchors and masks of `source`, or none if their heads differ."""
    signatures = [[(type(head), head.boxes_per_cell) for head in network.detectors] for network in (graph, source)]
    if signatures[0] != signatures[1]:
        return {}
    return {
        head.index + 1: _make_anchor_entries(source_head.anchors, source_head.mask)
        for head, source_head in zip(graph.detectors, source.detectors)
        if (head.anchors, head.mask) != (source_head.anchors, source_head.mask)
    }


def remove_unused_anchors(graph: Graph) -> Edits:
    """Return the edits that remove each anchor that is in no mask, and renumber the masks.

    Training skips a box whose best anchor is in no mask. The heads' outputs do not change.
    """
    edits: Edits = {}
    for head in graph.detectors:
        indices = sorted(index for anchors, index in _get_used_anchors(graph) if anchors == head.anchors)
        if len(indices) < len(head.anchors):
            anchors = tuple(head.anchors[index] for index in indices)
            edits[head.index + 1] = _make_anchor_entries(anchors, tuple(map(indices.index, head.mask)))
    return edits


def refit_anchors(graph: Graph, box_sizes: np.ndarray) -> tuple[Edits, np.ndarray]:
    """Return the edits that fit `anchors` to the boxes but keep `num` and `mask`, and the used anchors in pixels."""
    heads = get_anchor_heads(graph)
    units = _get_used_anchors(graph)
    by_area = sorted(units, key=lambda key: np.prod(key[0][key[1]] * units[key]))
    fitted = {anchors: np.full((len(anchors), 2), UNMATCHABLE_SIZE, float) for anchors, _ in units}
    for (anchors, index), centroid in zip(by_area, cluster_box_sizes(box_sizes, len(by_area))):
        unit = units[anchors, index]
        fitted[anchors][index] = round_anchors(centroid / unit, graph.net.width / unit[0])
    edits: Edits = {head.index + 1: {"anchors": format_anchors(fitted[head.anchors])} for head in heads}
    return edits, np.array([fitted[anchors][index] * unit for (anchors, index), unit in units.items()])


def round_anchors(anchors: np.ndarray, input_width: float) -> np.ndarray:
    """Round to integers as C does, unless `input_width` is so small that the unit must be a grid cell."""
    return np.maximum(anchors.round(), 1) if input_width > 32 else np.maximum(anchors.round(4), 1e-4)


def format_anchors(anchors: np.ndarray) -> str:
    """Format (n, 2) anchors as the value of `anchors=`."""
    return ", ".join(f"{width:.9g},{height:.9g}" for width, height in anchors.tolist())


def _make_anchor_entries(anchors: Anchors, mask: tuple[int, ...]) -> dict[str, object]:
    mask_text = ",".join(map(str, mask)) or None
    return {"mask": mask_text, "anchors": format_anchors(np.array(anchors)), "num": len(anchors)}


def _get_used_anchors(graph: Graph) -> dict[tuple[Anchors, int], np.ndarray]:
    """Map each used anchor, as a head's anchor list and an index into it, to its unit."""
    return {
        (head.anchors, index): get_anchor_unit(graph, head)
        for head in graph.detectors
        if head.anchors
        for index in head.mask or range(head.boxes_per_cell)
    }
