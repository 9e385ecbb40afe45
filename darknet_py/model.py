"""`Model`: a cfg with its weights, for inference, training and saving."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from darknet_py.backends import select_backend
from darknet_py.backends.base import Backend
from darknet_py.engine import Engine
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.inference.batches import InferenceTask
from darknet_py.inference.decode import NonFiniteOutputError, check_finite, compute_probabilities, decode_candidates
from darknet_py.inference.detections import Detections
from darknet_py.inference.options import (
    DEFAULT_HIER,
    DEFAULT_NMS,
    DEFAULT_THRESH,
    ClassFilter,
    DetectionOptions,
    Thresholds,
)
from darknet_py.inference.postprocess import Postprocessor
from darknet_py.inference.predictor import Predictor
from darknet_py.inference.preprocess import ImageBatch, plan_resize
from darknet_py.layers.base import LossContext
from darknet_py.model_info import ModelInfo
from darknet_py.ops.image_io import ImageLike, read_image
from darknet_py.ops.resize import ResizePlan
from darknet_py.types import Fitting, PathLike, Size
from darknet_py.utils.arrays import Array, to_numpy
from darknet_py.utils.extras import explain_missing_package
from darknet_py.utils.locks import create_fork_safe_lock
from darknet_py.weights.io import LayerWeights, WeightsHeader, write_weights

if TYPE_CHECKING:
    from torch import Tensor

    from darknet_py.network import Network


class Model(Predictor):
    """A `Predictor` with a network, a loss and weights. `darknet_py.load` creates one.

    Attributes:
        graph: The parsed cfg, as a `Graph`.
    """

    def __init__(
        self,
        graph: Graph,
        layer_weights: LayerWeights,
        names: Sequence[str] | None = None,
        header: WeightsHeader | None = None,
        device: str = "auto",
        precision: str = "fp32",
    ) -> None:
        self.graph, self.precision = graph, precision
        self.names = list(names or map(str, range(graph.classes)))
        self.header = header or WeightsHeader.from_dialect(graph.dialect)
        self._layer_weights, self._device = layer_weights, device
        self._images_trained = 0  # images that `loss` has been given for training
        self._network: Network | None = None
        self._engine: Engine | None = None
        self._checksums: list[bytes] = []
        self._backend, self._process_id = self._select_backend(), os.getpid()
        self._lock = create_fork_safe_lock()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_engine": None, "_backend": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"_lock": create_fork_safe_lock()}
        self._backend = self._select_backend()

    @property
    def info(self) -> ModelInfo:
        """The input shape, class count, fitting and dialect."""
        return self.graph.info

    @property
    def backend(self) -> Backend:
        """The backend that runs the network in this process."""
        if self._process_id != os.getpid():  # a forked process cannot use its parent's GPU
            backend = self._select_backend()
            if backend.device != self._backend.device:
                if self._network is not None:
                    message = "the network is on a GPU, which a forked process cannot use"
                    raise DarknetError(message, hint="load the model in each process")
                self._backend, self._engine = backend, None
            self._process_id = os.getpid()
        return self._backend

    @property
    def device(self) -> str:
        """Where the model runs, such as "cpu" or "cuda:0"."""
        return str(self.backend.device)

    @property
    def device_name(self) -> str:
        """The device's description, for messages."""
        return self.backend.name

    @property
    def batch_size(self) -> int:
        """The default number of images in one forward pass."""
        return self.backend.compute_batch_size(self.graph)

    @property
    @explain_missing_package()
    def network(self) -> Network:
        """The trainable `nn.Module`, at first in evaluation mode. Changes to it reach the next result."""
        import torch

        from darknet_py.network import Network

        device = self.device
        with self._lock, torch.inference_mode(False):
            if self._network is None:
                self._network = Network(self.graph, self._layer_weights).to(device).eval()
                self._network.register_forward_pre_hook(_move_images)
                self._layer_weights, self._checksums = {}, self._compute_checksums()
            return self._network

    @property
    def engine(self) -> Engine:
        """The engine for the current weights."""
        backend = self.backend
        with self._lock:
            checksums = self._compute_checksums()
            if self._engine is None or checksums != self._checksums:
                self._engine = None  # frees its memory first
                layer_weights = self._layer_weights
                if self._network is not None:  # a file's weights were checked when it was read
                    layer_weights = self._network.get_layer_weights()
                    _check_weights(self.graph, layer_weights)
                self._engine, self._checksums = Engine(self.graph, layer_weights, backend), checksums
            return self._engine

    def get_layer_weights(self) -> LayerWeights:
        """Return the current weights, by layer index and name. Treat them as read-only."""
        return self._layer_weights if self._network is None else self._network.get_layer_weights()

    def save_weights(self, path: PathLike) -> None:
        """Write the current weights as a Darknet .weights file.

        Args:
            path: The destination. It is replaced atomically.

        Raises:
            DarknetError: `network` was changed so that it no longer matches the cfg.
        """
        write_weights(path, self.graph, self.get_layer_weights(), self.header)

    @explain_missing_package()
    def loss(self, images: Tensor, targets: Tensor, seen: int | None = None) -> Tensor:
        """Compute Darknet's loss, running `network` in its current mode.

        Args:
            images: (N, C, H, W) RGB in [0, 1].
            targets: The labels, as `Dataset.collate` returns them.
            seen: The number of images trained on so far; a [region]'s warm-up ends at 12,800. The default is the
                weights file's count plus the images of all earlier calls with gradients.

        Returns:
            A scalar whose value is the loss that Darknet prints and whose gradient is Darknet's, per image.

        Raises:
            DarknetError: The cfg cannot be trained, or `targets` does not match `images` or the head.
        """
        import torch

        from darknet_py.layers.heads._loss import compute_loss, validate_targets

        self.graph.check_trainable()
        targets = validate_targets(targets, len(images), self.graph.heads[-1])
        head_outputs, seen = self.network(images), self.header.seen + self._images_trained if seen is None else seen
        if torch.is_grad_enabled():
            self._images_trained += len(images)
        context = LossContext((images.shape[3], images.shape[2]), seen + len(images))
        return compute_loss(self.graph.heads, head_outputs, targets.to(head_outputs[0].device), context).total

    def predict(self, batch: Tensor) -> list[Tensor]:
        """Run the network on the fastest path, without gradients.

        Args:
            batch: (N, C, H, W) RGB in [0, 1], at any size that the cfg allows.

        Returns:
            Each head's raw (N, C, H, W) input, on the device of `batch`.

        Raises:
            DarknetError: `batch` has the wrong type or shape.
        """
        return [output.to(batch.device) for output in self.engine(batch)]

    def postprocess(
        self,
        raws: Sequence[Tensor],
        thresh: Thresholds = DEFAULT_THRESH,
        nms: float = DEFAULT_NMS,
        *,
        size: Size | None = None,
        classes: ClassFilter = None,
        agnostic: bool = False,
        hier: float | None = DEFAULT_HIER,
        pixel_nms: bool = False,
    ) -> list[Detections]:
        """Decode the network's outputs, and apply the thresholds and NMS.

        Args:
            raws: Each head's (N, C, H, W) input, as `network` or `predict` returns them.
            thresh: As for `detect`.
            nms: As for `detect`.
            size: The (width, height) of the network's input, if it is not the cfg's.
            classes: As for `detect`.
            agnostic: As for `detect`.
            hier: As for `detect`.
            pixel_nms: As for `detect`.

        Returns:
            N `Detections`, with boxes in pixels of the network's input.

        Raises:
            DarknetError: `raws` has the wrong shapes for `size` or is not finite, or an option is invalid.
        """
        options = DetectionOptions(thresh, nms, classes, agnostic, hier, pixel_nms=pixel_nms)
        postprocessor = Postprocessor(self.info, self.names, options)
        layers = (self.graph.resized(*size) if size else self.graph).layers
        size = size or self.graph.input_size
        expected_shapes = [layers[index].shape for index in self.graph.outputs]
        if [tuple(output.shape[1:]) for output in raws] != expected_shapes:
            raise DarknetError(
                f"these are not the network's outputs for images of {size[0]} x {size[1]}",
                hint="pass all that `network` returns, and size=(width, height) for images of another size",
            )
        decoded = decode_candidates(
            self.graph, [output.float() for output in raws], size, postprocessor.min_threshold, hier
        )
        return postprocessor(decoded, [ResizePlan(size, size, "stretch")] * len(raws[0]))

    @explain_missing_package()
    def features(self, image: ImageLike, layers: Iterable[int]) -> dict[int, Tensor]:
        """Compute the outputs of any layers for one image, as C has them.

        Args:
            image: As for `detect`.
            layers: Darknet's layer indices. Negative ones count from the end.

        Returns:
            A (C, H, W) tensor on the CPU for each layer index.

        Raises:
            DarknetError: An index is out of range, or the image cannot be decoded.
        """
        from darknet_py.network import Network

        try:
            indices = {self.graph.layers[index].index for index in layers}
        except IndexError:
            raise DarknetError(f"has layers 0 to {len(self.graph.layers) - 1} only", self.graph.path) from None
        batch = ImageBatch([plan_resize(read_image(image), self.graph.input, self.fitting)]).to_tensor(
            self.backend.device
        )
        network = Network(self.graph, self.get_layer_weights()).to(self.device).eval().requires_grad_(False)
        with self.backend.precision_context():
            return {index: output[0].cpu() for index, output in network.compute_layer_outputs(batch, indices).items()}

    def create_detection_task(self, options: DetectionOptions) -> InferenceTask[Detections]:
        """Bind the current weights and `options` for the batch loop."""
        postprocessor = Postprocessor(self.info, self.names, options)
        return self.create_task(partial(_decode_detections, postprocessor), options.fitting, options.batch)

    def create_classification_task(
        self, fitting: Fitting | None = None, batch: int | None = None
    ) -> InferenceTask[np.ndarray]:
        """Bind the current weights for the batch loop. Each output is a (classes,) array of probabilities."""
        self._require_classifier()
        return self.create_task(_decode_probabilities, fitting, batch)

    def create_task[R](
        self,
        postprocess: Callable[[Engine, list[Array], Sequence[ResizePlan]], Iterable[R]],
        fitting: Fitting | None = None,
        batch: int | None = None,
    ) -> InferenceTask[R]:
        """Bind the current weights for the batch loop. `postprocess` maps head outputs to one value per image."""
        engine = self.engine
        return InferenceTask(
            input=self.graph.input,
            fitting=fitting or self.fitting,
            collate=engine.backend.collate_images,
            forward=engine.run_batch,
            postprocess=partial(postprocess, engine),
            batch_size=batch or self.batch_size,
            decode_thread_count=engine.backend.decode_thread_count,
        )

    def _compute_checksums(self) -> list[bytes]:
        if self._network is None:
            return []
        from darknet_py.inference.weight_checksum import compute_weight_checksums

        return compute_weight_checksums(self._network)

    def _select_backend(self) -> Backend:
        return select_backend(self._device, self.precision)


def _decode_detections(
    postprocessor: Postprocessor, engine: Engine, head_outputs: list[Array], plans: Sequence[ResizePlan]
) -> list[Detections]:
    stages, hier = engine.box_stages, postprocessor.options.hier
    decoded = stages.decoder(engine.graph, head_outputs, plans[0].target_size, postprocessor.min_threshold, hier)
    return postprocessor(decoded, plans, stages.nms_function)


def _decode_probabilities(engine: Engine, head_outputs: list[Array], _: Sequence[ResizePlan]) -> list[np.ndarray]:
    with np.errstate(all="ignore"):  # `check_finite` reports an overflow
        scores = to_numpy(compute_probabilities(engine.graph, head_outputs))
    check_finite(engine.graph, scores)
    return list(scores)


def _move_images(network: Network, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Move the inputs to the network's device, which a script that uses `device="auto"` does not know."""
    return tuple(images.to(next(network.parameters(), images).device) for images in inputs)


def _check_weights(graph: Graph, layer_weights: LayerWeights) -> None:
    """Raise on non-finite weights, which a max pool or a threshold could hide from the check of the output."""
    for index, tensors in layer_weights.items():
        if not all(np.isfinite(values).all() for values in tensors.values()):
            raise NonFiniteOutputError(f"layer {index} has weights that are NaN or infinite", graph.path)
