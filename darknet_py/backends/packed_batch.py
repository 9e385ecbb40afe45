"""Upload a batch's pixels in one copy, and resize them on the device."""

from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from darknet_py.inference.preprocess import ImageBatch, PlannedImage
from darknet_py.ops.resize import LETTERBOX_FILL, ResizePlan


class PackedBatch(ImageBatch):
    """An `ImageBatch` that is resized on the device. Its uint8 pixels are uploaded in one copy."""

    def __init__(self, images: Sequence[PlannedImage], pin_memory: bool) -> None:
        super().__init__(images)
        rows = [pixels.reshape(-1, pixels.shape[2]) for pixels, _ in images]
        starts = np.cumsum([0, *map(len, rows)])
        allocate_on_host = partial(torch.empty, device="cpu", pin_memory=pin_memory)
        self._pixels = allocate_on_host((starts[-1], rows[0].shape[1]), dtype=torch.uint8)
        np.concatenate(rows, out=self._pixels.numpy())
        self._height = self.plans[0].target_size[1]
        tables = [_build_interpolation_table(plan) for plan in self.plans]
        self._interpolation_table = allocate_on_host((4, len(images), tables[0].shape[1]), dtype=torch.float64)
        np.stack(tables, 1, out=self._interpolation_table.numpy())
        self._interpolation_table.numpy()[:2, :, : self._height] += starts[:-1, None]

    def to_tensor(self, device: torch.device | str) -> Tensor:
        return resize_packed(*self.upload(device), self._height)

    def upload(self, device: torch.device | str) -> tuple[Tensor, Tensor]:
        """Upload the pixels and interpolation table. Pixels are padded to a power of 2, so that few shapes occur."""
        pixel_count, channels = self._pixels.shape
        pixels = torch.empty((1 << pixel_count.bit_length(), channels), dtype=torch.uint8, device=device)
        pixels[:pixel_count].copy_(self._pixels, non_blocking=True)
        return pixels, self._interpolation_table.to(device, non_blocking=True)


def resize_packed(pixels: Tensor, interpolation_table: Tensor, height: int) -> Tensor:
    """Compute the network's input, of `height` rows, from the result of `PackedBatch.upload`."""
    rows, columns = interpolation_table[:, :, :height, None], interpolation_table[:, :, None, height:]
    (above, below), (left, right) = rows[:2].long(), columns[:2].long()
    row_weight, column_weight = rows[2, ..., None].float(), columns[2, ..., None].float()
    upper, lower = (
        pixels[row + left].float().lerp(pixels[row + right].float(), column_weight) for row in (above, below)
    )
    image_mask = rows[3, ..., None].bool() & columns[3, ..., None].bool()
    return torch.where(image_mask, upper.lerp(lower, row_weight).flip(3) / 255, LETTERBOX_FILL).permute(0, 3, 1, 2)


@lru_cache(maxsize=512)
def _build_interpolation_table(plan: ResizePlan) -> np.ndarray:
    """Return a (4, height + width) table with an entry for each input row, then each input column.

    An entry holds the offsets of the two interpolated lines, the second's weight, and 0 in the padding, else 1.
    """
    (width, height), (left, _, top, _) = plan.target_size, plan.padding
    table = np.zeros((4, height + width))
    for (low, high, weight), start, stride in zip(
        plan.compute_interpolation_tables(), (top, height + left), (plan.source_size[0], 1)
    ):
        table[:, start : start + len(low)] = low * stride, high * stride, weight, np.ones(len(low))
    return table
