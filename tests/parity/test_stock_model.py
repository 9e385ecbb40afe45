"""Models trained with `recipe=dynamic` are stock models: C and OpenCV 4 run them, and C trains their cfg."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from limits import assert_parity

import darknet_py as dn
from darknet_py.backends.training import TrainingBackend
from darknet_py.cfg.forks import find_fork_incompatibilities
from darknet_py.data.datafile import read_data_file
from darknet_py.data.synthetic import write_scenes
from darknet_py.training.data.loader import load_batches
from darknet_py.training.data.split import load_split
from darknet_py.training.trainer import Trainer
from darknet_py.weights.init import initialize_weights
from darknet_py.weights.io import WeightsHeader, read_weights, write_weights

pytestmark = pytest.mark.slow
SIZE = 96
OPENCV_PROGRAM = f"""
import cv2, numpy, sys
net = cv2.dnn.readNetFromDarknet(*sys.argv[1:3])
net.setInput(cv2.dnn.blobFromImage(cv2.imread(sys.argv[3]), 1 / 255, swapRB=True))
rows = numpy.vstack(net.forward(net.getUnconnectedOutLayersNames()))
corners, sizes = (rows[:, :2] - rows[:, 2:4] / 2) * {SIZE}, rows[:, 2:4] * {SIZE}
for class_id, scores in enumerate(rows[:, 5:].T):
    for index in cv2.dnn.NMSBoxes(numpy.hstack((corners, sizes)).tolist(), scores.tolist(), 0.25, 0.45):
        print(class_id, scores[index], *corners[index], *(corners + sizes)[index])
"""


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 20, size=(SIZE, SIZE))


@pytest.fixture(scope="module")
def trained_project(get_model_files, scenes, tmp_path_factory):
    """Return a yolov3-tiny project, its trained weights, and the training image with the most detections."""
    cfg, directory = get_model_files("yolov3-tiny")[0], tmp_path_factory.mktemp("tiny") / "project"
    project = dn.init_project(scenes, cfg, directory, size=SIZE, iterations=80, batch=4)
    model = dn.train(project.data, project.cfg, project.weights)
    assert model.graph.settings.recipe == "dynamic"
    image = max(read_data_file(project.data).read_images("train"), key=lambda path: len(model.detect(path)))
    assert len(model.detect(image)) >= 2
    return project, directory / "backup/project_final.weights", image


def test_c_gives_the_same_objects(trained_project, debian):
    project, weights, image = trained_project
    assert not any(find_fork_incompatibilities(dn.read_cfg(project.cfg).sections).values())
    assert_parity(dn.compare(project.cfg, weights, image, darknet="darknet", thresh=0.25))


@pytest.mark.skipif("OPENCV4" not in os.environ, reason="needs OPENCV4, a directory with OpenCV 4's cv2 in it")
def test_opencv_4_gives_the_same_objects(trained_project):
    project, weights, image = trained_project
    command = [sys.executable, "-c", OPENCV_PROGRAM, project.cfg, weights, image]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": os.environ["OPENCV4"]}, text=True)
    expected = np.loadtxt(output.splitlines(), ndmin=2)
    expected = expected[np.argsort(-expected[:, 1])]
    actual = dn.load(project.cfg, weights).detect(image, 0.25, 0.45)
    assert actual.class_id.tolist() == expected[:, 0].tolist()
    np.testing.assert_allclose(actual.confidence, expected[:, 1], atol=0.01)  # OpenCV has another batch norm epsilon
    np.testing.assert_allclose(actual.xyxy, expected[:, 2:], atol=0.25)


def test_c_trains_the_projects_cfg(get_model_files, scenes, debian, tmp_path):
    cfg = get_model_files("yolov3-tiny")[0]
    project = dn.init_project(scenes, cfg, tmp_path / "project", size=64, iterations=20, batch=2)
    (tmp_path / "project/backup").mkdir(exist_ok=True)
    command = ["darknet", "detector", "train", project.data, project.cfg, project.weights]
    output = subprocess.run(command, cwd=tmp_path / "project", check=True, capture_output=True, text=True, timeout=120)
    rows = np.array(re.findall(r"(?m)^\d+: (\S+), \S+ avg, (\S+) rate", output.stdout), float)
    assert len(rows) == 20 and np.isfinite(rows).all()
    assert rows[:, 1].max() == pytest.approx(dn.read_cfg(project.cfg).net.learning_rate)
    start, end = (
        dn.load(project.cfg, path) for path in (project.weights, tmp_path / "project/backup/project_final.weights")
    )
    assert not np.array_equal(start.get_layer_weights()[0]["weights"], end.get_layer_weights()[0]["weights"])


def test_compare_train_uses_the_loss_and_update_of_c(pjreddie, root, tmp_path):
    cfg = tmp_path / "case.cfg"
    cfg.write_text("# darknet_py: recipe=dynamic\n" + (root / "tests/cases/yolov3.cfg").read_text())
    assert_parity(dn.compare(cfg, lib=pjreddie, train=True))


def test_stock_yolov3_learns_from_a_seeded_backbone(root, tmp_path):
    graph, backbone = dn.read_cfg(root / "cfg/yolov3.cfg"), tmp_path / "darknet53.conv.74"
    write_weights(
        backbone, graph, initialize_weights(graph, seed=1), WeightsHeader.from_dialect(graph.dialect), upto=74
    )
    assert backbone.stat().st_size == 162_482_580
    data = write_scenes(tmp_path / "scenes", 5, size=(64, 64))
    project = dn.init_project(data, graph.path, tmp_path / "project", weights=backbone, size=64, iterations=20, batch=2)
    graph = dn.read_cfg(project.cfg)
    assert graph.settings.recipe == "dynamic"
    # Not `dn.train`, whose checkpoints of this network take longer than the steps.
    trainer = Trainer(graph, read_weights(project.weights, graph).layer_weights, TrainingBackend.from_device("cpu"))
    (batch,) = load_batches(graph, load_split(graph, read_data_file(project.data)), range(1, 2), range(2), seed=0)
    losses = [trainer.run_step(iteration, batch).loss for iteration in range(1, 13)]
    assert losses[-1] < 0.8 * losses[0], losses
