"""Backbones and a whole training run, against C Darknet without any correction."""

import csv
import re
import subprocess

import numpy as np
import pytest
from limits import assert_parity
from narrowing import write_narrow_cfg

from darknet_py import compare, read_cfg, train
from darknet_py.data.datafile import read_data_file
from darknet_py.data.synthetic import write_scenes
from darknet_py.weights.io import read_weights


def run_c_partial(*arguments):
    """Run Debian's `darknet partial` with an 8 GB memory limit."""
    command = ["prlimit", f"--as={8 << 30}", "darknet", "partial", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, timeout=120)


def test_partial_writes_the_bytes_that_c_writes(debian, get_model_files, cli, tmp_path):
    run_c_partial(*get_model_files("yolov3-tiny"), tmp_path / "theirs", 15)
    assert cli("partial", *get_model_files("yolov3-tiny"), "ours", 15, "--dialect", "pjreddie").status == 0
    assert (tmp_path / "ours").stat().st_size == 30_973_396
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def write_edited_cfg(cfg, target, **values):
    text = cfg.read_text()
    for key, value in values.items():
        text = re.sub(rf"(?m)^{key} *=.*", f"{key}={value}", text)
    target.write_text(text)
    return target


@pytest.mark.slow
def test_darknet53_from_c_partial_is_read_completely(debian, root, write_random_model, tmp_path):
    cfg = write_edited_cfg(
        root / "cfg/yolov3.cfg", tmp_path / "stock.cfg", width=32, height=32, batch=1, subdivisions=1
    )
    (_, weights), backbone = write_random_model(cfg), tmp_path / "darknet53.conv.74"
    run_c_partial(cfg, weights, backbone, 74)
    assert backbone.stat().st_size == 162_482_580
    full_weights, backbone_weights = (
        read_weights(path, read_cfg(cfg), partial=True).layer_weights for path in (weights, backbone)
    )
    assert list(backbone_weights) == [index for index in full_weights if index < 74]
    assert all(
        np.array_equal(backbone_weights[index][name], full_weights[index][name])
        for index in backbone_weights
        for name in full_weights[index]
    )


@pytest.mark.slow
def test_yolov3_trains_from_a_backbone_cut_by_c_and_c_runs_the_result(pjreddie, root, write_random_model, tmp_path):
    stock = write_narrow_cfg(root / "cfg/yolov3.cfg", tmp_path)
    stock = write_edited_cfg(stock, tmp_path / "stock.cfg", width=64, height=64, batch=4, subdivisions=1)
    backbone = tmp_path / "darknet53.conv.74"
    run_c_partial(*write_random_model(stock), backbone, 74)

    # Four tiny images make a noisy step, so nothing else may add to it.
    low_noise_options = {"jitter": 0, "hue": 0, "saturation": 1, "exposure": 1, "learning_rate": 0.0003}
    cfg = write_edited_cfg(
        stock, tmp_path / "three.cfg", classes=3, random=0, burn_in=4, max_batches=20, **low_noise_options
    )
    cfg.write_text(cfg.read_text().replace("filters=255", "filters=24"))
    data = write_scenes(tmp_path / "scenes", 10, size=(64, 64))
    for labels in data.parent.rglob("*.txt"):  # the fourth kind of shape joins the third
        labels.write_text(re.sub(r"(?m)^3 ", "2 ", labels.read_text()))
    data.write_text(re.sub(r"(?m)^(classes|names) *=.*", "", data.read_text()))

    zero_rate_cfg = write_edited_cfg(cfg, tmp_path / "idle.cfg", learning_rate=0, max_batches=1)
    initial_weights = train(data, zero_rate_cfg, backbone, backup=tmp_path / "idle", workers=0).get_layer_weights()
    backbone_weights = read_weights(backbone, read_cfg(cfg), partial=True).layer_weights
    assert max(backbone_weights) == 73
    for index, name in ((index, name) for index in backbone_weights for name in ("weights", "scales", "biases")):
        assert np.array_equal(initial_weights[index][name], backbone_weights[index][name])

    train(data, cfg, backbone, backup=tmp_path, workers=0)
    with open(tmp_path / "three_log.csv") as file:
        losses = [float(row["loss"]) for row in csv.DictReader(file)]
    assert np.mean(losses[-5:]) < 0.8 * np.mean(losses[:5]), losses
    image = read_data_file(data).read_images("train")[0]
    assert_parity(compare(cfg, tmp_path / "three_final.weights", image, lib=pjreddie, thresh=0.02))
