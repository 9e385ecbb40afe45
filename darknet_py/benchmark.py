"""Time a model on this machine."""

import statistics
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from darknet_py.backends import select_backend
from darknet_py.backends.llvm.openmp import get_thread_count
from darknet_py.engine import Engine, LayerTiming
from darknet_py.graph import Graph
from darknet_py.inference.batches import InferenceTask
from darknet_py.inference.options import DetectionOptions
from darknet_py.inference.predictor import Predictor
from darknet_py.inference.preprocess import plan_resize
from darknet_py.model import Model
from darknet_py.ops.image_io import read_image
from darknet_py.types import PathLike
from darknet_py.weights import init


@dataclass(frozen=True)
class ModelProfile:
    """Median times of a model's stages and layers, in seconds."""

    engine: str
    thread_count: int
    stages: dict[str, float]  # from the file to the result
    layers: list[LayerTiming]


def create_benchmark_model(graph: Graph, device: str = "auto", precision: str = "fp32") -> Model:
    """Create a model with random weights and few detections, so that it is as fast as a trained one."""
    noise = np.random.default_rng(0).random((1, *graph.input), np.float32)
    layer_weights = init.generate_benchmark_weights(
        graph,
        lambda layer_weights: Engine(graph, layer_weights, select_backend("cpu")).run_array(noise),
        few_objects=True,
    )
    return Model(graph, layer_weights, device=device, precision=precision)


def measure_forward_seconds(model: Model, run_count: int) -> float:
    """Return the total seconds of `run_count` single-image forward passes on the fastest path."""
    import torch

    batch = torch.full((1, *model.graph.input), 0.5, device=model.device)
    model.engine.compile()
    model.predict(batch)
    start = _get_synchronized_time(model)
    for _ in range(run_count):
        model.predict(batch)
    return _get_synchronized_time(model) - start


def profile_model(model: Predictor, image: PathLike, run_count: int) -> ModelProfile:
    """Time `run_count` passes of `image` by stage and, unless `model` is an export, by layer."""
    planned_image = plan_resize(read_image(image), model.info.input, model.fitting)  # fails before the compiler runs
    engine = model.engine if isinstance(model, Model) else None
    task = _create_task(model)
    if engine:
        engine.compile()
    timestamps = []
    for _ in range(run_count + 1):
        start = _get_synchronized_time(model)
        planned_image = plan_resize(read_image(image), task.input, task.fitting)
        decoded = _get_synchronized_time(model)
        batch = task.collate([planned_image])
        collated = _get_synchronized_time(model)
        outputs = task.forward(batch)
        computed = _get_synchronized_time(model)
        task.postprocess(outputs, [planned_image.plan])
        timestamps.append((start, decoded, collated, computed, _get_synchronized_time(model)))
    decode, collate, forward, boxes = np.median(np.diff(timestamps[1:]), axis=0).tolist()
    resize, layers = 0.0, list[LayerTiming]()
    if engine:  # it resizes within its forward pass
        first_step, *layers = (
            replace(timings[0], seconds=statistics.median(timing.seconds for timing in timings))
            for timings in zip(*(engine.profile_layers(batch) for _ in range(run_count)))
        )
        resize = first_step.seconds
    stages = {"decode": decode, "resize": collate + resize, "network": max(forward - resize, 0.0)}
    if model.info.is_detector:
        stages["boxes"] = boxes
    return ModelProfile(engine.describe() if engine else "ONNX Runtime", get_thread_count(), stages, layers)


def _create_task(model: Predictor) -> InferenceTask[Any]:
    if model.info.is_detector:
        return model.create_detection_task(DetectionOptions())
    if isinstance(model, Model):  # a backbone has no head to postprocess
        return model.create_task(lambda *_: ())
    return model.create_classification_task()


def _get_synchronized_time(model: Predictor) -> float:
    if isinstance(model, Model):
        model.backend.synchronize()
    return time.perf_counter()
