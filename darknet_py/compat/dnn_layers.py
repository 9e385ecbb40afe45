"""A Darknet network as OpenCV 4 lists it: several layers for one section, each with a name and a type."""

from dataclasses import dataclass

import numpy as np

from darknet_py.cfg.sections import Section
from darknet_py.graph import Graph
from darknet_py.layers.base import Layer
from darknet_py.layers.heads.detector import Detector
from darknet_py.weights.io import LayerWeights

# OpenCV's layer name prefix for a section, where it differs; and the layer type for each prefix.
_NAME_PREFIXES = {"convolutional": "conv", "connected": "fullyConnected", "maxpool": "pool", "route": "concat"}
_NAME_PREFIXES |= {"dropout": "identity", "cost": "identity"}
_LAYER_TYPES = {
    "conv": "Convolution",
    "fullyConnected": "InnerProduct",
    "bn": "BatchNorm",
    "pool": "Pooling",
    "avgpool": "Pooling",
    "shortcut": "Eltwise",
    "sam": "Eltwise",
    "scale_channels": "Scale",
    "upsample": "Resize",
    "crop": "Slice",
    "leaky": "ReLU",
    "relu": "ReLU",
    "logistic": "Sigmoid",
    "tanh": "TanH",
}


@dataclass(frozen=True, eq=False)
class DnnLayer:
    """An OpenCV layer, as `Net.getLayer` returns it."""

    name: str
    type: str
    blobs: tuple[np.ndarray, ...] = ()

    def outputNameToIndex(self, outputName: str) -> int:
        """Return 0 for a valid name, else -1. The input accepts only `data`; any other layer accepts every name."""
        return -1 if self is INPUT_LAYER and outputName != "data" else 0


INPUT_LAYER = DnnLayer("_input", "")


def build_dnn_layers(graph: Graph, layer_weights: LayerWeights) -> list[list[DnnLayer]]:
    """Return the OpenCV layers of each Darknet layer. The last of each list gives that layer's output."""
    return [
        _expand_layer(layer, section, layer_weights.get(layer.index, {}))
        for layer, section in zip(graph.layers, graph.sections[1:])
    ]


def _expand_layer(layer: Layer, section: Section, tensors: dict[str, np.ndarray]) -> list[DnnLayer]:
    index, section_name = layer.index, layer.sections[0]
    if isinstance(layer, Detector):
        anchors = np.array([layer.anchors[anchor_index] for anchor_index in layer.mask] or layer.anchors, np.float32)
        name = "detection_out" if section_name == "region" else f"{section_name}_{index}"
        return [_make_dnn_layer("permute", index), DnnLayer(name, "Region", (anchors.reshape(1, -1),))]
    if section_name == "route" and section.get_int("groups", 1) > 1:
        return [_make_dnn_layer("slice", index)]
    if section_name == "route" and len(layer.inputs) == 1:
        return [_make_dnn_layer("identity", index)]
    prefix, weights = (
        _NAME_PREFIXES.get(section_name, section_name),
        [tensors["weights"]] if "weights" in tensors else [],
    )
    if section.get_bool("batch_normalize") and "scales" in tensors:
        statistics = [tensors[name][None] for name in ("rolling_mean", "rolling_variance", "scales", "biases")]
        sublayers = [_make_dnn_layer(prefix, index, *weights), _make_dnn_layer("bn", index, *statistics)]
    else:
        biases = [tensors["biases"][None]] if "biases" in tensors else []
        sublayers = [_make_dnn_layer(prefix, index, *weights, *biases)]
    if (activation := section.get_text("activation")) not in ("", "linear"):
        sublayers.append(_make_dnn_layer(activation, index + 1))  # OpenCV numbers it as the section after it
    return sublayers


def _make_dnn_layer(prefix: str, index: int, *blobs: np.ndarray) -> DnnLayer:
    return DnnLayer(f"{prefix}_{index}", _LAYER_TYPES.get(prefix, prefix.capitalize()), blobs)
