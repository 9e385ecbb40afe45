"""Fixtures: small labeled data sets, and explicitly specified detections."""

import json

import cv2
import numpy as np
import pytest

import darknet_py as dn
from darknet_py.evaluation import score_results
from darknet_py.evaluation.ground_truth import GroundTruth
from darknet_py.evaluation.protocol import EvalProtocol, EvalSet


@pytest.fixture
def make_eval_case(tmp_path):
    """Return a function that builds an EvalSet and Detections from each 200 × 200 image's (labels, detections).

    A label is (class_id, left, top, right, bottom[, ignored]); a detection is (class_id, *xyxy, score).
    """

    def build_case(*images, classes=2, metric="voc", names=None, **options):
        names, ground_truths, results = names or list("abcdef"[:classes]), [], []
        for boxes, detections in images:
            rows = np.array([(*box, 0)[:6] for box in boxes], float).reshape(-1, 6)
            area = np.full(len(rows), np.nan)
            ground_truths.append(GroundTruth(rows[:, 1:5], rows[:, 0].astype(int), rows[:, 5] > 0, area, (200, 200)))
            rows = np.array(sorted(detections, key=lambda row: -row[5]), np.float32).reshape(-1, 6)
            results.append(dn.Detections(rows[:, 1:5], rows[:, 5], rows[:, 0].astype(int), names, (200, 200)))
        cv2.imwrite(str(tmp_path / "blank.png"), np.zeros((200, 200, 3), np.uint8))
        protocol = EvalProtocol(metric, (32, 32), "stretch", "alexeyab", 0.005, 0.45)
        return EvalSet(
            protocol, [tmp_path / "blank.png"] * len(images), names, ground_truths=ground_truths, **options
        ), results

    return build_case


@pytest.fixture
def make_report(make_eval_case):
    """Return a function that scores the arguments of `make_eval_case`."""
    return lambda *images, **options: score_results(*make_eval_case(*images, **options))


@pytest.fixture
def region_files(write_random_model):
    return write_random_model("region")


@pytest.fixture
def write_dataset(tmp_path):
    """Return a function that writes five 80 × 60 images with one box each, and returns their .data file."""

    def write_files(class_count, extra="", stem="shot_{}"):
        rng = np.random.default_rng(0)
        for index in range(5):
            image = tmp_path / f"{stem.format(index)}.png"
            cv2.imwrite(str(image), rng.integers(0, 255, (60, 80, 3), np.uint8))
            image.with_suffix(".txt").write_text(f"{index % class_count} 0.5 0.5 0.5 0.5\n")
        (tmp_path / "list.txt").write_text("".join(f"{stem.format(n)}.png\n" for n in range(5)))
        (tmp_path / "set.data").write_text(f"train=list.txt\nvalid=list.txt\n{extra}")
        return tmp_path / "set.data"

    return write_files


@pytest.fixture
def write_annotations(tmp_path):
    """Return a function that writes `write_dataset`'s boxes as a COCO file, with string image ids."""

    def write_file(categories, **changes):
        ids = list(categories.values())
        content = {
            "categories": [{"id": category_id, "name": name} for name, category_id in categories.items()],
            "images": [{"id": f"i{n}", "file_name": f"C:\\shots\\shot_{n}.png"} for n in reversed(range(5))],
            "annotations": [
                {"id": n, "image_id": f"i{n}", "category_id": ids[n % len(ids)], "bbox": [20, 15, 40, 30]}
                for n in range(5)
            ],
        }
        (tmp_path / "coco.json").write_text(json.dumps(content | changes))
        return tmp_path / "coco.json"

    return write_file
