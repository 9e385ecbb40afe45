"""`make gpu-check`, at the tiny size that it has on a CPU."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_gpu_check_passes_as_a_plain_script(root, tmp_path):
    command = [sys.executable, root / "benchmarks/gpu_check.py"]
    for module in "pycocotools", "cffi":  # which a machine with a CUDA torch may well lack
        (tmp_path / f"{module}.py").write_text("raise ImportError")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "JPEG files to boxes" in result.stdout and "FAILED" not in result.stdout
