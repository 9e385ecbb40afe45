"""Select the kernel for each layer, for one input size."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from darknet_py.backends.fusion import FusedOp, fuse_layers
from darknet_py.graph import Graph
from darknet_py.layers.base import INPUT_INDEX, Layer
from darknet_py.layers.connected import Connected
from darknet_py.layers.convolutional import Convolutional
from darknet_py.layers.maxpool import Maxpool
from darknet_py.layers.route import Route
from darknet_py.layers.sam import Sam
from darknet_py.layers.shortcut import Shortcut
from darknet_py.layers.upsample import Upsample
from darknet_py.weights.io import LayerWeights

from . import channelwise as channelwise
from .activations import ACTIVATIONS
from .arena import BufferView
from .array_layers import build_array_activation, build_array_function
from .buffers import BufferPlan
from .cost_model import ConvMethod, partition_work, select_method, should_batch, tune_panels
from .direct import DirectConv
from .ir import FLOAT_BYTES, Vector
from .layout import LINE_FLOATS, ConvSpec, FeatureLayout
from .memo import Memo
from .program import MAX_ARGUMENTS, Kernel
from .target import CpuTarget

_MAX_WINDOW_SIZE = 32  # a kernel's code grows with its window
_LARGE_LAYER_PARAMETERS = 4_000_000  # above this, as in a large [connected], one call runs the whole batch
# Winograd weights are up to 7 times the stored size. Above this budget, smaller tiles are selected.
MAX_PACKED_BYTES = {"fp32": 760_000_000, "fast": 306_000_000}
_BUDGETED_PARAMETERS = 64_000_000  # the budget of a larger network scales in proportion


@dataclass(frozen=True)
class PlanStep:
    """A kernel and its arguments, or a function of arrays and the views of its inputs and its result."""

    fused_op: FusedOp
    method: str
    operation: Kernel | Callable[..., np.ndarray]
    views: tuple[BufferView, ...]
    batched: bool = False  # it takes all images of a batch at once


@dataclass(frozen=True)
class PackedLayer:
    """A convolution's method, with the views of its source and packed weights."""

    layer: Convolutional
    method: ConvMethod
    source: BufferView
    weights: BufferView
    biases: BufferView


class KernelPlan:
    """The method for each layer, which does not depend on the size of a batch. It allocates nothing."""

    def __init__(
        self,
        graph: Graph,
        layer_weights: LayerWeights,
        target: CpuTarget,
        thread_count: int,
        precision: str,
        float32_layers: Collection[int] = (),
        memo: Memo | None = None,
    ) -> None:
        self._call = (memo or Memo()).call
        self._graph, self._layer_weights, self._lanes, self._thread_count = (
            graph,
            layer_weights,
            target.lanes,
            thread_count,
        )
        self._fused_ops, outputs = fuse_layers(graph)
        self._views = BufferPlan(graph, self._fused_ops, target.lanes)
        self._array_functions: dict[int, tuple[str, Callable[..., np.ndarray]]] = {}
        self.size = graph.input.height, graph.input.width
        self.outputs = [self._views[index] for index in outputs]
        self.input_views = self._views.input_views  # complete after `build_steps`
        channels = max(graph.input.channels, *(layer.shape.channels for layer in graph.layers))
        self.zeros = BufferView.create_flat(channels, persistent=True)
        conv_specs = [
            (layer, *self._build_conv_spec(fused_op, layer))
            for fused_op in self._fused_ops
            if (layer := fused_op.convolution or self._convert_connected(fused_op))
            and (layer.groups == 1 or layer.size <= _MAX_WINDOW_SIZE)
        ]
        self.packed: dict[int, PackedLayer] = {}
        precision = precision if target.int16 else "fp32"
        convolutions = tuple(
            (conv, precision == "fast" and layer.index not in float32_layers) for layer, _, conv in conv_specs
        )
        budget = MAX_PACKED_BYTES[precision] / FLOAT_BYTES * max(1, graph.parameters / _BUDGETED_PARAMETERS)
        methods = self._call(_select_methods, convolutions, target, budget, thread_count)
        for (layer, source, _), method in zip(conv_specs, methods):
            weights = BufferView.create_flat(method.packed_size)
            biases = BufferView.create_flat(layer.filters + LINE_FLOATS, persistent=True)
            self.packed[layer.index] = PackedLayer(layer, method, source, weights, biases)

    def build_steps(self, image_count: int) -> list[PlanStep]:
        """Return the steps for a batch of `image_count` images."""
        return [step for fused_op in self._fused_ops for step in self._iter_op_steps(fused_op, image_count)]

    def _iter_op_steps(self, fused_op: FusedOp, image_count: int) -> Iterator[PlanStep]:
        layer = fused_op.layer
        if layer.index in self.packed:
            yield from self._iter_conv_steps(fused_op, self.packed[layer.index], image_count)
        elif isinstance(layer, Route):
            yield from self._iter_route_steps(fused_op)
        else:
            views = tuple(self._views[index] for index in (*fused_op.inputs, layer.index))
            if kernel := self._build_kernel(layer, [view.layout for view in views[:-1]], views[-1].layout):
                yield PlanStep(fused_op, "kernel", kernel, views)
                return
            if layer.index not in self._array_functions:
                self._array_functions[layer.index] = build_array_function(layer, self._graph, self._layer_weights)
            batched = image_count > 1 and layer.parameter_count > _LARGE_LAYER_PARAMETERS
            yield PlanStep(fused_op, *self._array_functions[layer.index], views, batched)

    def _build_kernel(self, layer: Layer, sources: list[FeatureLayout], target: FeatureLayout) -> Kernel | None:
        """Return a kernel for a layer without weights, or None if its options are unsupported."""
        build_elementwise = partial(
            self._call, channelwise.build_elementwise_kernel, tuple(sources), target, self._lanes, self._thread_count
        )
        match layer:
            case Maxpool(antialiasing=0, depth=0) if layer.size <= _MAX_WINDOW_SIZE:
                window = channelwise.SlidingWindow(sources[0], target, layer.size, layer.stride, layer.padding // 2)
                return self._call(channelwise.build_max_pool_kernel, window, self._lanes, self._thread_count)
            case Upsample(scale=1) if layer.stride > 0:
                return build_elementwise()
            case Shortcut(alpha=1, beta=1, weights_type="none") if layer.activation in ACTIVATIONS:
                if len(sources) < MAX_ARGUMENTS and all(self._can_add(source, target) for source in sources):
                    return build_elementwise(layer.activation)
            case Sam() if sources[0].channels == target.channels and layer.activation in ACTIVATIONS:
                return build_elementwise(layer.activation, Vector.__mul__)
        return None

    def _can_add(self, source: FeatureLayout, target: FeatureLayout) -> bool:
        """Return whether the elementwise kernel matches `source` to the shape of `target` as a [shortcut] does."""
        step = source.width // target.width
        fills_vectors = source.channels >= target.channels or source.channels % self._lanes == 0
        return fills_vectors and (source.height, source.width) == (step * target.height, step * target.width)

    def _convert_connected(self, fused_op: FusedOp) -> Convolutional | None:
        """Return the convolution that equals a [connected] layer over a square input, else None."""
        layer, index = fused_op.layer, fused_op.inputs[0]
        channels, height, width = self._graph.input if index == INPUT_INDEX else self._graph.layers[index].shape
        if not isinstance(layer, Connected) or height != width:
            return None
        fields: dict[str, Any] = {"stride": (1, 1), "padding": 0, "dilation": 1, "groups": 1, "share_index": None}
        fields |= {"binary": False, "xnor": False, "antialiasing": 0, "channels": channels, "size": width}
        fields |= {name: value for name, value in vars(layer).items() if name != "fan_in"}
        return Convolutional(filters=layer.shape.channels, **fields)

    def _iter_route_steps(self, fused_op: FusedOp) -> Iterator[PlanStep]:
        start = 0
        for source in self._views.get_route_slices(fused_op.layer.index):
            out = self._views[fused_op.layer.index].slice_channels(start, source.layout.channels)
            if out != source:
                copy = self._call(
                    channelwise.build_elementwise_kernel, (source.layout,), out.layout, self._lanes, self._thread_count
                )
                yield PlanStep(fused_op, "copy", copy, (source, out))
            start += source.layout.channels

    def _build_conv_spec(self, fused_op: FusedOp, layer: Convolutional) -> tuple[BufferView, ConvSpec]:
        """Return the source view and the specification of a fused op's convolution."""
        fused = layer.activation in ACTIVATIONS
        planar = fused_op.inputs[0] == INPUT_INDEX and layer.channels <= 4 and layer.groups == 1
        source = self._views.allocate_planar_input(layer.padding) if planar else self._views[fused_op.inputs[0]]
        return source, ConvSpec(
            source=source.layout,
            target=self._views[fused_op.last.index].layout,
            size=layer.size,
            stride=layer.stride,
            padding=0 if planar else layer.padding,
            dilation=layer.dilation,
            groups=layer.groups,
            activation=layer.activation if fused else "linear",
            residual=self._views[fused_op.inputs[1]].layout if fused_op.shortcut and fused else None,
            pool=2 if fused_op.pool else 1,
        )

    def _iter_conv_steps(self, fused_op: FusedOp, packed: PackedLayer, image_count: int) -> Iterator[PlanStep]:
        method, conv, source = packed.method, packed.method.conv, packed.source
        out, addends = self._views[fused_op.last.index], [self._views[index] for index in fused_op.inputs[1:]]
        make_step = partial(PlanStep, fused_op, str(method))
        if should_batch(method):
            conv = replace(conv, image_count=image_count)
        if isinstance(method, DirectConv) and conv.padding:
            unpadded, source = source, self._views.allocate_padded(fused_op.inputs[0], conv.padding)
            pad_kernel = self._call(
                channelwise.build_pad_kernel, unpadded.layout, source.layout, self._lanes, self._thread_count
            )
            yield make_step(pad_kernel, (unpadded, source, self.zeros))
            conv = replace(conv, source=source.layout, padding=0)
        method = partition_work(replace(method, conv=conv), self._thread_count)
        residual, workspace = addends[0] if addends else out, BufferView.create_flat(method.workspace_size)
        operands = source, out, residual, packed.weights, packed.biases, self.zeros, workspace
        yield from (make_step(kernel, operands, conv.image_count > 1) for kernel in self._call(_build_kernels, method))
        if (activation := packed.layer.activation) not in ACTIVATIONS:
            yield make_step(build_array_activation(activation), (out, *addends, out))


def _select_methods(
    conv_specs: Sequence[tuple[ConvSpec, bool]], target: CpuTarget, budget: float, thread_count: int
) -> list[ConvMethod]:
    """Return the fastest methods within `budget` floats, else the smallest. Each spec has an allow-int16 flag."""
    faster_methods: list[ConvMethod] = []
    for memory_penalty in (0.02, 0.4, 0.8, 1.0, 1.2, 1.4, 1.6, 2, 2.5, 3, 4, 6, 100):
        methods = [select_method(conv, target, allows_int16, memory_penalty) for conv, allows_int16 in conv_specs]
        if (remaining := budget - sum(method.packed_size for method in methods)) >= 0:
            break
        faster_methods = methods
    for index, method in enumerate(faster_methods):  # use the remaining budget
        if (extra_size := method.packed_size - methods[index].packed_size) <= remaining:
            methods[index], remaining = method, remaining - extra_size
    return [tune_panels(method, target, thread_count) for method in methods]


def _build_kernels(method: ConvMethod) -> list[Kernel]:
    return method.build_kernels()
