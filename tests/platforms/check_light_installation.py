"""Run the manual's light installation command in a new virtual environment, and check the result.

Usage: python check_light_installation.py
"""

import os
import re
import shutil
import subprocess
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MAX_SIZE_BYTES = 500_000_000
OMITTED_FEATURES = {"torch": "export demo --out demo.onnx", "av": "detect demo clip.mp4"}


def check_installation(directory):
    # A copy, since setuptools would include stale modules from the checkout's build directory.
    source, prefix = directory / "source", directory / "venv"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "yolo*.weights"))
    venv.create(prefix, with_pip=True, symlinks=True)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {"PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}", "XDG_CACHE_HOME": str(directory)}

    def run_command(arguments, expected_status=0, cwd=directory):
        result = subprocess.run(arguments, cwd=cwd, env=environment, capture_output=True, text=True)
        assert result.returncode == expected_status, f"{arguments}\n{result.stdout}\n{result.stderr}"
        return result

    command = re.search(r"^pip install .*", (ROOT / "docs/deploying.md").read_text("utf-8"), re.MULTILINE)[0]
    run_command(command.split(), cwd=source)
    packages = run_command(["pip", "list", "--format", "freeze"]).stdout
    assert "opencv-python-headless==" in packages and not re.search("torch==|opencv-python==", packages), packages

    print(run_command(["python", ROOT / "tests/platforms/check_detections.py", "yolov4-tiny"]).stdout, end="")
    assert "circle" in run_command(["darknet-py", "detect", "demo", ROOT / "weights/demo.jpg"]).stdout
    assert (directory / "predictions.jpg").exists()
    run_command(["python", "-W", "error", "-c", "import requests"])  # it warns if a dependency is missing
    (directory / "clip.mp4").write_bytes(bytes(1000))
    for package, arguments in OMITTED_FEATURES.items():
        stderr = run_command(["darknet-py", *arguments.split()], expected_status=2).stderr
        assert stderr.endswith(f"pip install {package}\n") and "Traceback" not in stderr, stderr

    size_bytes = sum(path.lstat().st_size for path in prefix.rglob("*"))
    print(f"`{command}` gives an environment of {size_bytes / 1e6:.0f} MB")
    assert size_bytes < MAX_SIZE_BYTES


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        check_installation(Path(temporary_directory))
