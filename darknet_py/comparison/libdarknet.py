"""The cffi bindings of C Darknet: its structs and functions, as its own darknet.h declares them.

Child process only. Loading the library changes the CPU's handling of denormal numbers, and C exits on errors.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cffi
import numpy as np
from numpy.typing import NDArray

Float32Array = NDArray[np.float32]

# The libc types that the header uses, and the functions that the library exports without declaring them.
_LIBC_TYPEDEFS = "typedef unsigned long pthread_t; typedef long clock_t;"
_EXTRA_DECLARATIONS = "void forward_network_gpu(void); void fill_hierarchy(float *, int, tree *);"
_ALEXEYAB_DECLARATIONS = "void update_network(network); void hierarchy_predictions(float *, int, tree *, int);"


class UnusableLibraryError(Exception):
    """The library or its header cannot serve as a reference; the message says why."""


def extract_declarations(header: str) -> str:
    """Return the header's C declarations, as a compiler sees them in a build that defines no macro."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.DOTALL)
    condition_stack: list[bool] = []
    active_lines = []
    for line in text.splitlines():
        directive = re.match(r"\s*#\s*(\w+)", line)
        if directive is None:
            if all(condition_stack):
                active_lines.append(line)
        elif directive[1].startswith("if"):
            condition_stack.append(directive[1] == "ifndef")
        elif directive[1] == "else":
            condition_stack.append(not condition_stack.pop())
        elif directive[1] == "endif":
            condition_stack.pop()
    # cffi cannot lay out a struct whose function pointers take that struct by value.
    return re.sub(r"void\s*\(\*(\w+)\)\s*\([^)]*\)", r"void *\1", "\n".join(active_lines).replace("LIB_API", ""))


class LibDarknet:
    """A loaded libdarknet."""

    def __init__(self, library: str, header: str) -> None:
        self.ffi: Any = cffi.FFI()
        try:
            header_source = extract_declarations(Path(header).read_text(errors="replace"))
            # AlexeyAB's fork passes networks by value and hands its layers a separate state.
            self.is_alexeyab = "struct network_state" in header_source
            extra_declarations = _EXTRA_DECLARATIONS + (_ALEXEYAB_DECLARATIONS if self.is_alexeyab else "")
            self.ffi.cdef(_LIBC_TYPEDEFS + header_source + extra_declarations, override=True)
            self.ffi.sizeof("layer")
        except (cffi.CDefError, cffi.FFIError, IndexError, ValueError) as error:
            raise UnusableLibraryError(f"{header} is not the darknet.h of pjreddie's or AlexeyAB's fork") from error
        try:
            self.lib: Any = self.ffi.dlopen(library)
        except OSError as error:
            reason = str(error).removeprefix(f"cannot load library {library!r}: ").split(".  Additionally")[0]
            raise UnusableLibraryError(f"cannot be loaded: {reason}") from error
        if not hasattr(self.lib, "load_network"):
            raise UnusableLibraryError("is not a Darknet library: it has no load_network")
        if hasattr(self.lib, "forward_network_gpu"):
            raise UnusableLibraryError("was built with GPU=1, and keeps its tensors on the GPU")

    def view_floats(self, pointer: Any, count: int) -> Float32Array:
        """Return a writable view of `count` floats at `pointer`."""
        return np.frombuffer(self.ffi.buffer(pointer, 4 * count), np.float32)

    def get_pointer(self, array: Float32Array) -> Any:
        """Return a `float *` to a contiguous array, valid while the array lives."""
        return self.ffi.from_buffer("float[]", array)

    def get_enum_name(self, enum: str, value: int) -> str:
        """Return the header's name for a value of an enum, such as CONVOLUTIONAL."""
        return str(self.ffi.string(self.ffi.cast(enum, value)))

    def resize_to_input(self, image: Float32Array, width: int, height: int, fitting: str) -> Float32Array:
        """Return C's `letterbox`, `stretch` or `crop` (shorter edge, then center crop) of (C, H, W) `image`."""
        channels, rows, columns = image.shape
        c_image = self.lib.make_image(columns, rows, channels)
        self.view_floats(c_image.data, image.size)[:] = image.ravel()
        if fitting == "crop":
            resized = self.lib.resize_min(c_image, width)
            fitted = self.lib.crop_image(resized, (resized.w - width) // 2, (resized.h - height) // 2, width, height)
        else:
            resize = self.lib.letterbox_image if fitting == "letterbox" else self.lib.resize_image
            fitted = resize(c_image, width, height)
        return self.view_floats(fitted.data, channels * height * width).reshape(channels, height, width).copy()


@contextmanager
def override_fields(struct: Any, **fields: Any) -> Iterator[None]:
    """Override fields of a C struct inside a `with` block."""
    original_values = {name: getattr(struct, name) for name in fields}
    for name, value in fields.items():
        setattr(struct, name, value)
    yield
    for name, value in original_values.items():
        setattr(struct, name, value)


class CNetwork:
    """A network that C has parsed and loaded, to be run one layer at a time just as C would run it."""

    def __init__(self, c: LibDarknet, cfg: str, weights: str, *, train: bool) -> None:
        self.c = c
        files = os.fsencode(cfg), os.fsencode(weights)
        if c.is_alexeyab and not train:  # as that fork's commands do: one image, batch norm folded
            self.net = c.lib.load_network_custom(*files, 0, 1)
        else:
            self.net = c.lib.load_network(*files, 0)
        self.layers = [self.net.layers[index] for index in range(self.net.n)]
        self.applied_corrections: set[tuple[str, int]] = set()  # (bug name, layer index)

    @property
    def net_argument(self) -> Any:
        """Return the network as this fork's functions take it."""
        return self.net[0] if self.c.is_alexeyab else self.net

    def get_layer_type(self, layer: Any) -> str:
        return self.c.get_enum_name("LAYER_TYPE", layer.type)

    def get_output_shape(self, layer: Any) -> tuple[int, int, int]:
        """Return (channels, height, width) of a layer's output, or (outputs, 1, 1) for a flat one."""
        if getattr(layer, "antialiasing", 0):
            layer = layer.input_layer
        if layer.out_c * layer.out_h * layer.out_w == layer.outputs:
            return layer.out_c, layer.out_h, layer.out_w
        return layer.outputs, 1, 1

    def get_batch_view(self, layer: Any, field: str) -> Float32Array:
        """Return a writable (N, C, H, W) view of a layer's `output`, `delta`, `x` or `x_norm`."""
        shape = (layer.batch, *self.get_output_shape(layer))
        return self.c.view_floats(getattr(layer, field), int(np.prod(shape))).reshape(shape)

    def call_layer(
        self,
        pass_name: str,
        index: int,
        inputs: Float32Array,
        *,
        train: bool,
        targets: Float32Array | None = None,
        delta: Float32Array | None = None,
    ) -> None:
        """Call a layer's C `forward` or `backward` on `inputs`; `backward` writes into `delta`."""
        ffi = self.c.ffi
        state_type = "network_state" if self.c.is_alexeyab else "network"
        fields = {"net": self.net[0], "workspace": self.net.workspace} if self.c.is_alexeyab else self.net[0]
        state = ffi.new(f"{state_type} *", fields)
        state.index, state.train, state.input = index, train, self.c.get_pointer(inputs)
        state.truth = ffi.NULL if targets is None else self.c.get_pointer(targets)
        state.delta = ffi.NULL if delta is None else self.c.get_pointer(delta)
        layer = self.layers[index]
        function = ffi.cast(f"void (*)(layer, {state_type})", getattr(layer, pass_name))
        function(layer, state[0])

    def forward(self, index: int, inputs: Float32Array, targets: Float32Array | None = None) -> None:
        """Run a layer on `inputs`, in training mode if `targets` is given."""
        self.call_layer("forward", index, inputs, train=targets is not None, targets=targets)

    def backward(self, index: int, inputs: Float32Array, delta: Float32Array) -> None:
        """Run a layer's backward pass, which should add to the `delta` of the layer before it."""
        self.call_layer("backward", index, inputs, train=True, delta=delta)

    def is_backward_stopped(self, layer: Any, iteration: int) -> bool:
        """Return whether the backward pass ends at this layer."""
        if self.c.is_alexeyab and layer.stopbackward > 1:
            return bool(layer.stopbackward >= iteration)
        return bool(layer.stopbackward)

    def has_true_gradient(self, index: int) -> bool:
        """Return whether C's gradient for this layer is correct, and so is compared."""
        return True

    def update(self) -> None:
        """Apply the gradients that the backward passes have gathered."""
        self.c.lib.update_network(self.net_argument)

    def set_seen(self, seen: int) -> None:
        """Set C's count of trained images to `seen`, including the current batch."""
        self.net.seen[0] = seen
        if self.c.is_alexeyab:
            self.net.cur_iteration[0] = (seen - 1) // (self.net.batch * self.net.subdivisions)

    def build_target_table(self, layer: Any, boxes: list[Float32Array]) -> Float32Array:
        """Return each image's (x, y, w, h, class) rows, laid out as C's loader does for this head."""
        table = np.zeros((len(boxes), layer.truths or layer.inputs), np.float32)
        for row, image_boxes in zip(table, boxes, strict=True):
            if self.get_layer_type(layer) == "DETECTION":
                cells = row.reshape(layer.side, layer.side, -1)
                for x, y, w, h, class_id in image_boxes[::-1]:  # the first box in a cell wins
                    x, y = x * layer.side, y * layer.side
                    cells[int(y), int(x)] = [1, *(np.arange(layer.classes) == class_id), x % 1, y % 1, w, h]
            elif layer.truths:
                row.reshape(-1, getattr(layer, "truth_size", 5))[: len(image_boxes), :5] = image_boxes
            else:
                smoothing = getattr(self.net, "label_smooth_eps", 0)
                row[:] = smoothing / max(row.size - 1, 1)
                row[int(image_boxes[0, 4])] = 1 - smoothing
                if self.net.hierarchy:
                    self.c.lib.fill_hierarchy(self.c.get_pointer(row), row.size, self.net.hierarchy)
        return table

    def compute_probabilities(self, output: Float32Array) -> Float32Array:
        """Return a classifier's output as its commands report it: with a word tree, the leaves' path products."""
        scores = output.flatten()
        if self.net.hierarchy:
            stride = [] if self.c.is_alexeyab else [1]
            self.c.lib.hierarchy_predictions(self.c.get_pointer(scores), scores.size, self.net.hierarchy, 1, *stride)
        return scores

    def get_detections(
        self, width: int, height: int, *, thresh: float, hier: float, nms: float, letterbox: bool
    ) -> Float32Array:
        """Return C's detections after its NMS: rows of left, top, right, bottom (pixels), score and class."""
        lib, ffi = self.c.lib, self.c.ffi
        count = ffi.new("int *")
        head = next(layer for layer in reversed(self.layers) if layer.classes)
        # pjreddie's always undoes a letterbox, so a stretched image is said to have had the network's size.
        size = (width, height) if letterbox else (self.net.w, self.net.h)
        if self.get_layer_type(head) == "DETECTION":  # this head multiplies its fractions by the size in any case
            size = 1, 1
        last_argument = [letterbox] if self.c.is_alexeyab else []
        c_detections = lib.get_network_boxes(self.net, *size, thresh, hier, ffi.NULL, 1, count, *last_argument)
        if nms and getattr(head, "nms_kind", 0):
            lib.diounms_sort(c_detections, count[0], head.classes, nms, head.nms_kind, head.beta_nms)
        elif nms:
            lib.do_nms_sort(c_detections, count[0], head.classes, nms)
        rows = []
        for detection in c_detections[0 : count[0]]:
            scores = self.c.view_floats(detection.prob, head.classes)
            x, y = detection.bbox.x * width, detection.bbox.y * height
            w, h = detection.bbox.w * width / 2, detection.bbox.h * height / 2
            rows += [(x - w, y - h, x + w, y + h, scores[k], k) for k in np.flatnonzero(scores > thresh)]
        return np.array(rows, np.float32).reshape(-1, 6)
