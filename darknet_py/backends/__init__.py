"""Backends that run a network on each device type. No module outside this package branches on the device type."""

import logging
import re
from typing import TYPE_CHECKING

from darknet_py.errors import DarknetError
from darknet_py.utils.extras import explain_missing_package

from .gpu_probe import is_gpu_possible

if TYPE_CHECKING:
    from .base import Backend

logger = logging.getLogger(__name__)
PRECISIONS = ("fp32", "fp16", "fast")


def select_backend(device: object = "auto", precision: str = "fp32") -> "Backend":
    """Return the backend for `auto`, `cpu`, `cuda` or `cuda:N`. `auto` selects a working GPU, else the CPU."""
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", name := str(device)):
        raise DarknetError(f"unknown device {name!r}", hint="use auto, cpu, cuda or cuda:N")
    if precision not in PRECISIONS:
        raise DarknetError(f"unknown precision {precision!r}", hint=f"use {', '.join(PRECISIONS)}")
    if name.startswith("cuda"):
        return _create_cuda_backend(name, precision)
    if name == "auto" and gpu_count():
        try:
            return _create_cuda_backend("cuda", precision)
        except DarknetError as error:
            logger.warning("%s; running on the CPU", error.message)
    if precision == "fp16":
        raise DarknetError("fp16 needs a GPU", hint="use fp32, or fast for this machine's quickest arithmetic")
    from .llvm.backend import LlvmBackend

    return LlvmBackend(precision=precision)


@explain_missing_package()
def _create_cuda_backend(name: str, precision: str) -> "Backend":
    from .cuda import create_cuda_backend

    return create_cuda_backend(name, precision)


def gpu_count() -> int:
    """Return the number of GPUs that torch detects, whether or not their driver works."""
    if not is_gpu_possible():
        return 0
    import torch

    return torch.cuda.device_count()
