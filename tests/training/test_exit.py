"""A run with workers exits promptly and leaves no orphan process, for any cause of termination."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from darknet_py.weights.io import read_header

pytestmark = pytest.mark.slow
# No __main__ guard, and the start method of Windows and macOS.
SCRIPT = """
import multiprocessing, sys
import darknet_py as dn
multiprocessing.set_start_method("spawn")
print("the script runs", flush=True)
def transform(image, bboxes):
    return {"image": image[::-1], "bboxes": bboxes}
def callback(entry):
    if entry.iteration == 2:
        print("workers", len(multiprocessing.active_children()), flush=True)
dn.train(*sys.argv[1:], workers=2, transform=transform, callback=callback)
"""


@pytest.fixture
def start_python():
    """Return a process starter. Workers inherit the pipes, so `communicate` returns only when all have exited."""
    processes = []

    def start_process(*argv):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([sys.executable, *map(str, argv)], start_new_session=True, **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        with process, suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_a_script_without_a_main_guard_runs_once_and_exits(write_tiny_cfg, detector_data, start_python):
    Path("script.py").write_text(SCRIPT)
    process = start_python("script.py", detector_data, write_tiny_cfg())
    assert process.communicate(timeout=120) == ("the script runs\nworkers 2\n", "")
    assert process.returncode == 0


def test_a_killed_run_leaves_no_worker_and_no_lock(cli, write_tiny_cfg, detector_data, start_python, no_chart):
    process = start_python(
        "-m", "darknet_py", "detector", "train", detector_data, write_tiny_cfg(max_batches=10**6), "--workers", 2
    )
    assert "avg loss" in process.stdout.readline()
    assert "is in use by another run" in cli("detector", "train", detector_data, "tiny.cfg", "--overwrite").err
    process.kill()
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert cli("detector", "train", detector_data, write_tiny_cfg(), "--overwrite").status == 0


def test_sighup_saves_a_checkpoint(write_tiny_cfg, detector_data, start_python):
    process = start_python(
        "-m", "darknet_py", "detector", "train", detector_data, write_tiny_cfg(max_batches=10**6), "--workers", 1
    )
    assert "avg loss" in process.stdout.readline()
    os.killpg(process.pid, signal.SIGHUP)
    process.stdout.close()
    stderr = process.stderr.read()
    assert process.wait(60) in (128 + signal.SIGHUP, 128 + signal.SIGPIPE)
    assert "Saved" in stderr and "warning" not in stderr and "Traceback" not in stderr
    assert read_header("backup/tiny_last.weights").seen > 0
