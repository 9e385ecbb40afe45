"""The two training operations that a backend may override, implemented in torch."""

import torch
from torch import Tensor
from torch.nn.functional import batch_norm, max_pool2d

from darknet_py.layers.activation import apply_activation
from darknet_py.layers.base import BATCH_NORM_EPS, Layer, Tensors
from darknet_py.layers.convolutional import Convolutional


class TrainingOps:
    """The reference implementation. A subclass overrides what it accelerates, and delegates other shapes here."""

    # The layer types after a convolution that are faster when fused into `normalize`.
    fusable_layer_types: tuple[type[Layer], ...] = ()

    def convolve(self, layer: Convolutional, p: Tensors, x: Tensor) -> Tensor:
        """Return `p.conv(x)`, for a layer with batch norm."""
        return p.conv(x)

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
        """Normalize each subdivision of `x` by its batch statistics, and apply `activation`.

        `pool` then takes the maximum of each 2×2 block, or `addend` is added.
        Also returns those statistics, as (subdivisions, 2, channels) means and unbiased variances.
        """
        # At a momentum of 1, torch's rolling statistics become the measured ones.
        batch_statistics = [scales.new_zeros(2, len(scales)) for _ in range(subdivisions)]
        parts = [
            batch_norm(part, statistics[0], statistics[1], scales, biases, True, 1.0, BATCH_NORM_EPS)
            for part, statistics in zip(split_subdivisions(x, subdivisions), batch_statistics)
        ]
        y = apply_activation(activation, concatenate_subdivisions(parts))
        if pool:
            y = max_pool2d(y, 2)
        return y if addend is None else y + addend, torch.stack(batch_statistics)

    def recompute_unpooled(self, pooled: Tensor) -> Tensor | None:
        """Return what `normalize` pooled into `pooled`, or None if `pool=False` would give the same bits."""
        return None


def split_subdivisions(x: Tensor, subdivisions: int) -> tuple[Tensor, ...]:
    """Split `x` into `subdivisions` chunks along the batch axis."""
    return x.chunk(subdivisions) if subdivisions > 1 else (x,)  # the gradient of one chunk would be a copy


def concatenate_subdivisions(parts: list[Tensor]) -> Tensor:
    """Concatenate `parts` along the batch axis, without copying a single part."""
    return torch.cat(parts) if len(parts) > 1 else parts[0]
