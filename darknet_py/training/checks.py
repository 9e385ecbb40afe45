"""Validate the options and the cfg before the first step."""

import logging

from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.inference.tiles import MIN_TILE_SIZE
from darknet_py.layers.base import ParamRole

from .optimizer import EMA_LEAD_ITERATIONS, get_freeze_states
from .schedule import sample_input_size

logger = logging.getLogger(__name__)


def check_minimum(minimum: int, **options: float | None) -> None:
    """Raise unless each option is None, or from `minimum` to the limit of int64."""
    for name, value in options.items():
        if value is not None and not minimum <= value < 1 << 63:
            raise DarknetError(f"{name}={value} is out of range", hint=f"it must be {minimum} or more")


def check_positive(**options: float | None) -> None:
    """Raise unless each option is None, or above 0 and below 1e9."""
    for name, value in options.items():
        if value is not None and not 0 < value < 1e9:
            raise DarknetError(f"{name}={value} is out of range", hint="it must be above 0")


def reject_options(context: str, **options: object) -> None:
    """Raise if any of `options` is given. `context` completes the message."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise DarknetError(f"{name} cannot be given {context}")


def check_graph(graph: Graph) -> None:
    """Raise if the cfg cannot be trained, and warn of settings that have no effect."""
    check_image_support(graph)
    net, section = graph.net, graph.sections[0]
    if not net.max_batches:
        raise section.make_error("needs max_batches", "max_batches", "it is the number of updates to make")
    if graph.settings.recipe == "dynamic" and not graph.has_only_yolo_heads:
        hint = "remove it from the `# darknet_py:` comment"
        raise DarknetError("has recipe=dynamic, which trains only [yolo] heads", graph.path, hint=hint)
    if net.adam and max(net.B1, net.B2) == 1:
        raise section.make_error("needs B1 and B2 below 1", "adam")
    freeze_states = get_freeze_states(graph, net.max_batches)
    if not any(freeze_states[layer.index].requires_grad for layer in graph.layers if layer.parameter_count):
        hint = (
            f"lower freeze={graph.settings.freeze}" if graph.settings.freeze else "move stopbackward to an earlier one"
        )
        raise DarknetError("leaves no layer to train", graph.path, hint=hint)
    for size in {sample_input_size(graph, iteration) for iteration in range(1, min(net.max_batches, 2000) + 1, 10)}:
        _check_batch_norm_size(graph.resized(*size))
    if net.batch == 1:
        logger.warning(section.make_error("has batch=1, which is meant for inference", "batch", "train with 8 or more"))
    if net.ema_alpha and net.max_batches - EMA_LEAD_ITERATIONS <= net.max_batches // 2:
        logger.warning(
            section.make_error(f"ema_alpha has no effect up to max_batches={2 * EMA_LEAD_ITERATIONS}", "ema_alpha")
        )


def check_image_support(graph: Graph) -> None:
    """Raise unless the data loader can generate labeled images for this network."""
    graph.check_trainable()
    net, section = graph.net, graph.sections[0]
    if net.channels not in (1, 3):
        raise section.make_error(f"has channels={net.channels}, but images have 1 or 3", "channels")
    if graph.detectors and graph.classifiers:
        raise DarknetError("has heads for both boxes and classes, which need different labels", graph.path)
    if graph.settings.tile and graph.info.tile < MIN_TILE_SIZE:
        message = f"has tile={graph.settings.tile}, but tiles need a detector and {MIN_TILE_SIZE} or more pixels"
        raise DarknetError(message, graph.path)
    mix_key = next((key for key in ("mosaic", "cutmix", "mixup") if getattr(net, key)), None)
    if mix_key and any(head.tree for head in graph.classifiers):
        raise section.make_error(f"{mix_key}=1 is not supported with a word tree", mix_key)


def _check_batch_norm_size(graph: Graph) -> None:
    for layer in graph.layers:
        is_normalized = any(param.role is ParamRole.STATISTIC for param in layer.params())
        if is_normalized and graph.net.minibatch * layer.shape.height * layer.shape.width == 1:
            message = "cannot normalize a minibatch that has one value for each channel"
            raise graph.get_section(layer).make_error(message, hint="make batch / subdivisions 2 or more")
