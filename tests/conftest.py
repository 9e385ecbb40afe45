"""Fixtures for all tests. Without outside material they skip, or fail under REQUIRE_ORACLES=1."""

import os
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest

from darknet_py.cli import main
from darknet_py.graph import read_cfg
from darknet_py.weights.init import generate_random_weights
from darknet_py.weights.io import WeightsHeader, write_weights

# The suite is the same on every machine: `make gpu-check` is what runs on a GPU.
os.environ.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for the tests that import ONNX Runtime themselves
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for its newest version
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
ROOT = Path(__file__).resolve().parent.parent
CASES = sorted((ROOT / "tests/cases").glob("*.cfg"))


def pytest_addoption(parser):
    parser.addoption("--all-cfgs", action="store_true", help="cut every stock cfg, instead of a sample")


def pytest_generate_tests(metafunc):
    """A test with a `case` argument runs once for each cfg in tests/cases."""
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", CASES, ids=lambda path: path.stem)


def reject_unexpected_skip(report):
    """Under REQUIRE_ORACLES, turn a skip into a failure unless recordings stand in for the skipped test."""
    if report.skipped and os.environ.get("REQUIRE_ORACLES") and "DARKNET_LIB" not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"unexpected skip under REQUIRE_ORACLES: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return reject_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return reject_unexpected_skip((yield))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Compiled kernels and downloads stay out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


def require_path(path, description):
    if not path.exists():
        pytest.skip(f"needs {description}")
    return path


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def shared():
    """Real models, data and C's results for them."""
    return require_path(ROOT.parent / "shared/models", "the reference models and data in ../shared").parent


@pytest.fixture(scope="session")
def debian():
    """The stock cfgs and data that come with Debian's C Darknet."""
    return require_path(Path("/usr/share/darknet"), "Debian's darknet package")


@pytest.fixture(scope="session")
def get_model_files(shared):
    """Return a function from a model name, such as "yolov3-tiny", to its cfg and weights paths."""
    return lambda name: tuple(shared / f"models/{name}/{name}.{suffix}" for suffix in ("cfg", "weights"))


@pytest.fixture
def write_random_model(tmp_path):
    """Return a function that takes a cfg path or a name in tests/cases, and returns it with random weights."""

    def write_files(cfg, seed=0):
        cfg = ROOT / f"tests/cases/{cfg}.cfg" if isinstance(cfg, str) else cfg
        graph, weights = read_cfg(cfg), tmp_path / f"{cfg.stem}-{seed}.weights"
        write_weights(weights, graph, generate_random_weights(graph, seed), WeightsHeader.from_dialect(graph.dialect))
        return cfg, weights

    return write_files


@pytest.fixture(scope="session")
def demo_image():
    """An image of shapes that the model `demo` detects."""
    return ROOT / "weights/demo.jpg"


@pytest.fixture(scope="session")
def demo_video(demo_image, tmp_path_factory):
    """Twelve frames of `demo_image` at 12.5 fps, each shifted 2 pixels to the right of the last."""
    import cv2
    import numpy as np

    path, image = tmp_path_factory.mktemp("clip") / "clip.avi", cv2.imread(str(demo_image))
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 12.5, image.shape[1::-1])
    for frame in range(12):
        writer.write(np.roll(image, 2 * frame, 1))
    writer.release()
    return path


class CliResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Return a function that runs a command in this process, in an empty directory, given its arguments."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*argv):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in argv])
        except SystemExit as system_exit:  # --help
            status = system_exit.code
        return CliResult(status, *capsys.readouterr())

    return run_cli
