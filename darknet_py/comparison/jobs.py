"""The jobs that the child process runs in C Darknet, and their result types."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .corrected_network import CorrectedNetwork
from .libdarknet import CNetwork, Float32Array, LibDarknet

CFG_FILENAME, WEIGHTS_FILENAME = "model.cfg", "model.weights"  # in the child's working directory

_GRADIENT_FIELDS = {"weights": "weight_updates", "biases": "bias_updates", "scales": "scale_updates"}
_PROBE_CFG = "[net] width=3 height=2 channels=1 [conv] batch_normalize=1 [conv] activation=linear"


def probe_fork(c: LibDarknet) -> str | None:
    """Return the fork's name, or None if a tiny network, read through the header, gives wrong outputs."""
    Path("probe.cfg").write_text(_PROBE_CFG.replace(" ", "\n"))
    Path("probe.weights").write_bytes(bytes(16) + np.array([0, 1, 0, 1, 2, 3, 4], "<f4").tobytes())
    net = CNetwork(c, "probe.cfg", "probe.weights", train=True)
    first_layer, last_layer = net.layers
    if (net.net.w, net.net.h, net.net.output, net.get_output_shape(last_layer)) != (3, 2, last_layer.output, (1, 2, 3)):
        return None
    x = np.arange(6, dtype=np.float32).reshape(1, 1, 2, 3)
    net.call_layer("forward", 0, x, train=True)
    net.call_layer("forward", 1, x, train=True)
    net.get_batch_view(last_layer, "delta")[:] = 1
    net.call_layer("backward", 1, x, train=True)
    actual = first_layer.mean[0], last_layer.weight_updates[0], *net.get_batch_view(last_layer, "output").flat
    if not np.allclose(actual, (2 * x.mean(), x.sum(), *(3 + 4 * x).flat)):
        return None
    return "alexeyab" if c.is_alexeyab else "pjreddie"


def _load_network(c: LibDarknet, corrected: bool, train: bool) -> CNetwork:
    """Load the model in the working directory. With `corrected`, work around the known bugs of C's CPU layers."""
    return (CorrectedNetwork if corrected else CNetwork)(c, CFG_FILENAME, WEIGHTS_FILENAME, train=train)


@dataclass
class ForwardRecord:
    """C's run on one image."""

    outputs: dict[int, Float32Array]  # by layer, (1, C, H, W); the fitted image is layer -1
    thresh: float
    detections: Float32Array  # a detector's: rows of left, top, right, bottom, score and class
    class_probabilities: Float32Array  # a classifier's: each one's probability
    corrections: set[tuple[str, int]]


def run_inference(
    c: LibDarknet,
    image: np.ndarray,
    actual_input: Float32Array,
    fitting: str,
    *,
    thresh: float,
    nms: float,
    hier: float,
    max_count: int,
    corrected: bool = True,
) -> ForwardRecord:
    """Resize a (C, H, W) uint8 `image` by `fitting`, and run the network on it.

    With `corrected`, pixels that C's resize wrongly zeroes are taken from `actual_input`, this package's resized
    image. `thresh` is raised until at most `max_count` detections remain before NMS.
    """
    net = _load_network(c, corrected, train=False)
    activations = c.resize_to_input(image / np.float32(255), net.net.w, net.net.h, fitting)[None]
    zeroed_mask = c.resize_to_input(np.ones(image[:1].shape, np.float32), net.net.w, net.net.h, fitting)[0] < 0.25
    if corrected and zeroed_mask.any():
        net.applied_corrections.add(("resize", -1))
        activations[:, :, zeroed_mask] = actual_input[:, :, zeroed_mask]
    outputs = {-1: activations}
    for index, layer in enumerate(net.layers):
        net.forward(index, activations)
        if net.get_layer_type(layer) != "COST":  # which does nothing at inference
            activations = outputs[index] = net.get_batch_view(layer, "output").copy()

    def get_detections(thresh: float, nms: float) -> Float32Array:
        for index in outputs.keys() - {-1}:  # C's traversal of a word tree overwrites the head's output
            net.get_batch_view(net.layers[index], "output")[:] = outputs[index]
        _, height, width = image.shape
        return net.get_detections(width, height, thresh=thresh, hier=hier, nms=nms, letterbox=fitting == "letterbox")

    if not any(layer.classes for layer in net.layers):
        return ForwardRecord(
            outputs,
            thresh,
            np.empty((0, 6), np.float32),
            net.compute_probabilities(activations),
            net.applied_corrections,
        )
    scores = np.sort(get_detections(thresh, 0)[:, 4])[::-1]
    if len(scores) > max_count:
        scores = scores[max_count // 2 : max_count + 1]
        gap_index = np.argmin(np.diff(scores))  # the widest, so that no score lies at the threshold
        thresh = float(scores[gap_index : gap_index + 2].mean())
    return ForwardRecord(outputs, thresh, get_detections(thresh, nms), np.empty(0, np.float32), net.applied_corrections)


@dataclass
class StepRecord:
    """One training step, by layer index. Deltas and gradients have C's sign and are summed over the batch."""

    outputs: dict[int, Float32Array] = field(default_factory=dict)
    head_deltas: dict[int, Float32Array] = field(default_factory=dict)  # the delta that each head sends back
    costs: dict[int, float] = field(default_factory=dict)
    loss: float = 0.0  # as the training log prints it
    deltas: dict[int, Float32Array] = field(default_factory=dict)  # at each layer's output
    gradients: dict[tuple[int, str], Float32Array] = field(default_factory=dict)
    updated_weights: dict[tuple[int, str], Float32Array] = field(default_factory=dict)
    corrections: set[tuple[str, int]] = field(default_factory=set)


def run_training_step(
    c: LibDarknet,
    images: Float32Array,
    boxes: list[Float32Array],
    iteration: int,
    actual_outputs: dict[int, Float32Array],
    actual_deltas: dict[int, Float32Array],
    tensor_sizes: dict[tuple[int, str], int],
    corrected: bool = True,
) -> StepRecord:
    """Run one training step, and read back the tensors in `tensor_sizes`.

    Each layer's output is recorded and then replaced by `actual_outputs`. Otherwise rounding at non-differentiable
    points (a leaky unit's zero, a max pool's tie) would dominate the gradient errors.
    """
    net, step = _load_network(c, corrected, train=True), StepRecord()
    net.set_seen(iteration * len(images))
    layer_inputs = [images] + [net.get_batch_view(layer, "output") for layer in net.layers]
    for index, layer in enumerate(net.layers):
        net.forward(index, layer_inputs[index], net.build_target_table(layer, boxes) if layer.cost else images)
        if layer.cost:
            step.costs[index], step.head_deltas[index] = layer.cost[0], np.zeros_like(layer_inputs[index])
            net.backward(index, layer_inputs[index], step.head_deltas[index])
        if index in actual_outputs:
            if net.get_layer_type(layer) != "CROP":  # which samples its own random window
                step.outputs[index] = layer_inputs[index + 1].copy()
            layer_inputs[index + 1].reshape(-1)[:] = actual_outputs[index].ravel()
    step.loss = float(np.mean(list(step.costs.values()))) / len(images)
    inexact_layers = _run_backward(net, step, layer_inputs, iteration, actual_deltas)
    tensor_sizes = {key: size for key, size in tensor_sizes.items() if key[0] not in inexact_layers}
    for (index, name), size in tensor_sizes.items():
        if name in _GRADIENT_FIELDS and (gradient := getattr(net.layers[index], _GRADIENT_FIELDS[name])):
            step.gradients[index, name] = c.view_floats(gradient, size).copy()
    net.update()
    step.updated_weights = {
        key: c.view_floats(getattr(net.layers[key[0]], key[1]), size) for key, size in tensor_sizes.items()
    }
    step.corrections = net.applied_corrections
    return step


def _run_backward(
    net: CNetwork,
    step: StepRecord,
    layer_inputs: list[Float32Array],
    iteration: int,
    actual_deltas: dict[int, Float32Array],
) -> set[int]:
    """Run C's backward loop. Return the layers without a true gradient, where `actual_deltas` is substituted."""
    inexact_layers = set()
    for index, layer in reversed(list(enumerate(net.layers))):
        previous = net.layers[index - 1] if index else None
        if net.is_backward_stopped(layer, iteration):
            break
        if (layer.onlyforward and net.c.is_alexeyab) or not layer.delta:
            continue
        shares_delta = previous and layer.delta == previous.delta  # as [dropout] does
        if not shares_delta and index + 1 not in inexact_layers:
            step.deltas[index] = net.get_batch_view(layer, "delta").copy()
        reaches_previous = previous and previous.delta
        delta = net.get_batch_view(previous, "delta") if reaches_previous else np.zeros_like(layer_inputs[index])
        net.backward(index, layer_inputs[index], delta)
        if not net.has_true_gradient(index):
            inexact_layers.add(index)
            if index - 1 in actual_deltas:
                delta.reshape(-1)[:] = actual_deltas[index - 1].ravel()
    return inexact_layers
