"""The weight update of `recipe=dynamic`: AdamW with gradient clipping, and a moving average of the weights."""

import numpy as np
import torch
from torch import Tensor

from darknet_py.layers.base import ParamRole
from darknet_py.network import Network
from darknet_py.weights.io import LayerWeights

from .optimizer import Optimizer
from .schedule import compute_cosine_learning_rate

WEIGHT_DECAY = 0.05
BETAS = 0.9, 0.999
MAX_GRADIENT_NORM = 10.0
AVERAGE_WINDOW_FRACTION = 0.05  # the moving average's time constant, as a fraction of max_batches


class AveragedAdamW(Optimizer):
    """AdamW whose result is the moving average of all tensors, rolling statistics included.

    Weights files hold the average, and the state holds the current values, under the keys `LAYER.NAME.current`.
    """

    def __init__(self, network: Network, seed: int = 0, scaler: torch.amp.GradScaler | None = None) -> None:
        super().__init__(network, seed, scaler)
        self.current_tensors: dict[tuple[int, str], Tensor] = {
            (layer.index, param.name): module[param.name].detach()
            for layer, module in zip(network.graph.layers, network.layers)
            for param in layer.params()
        }
        self.averaged_tensors = {key: tensor.clone() for key, tensor in self.current_tensors.items()}

    def get_learning_rate(self, iteration: int) -> float:
        return compute_cosine_learning_rate(self.network.graph, iteration)

    def get_layer_weights(self) -> LayerWeights:
        layer_weights: LayerWeights = {}
        for (layer_index, name), tensor in self.averaged_tensors.items():
            layer_weights.setdefault(layer_index, {})[name] = np.array(tensor.cpu().numpy(), order="C")
        return layer_weights

    def _get_weight_decay(self, role: ParamRole) -> float:
        return WEIGHT_DECAY if role is ParamRole.DECAYED else 0.0

    def _create_torch_optimizer(self, parameter_groups: list[dict]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameter_groups, betas=BETAS, fused=True)

    def _apply_gradients(self) -> None:
        self.scaler.unscale_(self.torch_optimizer)
        self.gradients *= (MAX_GRADIENT_NORM / torch.linalg.vector_norm(self.gradients)).clamp(max=1)
        super()._apply_gradients()

    def _get_state_tensors(self) -> dict[str, Tensor]:
        current = {f"{index}.{name}.current": tensor for (index, name), tensor in self.current_tensors.items()}
        return super()._get_state_tensors() | current

    def _update_moving_average(self, iteration: int) -> None:
        window = max(min(iteration, AVERAGE_WINDOW_FRACTION * self.net.max_batches), 1)
        torch._foreach_lerp_([*self.averaged_tensors.values()], [*self.current_tensors.values()], 1 / window)
