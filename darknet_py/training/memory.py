"""Estimate the memory limit of one pass, and retain freed memory between passes."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from darknet_py.backends.training import TrainingBackend
from darknet_py.graph import Graph
from darknet_py.layers.base import ParamRole

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def estimate_max_pixels(graph: Graph, backend: TrainingBackend) -> int:
    """Estimate the maximum number of input pixels in one pass, for any image size.

    An out-of-memory error lowers the limit, except on Windows, whose driver falls back to slow system memory.
    """
    activation_count = graph.input.size
    for layer in graph.layers:  # batch norm stores its input, its output and the activation's output
        is_normalized = any(param.role is ParamRole.STATISTIC for param in layer.params())
        activation_count += layer.shape.size * (3 if is_normalized else 1)
    # A parameter has a gradient, optimizer state and a 16-bit copy. 25% is reserved for evaluation and fragmentation.
    available_bytes = max(0.75 * backend.memory_bytes - 20 * graph.parameters, 0)
    return int(available_bytes / (activation_count * backend.dtype.itemsize) * graph.net.width * graph.net.height)


@contextmanager
def retain_freed_memory() -> Iterator[None]:
    """Stop glibc from returning each large tensor to the kernel, which would zero its pages again."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # glibc cannot report the old values; its dynamic thresholds reach these with large tensors
        libc.mallopt(_MMAP_MAX, 1 << 16)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)
