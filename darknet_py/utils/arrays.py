"""Operations on either a NumPy array or a torch tensor, for code that must also run without torch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

type Array = Any  # `np.ndarray | Tensor`; a type checker would reject each method that only one of them has


def is_torch_loaded() -> bool:
    """Return whether this process has imported torch."""
    return sys.modules.get("torch") is not None


def is_torch_installed() -> bool:
    """Return whether torch can be imported, without importing it."""
    try:
        return is_torch_loaded() or find_spec("torch") is not None
    except ImportError:  # raised by an import hook
        return False


def get_namespace(array: Array) -> Any:
    """Return the module of `array`'s type: `numpy` or `torch`."""
    if isinstance(array, np.ndarray):
        return np
    import torch

    return torch


def to_numpy(array: Array) -> np.ndarray:
    """Return `array` as a NumPy array, which shares its memory if that is on the host."""
    return array if isinstance(array, np.ndarray) else array.numpy(force=True)


def to_tensor(array: Array) -> Tensor:
    """Return `array` as a tensor that shares its memory."""
    import torch

    return torch.from_numpy(array) if isinstance(array, np.ndarray) else array


def concatenate(parts: Sequence[Array], axis: int = 0) -> Array:
    """Join `parts` along `axis`."""
    xp = get_namespace(parts[0])
    return np.concatenate(parts, axis) if xp is np else xp.cat(parts, axis)


def permute_axes(array: Array, *axes: int) -> Array:
    """Return a view of `array` with its axes in the order `axes`."""
    return array.transpose(axes) if isinstance(array, np.ndarray) else array.permute(axes)


def cast_indices(indices: Array) -> Array:
    """Prepare integers for arithmetic with float32, which NumPy would otherwise promote to float64."""
    return indices.astype(np.float32) if isinstance(indices, np.ndarray) else indices


def compute_sigmoid(x: Array) -> Array:
    """Compute the logistic function."""
    return 1 / (1 + np.exp(-np.maximum(x, -87))) if isinstance(x, np.ndarray) else x.sigmoid()  # exp(89) overflows


def compute_softmax(logits: Array) -> Array:
    """Compute the softmax along the last axis."""
    if not isinstance(logits, np.ndarray):
        return logits.softmax(-1)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)
