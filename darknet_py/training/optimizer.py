"""Darknet's weight update, and the per-layer freeze rules."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from darknet_py.graph import Graph, find_required_layers
from darknet_py.layers.base import Layer, ParamRole
from darknet_py.network import Network
from darknet_py.weights.io import LayerWeights

from .schedule import compute_learning_rate, get_batch_size

EMA_LEAD_ITERATIONS = 1000  # C's margin for the rolling statistics to adapt to the averaged weights


class FreezeState(NamedTuple):
    """The training operations that apply to a layer in one iteration."""

    requires_grad: bool
    is_updated: bool  # weight decay and momentum apply
    uses_batch_statistics: bool  # batch norm uses the minibatch's statistics and updates the rolling ones


def get_freeze_states(graph: Graph, iteration: int) -> list[FreezeState]:
    """Return each layer's state, from `freeze`, `stopbackward`, `train_only_bn`, `dont_update` and `burnin_update`."""
    last_stopped_index = last_frozen_index = last_bn_only_index = -1
    stopbackward_freezes = graph.dialect.stopbackward_freezes
    for layer in graph.layers:
        stop_iteration = layer.schedule.stopbackward
        if stop_iteration == 1 or (stop_iteration and (iteration <= stop_iteration or not stopbackward_freezes)):
            last_stopped_index = layer.index
        if stop_iteration == 1 and stopbackward_freezes:
            last_frozen_index = layer.index - 1
        if layer.schedule.train_only_bn:
            last_bn_only_index = layer.index
    last_frozen_index = max(last_frozen_index, graph.settings.freeze - 1)
    required_indices = {layer.owner_index for layer in find_required_layers(graph)}
    freeze_states = []
    for layer in graph.layers:
        first_update_iteration = max(layer.schedule.dont_update + 1, layer.schedule.burnin_update * graph.net.burn_in)
        is_updated = layer.index > max(last_frozen_index, last_bn_only_index) and iteration >= first_update_iteration
        requires_grad = is_updated and layer.index > last_stopped_index and layer.index in required_indices
        freeze_states.append(FreezeState(requires_grad, is_updated, layer.index > last_frozen_index))
    return freeze_states


class Optimizer:
    """C's SGD or Adam, for gradients that are means over the batch, as `compute_loss` gives them."""

    def __init__(self, network: Network, seed: int = 0, scaler: torch.amp.GradScaler | None = None) -> None:
        self.network, self.net, self.seed = network, network.graph.net, seed
        self.scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.trainable_tensors: dict[str, tuple[Layer, ParamRole, Tensor]] = {
            f"{layer.index}.{param.name}": (layer, param.role, module[param.name])
            for layer, module in zip(network.graph.layers, network.layers)
            for param in layer.params()
            if param.role is not ParamRole.STATISTIC
        }
        self.moving_averages: dict[str, Tensor] = {}
        self.freeze_states: list[FreezeState] = []
        # Every `.grad` is a view of this buffer: one tensor to zero and all-reduce, at a fixed address.
        aligned_sizes = [-(-tensor.numel() // 16) * 16 for _, _, tensor in self.trainable_tensors.values()]
        self.gradients = next(network.parameters()).new_zeros(sum(aligned_sizes))
        self._gradient_slices = self.gradients.split(aligned_sizes)
        tensors_by_group = defaultdict(list)
        for layer, role, tensor in self.trainable_tensors.values():
            tensors_by_group[layer.schedule.learning_rate, self._get_weight_decay(role)].append(tensor)
        self.torch_optimizer = self._create_torch_optimizer(
            [{"params": tensors, "factor": key[0], "weight_decay": key[1]} for key, tensors in tensors_by_group.items()]
        )
        is_adam = "betas" in self.torch_optimizer.defaults
        state_names = ["exp_avg", "exp_avg_sq"] if is_adam else ["momentum_buffer"] if self.net.momentum else []
        for _, _, tensor in self.trainable_tensors.values():  # allocated now, since layers may unfreeze later
            self.torch_optimizer.state[tensor] = {name: torch.zeros_like(tensor) for name in state_names}
            if is_adam:
                self.torch_optimizer.state[tensor]["step"] = tensor.new_zeros(())

    def get_learning_rate(self, iteration: int) -> float:
        """Return the learning rate of the 1-based `iteration`."""
        return compute_learning_rate(self.net, iteration, self.seed)

    def get_layer_weights(self) -> LayerWeights:
        """Return a copy of the weights to save and evaluate."""
        return self.network.get_layer_weights()

    def prepare_iteration(self, iteration: int) -> None:
        """Put the network in training mode, apart from the layers that are frozen in this iteration."""
        freeze_states = get_freeze_states(self.network.graph, iteration)
        if freeze_states == self.freeze_states:
            return
        self.freeze_states, self.network.training = freeze_states, True
        for module, state in zip(self.network.layers, freeze_states):
            module.train(state.uses_batch_statistics).requires_grad_(state.requires_grad)
        for (layer, _, tensor), gradient_slice in zip(self.trainable_tensors.values(), self._gradient_slices):
            is_updated = freeze_states[layer.index].is_updated
            tensor.grad = gradient_slice.as_strided(tensor.shape, tensor.stride()) if is_updated else None

    @torch.no_grad()
    def update_weights(self, iteration: int) -> float:
        """Apply and zero the gradients of the prepared 1-based `iteration`, and return its learning rate."""
        learning_rate = self.get_learning_rate(iteration)
        for group in self.torch_optimizer.param_groups:
            group["lr"] = learning_rate * group["factor"]
        if any(self.freeze_states[layer.index].is_updated for layer, _, _ in self.trainable_tensors.values()):
            self._apply_gradients()
        self.gradients.zero_()
        for layer, role, tensor in self.trainable_tensors.values():
            clip_limit = layer.schedule.clip or self.net.clip
            if clip_limit and role is ParamRole.DECAYED and self.freeze_states[layer.index].is_updated:
                tensor.clamp_(-clip_limit, clip_limit)
        self._update_moving_average(iteration)
        return learning_rate

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the momentum buffers, Adam moments and moving averages, keyed as in the state file."""
        state = {key: tensor.cpu().numpy() for key, tensor in self._get_state_tensors().items()}
        return state | {f"{key}.average": tensor.cpu().numpy() for key, tensor in self.moving_averages.items()}

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        """Load the result of `get_state`. Missing entries, as after a change from SGD to Adam, stay at zero."""
        self.moving_averages = {
            key: torch.empty_like(tensor)
            for key, (_, _, tensor) in self.trainable_tensors.items()
            if f"{key}.average" in state
        }
        averages = {f"{key}.average": tensor for key, tensor in self.moving_averages.items()}
        for key, tensor in (self._get_state_tensors() | averages).items():
            if key in state:
                tensor.copy_(torch.from_numpy(state[key]))

    def _get_weight_decay(self, role: ParamRole) -> float:
        return self.net.decay if role is ParamRole.DECAYED or self.net.adam else 0.0  # C's Adam decays everything

    def _create_torch_optimizer(self, parameter_groups: list[dict]) -> torch.optim.Optimizer:
        net = self.net
        if not net.adam:
            return torch.optim.SGD(parameter_groups, momentum=net.momentum, fused=True)
        return torch.optim.Adam(parameter_groups, betas=(net.B1, net.B2), eps=net.eps / get_batch_size(net), fused=True)

    def _apply_gradients(self) -> None:
        self.scaler.step(self.torch_optimizer)
        self.scaler.update()

    def _get_state_tensors(self) -> dict[str, Tensor]:
        return {
            f"{key}.{name}": state_tensor
            for key, (_, _, tensor) in self.trainable_tensors.items()
            for name, state_tensor in self.torch_optimizer.state[tensor].items()
        }

    def _update_moving_average(self, iteration: int) -> None:
        """Average the weights by `ema_alpha` from `max_batches // 2`, and copy the average in at `end_iteration`."""
        end_iteration = self.net.max_batches - EMA_LEAD_ITERATIONS
        if not (self.net.ema_alpha and self.net.max_batches // 2 <= iteration <= end_iteration):
            return
        for key, (_, _, tensor) in self.trainable_tensors.items():
            if key not in self.moving_averages:
                self.moving_averages[key] = tensor.detach().clone()
            if iteration < end_iteration:
                self.moving_averages[key].lerp_(tensor, 1 - self.net.ema_alpha)
            else:
                tensor.copy_(self.moving_averages.pop(key))
