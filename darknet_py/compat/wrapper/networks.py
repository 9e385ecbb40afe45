"""C's network functions: load, run, and get the boxes of the last run. A network is an ordinary `Model`."""

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from darknet_py.data.datafile import read_data_file, read_names
from darknet_py.data.dataset import make_placeholder_names
from darknet_py.errors import DarknetError
from darknet_py.factory import describe_model, load, resolve_gpu_index
from darknet_py.inference.decode import check_finite, compute_probabilities, decode_candidates, get_detector_inputs
from darknet_py.inference.preprocess import plan_resize
from darknet_py.model import Model
from darknet_py.ops.resize import ResizePlan
from darknet_py.types import DialectName, Fitting, PathLike, Size
from darknet_py.utils.arrays import to_numpy
from darknet_py.utils.opencv import cv2
from darknet_py.viz.draw import Color

from .boxes import DETNUMPAIR, DetectionArray, class_colors
from .images import IMAGE, get_planar_view, resize_c_image, view_float_pointer

Path = PathLike | bytes
IntPtr = ctypes.POINTER(ctypes.c_int)


class METADATA(NamedTuple):
    """C's `metadata`: the class count and the class names."""

    classes: int
    names: list[bytes]


class ForwardPass(NamedTuple):
    """The result of one run, from which boxes are decoded."""

    head_outputs: list[np.ndarray]  # the heads' inputs
    letterboxed: bool = False  # by this package; otherwise the caller says whether the input was


class LoadedNetwork:
    """The result of `load_network`, which is a triple in AlexeyAB's wrapper and only the network in hank-ai's."""

    def __init__(self, network: Model, data_file: Path) -> None:
        self._network = network
        self._data_file = data_file

    @cached_property
    def _triple(self) -> tuple[Model, list[str], dict[str, Color]]:
        """Read the .data file on first use, since hank-ai's wrapper accepts any value for it."""
        network = self._network
        network.names = read_data_file(os.fsdecode(self._data_file)).read_names(network.graph.classes) or network.names
        return network, list(network.names), class_colors(network.names)

    def __getitem__(self, index: int | slice) -> Any:
        return self._triple[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._triple)

    def __len__(self) -> int:
        return 3

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_network"), name)


_device = ContextVar("device", default="auto")  # C keeps it for each thread too
_last_pass: WeakKeyDictionary[Model, ForwardPass] = WeakKeyDictionary()
_skipped_classes: WeakKeyDictionary[Model, set[int]] = WeakKeyDictionary()


def set_gpu(index: int) -> None:
    """Put the networks that this thread loads from now on onto that GPU, if it exists."""
    _device.set(resolve_gpu_index(index))


def load_net(cfg: Path, weights: Path, clear: int = 0) -> Model:
    """Load a network with the dialect inferred from its files, since every fork's wrapper has this function."""
    return _load_model(cfg, weights, None)


def load_net_custom(cfg: Path, weights: Path, clear: int = 0, batch: int = 1) -> Model:
    """Load a network with the AlexeyAB dialect, since only that fork's wrapper has this function."""
    network = _load_model(cfg, weights, "alexeyab")
    # Compile now, not during a video: darknet_video.py blocks in waitKey if a frame takes over a second.
    network.engine.compile(batch=max(batch, 1))  # to C, 0 means the cfg's
    return network


def load_network(config_file: Path, data_file: Path, weights: Path, batch_size: int = 1) -> LoadedNetwork:
    """Load a network. The result is the network itself, and also unpacks to (network, names, colors)."""
    return LoadedNetwork(load_net_custom(config_file, weights, 0, batch_size), data_file)


def load_meta(data_file: Path) -> METADATA:
    """Read the class count and the class names of a .data file."""
    data = read_data_file(os.fsdecode(data_file))
    class_count = data.section.get_int("classes", 0, 0) or None
    key = "labels" if data.has_key("labels") and not data.has_key("names") else "names"
    names = (
        make_placeholder_names(class_count)
        if class_count and not data.has_key(key)
        else read_names(data.resolve_file(key), class_count)
    )
    return METADATA(len(names), [name.encode() for name in names])


def network_width(net: Model) -> int:
    """Return the input width in pixels."""
    return net.graph.input.width


def network_height(net: Model) -> int:
    """Return the input height in pixels."""
    return net.graph.input.height


def network_dimensions(net: Model, *pointers: Any) -> tuple[int, int, int]:
    """Return the input's width, height and channels, and also store them through any `pointers`."""
    shape = net.graph.input
    for pointer, value in zip(pointers, shape[::-1]):
        _store_int(pointer, value)
    return shape.width, shape.height, shape.channels


def add_skipped_class(net: Model, index: int) -> None:
    """Exclude class `index` from the network's detections."""
    _skipped_classes.setdefault(net, set()).add(index)


def del_skipped_class(net: Model, index: int) -> None:
    """Include class `index` in the network's detections again."""
    _skipped_classes.get(net, set()).discard(index)


def clear_skipped_classes(net: Model) -> None:
    """Include every class in the network's detections again."""
    _skipped_classes.pop(net, None)


def network_predict(net: Model, data: Any) -> np.ndarray:
    """Return the last layer's output for `data`, a pointer to (C, H, W) floats of the input's size."""
    return _compute_last_output(net, _run_batch(net, view_float_pointer(data, (1, *net.graph.input))))


def predict_image(net: Model, image: IMAGE) -> np.ndarray:
    """Return the last layer's output: for a classifier, class probabilities. No wrapper crops the image."""
    return _compute_last_output(net, run_image(net, image, "letterbox" if net.fitting == "letterbox" else "stretch"))


def predict_image_letterbox(net: Model, image: IMAGE) -> np.ndarray:
    """Letterbox `image`, and return the last layer's output."""
    return _compute_last_output(net, run_image(net, image, "letterbox"))


def get_network_boxes(
    net: Model,
    w: int,
    h: int,
    thresh: float,
    hier: float,
    class_map: Any,
    relative: int,
    num: Any,
    letter: int | None = None,
) -> DetectionArray:
    """Return the last pass's candidates for an image of `w` x `h`. pjreddie's signature lacks `letter`."""
    _reject_class_map(class_map)
    if net not in _last_pass:
        raise DarknetError("the network has not run yet", hint="call predict_image first")
    head_outputs, letterboxed = _last_pass[net]
    letterboxed |= net.fitting == "letterbox" if letter is None else bool(letter)
    detections = decode_boxes(net, ForwardPass(head_outputs, letterboxed), (w, h), thresh, hier, relative)
    if num is not None:
        _store_int(num, len(detections))
    return detections


def network_predict_batch(
    net: Model,
    images: IMAGE,
    batch_size: int,
    w: int,
    h: int,
    thresh: float,
    hier_thresh: float,
    class_map: Any = None,
    relative: int = 0,
    letter: int = 0,
) -> list[DETNUMPAIR]:
    """Return the candidates for images of `w` x `h`, which the caller has resized to (N, C, H, W) floats."""
    _reject_class_map(class_map)
    head_outputs = _run_batch(net, view_float_pointer(images.data, (batch_size, *net.graph.input))).head_outputs
    passes = [
        ForwardPass([head_output[n : n + 1] for head_output in head_outputs], bool(letter)) for n in range(batch_size)
    ]
    detections = [decode_boxes(net, forward_pass, (w, h), thresh, hier_thresh, relative) for forward_pass in passes]
    return [DETNUMPAIR(len(image_detections), image_detections) for image_detections in detections]


def run_image(net: Model, image: IMAGE, fitting: Fitting) -> ForwardPass:
    """Fit the image to the input, in size and in channels, and run the network."""
    if not isinstance(image, IMAGE):
        raise DarknetError("the image must come from make_image or load_image", hint="or use network.detect")
    shape = net.graph.input
    needs_resize = (image.w, image.h) != (shape.width, shape.height)
    letterboxed = needs_resize and fitting == "letterbox"
    if image.pixels is not None and image.c == 3:
        batch = net.backend.collate_images([plan_resize(image.pixels, shape, fitting)])
        forward_pass = _last_pass[net] = ForwardPass(list(map(to_numpy, net.engine.run_batch(batch))), letterboxed)
        return forward_pass
    values = get_planar_view(resize_c_image(image, shape.width, shape.height, fitting) if needs_resize else image)
    if (image.c, shape.channels) == (3, 1):
        values = cv2.cvtColor(values.transpose(1, 2, 0), cv2.COLOR_RGB2GRAY)[None]
    elif (image.c, shape.channels) == (1, 3):
        values = values.repeat(3, 0)
    return _run_batch(net, values[None], letterboxed)


def decode_boxes(
    net: Model, forward_pass: ForwardPass, size: Size, thresh: float, hier: float, relative: int = 0
) -> DetectionArray:
    """Return the boxes whose objectness passes `thresh`, in pixels of `size`, or normalized if `relative`."""
    graph, input_size = net.graph, net.graph.input_size
    if not graph.detectors:
        raise DarknetError("has no head that gives boxes", graph.path, hint="use classify")
    _, boxes, scores = decode_candidates(graph, forward_pass.head_outputs, input_size, thresh, hier)
    head_predictions = [
        (head, head.to_predictions(head_output))
        for head, head_output in get_detector_inputs(graph, forward_pass.head_outputs)
    ]
    objectness = np.concatenate(
        [
            head.compute_objectness(predictions[head.compute_candidate_mask(predictions, thresh)])
            for head, predictions in head_predictions
        ]
    )
    scores = np.where(scores > thresh, scores, 0)
    scores[:, [class_id for class_id in _skipped_classes.get(net, ()) if 0 <= class_id < graph.classes]] = 0
    boxes = ResizePlan(size, input_size, "letterbox" if forward_pass.letterboxed else "stretch").map_boxes_to_source(
        boxes
    )
    return DetectionArray(boxes if relative else boxes * np.tile(size, 2), objectness, scores)


def _load_model(cfg: Path, weights: Path, dialect: DialectName | None) -> Model:
    network = load(os.fsdecode(cfg), os.fsdecode(weights), dialect=dialect, device=_device.get())
    print(describe_model(network, "that fork's wrapper is in use" if dialect else None), file=sys.stderr)
    return network


def _run_batch(net: Model, batch: np.ndarray, letterboxed: bool = False) -> ForwardPass:
    forward_pass = _last_pass[net] = ForwardPass(net.engine.run_array(batch), letterboxed)
    return forward_pass


def _compute_last_output(net: Model, forward_pass: ForwardPass) -> np.ndarray:
    graph, output = net.graph, forward_pass.head_outputs[-1]
    if graph.classifiers:
        output = compute_probabilities(graph, forward_pass.head_outputs)
    elif graph.detectors:
        head: Any = graph.detectors[-1]  # its forward is annotated for tensors
        output = head.forward(None, output)  # a head has no weights
    check_finite(graph, values := output.ravel())
    return values


def _store_int(pointer: Any, value: int) -> None:
    """Write through `pointer(x)` or `byref(x)`; for an argument, ctypes also takes `x` itself."""
    ctypes.cast(ctypes.byref(pointer) if isinstance(pointer, ctypes.c_int) else pointer, IntPtr)[0] = value


def _reject_class_map(class_map: Sequence[int] | None) -> None:
    if class_map:
        raise DarknetError("a word tree's class map is not supported here", hint="use darknet_py.evaluate")
