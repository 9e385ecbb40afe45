"""A model from images to results."""

import copy
import ctypes
import json
import multiprocessing
import os
import pickle
import threading
import time

import cv2
import numpy as np
import pytest
import torch

import darknet_py as dn
from darknet_py.backends.eager import EagerRunner
from darknet_py.engine import Engine
from darknet_py.inference import weight_checksum
from darknet_py.inference.preprocess import preprocess_image
from darknet_py.ops.image_io import read_image

SCORE_TOLERANCE, PIXEL_TOLERANCE = 0.001, 0.5  # C prints six digits, and normalises with another epsilon
HEAD_TOLERANCE = 1e-4  # relative L2 between the engine and the plain network
PUBLISHED_MODELS = ["yolov3-tiny", "yolov4-tiny", "yolo-fastest-1.1", "yolo-fastest-1.1-xl", "yolo-fastest-voc"]
PUBLISHED_MODELS += ["yoloface-50k", "yoloface-500k-v2", "mobilenetv2-yolov3-nano-coco"]


@pytest.fixture
def model():
    return dn.load("demo")


@pytest.fixture(scope="module")
def demo_image(root):
    return root / "weights/demo.jpg"


def assert_same_detections(actual, expected):
    assert actual.class_id.tolist() == expected.class_id.tolist()
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.01)


@pytest.mark.parametrize("path", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PUBLISHED_MODELS)
def test_published_models_match_c_detections(name, path, get_model_files, shared):
    model = dn.load(*get_model_files(name), dialect="alexeyab")
    if path == "eager":
        model.backend.can_compile = lambda: False
    for frame in json.loads((shared / f"expected/{name}.json").read_text()):
        detections = model.detect(shared / frame["filename"])
        expected = sorted(frame["objects"], key=lambda record: -record["confidence"])
        assert detections.class_id.tolist() == [record["class_id"] for record in expected]
        np.testing.assert_allclose(
            detections.confidence, [record["confidence"] for record in expected], atol=SCORE_TOLERANCE
        )
        boxes = np.reshape([list(record["relative_coordinates"].values()) for record in expected], (-1, 4))
        assert (abs(detections.xywh - boxes) * (detections.size * 2) < PIXEL_TOLERANCE).all()
    source_image, _ = preprocess_image(read_image(shared / "images/dog.png"), model.graph.input, "stretch")
    batch = torch.from_numpy(source_image).permute(2, 0, 1)[None]
    for actual, reference in zip(model.predict(batch), model.network.requires_grad_(False)(batch), strict=True):
        assert (actual - reference).norm() <= HEAD_TOLERANCE * reference.norm()


def test_path_array_and_list_inputs_give_equal_detections(model, demo_image):
    source_image = read_image(demo_image)
    detections, mirrored = model.detect(demo_image), model.detect(source_image[:, ::-1])
    assert len(detections) and detections.size == source_image.shape[1::-1]
    for single_result, expected in zip(
        model.detect_batch([demo_image, source_image[:, ::-1]] * 4), [detections, mirrored] * 4, strict=True
    ):
        assert_same_detections(single_result, expected)


def test_an_unreadable_file_raises_after_earlier_results(model, demo_image, tmp_path):
    (tmp_path / "bad.jpg").write_text("not a picture")
    stream = model.detect_stream([demo_image, demo_image, tmp_path / "bad.jpg", demo_image])
    assert len(next(stream)) == len(next(stream)) > 0
    with pytest.raises(dn.DarknetError, match=r"bad\.jpg"):
        next(stream)


def test_an_iterator_is_not_prefetched(model, demo_image):
    requested_indices = []
    stream = model.detect_stream(requested_indices.append(index) or demo_image for index in range(9))
    next(stream)
    assert requested_indices == [0]


def test_an_iterator_may_refill_one_array(model, demo_image):
    source_image = read_image(demo_image)
    images, buffer = [source_image, source_image[::-1], source_image[:, ::-1]], source_image.copy()
    refilled = (np.copyto(buffer, image) or buffer for image in images)
    for detections, image in zip(model.detect_stream(refilled, batch=3), images, strict=True):
        assert_same_detections(detections, model.detect(image))


def test_classes_are_selected_by_name_or_id(model, demo_image):
    detections = model.detect(demo_image)
    first = next(iter(detections))
    for class_filter in first.name, [first.class_id], detections.class_id[0]:
        assert_same_detections(
            model.detect(demo_image, classes=class_filter), detections[detections.class_id == first.class_id]
        )
    with pytest.raises(dn.DarknetError, match=f"did you mean {first.name}"):
        model.detect(demo_image, classes=[first.name + "s"])


@pytest.mark.parametrize("options", [{"thresh": 25}, {"nms": -1}, {"thresh": float("nan")}, {"fitting": "pad"}])
def test_a_bad_option_is_named(model, demo_image, options):
    with pytest.raises(dn.DarknetError, match=next(iter(options))):
        model.detect(demo_image, **options)


def test_the_wrong_call_says_which_to_use(model, demo_image):
    with pytest.raises(dn.DarknetError, match="use detect"):
        model.classify(demo_image)
    with pytest.raises(dn.DarknetError, match=r"pass \[image\]"):
        model.detect_batch(str(demo_image))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cause", ["a NaN weight", "a box overflows", "a layer overflows"])
def test_non_finite_output_raises(model, demo_image, cause):
    head = model.graph.detectors[0]
    with torch.no_grad():
        if cause == "a NaN weight":
            model.network.layers[0].weights[0, 0, 0, 0] = float("nan")
        elif cause == "a box overflows":
            biases = model.network.layers[head.inputs[0]].biases.view(head.boxes_per_cell, -1)
            biases[:, 2], biases[:, 4:] = 1000, 20
        else:
            model.network.layers[0].weights.mul_(1e30)
            model.network.layers[head.inputs[0]].weights.mul_(1e30)
    with pytest.raises(dn.DarknetError, match="NaN"):
        model.detect(demo_image)


def test_per_class_thresholds(model, demo_image):
    detections = model.detect(demo_image, 0.01)
    first = next(iter(detections))
    expected = detections[detections.class_id != first.class_id]
    assert 0 < len(expected) < len(detections)
    assert_same_detections(model.detect(demo_image, {first.name: 1, None: 0.01}), expected)
    assert_same_detections(model.detect(demo_image, {first.class_id: 1}), expected[expected.confidence > 0.25])


def test_agnostic_nms_keeps_one_class_of_a_box(model, demo_image):
    unsuppressed = model.detect(demo_image, 0.0001, nms=0)
    boxes = np.hstack((unsuppressed.xyxy[:, :2], unsuppressed.xyxy[:, 2:] - unsuppressed.xyxy[:, :2])).astype(float)
    expected = unsuppressed[cv2.dnn.NMSBoxes(boxes, unsuppressed.confidence, 0, 0.45)]
    assert len(expected) < len(model.detect(demo_image, 0.0001))
    assert_same_detections(model.detect(demo_image, 0.0001, agnostic=True), expected)


def test_postprocess_matches_detect(model, demo_image):
    size = model.graph.input.width, model.graph.input.height
    images = [cv2.resize(image, size) for image in (read_image(demo_image), read_image(demo_image)[::-1])]
    batch = torch.from_numpy(np.stack(images)).flip(3).permute(0, 3, 1, 2) / 255
    for detections, image in zip(model.postprocess(model.network(batch)), images, strict=True):
        assert len(detections)
        assert_same_detections(detections, model.detect(image))
    with pytest.raises(dn.DarknetError, match=r"size=\(width, height\)"):
        model.postprocess(model.network(batch[:, :, :96, :64]))


@pytest.mark.parametrize(
    "function", [dn.Model.detect, dn.Model.detect_batch, dn.detect_sources, dn.detect_tiled, dn.evaluate]
)
def test_an_unknown_option_names_the_function_that_was_called(function, model, demo_image):
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\) got an unexpected keyword argument 'conf'"):
        function(model, demo_image, conf=0.5)


def test_reading_weights_does_not_invalidate_the_checksum_cache(model, demo_image, monkeypatch):
    assert model.network.layers[0].weights.sum().isfinite()
    model.detect(demo_image)
    monkeypatch.setattr(
        weight_checksum, "_get_checksum_coefficients", lambda *_: pytest.fail("the weights were read again")
    )
    model.detect(demo_image)


def scale_through_data(weights):
    weights.data.mul_(0.5)


def transpose_in_place(weights):
    weights.data = weights.data.transpose(2, 3)


def swap_red_and_blue(weights):
    weights.data = weights.data.flip(1)


def scale_through_numpy(weights):
    weights.detach().numpy()[0, 0, 0, 0] += 0.5


@pytest.mark.parametrize("edit", [swap_red_and_blue, scale_through_numpy, scale_through_data, transpose_in_place])
def test_changed_weights_reach_the_next_result(model, edit):
    batch = torch.rand(1, *model.graph.input)
    engine, before = model.engine, model.predict(batch)[0]
    weights = model.network.layers[0].weights
    assert model.engine is engine
    edit(weights)
    after, reference = model.predict(batch)[0], model.network(batch)[0]
    assert (after - reference).norm() <= HEAD_TOLERANCE * reference.norm() < (before - reference).norm()


@pytest.mark.parametrize("view", [lambda weights: weights.detach().numpy(), lambda weights: weights.data[:4]])
def test_a_view_that_was_taken_earlier_can_change_the_weights_again_and_again(model, view):
    batch, weight_view = torch.rand(1, *model.graph.input), view(model.network.layers[0].weights)
    for _ in range(2):
        before = model.predict(batch)[0]
        weight_view *= 0.5
        after, reference = model.predict(batch)[0], model.network(batch)[0]
        assert (after - reference).norm() <= HEAD_TOLERANCE * reference.norm() < (before - reference).norm()


def test_a_model_in_use_can_be_copied_and_pickled(model, demo_image):
    model.engine.compile()
    detections = model.detect(demo_image)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same_detections(other.detect(demo_image), detections)


def test_a_classifier_ranks_its_classes(write_random_model, demo_image):
    model = dn.load(*write_random_model("classifier"))
    (scores,) = model.classify_stream([demo_image])
    assert [prediction.probability for prediction in model.classify(demo_image, top=2)] == sorted(scores.tolist())[
        :-3:-1
    ]


@pytest.mark.parametrize("part", ["conv", "norm"])
def test_a_network_that_no_longer_fits_its_cfg_is_refused(model, demo_image, tmp_path, part):
    setattr(model.network.layers[0], part, torch.nn.Conv2d(3, 99, 3) if part == "conv" else torch.nn.Identity())
    for use in lambda: model.detect(demo_image), lambda: model.save_weights(tmp_path / "x.weights"):
        with pytest.raises(dn.DarknetError, match=r"gives layer 0 .* edit the cfg"):
            use()


def test_the_network_takes_its_input_by_name(model):
    batch = torch.rand(1, *model.graph.input)
    torch.testing.assert_close(model.network(x=batch), model.network(batch))


def test_a_batch_is_split_after_an_out_of_memory_error(model, demo_image, monkeypatch):
    model.backend.can_compile = lambda: False
    images = [np.roll(read_image(demo_image), 9 * index, 1) for index in range(7)]
    batch, run, attempted_sizes, max_batch = torch.rand(5, *model.graph.input), EagerRunner.__call__, [], [2]
    expected, heads = model.detect_batch(images), model.predict(batch)

    def run_with_memory_limit(runner, images):
        attempted_sizes.append(len(images))
        if len(images) > max_batch[0]:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(runner, images)

    monkeypatch.setattr(EagerRunner, "__call__", run_with_memory_limit)
    torch.testing.assert_close(model.predict(batch), heads, rtol=HEAD_TOLERANCE, atol=HEAD_TOLERANCE)
    for detections, single_result in zip(model.detect_batch(images), expected, strict=True):
        assert_same_detections(detections, single_result)
    assert attempted_sizes == [5, 2, 2, 1, 2, 2, 2, 1]
    max_batch[0] = 0
    with pytest.raises(torch.OutOfMemoryError):
        model.detect_batch(images)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_forked_while_a_thread_detects_can_detect(model, demo_image, monkeypatch):
    expected, run, running = len(model.detect(demo_image)), Engine._run_pass, threading.Event()
    monkeypatch.setattr(Engine, "_run_pass", lambda *arguments: running.set() or time.sleep(0.1) or run(*arguments))
    thread = threading.Thread(target=model.detect, args=(demo_image,))
    thread.start()
    assert running.wait(20)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(len(model.detect(demo_image))))
    child.start()
    child.join(20)
    child.kill()
    thread.join()
    assert child.exitcode == expected


def test_a_write_that_was_under_way_during_a_call_is_noticed_when_it_ends():
    layer = torch.nn.Linear(4, 4)
    values = (ctypes.c_float * 16).from_address(layer.weight.data_ptr())  # as a running kernel holds them
    before = weight_checksum.compute_weight_checksums(layer)
    values[0] += 1
    torch.autograd.graph.increment_version(layer.weight)
    assert weight_checksum.compute_weight_checksums(layer) != before
