"""`Detections`: the objects detected in one image."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from darknet_py.ops.boxes import xyxy_to_cxcywh
from darknet_py.types import Size
from darknet_py.utils.extras import require_extra

if TYPE_CHECKING:
    import supervision

UNTRACKED = -1  # the `tracker_id` of an object that has been seen only once


class Detection(NamedTuple):
    """One object, with its box in pixels of the source image."""

    xyxy: tuple[float, float, float, float]
    confidence: float
    class_id: int
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The objects in one image, as parallel NumPy arrays by descending confidence.

    It has a length, iterates over objects, and takes a mask, a slice or a list as an index. A box with two
    classes appears twice.

    Attributes:
        xyxy: (n, 4) left, top, right and bottom in pixels of the image, not clipped.
        confidence: (n,) scores from 0 to 1.
        class_id: (n,) indices into `names`.
        names: All of the model's class names.
        size: The image's (width, height) in pixels.
        tracker_id: (n,) ids from 1 in a run that tracks, and otherwise None.
    """

    xyxy: np.ndarray
    confidence: np.ndarray
    class_id: np.ndarray
    names: Sequence[str]
    size: Size
    tracker_id: np.ndarray | None = None

    @property
    def xywh(self) -> np.ndarray:
        """(n, 4) center x, center y, width and height as fractions of the image, as in label files.

        This differs from torchvision's and supervision's `xywh`, which is the top left corner and size in pixels.
        """
        return xyxy_to_cxcywh(self.xyxy) / np.array(self.size * 2, np.float32)

    def records(self) -> list[dict[str, Any]]:
        """Convert the detections for JSON or a data frame.

        Returns:
            One dict per object: `class_id`, `name`, `confidence`; `left`, `top`, `right` and `bottom` in pixels;
            and `tracker_id` in a run that tracks.
        """
        coordinate_names = ("left", "top", "right", "bottom")
        records = [
            {"class_id": detection.class_id, "name": detection.name, "confidence": detection.confidence}
            | dict(zip(coordinate_names, detection.xyxy))
            for detection in self
        ]
        if self.tracker_id is not None:
            for record, tracker_id in zip(records, self.tracker_id.tolist()):
                record["tracker_id"] = None if tracker_id == UNTRACKED else tracker_id
        return records

    def to_supervision(self) -> "supervision.Detections":
        """Copy the detections for supervision's annotators, zones and sinks.

        Returns:
            The same objects, with the class names in `data["class_name"]`.

        Raises:
            DarknetError: The `supervision` extra is not installed.
        """
        require_extra("supervision", "supervision")
        import supervision

        return supervision.Detections(
            self.xyxy.copy(),
            confidence=self.confidence.copy(),
            class_id=self.class_id.copy(),
            tracker_id=None if self.tracker_id is None else self.tracker_id.copy(),
            data={"class_name": np.array([detection.name for detection in self], str)},
        )

    def __len__(self) -> int:
        return len(self.confidence)

    def __iter__(self) -> Iterator[Detection]:
        for box, confidence, class_id in zip(self.xyxy.tolist(), self.confidence.tolist(), self.class_id.tolist()):
            yield Detection(tuple(box), confidence, class_id, self.names[class_id])

    def __getitem__(self, index: Any) -> "Detections":
        """Select by mask, slice, index or list of indices."""
        rows = np.atleast_1d(np.arange(len(self))[index])
        tracker_ids = None if self.tracker_id is None else self.tracker_id[rows]
        return Detections(
            self.xyxy[rows], self.confidence[rows], self.class_id[rows], self.names, self.size, tracker_ids
        )

    def __repr__(self) -> str:
        lines = [f"Detections: {len(self)} in {self.size[0]} x {self.size[1]}"]
        for detection in self[:20]:
            lines.append(
                f"{detection.name} {detection.confidence:.0%} at ({', '.join(f'{x:.0f}' for x in detection.xyxy)})"
            )
        return "\n  ".join(lines + ["..."] * (len(self) > 20))
