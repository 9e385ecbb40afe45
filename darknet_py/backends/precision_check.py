"""Check `fast` against float32 on real input, and keep float32 for the layers that exceed the error limit."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from darknet_py.utils.arrays import Array

from .runner import Runner

if TYPE_CHECKING:
    from darknet_py.inference.preprocess import ImageBatch

    from .fusion import FusedOp

logger = logging.getLogger(__name__)
ERROR_LIMIT = 5e-3  # of one layer in int16 or fp16, which usually have 1e-3 or less
BF16_ERROR_LIMIT = 2e-2  # bf16 has 8 significant bits


@np.errstate(all="ignore")
def exceeds_error_limit(actual: np.ndarray, reference: np.ndarray, limit: float = ERROR_LIMIT) -> bool:
    """Compare the relative L2 error of (pixels, channels) values with `limit`.

    Channels above the median magnitude are scaled down to it, so that one large channel cannot hide the others'
    errors. A reference that is not finite passes: the check of the network's output reports it.
    """
    reference = reference.astype(np.float64)
    norms, errors = np.linalg.norm(reference, axis=0), np.linalg.norm(actual - reference, axis=0)
    if not (np.isfinite(norms).all() and norms.any()):
        return False
    scales = np.maximum(norms, np.median(norms[norms > 0]))
    return not np.linalg.norm(errors / scales) <= limit * np.linalg.norm(norms / scales)


class CheckedRunner(Runner):
    """A reduced-precision runner that is checked on its first image, and rebuilt if any layer is inexact.

    A uniform image, such as a warm-up's zeros, shows little, so the first other image is checked too.
    """

    def __init__(self, build_runner: Callable[[int, frozenset[int]], Runner], batch: int = 1) -> None:
        """`build_runner` takes a batch size and the indices of the layers that must run in float32."""
        self._build_runner, self.batch = build_runner, batch
        self.float32_layers = frozenset[int]()
        self._checked_any_image = self._checked_varied_image = False
        self.device, self.name, self.uses_numpy = self.runner.device, self.runner.name, self.runner.uses_numpy

    @cached_property
    def runner(self) -> Runner:
        return self._build_runner(self.batch, self.float32_layers)

    def __call__(self, batch: Array) -> list[Array]:
        if not self._checked_varied_image:
            self._check_batch(batch)
        return self.runner(batch)

    def run_images(self, images: ImageBatch) -> list[Array]:
        if not self._checked_varied_image:
            self._check_batch(images.to_array() if self.uses_numpy else images.to_tensor(self.device))
        return self.runner.run_images(images)

    def preload(self) -> None:
        self.runner.preload()

    def supports_batch_size(self, image_count: int) -> bool:
        return self.runner.supports_batch_size(image_count)

    def add_batch_size(self, image_count: int) -> bool:
        is_added = self.runner.add_batch_size(image_count)
        self.batch = self.runner.batch
        return is_added

    def run_steps(self, images: ImageBatch) -> Iterator[tuple[FusedOp | None, str]]:
        return self.runner.run_steps(images)

    def _check_batch(self, batch: Array) -> None:
        varied_index = next((index for index, image in enumerate(batch) if image.min() < image.max()), None)
        if varied_index is None and self._checked_any_image:
            return
        image = batch[varied_index or 0][None]
        # Rebuilding can change other layers' methods, so repeat until no further layer is inexact.
        while inexact_layers := self.runner.find_inexact_layers(image) - self.float32_layers:
            self.float32_layers |= inexact_layers
            del self.runner  # frees its memory before the next one is built
            indices = ", ".join(map(str, sorted(self.float32_layers)))
            logger.info(f"precision=fast keeps float32 in layers {indices}, to stay within its error limit")
            self.name = f"{self.runner.name}, with float32 in layers {indices}"
        self._checked_any_image, self._checked_varied_image = True, varied_index is not None
