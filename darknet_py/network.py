"""A graph as an ordinary trainable `torch.nn.Module`."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from darknet_py.errors import DarknetError
from darknet_py.graph import Graph, find_required_layers
from darknet_py.layers.base import BATCH_NORM_EPS, INPUT_INDEX, Layer, ParamRole
from darknet_py.weights.io import LayerWeights

# Darknet's name for a tensor, and where torch keeps it: in the first of these modules that the layer has.
_TORCH_NAMES = {
    "weights": (("conv", "linear"), "weight"),
    "biases": (("norm", "conv", "linear"), "bias"),
    "scales": (("norm",), "weight"),
    "rolling_mean": (("norm",), "running_mean"),
    "rolling_variance": (("norm",), "running_var"),
}
_MODULE_SETTINGS = "stride", "padding", "padding_mode", "dilation", "groups", "eps"  # which the cfg determines
_EDIT_HINT = "merge the change into the existing weights, or edit the cfg and load them with weights_cfg"


class LayerModule(nn.Module):
    """One layer. Its tensors are in torch's `conv`, `linear` and `norm`, and have Darknet's names too."""

    def __init__(self, layer: Layer, layer_weights: LayerWeights, owner: LayerModule | None = None) -> None:
        super().__init__()
        self.layer = layer
        self._shared = [] if owner is None else [owner]  # in a list, so that torch does not register it as a submodule
        for name, module in layer.create_modules().items():
            self.add_module(name, module)
        for param in layer.params():
            if param.name == "scales":  # as C's cuDNN path has it, which trained the published models
                self.norm = nn.BatchNorm2d(param.size, BATCH_NORM_EPS, momentum=0.01)
                self.norm.register_parameter("bias", None)
        for param in layer.params():
            tensor = torch.tensor(layer_weights[layer.index][param.name])
            setattr(self, param.name, tensor if param.role is ParamRole.STATISTIC else nn.Parameter(tensor))
        self.register_load_state_dict_pre_hook(LayerModule._rename_state_keys)

    @classmethod
    def from_layer(cls, graph: Graph, layer: Layer, layer_weights: LayerWeights) -> LayerModule:
        """Create a standalone module for `layer`, with a copy of any weights that it shares."""
        module = cls(graph.layers[layer.owner_index], layer_weights)
        module.layer = layer
        return module

    @property
    def owner(self) -> LayerModule:
        """The module that holds this layer's tensors: another one with `share_index`."""
        return self._shared[0] if self._shared else self

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layer.forward(self.owner, *inputs)

    def __getitem__(self, name: str) -> Tensor:
        module, attribute = self._locate_tensor(name)
        if hasattr(module, f"{attribute}_mask"):  # torch's pruning renews the tensor only before a call
            return getattr(module, f"{attribute}_orig") * getattr(module, f"{attribute}_mask")
        return getattr(module, attribute)

    def __getattr__(self, name: str) -> Any:
        if name in _TORCH_NAMES and self._locate_tensor(name)[0] is not self:
            return self[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        module, attribute = self._locate_tensor(name) if name in _TORCH_NAMES else (self, name)
        nn.Module.__setattr__(module, attribute, value)

    def extra_repr(self) -> str:
        return f"{self.layer.sections[0]} {self.layer.describe()} -> {self.layer.shape}"

    def _rename_state_keys(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Translate Darknet's tensor names, which the state dicts of 0.1.0 use, to torch's."""
        for name in _TORCH_NAMES:
            module, attribute = self._locate_tensor(name)
            for child_name, child in self.named_children():
                if child is module and prefix + name in state:
                    state[f"{prefix}{child_name}.{attribute}"] = state.pop(prefix + name)

    def _locate_tensor(self, name: str) -> tuple[nn.Module, str]:
        owner, (children, attribute) = self.owner, _TORCH_NAMES.get(name, ((), name))
        for child in children:
            if (module := getattr(owner, child, None)) is not None:
                return module, attribute
        return owner, name


class Network(nn.Module):
    """Maps (N, C, H, W) RGB in [0, 1] to each head's raw input, in training and evaluation mode alike."""

    def __init__(self, graph: Graph, layer_weights: LayerWeights) -> None:
        super().__init__()
        self.graph = graph
        modules: list[LayerModule] = []
        for layer in graph.layers:
            owner = None if layer.owner_index == layer.index else modules[layer.owner_index]
            modules.append(LayerModule(layer, layer_weights, owner))
        self.layers: Any = nn.ModuleList(modules)
        self._outputs, self._required_layers = graph.outputs, find_required_layers(graph)
        self._cfg_modules, self._cfg_tensor_names = describe_modules(self), set(self.state_dict())

    def forward(self, x: Tensor) -> list[Tensor]:
        return compute_outputs(self._required_layers, self._call_layer, x, self._outputs)

    def compute_layer_outputs(self, images: Tensor, layers: Collection[int]) -> dict[int, Tensor]:
        """Return the outputs of `layers` by index, without running any later layer."""
        indexed_outputs = zip(range(max(layers, default=0) + 1), self.trace_layers(images))
        return {index: output for index, output in indexed_outputs if index in layers}

    def trace_layers(self, x: Tensor) -> Iterator[Tensor]:
        """Yield every layer's output in order, as C stores it."""
        return (output for _, output in _run_layers(self.graph.layers, self._call_layer, x))

    def get_layer_weights(self) -> LayerWeights:
        """Return a copy of the current weights. Raise DarknetError for an edit that the cfg cannot express."""
        layer_weights: LayerWeights = {}
        for layer, module in zip(self.graph.layers, self.layers):
            for param in layer.params():
                tensor = getattr(module, param.name, None)
                if tensor is None or tensor.shape != param.shape:
                    message = f"gives layer {layer.index} {param.name} of {param.shape}, which the network lacks"
                    raise DarknetError(message, self.graph.path, hint=_EDIT_HINT)
                copy = tensor.detach().to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
                layer_weights.setdefault(layer.index, {})[param.name] = copy.numpy()
        self._check_structure()
        return layer_weights

    def _check_structure(self) -> None:
        """Refuse modules and parameters that the engine and a .weights file would ignore."""
        modules, buffers = describe_modules(self), dict(self.named_buffers())
        changed = [name for name in self._cfg_modules | modules if modules.get(name) != self._cfg_modules.get(name)]
        for name, _ in self.named_parameters():
            # A pruned or parametrized tensor is read by its original name, with the transformation applied.
            original_name = re.sub(r"\.parametrizations(\.\w+)\..*", r"\1", name)
            is_pruned = name.endswith("_orig") and name.removesuffix("_orig") + "_mask" in buffers
            if original_name not in self._cfg_tensor_names and not is_pruned:
                changed.append(name)
        if changed:
            message = f"does not describe {changed[0]}, which was added to the network or changed"
            raise DarknetError(message, self.graph.path, hint=_EDIT_HINT)

    def _call_layer(self, layer: Layer, inputs: list[Tensor]) -> Tensor:
        return self.layers[layer.index](*inputs)


def describe_modules(network: nn.Module) -> dict[str, tuple[object, ...]]:
    """Return each module's `forward` and settings by name. A batch norm may be any class, such as SyncBatchNorm."""
    return {
        name: (name.endswith(".norm") or type(module).forward.__qualname__, *map(vars(module).get, _MODULE_SETTINGS))
        for name, module in network.named_modules(remove_duplicate=False)
        if ".parametrizations" not in name
    }


LayerCall = Callable[[Layer, list[Tensor]], Tensor]


def compute_outputs(
    layers: Sequence[Layer], call: LayerCall, x: Tensor, requested_indices: Sequence[int]
) -> list[Tensor]:
    """Run `layers` on `x` through `call`, and return the outputs at `requested_indices`."""
    outputs = {INPUT_INDEX: x} | {
        index: output for index, output in _run_layers(layers, call, x) if index in requested_indices
    }
    return [outputs[index] for index in requested_indices]


def _run_layers(layers: Sequence[Layer], call: LayerCall, x: Tensor) -> Iterator[tuple[int, Tensor]]:
    last_reader = {source: layer.index for layer in layers for source in layer.inputs}
    live_outputs = {INPUT_INDEX: x}
    for layer in layers:
        output = live_outputs[layer.index] = call(layer, [live_outputs[source] for source in layer.inputs])
        live_outputs = {
            index: tensor for index, tensor in live_outputs.items() if last_reader.get(index, -1) > layer.index
        }
        yield layer.index, output
