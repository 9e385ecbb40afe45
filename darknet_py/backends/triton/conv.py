"""Run one layer on the fused kernel: weight layout, tile sizes and tile selection."""

from collections.abc import Callable
from functools import partial
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from darknet_py.backends.eager import build_torch_convolution
from darknet_py.layers.convolutional import Convolutional

from .autotune import TORCH, Autotuner
from .conv_kernel import ACTIVATIONS, convolution_kernel

FILTER_GROUP_SIZE = 16  # the kernel writes filters in whole groups of this many
_MAX_THIN_DEPTH = 32  # inputs to a filter that fit in one step
# Rounding gives about a tenth of these. Plain TF32 in place of float32 would give 3e-4.
_TOLERANCE = {torch.float32: 5e-5, torch.float16: 1e-2}


class TileConfig(NamedTuple):
    """The block sizes and launch options of one kernel variant."""

    pixels: int
    filters: int
    depth: int
    warps: int
    stages: int


TILES = {
    torch.float16: [
        TileConfig(128, 256, 64, 8, 3),
        TileConfig(128, 128, 64, 4, 3),
        TileConfig(128, 128, 64, 8, 4),
        TileConfig(128, 64, 64, 4, 3),
        TileConfig(64, 64, 64, 4, 4),
        TileConfig(64, 32, 128, 4, 4),
        TileConfig(128, 64, 32, 4, 3),
        TileConfig(128, 32, 32, 4, 3),
        TileConfig(128, 32, 16, 4, 3),
    ],
    torch.float32: [
        TileConfig(128, 128, 32, 8, 3),
        TileConfig(128, 64, 32, 4, 3),
        TileConfig(64, 64, 32, 4, 4),
        TileConfig(64, 32, 64, 4, 3),
        TileConfig(128, 32, 32, 4, 3),
        TileConfig(128, 32, 16, 4, 3),
    ],
}


def is_supported(layer: Convolutional) -> bool:
    """Return whether the fused kernel supports `layer`."""
    is_standard = layer.groups == layer.dilation == 1 and layer.stride[0] == layer.stride[1]
    return is_standard and layer.activation in ACTIVATIONS and (_is_thin(layer) or layer.channels % 16 == 0)


class FusedConvolution:
    """A layer for which `is_supported` holds. `weights` and `biases` are folded, and in float32."""

    def __init__(
        self, layer: Convolutional, weights: Tensor, biases: Tensor, dtype: torch.dtype, tuner: Autotuner
    ) -> None:
        self._layer, self._tuner, padding_count = layer, tuner, -layer.filters % FILTER_GROUP_SIZE
        rows = pad(weights.permute(0, 2, 3, 1), (0, 0, 0, 0, 0, 0, 0, padding_count)).to(dtype).contiguous()
        self._biases = pad(biases, (0, padding_count))
        self._weights = _split_tf32(rows) if dtype == torch.float32 else (rows, rows)
        self._torch_convolution = build_torch_convolution(
            layer, rows[: layer.filters].permute(0, 3, 1, 2), biases.to(dtype)
        )
        self._tiles = {"-".join(map(str, tile)): tile for tile in TILES[dtype] if self._supports_tile(tile)}
        self._choices: dict[tuple[object, ...], str] = {}
        self.method = TORCH  # of the last call

    def __call__(self, x: Tensor, addend: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Return the output plus `addend`, in `out` if given. Both require a multiple of FILTER_GROUP_SIZE filters."""
        layer = self._layer
        key = (x.shape, *(None if tensor is None else tensor.stride() for tensor in (x, addend, out)))
        if key not in self._choices:
            self._choices[key] = self._select_method(x, addend, out, key)
        self.method = self._choices[key]
        if self.method == TORCH:
            return self._run_torch(x, addend, out)
        return self._launch_kernel(self._tiles[self.method], x, addend, out)[:, : layer.filters]

    def _supports_tile(self, tile: TileConfig) -> bool:
        channels = self._layer.channels
        if _is_thin(self._layer):
            depth_fits = tile.depth == _MAX_THIN_DEPTH
        else:  # the shallowest tiles are only for layers that take no others
            depth_fits = channels % tile.depth == 0 and (tile.depth > 16 or channels % 32 != 0)
        return depth_fits and tile.filters <= max(len(self._biases), 32)

    def _select_method(self, x: Tensor, addend: Tensor | None, out: Tensor | None, layout: tuple[object, ...]) -> str:
        layer = self._layer
        key = (layer.filters, layer.size, layer.stride, layer.padding, layer.activation, x.dtype, layout)
        if (cached_choice := self._tuner.read_cached_choice(key)) in (TORCH, *self._tiles):
            return str(cached_choice)
        x, addend = _create_noise_like(x), None if addend is None else _create_noise_like(addend)

        def run_variant(tile: TileConfig) -> list[Tensor]:
            return [self._launch_kernel(tile, x, addend, out)[:, : layer.filters]]

        variants: dict[str, Callable[[], list[Tensor]]] = {
            name: partial(run_variant, tile) for name, tile in self._tiles.items()
        }
        return self._tuner.select_variant(key, variants, lambda: [self._run_torch(x, addend, out)], _TOLERANCE[x.dtype])

    def _run_torch(self, x: Tensor, addend: Tensor | None, out: Tensor | None) -> Tensor:
        y = self._torch_convolution(x)
        if addend is not None:
            return torch.add(y, addend, out=y if out is None else out)
        return y if out is None else out.copy_(y)

    def _launch_kernel(self, tile: TileConfig, x: Tensor, addend: Tensor | None, out: Tensor | None) -> Tensor:
        layer, (image_count, channels, height, width) = self._layer, x.shape
        filters, (_, out_height, out_width) = len(self._biases), layer.shape
        if out is None:
            out = x.new_empty(image_count, out_height, out_width, filters).permute(0, 3, 1, 2)
        x, y = _flatten_pixels(x), _flatten_pixels(out)
        addend_rows = y if addend is None else _flatten_pixels(addend)
        convolution_kernel[(ceil(len(y) / tile.pixels) * ceil(filters / tile.filters),)](
            x, *self._weights, self._biases, addend_rows, y,
            len(y), height, width, out_height, out_width, channels, filters // FILTER_GROUP_SIZE,
            x.stride(0), y.stride(0), addend_rows.stride(0), layer.stride[0], layer.padding,
            layer.size, channels if _is_thin(layer) else 0, layer.activation, addend is not None,
            tile.pixels, tile.filters, tile.depth, num_warps=tile.warps, num_stages=tile.stages,
            enable_fp_fusion=True,
        )  # fmt: skip
        return out


def _is_thin(layer: Convolutional) -> bool:
    return layer.channels < 16 and layer.size**2 * layer.channels <= _MAX_THIN_DEPTH


def _split_tf32(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Split float32 into the nearest TF32 value, which has 13 fewer bits, and the remainder."""
    high = ((weights.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return high, weights - high


def _flatten_pixels(x: Tensor) -> Tensor:
    """Reshape (N, C, H, W) to (pixels, C). Channels-last tensors and their channel slices are not copied."""
    rows = x.permute(0, 2, 3, 1).flatten(0, 2)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _create_noise_like(x: Tensor) -> Tensor:
    """Return random values in the layout of `x`, whose real values could be all zero and pass any check."""
    noise = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    return noise.normal_(generator=torch.Generator(x.device).manual_seed(0))
