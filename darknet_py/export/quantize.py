"""Quantize an export to int8 with ONNX Runtime."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript.optimizer import remove_unused_nodes

from darknet_py.inference.preprocess import ImageBatch, plan_resize
from darknet_py.model import Model
from darknet_py.ops.image_io import ImageLike, read_image
from darknet_py.utils.progress import create_progress_bar

from .runtime import import_runtime, suppress_library_warnings


class _CalibrationReader:
    """Supplies the calibration inputs to the quantizer."""

    def __init__(self, model: Model, images: Sequence[ImageLike], batch: int) -> None:
        self._model, self._images, self._batch = model, iter(create_progress_bar(images, "calibrating")), batch

    def get_next(self) -> dict[str, Any] | None:
        if (image := next(self._images, None)) is None:
            return None
        planned_image = plan_resize(read_image(image), self._model.graph.input, self._model.fitting)
        tensor = ImageBatch([planned_image] * self._batch).to_tensor(torch.device("cpu"))
        return {"images": np.ascontiguousarray(tensor.numpy())}


def quantize_model(proto: onnx.ModelProto, model: Model, images: Sequence[ImageLike], batch: int) -> onnx.ModelProto:
    """Return the model with 8-bit convolutions. Those that feed the heads, and all later nodes, stay in float."""
    import_runtime()
    from onnxruntime import quantization

    _pad_pools_with_edges(proto.graph)
    remove_unused_nodes(proto)
    with tempfile.TemporaryDirectory() as directory, suppress_library_warnings():
        source, target = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        onnx.save(proto, source)
        quantization.quantize_static(
            source,
            target,
            _CalibrationReader(model, images, batch),
            nodes_to_quantize=_find_quantizable_nodes(proto.graph),
            per_channel=True,
            reduce_range=True,  # 7-bit weights, whose sums cannot saturate on CPUs without VNNI
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"CalibMovingAverage": True},
        )
        return onnx.load(target)


def _pad_pools_with_edges(graph: onnx.GraphProto) -> None:
    """Replace each max pool's -inf padding, which has no 8-bit value, with equivalent edge padding."""
    pooled = {node.input[0] for node in graph.node if node.op_type == "MaxPool"}
    for node in graph.node:
        if node.op_type == "Pad" and node.output[0] in pooled:
            del node.input[2:], node.attribute[:]
            node.attribute.append(onnx.helper.make_attribute("mode", "edge"))


def _find_quantizable_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the names of the nodes upstream of a convolution. 8 bits would make the heads' boxes coarse."""
    required_values, node_names = set[str](), []
    for node in reversed(graph.node):
        if required_values.intersection(node.output):
            node_names.append(node.name)
        if node.op_type in ("Conv", "Gemm") or required_values.intersection(node.output):
            required_values.update(node.input)
    return node_names
