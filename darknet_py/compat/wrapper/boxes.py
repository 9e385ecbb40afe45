"""C's detection array, its two NMS variants, and its conversion to lists."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.ops.boxes import compute_pairwise_ioa, cxcywh_to_xyxy
from darknet_py.ops.nms import apply_batched_nms
from darknet_py.viz import draw

Box = tuple[float, float, float, float]  # centre x, centre y, width and height, in pixels
DetectionTuple = tuple[Any, Any, Box]  # the name, the confidence and the box; their types differ between wrappers


class BOX(NamedTuple):
    """C's `box`: center and size."""

    x: float
    y: float
    w: float
    h: float


class DETECTION(NamedTuple):
    """C's `detection`: one candidate box with its class scores."""

    bbox: BOX
    classes: int
    best_class_idx: int  # -1 if no class passed the threshold
    prob: memoryview  # each class's score, or 0; NMS changes it in place
    objectness: float


@dataclass
class DetectionArray:
    """One image's candidates. Indexing gives a DETECTION, as it does on C's pointer."""

    boxes: np.ndarray  # (n, 4)
    objectness: np.ndarray  # (n,)
    scores: np.ndarray  # (n, classes)

    def __post_init__(self) -> None:
        self._best_class_ids = np.where(self.scores.any(1), self.scores.argmax(1), -1)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, row: int) -> DETECTION:
        box, scores = BOX(*self.boxes[row].tolist()), self.scores[row]
        return DETECTION(box, len(scores), int(self._best_class_ids[row]), scores.data, float(self.objectness[row]))


class DETNUMPAIR(NamedTuple):
    """C's `det_num_pair`: one image's candidates and their count."""

    num: int
    dets: DetectionArray


def do_nms_sort(detections: DetectionArray, num: int, classes: int, thresh: float) -> None:
    """Apply standard NMS within each class in place, regardless of the cfg's nms_kind."""
    scores = detections.scores
    rows, class_ids = scores.nonzero()
    keep_indices = apply_batched_nms(cxcywh_to_xyxy(detections.boxes[rows]), scores[rows, class_ids], class_ids, thresh)
    scores[np.delete(rows, keep_indices), np.delete(class_ids, keep_indices)] = 0


def do_nms_obj(detections: DetectionArray, num: int, classes: int, thresh: float) -> None:
    """Apply NMS across classes in place, ranked by objectness."""
    group_ids = np.zeros(len(detections), int)
    keep_indices = apply_batched_nms(cxcywh_to_xyxy(detections.boxes), detections.objectness, group_ids, thresh)
    suppressed = np.delete(np.arange(len(detections)), keep_indices)
    detections.scores[suppressed] = detections.objectness[suppressed] = 0


def remove_negatives(detections: DetectionArray, class_names: Sequence[Any], num: int) -> list[DetectionTuple]:
    """Return (name, score, box) for every nonzero class score of every box."""
    class_count = detections.scores.shape[1]
    if any(class_names[class_count:]):  # C reads past its array, and a leading `background` shifts every name
        raise DarknetError(f"{len(class_names)} names were given, but the network has {class_count} classes")
    rows, class_ids = detections.scores[:num, : len(class_names)].nonzero()
    scores, boxes = detections.scores[rows, class_ids].tolist(), detections.boxes[rows].tolist()
    return [
        (class_names[class_id], score, tuple(box)) for class_id, score, box in zip(class_ids.tolist(), scores, boxes)
    ]


def remove_negatives_faster(detections: DetectionArray, class_names: Sequence[Any], num: int) -> list[DetectionTuple]:
    """Return each box with its top class before NMS, even if NMS has zeroed that score."""
    return [
        (class_names[detection.best_class_idx], detection.prob[detection.best_class_idx], (*detection.bbox,))
        for detection in map(detections.__getitem__, range(num))
        if detection.best_class_idx >= 0
    ]


def non_max_suppression_fast(detections: Sequence[Any], overlap_thresh: float) -> list[Any]:
    """Suppress, by descending bottom edge, the boxes of which a kept box covers more than `overlap_thresh`."""
    xyxy = cxcywh_to_xyxy(np.array([detection[-1] for detection in detections], float).reshape(-1, 4))
    xyxy[:, 2:] += 1  # the last pixel counts too
    keep_indices: list[int] = []
    for row in np.argsort(xyxy[:, 3], kind="stable")[::-1]:
        if not (compute_pairwise_ioa(xyxy[[row]], xyxy[keep_indices]) > overlap_thresh).any():
            keep_indices.append(row)
    return [detections[row] for row in keep_indices]


def decode_detection(detections: Sequence[DetectionTuple]) -> list[DetectionTuple]:
    """Convert each name to a string, and each score to a percentage string."""
    return [(str(name), str(round(100 * score, 2)), box) for name, score, box in detections]


def bbox2points(bbox: Box) -> tuple[int, int, int, int]:
    """Convert a box's center and size to its rounded left, top, right and bottom."""
    x, y, w, h = bbox
    return round(x - w / 2), round(y - h / 2), round(x + w / 2), round(y + h / 2)


def class_colors(names: Sequence[str]) -> dict[str, draw.Color]:
    """Return a drawing color for each class name."""
    return {name: draw.get_class_color(class_id) for class_id, name in enumerate(names)}


def draw_boxes(detections: Sequence[DetectionTuple], image: np.ndarray, colors: Mapping[str, draw.Color]) -> np.ndarray:
    """Draw on the image itself, and return it."""
    boxes = [(bbox2points(box), f"{name} [{float(score):.2f}]", colors[name]) for name, score, box in detections]
    draw.draw_boxes(image, boxes[::-1])
    return image


def print_detections(detections: Sequence[DetectionTuple], coordinates: bool = False) -> None:
    """Print the detections. As in the original, `left_x` and `top_y` are the box's center."""
    print("\nObjects:")
    for name, score, (x, y, w, h) in detections:
        box_text = f"    (left_x: {x:.0f}   top_y:  {y:.0f}   width:   {w:.0f}   height:  {h:.0f})"
        print(f"{name}: {score}%{box_text if coordinates else ''}")
