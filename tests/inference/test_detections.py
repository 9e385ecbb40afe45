"""The objects of an image, as a table."""

from dataclasses import replace

import numpy as np
import pytest

from darknet_py.inference.detections import Detections


@pytest.fixture
def detections():
    xyxy = np.float32([[10, 20, 30, 60], [0, 0, 100, 50]])
    return Detections(xyxy, np.float32([0.75, 0.5]), np.array([1, 0]), ["cat", "dog"], (100, 200))


def test_detections_are_selected_iterated_and_printed(detections):
    assert [detection.name for detection in detections] == ["dog", "cat"]
    assert list(detections[detections.class_id == 0]) == list(detections[1]) == [((0, 0, 100, 50), 0.5, 0, "cat")]
    assert len(detections[:0]) == 0 and detections[:0].records() == []
    np.testing.assert_allclose(detections.xywh[0], [0.2, 0.2, 0.2, 0.2])
    assert "dog 75% at (10, 20, 30, 60)" in repr(detections)


def test_supervision_gets_a_copy_with_the_names_and_ids(detections):
    pytest.importorskip("supervision")
    tracked = replace(detections, tracker_id=np.array([4, -1]))
    converted = tracked.to_supervision()
    assert converted.area.tolist() == [800, 5000] and converted["class_name"].tolist() == ["dog", "cat"]
    assert converted.tracker_id.tolist() == [4, -1] and not np.shares_memory(converted.xyxy, detections.xyxy)
    assert [record["tracker_id"] for record in tracked[::-1].records()] == [None, 4]
    assert len(detections[:0].to_supervision()) == 0
