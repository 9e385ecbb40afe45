"""`export_onnx`: a model as one ONNX file, checked in ONNX Runtime before it is kept."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch

from darknet_py.backends.base import summarize_error
from darknet_py.errors import DarknetError
from darknet_py.export.calibration import crop_calibration_tiles
from darknet_py.inference.decode import check_finite
from darknet_py.inference.options import DEFAULT_HIER, DEFAULT_THRESH
from darknet_py.model import Model
from darknet_py.ops.image_io import ImageLike
from darknet_py.types import PathLike
from darknet_py.utils.extras import require_extra
from darknet_py.utils.files import write_atomically
from darknet_py.utils.limits import check_fractions
from darknet_py.utils.overwrite import check_overwrite, make_signature_matcher

from .runtime import create_session

if TYPE_CHECKING:
    from .trace import ExportedNetwork

logger = logging.getLogger(__name__)
ONNX_FILE = make_signature_matcher("an ONNX file", rb"\x08.\x12")
# As a fraction of an output's range. Rounding gives 1e-6 and 1e-3, and a wrongly exported operation 0.1 or more.
# int8 is checked by its mAP, since random input is outside the calibrated range.
TOLERANCE = {"fp32": 1e-3, "fp16": 5e-2, "int8": np.inf}
_MAX_FILE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph


def export_onnx(
    model: Model,
    path: PathLike,
    *,
    raw: bool = False,
    batch: int | None = None,
    nms: float | None = None,
    thresh: float = DEFAULT_THRESH,
    preprocess: bool = False,
    precision: Literal["fp32", "fp16", "int8"] = "fp32",
    calibration: Sequence[ImageLike] = (),
) -> float:
    """Write the model as one ONNX file, after checking its outputs in ONNX Runtime.

    The input `images` is (N, C, H, W) RGB in [0, 1]. A detector outputs `boxes`, (N, predictions, 4) centers and
    sizes as fractions of the input, and `scores`, (N, predictions, classes). A classifier outputs
    `probabilities`, (N, classes).

    Args:
        model: A model loaded from a cfg and weights. Its input size and resize mode are fixed in the file.
        path: The .onnx file to write.
        raw: Output the heads' inputs, as `model.predict` does.
        batch: A fixed N. By default the file accepts any.
        nms: An IoU threshold, such as 0.45. The graph then applies `thresh` and NMS, and outputs `xyxy` in
            pixels, `confidence`, `class_id` and `image`.
        thresh: The confidence threshold that `nms` builds in.
        preprocess: Take one (H, W, 3) uint8 image, `bgr`, of any size, and output boxes in its pixels. A
            detector needs `nms` too.
        precision: The type of the weights and convolutions. Inputs and outputs stay float32.
        calibration: Typical images, which int8 requires.

    Returns:
        The largest error in ONNX Runtime on a random input, as a fraction of the output's range.

    Raises:
        DarknetError: The options conflict, the `onnx` extra is missing, `path` holds another type of file, or
            the model cannot be exported within its precision's tolerance.
    """
    graph = model.graph
    _check_options(model, raw, batch, nms, thresh, preprocess, precision, len(calibration))
    if Path(path).suffix.lower() != ".onnx":
        raise DarknetError("does not end in .onnx, the only format that export writes", path)
    check_overwrite(path, [graph.path], ONNX_FILE)
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
    from onnxscript.optimizer import remove_unused_nodes

    from .pre_post_process import add_nms, add_preprocessing
    from .quantize import quantize_model
    from .trace import ExportedNetwork, trace_network

    batch = 1 if preprocess else batch
    hier = None if nms is None else DEFAULT_HIER
    layer_weights = model.get_layer_weights()
    network = ExportedNetwork(graph, layer_weights, raw or not graph.heads, hier)
    traced = network
    if precision == "fp16":
        traced = ExportedNetwork(graph, layer_weights, network.raw, hier, torch.float16)
    try:
        proto = trace_network(traced, batch)
    except torch.onnx.OnnxExporterError as failure:
        message = f"cannot be exported by torch {torch.__version__} ({summarize_error(failure.__cause__ or failure)})"
        raise DarknetError(message, graph.path, hint="a newer torch may do it") from failure
    if precision == "int8":
        if model.info.tile:
            calibration = crop_calibration_tiles(calibration, model.info.tile)
        proto = quantize_model(proto, model, calibration, batch or 1)
    for key, value in _build_metadata(model, raw, nms, thresh).items():
        proto.metadata_props.add(key=key, value=value)
    data = proto.SerializeToString()
    error = _measure_export_error(data, network, batch or 1)
    if not error <= TOLERANCE[precision]:
        raise DarknetError(f"gives other numbers in ONNX Runtime (off by {error:.1e})", graph.path)
    if preprocess:
        add_preprocessing(proto, graph.input, model.fitting)
    if nms is not None:
        add_nms(proto, graph.input, thresh, nms, preprocess)
    if preprocess or nms is not None:
        remove_unused_nodes(proto)  # ONNX Runtime would warn of each unused constant
        create_session(data := proto.SerializeToString())  # raises unless the whole graph is sound
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)
    return error


def _check_options(
    model: Model,
    raw: bool,
    batch: int | None,
    nms: float | None,
    thresh: float,
    preprocess: bool,
    precision: str,
    calibration_count: int,
) -> None:
    graph = model.graph
    if precision not in TOLERANCE:
        raise DarknetError(f"unknown precision {precision!r}", hint=f"use {', '.join(TOLERANCE)}")
    if (precision == "int8") != (calibration_count > 0):
        raise DarknetError("int8 and calibration images go together", hint="give --precision int8 --data DATA")
    if 4 * graph.parameters > _MAX_FILE_BYTES:
        raise DarknetError("has more weights than the 2 GB that one ONNX file holds", graph.path)
    if batch is not None and batch < 1:
        raise DarknetError(f"batch={batch} is not 1 or more")
    if nms is not None and (raw or not graph.detectors):
        raise DarknetError("NMS needs a detector's decoded boxes", hint="leave out --nms, or --raw")
    if preprocess and (raw or (batch or 1) > 1 or graph.input.channels not in (1, 3)):
        raise DarknetError("preprocessing requires batch=1, 1 or 3 channels, and no --raw")
    if preprocess and graph.detectors and nms is None:
        raise DarknetError("a detector's preprocessing needs NMS, which gives boxes in pixels", hint="add --nms")
    check_fractions(thresh=thresh, nms=nms or 0)


def _build_metadata(model: Model, raw: bool, nms: float | None, thresh: float) -> dict[str, str]:
    """Return the file's metadata, and warn of model behavior that ONNX cannot reproduce."""
    graph = model.graph
    metadata = {"names": json.dumps(model.names), "fitting": model.fitting, "dialect": graph.dialect.name}
    metadata["input"] = json.dumps(graph.input)
    if not graph.detectors:
        return metadata
    head = graph.detectors[-1]
    if model.info.tile:
        metadata["tile"] = str(model.info.tile)
        logger.warning(f"the model was trained on tiles of {model.info.tile} pixels, which other programs must cut")
    if nms is not None:
        if head.nms_exponent is not None:
            logger.warning("the cfg asks for DIoU NMS, but ONNX has only plain NMS, which removes a few more boxes")
        return metadata | {"thresh": str(thresh), "nms": str(nms)}
    if getattr(head, "tree", None) and not raw:
        logger.warning("without --nms, the scores are those of every node of the word tree, as with hier=None")
    return metadata | ({} if head.nms_exponent is None else {"diou_exponent": str(head.nms_exponent)})


@torch.no_grad()
def _measure_export_error(data: bytes, network: "ExportedNetwork", batch: int) -> float:
    """Return the largest difference between the serialized model and `network` on random input."""
    images = torch.rand(batch, *network.darknet_graph.input, generator=torch.Generator().manual_seed(0))
    expected = [output.numpy() for output in network(images)]
    for output in expected:
        check_finite(network.darknet_graph, output)
    pairs = zip(create_session(data).run(None, {"images": images.numpy()}), expected)
    # Scores for noise are all near 0, where the runtime's logistic function has few correct digits.
    return float(
        np.max([np.abs(actual - reference).max() / max(np.abs(reference).max(), 1) for actual, reference in pairs])
    )
