"""`calc_anchors`: fit anchors to the training boxes of a data set."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from darknet_py.data.datafile import read_data_file
from darknet_py.data.dataset import MAX_CLASSES
from darknet_py.data.labels import read_all_labels
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.ops.image_io import read_image_size
from darknet_py.ops.resize import ResizePlan
from darknet_py.types import PathLike, Size

from .edits import format_anchors, get_anchor_heads, get_anchor_sizes, get_anchor_unit, refit_anchors, round_anchors
from .kmeans import cluster_box_sizes, compute_average_iou


@dataclass(frozen=True)
class AnchorClusters:
    """Fitted anchors, and the boxes that they were fitted to."""

    lines: list[str]  # values for `anchors=`; one, unless the cfg's heads each have their own
    average_iou: float  # of each box with its best anchor
    current_iou: float | None  # the same for the cfg's anchors
    size: Size
    class_counts: list[int]  # boxes of each class
    box_sizes: np.ndarray = field(repr=False)  # (boxes, 2), in input pixels
    anchors: np.ndarray = field(repr=False)  # (n, 2), in input pixels

    @property
    def box_count(self) -> int:
        return len(self.box_sizes)

    def as_dict(self) -> dict[str, object]:
        """Return the keys of `--json`."""
        return {
            "lines": self.lines,
            "average_iou": self.average_iou,
            "current_iou": self.current_iou,
            "boxes": self.box_count,
            "size": self.size,
            "counts": self.class_counts,
        }


def calc_anchors(
    data: PathLike, graph: Graph | None = None, count: int | None = None, size: Size | None = None
) -> AnchorClusters:
    """Cluster the training boxes of a .data file. `graph` supplies the count, size, fitting and unit."""
    data_file = read_data_file(data)
    images = data_file.read_images("train")
    if graph is None:
        if size is None:
            raise DarknetError("the network's input size is needed", hint="give a cfg, or -width and -height")
        class_count = data_file.section.get_int("classes", 0, 1, MAX_CLASSES) or len(data_file.read_names() or ())
        labels = read_all_labels(images, class_count or MAX_CLASSES)
        box_sizes = np.concatenate(labels)[:, 2:4] * size
    else:
        graph = graph.resized(*size) if size else graph
        size = graph.input_size
        class_count = get_anchor_heads(graph)[-1].label_class_count
        labels = read_all_labels(images, class_count)
        box_sizes = compute_box_sizes(graph, images, labels)
    if graph is not None and count is None:
        edits, anchors = refit_anchors(graph, box_sizes)
        lines = list(dict.fromkeys(str(values["anchors"]) for values in edits.values()))
    else:
        unit = get_anchor_unit(graph, get_anchor_heads(graph)[-1]) if graph else np.ones(2)
        rounded = round_anchors(cluster_box_sizes(box_sizes, count or 5) / unit, size[0] / unit[0])
        lines = [format_anchors(rounded)]
        anchors = rounded * unit
    current_iou = None if graph is None else compute_average_iou(box_sizes, get_anchor_sizes(graph))
    class_counts = np.bincount(np.concatenate(labels)[:, 4].astype(int), minlength=class_count).tolist()
    return AnchorClusters(
        lines, compute_average_iou(box_sizes, anchors), current_iou, size, class_counts, box_sizes, anchors
    )


def compute_box_sizes(
    graph: Graph, images: Sequence[Path], labels: Sequence[np.ndarray], image_sizes: Sequence[Size] | None = None
) -> np.ndarray:
    """Return the (boxes, 2) widths and heights in pixels of the network's input, for a tile if it has one."""
    if tile := graph.info.tile:
        full_sizes = list(image_sizes or map(read_image_size, images))
        image_sizes = [(min(width, tile), min(height, tile)) for width, height in full_sizes]
        labels = [
            (boxes[:, :4] * np.tile(np.divide(full_size, tile_size), 2)).clip(max=1)
            for boxes, full_size, tile_size in zip(labels, full_sizes, image_sizes)
        ]
    if graph.fitting != "letterbox":
        return np.concatenate(labels)[:, 2:4] * graph.input_size
    plans = (ResizePlan(size, graph.input_size, graph.fitting) for size in image_sizes or map(read_image_size, images))
    return np.concatenate([boxes[:, 2:4] * plan.resized_size for boxes, plan in zip(labels, plans)])
