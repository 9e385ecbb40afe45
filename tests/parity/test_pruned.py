"""Pruned models are stock models: C Darknet and OpenCV 4 give our results for them."""

import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
from limits import SCORE_TOLERANCE, assert_parity

import darknet_py as dn
from darknet_py.cfg.edit import edit_text
from darknet_py.data.synthetic import write_scenes
from darknet_py.pruning.selection import ChannelSelector
from darknet_py.weights.cut import cut_weights, make_cut_edits
from darknet_py.weights.init import generate_random_weights
from darknet_py.weights.io import WeightsHeader, read_weights, write_weights

pytestmark = pytest.mark.slow


def write_cut_model(graph, layer_weights, flops, directory):
    """Cut as `prune` does, but rank the channels by their batch norm scales, which needs no training."""
    selector, cfg, weights = ChannelSelector(graph), directory / "small.cfg", directory / "small.weights"
    importance = np.zeros(selector.ties.id_count)
    for index, tensors in layer_weights.items():
        if "scales" in tensors:
            importance[selector.ties.ids[index]] += tensors["scales"] ** 2 / (tensors["scales"] ** 2).sum()
    keep_mask = selector.remove_channels(np.ones(len(importance), bool), importance, flops)
    cfg.write_text(edit_text(graph.path.read_text(), graph.sections, make_cut_edits(graph, selector.ties, keep_mask)))
    cut_graph = dn.read_cfg(cfg)
    assert 0.9 * flops < cut_graph.flops / graph.flops <= flops
    assert cut_graph.flops / graph.flops == pytest.approx(selector.compute_flops_fraction(keep_mask))
    layer_weights = cut_weights(graph, cut_graph, layer_weights, selector.ties, keep_mask)
    write_weights(weights, cut_graph, layer_weights, WeightsHeader.from_dialect(graph.dialect))
    return cfg, weights


def test_a_pruned_yolov3_tiny_project_matches_c(pjreddie, get_model_files, demo_image, tmp_path, monkeypatch):
    monkeypatch.setattr("darknet_py.training.chart.TrainingChart.write_png", lambda *_: None)
    monkeypatch.setattr("darknet_py.pruning.run.measure_cpu_seconds", lambda _: [2e-3, 1e-3])
    data, (cfg, _) = write_scenes(tmp_path / "scenes", 5, size=(64, 64)), get_model_files("yolov3-tiny")
    project = dn.init_project(data, cfg, tmp_path / "whole", iterations=1, batch=2, size=96)
    report = dn.prune(project, tmp_path / "small")
    assert 0.2 < report.after.flops / report.before.flops <= 0.25
    files = tmp_path / "small/small.cfg", tmp_path / "small/backup/small_final.weights"
    assert len(assert_parity(dn.compare(*files, demo_image, lib=pjreddie)).layers) == 25


def test_a_pruned_yolov3_matches_c(pjreddie, root, tmp_path):
    graph = dn.read_cfg(root / "cfg/yolov3.cfg")
    files = write_cut_model(graph, generate_random_weights(graph), 0.25, tmp_path)
    assert len(assert_parity(dn.compare(*files, lib=pjreddie, size=64)).layers) == 108


@pytest.mark.skipif("OPENCV4" not in os.environ, reason="needs OPENCV4, a directory with OpenCV 4's cv2 in it")
def test_a_pruned_yolov4_tiny_gives_our_objects_in_opencv_4(get_model_files, shared, root, tmp_path):
    """It keeps most of the FLOPs, so that it still finds objects without training."""
    cfg, weights = get_model_files("yolov4-tiny")
    graph, image = dn.read_cfg(cfg), tmp_path / "dog.png"
    cv2.imwrite(str(image), cv2.resize(cv2.imread(str(shared / "images/dog.png")), (416, 416)))  # so neither resizes
    files = write_cut_model(graph, read_weights(weights, graph).layer_weights, 0.92, tmp_path)
    command = [sys.executable, root / "tests/compat/opencv4/recipe.py", *files, image, "416", "416", "four.npz"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": os.environ["OPENCV4"]})
    with np.load(tmp_path / "four.npz") as recording:
        expected = recording["detected"]  # class, score, left, top, width and height, in whole pixels
    actual = dn.load(*files).detect(image, nms=0.4)
    expected = expected[np.argsort(-expected[:, 1])]
    assert actual.class_id.tolist() == expected[:, 0].tolist() != []
    np.testing.assert_allclose(actual.confidence, expected[:, 1], atol=SCORE_TOLERANCE)
    boxes = np.hstack((actual.xyxy[:, :2], actual.xyxy[:, 2:] - actual.xyxy[:, :2]))
    np.testing.assert_allclose(boxes, expected[:, 2:], atol=1)
