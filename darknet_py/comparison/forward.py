"""Compare the forward pass on one image: each layer, the engine, and the results."""

import math

import numpy as np
import torch
from torch import Tensor

from darknet_py.graph import Graph
from darknet_py.inference.decode import find_top_classes
from darknet_py.inference.options import DEFAULT_NMS
from darknet_py.inference.preprocess import preprocess_image
from darknet_py.layers.base import INPUT_INDEX, Layer
from darknet_py.model import Model
from darknet_py.network import Network
from darknet_py.utils.opencv import cv2

from . import jobs
from .corrections import collect_corrections
from .library import CLibrary
from .matcher import HIER_THRESHOLD, MAX_DETECTIONS, DetectionComparator, convert_to_detections
from .report import Comparison, LayerErrors, ResultPair, ScoredResult, compute_relative_error
from .tolerances import Tolerance, select_tolerance

_SYNTHETIC_THRESHOLD, _MAX_SYNTHETIC_DETECTIONS = 0.001, 20  # random weights give either very many detections or none


def compare_forward(
    library: CLibrary, model: Model, image: np.ndarray, thresh: float | None, corrected: bool
) -> Comparison:
    """Run a BGR `image` in both implementations. Without `thresh`, only the top detections are compared."""
    graph = model.graph
    batch = torch.from_numpy(preprocess_image(image, graph.input, model.fitting)[0]).permute(2, 0, 1)[None]
    converted_image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB if graph.input.channels == 3 else cv2.COLOR_BGR2GRAY)
    reference = library.run(
        jobs.run_inference,
        np.atleast_3d(converted_image).transpose(2, 0, 1),
        batch.numpy(),
        model.fitting,
        thresh=_SYNTHETIC_THRESHOLD if thresh is None else thresh,
        nms=DEFAULT_NMS,
        hier=HIER_THRESHOLD,
        max_count=_MAX_SYNTHETIC_DETECTIONS if thresh is None else MAX_DETECTIONS,
        corrected=corrected,
    )
    rows, results, title = _compare_layers(model, batch, reference), list[ResultPair](), ""
    tolerance = select_tolerance(model)
    if graph.detectors:
        actual = model.detect(
            image, min(reference.thresh, 1), DEFAULT_NMS, hier=HIER_THRESHOLD, tile=0
        )  # YOLOv1's scores can exceed 1
        results = DetectionComparator(model, image, reference.thresh, DEFAULT_NMS, tolerance).build_pairs(
            convert_to_detections(reference.detections, actual), actual
        )
        title = f"Objects scoring above {reference.thresh:.3g} (boxes are left, top, right, bottom)"
    elif graph.classifiers:
        results, title = _compare_classes(model, image, reference, tolerance), "Most probable classes"
    return Comparison({}, tolerance, results, title, rows, corrections=collect_corrections(reference.corrections))


def make_layer_errors(graph: Graph, layer: Layer, errors: dict[str, float]) -> LayerErrors:
    """Return the report row of `layer`, with `errors` by column name."""
    return LayerErrors(layer.index, layer.sections[0], graph.get_section(layer).line, str(layer.shape), errors)


def _compare_layers(model: Model, batch: Tensor, reference: jobs.ForwardRecord) -> list[LayerErrors]:
    graph = model.graph
    network = Network(graph, model.get_layer_weights()).eval().requires_grad_(False)
    reference_outputs = {index: torch.from_numpy(output) for index, output in reference.outputs.items()}
    error = compute_relative_error(batch, reference_outputs[INPUT_INDEX])
    rows = [
        LayerErrors(
            INPUT_INDEX, "input", graph.sections[0].line, str(graph.input), {"accumulated": error, "own": error}
        )
    ]
    engine_outputs = _compute_engine_outputs(model, batch)
    for layer, output in zip(graph.layers, network.trace_layers(batch)):
        if layer.index not in reference_outputs:
            rows.append(make_layer_errors(graph, layer, {}))
            continue
        if output.numel() != reference_outputs[layer.index].numel():  # nothing after it can be compared
            return [*rows, make_layer_errors(graph, layer, {"accumulated": math.inf, "own": math.inf})]
        expected = reference_outputs[layer.index] = reference_outputs[layer.index].reshape(output.shape)
        inputs = (reference_outputs.get(index, output) for index in layer.inputs)
        isolated_output = network.layers[layer.index](*inputs)
        errors = {
            "accumulated": compute_relative_error(output, expected),
            "own": compute_relative_error(isolated_output, expected),
        }
        if layer.index in graph.outputs:
            errors |= {
                name: compute_relative_error(head_outputs[layer.index], expected)
                for name, head_outputs in engine_outputs.items()
            }
        rows.append(make_layer_errors(graph, layer, errors))
    return rows


def _compute_engine_outputs(model: Model, batch: Tensor) -> dict[str, dict[int, Tensor]]:
    """Return the heads' inputs from each path that `detect` may take, on the model's device."""
    engine = model.engine
    paths = {"engine": [head_output.cpu() for head_output in engine.run_eager(batch)]}
    engine.compile()
    head_outputs = model.predict(batch)
    if engine.describe() != engine.backend.describe_eager():  # this machine has a faster path, and it ran
        paths["compiled"] = head_outputs
    return {name: dict(zip(model.graph.outputs, head_outputs)) for name, head_outputs in paths.items()}


def _compare_classes(
    model: Model, image: np.ndarray, reference: jobs.ForwardRecord, tolerance: Tolerance
) -> list[ResultPair]:
    """Return the union of both implementations' top five classes."""
    (actual,) = model.classify_stream([image])
    if actual.shape != reference.class_probabilities.shape:  # and so the layers have diverged
        return []
    top_class_ids = dict.fromkeys(
        k for scores in (reference.class_probabilities, actual) for k in find_top_classes(scores, 5)
    )
    agrees = (abs(actual - reference.class_probabilities) <= tolerance.score).tolist()
    return [
        ResultPair(
            model.names[k],
            ScoredResult(float(reference.class_probabilities[k])),
            ScoredResult(float(actual[k])),
            agrees[k],
        )
        for k in top_class_ids
    ]
