"""The default training hyperparameters that `init` writes."""

import math
from collections.abc import Sequence

import numpy as np

from darknet_py.cfg.edit import Edits
from darknet_py.cfg.settings import RECIPES
from darknet_py.data.dataset import Sample
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.training.schedule import make_schedule_edits

BATCH_SIZE = 8  # for the same number of images, a short run gains from more updates
MAX_MINIBATCH_SIZE = 8
EPOCHS = 40
MIN_ITERATIONS = 1000
# Upper limits of the learning rate at BATCH_SIZE. They scale linearly for a smaller batch.
MAX_DETECTOR_LEARNING_RATE = 0.02  # divided by the number of objects in an image
MAX_FINE_TUNING_LEARNING_RATE = 0.0001  # for a pretrained classifier
MAX_CLASSIFIER_LEARNING_RATE = 0.1 * BATCH_SIZE / 128  # from scratch: Darknet's ImageNet cfgs have 0.1 at batch=128


def choose_recipe(graph: Graph, requested: str | None) -> str:
    """Validate the `requested` recipe, or return the default for the graph's heads."""
    if requested is None:
        return "dynamic" if graph.has_only_yolo_heads else "darknet"
    if requested not in RECIPES:
        raise DarknetError(f"unknown recipe {requested!r}", hint=f"choose from {', '.join(RECIPES)}")
    if requested == "dynamic" and not graph.has_only_yolo_heads:
        raise DarknetError("has a head other than [yolo], which recipe=dynamic cannot train", graph.path)
    return requested


def make_recipe_edits(
    graph: Graph, samples: Sequence[Sample], iterations: int | None, batch_size: int | None, pretrained: bool
) -> Edits:
    """Return the cfg edits for a run on the training `samples`. They suit C's SGD, whatever the recipe."""
    batch_size = batch_size or BATCH_SIZE
    iterations = iterations or max(MIN_ITERATIONS, 100 * math.ceil(EPOCHS * len(samples) / batch_size / 100))
    divisors = (count for count in range(1, batch_size + 1) if batch_size % count == 0)
    learning_rate = _compute_learning_rate(graph, samples, batch_size, pretrained)
    net_edits: dict[str, object] = {
        "batch": batch_size,
        "subdivisions": next(count for count in divisors if batch_size // count <= MAX_MINIBATCH_SIZE),
        **make_schedule_edits(graph, iterations),
    }
    if learning_rate != graph.net.learning_rate:  # without an exponent, on which hank-ai's parser aborts
        net_edits["learning_rate"] = np.format_float_positional(learning_rate, 2, fractional=False, trim="-")
    # random=1 samples input sizes mostly above the cfg's.
    return {0: net_edits} | {head.index + 1: {"random": 0} for head in graph.detectors if head.sampling.random}


def _compute_learning_rate(graph: Graph, samples: Sequence[Sample], batch_size: int, pretrained: bool) -> float:
    """Return the cfg's learning rate, capped. The cap is idempotent, so a project's cfg keeps its value."""
    net = graph.net
    scale = min(1, batch_size / BATCH_SIZE)
    if pretrained and not graph.detectors:
        return min(net.learning_rate, scale * MAX_FINE_TUNING_LEARNING_RATE)
    if net.adam:  # its step size does not depend on the gradient's scale
        return net.learning_rate
    if not graph.detectors:
        return min(
            net.learning_rate * min(1, batch_size / net.batch), batch_size / BATCH_SIZE * MAX_CLASSIFIER_LEARNING_RATE
        )
    # The gradient is a sum over an image's objects, so SGD's step grows with their number.
    object_count = math.sqrt(sum(len(sample.boxes) ** 2 for sample in samples) / len(samples))
    return min(net.learning_rate, scale * MAX_DETECTOR_LEARNING_RATE / max(object_count, 1))
