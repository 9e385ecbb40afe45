"""The replacement for the forks' darknet.py."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest

from darknet_py import DarknetError, darknet

DEBIAN_LIB = "/usr/lib/darknet/libdarknet.so"


@pytest.fixture
def loaded_network(root, tmp_path):
    (tmp_path / "my.data").write_text(f"classes=4\nnames={root / 'weights/demo.names'}")
    return darknet.load_network(str(root / "weights/demo.cfg"), tmp_path / "my.data", "demo")


def test_detect_image_gives_what_c_gave(shared, get_model_files, tmp_path):
    cfg, weights = get_model_files("yolov3-tiny")
    (tmp_path / "coco.data").write_text(f"classes=80\nnames={cfg.with_suffix('.names')}")
    network, names, _ = darknet.load_network(cfg, tmp_path / "coco.data", weights)
    image = darknet.load_image(bytes(shared / "images/dog.png"), 0, 0)
    objects = json.loads((shared / "expected/yolov3-tiny.json").read_text())[0]["objects"]
    expected = sorted(objects, key=lambda detection: detection["confidence"])
    for (name, score, box), c in zip(darknet.detect_image(network, names, image, 0.25), expected, strict=True):
        assert name == c["name"] and float(score) == pytest.approx(100 * c["confidence"], abs=0.1)
        assert box == pytest.approx(np.multiply(list(c["relative_coordinates"].values()), (768, 576) * 2), abs=0.5)


def test_the_usual_program_and_its_batch_form_agree(loaded_network, demo_image, capsys):
    network, names, colors = loaded_network
    size = darknet.network_width(network), darknet.network_height(network)
    rgb = cv2.resize(cv2.imread(str(demo_image))[..., ::-1], size)
    image = darknet.make_image(*size, 3)
    darknet.copy_image_from_bytes(image, rgb.tobytes())
    detections = darknet.detect_image(network, names, image)
    darknet.free_image(image)
    assert {name for name, _, _ in detections} == set(names) and all(isinstance(s, str) for _, s, _ in detections)
    darknet.print_detections(detections, coordinates=True)
    assert capsys.readouterr().out.startswith(f"\nObjects:\n{detections[0][0]}: {detections[0][1]}%    (left_x: ")

    floats = np.ascontiguousarray([np.zeros((3, *size)), rgb.transpose(2, 0, 1) / 255], np.float32)
    batch = darknet.IMAGE(*size, 3, floats.ctypes.data_as(darknet.POINTER(darknet.c_float)))
    _, pair = darknet.network_predict_batch(network, batch, 2, 2 * size[0], 2 * size[1], 0.5, 0.5, None, 0, 0)
    darknet.do_nms_obj(pair.dets, pair.num, len(names), 0.45)
    doubled = sorted(box for _, _, box in darknet.remove_negatives(pair.dets, names, pair.num))
    np.testing.assert_allclose(doubled, 2 * np.array(sorted(box for _, _, box in detections)), atol=0.01)

    assert darknet.draw_boxes(detections, rgb, colors) is rgb
    _, _, right, bottom = darknet.bbox2points(detections[-1][2])
    assert tuple(rgb[bottom, right]) == colors[detections[-1][0]]


def test_bytes_of_another_size_are_refused():
    with pytest.raises(DarknetError, match="got 5 bytes"):
        darknet.copy_image_from_bytes(darknet.make_image(4, 4, 3), bytes(5))


def test_the_form_until_2020_takes_meta_and_gives_bytes_and_fractions(loaded_network, demo_image, tmp_path):
    network, names, _ = loaded_network
    meta, image = darknet.load_meta(bytes(tmp_path / "my.data")), darknet.load_image(demo_image)
    old = darknet.detect_image(network, meta, image, thresh=0.25)
    assert [score for _, score, _ in old] == sorted((score for _, score, _ in old), reverse=True)
    renamed = darknet.decode_detection([(name.decode(), score, box) for name, score, box in old])
    assert sorted(renamed) == sorted(darknet.detect_image(network, names, image, 0.25)) != []
    assert darknet.detect(network, meta, bytes(demo_image), 0.25) == old


def test_pjreddie_detect_matches_libdarknet(debian, root, demo_image, tmp_path):
    """C runs in a child process: the calls of his `detect`, each with the types of darknet.h."""
    program = """
import ctypes as c, json, sys
lib = c.CDLL(sys.argv[1])
class Image(c.Structure): _fields_ = [(n, c.c_int) for n in "whc"] + [("data", c.c_void_p)]
class Det(c.Structure):
    _fields_ = [("box", c.c_float * 4), ("n", c.c_int), ("prob", c.POINTER(c.c_float)), ("mask", c.c_void_p),
                ("objectness", c.c_float), ("sort", c.c_int)]
lib.load_network.restype, lib.load_image_color.restype = c.c_void_p, Image
lib.get_network_boxes.restype = c.POINTER(Det)
cfg, weights, photo = (word.encode() for word in sys.argv[2:])
net, count = c.c_void_p(lib.load_network(cfg, weights, 0)), c.c_int()
image = lib.load_image_color(photo, 0, 0)
lib.network_predict_image(net, image)
dets = lib.get_network_boxes(net, image.w, image.h, c.c_float(0.01), c.c_float(0.5), None, 0, c.byref(count))
lib.do_nms_obj(dets, count, 4, c.c_float(0.45))
print(json.dumps([[d.prob[k], k, *d.box] for d in dets[: count.value] for k in range(4) if d.prob[k]]))
"""
    files = [root / "weights/demo.cfg", root / "weights/demo.weights", tmp_path / "photo.png"]
    cv2.imwrite(str(files[2]), cv2.imread(str(demo_image)))
    output = subprocess.check_output([sys.executable, "-c", program, DEBIAN_LIB, *files])
    meta = darknet.METADATA(4, [b"0", b"1", b"2", b"3"])
    detections = darknet.detect(darknet.load_net(bytes(files[0]), bytes(files[1]), 0), meta, files[2], 0.01)
    actual, expected = np.array([[score, int(name), *box] for name, score, box in detections]), json.loads(output)
    expected = np.array(sorted(expected, reverse=True))
    np.testing.assert_allclose(actual[:, :2], expected[:, :2], atol=1e-3)  # as agreed for scores
    np.testing.assert_allclose(actual[:, 2:], expected[:, 2:], atol=0.5)


@pytest.mark.parametrize("function_name", ["predict_image_letterbox", "network_predict", "predict_image"])
def test_the_low_level_calls_give_the_models_objects(loaded_network, demo_image, function_name):
    network, names, _ = loaded_network
    image, count = darknet.load_image(demo_image), darknet.c_int()
    letterboxed = darknet.letterbox_image(image, *darknet.network_dimensions(network)[:2])
    arguments = {"predict_image_letterbox": image, "network_predict": letterboxed.data, "predict_image": letterboxed}
    assert (
        len(getattr(darknet, function_name)(network, arguments[function_name])) == network.graph.layers[-1].shape.size
    )
    dets = darknet.get_network_boxes(network, image.w, image.h, 0.3, 0.5, None, 1, darknet.pointer(count), 1)
    darknet.do_nms_sort(dets, count.value, len(names), 0.45)
    rows = [dets[j] for j in range(count.value)]
    actual = [(p, k, *row.bbox) for row in rows for k, p in enumerate(row.prob) if p > 0]
    expected = network.detect(demo_image, 0.3, fitting="letterbox")
    table = np.column_stack((expected.confidence, expected.class_id, expected.xywh))
    np.testing.assert_allclose(sorted(actual, reverse=True), table, atol=1e-4)
    assert all(row.objectness >= max(row.prob) for row in rows) and type(rows[0].prob[0]) is float
    best = [detection for detection in darknet.remove_negatives_faster(dets, names, count.value) if detection[1]]
    assert best == darknet.remove_negatives(dets, names, count.value)


def test_detect_image_stretches_unless_the_cfg_has_letter_box(root, demo_image, tmp_path):
    cfg, weights = root / "weights/demo.cfg", root / "weights/demo.weights"
    (tmp_path / "a.cfg").write_text(cfg.read_text().replace("[net]", "[net]\nletter_box=1"))
    for path, fitting in (cfg, "stretch"), (tmp_path / "a.cfg", "letterbox"):
        network = darknet.load_net(path, weights)
        detections = darknet.detect_image(network, network.names, darknet.load_image(demo_image))
        expected = network.detect(demo_image, 0.5, fitting=fitting)
        boxes = expected.xywh * np.tile(expected.size, 2)
        np.testing.assert_allclose(sorted(box for _, _, box in detections), sorted(boxes.tolist()), atol=0.01)


def test_images_come_from_arrays_and_pointers(demo_image):
    bgr = cv2.imread(str(demo_image))
    copied = darknet.make_image(*bgr.shape[1::-1], 3)
    darknet.copy_image_from_bytes(copied, bgr.ctypes.data_as(darknet.c_char_p))
    darknet.rgbgr_image(copied)
    _, floats = darknet.array_to_image(bgr[..., ::-1])
    assert copied.data[: floats.size] == floats.tolist() == darknet.load_image(demo_image).data[: floats.size]
    assert floats[1] == np.float32(bgr[0, 1, 2]) / 255


def test_meta_without_names_uses_class_ids_or_raises(tmp_path):
    (tmp_path / "a.data").write_text("classes=2")
    assert darknet.load_meta(tmp_path / "a.data").names == [b"0", b"1"]
    (tmp_path / "a.data").write_text("train=list.txt")
    with pytest.raises(DarknetError, match="has no names entry"):
        darknet.load_meta(tmp_path / "a.data")


def test_classify_ranks_every_class(write_random_model, demo_image, tmp_path):
    network = darknet.load_net(*write_random_model("classifier"), 0)
    (tmp_path / "n.list").write_text("\n".join(network.names))
    (tmp_path / "c.data").write_text(f"classes={len(network.names)}\nlabels=n.list")
    ranked = darknet.classify(network, darknet.load_meta(tmp_path / "c.data"), darknet.load_image(demo_image))
    best = network.classify(demo_image, 1)[0]
    assert len(ranked) == len(network.names) and ranked[0][0] == best.name.encode()
    assert ranked[0][1] == pytest.approx(best.probability, abs=1e-5)


def test_perform_detect_caches_its_model(loaded_network, root, demo_image, tmp_path, monkeypatch):
    monkeypatch.setattr(darknet.detecting, "cached_model", dict.fromkeys(darknet.detecting.cached_model))
    files = root / "weights/demo.cfg", root / "weights/demo.weights", tmp_path / "my.data"
    result = darknet.performDetect(str(demo_image), 0.5, *files, makeImageOnly=True)
    assert {name for name, _, _ in result["detections"]} == set(darknet.altNames) == set(loaded_network[1])
    assert darknet.detect(darknet.netMain, darknet.metaMain, demo_image) == result["detections"]
    assert darknet.performDetect(str(demo_image), 0.5, showImage=False) == result["detections"]


def test_skipped_classes_are_left_out(loaded_network, demo_image):
    network, names, _ = loaded_network
    for change, expected in (darknet.add_skipped_class, names[1:]), (darknet.del_skipped_class, names):
        change(network, 0)
        assert {detection[0] for detection in darknet.detect_image(network, names, darknet.load_image(demo_image))} == {
            *expected
        }


def test_fast_suppression_keeps_the_lowest_of_boxes_that_cover_each_other():
    big, inside, apart = ("a", 1, (50, 50, 40, 40)), ("b", 1, (50, 50, 10, 10)), ("c", 1, (10, 10, 10, 10))
    assert darknet.non_max_suppression_fast([inside, apart, big], 0.5) == [big, apart]


def test_too_many_names_and_non_finite_outputs_raise(loaded_network, demo_image):
    network, names, _ = loaded_network
    image = darknet.load_image(demo_image)
    with pytest.raises(DarknetError, match="5 names were given, but the network has 4"):
        darknet.detect_image(network, ["background", *names], image)
    image.data[image.w * image.h // 2] = image.data[0] = float("inf")
    with pytest.raises(DarknetError, match="NaN or overflows"), np.errstate(invalid="ignore"):
        darknet.detect_image(network, names, image)


def test_missing_gpu_falls_back_to_cpu_and_prints_the_device(monkeypatch, caplog, capsys):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    darknet.set_gpu(0)
    assert darknet.load_net("demo", "demo").device == "cpu" and "there is no GPU 0" in caplog.text
    assert capsys.readouterr().err.startswith("Running on the CPU")


def test_no_frame_of_a_video_waits_for_the_compiler(loaded_network, demo_image, monkeypatch):
    """The fork's darknet_video.py calls cv2.waitKey(int(fps)), and 0 means for ever."""
    network, names, _ = loaded_network
    compiled = []
    monkeypatch.setattr(type(network.backend), "compile", lambda *arguments: compiled.append(arguments))
    monkeypatch.setattr(network.engine, "_compile_threshold_seconds", 0)
    image = darknet.load_image(demo_image)
    for _ in range(3):
        darknet.detect_image(network, names, image)
    assert not compiled


def test_a_networks_boxes_are_not_changed_by_another_networks_run(loaded_network, demo_image):
    network, other = loaded_network[0], darknet.load_net_custom("demo", "demo")
    darknet.predict_image(network, darknet.load_image(demo_image))
    before = darknet.get_network_boxes(network, 1, 1, 0.5, 0.5, None, 0, None, 0)
    darknet.predict_image(other, darknet.make_image(9, 9, 3))
    network.detect(np.zeros((9, 9, 3), np.uint8))
    after = darknet.get_network_boxes(network, 1, 1, 0.5, 0.5, None, 0, None, 0)
    assert len(before) and np.array_equal(before.boxes, after.boxes)


def test_a_script_for_hank_ais_wrapper_gets_the_network_alone(loaded_network, root, demo_image):
    network = darknet.load_network(str(root / "weights/demo.cfg"), "unused.data", "demo")
    assert (darknet.network_width(network), darknet.network_height(network)) == (192, 192)
    image, names = darknet.load_image(bytes(demo_image), 0, 0, 3), loaded_network[1]
    assert darknet.detect_image(network, names, image) == darknet.detect_image(loaded_network[0], names, image) != []
    darknet.predict_image(network, image)
    assert len(darknet.get_network_boxes(network, image.w, image.h, 0.5, 0.5, None, 0, None, 0)) > 0
    with pytest.raises(FileNotFoundError, match=r"unused\.data"):
        network, names, _ = network


def test_load_image_with_a_channel_count_resizes_and_converts_as_hank_ais_does(demo_image):
    image = darknet.load_image(demo_image, 40, 30, 1)
    resized = cv2.resize(cv2.imread(str(demo_image)), (40, 30), interpolation=cv2.INTER_LINEAR_EXACT)
    assert (image.w, image.h, image.c) == (40, 30, 1)
    np.testing.assert_allclose(image.data[:1200], cv2.cvtColor(resized, cv2.COLOR_BGR2GRAY).ravel() / 255, atol=1e-7)
    with pytest.raises(DarknetError, match="c=2"):
        darknet.load_image(demo_image, 0, 0, 2)
