"""Each head with each of its training options, alone, on fixed inputs and targets.

Random numbers come from RandomState, whose streams NumPy keeps unchanged, so that recordings stay valid.
"""

from pathlib import Path

import numpy as np
import torch

from darknet_py.comparison import jobs
from darknet_py.comparison.synthetic import collate_boxes
from darknet_py.comparison.work_directory import stage_cfg
from darknet_py.graph import read_cfg
from darknet_py.layers.base import LossContext
from darknet_py.weights.io import WeightsHeader, write_weights

TREE = Path(__file__).resolve().parent.parent / "cases/animals.tree"
BATCH_SIZE = 4
# A head is its network's only layer here, so its anchors are in cells.
ANCHORS = "anchors=.8,1.1,1.7,1.3,2.2,2.9,3.9,3.1"
YOLO = f"[yolo] {ANCHORS} num=4 mask=0,1,2 classes=3"
GAUSSIAN = YOLO.replace("yolo", "Gaussian_yolo")
REGION = f"[region] {ANCHORS} num=4 object_scale=5 noobject_scale=.7 coord_scale=1.3 class_scale=.8 thresh=.4"
DETECTION = "[detection] classes=3 coords=4 side=3 num=2 object_scale=2 noobject_scale=.5 coord_scale=5"
V4 = "iou_thresh=.213 iou_normalizer=.07 scale_x_y=1.1"

# name: (channels, the cfg from within [net] on)
COMMON_HEADS = {
    "yolo": (24, YOLO),
    "yolo-ignore": (24, f"{YOLO} ignore_thresh=.2"),
    "yolo-truth-thresh": (24, f"{YOLO} truth_thresh=.45 ignore_thresh=.3"),
    "region": (32, f"{REGION} classes=3 softmax=1"),
    "region-v2": (32, f"{REGION} classes=3 softmax=1 bias_match=1 rescore=1"),
    "region-no-softmax": (32, f"{REGION} classes=3"),
    "region-tree": (48, f"{REGION} classes=7 softmax=1 tree={TREE}"),
    "detection": (13, DETECTION),
    "detection-v1": (13, f"{DETECTION} sqrt=1 rescore=1 class_scale=.5"),
    "detection-softmax": (13, f"{DETECTION} softmax=1"),
    "softmax": (7, "[softmax]"),
    "softmax-temperature": (7, "[softmax] temperature=2.5"),
    "softmax-groups": (8, "[softmax] groups=2"),
    "softmax-tree": (7, f"[softmax] tree={TREE}"),
    "softmax-cost": (7, "[softmax] [cost] type=sse"),
    "softmax-tree-cost": (7, f"[softmax] tree={TREE} [cost] type=masked"),
    "cost": (7, "[cost] type=sse scale=.3"),
}
PJREDDIE = COMMON_HEADS | {"cost-l1": (7, "[cost] type=L1")}
ALEXEYAB = COMMON_HEADS | {
    **{f"yolo-{iou_type}": (24, f"{YOLO} iou_loss={iou_type}") for iou_type in ("iou", "giou", "diou", "ciou")},
    "yolo-v4": (24, f"{YOLO} iou_loss=ciou {V4} max_delta=.2"),
    "yolo-v7": (24, f"{YOLO} iou_loss=ciou iou_thresh=.2 new_coords=1 scale_x_y=2 objectness_smooth=1"),
    "yolo-new-coords": (24, f"{YOLO} new_coords=1 scale_x_y=2"),
    "yolo-several-anchors": (24, f"{YOLO} {V4}"),
    "yolo-thresh-kind": (24, f"{YOLO} {V4} iou_thresh_kind=giou"),
    "yolo-normalizers": (24, f"{YOLO} obj_normalizer=.4 cls_normalizer=.5 delta_normalizer=2"),
    "yolo-focal": (24, f"{YOLO} focal_loss=1"),
    "yolo-label-smoothing": (24, f"{YOLO} label_smooth_eps=.1"),
    "yolo-counters": (24, f"{YOLO} counters_per_class=100,10,40 cls_normalizer=.5 max_delta=4"),
    "yolo-counters-ciou": (24, f"{YOLO} counters_per_class=100,10,40 iou_loss=ciou {V4}"),
    "yolo-smooth": (24, f"{YOLO} objectness_smooth=1 ignore_thresh=.3"),
    "yolo-smooth-promoted": (24, f"{YOLO} objectness_smooth=1 ignore_thresh=.3 truth_thresh=.45"),
    "yolo-promoted-giou": (24, f"{YOLO} truth_thresh=.45 iou_loss=giou counters_per_class=3,2,1"),
    "yolo-no-details": (24, f"{YOLO} iou_loss=diou show_details=0 obj_normalizer=2"),
    "gaussian": (36, GAUSSIAN),
    **{f"gaussian-{iou_type}": (36, f"{GAUSSIAN} iou_loss={iou_type}") for iou_type in ("iou", "giou", "diou", "ciou")},
    "gaussian-v4": (36, f"{GAUSSIAN} {V4} uc_normalizer=.3 obj_normalizer=.6 max_delta=.5"),
    "gaussian-left-top": (36, f"{GAUSSIAN} yolo_point=left_top"),
    "gaussian-right-bottom": (36, f"{GAUSSIAN} yolo_point=right_bottom iou_loss=giou"),
    "gaussian-counters": (
        36,
        f"{GAUSSIAN} counters_per_class=100,10,40 label_smooth_eps=.1 cls_normalizer=.5",
    ),
    "gaussian-truth-thresh": (36, f"{GAUSSIAN} truth_thresh=.45 ignore_thresh=.3"),
    "region-focal": (32, f"{REGION} classes=3 softmax=1 focal_loss=1"),
    "softmax-label-smoothing": (7, "label_smooth_eps=.1 [softmax]"),
}
HEADS = {"pjreddie": PJREDDIE, "alexeyab": ALEXEYAB}


class HeadCase:
    """One head, its input and its targets. Odd seeds come after [region]'s warm-up."""

    def __init__(self, fork, name, directory, seed=0):
        channels, text = HEADS[fork][name]
        width, height = {"detection": (3, 3), "softmax": (1, 1), "cost": (1, 1)}.get(name.split("-")[0], (6, 5))
        # AlexeyAB's parser divides by the number of layers wider than one cell, so add one.
        wide = "[upsample] stride=2 [maxpool] size=2 stride=2 "
        net = f"[net] width={width} height={height} channels={channels} batch={BATCH_SIZE} max_batches=9000 "
        cfg = Path(directory) / "head.cfg"
        cfg.write_text((net + text.replace("[", wide + "[", 1)).replace(" ", "\n"))
        self.graph, self.iteration = read_cfg(cfg, fork), 1 + seed % 2 * 4000
        rng = np.random.RandomState(seed)
        self.head_input = rng.normal(0, 0.8, (BATCH_SIZE, channels, height, width)).astype(np.float32)
        if "new_coords" in text:
            self.head_input = 1 / (1 + np.exp(-self.head_input))
        self.boxes = [self._generate_boxes(rng, count) for count in (5, 0, 14, 1)]

    def _generate_boxes(self, rng, count):
        """Return random boxes, each with a near duplicate in the same cell, often of another class."""
        classes = self.graph.classes
        if not self.graph.detectors:
            return np.float32([[0.5, 0.5, 1, 1, rng.randint(classes)]])
        box_sizes = rng.uniform(0.08, 0.6, (count, 2))
        boxes = np.hstack((rng.uniform(box_sizes / 2 + 0.02, 0.98 - box_sizes / 2), box_sizes))
        boxes = np.vstack((boxes, boxes * [1.002, 1.002, 0.96, 0.93]))
        return np.float32(np.column_stack((boxes, rng.randint(classes, size=2 * count))))

    def compute_actual(self):
        """Return the delta, summed over the heads, and each head's cost."""
        step = LossContext((self.graph.net.width, self.graph.net.height), self.iteration * BATCH_SIZE)
        targets = collate_boxes(self.graph, self.boxes)
        results = [head.compute_delta(torch.from_numpy(self.head_input), targets, step) for head in self.graph.heads]
        return sum(result.delta for result in results).numpy(), np.float32([result.cost for result in results])

    def compute_reference(self, library):
        stage_model(library, self.graph, {})
        step = library.run(jobs.run_training_step, self.head_input, self.boxes, self.iteration, {}, {}, {})
        return step.deltas[1], np.float32(list(step.costs.values()))


def stage_model(library, graph, layer_weights, **net):
    """Write a graph's cfg and weights to C's work directory."""
    stage_cfg(library.work_directory, graph, **net)
    write_weights(
        library.work_directory / jobs.WEIGHTS_FILENAME, graph, layer_weights, WeightsHeader.from_dialect(graph.dialect)
    )
