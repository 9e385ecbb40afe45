"""The search for a GPU without torch, with a mock driver and a mock torch package."""

import ctypes
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from darknet_py.backends import gpu_count, gpu_probe, select_backend

LINUX_LIBRARIES = "libcuda.so.1", "libnvidia-ml.so.1"


@pytest.fixture
def install_mocks(monkeypatch, tmp_path):
    """Return a function that installs a mock driver, and a mock torch that counts 3 GPUs. It returns the NVML mock."""

    def install(libraries=LINUX_LIBRARIES, init_status=0, count_status=0, device_count=1, cuda="13.0", hip=None):
        def write_device_count(pointer):
            ctypes.cast(pointer, ctypes.POINTER(ctypes.c_uint))[0] = device_count
            return count_status

        def load_library(name):
            if name not in libraries:
                raise OSError(name)
            return nvml if "ml" in name else object()  # so that any call of the CUDA library fails

        nvml = mock.Mock(nvmlInit_v2=lambda: init_status, nvmlDeviceGetCount_v2=write_device_count)
        mock_ctypes = SimpleNamespace(CDLL=load_library, c_uint=ctypes.c_uint, byref=ctypes.byref)
        monkeypatch.setattr(gpu_probe, "ctypes", mock_ctypes)
        (package := tmp_path / "torch").mkdir()
        (package / "__init__.py").write_text("class cuda:\n    device_count = lambda: 3")
        (package / "version.py").write_text(f"cuda = {cuda!r}\nhip = {hip!r}")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        return nvml

    with mock.patch.dict(sys.modules):
        sys.modules.pop("torch", None)
        yield install


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        pytest.param({}, 3, id="gpu"),
        pytest.param({"libraries": ()}, 0, id="no driver"),
        pytest.param({"libraries": LINUX_LIBRARIES[:1]}, 3, id="no nvml"),
        pytest.param({"init_status": 9}, 0, id="driver not loaded"),
        pytest.param({"init_status": 18}, 3, id="driver version mismatch"),
        pytest.param({"device_count": 0}, 0, id="no device"),
        pytest.param({"device_count": 0, "count_status": 999}, 3, id="count fails"),
        pytest.param({"cuda": None}, 0, id="cpu build"),
        pytest.param({"cuda": None, "hip": "7.0", "libraries": ()}, 3, id="rocm build"),
    ],
)
def test_torch_is_imported_only_if_a_gpu_is_possible(install_mocks, machine, expected):
    install_mocks(**machine)
    assert gpu_count() == expected
    assert ("torch" in sys.modules) == bool(expected)


@pytest.mark.parametrize(("value", "expected"), [("", 0), (" ", 0), ("-1", 0), ("1,-1", 3), ("GPU-8f6d", 3)])
def test_cuda_visible_devices_hides_gpus(install_mocks, monkeypatch, value, expected):
    install_mocks()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    assert gpu_count() == expected
    assert ("torch" in sys.modules) == bool(expected)


def test_windows_library_names_are_used_and_nvml_is_shut_down(install_mocks, monkeypatch):
    nvml = install_mocks(libraries=("nvcuda.dll", "nvml.dll"))
    monkeypatch.setattr(gpu_probe, "sys", SimpleNamespace(platform="win32"))
    assert gpu_count() == 3
    nvml.nvmlShutdown.assert_called_once()


def test_there_is_no_gpu_without_torch(install_mocks):
    install_mocks()
    sys.modules["torch"] = None
    assert gpu_count() == 0


def test_auto_selects_the_cpu_with_the_installed_torch_and_no_driver(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(gpu_probe, "_LIBRARY_NAMES", {"linux": ("libmissing.so", "libmissing.so")})
    assert not gpu_probe.is_gpu_possible() and select_backend().name == "the CPU"
