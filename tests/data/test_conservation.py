"""Each reader returns the boxes that were written, and accounts for those that it drops."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from darknet_py.data.load import load_dataset

WIDTH, HEIGHT = 64, 32
NAMES = ["cat", "dog", "train"]
BOXES = st.tuples(  # class id, left, top, width and height in pixels; a box may be empty or pass the edge
    st.integers(0, 2), st.integers(2, 40), st.integers(2, 20), st.integers(0, 40), st.integers(0, 20)
)


def write_darknet(directory, images):
    (directory / "classes.txt").write_text("\n".join(NAMES))
    for index, boxes in enumerate(images):
        rows = [
            (class_id, (x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT)
            for class_id, x, y, w, h in boxes
        ]
        (directory / f"{index}.txt").write_text("\n".join(" ".join(map(str, row)) for row in rows))
    return directory


def write_data_file(directory, images):
    (directory / "list.txt").write_text("\n".join(f"{index}.png" for index in range(len(images))))
    (directory / "a.data").write_text("train=list.txt\nnames=classes.txt")
    return write_darknet(directory, images) / "a.data"


def write_ultralytics(directory, images):
    (directory / "data.yaml").write_text(f"train: .\nnames: {NAMES}")
    for index, boxes in enumerate(images):
        polygons = [(class_id, [(x, y), (x + w, y), (x, y + h)]) for class_id, x, y, w, h in boxes]
        lines = [
            f"{class_id} " + " ".join(f"{x / WIDTH} {y / HEIGHT}" for x, y in points) for class_id, points in polygons
        ]
        (directory / f"{index}.txt").write_text("\n".join(lines))
    return directory


def write_voc(directory, images):
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    for index, boxes in enumerate(images):
        objects = "".join(template.format(NAMES[class_id], x, y, x + w, y + h) for class_id, x, y, w, h in boxes)
        (directory / f"{index}.xml").write_text(f"<annotation>{objects}</annotation>")
    return directory


def write_coco(directory, images):
    content = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in range(len(images))],
        "categories": [{"id": class_id, "name": name} for class_id, name in enumerate(NAMES)],
        "annotations": [
            {"image_id": index, "category_id": class_id, "bbox": bbox}
            for index, boxes in enumerate(images)
            for class_id, *bbox in boxes
        ],
    }
    (directory / "result.json").write_text(json.dumps(content))
    return directory


def write_createml(directory, images):
    for index, boxes in enumerate(images):
        annotations = [
            {"label": NAMES[class_id], "coordinates": {"x": x + w / 2, "y": y + h / 2, "width": w, "height": h}}
            for class_id, x, y, w, h in boxes
        ]
        (directory / f"{index}.json").write_text(json.dumps([{"image": f"{index}.png", "annotations": annotations}]))
    return directory


@pytest.mark.parametrize(
    "write_dataset", [write_darknet, write_data_file, write_ultralytics, write_voc, write_coco, write_createml]
)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(images=st.lists(st.lists(BOXES, max_size=4), min_size=1, max_size=3))
def test_readers_conserve_boxes(write_dataset, images):
    with tempfile.TemporaryDirectory() as directory:
        for index in range(len(images)):
            Image.new("RGB", (WIDTH, HEIGHT)).save(Path(directory, f"{index}.png"))
        dataset = load_dataset(write_dataset(Path(directory), images), classifier=False, max_loss=1)
    assert [sample.image.stem for sample in dataset.samples] == [str(index) for index in range(len(images))]
    for sample, boxes in zip(dataset.samples, images):
        expected = [
            (NAMES[class_id], x, y, min(x + w, WIDTH), min(y + h, HEIGHT)) for class_id, x, y, w, h in boxes if w and h
        ]
        boxes_xyxy = np.hstack([sample.boxes[:, :2] + sign * sample.boxes[:, 2:4] / 2 for sign in (-1, 1)])
        pixel_boxes = np.round(boxes_xyxy * [WIDTH, HEIGHT, WIDTH, HEIGHT], 3).tolist()
        assert [
            (dataset.names[int(class_id)], *box) for class_id, box in zip(sample.boxes[:, 4], pixel_boxes)
        ] == expected
    assert dataset.report.seen["boxes"] == sum(map(len, images))
    assert dataset.report.count_dropped("boxes") == sum(not (w and h) for boxes in images for *_, w, h in boxes)
