"""The network as the trainer runs it: several subdivisions per pass, through a backend's fused operations."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from darknet_py.backends.fusion import fuse_layers
from darknet_py.backends.training_ops import TrainingOps, concatenate_subdivisions, split_subdivisions
from darknet_py.graph import find_required_layers
from darknet_py.layers._overlay import match_shape
from darknet_py.layers.base import Layer
from darknet_py.layers.convolutional import Convolutional
from darknet_py.layers.maxpool import Maxpool
from darknet_py.network import LayerModule, Network, compute_outputs


@dataclass
class PassContext:
    """The settings and collected batch statistics of one forward pass."""

    subdivision_count: int = 1
    seed_generators: Callable[[int, int], None] = lambda subdivision, layer: None  # sets torch's generators
    autocast: Callable[[], AbstractContextManager] = nullcontext
    batch_statistics: list[Tensor] = field(default_factory=list)  # one per batch norm call, in order


class FusedLayer(nn.Module):
    """A layer, optionally fused with the following max-pool or shortcut. It shares the `Network`'s tensors."""

    def __init__(self, module: LayerModule, pool: Maxpool | None, operations: TrainingOps) -> None:
        super().__init__()
        self.layer, self.owner, self.pool, self.operations = module.layer, module.owner, pool, operations
        self._has_weights = bool(self.owner.layer.params())
        # The normalization applies the activation too, so the layer itself must not.
        self._activation = getattr(self.layer, "activation", "linear")
        self._linear_layer = cast(Any, self.layer)
        if self._activation != "linear":
            self._linear_layer = replace(self._linear_layer, activation="linear")

    @property
    def uses_batch_statistics(self) -> bool:
        return _uses_batch_statistics(self.owner)

    def forward(self, pass_context: PassContext, *inputs: Tensor) -> Tensor:
        if self.uses_batch_statistics:
            return self.forward_with_batch_statistics(pass_context, inputs[0], self.pool, *inputs[1:])
        if self.layer.is_stochastic:  # seed per subdivision, so results do not depend on the subdivisions per pass
            outputs = []
            for subdivision, minibatch in enumerate(split_subdivisions(inputs[0], pass_context.subdivision_count)):
                pass_context.seed_generators(subdivision, self.layer.index)
                outputs.append(self.layer.forward(self.owner, minibatch))
            return concatenate_subdivisions(outputs)
        # Only layers with weights are cast. torch would make an [upsample], and its route, float32.
        with pass_context.autocast() if self._has_weights else nullcontext():
            return self.layer.forward(self.owner, *inputs)

    def forward_with_batch_statistics(
        self, pass_context: PassContext, x: Tensor, pool: Maxpool | None, addend: Tensor | None = None
    ) -> Tensor:
        """Run the layer, normalizing each subdivision by its batch statistics."""
        overrides = {"norm": partial(self._normalize, pass_context, pool, addend)}
        if isinstance(self.layer, Convolutional):
            overrides["conv"] = partial(self.operations.convolve, self.layer, self.owner)
        with pass_context.autocast():
            return self._linear_layer.forward(_ModuleProxy(self.owner, overrides), x)

    @torch.no_grad()
    def recompute_unpooled(self, x: Tensor, pooled: Tensor) -> Tensor:
        """Return the bit-exact values that this layer's max-pool read when input `x` gave `pooled`."""
        if (unpooled := self.operations.recompute_unpooled(pooled)) is not None:
            return unpooled
        return (
            self.forward_with_batch_statistics(PassContext(), x, None)
            if self.uses_batch_statistics
            else self.layer.forward(self.owner, x)
        )

    def _normalize(self, pass_context: PassContext, pool: Maxpool | None, addend: Tensor | None, x: Tensor) -> Tensor:
        scales, biases = self.owner["scales"], self.owner["biases"]
        biases = torch.zeros_like(scales) if biases is None else biases
        # At an input size other than the cfg's, height or width may be odd, or `addend` may have another shape.
        fuse_pool = pool is not None and x.shape[2] % 2 == x.shape[3] % 2 == 0
        addend = None if addend is None else match_shape(addend, x)
        y, batch_statistics = self.operations.normalize(
            x, scales, biases, pass_context.subdivision_count, self._activation, fuse_pool, addend
        )
        pass_context.batch_statistics.append(batch_statistics)
        return pool.forward(self.owner, y) if pool and not fuse_pool else y


def _uses_batch_statistics(module: LayerModule) -> bool:
    """Return whether `module` normalizes by batch statistics. The result is constant during a run."""
    return module.owner.training and hasattr(module.owner, "norm")


@dataclass
class _ModuleProxy:
    """A proxy for a `LayerModule`, with some of its submodules replaced by the functions in `overrides`."""

    module: LayerModule
    overrides: dict[str, Any]

    def __getitem__(self, name: str) -> Tensor:
        return self.module[name]

    def __getattr__(self, name: str) -> Any:
        return self.overrides.get(name) or getattr(self.module, name)


class FusedNetwork(nn.Module):
    """Computes the `Network`'s outputs for each subdivision, without updating its rolling statistics."""

    def __init__(self, network: Network, operations: TrainingOps) -> None:
        super().__init__()
        graph, fused_ops_by_index = network.graph, {}
        for fused_op in fuse_layers(graph)[0]:  # inference also fuses across a [dropout], which training cannot
            is_adjacent = fused_op.last.inputs[0] == fused_op.layer.index
            is_fusable = isinstance(fused_op.last, operations.fusable_layer_types) and _uses_batch_statistics(
                network.layers[fused_op.layer.index]
            )
            if is_adjacent and is_fusable:
                fused_ops_by_index[fused_op.layer.index] = fused_op
        self.operations, self._output_indices = operations, graph.outputs
        self.layers: Any = nn.ModuleDict()  # keyed by the index of the last layer in each fused group
        self._execution_order: list[Layer] = []
        for layer in find_required_layers(graph):
            module, pool = network.layers[layer.index], None
            if layer.index - 1 in fused_ops_by_index:
                continue
            if layer.index in fused_ops_by_index:
                fused_op = fused_ops_by_index[layer.index]
                pool, inputs = fused_op.pool, (*layer.inputs, *fused_op.last.inputs[1:])
                layer = replace(layer, index=fused_op.last.index, inputs=inputs)
            self._execution_order.append(layer)
            self.layers[str(layer.index)] = FusedLayer(module, pool, operations)

    def forward(self, x: Tensor, pass_context: PassContext) -> list[Tensor]:
        def run_layer(layer: Layer, inputs: list[Tensor]) -> Tensor:
            return self.layers[str(layer.index)](pass_context, *inputs)

        return compute_outputs(self._execution_order, run_layer, x, self._output_indices)


class RollingStatistics:
    """Updates the rolling statistics of all batch norm layers for one iteration, in a few tensor operations."""

    def __init__(self, network: FusedNetwork, device: torch.device) -> None:
        norm_calls = [layer.owner.norm for layer in network.layers.values() if layer.uses_batch_statistics]
        norms = list(dict.fromkeys(norm_calls))  # `share_index` uses one several times
        channel_counts = [norm.num_features for norm in norms]
        self._rolling_statistics = torch.empty(2, sum(channel_counts), device=device)
        for norm, (mean, variance) in zip(norms, self._rolling_statistics.split(channel_counts, 1)):
            norm.running_mean = mean.copy_(norm.running_mean)
            norm.running_var = variance.copy_(norm.running_var)
        # For each channel of each call: its column index, its use count per subdivision, and its later use count.
        channel_rows = []
        for use_index, norm in enumerate(norm_calls):
            start = sum(channel_counts[: norms.index(norm)])
            use_counts = norm_calls.count(norm), norm_calls[use_index + 1 :].count(norm)
            channel_rows += [(start + channel, *use_counts) for channel in range(norm.num_features)]
        self._column_indices, self._use_counts, self._later_use_counts = (
            torch.tensor(channel_rows, device=device).long().view(-1, 3).T
        )

    def update_running_stats(self, batch_statistics: Tensor, momentum: float) -> None:
        """Apply the (subdivisions, 2, channels) `batch_statistics` in order, each with `momentum`, as C does."""
        later_subdivision_counts = torch.arange(len(batch_statistics) - 1, -1, -1, device=batch_statistics.device)[
            :, None, None
        ]
        weights = momentum * (1 - momentum) ** (later_subdivision_counts * self._use_counts + self._later_use_counts)
        increment = (weights * (batch_statistics - self._rolling_statistics[:, self._column_indices])).sum(0)
        self._rolling_statistics.index_add_(1, self._column_indices, increment)
