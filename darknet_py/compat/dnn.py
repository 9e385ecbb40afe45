"""`cv2.dnn.readNetFromDarknet`, which OpenCV 5 dropped, with OpenCV 4's layer names and output arrays."""

import logging
import sys
import time
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

from darknet_py import zoo
from darknet_py.cfg.sections import Section
from darknet_py.errors import DarknetError
from darknet_py.factory import check_masks, read_graph
from darknet_py.graph import Graph, reject_non_cfg_file
from darknet_py.inference.decode import check_finite
from darknet_py.layers.base import BATCH_NORM_EPS, Head, Layer
from darknet_py.layers.heads.detector import Detector
from darknet_py.model import Model
from darknet_py.ops.boxes import cxcywh_to_xyxy
from darknet_py.ops.nms import apply_batched_nms
from darknet_py.types import PathLike, Size
from darknet_py.utils.extras import require_package
from darknet_py.utils.messages import suggest_closest_match
from darknet_py.utils.opencv import cv2
from darknet_py.weights.io import LoadedWeights, read_weights

from .dnn_layers import INPUT_LAYER, DnnLayer, build_dnn_layers

if TYPE_CHECKING:
    from darknet_py.network import Network

logger = logging.getLogger(__name__)
Buffer = bytes | bytearray | memoryview | np.ndarray
_OPENCV_EPS = 1e-6  # of its batch normalisation
# DNN_TARGET_CPU, _CUDA, _CUDA_FP16 and _CPU_FP16. Any other target names an accelerator, and maps to "auto".
_TARGETS = {0: ("cpu", "fp32"), 6: ("cuda", "fp32"), 7: ("cuda", "fp16"), 10: ("cpu", "fast")}
UNSUPPORTED_METHODS = {
    "addLayer addLayerToPrev connect registerOutput": "edit the cfg",
    "setParam": "change the weights in `darknet_py.load(...).network`",
    "dump dumpToFile dumpToPbtxt": "`darknet-py info --plot` draws the network",
    "getLayersShapes getMemoryConsumption": "`darknet_py.read_cfg(...).layers` has each layer's shape",
    "quantize getInputDetails getOutputDetails": "`darknet-py export --precision int8` writes an 8-bit model",
    "forwardAsync readFromModelOptimizer": "it is only for OpenVINO; call forward",
}


def readNet(model: Any = "", config: Any = "", framework: Any = "", **buffers: Buffer) -> Any:
    """Load a Darknet model as `cv2.dnn.readNet` does. Other formats are passed to OpenCV.

    Args:
        model: Path of the .weights or .cfg file, in either order with `config`. With buffers, the framework's name.
        config: Path of the other file, or the weights as a buffer.
        framework: "darknet" to ignore the file suffixes, or the cfg as a buffer.
        **buffers: `bufferModel` and `bufferConfig`, the contents of the two files.

    Returns:
        A `Net`, or OpenCV's own for another format.

    Raises:
        DarknetError: The cfg or the weights are invalid.
    """
    if isinstance(config, Buffer):  # readNet(framework, bufferModel, bufferConfig)
        buffers = buffers | {"bufferModel": config}
        if isinstance(framework, Buffer):
            buffers["bufferConfig"] = framework
    if buffers:
        name = str(model or framework)
        if name.lower() != "darknet":
            return cv2.dnn.readNet(name, **buffers)  # type: ignore[call-overload]
        return readNetFromDarknet(bufferCfg=buffers.get("bufferConfig", b""), bufferModel=buffers["bufferModel"])
    suffixes = Path(model).suffix.lower(), Path(config or "").suffix.lower()
    if str(framework).lower() != "darknet" and not {".cfg", ".weights"} & set(suffixes):
        return cv2.dnn.readNet(str(model), str(config or ""), framework or "")
    if suffixes[0] == ".cfg" or suffixes[1] == ".weights" or not config:
        return readNetFromDarknet(model, config)
    return readNetFromDarknet(config, model)


def readNetFromDarknet(
    cfgFile: PathLike | Buffer = "",
    darknetModel: PathLike | Buffer | None = None,
    *,
    bufferCfg: Buffer | None = None,
    bufferModel: Buffer | None = None,
) -> "Net":
    """Load a Darknet model from two files or two buffers.

    Args:
        cfgFile: Path or contents of the .cfg file. As in `readNet`, the two paths may be swapped.
        darknetModel: Path or contents of the .weights file.
        bufferCfg: Contents of the .cfg file, in place of `cfgFile`.
        bufferModel: Contents of the .weights file, in place of `darknetModel`.

    Returns:
        A `Net` with the methods of `cv2.dnn.Net`.

    Raises:
        DarknetError: The weights are not given, or either file is invalid.
    """
    cfg = cfgFile if bufferCfg is None else bufferCfg
    weights = darknetModel if bufferModel is None else bufferModel
    if isinstance(cfg, Buffer) or isinstance(weights, Buffer):
        with TemporaryDirectory() as directory:
            return readNetFromDarknet(
                _write_if_buffer(cfg, directory, "buffer.cfg"), _write_if_buffer(weights, directory, "buffer.weights")
            )
    if weights and str(cfg).endswith(".weights") and str(weights).endswith(".cfg"):
        cfg, weights = weights, cfg
    cfg, weights = zoo.resolve_model_files(cfg, weights or None)
    if weights is None:
        reject_non_cfg_file(cfg)
        raise DarknetError("needs its weights", cfg, hint="give them after the cfg")
    graph = read_graph(cfg, weights)  # not `load`: OpenCV does not read the names file
    if published_model := zoo.identify_coco_model(weights):
        check_masks(graph, published_model)
    return Net(graph, read_weights(weights, graph))


class Net:
    """`cv2.dnn.Net` for a Darknet model."""

    def __init__(self, graph: Graph, weights: LoadedWeights) -> None:
        shift = {"rolling_variance": np.float32(_OPENCV_EPS - BATCH_NORM_EPS)}
        self._layer_weights = {
            index: {name: array + shift[name] if name in shift else array for name, array in tensors.items()}
            for index, tensors in weights.layer_weights.items()
        }
        self.graph, self.header = graph, weights.header
        layer_groups = build_dnn_layers(graph, weights.layer_weights)
        self._dnn_layers = [INPUT_LAYER, *(dnn_layer for group in layer_groups for dnn_layer in group)]  # by id
        self._layers = {group[-1].name: layer for group, layer in zip(layer_groups, self.graph.layers)}
        consumed_indices = {source for layer in self.graph.layers for source in layer.inputs}
        consumed_indices |= {head.index - 1 for head in self.graph.heads}  # [cost] after [softmax]
        self._output_names = [name for name, layer in self._layers.items() if layer.index not in consumed_indices]
        self._target = "auto", "fp32"
        self._model: Model | None = None
        self._blob: np.ndarray | None = None
        self._forward_seconds = 0.0
        self._get_resized_graph = lru_cache(16)(self.graph.resized)

    def __getattr__(self, name: str) -> Any:
        for names, hint in UNSUPPORTED_METHODS.items():
            if name in names.split():
                raise AttributeError(f"OpenCV's Net.{name} is not supported; {hint}")
        raise AttributeError(f"Net has no attribute {name!r}")

    def empty(self) -> bool:
        return False

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(dnn_layer.name for dnn_layer in self._dnn_layers[1:])

    def getLayerId(self, layer: str) -> int:
        """Return the layer's id, counted from 1, or -1 if there is no such layer."""
        return next((layer_id for layer_id, dnn_layer in enumerate(self._dnn_layers) if dnn_layer.name == layer), -1)

    def getLayer(self, layerId: int | str) -> DnnLayer:
        layer_id = self.getLayerId(layerId) if isinstance(layerId, str) else int(layerId)
        if not 0 <= layer_id < len(self._dnn_layers):
            raise DarknetError(f"there is no layer {layerId!r}", hint=suggest_closest_match(str(layerId), self._layers))
        return self._dnn_layers[layer_id]

    def getParam(self, layer: int | str, numParam: int = 0) -> np.ndarray:
        return self.getLayer(layer).blobs[numParam].copy()

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({dnn_layer.type or "__NetInputLayer__" for dnn_layer in self._dnn_layers}))

    def getLayersCount(self, layerType: str) -> int:
        return sum(layerType == (dnn_layer.type or "__NetInputLayer__") for dnn_layer in self._dnn_layers)

    def getUnconnectedOutLayers(self) -> np.ndarray:
        return np.array([self.getLayerId(name) for name in self._output_names], np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._output_names)

    def getFLOPS(self, netInputShape: Sequence[Any]) -> int:
        """Return Darknet's count for an (N, C, H, W) input. OpenCV's also includes activations and normalization."""
        batch_size, _, height, width = np.ravel(netInputShape).tolist()
        return int(batch_size * self._get_resized_graph(width, height).flops)

    def getPerfProfile(self) -> tuple[int, np.ndarray]:
        """Return the last forward pass's time in ticks of `cv2.getTickFrequency`, and no per-layer times."""
        return round(self._forward_seconds * cv2.getTickFrequency()), np.empty(0)

    def setPreferableBackend(self, backendId: int) -> None:
        """Do nothing: only the target selects the device."""

    def setPreferableTarget(self, targetId: int) -> None:
        """Set the preferred device, with a fallback to the CPU. By default a GPU is used if there is one."""
        if (target := _TARGETS.get(targetId, ("auto", "fp32"))) != self._target:
            self._target, self._model = target, None

    def enableFusion(self, fusion: bool) -> None:
        if not fusion:
            logger.warning("enableFusion is ignored: fusing layers changes no result")

    def enableWinograd(self, useWinograd: bool) -> None:
        if not useWinograd:
            logger.warning("enableWinograd is ignored: each layer gets the quickest kernel that is exact enough")

    def setHalideScheduler(self, scheduler: str) -> None:
        logger.warning("setHalideScheduler is ignored: Halide is not used")

    def setInputsNames(self, inputBlobNames: Sequence[str]) -> None:
        """Do nothing: the single input accepts any name."""

    def setInputShape(self, inputName: str, shape: Sequence[int]) -> None:
        """Do nothing: the shape comes from each blob."""

    def setInput(
        self, blob: np.ndarray, name: str = "", scalefactor: float = 1.0, mean: float | Sequence[float] = 0.0
    ) -> None:
        """Take (N, C, H, W) values, as `cv2.dnn.blobFromImage` makes them, at any size the network allows."""
        blob = blob.get() if isinstance(blob, cv2.UMat) else blob
        channels = self.graph.input.channels
        if np.ndim(blob) != 4 or blob.shape[1] != channels:
            message = f"the input has shape {np.shape(blob)}, not (N, {channels}, H, W)"
            hint = f"make it with cv2.dnn.blobFromImage, from an image of {channels} channel(s)"
            raise DarknetError(message, hint=hint)
        self._get_resized_graph(blob.shape[3], blob.shape[2])
        self._blob = np.array(blob, np.float32)
        if scalefactor != 1 or np.any(mean):
            means = np.pad(np.atleast_1d(mean), (0, channels))[:channels]  # a cv::Scalar is filled with zeros
            self._blob = (self._blob - means.astype(np.float32)[:, None, None]) * np.float32(scalefactor)

    def forward(self, outputName: Any = None, *, outBlobNames: Sequence[str] | None = None) -> Any:
        """Return one layer's output, by default the last layer's, or a tuple for a list of names.

        A detection head gives rows of center x, center y, width, height, objectness and class scores:
        (rows, 5 + classes) for one image, and (N, rows, 5 + classes) for more.
        """
        names = outputName if outBlobNames is None else outBlobNames
        if names is None or isinstance(names, str):
            return self.forward([names or self._dnn_layers[-1].name])[0]
        if self._blob is None:
            raise DarknetError("the network has no input yet", hint="call setInput first")
        layers, model, start = (
            [self._get_darknet_layer(str(name)) for name in names],
            self._get_model(),
            time.perf_counter(),
        )
        with np.errstate(all="ignore"):  # `check_finite` reports an overflow
            outputs = tuple(self._compute_outputs(model, layers, self._blob))
        self._forward_seconds = time.perf_counter() - start
        return outputs

    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[tuple[np.ndarray], ...]:
        return tuple((output,) for output in self.forward(outBlobNames))

    def _get_model(self) -> Model:
        """Return the model on the preferred device, and print the device's name on first use."""
        if self._model is None:
            device, precision = self._target
            try:
                self._model = Model(self.graph, self._layer_weights, device=device, precision=precision)
            except DarknetError as error:
                logger.warning(f"{error.message}; going on without it")
                self._model = Model(self.graph, self._layer_weights, device="cpu")
            print(f"Running on {self._model.backend.name}", file=sys.stderr)
        return self._model

    @cached_property
    def _network(self) -> "Network":
        from darknet_py.network import Network

        return Network(self.graph, self._layer_weights).eval()

    def _compute_inner_outputs(self, blob: np.ndarray, indices: set[int]) -> dict[int, np.ndarray]:
        """Run the plain network, since the engine keeps no inner layer's output."""
        require_package("torch")
        import torch

        with torch.inference_mode():
            outputs = self._network.compute_layer_outputs(torch.from_numpy(blob), indices)
            return {index: output.numpy() for index, output in outputs.items()}

    def _get_darknet_layer(self, name: str) -> Layer:
        if name not in self._layers:
            following_layers = self._dnn_layers[self._dnn_layers.index(self.getLayer(name)) :]
            output_name = next(dnn_layer.name for dnn_layer in following_layers if dnn_layer.name in self._layers)
            raise DarknetError(f"{name} is a step inside a Darknet layer", hint=f"its output is {output_name}")
        return self._layers[name]

    def _compute_outputs(self, model: Model, layers: list[Layer], blob: np.ndarray) -> Iterator[np.ndarray]:
        graph, size = self.graph, (blob.shape[3], blob.shape[2])
        intermediate_indices = {layer.index for layer in layers if not isinstance(layer, Head)} - set(graph.outputs)
        values = self._compute_inner_outputs(blob, intermediate_indices) if intermediate_indices else {}
        if any(layer.index not in intermediate_indices for layer in layers):
            values |= dict(zip(graph.outputs, model.engine.run_array(blob)))
        check_finite(graph, np.array([float(head_output.sum()) for head_output in values.values()]))
        for layer in layers:
            if isinstance(layer, Detector):
                rows = _decode_rows(layer, graph.get_section(layer), values[layer.inputs[0]], size)
                yield rows[0] if len(rows) == 1 else rows
            elif isinstance(layer, Head):
                yield _compute_probabilities(graph, values[layer.inputs[0]])
            else:
                yield np.ascontiguousarray(values[layer.index])


def _write_if_buffer(content: Any, directory: str, name: str) -> Any:
    """Write a buffer to a file and return its path. Return any other `content` unchanged."""
    if not isinstance(content, Buffer):
        return content
    Path(directory, name).write_bytes(bytes(content))
    return Path(directory, name)


def _decode_rows(head: Detector, section: Section, head_output: np.ndarray, size: Size) -> np.ndarray:
    """Decode a head to OpenCV's rows, with scores zeroed below `thresh` and, for [region], by NMS."""
    is_region = section.name == "region"
    boxes, objectness, scores = head.decode(head_output, size)
    scores[scores <= section.get_float("thresh", 0.001 if is_region else 0.2)] = 0
    rows = np.concatenate((boxes, objectness[..., None], scores), -1)
    if is_region:
        for image_rows in rows:
            row_indices, class_ids = image_rows[:, 5:].nonzero()
            keep_indices = apply_batched_nms(
                cxcywh_to_xyxy(image_rows[row_indices]), image_rows[row_indices, 5 + class_ids], class_ids, 0.4
            )
            image_rows[np.delete(row_indices, keep_indices), 5 + np.delete(class_ids, keep_indices)] = 0
    return rows


def _compute_probabilities(graph: Graph, head_output: np.ndarray) -> np.ndarray:
    """Return class probabilities: (N, classes) after [connected], otherwise in the shape of the head's input."""
    head = graph.classifiers[0]
    is_flat = (source := graph.find_class_layer(head)) and source.sections[0] == "connected"
    return head.compute_probabilities(head_output).reshape((len(head_output), -1) if is_flat else head_output.shape)
