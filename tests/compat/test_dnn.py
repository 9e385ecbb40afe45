"""The replacement for cv2.dnn.readNetFromDarknet, against OpenCV 4's outputs."""

import os
import runpy
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch

import darknet_py as dn
from darknet_py.compat.dnn import UNSUPPORTED_METHODS
from darknet_py.ops.boxes import compute_pairwise_iou

TOLERANCE = 1e-4  # float32 sums in another order give about 1e-5; C's batch-norm epsilon would give more


def assert_matches_recording(root, recording_path, *arguments):
    actual = runpy.run_path(str(root / "tests/compat/opencv4/recipe.py"))["run_recipe"](dn, *arguments)
    with np.load(recording_path) as expected:
        for key in ("names", "last", "classes", "types", "facts", "shapes"):
            assert list(actual[key]) == expected[key].tolist() != []
        for key in ("rows", "detected", "blobs", "first", "from_zero", "across"):
            np.testing.assert_allclose(actual[key], expected[key], rtol=0, atol=TOLERANCE, err_msg=key)


@pytest.fixture(scope="module")
def net(root):
    return dn.readNetFromDarknet(root / "weights/demo.cfg", root / "weights/demo.weights")


def test_the_usual_recipe_gives_what_opencv_4_gave(root):
    files = (str(root / f"weights/demo.{suffix}") for suffix in ("cfg", "weights", "jpg"))
    assert_matches_recording(root, root / "tests/compat/opencv4/demo.npz", *files, 192, 160)


@pytest.mark.skipif("OPENCV4" not in os.environ, reason="needs OPENCV4, a directory with OpenCV 4's cv2 in it")
@pytest.mark.parametrize("name", ["yolov3-tiny", "yolov4-tiny"])
def test_real_models_give_what_opencv_4_gives(root, shared, get_model_files, tmp_path, name):
    arguments = [*map(str, get_model_files(name)), str(shared / "images/dog.png"), "416", "416"]
    command = [sys.executable, root / "tests/compat/opencv4/recipe.py", *arguments, tmp_path / "four.npz"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": os.environ["OPENCV4"]})
    assert_matches_recording(root, tmp_path / "four.npz", *arguments)


def test_a_batch_adds_an_axis_and_one_name_gives_one_array(net):
    blob = np.random.default_rng(0).integers(0, 256, (2, 3, 64, 96), np.uint8)
    net.setInput(blob, scalefactor=1 / 255, mean=(10, 20, 30))
    batch_output = net.forward(net.getUnconnectedOutLayersNames())[-1]
    net.setInput((blob[1:] - np.float32([10, 20, 30])[:, None, None]) / 255)
    assert batch_output.shape == (2, *net.forward().shape)
    np.testing.assert_allclose(batch_output[1], net.forward(net.getLayerNames()[-1]), atol=TOLERANCE)


def test_forward_returns_an_intermediate_layer(net):
    blob = torch.rand(1, 3, 64, 64)
    net.setInput(blob.numpy())
    expected = next(dn.load("demo").network.trace_layers(blob)).detach()
    np.testing.assert_allclose(net.forward("leaky_1"), expected, rtol=0.01, atol=0.01)  # the epsilons differ
    with pytest.raises(dn.DarknetError, match="its output is leaky_1"):
        net.forward("conv_0")


def test_region_scores_are_thresholded_and_suppressed(write_random_model):
    net = dn.readNetFromDarknet(*write_random_model("region"))
    net.setInput(np.random.default_rng(0).random((1, 3, 32, 32)))
    rows = net.forward("detection_out")
    assert rows.shape[1] == 8 and (rows[:, 5:] == 0).any() and (rows[:, 4] > 0).all()


def test_a_wrong_input_is_explained(net):
    with pytest.raises(dn.DarknetError, match="blobFromImage"):
        net.setInput(np.zeros((64, 64, 3)))
    with pytest.raises(dn.DarknetError, match="not a multiple of"):
        net.setInput(np.zeros((1, 3, 100, 100)))


@pytest.mark.skipif("OPENCV4" not in os.environ, reason="needs OPENCV4, a directory with OpenCV 4's cv2 in it")
def test_a_classification_model_gives_what_opencv_4_gives(shared, get_model_files):
    program = """
import cv2, sys
from cv2 import dnn
model = dnn.ClassificationModel(sys.argv[2], sys.argv[1])
model.setInputParams(1 / 255, (224, 224), swapRB=True, crop=True)
print(*model.classify(cv2.imread(sys.argv[3])))
"""
    files = [*map(str, get_model_files("tiny-darknet-imagenet")), str(shared / "images/dog.png")]
    command = [sys.executable, "-c", program, *files]
    expected = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": os.environ["OPENCV4"]}).split()
    model = dn.ClassificationModel(files[1], files[0])
    model.setInputParams(1 / 255, (224, 224), swapRB=True, crop=True)
    assert model.classify(cv2.imread(files[2])) == pytest.approx(list(map(float, expected)), abs=TOLERANCE)


def test_a_classification_model_gives_the_best_of_the_nets_output(write_random_model, demo_image):
    cfg, weights = write_random_model("classifier")
    net, image = dn.readNet("darknet", weights.read_bytes(), cfg.read_bytes()), cv2.imread(str(demo_image))
    net.setInput(cv2.dnn.blobFromImage(image, 1 / 255, (32, 32)))
    scores = net.forward().ravel()
    model = dn.ClassificationModel(net).setInputScale(1 / 255).setInputSize((32, 32))
    assert model.classify(image) == pytest.approx((scores.argmax(), scores.max()))


def test_a_detection_model_obeys_a_cfgs_letter_box(root, demo_image, tmp_path):
    cfg, weights = tmp_path / "a.cfg", root / "weights/demo.weights"
    cfg.write_text((root / "weights/demo.cfg").read_text().replace("[net]", "[net]\nletter_box=1"))
    image = cv2.copyMakeBorder(cv2.imread(str(demo_image)), 0, 0, 0, 100, cv2.BORDER_CONSTANT)
    expected = dn.load(cfg, weights).detect(image, 0.5)
    model = dn.DetectionModel(weights, cfg)
    model.setInputParams(1 / 255, (192, 192), swapRB=True)
    _, _, boxes = model.detect(image, 0.5, 0.45)
    assert len(boxes) == len(expected) > 0
    assert (
        compute_pairwise_iou(expected.xyxy, np.hstack((boxes[:, :2], boxes[:, :2] + boxes[:, 2:]))).max(1) > 0.9
    ).all()


def test_device_is_printed_once_and_a_missing_gpu_falls_back_to_cpu(root, capsys, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    net = dn.readNet(root / "weights/demo.cfg", root / "weights/demo.weights")
    net.setPreferableTarget(cv2.dnn.DNN_TARGET_CUDA_FP16)
    net.setInput(np.zeros((1, 3, 32, 32)))
    assert np.array_equal(net.forward(), net.forwardAndRetrieve([net.getLayerNames()[-1]])[0][0])
    assert capsys.readouterr().err == "Running on the CPU\n" and "going on without it" in caplog.text
    assert net.getFLOPS((2, 3, 192, 192)) == 2 * net.graph.flops


def test_a_names_file_beside_the_cfg_is_not_read(root, tmp_path):
    cfg = shutil.copy(root / "weights/demo.cfg", tmp_path)
    (tmp_path / "demo.names").write_bytes(b"Kreis\nQuadrat\nDreieck\nStern\nGr\xfcn\n")
    assert len(dn.readNet(root / "weights/demo.weights", cfg).getUnconnectedOutLayersNames()) == 3
    with pytest.raises(dn.DarknetError, match="needs its weights"):
        dn.readNet(cfg)


def test_an_overflow_is_an_error(net):
    net.setInput(np.full((1, 3, 32, 32), 3e38))
    with pytest.raises(dn.DarknetError, match="NaN or overflows"):
        net.forward()


def test_unsupported_method_raises_with_its_name(net):
    with pytest.raises(AttributeError, match="quantize is not supported; `darknet-py export"):
        net.quantize([], 0, 0)


def test_docs_list_every_unsupported_method(root):
    table = (root / "docs/migrating.md").read_text().partition("## What is refused")[2]
    assert [name for name in " ".join(UNSUPPORTED_METHODS).split() if f"{name}`" not in table] == []


def test_other_model_formats_are_passed_to_opencv(tmp_path):
    with pytest.raises(cv2.error):
        dn.readNet(tmp_path / "gone.onnx")


@pytest.mark.parametrize("nms_threshold", [0, 0.45])
def test_no_detections_give_three_empty_tuples_as_in_opencv(root, nms_threshold):
    model = dn.DetectionModel(root / "weights/demo.weights", root / "weights/demo.cfg")
    model.setInputParams(1 / 255, (192, 192))
    assert repr(model.detect(np.zeros((99, 99, 3), np.uint8), 0.5, nms_threshold)) == "((), (), ())"
