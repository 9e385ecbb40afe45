"""Compare one training step, taken by the code that `detector train` uses."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from darknet_py.backends.training import TrainingBackend
from darknet_py.cfg.edit import Edits, edit_sections
from darknet_py.cfg.settings import Settings
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.layers.base import Layer, LossContext
from darknet_py.training.data.loader import TrainingBatch
from darknet_py.training.fused import FusedLayer
from darknet_py.training.trainer import Trainer
from darknet_py.weights.io import LayerWeights

from . import jobs
from .corrections import Correction, collect_corrections
from .forward import make_layer_errors
from .libdarknet import Float32Array
from .library import CLibrary
from .report import LayerErrors, compute_l2_norm, compute_relative_error
from .synthetic import BATCH_SIZE, collate_boxes, generate_synthetic_batch, generate_synthetic_boxes

_CPU = torch.device("cpu")
# Keys that act at random, or that C honours only on a GPU.
_DISABLED_KEYS = ("probability", "dropblock", "adam", "clip", "dont_update", "burnin_update", "train_only_bn")
# A tensor whose true gradient is 0, such as a bias that the next batch norm removes, holds only rounding
# noise. So an error's denominator is at least this fraction of the largest norm in its layer.
_MIN_NORM_FRACTION = 0.01
# Against float64, both implementations' gradients are off by about 1e-3 when summed over half a million cells.
_MAX_CELLS = 50_000


def shrink_graph(graph: Graph) -> Graph:
    """Return the graph at the smallest of a few sizes that it can run at. C is slow, and its long sums drift."""
    for size in (96, 128):
        if size**2 < graph.net.width * graph.net.height:
            with suppress(DarknetError):  # its strides, or the weights of a [connected], rule that size out
                return graph.resized(size, size)
    return graph


def get_compared_iteration(graph: Graph) -> int:
    """Return an iteration after burn-in (learning rate near 0) and after the warm-up of the rolling statistics."""
    return max(graph.net.burn_in, 1000)


def build_training_graph(graph: Graph) -> Graph:
    """Return the graph with one small minibatch per update, and with its random options disabled."""
    edits: Edits = {}
    for index, section in enumerate(graph.sections):
        edits[index] = {key: 0 for key in _DISABLED_KEYS if key in section.known_keys and key in section.entries}
        if "probability" in section.known_keys:
            edits[index]["probability"] = 0
    edits[0] |= {
        "batch": BATCH_SIZE,
        "subdivisions": 1,
        "max_batches": max(graph.net.max_batches, 2 * get_compared_iteration(graph)),
    }
    if graph.net.policy == "random":
        edits[0]["policy"] = "constant"
    trainable = graph.rebuild_from_sections(edit_sections(graph.sections, edits))
    trainable.check_trainable()
    return trainable


def compare_training(
    library: CLibrary, graph: Graph, layer_weights: LayerWeights, corrected: bool
) -> tuple[list[LayerErrors], str, list[Correction]]:
    """Compare one step, and return the layers' rows, their title, and the corrections that C needed."""
    boxes, iteration = generate_synthetic_boxes(graph), get_compared_iteration(graph)
    minibatch = TrainingBatch(generate_synthetic_batch(graph), collate_boxes(graph, boxes))
    actual = record_training_step(graph, layer_weights, minibatch, iteration)
    images = (minibatch.images.permute(0, 3, 1, 2) / 255).contiguous()
    large_layers = {layer.index for layer in graph.layers if BATCH_SIZE * math.prod(layer.shape[1:]) > _MAX_CELLS}
    tensor_sizes = {key: values.size for key, values in actual.updated_weights.items() if key[0] not in large_layers}
    reference = library.run(
        jobs.run_training_step, images.numpy(), boxes, iteration, actual.outputs, actual.deltas, tensor_sizes, corrected
    )
    rows = [
        make_layer_errors(graph, layer, compute_step_errors(layer, layer_weights, actual, reference))
        for layer in graph.layers
    ]
    last_head_errors = rows[graph.heads[-1].index].errors
    last_head_errors["cost"] = max(last_head_errors["cost"], compute_relative_error(actual.loss, reference.loss))
    label_description = f"{sum(map(len, boxes))} {'boxes' if graph.detectors else 'labels'}"
    reference.corrections.update(("drift", index) for index, _ in actual.updated_weights if index in large_layers)
    image_description = f"{BATCH_SIZE} generated images of {graph.net.width} x {graph.net.height}"
    title = f"Training iteration {iteration}, in fp32 on the CPU, on {image_description} with {label_description}"
    return rows, title, collect_corrections(reference.corrections, in_training=True)


def record_training_step(
    graph: Graph, layer_weights: LayerWeights, minibatch: TrainingBatch, iteration: int
) -> jobs.StepRecord:
    """Run one step of the trainer, and record it through hooks with C's signs and units."""
    graph = replace(graph, settings=Settings())  # C ignores the `# darknet_py:` comment
    trainer, step = Trainer(graph, layer_weights, TrainingBackend.from_device(_CPU)), jobs.StepRecord()

    def store_gradient(table: dict, key: object, gradient: Tensor) -> None:
        table[key] = (gradient * -BATCH_SIZE).contiguous().numpy()

    def track_gradient(tensor: Tensor, table: dict[int, Float32Array], index: int) -> Tensor:
        tensor = tensor.view_as(tensor)  # its own node, even where a layer hands its input on
        if tensor.requires_grad:
            tensor.register_hook(partial(store_gradient, table, index))
        return tensor

    def record_layer(module: FusedLayer, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        if module.pool:
            step.outputs[module.layer.index] = module.recompute_unpooled(inputs[1], output).numpy()
        index = (module.pool or module.layer).index
        step.outputs[index] = output.detach().numpy()
        return track_gradient(output, step.deltas, index)

    def record_heads(network: nn.Module, inputs: object, head_outputs: list[Tensor]) -> list[Tensor]:
        loss_context = LossContext(graph.input_size, iteration * BATCH_SIZE)
        for head, head_output in zip(graph.heads, head_outputs):  # the trainer keeps only the mean of these costs
            step.costs[head.index] = float(
                head.compute_delta(head_output.detach(), minibatch.targets, loss_context).cost
            )
        return [
            track_gradient(head_output, step.head_deltas, head.index)
            for head, head_output in zip(graph.heads, head_outputs)
        ]

    trainer.fused_network.register_forward_hook(record_heads)
    for module in trainer.fused_network.layers.values():
        module.register_forward_hook(record_layer)
    trainer.optimizer.prepare_iteration(iteration)
    for name, (layer, _, tensor) in trainer.optimizer.trainable_tensors.items():
        key = layer.index, name.split(".")[1]
        step.gradients[key] = np.zeros(tensor.shape, np.float32)
        if tensor.requires_grad:
            tensor.register_hook(partial(store_gradient, step.gradients, key))
    with trainer.apply_settings():
        step_result = trainer.run_step(iteration, minibatch)
    step.loss = step_result.loss if step_result else math.nan
    for index, tensors in trainer.network.get_layer_weights().items():
        if index in step.outputs:  # we do not run a layer that no head depends on
            step.updated_weights |= {(index, name): values for name, values in tensors.items()}
    return step


def compute_step_errors(
    layer: Layer, initial_weights: LayerWeights, actual: jobs.StepRecord, reference: jobs.StepRecord
) -> dict[str, float]:
    """Return one layer's relative errors, by column. `initial_weights` are those before the step."""
    index, errors = layer.index, {}
    columns: dict[str, tuple[dict[int, Any], dict[int, Any]]] = {
        "output": (actual.outputs, reference.outputs),
        "rule": (actual.head_deltas, reference.head_deltas),
        "cost": (actual.costs, reference.costs),
        "delta": (actual.deltas, reference.deltas),
    }
    for column, (actual_values, reference_values) in columns.items():
        if index in actual_values and index in reference_values:
            errors[column] = compute_relative_error(actual_values[index], reference_values[index])
    keys = [(index, param.name) for param in layer.params()]
    if trained_keys := [key for key in keys if key in reference.gradients]:
        floor = _MIN_NORM_FRACTION * max(compute_l2_norm(reference.gradients[key]) for key in trained_keys)
        errors["gradients"] = max(
            compute_relative_error(actual.gradients[key], reference.gradients[key], floor) for key in trained_keys
        )
    if changes := {
        key: reference.updated_weights[key] - initial_weights[index][key[1]].ravel()
        for key in keys
        if key in reference.updated_weights
    }:
        floor = _MIN_NORM_FRACTION * max(compute_l2_norm(changes[key]) for key in trained_keys or changes)
        errors["update"] = max(
            compute_relative_error(
                change + _compute_excess_error(actual.updated_weights[key].ravel(), reference.updated_weights[key]),
                change,
                floor,
            )
            for key, change in changes.items()
        )
    return errors


def _compute_excess_error(actual: Float32Array, reference: Float32Array) -> Float32Array:
    """Return how far apart two tensors are, less the last bit of each value, which can exceed a small update."""
    return np.maximum(abs(actual - reference) - abs(reference) * np.finfo(np.float32).eps, 0)
