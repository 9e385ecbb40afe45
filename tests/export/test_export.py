"""ONNX exports, run in ONNX Runtime, in OpenCV and as an `OnnxModel`."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch

import darknet_py as dn
from darknet_py.data.synthetic import write_scenes
from darknet_py.inference.preprocess import preprocess_image
from darknet_py.layers.base import Shape

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
from darknet_py.export.pre_post_process import add_preprocessing  # noqa: E402

slow = pytest.mark.slow  # torch's exporter takes seconds for the smallest network
TOLERANCE = 1e-4  # float32 sums in another order give about 1e-6


def assert_same_detections(actual, expected, pixel_tolerance=0.01):
    assert len(expected) and actual.class_id.tolist() == expected.class_id.tolist()
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=pixel_tolerance)


@slow
def test_the_default_export_runs_in_onnx_runtime_opencv_and_the_cli(cli, root, demo_image):
    assert cli("export", "demo").status == 0 and os.listdir() == ["demo.onnx"]
    session, model = onnxruntime.InferenceSession("demo.onnx"), dn.load("demo")
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == model.names
    with open("demo.onnx", "rb") as file:
        assert bytes(root) not in file.read()
    # OpenCV 4 reads no graph that computes its shapes.
    assert not {"Shape", "Range", "Unsqueeze"} & {node.op_type for node in onnx.load("demo.onnx").graph.node}
    source_image = cv2.resize(cv2.imread(str(demo_image)), (model.graph.net.width, model.graph.net.height))
    blob = cv2.dnn.blobFromImages([source_image * 0, source_image, source_image], 1 / 255, swapRB=True)
    net = cv2.dnn.readNetFromONNX("demo.onnx")
    net.setInput(blob)
    actual = model.detect(source_image, nms=0)
    for boxes, scores in session.run(["boxes", "scores"], {"images": blob}), net.forward(["boxes", "scores"]):
        prediction_indices, class_ids = (scores[2] > 0.25).nonzero()
        reference_rows = np.column_stack((actual.xywh, actual.class_id, actual.confidence))
        exported_rows = np.column_stack(
            (boxes[2, prediction_indices], class_ids, scores[2, prediction_indices, class_ids])
        )
        assert len(reference_rows) == len(exported_rows) > 0
        assert np.abs(reference_rows[:, None] - exported_rows).max(2).min(1).max() < TOLERANCE

    exported = dn.load("demo.onnx")
    assert_same_detections(exported.detect_batch([source_image, demo_image])[1], model.detect(demo_image))
    data = write_scenes("scenes", 20)
    scores = [
        json.loads(cli("detector", "map", data, model_name, "--json").out)["map"]
        for model_name in ("demo", "demo.onnx")
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4) and scores[0] > 0.9
    assert next(iter(actual)).name in cli("detect", "demo.onnx", demo_image).out
    assert json.loads(cli("bench", "demo.onnx", "--runs", 1, "--json").out)["engine"] == "ONNX Runtime"
    assert "size cannot be chosen" in cli("detect", "demo.onnx", demo_image, "--size", 64).err
    with pytest.raises(dn.DarknetError, match=r"needs the \.cfg and \.weights"):
        exported.save_weights("x.weights")


@slow
def test_built_in_preprocessing_and_nms_match_detect(demo_image, tmp_path, caplog):
    model, path = dn.load("demo", fitting="letterbox"), tmp_path / "whole.onnx"
    dn.export_onnx(model, path, nms=0.9, thresh=0.01, preprocess=True)
    session = onnxruntime.InferenceSession(path)
    for source_image in cv2.imread(str(demo_image)), cv2.imread(str(demo_image))[:, :150].copy():
        xyxy, confidence, class_id, _ = session.run(None, {"bgr": source_image})
        expected = model.detect(source_image, 0.01, 0.9)
        assert_same_detections(dn.Detections(xyxy, confidence, class_id, model.names, expected.size), expected)
        assert_same_detections(dn.load(path).detect(source_image, 0.01), expected)
        assert len(dn.load(path).detect(source_image, 0.01, 0.3)) < len(expected)
    assert len(dn.load(path).detect(np.zeros((9, 9, 3), np.uint8), 0.9)) == 0
    assert "built-in" not in caplog.text
    dn.load(path).detect(demo_image, 0.005)
    assert "built-in thresh=0.01" in caplog.text
    with pytest.raises(dn.DarknetError, match="letterbox built in"):
        dn.load(path).detect(demo_image, fitting="stretch")


@slow
@pytest.mark.parametrize("fitting", ["letterbox", "stretch"])
def test_built_in_preprocessing_and_nms_run_in_opencv_5_and_leave_no_unused_constant(fitting, demo_image, tmp_path):
    model, path = dn.load("demo", fitting=fitting), tmp_path / "ready.onnx"
    dn.export_onnx(model, path, nms=0.45, preprocess=True)
    graph = onnx.load(path).graph
    constants = {tensor.name for tensor in graph.initializer}
    constants |= {node.output[0] for node in graph.node if node.op_type == "Constant"}
    assert constants <= {name for node in graph.node for name in node.input}
    net, image = cv2.dnn.readNetFromONNX(str(path)), cv2.imread(str(demo_image))
    net.setInput(image)
    expected = model.detect(image)
    assert_same_detections(
        dn.Detections(*net.forward(["xyxy", "confidence", "class_id"]), model.names, expected.size), expected
    )
    net.setInput(0 * image)
    assert net.forward("xyxy").shape == (0, 4)


@slow
@pytest.mark.skipif("OPENCV4" not in os.environ, reason="needs OPENCV4, a directory with OpenCV 4's cv2 in it")
def test_the_manuals_first_export_runs_in_opencv_4(cli, root, demo_image):
    page = (root / "docs/exporting.md").read_text()
    command, program = (page.split(f"```{language}\n")[1].split("```")[0] for language in ("sh", "python"))
    assert cli(*command.split()[1:]).status == 0
    shutil.copy(demo_image, "photo.jpg")
    program += "assert cv2.__version__[0] == '4'; import numpy; numpy.savez('out.npz', boxes, scores)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": os.environ["OPENCV4"]}, check=True)
    blob = cv2.dnn.blobFromImage(cv2.imread("photo.jpg"), 1 / 255, (256, 192), swapRB=True)
    expected = onnxruntime.InferenceSession("demo.onnx").run(["boxes", "scores"], {"images": blob})
    for actual, reference in zip(np.load("out.npz").values(), expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=TOLERANCE)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("fitting", ["letterbox", "stretch", "crop"])
def test_built_in_preprocessing_matches_preprocess_image(fitting, channels):
    text = '<ir_version: 9, opset_import: ["" : 18]>'
    text += "nothing (float[1, c, h, w] images) => (float[1, c, h, w] y) {y = Identity(images)}"
    proto, shape = onnx.parser.parse_model(text), Shape(channels, 21, 16)
    add_preprocessing(proto, shape, fitting)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for size in (40, 23), (9, 50), (1, 70), (21, 16):
        source_image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
        expected = preprocess_image(source_image, shape, fitting)[0].transpose(2, 0, 1)
        gray_level = 1.01 / 255  # OpenCV converts to grey in integers
        np.testing.assert_allclose(
            session.run(None, {"bgr": source_image})[0][0], expected, atol=1e-5 if channels == 3 else gray_level
        )


@slow
def test_fp16_with_nms_takes_batches_and_says_that_diou_is_lost(root, demo_image, tmp_path, caplog):
    (cfg := tmp_path / "diou.cfg").write_text((root / "weights/demo.cfg").read_text() + "nms_kind=diounms\n")
    model, path = dn.load(cfg, root / "weights/demo.weights"), tmp_path / "half.onnx"
    dn.export_onnx(model, path, nms=0.45, precision="fp16")
    assert "DIoU" in caplog.text and path.stat().st_size < 2.5 * model.graph.parameters
    actual, expected = dn.load(path).detect(demo_image), model.detect(demo_image)
    assert_same_detections(
        actual[np.argsort(actual.xyxy[:, 0])], expected[np.argsort(expected.xyxy[:, 0])], pixel_tolerance=0.5
    )
    image = preprocess_image(cv2.imread(str(demo_image)), model.graph.input, model.fitting)[0].transpose(2, 0, 1)
    (image_indices,) = onnxruntime.InferenceSession(path).run(["image"], {"images": np.stack((0 * image, image))})
    assert image_indices.tolist() == [1] * len(expected)


@slow
def test_int8_is_smaller_and_is_scored_on_images_that_did_not_calibrate_it(cli):
    data = write_scenes("scenes", 40)
    data.write_text(data.read_text().replace("scenes.valid.txt", "scenes.train.txt"))
    result = json.loads(cli("export", "demo", "--precision", "int8", "--data", data, "--json").out)
    assert result["images"] == 24 and result["after"] > result["before"] - 0.02 > 0.9
    assert result["bytes"] < 2 * dn.load("demo").graph.parameters


@slow
def test_int8_takes_the_max_pool_of_stride_1_that_tiny_yolos_have(write_random_model, demo_image, tmp_path):
    model, source_image = dn.load(*write_random_model("yolov3")), cv2.imread(str(demo_image))
    noise = np.random.default_rng(0).integers(0, 256, (4, 32, 64, 3), np.uint8)
    assert dn.export_onnx(model, tmp_path / "x.onnx", precision="int8", calibration=[source_image, *noise]) < 0.1


@slow
@pytest.mark.parametrize(("name", "nms"), [("region-tree", 0.45), ("gaussian", 0.45), ("detection", None)])
def test_other_head_types_match_detect(write_random_model, demo_image, tmp_path, name, nms):
    model, path = dn.load(*write_random_model(name)), tmp_path / "x.onnx"
    dn.export_onnx(model, path, nms=nms, thresh=0.001)
    actual, expected = dn.load(path).detect(demo_image, 0.001), model.detect(demo_image, 0.001)
    assert len(actual) == len(expected) > 0
    np.testing.assert_allclose(np.sort(actual.xyxy, 0), np.sort(expected.xyxy, 0), atol=0.05)


@slow
def test_raw_outputs_are_those_of_predict(write_random_model, tmp_path):
    model, batch = dn.load(*write_random_model("yolov3")), torch.rand(3, 3, 32, 64)
    dn.export_onnx(model, tmp_path / "raw.onnx", raw=True, batch=3)
    session = onnxruntime.InferenceSession(tmp_path / "raw.onnx")
    assert session.get_inputs()[0].shape == [3, 3, 32, 64]
    for actual, expected in zip(session.run(None, {"images": batch.numpy()}), model.predict(batch), strict=True):
        np.testing.assert_allclose(actual, expected, atol=TOLERANCE)
    with pytest.raises(dn.DarknetError, match="without --raw"):
        dn.load(tmp_path / "raw.onnx")


@slow
def test_a_classifier_is_exported_unless_it_fails_its_check(write_random_model, demo_image, tmp_path, monkeypatch):
    model = dn.load(*write_random_model("classifier"))
    dn.export_onnx(model, tmp_path / "good.onnx", preprocess=True)
    actual, expected = (
        next(predictor.classify_stream([demo_image])) for predictor in (dn.load(tmp_path / "good.onnx"), model)
    )
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE)
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *argv: [output + 0.01 for output in run(*argv)])
    with pytest.raises(dn.DarknetError, match="other numbers"):
        dn.export_onnx(model, tmp_path / "out/x.onnx")
    assert not list(tmp_path.glob("out/*"))


@slow
def test_an_overflow_is_reported_as_a_network_error(write_random_model, tmp_path):
    model = dn.load(*write_random_model("yolov3"))
    model.network.layers[0].weights.data *= 1e6
    with pytest.raises(dn.DarknetError, match="overflows"):
        dn.export_onnx(model, tmp_path / "x.onnx")


def test_an_export_of_the_first_release_loads(root, write_random_model, demo_image):
    """The file is what 0.1.0 exported of this case, with the same seeded weights."""
    exported, model = dn.load(root / "tests/export/yolov3-0.1.0.onnx"), dn.load(*write_random_model("yolov3"))
    exported = pickle.loads(pickle.dumps(exported))
    assert (exported.names, exported.fitting) == (model.names, model.fitting)
    actual, expected = exported.detect(demo_image, nms=0), model.detect(demo_image, nms=0)
    assert len(actual) == len(expected) > 0
    np.testing.assert_allclose(np.sort(actual.xyxy, 0), np.sort(expected.xyxy, 0), atol=0.05)


def test_an_export_of_release_0_2_0_with_built_in_nms_loads(root, write_random_model, demo_image):
    """The file is what 0.2.0 exported of this case, with the same seeded weights, `--fitting letterbox` and `--nms`."""
    exported = dn.load(root / "tests/export/yolov3-0.2.0.onnx")
    model = dn.load(*write_random_model("yolov3"), fitting="letterbox")
    assert (exported.names, exported.fitting, exported.info.input) == (model.names, "letterbox", model.info.input)
    for classes in None, [int(model.detect(demo_image).class_id[0])]:
        actual, expected = exported.detect(demo_image, classes=classes), model.detect(demo_image, classes=classes)
        assert len(actual) == len(expected) > 0
        np.testing.assert_allclose(np.sort(actual.xyxy, 0), np.sort(expected.xyxy, 0), atol=0.05)


def test_an_export_is_a_predictor_without_a_graph_or_network(root, cli):
    path = root / "tests/export/yolov3-0.2.0.onnx"
    exported = dn.load(path)
    assert isinstance(exported, dn.Predictor) and not isinstance(exported, dn.Model)
    assert not any(hasattr(exported, name) for name in ("graph", "network", "save_weights", "misspelled"))
    assert (exported.device, exported.batch_size) == ("cpu", 1)
    assert "needs the .cfg and .weights" in cli("export", path).err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--out", "m.tflite"], "does not end in .onnx"),
        (["--out", "notes.onnx"], "not an ONNX file"),
        (["--precision", "int8"], "--data"),
        (["--preprocess"], "add --nms"),
        (["--raw", "--nms"], "decoded boxes"),
    ],
)
def test_invalid_export_options_fail_without_overwriting(cli, tmp_path, argv, message):
    (tmp_path / "notes.onnx").write_text("mine")
    assert message in cli("export", "demo", *argv).err
    assert os.listdir() == ["notes.onnx"] and (tmp_path / "notes.onnx").read_text() == "mine"
    assert "cannot be read as ONNX" in cli("bench", "notes.onnx").err


def test_a_failure_of_torchs_exporter_is_one_line(cli, monkeypatch):
    def fail(*_, **__):
        raise torch.onnx.OnnxExporterError("a page of advice") from AttributeError("no dtype")

    monkeypatch.setattr(torch.onnx, "export", fail)
    assert "cannot be exported by torch" in cli("export", "demo").err and not os.listdir()


def test_export_never_replaces_the_weights(cli, write_random_model):
    cfg, weights = write_random_model("classifier")
    assert "is an input" in cli("export", cfg, weights, "--out", weights).err


def test_the_runtime_is_loaded_with_its_telemetry_off():
    script = """
import os, sys
class Watch:
    def find_spec(self, name, *_):
        if name == "onnxruntime.capi":
            sys.exit(os.environ.get("ORT_DISABLE_TELEMETRY") != "1")
sys.meta_path.insert(0, Watch())
del os.environ["ORT_DISABLE_TELEMETRY"]
from darknet_py.export.runtime import import_runtime
import_runtime()
sys.exit(2)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
