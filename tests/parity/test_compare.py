"""The comparison itself: that it fails where it should, and explains a library that cannot be used."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from unittest import mock

import c_jobs
import numpy as np
import pytest

from darknet_py import DarknetError, compare, load, read_cfg
from darknet_py.backends import select_backend
from darknet_py.comparison import library as library_module
from darknet_py.comparison.library import CLibrary
from darknet_py.engine import Engine
from darknet_py.layers.convolutional import Convolutional
from darknet_py.layers.heads.yolo import Yolo
from darknet_py.layers.upsample import Upsample
from darknet_py.model import Model
from darknet_py.training import optimizer
from darknet_py.weights.init import generate_random_weights


@pytest.fixture
def cfg(root):
    return root / "tests/cases/yolov3.cfg"


def patch_result(monkeypatch, owner, name, transform):
    """Pass a function's result, and its first argument, through `transform`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: transform(original(*a, **k), a[0]))


def get_divergence(report):
    assert not report.ok
    return report.divergence.row.layer, report.divergence.quantity


def test_command_reports_each_layer_and_both_implementations_detections(cli, debian, root):
    status, out, _ = cli("compare", "demo", "--image", root / "weights/demo.jpg", "--train")
    assert status == 0
    assert out.splitlines()[-1].startswith("SAME as C Darknet")
    assert all(token in out for token in ("accumulated", "own", "gradients", "C's box", "circle"))


def test_command_names_the_wrong_layer_and_exits_1(cli, debian, cfg, monkeypatch):
    patch_result(monkeypatch, Convolutional, "forward", lambda x, layer: x * 1.001 if layer.index == 2 else x)
    status, out, _ = cli("compare", cfg, "--json")
    record = json.loads(out)
    assert (status, record["ok"], record["divergence"]) == (1, False, {"layer": 2, "quantity": "own"})
    errors = {row["layer"]: row["errors"] for row in record["layers"]}
    assert [layer for layer in errors if errors[layer]["own"] > 1e-4] == [2]
    assert errors[3]["accumulated"] > 1e-4


def test_nan_and_wrong_shapes_diverge(pjreddie, cfg, monkeypatch):
    for change in (lambda x: x * np.nan, lambda x: x[:, :1]):
        with monkeypatch.context() as patch:
            patch_result(patch, Yolo, "forward", lambda x, _, change=change: change(x))
            report = compare(cfg, lib=pjreddie)
        assert (report.divergence.row.section, report.ok) == ("yolo", False)
        assert "first to diverge" in str(report)
        json.dumps(report.to_dict(), allow_nan=False)


def test_a_wrong_engine_diverges(pjreddie, cfg, monkeypatch):
    patch_result(
        monkeypatch, Engine, "run_eager", lambda head_outputs, _: [head_output * 1.001 for head_output in head_outputs]
    )
    assert get_divergence(compare(cfg, lib=pjreddie))[1] == "engine"


@pytest.mark.parametrize("error_type", ["shift", "drop", "score"])
def test_wrong_objects_fail_though_the_layers_agree(error_type, pjreddie, cfg, monkeypatch):
    def change(detections, _):
        if error_type == "shift":
            detections.xyxy[0] += 0.7
        if error_type == "score":
            detections.confidence[0] += 0.002
        return detections[1:] if error_type == "drop" else detections

    patch_result(monkeypatch, Model, "detect", change)
    report = compare(cfg, lib=pjreddie)
    assert (report.ok, report.divergence) == (False, None)
    assert str(report).count("<- differs") == 1


def test_a_wrong_training_rule_diverges_at_its_head(pjreddie, cfg, monkeypatch):
    patch_result(monkeypatch, Yolo, "compute_delta", lambda result, _: result._replace(delta=result.delta * 1.0001))
    report = compare(cfg, lib=pjreddie, train=True)
    assert (report.divergence.row.section, report.divergence.quantity) == ("yolo", "rule")


def test_a_wrong_backward_pass_diverges_at_the_layer_that_it_reaches(pjreddie, cfg, monkeypatch):
    patch_result(monkeypatch, Upsample, "forward", lambda x, _: x + 0.01 * (x - x.detach()))
    report = compare(cfg, lib=pjreddie, train=True)
    (upsample,) = [row.layer for row in report.training if row.section == "upsample"]
    assert get_divergence(report) == (upsample - 1, "delta")


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_update_diverges(factor, pjreddie, cfg, monkeypatch):
    patch_result(monkeypatch, optimizer, "compute_learning_rate", lambda learning_rate, _: learning_rate * factor)
    assert get_divergence(compare(cfg, lib=pjreddie, train=True))[1] == "update"


def test_files_as_windows_saves_them_reach_c(pjreddie, root, tmp_path):
    directory = tmp_path / "my models é"
    shutil.copytree(root / "tests/cases", directory)
    cfg = directory / "region-tree.cfg"
    cfg.write_text(cfg.read_text().replace("[region]", "[region] # head"), "utf-8-sig", newline="\r\n")
    report = compare(cfg, lib=pjreddie)
    assert report.ok and "byte order mark" in report.verdict and "comment after a heading" in report.verdict


def test_a_trained_models_boxes_are_compared_though_it_finds_little(pjreddie, get_model_files):
    cfg, weights = get_model_files("yolov3-tiny")
    report = compare(cfg, weights, lib=pjreddie, size=128)
    assert report.ok and 0 < max(pair.c.score for pair in report.results) < 0.25
    report = compare(cfg, weights, np.zeros((9, 9, 3), np.uint8), lib=pjreddie, size=128)
    assert "boxes and NMS were not compared" in report.verdict


def test_a_dialect_is_not_offered_for_keys_that_c_lacks(pjreddie, get_model_files):
    verdict = compare(*get_model_files("yolov4-tiny"), lib=pjreddie, size=64).verdict
    assert verdict.startswith("NOT VERIFIED") and "--dialect" not in verdict


def test_last_row_resize_bug_is_corrected(pjreddie, root):
    image = np.random.default_rng(0).integers(256, size=(240, 240, 3), dtype=np.uint8)
    report = compare(root / "tests/cases/classifier.cfg", image=image, lib=pjreddie, size=416)
    assert report.ok
    assert (
        "resizing blackens the last row at this height",
        "used our row",
        (-1,),
        False,
    ) in report.corrections
    uncorrected = compare(root / "tests/cases/classifier.cfg", None, image, lib=pjreddie, size=416, corrected=False)
    assert get_divergence(uncorrected) == (-1, "own")


@pytest.mark.parametrize("name", ["attention", "activations-fork", "yolo-new-coords"])
def test_a_cfg_of_the_other_fork_asks_for_that_fork(name, cli, debian, root):
    status, out, err = cli("compare", root / f"tests/cases/{name}.cfg")
    assert status == 2
    assert re.search("follows the alexeyab fork .* name a build of that fork", (out or err).splitlines()[-1])
    assert "SAME" not in out


def test_the_scores_are_those_of_detect_whichever_fork_c_is(pjreddie, demo_image, tmp_path):
    """These weights have the other fork's header, so `detect` stretches images where Debian's C would not."""
    demo = load("demo", dialect="alexeyab")
    demo.save_weights(weights := tmp_path / "fork.weights")
    expected, letterboxed = (load(demo.graph.path, weights).detect(demo_image), load("demo").detect(demo_image))
    assert abs(expected.confidence[:4] - letterboxed.confidence[:4]).max() > 0.01
    report = compare(demo.graph.path, weights, demo_image, lib=pjreddie)
    assert report.ok
    assert [pair.c.score for pair in report.results] == pytest.approx(expected.confidence, abs=1e-5)
    assert "C was made to stretch images, as `detect` does" in report.verdict


def test_the_other_forks_training_rules_are_not_verified(pjreddie, cfg):
    report = compare(cfg, lib=pjreddie, dialect="alexeyab", train=True)
    assert not report.ok
    assert report.verdict.startswith("NOT VERIFIED: the model follows the alexeyab fork")


@pytest.mark.parametrize("cause", ["no kernels", "a failure"])
def test_there_is_no_compiled_column_unless_kernels_ran(cause, pjreddie, cfg, monkeypatch):
    backend = type(select_backend("auto"))
    if cause == "no kernels":
        monkeypatch.setattr(backend, "can_compile", lambda *_: False)
    else:
        monkeypatch.setattr(backend, "compile", mock.Mock(side_effect=MemoryError))
    report = compare(cfg, lib=pjreddie)
    assert report.ok
    assert report.worst("engine") < 1e-5
    assert "compiled" not in str(report)


def test_yolov1_scores_above_one_are_compared(pjreddie, root):
    """Its scores are linear, so the best few of seeded weights may all lie above 1."""
    cfg = root / "tests/cases/detection.cfg"
    graph = read_cfg(cfg)
    layer_weights = generate_random_weights(graph)
    layer_weights[graph.find_class_layer(graph.heads[0]).index]["biases"] += 3
    with mock.patch("darknet_py.comparison.run.generate_synthetic_weights", return_value=layer_weights):
        report = compare(cfg, lib=pjreddie)
    assert report.ok
    assert min(pair.c.score for pair in report.results) > 1


def test_moved_boxes_with_equal_scores_are_no_tie(pjreddie, demo_image, monkeypatch):
    patch_result(monkeypatch, Model, "detect", lambda detections, _: replace(detections, xyxy=detections.xyxy + 8))
    report = compare("demo", image=demo_image, lib=pjreddie)
    assert [pair.agrees for pair in report.results] == [False] * 6


def test_the_report_marks_each_layer_that_was_corrected(pjreddie, cfg):
    report = compare(cfg, lib=pjreddie)
    batch_norm_layers = tuple(
        index for index, tensors in generate_random_weights(read_cfg(cfg)).items() if "scales" in tensors
    )
    ((bug, _, layers, _),) = report.corrections
    assert ("sqrt(v) + 1e-6" in bug, layers) == (True, batch_norm_layers)
    assert tuple(map(int, re.findall(r"(?m)^ +(\d+)  convolutional .* 1$", str(report)))) == batch_norm_layers
    assert "C was corrected" in report.verdict


def test_uncorrected_shows_the_batch_norm_of_c(cli, debian, cfg, tmp_path):
    graph = read_cfg(cfg)
    layer_weights = generate_random_weights(graph)
    for name, factor in ("rolling_variance", 1e-6), ("scales", 1e-3):
        layer_weights[0][name] *= factor
    Model(graph, layer_weights).save_weights(weights := tmp_path / "small-variance.weights")
    assert cli("compare", cfg, weights).status == 0
    status, out, _ = cli("compare", cfg, weights, "--uncorrected", "--json")
    record = json.loads(out)
    assert (status, record["divergence"], record["corrections"]) == (1, {"layer": 0, "quantity": "own"}, [])


def test_uncorrected_shows_the_delta_that_c_overwrites(pjreddie, tmp_path):
    convolution = "[convolutional] filters=4 size=1 activation=tanh"
    cfg_text = f"[net] width=8 height=8 channels=3 {convolution} {convolution} [shortcut] from=-2 [cost]"
    (tmp_path / "my.cfg").write_text("\n".join(cfg_text.split()))
    (correction,) = compare(tmp_path / "my.cfg", lib=pjreddie, train=True).corrections
    assert ("overwrite" in correction.bug, correction.layers) == (True, (1,))
    assert get_divergence(compare(tmp_path / "my.cfg", lib=pjreddie, train=True, corrected=False)) == (0, "delta")


def test_a_missing_darknet_says_how_to_install_it(cli, cfg, monkeypatch, tmp_path):
    monkeypatch.setattr(library_module, "DEBIAN_LIBRARY_PATH", tmp_path / "libdarknet.so")
    status, _, err = cli("compare", cfg)
    assert status == 2
    assert "apt install darknet" in err


def test_crash_exit_and_out_of_memory_raise_and_the_library_stays_usable(pjreddie, cfg):
    with pytest.raises(DarknetError, match=r"exited with status 0 .*Couldn't open file: nowhere.cfg"):
        pjreddie.run(c_jobs.load_network, "nowhere.cfg")
    with pytest.raises(DarknetError, match=r"crashed \(Segmentation fault"):
        pjreddie.run(c_jobs.trigger_segfault)
    with pytest.raises(DarknetError, match="MemoryError"):
        pjreddie.run(c_jobs.allocate_bytes, pjreddie.memory_limit_bytes)
    assert compare(cfg, lib=pjreddie).ok


def test_closing_leaves_no_process_and_no_files(debian):
    with CLibrary() as library:
        child = library._child.pid
    assert not library.work_directory.exists()
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("int batch_normalize;", "int batch_normalize; char *added;", "structs are not those of"),
        ("float *workspace;", "float *added; float *workspace;", "structs are not those of"),
        ("size_t workspace_size;", "size_t workspace_size; float *gpu;", "structs are not those of"),
        ("struct layer{", "class layer{", "is not the darknet.h of"),
    ],
)
def test_mismatched_header_is_rejected(old, new, message, pjreddie, tmp_path):
    shutil.copy(pjreddie.path, tmp_path)
    (tmp_path / "darknet.h").write_text(pjreddie.header.read_text().replace(old, new))
    with pytest.raises(DarknetError, match=message):
        CLibrary(tmp_path)


def test_files_that_are_no_cpu_build_of_darknet_are_refused(pjreddie, tmp_path):
    target = tmp_path / "libdarknet.so"
    with pytest.raises(DarknetError, match="no such file"):
        CLibrary(target)
    target.write_text("not a library")
    with pytest.raises(DarknetError, match=r"darknet\.h .* is not beside it"):
        CLibrary(target)
    shutil.copy(pjreddie.header, tmp_path)
    with pytest.raises(DarknetError, match="cannot be loaded"):
        CLibrary(target)
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler for the stand-in libraries")
    for source, message in (
        ("", "not a Darknet library"),
        ("int load_network, forward_network_gpu;", "GPU=1"),
    ):
        subprocess.run(["cc", "-shared", "-xc", "-", "-o", target], input=source, text=True, check=True)
        with pytest.raises(DarknetError, match=message):
            CLibrary(target)
