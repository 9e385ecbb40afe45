"""Batch normalisation and its activation, with separate statistics for each subdivision of a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import max_pool2d, pixel_shuffle

from darknet_py.backends.training_ops import TrainingOps
from darknet_py.layers.base import BATCH_NORM_EPS
from darknet_py.layers.maxpool import Maxpool
from darknet_py.layers.shortcut import Shortcut

from .autotune import Autotuner

ACTIVATIONS = ("linear", "leaky", "relu", "mish", "swish")
# The four sweeps over a tensor: two for the output, and two for the gradients.
MOMENTS, OUTPUT, SUMS, GRADIENT = (tl.constexpr(job) for job in range(4))
_EPS = tl.constexpr(BATCH_NORM_EPS)
_TILE_ELEMENTS, _TARGET_PROGRAM_COUNT = (
    2048,
    2048,
)  # values that a program holds at once; programs that a sweep aims for
_PROBE_VALUES = 1 << 23  # enough to time the device, not the launches
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # a few roundings of the type


@triton.jit
def compute_activation_and_slope(z, ACTIVATION: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the activation and its derivative."""
    if ACTIVATION == "leaky":
        slope = tl.where(z > 0, 1.0, 0.1)
        y = z * slope
    elif ACTIVATION == "relu":
        slope = tl.where(z > 0, 1.0, 0.0)
        y = z * slope
    elif ACTIVATION == "mish":
        e = tl.exp(tl.minimum(z, 20.0))
        t = e * (e + 2) / (e * (e + 2) + 2)
        y, slope = z * t, t + z * (1 - t * t) * e / (1 + e)
    elif ACTIVATION == "swish":
        t = 1 / (1 + tl.exp(-z))
        y, slope = z * t, t + z * t * (1 - t)
    else:
        y, slope = z, tl.full(z.shape, 1.0, tl.float32)
    return y, slope


@triton.jit
def load_centered(pointers, mask, mean):  # type: ignore[no-untyped-def]
    """Load float32 values minus `mean`, with zeros outside `mask`."""
    return tl.where(mask, tl.load(pointers, mask, 0.0).to(tl.float32) - mean[None, :], 0.0)


@triton.jit(do_not_specialize=["rows", "span", "width"])
def ghost_norm_kernel(  # type: ignore[no-untyped-def]
    x, other, out, moments, sums, scales, biases, batch_statistics, rows, channels, span, width,
    JOB: tl.constexpr, ACTIVATION: tl.constexpr, POOL: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Process `span` of one subdivision's `rows` of output, `width` to a line, for a block of channels.

    `x` has POOL² times as many. `other` is the output's gradient, or for OUTPUT, None or what to add.
    MOMENTS and SUMS write two sums for each program and channel. Added up, they are `moments` and `sums`.
    """
    part, subdivision = tl.program_id(1), tl.program_id(2)
    if JOB == MOMENTS or JOB == SUMS:  # noqa: SIM109 (Triton has no `in`)
        # Going backwards starts at what the cache still holds, and ends where the next sweep starts.
        part, subdivision = tl.num_programs(1) - 1 - part, tl.num_programs(2) - 1 - subdivision
    channel = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    channel_mask, start = channel < channels, subdivision.to(tl.int64) * rows * channels
    pair, count, x_start = subdivision * 2 * channels + channel, rows * POOL * POOL, start * POOL * POOL
    mean = tl.load(x + x_start + channel, channel_mask, 0.0).to(tl.float32)  # shift by a sample, to avoid cancellation
    if JOB != MOMENTS:
        shift = tl.load(moments + pair, channel_mask, 0.0) / count
        variance = tl.maximum(tl.load(moments + pair + channels, channel_mask, 0.0) / count - shift * shift, 0.0)
        mean += shift
        inverse_std = tl.rsqrt(variance + _EPS)[None, :]
        scale = tl.load(scales + channel, channel_mask, 0.0)[None, :]
        bias = tl.load(biases + channel, channel_mask, 0.0)[None, :]
    if JOB == OUTPUT:  # noqa: SIM102 (one test is made when compiling, and one when running)
        if part == 0:
            tl.store(batch_statistics + pair, mean, channel_mask)
            tl.store(batch_statistics + pair + channels, variance * count / (count - 1), channel_mask)
    if JOB == GRADIENT:
        offset = tl.load(sums + pair, channel_mask, 0.0)[None, :] / count
        projection = tl.load(sums + pair + channels, channel_mask, 0.0)[None, :] / count
    first, second = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    tiles = tl.cdiv(tl.minimum(span, rows - part * span), ROWS)
    for tile in range(tiles):
        row = part * span + tl.arange(0, ROWS)
        if JOB == MOMENTS or JOB == SUMS:  # noqa: SIM109
            row += (tiles - 1 - tile) * ROWS
        else:
            row += tile * ROWS
        mask = (row < rows)[:, None] & channel_mask[None, :]
        offsets = start + row[:, None] * channels + channel[None, :]
        if POOL == 2:
            row = row * 4 - row % width * 2
        corner = x_start + row[:, None] * channels + channel[None, :]
        value = load_centered(x + corner, mask, mean)
        argmax = tl.zeros((ROWS, CHANNELS), tl.int32)
        for cell in tl.static_range(1, POOL * POOL):  # the first largest output of a block takes its gradient
            candidate = load_centered(x + corner + (cell // 2 * 2 * width + cell % 2) * channels, mask, mean)
            is_larger = candidate * scale > value * scale
            value, argmax = tl.where(is_larger, candidate, value), tl.where(is_larger, cell, argmax)
        if JOB == MOMENTS:
            first += value
            second += value * value
        else:
            y, slope = compute_activation_and_slope(value * inverse_std * scale + bias, ACTIVATION)
            if JOB == OUTPUT:
                if other is not None:
                    y += tl.load(other + offsets, mask, 0.0).to(tl.float32)
                tl.store(out + offsets, y.to(out.dtype.element_ty), mask)
            else:
                dz = tl.load(other + offsets, mask, 0.0).to(tl.float32) * slope
                if JOB == SUMS:
                    first += dz
                    second += dz * value * inverse_std
                else:
                    for cell in tl.static_range(POOL * POOL):
                        cell_offsets = corner + (cell // 2 * 2 * width + cell % 2) * channels
                        if POOL == 2:
                            value = load_centered(x + cell_offsets, mask, mean)
                        dx = tl.where(argmax == cell, dz, 0.0) - offset - value * inverse_std * projection
                        tl.store(out + cell_offsets, (dx * scale * inverse_std).to(out.dtype.element_ty), mask)
    if JOB == MOMENTS or JOB == SUMS:  # noqa: SIM109
        target = out + (subdivision * tl.num_programs(1) + part) * 2 * channels + channel
        tl.store(target, tl.sum(first, 0), channel_mask)
        tl.store(target + channels, tl.sum(second, 0), channel_mask)


def compute_tile_shape(channels: int) -> tuple[int, int]:
    """Return the row count and channel count that a program holds at once."""
    tile_channels = min(128, triton.next_power_of_2(channels))
    return _TILE_ELEMENTS // tile_channels, tile_channels


def _launch_kernel(activation: str, pool: int, subdivisions: int, job: Any, x: Tensor, **tensors: Any) -> Tensor:
    image_count, channels, height, width = *x.shape[:2], x.shape[2] // pool, x.shape[3] // pool
    rows, (tile_rows, tile_channels) = image_count // subdivisions * height * width, compute_tile_shape(channels)
    columns = triton.cdiv(channels, tile_channels)
    span = (
        triton.cdiv(triton.cdiv(rows, tile_rows), max(1, _TARGET_PROGRAM_COUNT // (subdivisions * columns))) * tile_rows
    )
    part_count, is_reduction = triton.cdiv(rows, span), job is MOMENTS or job is SUMS
    if is_reduction:
        out = x.new_empty(subdivisions, part_count, 2, channels, dtype=torch.float32)
    else:
        shape = (image_count, channels, height, width) if job is OUTPUT else x.shape
        out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    terms = (tensors.get(name) for name in ("moments", "sums", "scales", "biases", "measured"))
    sizes, constants = (rows, channels, span, width), (job.value, activation, pool, tile_rows, tile_channels)
    ghost_norm_kernel[columns, part_count, subdivisions](
        x, tensors.get("other"), out, *terms, *sizes, *constants, enable_fp_fusion=True
    )
    return out.sum(1) if is_reduction else out  # in a fixed order, so that runs repeat


class GhostNorm(torch.autograd.Function):
    """`TrainingOps.normalize`, for one of ACTIVATIONS."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scales: Tensor, biases: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        subdivisions, activation, pool, addend = options
        x = x.contiguous(memory_format=torch.channels_last)
        addend = None if addend is None else addend.contiguous(memory_format=torch.channels_last)
        moments = _launch_kernel("linear", 1, subdivisions, MOMENTS, x)
        batch_statistics = torch.empty_like(moments)
        ctx.save_for_backward(x, moments, scales, biases)
        ctx.mark_non_differentiable(batch_statistics)
        ctx.set_materialize_grads(False)
        ctx.launch = partial(_launch_kernel, activation, 2 if pool else 1, subdivisions)
        terms = {"moments": moments, "scales": scales, "biases": biases, "other": addend}
        return ctx.launch(OUTPUT, x, measured=batch_statistics, **terms), batch_statistics

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, moments, scales, biases = ctx.saved_tensors
        dy = dy.contiguous(memory_format=torch.channels_last)
        terms = {"moments": moments, "scales": scales, "biases": biases, "other": dy}
        sums = ctx.launch(SUMS, x, **terms)
        d_biases, d_scales = sums.sum(0)
        dx = ctx.launch(GRADIENT, x, sums=sums, **terms)
        return dx, d_scales, d_biases, None, None, None, dy if ctx.needs_input_grad[-1] else None


class KernelVariant(NamedTuple):
    """The parameters that determine which code Triton compiles."""

    dtype: torch.dtype
    channels: int
    activation: str
    pool: bool
    has_addend: bool


class TritonTrainingOps(TrainingOps):
    """Uses each kernel variant that is correct on this GPU and faster than torch."""

    fusable_layer_types = (Maxpool, Shortcut)

    def __init__(self, tuner: Autotuner) -> None:
        self.choices: dict[KernelVariant, str] = {}
        self._tuner = tuner

    def normalize(
        self,
        x: Tensor,
        scales: Tensor,
        biases: Tensor,
        subdivisions: int,
        activation: str,
        pool: bool = False,
        addend: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        variant = KernelVariant(x.dtype, x.shape[1], activation, pool, addend is not None)
        is_supported = activation in ACTIVATIONS and x.numel() // subdivisions < 1 << 30  # its offsets have 32 bits
        if is_supported and variant not in self.choices:
            self.choices[variant] = self._tuner.read_cached_choice(variant) or self._select_method(variant, x.device)
        if is_supported and self.choices[variant] == "triton":
            return GhostNorm.apply(x, scales, biases, subdivisions, activation, pool, addend)
        return super().normalize(x, scales, biases, subdivisions, activation, pool, addend)

    def _select_method(self, variant: KernelVariant, device: torch.device) -> str:
        rng, channels = torch.Generator(device).manual_seed(0), variant.channels

        def sample_uniform(*shape: int) -> Tensor:
            return torch.rand(shape, device=device, generator=rng)

        def to_channels_last(values: Tensor) -> Tensor:
            return values.to(variant.dtype).contiguous(memory_format=torch.channels_last)

        # Two subdivisions with different statistics. No value is near the mean or near another in its 2×2 block,
        # where rounding could change the gradient.
        blocks = 2, channels, max(_PROBE_VALUES // (8 * 19 * channels), 4), 19
        ranks = (sample_uniform(*blocks) * 4).floor()[:, :, None] + torch.arange(4, device=device).view(4, 1, 1)
        signs = torch.where(sample_uniform(*blocks) < 0.5, -1, 1)[:, :, None]
        x = pixel_shuffle((signs * (1 + ranks % 4 * 0.3)).flatten(1, 2), 2)
        x[1] = 2 * x[1] + 0.5
        x, scales, biases = to_channels_last(x), 0.75 + sample_uniform(channels) / 2, sample_uniform(channels) / 10
        source = max_pool2d(x, 2) if variant.pool else x
        dy = to_channels_last(sample_uniform(*source.shape) + source / 8)
        addend = to_channels_last(sample_uniform(*x.shape)) if variant.has_addend else None

        @torch.enable_grad()
        def compute_results(normalize: Callable[..., tuple[Tensor, Tensor]]) -> list[Tensor]:
            inputs = [tensor.detach().requires_grad_() for tensor in (x, scales, biases)]
            y, batch_statistics = normalize(*inputs, 2, variant.activation, variant.pool, addend)
            return [y.detach(), batch_statistics, *torch.autograd.grad(y, inputs, dy)]

        triton_workload, reference = (
            partial(compute_results, GhostNorm.apply),
            partial(compute_results, super().normalize),
        )
        return self._tuner.select_variant(variant, {"triton": triton_workload}, reference, _TOLERANCES[variant.dtype])
