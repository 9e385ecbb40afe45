"""The folded network and the decoder as an ONNX graph, by torch's exporter."""

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from torch import Tensor, nn

from darknet_py.backends.eager import EagerRunner
from darknet_py.graph import Graph
from darknet_py.inference.decode import compute_probabilities, decode_heads
from darknet_py.weights.io import LayerWeights

from .runtime import suppress_library_warnings

OPSET = 18  # the oldest that torch's exporter writes by itself
_MAX_FOLDED_ELEMENTS = 1 << 22  # the constant-folding limit, which must cover the cells and anchors of all predictions


class ExportedNetwork(nn.Module):
    """Maps images to the outputs in `output_names`. Only the network, not the decoder, runs in `dtype`."""

    def __init__(
        self,
        graph: Graph,
        layer_weights: LayerWeights,
        raw: bool,
        hier: float | None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.darknet_graph, self.raw, self.hier = graph, raw, hier
        self.network = EagerRunner(graph, layer_weights, dtype=dtype)
        if raw:
            self.output_names = [f"layer_{index}" for index in dict.fromkeys(graph.outputs)]
        else:
            self.output_names = ["boxes", "scores"] if graph.detectors else ["probabilities"]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        graph, head_outputs = self.darknet_graph, self.network(images)
        if self.raw:
            return tuple(dict(zip(graph.outputs, head_outputs)).values())
        if not graph.detectors:
            return (compute_probabilities(graph, head_outputs),)
        boxes, _, scores = decode_heads(graph, head_outputs, graph.input_size, self.hier)
        return boxes, scores


def trace_network(network: ExportedNetwork, batch: int | None) -> onnx.ModelProto:
    """Export `network` as an optimized ONNX model. With `batch=None` the batch axis is dynamic."""
    with suppress_library_warnings():
        program = torch.onnx.export(
            network.eval(),
            (torch.zeros(batch or 2, *network.darknet_graph.input),),  # a size of 1 would be taken for a constant
            input_names=["images"],
            output_names=network.output_names,
            dynamic_shapes=None if batch else ({0: torch.export.Dim("batch", max=1 << 20)},),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # that follows, with our limits
            verbose=False,
        )
        if program is None:
            raise RuntimeError("torch.onnx.export returned no program")
        proto = program.model_proto
        _fix_shapes(proto.graph)
        proto = onnxscript.optimizer.optimize(
            proto, input_size_limit=_MAX_FOLDED_ELEMENTS, output_size_limit=_MAX_FOLDED_ELEMENTS
        )
    graph = proto.graph
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output):
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    return proto


def _fix_shapes(graph: onnx.GraphProto) -> None:
    """Give each Reshape and Resize constants for its result. OpenCV 4 cannot compute shapes as it runs."""
    values = (*graph.input, *graph.value_info, *graph.output)
    shapes = {value.name: [dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim] for value in values}
    for index, node in enumerate(graph.node):
        shape, name = shapes.get(node.output[0], []), f"shape_{index}"
        if node.op_type in ("Reshape", "Unsqueeze") and shape.count(-1) == 1:
            node.op_type = "Reshape"
            constant, inputs = np.array(shape, np.int64), [name]
        elif node.op_type == "Resize" and node.input[0] in shapes and shape:
            constant, inputs = np.divide(shape, shapes[node.input[0]], dtype=np.float32), ["", name]
        else:
            continue
        graph.initializer.append(onnx.numpy_helper.from_array(constant, name))
        node.input[1:] = inputs
