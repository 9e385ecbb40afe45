"""Persistence of tracker ids across frames."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

import darknet_py as dn
from darknet_py.inference.options import DetectionOptions
from darknet_py.pipeline.tracker import Tracker

pytest.importorskip("trackers")
NAMES = ["car", "truck"]


def make_detections(*objects):
    """Build Detections of 50 x 50 boxes from (left, score, class_id) tuples."""
    left, score, class_id = np.array(objects, np.float32).reshape(-1, 3).T
    xyxy = np.stack((left, left * 0, left + 50, left * 0 + 50), 1)
    return dn.Detections(xyxy, score, class_id.astype(int), NAMES, (1000, 100))


def test_an_id_persists_through_class_changes_low_scores_and_missed_frames():
    tracker, ids = Tracker(NAMES, DetectionOptions({"truck": 0.6}), 10), []
    for frame_index in range(50):
        x = 8 * frame_index
        objects = [(x, 0.3, 0)] if frame_index < 5 else [(x, 0.9, 1), (x, 0.4, 0)]
        if 10 <= frame_index < 35:
            objects = [(x, 0.5, 1)]
        elif 40 <= frame_index < 45:
            objects = []
        ids.append(tracker.update(make_detections(*objects), frame_index / 10).tracker_id.tolist())
    assert ids == [[-1]] + [[1]] * 4 + [[1, 1]] * 5 + [[]] * 25 + [[1, 1]] * 5 + [[]] * 5 + [[1, 1]] * 5


def test_crossing_objects_keep_their_ids_and_a_later_object_gets_a_new_id():
    tracker = Tracker(NAMES, DetectionOptions(0.25), 10)
    for frame_index in range(30):
        detections = tracker.update(
            make_detections((10 * frame_index, 0.9, 0), (305 - 10 * frame_index, 0.8, 0)), frame_index / 10
        )
    assert detections.tracker_id.tolist() == [1, 2]
    for frame_index in range(30, 60):
        detections = tracker.update(make_detections(*[(290, 0.9, 0)] if frame_index > 57 else []), frame_index / 10)
    assert detections.tracker_id.tolist() == [3]


def test_a_second_box_on_a_part_of_an_object_starts_no_track_unless_it_is_of_another_class():
    tracker, detections = (
        Tracker(NAMES, DetectionOptions(0.25), 10),
        make_detections((0, 0.9, 0), (0, 0.5, 1), (0, 0.4, 0)),
    )
    detections.xyxy[1:] = (30, 30, 50, 50), (0, 0, 50, 20)
    assert [tracker.update(detections, frame_index / 10).tracker_id.tolist() for frame_index in range(3)][-1] == [
        1,
        2,
        -1,
    ]


def test_objects_are_tracked_across_frames_seconds_apart():
    tracker = Tracker(NAMES, DetectionOptions(0.25), 25)
    assert [
        tracker.update(make_detections((0, 0.9, 0)), 2.0 * frame_index).tracker_id[0] for frame_index in range(4)
    ] == [
        -1,
        1,
        1,
        1,
    ]


def test_ids_appear_in_csv_json_and_text_output(cli, demo_video):
    arguments = "detect", "demo", demo_video, "--track", "--no-draw"
    first, *others = json.loads(cli(*arguments, "--json").out)
    assert {record["tracker_id"] for record in first["objects"]} == {None}
    star_ids = [[record["tracker_id"] for record in result["objects"] if record["name"] == "star"] for result in others]
    assert star_ids[0] and all(sorted(frame_ids) == sorted(star_ids[0]) for frame_ids in star_ids)
    rows = csv.DictReader(io.StringIO(cli(*arguments, "--csv").out))
    assert {row["tracker_id"] for row in rows if row["name"] == "star"} == {"", *map(str, star_ids[0])}
    assert f"#{star_ids[0][0]} star: " in cli(*arguments).out


@pytest.mark.slow
def test_the_manuals_example_counts_two_cars_each_way(root, shared, get_model_files, monkeypatch, tmp_path, capsys):
    model = dn.load(*get_model_files("yolov4-tiny"))
    monkeypatch.setattr(dn, "load", {"yolov4-tiny": model}.get)
    monkeypatch.chdir(tmp_path)
    Path("traffic.mp4").symlink_to(shared / "video/car-detection.mp4")
    example = {}
    exec(re.search(r"```python\n(.*?)```", (root / "docs/video.md").read_text("utf-8"), re.DOTALL)[1], example)
    assert capsys.readouterr().out == "2 up, 2 down\n" and len(example["first"]) == 4
