"""A labeled data set, independent of its file format."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from .accounting import LoadReport
from .annotations import ReferenceSize

UnlabeledPolicy = Literal["error", "skip", "background"]
DatasetFormat = Literal["voc", "coco", "darknet", "createml", "folders"]
SPLITS = ("train", "valid", "test")
MAX_CLASSES = 100_000  # for labels that come without names


def _make_empty_boxes() -> np.ndarray:
    return np.zeros((0, 5), np.float32)


@dataclass(eq=False)
class Sample:
    """One image with its split and labels."""

    image: Path
    split: str | None = None
    boxes: np.ndarray = field(default_factory=_make_empty_boxes)  # (n, 5), as `read_labels` gives them
    ignored: np.ndarray = field(default_factory=_make_empty_boxes)  # difficult objects and crowds
    class_id: int = 0  # for a classifier
    label_file: Path | None = None  # where the boxes were read

    @property
    def box_count(self) -> int:
        return len(self.boxes) + len(self.ignored)


@dataclass(frozen=True)
class AnnotatedDataset:
    """Samples, their class names, and the report of what the reader dropped."""

    samples: list[Sample]
    names: list[str]
    format: DatasetFormat
    report: LoadReport = field(default_factory=LoadReport)
    names_requested: bool = False  # whether the user gave `names`, so that similar spellings are intended
    complete_names: list[str] | None = None  # the classes that were labeled in every image; None means all


@dataclass(frozen=True)
class LoadOptions:
    """The user's choices for reading a data set, as `init` names them."""

    names: list[str] | None = None
    unlabelled: UnlabeledPolicy = "error"
    sizes: ReferenceSize | None = None


def make_placeholder_names(count: int) -> list[str]:
    """Return the class ids as placeholder names."""
    return [str(class_id) for class_id in range(count)]
