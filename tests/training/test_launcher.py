"""The launcher behind -gpus 0,1. test_processes.py trains through it."""

import subprocess
import sys

import pytest

from darknet_py.training.launcher import get_local_device


def test_each_rank_gets_its_gpu(monkeypatch):
    assert get_local_device([3, 1]) is None
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert get_local_device([3, 1]) == "cuda:1"


@pytest.mark.slow
def test_launcher_preserves_arguments_and_returns_worker_exit_status():
    script = "from darknet_py.training.launcher import *; raise SystemExit(launch_processes(['ops', 'my net.cfg'], 2))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 2 and "error: my net.cfg: No such file" in result.stderr
    assert "Traceback" not in result.stderr
