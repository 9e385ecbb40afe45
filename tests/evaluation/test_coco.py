"""The COCO metrics, against a single pycocotools run over all classes."""

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pytest import approx

from darknet_py.evaluation import score_results


def test_scoring_class_by_class_equals_one_pycocotools_run(make_eval_case, capsys):
    rng, images = np.random.default_rng(0), []
    for count in (0, 3, 8, 12):
        start = rng.integers(0, 60, (count, 2))
        boxes = np.hstack((start, start + rng.integers(8, 140, (count, 1))))
        ground_truths = [(n % 3, *box, n == 5) for n, box in enumerate(boxes.tolist())]
        detections = [
            (label_row[0], *(label_row[1:5] + rng.integers(-3, 4, 4)), rng.random()) for label_row in ground_truths * 30
        ]
        images.append((ground_truths, [*detections, (3, 0, 0, 9, 9, 0.9), (0, 150, 150, 190, 190, 0.99)]))
    eval_set, detections = make_eval_case(*images, classes=4, metric="coco")
    report = score_results(eval_set, detections)
    assert not capsys.readouterr().out

    def build_record(image, label, x, y, right, bottom):
        box = [float(value) for value in (x, y, right - x, bottom - y)]
        return {"image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3]}

    ground_truths = [
        build_record(n, *label_row[:5]) | {"iscrowd": label_row[5]}
        for n, image in enumerate(images)
        for label_row in image[0]
    ]
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": n} for n in range(4)],
        "categories": [{"id": n} for n in range(4)],
        "annotations": [annotation | {"id": n} for n, annotation in enumerate(ground_truths, 1)],
    }
    coco.createIndex()
    results = [
        build_record(n, *detection[:5]) | {"score": detection[5]}
        for n, image in enumerate(images)
        for detection in image[1]
    ]
    reference = COCOeval(coco, coco.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0 < reference.stats.min() < reference.stats.max()
    assert list(report.figures.values()) == approx(reference.stats.tolist(), abs=1e-12)


def test_no_detections_give_zero_and_absent_sizes_none(make_eval_case):
    eval_set, detections = make_eval_case(([(0, 0, 0, 10, 10)], []), metric="coco")
    report = score_results(eval_set, detections)
    assert (report.value, report.figures["APs"], report.figures["APl"]) == (0, 0, None)


def test_the_first_label_and_the_first_detection_can_match(make_eval_case):
    eval_set, detections = make_eval_case(([(0, 0, 0, 10, 10)], [(0, 0, 0, 10, 10, 0.5)]), metric="coco")
    assert score_results(eval_set, detections).value == approx(1)
