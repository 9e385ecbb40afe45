"""Choose the channels to remove, by their importance for each unit of inference cost."""

import numpy as np

from darknet_py.graph import Graph
from darknet_py.weights.channels import mixes_channels, trace_channels

# Widths that fill whole vector registers and tensor core tiles: multiples of 8 up to 32, and then of 16.
MIN_WIDTH, MAX_NARROW_WIDTH, WIDE_MULTIPLE = 8, 32, 16
# The time to read or write one value of a feature map, in FLOPs. Narrow layers spend most of their time on that.
FLOPS_PER_VALUE = 150


class ChannelSelector:
    """Removes blocks of channels from a mask over the channel ids of `ties`, until a FLOPs target is met."""

    def __init__(self, graph: Graph) -> None:
        self.ties = trace_channels(graph)
        self._initial_widths = np.array([group.shape[1] for group in self.ties.groups], int)
        layers = [layer for layer in graph.layers if layer.flops]
        self._layer_flops = np.array([layer.flops for layer in layers], float)
        self._mixes_channels = np.array([mixes_channels(layer) for layer in layers])
        tensor_indices = [[layer.inputs[0] for layer in layers], [layer.index for layer in layers]]
        self._value_counts = np.array(
            [
                [(graph.layers[index].shape if index >= 0 else graph.input).size for index in row]
                for row in tensor_indices
            ]
        )
        group_indices = np.full(self.ties.id_count, len(self.ties.groups))
        for group_index, group in enumerate(self.ties.groups):
            group_indices[group] = group_index
        # (groups, 2, layers): the fraction of a layer's input and output channels that are in each group.
        self._group_fractions = np.zeros((len(self.ties.groups) + 1, 2, len(layers)))
        for row, column in np.ndindex(2, len(layers)):
            ids = self.ties.ids[tensor_indices[row][column]]
            np.add.at(self._group_fractions[:, row, column], group_indices[ids], 1 / len(ids))
        self._group_fractions = self._group_fractions[:-1]

    @property
    def min_flops_fraction(self) -> float:
        """The fraction of the FLOPs that is left when every group has its minimum width."""
        return self._compute_flops_fraction(np.minimum(self._initial_widths, MIN_WIDTH))

    def compute_flops_fraction(self, keep_mask: np.ndarray) -> float:
        """Return the fraction of the FLOPs that is left after cutting the ids for which `keep_mask` is False."""
        return self._compute_flops_fraction(self._count_widths(keep_mask))

    def remove_channels(self, keep_mask: np.ndarray, importance: np.ndarray, flops_fraction: float) -> np.ndarray:
        """Return `keep_mask` without the least important blocks, so that at most `flops_fraction` is left."""
        keep_mask, widths = keep_mask.copy(), self._count_widths(keep_mask)
        # Each slice's ids in the order to keep them, and the importance of the first n columns.
        rankings = [
            np.take_along_axis(group, np.lexsort((-importance[group], ~keep_mask[group])), 1)
            for group in self.ties.groups
        ]
        totals = [np.append(0, importance[ranking].sum(0).cumsum()) for ranking in rankings]
        while self._compute_flops_fraction(widths) > flops_fraction and (widths > MIN_WIDTH).any():
            multiples = np.where(widths > MAX_NARROW_WIDTH, WIDE_MULTIPLE, MIN_WIDTH)
            next_widths, candidates = (widths - 1) // multiples * multiples, np.flatnonzero(widths > MIN_WIDTH)
            fractions = self._compute_channel_fractions(widths)
            removed_fractions = ((widths - next_widths) / self._initial_widths)[:, None, None] * self._group_fractions
            savings = self._compute_cost(fractions) - self._compute_cost(fractions - removed_fractions[candidates])
            losses = [totals[index][widths[index]] - totals[index][next_widths[index]] for index in candidates]
            best_index = candidates[np.argmin(np.divide(losses, savings))]
            widths[best_index] = next_widths[best_index]
        for ranking, width in zip(rankings, widths):
            keep_mask[ranking[:, width:]] = False
        return keep_mask

    def _count_widths(self, keep_mask: np.ndarray) -> np.ndarray:
        return np.array([keep_mask[group[0]].sum() for group in self.ties.groups], int)

    def _compute_channel_fractions(self, widths: np.ndarray) -> np.ndarray:
        """Return the (2, layers) fractions of the input and output channels that are left."""
        return 1 - np.tensordot(1 - widths / self._initial_widths, self._group_fractions, 1)

    def _compute_flops_fraction(self, widths: np.ndarray) -> float:
        return float(self._compute_flops(self._compute_channel_fractions(widths)) / self._layer_flops.sum())

    def _compute_flops(self, fractions: np.ndarray) -> np.ndarray:
        return (np.where(self._mixes_channels, fractions[..., 0, :], 1) * fractions[..., 1, :]) @ self._layer_flops

    def _compute_cost(self, fractions: np.ndarray) -> np.ndarray:
        return self._compute_flops(fractions) + FLOPS_PER_VALUE * (fractions * self._value_counts).sum((-2, -1))
