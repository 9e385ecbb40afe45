"""The base classes of layers and heads, and the context in which a section is parsed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from darknet_py.cfg.dialect import Dialect
from darknet_py.cfg.options import NetOptions
from darknet_py.cfg.sections import Section, declare_option
from darknet_py.errors import DarknetError
from darknet_py.types import Size

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn

INPUT_INDEX = -1  # the index of the network's input
BATCH_NORM_EPS = 1e-5
COST_COMPONENTS = ("box", "objectness", "class")


class Shape(NamedTuple):
    """The shape of one image's feature map."""

    channels: int
    height: int
    width: int

    @property
    def size(self) -> int:
        return self.channels * self.height * self.width

    def __str__(self) -> str:
        return f"{self.width} x {self.height} x {self.channels}"


class ParamRole(Enum):
    """How training updates a tensor."""

    DECAYED = "trained, with weight decay"
    TRAINED = "trained"
    STATISTIC = "a rolling statistic"


@dataclass(frozen=True)
class Param:
    """One tensor of a layer, initialized with normal noise of standard deviation `std`, or else with `fill`."""

    name: str
    shape: tuple[int, ...]
    role: ParamRole = ParamRole.TRAINED
    fill: float = 0.0
    std: float = 0.0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @classmethod
    def make_kernel(cls, shape: tuple[int, ...], fan_in: int) -> Param:
        return cls("weights", shape, ParamRole.DECAYED, std=math.sqrt(2 / fan_in))

    @classmethod
    def make_batch_norm(cls, channels: int) -> tuple[Param, ...]:
        return (
            cls("scales", (channels,), fill=1),
            cls("rolling_mean", (channels,), ParamRole.STATISTIC),
            cls("rolling_variance", (channels,), ParamRole.STATISTIC, fill=1),
        )


class Tensors(Protocol):
    """What `forward` receives: the layer's tensors by name, and the torch modules that hold them."""

    training: bool

    def __getitem__(self, name: str) -> Tensor: ...

    def __getattr__(self, name: str) -> Callable[[Tensor], Tensor]:
        """Return one of `Layer.create_modules`, or `norm`, the batch normalization of a layer with `scales`."""


@dataclass(frozen=True)
class LayerSchedule:
    """The training keys that any section may have."""

    learning_rate: float = declare_option(1.0, 0)
    stopbackward: int = declare_option(0, 0)
    clip: float = declare_option(0.0, 0)
    dont_update: int = declare_option(0, 0)
    burnin_update: int = declare_option(0, 0)
    train_only_bn: bool = False


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A section's options, inputs and output shape. It holds no tensors."""

    sections: ClassVar[tuple[str, ...]] = ()  # the names that select this type
    in_place: ClassVar[bool] = False  # C overwrites the previous layer's output with this one's
    sums_inputs: ClassVar[bool] = False  # it sums its inputs
    is_stochastic: ClassVar[bool] = False  # it samples random values in training
    supports_numpy: ClassVar[bool] = False  # `forward` also takes NumPy arrays, outside training

    inputs: tuple[int, ...]  # absolute layer indices
    shape: Shape
    index: int = 0  # the graph sets `index` and `schedule`
    schedule: LayerSchedule = field(default_factory=LayerSchedule)

    @classmethod
    def parse(cls, section: Section, ctx: Context) -> Layer:
        raise NotImplementedError

    def forward(self, p: Tensors, /, *inputs: Tensor) -> Tensor:
        """Compute C's (N, C, H, W) output. Heights and widths come from the inputs, not from `shape`."""
        raise NotImplementedError

    def params(self) -> tuple[Param, ...]:
        """Return the layer's tensors, in the order of the .weights file."""
        return ()

    def create_modules(self) -> dict[str, nn.Module]:
        """Create the `conv` or `linear` module on the meta device; its tensors come from `params`."""
        return {}

    def describe(self) -> str:
        """Return the options that the layer table shows."""
        return ""

    @property
    def owner_index(self) -> int:
        """The index of the layer whose tensors `forward` receives."""
        return self.index

    @property
    def parameter_count(self) -> int:
        return sum(param.size for param in self.params())

    @property
    def flops(self) -> int:
        return 0


class LossContext(NamedTuple):
    """The training state that a head's loss depends on."""

    size: Size  # of the network's input
    seen: int | Tensor  # images trained on, these included
    subdivisions: int = 1  # the number of C minibatches concatenated in the batch


class HeadDelta(NamedTuple):
    """A head's delta and printed cost. C has no loss function, and the cost is not the delta's integral."""

    delta: Tensor  # the negative gradient at the head's raw input, summed over the images
    costs: Tensor  # (3,), one for each of COST_COMPONENTS

    @property
    def cost(self) -> Tensor:
        return self.costs.sum()


@dataclass(frozen=True, kw_only=True)
class Head(Layer):
    """A layer that produces a network output and defines a training loss."""

    classes: int

    @property
    def label_class_count(self) -> int:
        """The number of classes that training labels may use."""
        return self.classes

    @property
    def channels_per_class(self) -> int:
        """The number of input channels that each class requires."""
        return 1

    def compute_delta(self, raw: Tensor, targets: Tensor, loss_context: LossContext) -> HeadDelta:
        """Compute the delta and costs from the head's input, which must be float32 and detached.

        A detector's targets are zero-padded (N, T, 5) rows of normalized center x, center y, width and height, then
        the class id. A classifier's are (N,) class ids or (N, classes) probabilities.
        No tensor shape may depend on the values, so that the host never synchronizes with the device.
        """
        raise NotImplementedError

    def init_bias(self, tensors: dict[str, np.ndarray]) -> None:
        """Adjust the initial weights of the layer that feeds this head."""


@dataclass
class Context:
    """The layers parsed so far, for the section that is being parsed."""

    net: NetOptions
    dialect: Dialect
    sections: Sequence[Section]  # by layer index
    layers: list[Layer] = field(default_factory=list)

    @property
    def previous(self) -> int:
        return len(self.layers) - 1

    @property
    def shape(self) -> Shape:
        """The shape of the previous layer's output."""
        return self.get_shape(self.previous)

    def get_shape(self, index: int) -> Shape:
        net = self.net
        return Shape(net.channels, net.height, net.width) if index == INPUT_INDEX else self.layers[index].shape

    def parse_layer_indices(self, section: Section, key: str) -> tuple[int, ...]:
        """Return the absolute indices of the earlier layers that `key` lists."""
        indices, current_index = section.get_ints(key), len(self.layers)
        if not indices:
            raise section.make_error(f"needs {key}", key, f"name earlier layers, as in {key}=-1")
        if extra_count := section.get_comment(key).count(",") + section.get_value(key).endswith(","):
            message = f"{key} lists {len(indices)}, but C counts every comma and reads {len(indices) + extra_count}"
            raise section.make_error(message, key, "remove the trailing comma, or move the comment to its own line")
        for index in indices:
            if not -current_index <= index < current_index:
                hint = (
                    f"layer {current_index} can name 0 to {current_index - 1}, or -1 to -{current_index}"
                    if current_index
                    else None
                )
                raise section.make_error(f"{key} names layer {index}, which does not come before it", key, hint)
        return tuple(index % current_index for index in indices)

    def resolve_inputs(self, section: Section, key: str) -> tuple[int, ...]:
        """Return the layers whose outputs `key` reads; one overwritten in place resolves to the overwriting layer."""
        indices = []
        for index in self.parse_layer_indices(section, key):
            while index < self.previous and self.layers[index + 1].in_place:
                index += 1
            indices.append(index)
        return tuple(indices)

    def make_shape_error(self, section: Section, message: str) -> DarknetError:
        """Return an error for incompatible shapes, with a hint about the usual cause, the network's input size."""
        widths = [layer.shape.width for layer in self.layers if layer.shape.width > 1] or [self.net.width]
        stride = 2 ** max(0, round(math.log2(self.net.width / min(widths))))
        hints = [
            f"{key}={length} is not a multiple of {stride}: use {length - length % stride or stride} or "
            f"{length - length % stride + stride}"
            for key, length in (("width", self.net.width), ("height", self.net.height))
            if length % stride
        ]
        return section.make_error(message, hint="; ".join(hints) or None)
