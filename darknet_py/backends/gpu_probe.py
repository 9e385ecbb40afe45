"""Rule out a GPU without importing torch, and without initializing CUDA, which a forked process could not use."""

import ctypes
import os
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

_LIBRARY_NAMES = {"win32": ("nvcuda.dll", "nvml.dll"), "linux": ("libcuda.so.1", "libnvidia-ml.so.1")}
_NVML_SUCCESS, _NVML_DRIVER_NOT_LOADED = 0, 9


def is_gpu_possible() -> bool:
    """Return False if torch is certain to find no GPU, and True if only torch can tell."""
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip()
    if not visible_devices or visible_devices.startswith("-"):  # CUDA stops reading the list at an invalid index
        return False
    if not (spec := find_spec("torch")) or not spec.origin:
        return False
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))  # only constants
    return bool(build["hip"] or (build["cuda"] and _has_nvidia_device()))


def _has_nvidia_device() -> bool:
    """Return whether NVIDIA's driver is installed, unless its management library (NVML) reports no device."""
    cuda_name, nvml_name = _LIBRARY_NAMES.get(sys.platform, _LIBRARY_NAMES["linux"])
    try:
        ctypes.CDLL(cuda_name)  # only `cuInit` initializes CUDA
    except OSError:
        return False
    try:
        nvml = ctypes.CDLL(nvml_name)
    except OSError:  # some Jetson boards have CUDA without NVML
        return True
    if (status := nvml.nvmlInit_v2()) != _NVML_SUCCESS:
        return bool(status != _NVML_DRIVER_NOT_LOADED)
    device_count = ctypes.c_uint()
    status = nvml.nvmlDeviceGetCount_v2(ctypes.byref(device_count))
    nvml.nvmlShutdown()
    return status != _NVML_SUCCESS or device_count.value > 0
