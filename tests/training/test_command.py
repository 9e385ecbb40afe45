"""`detector train` and `classifier train` as Darknet's scripts call them."""

import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest

import darknet_py as dn
from darknet_py.weights.io import read_header

pytestmark = pytest.mark.usefixtures("no_chart")
LAST_WEIGHTS, FINAL_WEIGHTS = Path("backup/tiny_last.weights"), Path("backup/tiny_final.weights")


def test_the_first_line_names_the_device_and_a_missing_gpu_only_warns(cli, write_tiny_cfg, detector_data):
    first_line = cli("detector", "train", detector_data, write_tiny_cfg(), "-nogpu").err.splitlines()[0]
    assert first_line.startswith("Training on the CPU in fp32: 32 x 32, letterbox, dialect pjreddie")
    for flags in ("-i", 90), ("-gpus", "90,91"):
        result = cli(*flags, "detector", "train", detector_data, write_tiny_cfg(), "--overwrite")
        assert result.status == 0 and result.err.startswith("warning: ")
    assert cli("detector", "train", detector_data, write_tiny_cfg(), "--device", "cuda:90").status == 2


def test_the_forks_flags_work_or_warn(cli, write_tiny_cfg, detector_data, read_log_rows):
    ignored_flags = "-mjpeg_port 8090 -show_imgs -benchmark_layers -chart old.png -thresh 0.3 -letter_box"
    supported_flags = "-iou_thresh 0.1 -points 11 -mAP_epochs 1 --save-weights 2 -clear"
    result = cli(
        "detector",
        "-map",
        "-dont_show",
        "train",
        detector_data,
        write_tiny_cfg(),
        *ignored_flags.split(),
        *supported_flags.split(),
    )
    assert result.status == 0
    warned = [line.split()[1] for line in result.err.splitlines() if "is ignored" in line]
    assert warned == [argument for argument in ignored_flags.split() if argument.startswith("-")]
    expected = dn.evaluate(dn.load("tiny.cfg", FINAL_WEIGHTS), detector_data, iou_thresh=0.1, points=11).value
    assert float(read_log_rows()[-1]["mAP@0.1"]) == pytest.approx(expected, rel=1e-5) and expected > 0
    assert read_header("backup/tiny_2.weights").seen == 8


def test_data_file_defaults_valid_to_train_and_sets_save_intervals(
    cli, write_tiny_cfg, detector_data, call_before_step
):
    path = Path(shutil.copytree(detector_data.parent, "set"), detector_data.name)
    lines = [line for line in path.read_text().splitlines() if not line.startswith("valid")]
    path.write_text("\n".join([*lines, "saveweights = 4", "savelast = 2"]))
    saved_seen_counts = []
    call_before_step(4, lambda: saved_seen_counts.append(read_header(LAST_WEIGHTS).seen))
    result = cli("detector", "train", path, write_tiny_cfg(max_batches=5), "-map")
    assert "Scoring 12 valid images" in result.err and "saveweights" not in result.err
    assert saved_seen_counts == [8] and Path("backup/tiny_4.weights").exists()


def test_ctrl_c_prints_the_command_that_resumes(
    cli, write_tiny_cfg, detector_data, call_before_step, write_random_model
):
    _, initial_weights = write_random_model(write_tiny_cfg(max_batches=6))
    command = (
        "detector",
        "train",
        "-clear",
        detector_data,
        "tiny.cfg",
        "--upto",
        2,
        initial_weights,
        "--overwrite",
        "--backup",
    )
    assert cli(*command, "unbroken").status == 0
    call_before_step(4, lambda: signal.raise_signal(signal.SIGTERM))
    result = cli(*command, "my run", "-clear", 1)
    assert result.status == 143
    argv = shlex.split(result.err.splitlines()[-1].removeprefix("To resume: darknet-py"))
    assert argv[2:] == [str(detector_data), "tiny.cfg", os.path.join("my run", LAST_WEIGHTS.name), "--backup", "my run"]
    assert cli(*argv).status == 0
    assert Path("my run", FINAL_WEIGHTS.name).read_bytes() == Path("unbroken", FINAL_WEIGHTS.name).read_bytes()


@pytest.mark.parametrize(
    ("net_options", "flags", "fitting"),
    [
        ({}, [], "letterbox"),
        ({}, ["-dont_show"], "stretch"),
        ({"flip": 0}, ["--dialect", "pjreddie"], "letterbox"),
        ({"letter_box": 1}, [], "letterbox"),
        ({"letter_box": 0}, ["--dialect", "pjreddie"], "stretch"),
    ],
    ids=str,
)
def test_detection_uses_the_training_resize_mode(
    cli, write_tiny_cfg, detector_data, monkeypatch, net_options, flags, fitting
):
    from darknet_py.training.data import augment

    aspects, sample_placement = set(), augment._sample_placement

    def record_placement(*arguments):
        start, extent = sample_placement(*arguments)
        aspects.add(round(extent[0] / extent[1], 2))
        return start, extent

    monkeypatch.setattr(augment, "_sample_placement", record_placement)
    assert cli("detector", "train", detector_data, write_tiny_cfg({3: "jitter=0"}, **net_options), *flags).status == 0
    assert aspects == {1.33 if fitting == "letterbox" else 1}  # the images are 64 x 48
    assert (
        dn.load("tiny.cfg", FINAL_WEIGHTS).fitting
        == dn.load("tiny.cfg", FINAL_WEIGHTS, dialect="alexeyab").fitting
        == fitting
    )


def test_a_resumed_run_keeps_its_dialect_whatever_flags_its_script_has(cli, write_tiny_cfg, detector_data):
    model = dn.train(detector_data, write_tiny_cfg(), backup="old")
    model.header = model.header._replace(version=(0, 2, 0))  # as 0.1.0 wrote it, even with -dont_show
    model.save_weights(LAST_WEIGHTS)
    result = cli("detector", "train", detector_data, write_tiny_cfg(max_batches=4), LAST_WEIGHTS, "-dont_show")
    assert "letterbox, dialect pjreddie" in result.err


def test_resumed_dialect_overrides_the_inferred_dialect(cli, write_tiny_cfg, detector_data, call_before_step):
    assert (
        cli(
            "detector", "train", detector_data, write_tiny_cfg(flip=1), "--dialect", "pjreddie", "--backup", "whole"
        ).status
        == 0
    )
    call_before_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    stopped = cli("detector", "train", "tiny.cfg", detector_data, "--dialect", "pjreddie", "-saveweights", 0)
    assert shlex.split(stopped.err.splitlines()[-1]).count("tiny.cfg") == 1
    assert (
        "dialect pjreddie (as the run began)" in cli("detector", "train", detector_data, "tiny.cfg", LAST_WEIGHTS).err
    )
    assert FINAL_WEIGHTS.read_bytes() == Path("whole", FINAL_WEIGHTS.name).read_bytes()
