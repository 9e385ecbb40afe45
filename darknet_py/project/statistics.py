"""Box size and anchor statistics of a training split, and a sheet of augmented samples."""

from collections.abc import Sequence

import numpy as np

from darknet_py.data.anchors.edits import get_anchor_sizes, has_anchors
from darknet_py.data.anchors.fit import compute_box_sizes
from darknet_py.data.anchors.kmeans import compute_best_iou
from darknet_py.graph import Graph
from darknet_py.ops.boxes import cxcywh_to_xyxy
from darknet_py.viz.draw import draw_boxes, get_class_color, get_drawable_name
from darknet_py.viz.grid import make_image_grid

from .report import AnchorFit, DatasetReport, SplitData
from .tiling import suggest_tiles

LOW_IOU_THRESHOLD = 0.3  # of a box with its best anchor
MIN_BOX_SIZE = 4  # pixels of the network's input
TILE_COUNT = 16  # samples on the sheet


def add_box_statistics(train_split: SplitData, graph: Graph | None, report: DatasetReport) -> None:
    """Add the percentiles of the box sizes and the anchors' fit to the report."""
    if graph and graph.detectors:
        box_sizes = compute_box_sizes(graph, train_split.images, train_split.labels, train_split.sizes)
        report.box_unit = f"pixels of the {graph.net.width} x {graph.net.height} input"
        report.box_unit += f", from tiles of {graph.info.tile}" if graph.info.tile else ""
        if suggestion := suggest_tiles(graph, train_split.images, train_split.labels, train_split.sizes):
            report.warnings.append(suggestion)
        if small_count := int((box_sizes.min(1) < MIN_BOX_SIZE).sum()):
            hint = "a larger width and height, or smaller tiles with `init --tile`, makes them learnable"
            report.warnings.append(
                f"{small_count:,} boxes have a dimension under {MIN_BOX_SIZE} {report.box_unit}; {hint}"
            )
    else:
        box_sizes = np.concatenate([boxes[:, 2:4] * size for boxes, size in zip(train_split.labels, train_split.sizes)])
    report.box_sizes = dict(zip(("width", "height"), np.percentile(box_sizes, (0, 5, 50, 95, 100), 0).T.tolist()))
    if graph and has_anchors(graph):
        iou = compute_best_iou(box_sizes, get_anchor_sizes(graph))
        unmasked_count = int((compute_best_iou(box_sizes, get_anchor_sizes(graph, unused=True)) > iou).sum())
        report.anchors = AnchorFit(float(iou.mean()), int((iou < LOW_IOU_THRESHOLD).sum()), unmasked_count)
        hint = "`init --anchors` or `detector calc_anchors` fits new ones"
        if report.anchors.low_iou_count > 0.05 * len(iou):
            report.warnings.append(
                f"{report.anchors.low_iou_count:,} boxes have no anchor with IoU {LOW_IOU_THRESHOLD}; {hint}"
            )
        if unmasked_count:
            report.warnings.append(
                f"{unmasked_count:,} boxes are closest to an anchor that is in no mask; `init` removes it"
            )


def draw_sample_sheet(graph: Graph, train_split: SplitData, names: Sequence[str]) -> np.ndarray:
    """Draw augmented samples with their boxes and file names. Each is made of one image, even a mosaic."""
    from darknet_py.training.data.augment import generate_augmented_samples

    tiles, captions = [], []
    order = np.random.default_rng(0).permutation(len(train_split.images))
    for seed, index in enumerate(np.resize(order, TILE_COUNT).tolist()):
        image_path, boxes = train_split.images[index], train_split.labels[index]
        label = boxes if graph.detectors else boxes[:, 4].astype(int)
        ((image, targets),) = generate_augmented_samples(graph, [image_path], [label], count=1, seed=seed)
        image, boxes = np.array(image, order="C"), targets if graph.detectors else boxes
        boxes_xyxy = cxcywh_to_xyxy(boxes) * (image.shape[1::-1] * 2)
        class_ids = boxes[:, 4].astype(int).tolist()
        draw_boxes(
            image,
            [
                (tuple(box), get_drawable_name(names[class_id], class_id), get_class_color(class_id))
                for box, class_id in zip(boxes_xyxy, class_ids)
            ],
        )
        tiles.append(image)
        captions.append(image_path.name)
    return make_image_grid(tiles, captions)
