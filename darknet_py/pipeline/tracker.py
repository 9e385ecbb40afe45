"""Assign a persistent id to each object of a video, with ByteTrack from the library `trackers`."""

from collections.abc import Sequence
from dataclasses import replace
from types import ModuleType

import numpy as np

from darknet_py.inference.detections import UNTRACKED, Detections
from darknet_py.inference.options import DetectionOptions
from darknet_py.inference.postprocess import resolve_thresholds
from darknet_py.ops.boxes import compute_pairwise_ioa
from darknet_py.utils.extras import require_extra

_LOW_SCORE_THRESHOLD = 0.1  # a score between this and the user's threshold continues a track but starts none
_CONTAINMENT_THRESHOLD = 0.9  # intersection over area above which a box may be a part of another object
_TRACK_TIMEOUT_SECONDS, _TRACK_TIMEOUT_FRAMES = 1.0, 3.5  # an undetected object keeps its id for the longer of these


def import_trackers() -> ModuleType:
    """Import the optional library `trackers`, or raise with the command that installs it."""
    require_extra("track", "trackers")
    import trackers

    return trackers


def lower_thresholds(options: DetectionOptions) -> DetectionOptions:
    """Return the options to detect with, so that `Tracker` also gets the low-scoring boxes."""
    thresholds = {key: min(threshold, _LOW_SCORE_THRESHOLD) for key, threshold in options.class_thresholds.items()}
    return replace(options, thresh=thresholds)


class Tracker:
    """Class-agnostic tracker, since an object's predicted class often changes between frames."""

    def __init__(self, names: Sequence[str], options: DetectionOptions, fps: float) -> None:
        self._tracker = import_trackers().ByteTrackTracker(frame_rate=fps)
        self._thresholds, self._previous_timestamp = resolve_thresholds(options, names), 0.0

    def update(self, detections: Detections, timestamp: float | None) -> Detections:
        """Return the detections above the thresholds, with tracker ids. `timestamp` is in seconds."""
        above_threshold = detections.confidence > self._thresholds[detections.class_id]
        # A box with two labels is one object.
        _, unique_rows, box_indices = np.unique(detections.xyxy, axis=0, return_index=True, return_inverse=True)
        box_indices = box_indices.ravel()
        boxes = detections[unique_rows].to_supervision()
        # ByteTrack reads a score only as high or low, and the user's thresholds decide which.
        can_start_track = above_threshold & ~_compute_contained_mask(detections)
        boxes.confidence = np.bincount(box_indices, can_start_track, len(unique_rows)).clip(_LOW_SCORE_THRESHOLD, 1)
        boxes.data = {"box": np.arange(len(unique_rows))}
        if timestamp is not None:
            self._tracker.maximum_time_without_update = max(
                _TRACK_TIMEOUT_SECONDS, _TRACK_TIMEOUT_FRAMES * (timestamp - self._previous_timestamp)
            )
            self._previous_timestamp = timestamp
        tracked = self._tracker.update(boxes, timestamp=timestamp)
        tracker_ids = np.full(len(unique_rows), UNTRACKED)
        if len(tracked):
            tracker_ids[tracked["box"]] = np.where(tracked.tracker_id < 0, UNTRACKED, tracked.tracker_id + 1)
        return replace(detections, tracker_id=tracker_ids[box_indices])[above_threshold]


def _compute_contained_mask(detections: Detections) -> np.ndarray:
    """Mask the boxes inside a higher-scoring box of their class. NMS keeps them, and they would cause id switches."""
    is_contained = compute_pairwise_ioa(detections.xyxy, detections.xyxy) > _CONTAINMENT_THRESHOLD
    is_outscored = (detections.class_id[:, None] == detections.class_id) & (
        detections.confidence[:, None] < detections.confidence
    )
    return (is_contained & is_outscored).any(1)
