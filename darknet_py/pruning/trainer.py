"""A trainer that measures the importance of channels, and masks more of them as the run proceeds."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor

from darknet_py.network import Network
from darknet_py.training.distillation import DistillationTrainer
from darknet_py.weights.channels import mixes_channels

from .selection import ChannelSelector

logger = logging.getLogger(__name__)
ROUND_COUNT = 20
# Channels are masked in this part of the run. After it, the rolling statistics and the moving average converge.
START_FRACTION, END_FRACTION = 0.05, 0.8
IMPORTANCE_DECAY = 0.5  # applied after each round, so that recent iterations count more
KEEP_MASK_KEY, IMPORTANCE_KEY = "pruning.keep_mask", "pruning.importance"  # in the state file


class PruningTrainer(DistillationTrainer):
    """Masks a channel by zeroing the weights that read it. No shape changes, so CUDA graphs stay valid.

    A channel's importance is the sum over iterations of the squared first-order change in the loss from masking it.
    """

    def __init__(self, *args: Any, teacher: Network, flops_fraction: float) -> None:
        super().__init__(*args, teacher=teacher)
        self.selector, self.flops_fraction = ChannelSelector(self.graph), flops_fraction
        ties, device = self.selector.ties, self.backend.device
        self.keep_mask = torch.ones(ties.id_count, dtype=torch.bool, device=device)
        self.importance = torch.zeros(ties.id_count, dtype=torch.float64, device=device)
        layers = [layer for layer in self.graph.layers if mixes_channels(layer) and layer.parameter_count]
        input_ids = [ties.ids[layer.inputs[0]] for layer in layers]
        self._input_ids = torch.from_numpy(np.concatenate(input_ids)).to(device)
        self._channel_counts = [len(ids) for ids in input_ids]
        self._kernels = [
            (self.network.layers[layer.index]["weights"], getattr(layer, "groups", 1), channel_count)
            for layer, channel_count in zip(layers, self._channel_counts)
        ]

    @torch.no_grad()
    def update_weights(self, iteration: int) -> float:
        self._accumulate_importance()
        learning_rate = super().update_weights(iteration)
        round_index = self._count_rounds(iteration)
        if round_index > self._count_rounds(iteration - 1) or iteration == self.graph.net.max_batches:
            self._mask_channels(self.flops_fraction ** (round_index / ROUND_COUNT))
        masks = self.keep_mask[self._input_ids].float().split(self._channel_counts)
        for (kernel, groups, channel_count), mask in zip(self._kernels, masks):
            _view_by_input_channel(kernel, groups, channel_count).mul_(mask.view(groups, 1, -1, 1))
        return learning_rate

    def get_state(self) -> dict[str, np.ndarray]:
        state = {KEEP_MASK_KEY: self.keep_mask.cpu().numpy(), IMPORTANCE_KEY: self.importance.cpu().numpy()}
        return super().get_state() | state

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        super().load_state(state)
        if KEEP_MASK_KEY in state:
            self.keep_mask.copy_(torch.from_numpy(state[KEEP_MASK_KEY]))
            self.importance.copy_(torch.from_numpy(state[IMPORTANCE_KEY]))

    def _accumulate_importance(self) -> None:
        changes = [
            _view_by_input_channel(kernel * kernel.grad, groups, channel_count).sum((1, 3)).flatten()
            for kernel, groups, channel_count in self._kernels
        ]
        squares = torch.zeros_like(self.importance).index_add_(0, self._input_ids, torch.cat(changes).double()).square()
        # Normalizing removes the fp16 loss scale, and an iteration whose gradients overflow adds nothing.
        self.importance += (squares / squares.sum()).nan_to_num(0, 0, 0)

    def _count_rounds(self, iteration: int) -> int:
        """Return the number of rounds that are due after the 1-based `iteration`."""
        progress = (iteration / self.graph.net.max_batches - START_FRACTION) / (END_FRACTION - START_FRACTION)
        return min(max(int(progress * ROUND_COUNT), 0), ROUND_COUNT)

    def _mask_channels(self, flops_fraction: float) -> None:
        self.context.broadcast_from_rank_zero([self.importance])  # a GPU's index_add_ rounds differently on each rank
        keep_mask, importance = self.keep_mask.cpu().numpy(), self.importance.cpu().numpy()
        new_mask = self.selector.remove_channels(keep_mask, importance, flops_fraction)
        if (new_mask != keep_mask).any():
            logger.info(f"Pruned to {self.selector.compute_flops_fraction(new_mask):.1%} of the FLOPs")
        self.keep_mask.copy_(torch.from_numpy(new_mask))
        self.importance *= IMPORTANCE_DECAY


def _view_by_input_channel(kernel: Tensor, groups: int, channel_count: int) -> Tensor:
    """Return a (groups, group filters, group channels, taps) view of a convolution's or a matrix's weights."""
    return kernel.view(groups, len(kernel) // groups, channel_count // groups, -1)
