"""The built wheel works outside the checkout."""

import configparser
import os
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

SCRIPT = """
import os, darknet_py as dn
from darknet_py.cli import main
from darknet_py.utils.paths import get_bundled_directory

assert dn.__file__.startswith(os.environ["PYTHONPATH"])
assert main(["info", "yolov3"]) == 0
assert main(["scenes", "scenes", "--count", "10"]) == 0
assert main(["init", "scenes/scenes.data", "--from", "demo", "--out", "mine", "--iterations", "2"]) == 0
assert main(["detector", "train", "mine/mine.data", "mine/mine.cfg", "demo"]) == 0
assert len(dn.load("demo").detect(get_bundled_directory("weights") / "demo.jpg"))
"""


@pytest.mark.slow
def test_the_wheel_is_complete_and_runs_from_another_directory(root, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(root, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "yolo*.weights"))
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")], check=True)

    def list_files(directory, pattern):
        return {path.relative_to(directory) for path in directory.rglob(pattern)}

    assert list_files(site / "darknet_py", "*.py") >= list_files(root / "darknet_py", "*.py")
    assert list_files(site / "darknet_py/bundled/cfg", "*.cfg") == list_files(root / "cfg", "*.cfg")
    assert (site / "darknet_py/py.typed").exists()
    (work_directory := tmp_path / "work").mkdir()
    subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=work_directory, env=os.environ | {"PYTHONPATH": str(site)}, check=True
    )


@pytest.mark.parametrize(
    ("package", "installed"),
    [("opencv-python", "4.10.0.84"), ("llvmlite", "0.45.0"), ("torch", "2.11.0"), ("numpy", "2.0.0")],
)
def test_requirements_accept_installed_versions(root, package, installed):
    """Allow these, since numba 0.62 pins that llvmlite and a second OpenCV would overwrite the first."""
    (setup := configparser.ConfigParser()).read(root / "setup.cfg")
    lines = setup["options"]["install_requires"].strip().splitlines()
    (requirement,) = [requirement for requirement in map(Requirement, lines) if requirement.name.startswith(package)]
    assert requirement.name == package and installed in requirement.specifier


def test_a_missing_libgl_gets_a_one_line_remedy(tmp_path):
    (tmp_path / "cv2.py").write_text('raise ImportError("libGL.so.1: cannot open shared object file")')
    path = os.pathsep.join((str(tmp_path), os.environ.get("PYTHONPATH", "")))
    command = [sys.executable, "-m", "darknet_py", "scenes", tmp_path / "scenes"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert result.returncode == 2 and len(result.stderr.splitlines()) == 1
    assert "apt install libgl1" in result.stderr
