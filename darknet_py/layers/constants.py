"""Cached device tensors for cfg values. An upload synchronizes, which CUDA graph capture forbids."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from darknet_py.utils.arrays import Array

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def get_constant(values: tuple, like: Array, dtype: Any = None) -> Array:
    """Return `values` with the array type, device and default dtype of `like`. The caller must not modify it."""
    if isinstance(like, np.ndarray):
        return np.array(values, dtype or like.dtype)
    import torch

    if type(like) is not torch.Tensor or torch.compiler.is_compiling():  # a tracer records its own constants
        return like.new_tensor(values, dtype=dtype)
    return _upload_constant(values, like.device, dtype or like.dtype)


@cache  # without a bound, since a CUDA graph holds only the address
def _upload_constant(values: tuple, device: torch.device, dtype: torch.dtype) -> Tensor:
    import torch

    with torch.inference_mode(False):  # training may be the next to use it
        return torch.tensor(values, dtype=dtype, device=device)
