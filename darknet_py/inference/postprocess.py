"""Convert a batch's candidates to `Detections`: apply the thresholds, undo the letterbox and run NMS."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.model_info import ModelInfo
from darknet_py.ops.boxes import cxcywh_to_xyxy
from darknet_py.ops.nms import NmsFunction, apply_batched_nms, compute_nms_keep_mask
from darknet_py.ops.resize import ResizePlan, undo_letterbox
from darknet_py.utils.messages import suggest_closest_match

from .decode import Candidates, Decoder, check_finite, decode_candidates
from .detections import Detections
from .options import ClassKey, DetectionOptions


class BoxStages(NamedTuple):
    """The two stages that a backend may have faster implementations of."""

    decoder: Decoder = decode_candidates
    nms_function: NmsFunction = compute_nms_keep_mask


class Postprocessor:
    """Resolves `DetectionOptions` for a model once, and applies them to each batch."""

    def __init__(self, info: ModelInfo, names: Sequence[str], options: DetectionOptions) -> None:
        if not info.is_detector:
            raise DarknetError("has no head that gives boxes", info.path, hint="use classify")
        self.info, self.names, self.options = info, names, options
        self.thresholds = resolve_thresholds(options, names)
        self.min_threshold = float(self.thresholds.min())

    def __call__(
        self, decoded: Candidates, plans: Sequence[ResizePlan], nms_function: NmsFunction = compute_nms_keep_mask
    ) -> list[Detections]:
        """Return the detections of each image. `plans` has one entry for each image of the batch."""
        rows, class_ids = np.divmod(np.flatnonzero(decoded.scores > self.thresholds), len(self.thresholds))
        image_indices = decoded.image_indices[rows]
        scales = np.array([plan.scale for plan in plans], np.float32)[image_indices]
        with np.errstate(over="ignore", invalid="ignore"):
            boxes = cxcywh_to_xyxy(undo_letterbox(decoded.boxes[rows], scales))
        return self.apply_nms(boxes, decoded.scores[rows, class_ids], class_ids, image_indices, plans, nms_function)

    def apply_nms(
        self,
        relative_xyxy: np.ndarray,
        scores: np.ndarray,
        class_ids: np.ndarray,
        image_indices: np.ndarray,
        plans: Sequence[ResizePlan],
        nms_function: NmsFunction = compute_nms_keep_mask,
    ) -> list[Detections]:
        """Run NMS on (N, 4) boxes in fractions of their source images, and group the kept ones by image."""
        options = self.options
        with np.errstate(over="ignore", invalid="ignore"):
            xyxy = relative_xyxy * np.array([plan.source_size * 2 for plan in plans], np.float32)[image_indices]
            check_finite(self.info, xyxy)
            group_ids = image_indices if options.agnostic else image_indices * len(self.thresholds) + class_ids
            boxes = xyxy if options.pixel_nms else relative_xyxy
            keep = apply_batched_nms(boxes, scores, group_ids, options.nms, self.info.diou_exponent, nms_function)
        rows_by_image = (keep[image_indices[keep] == index] for index in range(len(plans)))
        return [
            Detections(xyxy[rows], scores[rows], class_ids[rows], self.names, plan.source_size)
            for rows, plan in zip(rows_by_image, plans)
        ]


def resolve_thresholds(options: DetectionOptions, names: Sequence[str]) -> np.ndarray:
    """Return the (classes,) score thresholds. A class that `options.classes` excludes gets infinity."""
    thresholds = np.empty(len(names), np.float32)
    for key, threshold in options.class_thresholds.items():
        thresholds[slice(None) if key is None else _find_class_ids(key, names)] = threshold
    if (keys := options.class_keys) is not None:
        class_ids = [class_id for key in keys for class_id in _find_class_ids(key, names)]
        thresholds[~np.isin(range(len(names)), class_ids)] = np.inf
    return thresholds


def _find_class_ids(key: ClassKey, names: Sequence[str]) -> list[int]:
    class_ids = [class_id for class_id, name in enumerate(names) if key in (class_id, name)]
    if not class_ids:
        raise DarknetError(f"the model has no class {key!r}", hint=suggest_closest_match(str(key), names))
    return class_ids
