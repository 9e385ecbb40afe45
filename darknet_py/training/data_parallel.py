"""Partition a batch across ranks, and synchronize batch normalization between them."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed

from darknet_py.backends.training_ops import TrainingOps
from darknet_py.distributed import DistributedContext
from darknet_py.graph import Graph
from darknet_py.layers.activation import apply_activation
from darknet_py.layers.base import BATCH_NORM_EPS


def should_split_minibatches(graph: Graph, context: DistributedContext) -> bool:
    """Return whether each subdivision is split across ranks, because `world_size` does not divide `subdivisions`."""
    return bool(graph.net.subdivisions % context.world_size)


def partition_batch(graph: Graph, context: DistributedContext) -> list[range]:
    """Return this rank's sample indices in the batch, for each subdivision that it processes."""
    minibatch_size, subdivision_count = graph.net.minibatch, graph.net.subdivisions
    rank, world_size = context.rank, context.world_size
    minibatches = [
        range(start, start + minibatch_size) for start in range(0, subdivision_count * minibatch_size, minibatch_size)
    ]
    if not should_split_minibatches(graph, context):
        return minibatches[rank * subdivision_count // world_size : (rank + 1) * subdivision_count // world_size]
    if minibatch_size < world_size:
        message = (
            f"{subdivision_count} subdivisions of {minibatch_size} images cannot be shared by {world_size} processes"
        )
        raise graph.sections[0].make_error(message, "subdivisions", f"use a multiple of {world_size}")
    start, stop = list(pairwise(index * minibatch_size // world_size for index in range(world_size + 1)))[rank]
    return [minibatch[start:stop] for minibatch in minibatches]


class SyncBatchNormOps(TrainingOps):
    """Batch normalization of a minibatch that is split across ranks. torch's SyncBatchNorm runs on GPUs only."""

    def normalize(
        self, x: Tensor, scales: Tensor, biases: Tensor, subdivisions: int, activation: str, *_: object
    ) -> tuple[Tensor, Tensor]:
        values = x.movedim(1, -1).float()
        rows = values.flatten(0, -2)
        sums = AllReduceSum.apply(torch.cat((rows.sum(0), rows.new_full((1,), len(rows)))))
        mean, value_count = sums[:-1] / sums[-1], sums[-1].detach()
        variance = AllReduceSum.apply((rows - mean).square().sum(0)) / value_count
        values = (values - mean) * (scales * (variance + BATCH_NORM_EPS).rsqrt()) + biases
        batch_statistics = torch.stack((mean, variance * value_count / (value_count - 1))).detach()
        return apply_activation(activation, values.movedim(-1, 1).to(x.dtype)), batch_statistics[None]


class AllReduceSum(torch.autograd.Function):
    """A differentiable sum over all ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return AllReduceSum.forward(ctx, gradient)
