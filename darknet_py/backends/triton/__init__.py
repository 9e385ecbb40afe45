"""GPU kernels written in Triton, which comes with torch's CUDA builds for Linux."""

from importlib.util import find_spec


def is_available(capability: tuple[int, int]) -> bool:
    """Return whether to use Triton. Below compute capability 8.0 it uses no tensor cores, and cuDNN is faster."""
    return capability >= (8, 0) and find_spec("triton") is not None
