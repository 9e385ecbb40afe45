"""`compare`: load one model into C Darknet and into this package, and report the differences."""

import logging
import os
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from darknet_py import zoo
from darknet_py.errors import DarknetError
from darknet_py.factory import load, read_graph
from darknet_py.inference.options import DEFAULT_THRESH
from darknet_py.model import Model
from darknet_py.ops.image_io import ImageLike, read_image
from darknet_py.types import DialectName, Fitting, PathLike, Precision, Size
from darknet_py.utils.limits import check_fractions

from .compare_executable import compare_with_executable
from .forks import describe_fork_mismatch, get_fitting_allowances, has_fork_specific_inference, parse_ignored_keys
from .forward import compare_forward
from .jobs import WEIGHTS_FILENAME
from .library import CLibrary
from .report import Comparison
from .synthetic import generate_synthetic_image, generate_synthetic_weights
from .work_directory import get_staging_allowances, stage_cfg, stage_weights

logger = logging.getLogger(__name__)


def compare(
    cfg: PathLike,
    weights: PathLike | None = None,
    image: ImageLike | None = None,
    *,
    lib: PathLike | CLibrary | None = None,
    darknet: PathLike | None = None,
    train: bool = False,
    corrected: bool = True,
    thresh: float | None = None,
    size: int | Size | None = None,
    dialect: DialectName | None = None,
    fitting: Fitting | None = None,
    device: str = "auto",
    precision: Precision = "fp32",
) -> Comparison:
    """Run a model as `detect` would and in C Darknet, and compare the two.

    Args:
        cfg: Path of the .cfg file, or a published model's name.
        weights: Path of the .weights file. A cfg without one gets seeded random weights.
        image: An image, as `Model.detect` takes it. With `darknet` it may also be a directory or a .data file.
            By default an image is generated.
        lib: A CPU build of libdarknet.so, by default Debian's. Each layer and the results are compared.
        darknet: Any fork's `darknet` program, in place of `lib`. Only the detections are compared.
        train: Also compare one training step, on small images unless `size` is given. Needs a library.
        corrected: Correct the known bugs of C's CPU code, and list those corrections.
        thresh: Compare the detections that score above this, from 0 to 1. By default it is 0.05 with `darknet`;
            with a library, 0.25 for real weights and images, and otherwise the best 20 are compared.
        size: Input size in pixels, as one length or (width, height), in place of the cfg's.
        dialect: The fork whose rules apply. By default it is inferred from the cfg and the weights.
        fitting: How images are resized to the input. By default it follows the dialect and the cfg.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: The precision of this package's inference, which also selects the tolerances.

    Returns:
        The report. `report.ok` is the verdict, and `print(report)` shows every figure.

    Raises:
        DarknetError: An option or a file is invalid, or C Darknet is missing or has crashed.
    """
    _check_options(image, lib, darknet, train, thresh)
    cfg, weights = zoo.resolve_model_files(cfg, weights)
    if weights is None:
        graph = read_graph(cfg, None, dialect, size, fitting)
        model = Model(graph, generate_synthetic_weights(graph), device=device, precision=precision)
    else:
        model = load(cfg, weights, dialect=dialect, size=size, fitting=fitting, device=device, precision=precision)
    graph = model.graph
    metadata = {
        "cfg": str(cfg),
        "weights": str(weights or "seeded random values"),
        "image": _describe_image(image),
        "input": f"{graph.net.width} x {graph.net.height}, {graph.fitting} ({graph.fitting_reason})",
        "dialect": graph.dialect.name,
    }
    if darknet is None and thresh is None and weights and image is not None:
        thresh = DEFAULT_THRESH  # otherwise nothing may score as much, and the best few objects are compared
    if image is None:  # larger than the input, so that resizing is compared too
        image = generate_synthetic_image(graph.net.width * 5 // 4, graph.net.height * 5 // 4)
    if darknet is not None:
        report = compare_with_executable(darknet, model, weights, image, thresh, corrected)
    else:
        decoded_image = read_image(image)
        with ExitStack() as stack:
            library = lib if isinstance(lib, CLibrary) else stack.enter_context(CLibrary(lib))
            try:
                report = _compare_inference(library, model, weights, decoded_image, thresh, corrected)
                if train and len(report.layers) > len(graph.layers):  # the rows stop where shapes differ
                    report = _add_training_results(report, library, model, keep_size=bool(size), corrected=corrected)
            except DarknetError as error:
                if error.path == library.path:
                    error.hint = describe_fork_mismatch(graph, library.fork) or error.hint
                raise
    metadata["ours"] = f"{model.engine.describe()} on {model.backend.name}, precision {precision}"
    return replace(report, metadata=metadata | report.metadata)


def _check_options(image: ImageLike | None, lib: object, darknet: object, train: bool, thresh: float | None) -> None:
    if thresh is not None:
        check_fractions(thresh=thresh)
    if darknet is not None and (lib is not None or train):
        raise DarknetError(
            "a `darknet` program shows only its objects, so --darknet cannot go with --lib or --train",
            hint="run the two comparisons one after the other",
        )
    path = os.fspath(image) if isinstance(image, str | os.PathLike) else ""
    if darknet is None and (os.path.isdir(path) or path.lower().endswith(".data")):
        hint = "name one, or compare the objects in all of them with --darknet darknet"
        raise DarknetError("holds many images, but layers are compared on a single image", path, hint=hint)


def _describe_image(image: ImageLike | None) -> str:
    if isinstance(image, str | os.PathLike):
        return os.fspath(image)
    return "a generated image" if image is None else "an image in memory"


def _compare_inference(
    library: CLibrary,
    model: Model,
    weights: PathLike | None,
    image: np.ndarray,
    thresh: float | None,
    corrected: bool,
) -> Comparison:
    graph = model.graph
    _warn_if_slow(graph.flops)
    stage_cfg(library.work_directory, graph, batch="1", subdivisions="1")
    if weights:
        stage_weights(library.work_directory, weights)
    else:
        model.save_weights(library.work_directory / WEIGHTS_FILENAME)
    report, log = compare_forward(library, model, image, thresh, corrected), library.read_log()
    allowances = get_fitting_allowances(graph, library.fork) + get_staging_allowances(graph)
    if graph.detectors and not report.results:
        allowances.append("Neither implementation found an object, so boxes and NMS were not compared.")
    if model.precision != "fp32":
        allowances.append(f"The limits are {report.tolerance}, to allow for our --precision {model.precision}.")
    is_fork_mismatch = not report.agrees and has_fork_specific_inference(graph, log)
    return replace(
        report,
        metadata={"library": f"{library.path} ({library.fork})"},
        ignored=parse_ignored_keys(log),
        allowances=allowances,
        unverified_reason=describe_fork_mismatch(graph, library.fork, log) if is_fork_mismatch else "",
    )


def _add_training_results(
    report: Comparison, library: CLibrary, model: Model, keep_size: bool, corrected: bool
) -> Comparison:
    from .training_step import build_training_graph, compare_training, shrink_graph  # the trainer is slow to import

    graph = build_training_graph(model.graph if keep_size else shrink_graph(model.graph))
    _warn_if_slow(12 * graph.flops)
    stage_cfg(library.work_directory, graph)
    rows, title, corrections = compare_training(library, graph, model.get_layer_weights(), corrected)
    extended_report = replace(report, training=rows, training_title=title, corrections=report.corrections + corrections)
    if report.agrees and not extended_report.agrees:  # the forks train by different rules
        return replace(extended_report, unverified_reason=describe_fork_mismatch(graph, library.fork))
    return extended_report


def _warn_if_slow(flops: float) -> None:
    if flops > 3e10:
        logger.info("C Darknet runs on one core, so this takes a while; a smaller --size is quicker")
