"""Runs in subprocesses: SIGKILL, SIGTERM and distributed training."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from torch.distributed.launcher import LaunchConfig

import darknet_py as dn
from darknet_py.data.datafile import read_data_file
from darknet_py.data.synthetic import write_scenes
from darknet_py.training.data.loader import load_batches
from darknet_py.training.data.split import load_split

DISTRIBUTED_TOLERANCE = 1e-5  # absolute: processes add the same float32 gradients in another order
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def start_training(*argv, launcher=(sys.executable,)):
    command = [*launcher, "-m", "darknet_py", "detector", "train", *map(str, argv)]
    return subprocess.Popen(command, env=ENVIRONMENT, start_new_session=True)


def wait_for_rows(process, count):
    log = Path("backup/tiny_log.csv")
    while not (log.exists() and log.read_text().count("\n") > count):
        assert process.poll() is None
        time.sleep(0.005)


@pytest.mark.slow
def test_resuming_after_sigkill_and_sigterm_matches_uninterrupted_run(write_tiny_cfg, detector_data):
    path, last_path = (
        write_tiny_cfg({1: "[dropout]", 3: "random=1"}, max_batches=250, mosaic=1),
        "backup/tiny_last.weights",
    )
    with start_training(detector_data, path, "--backup", "unbroken") as reference_process:
        with start_training(detector_data, path) as process:
            wait_for_rows(process, 110)
            process.kill()
        assert not Path("backup/tiny_final.weights").exists()
        with start_training(detector_data, path, last_path, "--workers", 1) as process:
            wait_for_rows(process, 150)
            os.killpg(process.pid, signal.SIGTERM)  # the worker gets it too, as under a job scheduler
        assert process.returncode == 128 + signal.SIGTERM
        assert 150 <= dn.load(path, last_path).header.seen // 4 < 250
        assert start_training(detector_data, path, last_path).wait() == 0
    assert reference_process.returncode == 0
    assert Path("backup/tiny_final.weights").read_bytes() == Path("unbroken/tiny_final.weights").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("subdivisions", [4, 1], ids=["whole subdivisions each", "half a minibatch each"])
def test_two_processes_match_one_even_when_a_rank_has_no_objects(write_tiny_cfg, detector_data, subdivisions):
    detector_data = Path(shutil.copytree(detector_data.parent, "sparse"), detector_data.name)
    for labels in sorted(detector_data.parent.glob("images/*.txt"))[3:]:
        labels.write_text("")
    path = write_tiny_cfg(
        {0: "stopbackward=2"}, batch=8, subdivisions=subdivisions, max_batches=8, learning_rate=0.01, flip=1
    )
    graph = dn.read_cfg(path)
    store = load_split(graph, read_data_file(detector_data))
    rank_batches = load_batches(graph, store, range(1, 9), range(4), 0)
    assert {bool(batch.targets.any()) for batch in rank_batches} == {False, True}
    with start_training(detector_data, path, launcher=[*TORCHRUN, "--nproc-per-node=2"]) as process:
        expected = dn.train(detector_data, path, backup="alone").get_layer_weights()
    assert process.returncode == 0
    actual = dn.load(path, "backup/tiny_final.weights").get_layer_weights()
    assert (
        max(np.abs(actual[i][n] - expected[i][n]).max() for i in expected for n in expected[i]) < DISTRIBUTED_TOLERANCE
    )
    logs = [np.genfromtxt(f"{name}/tiny_log.csv", delimiter=",")[1:, 1] for name in ("backup", "alone")]
    np.testing.assert_allclose(*logs, rtol=1e-4)  # the losses, printed to six digits


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_two_processes_leave_no_thread_of_their_group_and_no_warning(write_tiny_cfg, detector_data):
    """Such a thread aborts its process if it wakes while Python exits, which fails a finished run."""
    Path("script.py").write_text(
        "import pathlib, sys, darknet_py as dn\n"
        "dn.train(*sys.argv[1:], callback=lambda entry: True)\n"
        "print(*(each.read_text() for each in pathlib.Path('/proc/self/task').glob('*/comm')))\n"
    )
    command = [*TORCHRUN, "--nproc-per-node=2", "script.py", detector_data, write_tiny_cfg(max_batches=50)]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True)
    assert "python" in result.stdout and "gloo" not in result.stdout
    assert "Warning" not in result.stderr
    # Only rank 0 runs the callback; rank 1 receives the stop request in the next step.
    assert dn.load("tiny.cfg", "backup/tiny_final.weights").header.seen == 8


@pytest.mark.slow
def test_distributed_evaluation_matches_single_process(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, text = write_scenes("set", 45, size=(48, 36)), (root / "weights/demo.cfg").read_text()
    Path("short.cfg").write_text(re.sub(r"max_batches=\d+", "max_batches=2", text))
    with start_training(data, "short.cfg", "demo", "-map", launcher=[*TORCHRUN, "--nproc-per-node=2"]) as process:
        assert process.wait() == 0
    expected = dn.evaluate(dn.load("short.cfg", "backup/short_final.weights"), data).value
    assert 0.1 < expected < 1  # these images are blurred enough that each affects the score
    assert np.genfromtxt("backup/short_log.csv", delimiter=",")[-1, 6] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(LaunchConfig, "signals_to_handle"), reason="this torchrun keeps SIGUSR1")
def test_gpus_starts_a_process_for_each_and_a_schedulers_signal_reaches_them(write_tiny_cfg, detector_data):
    """Only the first process is told that there are GPUs, so the two that it starts train on the CPU."""
    script = (
        "import sys, darknet_py.cli, darknet_py.backends as backends\n"
        "backends.gpu_count = lambda: 2\n"
        "sys.exit(darknet_py.cli.main(sys.argv[1:]))\n"
    )
    command = [
        sys.executable,
        "-c",
        script,
        "detector",
        "train",
        detector_data,
        write_tiny_cfg(max_batches=2000),
        "-gpus",
        "0,1",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}, **pipes) as process:
        assert any("avg loss" in line for line in process.stdout)  # some builds of gloo print there first
        process.send_signal(signal.SIGUSR1)
        errors = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGUSR1 and "SignalException" not in errors
    assert len(re.findall(r"Sending process \d+ closing signal SIGUSR1", errors)) == 2
    assert errors.count("Training on the CPU") == errors.count("To resume: darknet-py") == 1
    assert 0 < dn.load("tiny.cfg", "backup/tiny_last.weights").header.seen < 8000


@pytest.mark.slow
@pytest.mark.parametrize("subdivisions", [4, 2, 1], ids=["two subdivisions each", "one each", "half a minibatch each"])
def test_two_processes_match_one_with_the_dynamic_recipe(write_tiny_cfg, detector_data, subdivisions):
    path = write_tiny_cfg(batch=8, subdivisions=subdivisions, max_batches=8)
    path.write_text("# darknet_py: recipe=dynamic\n" + path.read_text())
    with start_training(detector_data, path, "-map", launcher=[*TORCHRUN, "--nproc-per-node=2"]) as process:
        expected = dn.train(detector_data, path, backup="alone").get_layer_weights()
    assert process.returncode == 0
    actual = dn.load(path, "backup/tiny_final.weights").get_layer_weights()
    errors = [np.abs(actual[index][name] - expected[index][name]).max() for index in expected for name in actual[index]]
    losses = [np.genfromtxt(f"{name}/tiny_log.csv", delimiter=",")[1:, 1] for name in ("backup", "alone")]
    np.testing.assert_allclose(*losses, rtol=DISTRIBUTED_TOLERANCE)
    # Four gradients are summed in another order, and AdamW scales the rounding of one near 0 to a full step.
    if subdivisions < 4:
        assert max(errors) < DISTRIBUTED_TOLERANCE
