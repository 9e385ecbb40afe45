"""`Runner`: the interface of the callable that a backend builds from a graph and its weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from darknet_py.inference.preprocess import ImageBatch
from darknet_py.utils.arrays import Array

from .fusion import FusedOp

if TYPE_CHECKING:
    import torch


class Runner:
    """Maps (N, C, H, W) float32 on its device to the heads' raw inputs. One caller at a time."""

    name: str  # as `Engine.describe` gives it
    device: torch.device | str
    uses_numpy = False  # it takes arrays as well as tensors, and `run_images` returns arrays
    batch = 1  # the batch size that it was built for

    def __call__(self, batch: Array) -> list[Array]:
        raise NotImplementedError

    def run_images(self, images: ImageBatch) -> list[Array]:
        return self(images.to_tensor(self.device))

    def preload(self) -> None:
        """Finish any preparation that would otherwise delay a later call."""

    def supports_batch_size(self, image_count: int) -> bool:
        """Return whether this runner is faster than the eager one for `image_count` images."""
        return True

    def add_batch_size(self, image_count: int) -> bool:
        """Adapt to `image_count` images if that is cheaper than a new runner, and return whether it did."""
        return image_count == self.batch

    def find_inexact_layers(self, image: Array) -> set[int]:
        """Return the indices of the layers that need float32 for this (1, C, H, W) image."""
        raise NotImplementedError

    def run_steps(self, images: ImageBatch) -> Iterator[tuple[FusedOp | None, str]]:
        """Run like `run_images`, yielding the operation and method name after each step; None for the resize."""
        raise NotImplementedError
