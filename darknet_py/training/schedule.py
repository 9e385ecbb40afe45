"""The learning rate and input size that the cfg specifies for each iteration. Iterations are 1-based."""

import math
from dataclasses import replace
from enum import IntEnum

import numpy as np

from darknet_py.cfg.options import NetOptions
from darknet_py.graph import Graph
from darknet_py.types import Size

# The schedule of `recipe=dynamic`. The fractions of a run are of max_batches.
DEFAULT_ADAMW_LEARNING_RATE = 0.001
WARMUP_FRACTION = 0.05
FINAL_LEARNING_RATE_FACTOR = 0.02
MOSAIC_FRACTION = 0.85  # the last iterations see whole images, as inference does
DEFAULT_RESIZE = 1.5
JITTER_FACTOR = 1 / 3  # stock cfgs' jitter=.3 changes the aspect ratio by up to 4 times
MIN_VISIBLE_FRACTION = 0.15  # of a cropped box's area; a smaller remainder is not a target
# The schedule that `init` and `train --epochs` write for Darknet's recipe.
BURN_IN_FRACTION = 0.1
MAX_BURN_IN = 1000
STEP_FRACTIONS = (0.8, 0.9)  # of max_batches; at each, the learning rate is divided by 10


class RngStream(IntEnum):
    """Identifiers of the independent random number streams of a run."""

    RATE, SIZE, SAMPLE, LAYERS = range(4)


def create_rng(seed: int, stream: RngStream, iteration: int, sample_index: int = 0) -> np.random.Generator:
    """Return a generator that depends only on the arguments, so it is the same after resuming and on every rank."""
    return np.random.default_rng((seed, stream, iteration, sample_index))


def get_batch_size(net: NetOptions) -> int:
    """Return the number of images in one update. As in C, a remainder of `batch / subdivisions` is dropped."""
    return net.minibatch * net.subdivisions


def make_schedule_edits(graph: Graph, iterations: int) -> dict[str, object]:
    """Return the [net] edits that fit the learning rate schedule to a run of `iterations`."""
    edits = {"max_batches": iterations, "burn_in": min(MAX_BURN_IN, int(BURN_IN_FRACTION * iterations))}
    if graph.net.policy in ("poly", "sgdr"):  # these depend on max_batches already
        return {**edits, "sgdr_cycle": None}
    steps = ",".join(str(max(1, int(fraction * iterations))) for fraction in STEP_FRACTIONS)
    return {**edits, "policy": "steps", "steps": steps, "scales": ",".join(".1" for _ in STEP_FRACTIONS)}


def compute_learning_rate(net: NetOptions, iteration: int, seed: int = 0) -> float:
    """Return the learning rate of `iteration`, from the burn-in and the cfg's `policy`."""
    if iteration < net.burn_in:
        return net.learning_rate * (iteration / net.burn_in) ** net.power
    if net.policy == "sgdr":
        cycle_start, cycle_length = 0, max(net.sgdr_cycle, 1)
        while cycle_start + cycle_length < iteration:
            cycle_start, cycle_length = cycle_start + cycle_length, cycle_length * net.sgdr_mult
        fraction = (1 + math.cos(math.pi * (iteration - cycle_start) / cycle_length)) / 2
        return net.learning_rate_min + fraction * (net.learning_rate - net.learning_rate_min)
    with np.errstate(over="ignore"):  # a rate that grows without bound is reported as divergence
        return net.learning_rate * float(_compute_policy_factor(net, iteration, seed))


def _compute_policy_factor(net: NetOptions, iteration: int, seed: int) -> float:
    match net.policy:
        case "steps":
            reached_mask = np.logical_and.accumulate(np.trunc(net.steps) <= iteration)
            return math.prod(net.scales[: reached_mask.sum()])
        case "step":
            return np.float64(net.scale) ** (iteration // net.step)
        case "exp":
            return np.float64(net.gamma) ** iteration
        case "poly":
            return max(1 - iteration / max(net.max_batches, 1), 0) ** net.power
        case "sigmoid":
            return 1 / (1 + np.exp(net.gamma * (iteration - net.step)))
        case "random":
            return create_rng(seed, RngStream.RATE, iteration).random() ** net.power
    return 1


def compute_cosine_learning_rate(graph: Graph, iteration: int) -> float:
    """Return the learning rate of `recipe=dynamic`: a linear warmup, multiplied by half a period of a cosine."""
    progress = min(iteration / max(graph.net.max_batches, 1), 1)
    factor = FINAL_LEARNING_RATE_FACTOR + (1 - FINAL_LEARNING_RATE_FACTOR) * (1 + math.cos(math.pi * progress)) / 2
    return (graph.settings.learning_rate or DEFAULT_ADAMW_LEARNING_RATE) * min(progress / WARMUP_FRACTION, 1) * factor


def apply_augmentation_schedule(graph: Graph, iteration: int) -> Graph:
    """Return `graph` with the `mosaic`, `jitter` and `resize` that its recipe uses in `iteration`."""
    if not (graph.settings.recipe == "dynamic" and graph.detectors):
        return graph
    has_mosaic = graph.net.mosaic or not graph.sections[0].get_value("mosaic")
    net = replace(graph.net, mosaic=has_mosaic and iteration <= max(MOSAIC_FRACTION * graph.net.max_batches, 1))
    layers, head = list(graph.layers), graph.detectors[-1]
    resize = head.sampling.resize if graph.get_section(head).get_value("resize") else DEFAULT_RESIZE
    sampling = replace(head.sampling, jitter=JITTER_FACTOR * head.sampling.jitter, resize=resize)
    layers[head.index] = replace(head, sampling=sampling)
    return replace(graph, net=net, layers=tuple(layers))


def get_statistics_momentum(net: NetOptions, iteration: int) -> float:
    """Return the momentum of the rolling statistics: C's 0.01, but higher for the first 1,000 minibatches.

    At 0.01, the initial values and outdated weights would dominate them for hundreds of minibatches.
    """
    return max(0.01, 10 / (iteration * net.subdivisions + 9))


def sample_random_scale(rng: np.random.Generator, limit: float) -> float:
    """Return C's rand_scale: a factor between 1 and `limit`, or its inverse."""
    factor = 1 + (limit - 1) * rng.random()
    return factor if rng.random() < 0.5 else 1 / factor


def sample_input_size(graph: Graph, iteration: int, seed: int = 0) -> Size:
    """Return the cfg's size, or with `random` a periodically resampled size of the same aspect ratio."""
    net = graph.net
    max_dimension = max(net.width, net.height)
    if not graph.detectors:
        length = 32 * int(create_rng(seed, RngStream.SIZE, (iteration - 1) // 40).integers(4, 15))
        return _scale_size(graph, length / max_dimension) if net.random else (net.width, net.height)
    scale_limit = graph.detectors[-1].sampling.random
    if not scale_limit:
        return net.width, net.height
    rng = create_rng(seed, RngStream.SIZE, (iteration - 1) // 10)
    remaining_iterations = net.max_batches - iteration
    if graph.dialect.scales_follow_cfg:
        scale_limit = 1.4 if scale_limit == 1 else scale_limit
        if iteration <= 10 or remaining_iterations < min(100, net.max_batches // 10):
            return _scale_size(graph, scale_limit, extra_steps=1)
        factor = sample_random_scale(rng, scale_limit)
        width, height = _scale_size(graph, factor, extra_steps=1)
        exceeds_cfg_size = width > net.width or height > net.height
        return (net.width, net.height) if factor < 1 and exceeds_cfg_size else (width, height)
    length = 608 if remaining_iterations < min(200, net.max_batches // 10) else 32 * int(rng.integers(10, 20))
    # If the cfg's size is outside C's range of 320 to 608, scale the range to include it.
    return _scale_size(graph, length / min(max(max_dimension, 320), 608))


def get_max_input_size(graph: Graph) -> Size:
    """Return the largest width and height that `sample_input_size` can give."""
    net = graph.net
    max_dimension, scale_limit = (
        max(net.width, net.height),
        graph.detectors[-1].sampling.random if graph.detectors else 0,
    )
    if not graph.detectors and net.random:
        return _scale_size(graph, 448 / max_dimension)
    if not scale_limit:
        return net.width, net.height
    if graph.dialect.scales_follow_cfg:
        width, height = _scale_size(
            graph, 1.4 if scale_limit == 1 else max(scale_limit, 1 / scale_limit), extra_steps=1
        )
        return max(width, net.width), max(height, net.height)
    return _scale_size(graph, 608 / min(max(max_dimension, 320), 608))


def _scale_size(graph: Graph, factor: float, extra_steps: int = 0) -> Size:
    """Scale the cfg's size by `factor`, round it to the network's stride, and add `extra_steps` strides."""
    net = graph.net
    strides = (net.width // head.shape.width for head in graph.detectors)
    step = math.lcm(net.resize_step, *(stride for stride in strides if stride.bit_count() == 1))
    width, height = (max(int(factor * length / step + 0.5) + extra_steps, 1) for length in (net.width, net.height))
    return width * step, height * step
