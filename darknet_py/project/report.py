"""The result of `check`, as text and as a JSON-serializable dict."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from darknet_py.data.splits.duplicates import Fingerprint
from darknet_py.errors import format_error
from darknet_py.types import Size
from darknet_py.utils.tables import format_table

MAX_MESSAGES_PER_CATEGORY = 3
_VARIABLE_PARTS = re.compile(r"""(?:(?<=cannot find)|, as|that differ:) .*|'.*'|".*"|[-+.\d]+""")


@dataclass
class SplitData:
    """One split. All fields but `listed_images` hold only the readable images."""

    listed_images: list[Path]
    fingerprints: list[Fingerprint] = field(default_factory=list)
    labels: list[np.ndarray] = field(default_factory=list)

    @cached_property
    def images(self) -> list[Path]:
        return [fingerprint.image for fingerprint in self.fingerprints]

    @property
    def sizes(self) -> list[Size]:
        return [fingerprint.size for fingerprint in self.fingerprints]

    def get_class_ids(self) -> np.ndarray:
        """Return the class of each labeled object."""
        return np.concatenate([np.zeros((0, 5)), *self.labels])[:, 4].astype(int)

    @property
    def background_count(self) -> int:
        return sum(not len(boxes) for boxes in self.labels)


class AnchorFit(NamedTuple):
    """How well the anchors match the training boxes."""

    average_iou: float  # of each training box with its best anchor
    low_iou_count: int  # boxes whose best IoU is below LOW_IOU_THRESHOLD
    unmasked_count: int  # boxes whose best anchor is in no head's mask


@dataclass(repr=False)
class DatasetReport:
    """The problems, warnings and statistics that `check_data` returns."""

    problems: list[str] = field(default_factory=list)  # these stop training, or invalidate its score
    warnings: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    splits: dict[str, SplitData] = field(default_factory=dict)
    counts: dict[str, list[int]] = field(default_factory=dict)  # split -> object count per class
    box_sizes: dict[str, list[float]] = field(default_factory=dict)  # percentiles 0, 5, 50, 95 and 100
    box_unit: str = "pixels of their images"
    anchors: AnchorFit | None = None
    picture: Path | None = None
    _categories: dict[str, str] = field(default_factory=dict)  # message -> category, for grouping similar messages

    def add_problem(self, error: Exception) -> None:
        self.problems.append(self._record_message(error))

    def add_warning(self, error: Exception) -> None:
        self.warnings.append(self._record_message(error))

    @property
    def ok(self) -> bool:
        return not self.problems

    def as_dict(self) -> dict[str, Any]:
        splits = {
            split: {
                "images": len(split_data.images),
                "backgrounds": split_data.background_count,
                "objects": self.counts[split],
            }
            for split, split_data in self.splits.items()
        }
        return {
            "ok": self.ok,
            "problems": self.problems,
            "warnings": self.warnings,
            "names": self.names,
            "splits": splits,
            "box_sizes": {"unit": self.box_unit, **self.box_sizes} if self.box_sizes else None,
            "anchors": self.anchors
            and {
                "average_iou": self.anchors.average_iou,
                "poor": self.anchors.low_iou_count,
                "unmasked": self.anchors.unmasked_count,
            },
            "picture": self.picture and str(self.picture),
        }

    def __repr__(self) -> str:
        return self.format_text()

    def format_text(self, max_per_category: int | None = MAX_MESSAGES_PER_CATEGORY) -> str:
        """Return the report as text, with at most `max_per_category` messages of each category, or all for None."""
        splits, blocks = self.splits.values(), []
        rows: list[tuple[Any, ...]] = [
            ("", *self.splits),
            ("images", *(len(split_data.images) for split_data in splits)),
            ("without objects", *(split_data.background_count for split_data in splits)),
            *zip((f"{class_id} {name}" for class_id, name in enumerate(self.names)), *self.counts.values()),
        ]
        if splits:
            blocks.append(format_table(rows))
        if self.box_sizes:
            rows = [(dimension, *(f"{x:.0f}" for x in values)) for dimension, values in self.box_sizes.items()]
            table = format_table([("", "min", "5%", "median", "95%", "max"), *rows])
            blocks.append(f"Training boxes, in {self.box_unit}\n{table}")
        if self.anchors:
            blocks.append(f"Anchors: the average IoU of a box with its best is {self.anchors.average_iou:.1%}")
        if self.picture:
            blocks.append(f"Augmented samples with their boxes are in {self.picture}")
        messages = [
            *self._format_groups("warning", self.warnings, max_per_category),
            *self._format_groups("problem", self.problems, max_per_category),
        ]
        summary = f"Problems: {len(self.problems):,}. Warnings: {len(self.warnings):,}."
        return "\n\n".join([*blocks, "\n".join([*messages, summary])])

    def _record_message(self, error: Exception) -> str:
        text = format_error(error)
        self._categories[text] = _VARIABLE_PARTS.sub("", getattr(error, "message", type(error).__name__))
        return text

    def _format_groups(self, title: str, messages: list[str], max_per_category: int | None) -> Iterator[str]:
        groups = defaultdict(list)
        for message in messages:
            groups[self._categories.get(message, message)].append(message)
        for group in groups.values():
            yield from (f"{title}: {message}" for message in group[:max_per_category])
            if max_per_category is not None and len(group) > max_per_category:
                yield f"  and {len(group) - max_per_category:,} more in this category; --all lists them"
