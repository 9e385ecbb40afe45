"""A classifier's top-1 and top-k accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .protocol import EvalSet


@dataclass(frozen=True, repr=False, eq=False)
class TopKReport:
    """A classifier's top-1 and top-k accuracy, from 0 to 1."""

    eval_set: EvalSet
    predictions: np.ndarray  # (images, k) class ids, by descending probability
    value: float  # top-1
    top_k: float

    def as_dict(self) -> dict[str, Any]:
        """Return the record that --json prints."""
        eval_set, protocol = self.eval_set, self.eval_set.protocol
        labels = np.array(eval_set.class_ids)
        image_counts, correct_counts = (
            np.bincount(class_ids, minlength=len(eval_set.names)).tolist()
            for class_ids in (labels, labels[labels == self.predictions[:, 0]])
        )
        return {
            "protocol": {
                "metric": protocol.metric,
                "size": protocol.size,
                "fitting": protocol.fitting,
                "dialect": protocol.dialect,
            },
            "images": len(labels),
            "also_in_train": eval_set.train_overlap_count,
            "top_1": self.value,
            "k": eval_set.top,
            "top_k": self.top_k,
            "classes": [
                {"class_id": class_id, "name": name, "images": image_count, "right": correct_count}
                for class_id, (name, image_count, correct_count) in enumerate(
                    zip(eval_set.names, image_counts, correct_counts)
                )
            ],
        }

    def __repr__(self) -> str:
        """Format the report, which ends with the last of C's progress lines."""
        eval_set = self.eval_set
        accuracy_line = f"{len(eval_set.images) - 1}: top 1: {self.value:f}, top {eval_set.top}: {self.top_k:f}"
        title = f"Accuracy on the {len(eval_set.images):,} images of {eval_set.source}"
        return f"{title}\n{eval_set.conditions}\n\n{accuracy_line}"


def score_top_k(eval_set: EvalSet, predictions: Sequence[Sequence[int]]) -> TopKReport:
    """Compute top-1 and top-k accuracy from each image's class ids, sorted by descending probability."""
    ranked_class_ids = np.array(predictions)
    is_correct = ranked_class_ids == np.array(eval_set.class_ids)[:, None]
    return TopKReport(eval_set, ranked_class_ids, float(is_correct[:, 0].mean()), float(is_correct.any(1).mean()))
