"""The COCO metrics, computed by pycocotools."""

import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np

from darknet_py.distributed import SINGLE_PROCESS, DistributedContext
from darknet_py.inference.detections import Detections
from darknet_py.utils.extras import require_package
from darknet_py.utils.progress import create_progress_bar

from .protocol import EvalSet

METRIC_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
MAX_DETECTIONS = 100  # per class and image; pycocotools ignores the rest


@dataclass(frozen=True, repr=False, eq=False)
class CocoReport:
    """The twelve COCO metrics, and each class's AP."""

    eval_set: EvalSet
    detections: Sequence[Detections]  # per image, at most MAX_DETECTIONS of each class
    figures: dict[str, float | None]  # None where there is no ground truth of that size
    classes: dict[int, tuple[float, float]]  # AP and AP50 of each class that has ground truth
    summary: str  # pycocotools' twelve lines

    @property
    def value(self) -> float:
        """AP, averaged over IoU 0.50 to 0.95."""
        return self.figures["AP"] or 0.0

    def as_dict(self) -> dict[str, Any]:
        """Return the record that --json prints."""
        eval_set = self.eval_set
        classes = [
            {"class_id": class_id, "name": eval_set.names[class_id], "AP": ap, "AP50": ap50}
            for class_id, (ap, ap50) in self.classes.items()
        ]
        return eval_set.as_dict() | self.figures | {"classes": classes}

    def __repr__(self) -> str:
        eval_set = self.eval_set
        lines = [
            f"COCO metrics (pycocotools) of {len(eval_set.images):,} images, against {eval_set.source}",
            f"{eval_set.conditions}\n",
            *(
                f"class_id = {class_id}, name = {eval_set.names[class_id]}, AP = {ap:.3f}, AP50 = {ap50:.3f}"
                for class_id, (ap, ap50) in self.classes.items()
            ),
        ]
        return "\n".join(lines) + f"\n\n{self.summary}"


def score_coco(
    eval_set: EvalSet, results: Iterable[Detections], context: DistributedContext = SINGLE_PROCESS
) -> CocoReport:
    """Compute the COCO metrics. pycocotools scores one class at a time, so memory holds one class's records."""
    require_package("pycocotools")
    from pycocotools.cocoeval import COCOeval  # not at the top, so that `make gpu-check` runs without it

    detections_by_image = context.gather_shards(map(_limit_detections_per_class, results))
    ground_truth_by_class: dict[int, list[dict[str, Any]]] = defaultdict(list)
    images_by_class = defaultdict(list)
    for image_index, (ground_truth, image_detections) in enumerate(
        zip(eval_set.ground_truths, detections_by_image, strict=True)
    ):
        boxes = _build_box_records(image_index, ground_truth.scale_boxes(image_detections.size))
        for box, class_id, ignored, area in zip(
            boxes, ground_truth.class_id.tolist(), ground_truth.ignored, ground_truth.area
        ):
            ground_truth_by_class[class_id].append(
                box | {"iscrowd": int(ignored)} | ({} if np.isnan(area) else {"area": area})
            )
        for class_id in np.unique(image_detections.class_id).tolist():
            images_by_class[class_id].append(image_index)
    class_tables = {}
    for class_id in create_progress_bar(sorted(ground_truth_by_class), "scoring", unit="class"):
        records = []
        for image_index in images_by_class[class_id]:
            image_detections = detections_by_image[image_index]
            rows = (image_detections.class_id == class_id).nonzero()[0]
            boxes = _build_box_records(image_index, image_detections.xyxy[rows])
            records += [box | {"score": score} for box, score in zip(boxes, image_detections.confidence[rows].tolist())]
        class_tables[class_id] = _evaluate_class(ground_truth_by_class[class_id], records)
    combined_evaluation = COCOeval(iouType="bbox")
    combined_evaluation.eval = {
        key: np.concatenate([table[key] for table in class_tables.values()], axis)
        for key, axis in (("precision", 2), ("recall", 1))
    }
    with redirect_stdout(io.StringIO()) as summary:
        combined_evaluation.summarize()
    figures = {
        name: value if value >= 0 else None for name, value in zip(METRIC_NAMES, combined_evaluation.stats.tolist())
    }
    curves = {class_id: table["precision"][:, :, 0, 0, -1] for class_id, table in class_tables.items()}
    classes = {
        class_id: (float(precision.mean()), float(precision[0].mean()))
        for class_id, precision in curves.items()
        if precision.min() >= 0
    }
    return CocoReport(eval_set, detections_by_image, figures, classes, summary.getvalue().rstrip())


def _limit_detections_per_class(detections: Detections) -> Detections:
    """Keep the MAX_DETECTIONS highest-scoring detections of each class."""
    class_order = np.argsort(detections.class_id, kind="stable")
    class_ids = detections.class_id[class_order]
    rank_in_class = np.arange(len(class_ids)) - np.searchsorted(class_ids, class_ids)
    return detections[np.sort(class_order[rank_in_class < MAX_DETECTIONS])]


def _build_box_records(image_index: int, xyxy: np.ndarray) -> list[dict[str, Any]]:
    return [
        {"image_id": image_index, "category_id": 1, "bbox": [x, y, x2 - x, y2 - y], "area": (x2 - x) * (y2 - y)}
        for x, y, x2, y2 in xyxy.tolist()
    ]


def _evaluate_class(ground_truth: list[dict[str, Any]], detections: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Return pycocotools' precision and recall arrays for the records of one class."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    images = [{"id": image_id} for image_id in {record["image_id"] for record in ground_truth + detections}]
    with redirect_stdout(io.StringIO()):
        datasets = COCO(), COCO()  # `loadRes` fails on an empty list of detections
        for dataset, records in zip(datasets, (ground_truth, detections)):
            for record_id, record in enumerate(records, 1):  # a match with id 0 would read as no match
                record["id"] = record_id
            dataset.dataset = {"images": images, "categories": [{"id": 1}], "annotations": records}
            dataset.createIndex()
        evaluation = COCOeval(*datasets, "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
    return {key: evaluation.eval[key] for key in ("precision", "recall")}
