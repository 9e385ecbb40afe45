"""Compare this package's detections with those that a `darknet` executable writes in `detector valid`."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from darknet_py import evaluation
from darknet_py.data.datafile import DataFile, read_data_file
from darknet_py.errors import DarknetError, map_collecting_errors
from darknet_py.graph import Graph
from darknet_py.inference.detections import Detections
from darknet_py.inference.preprocess import plan_resize
from darknet_py.model import Model
from darknet_py.ops.image_io import ImageLike, read_image, read_image_size, write_image
from darknet_py.ops.resize import ResizePlan
from darknet_py.pipeline.sources import find_sources
from darknet_py.types import PathLike, Size
from darknet_py.utils.progress import create_progress_bar
from darknet_py.weights.io import has_port_header, write_weights

from .corrected_network import adjust_variance_for_c
from .corrections import Correction, collect_corrections
from .executable import BuildProfile, DarknetExecutable, clip_as_valid
from .forks import describe_fork_mismatch, get_fitting_allowances, has_fork_specific_inference, parse_ignored_keys
from .jobs import CFG_FILENAME, WEIGHTS_FILENAME
from .matcher import HIER_THRESHOLD, MAX_DETECTIONS, DetectionComparator, convert_to_detections
from .report import Comparison, MeanAveragePrecisions, ResultPair
from .tolerances import select_tolerance
from .work_directory import get_staging_allowances, stage_cfg, stage_weights

logger = logging.getLogger(__name__)
_DEFAULT_SCORE_THRESHOLD = 0.05  # low, because detections are all that is compared
_MAX_STAGED_BYTES = 500_000_000  # of decoded images on disk; C is restarted for each further chunk


def compare_with_executable(
    path: PathLike,
    model: Model,
    weights: PathLike | None,
    source: ImageLike,
    thresh: float | None,
    corrected: bool,
) -> Comparison:
    """Compare the detections in `source`: an image, a directory or a .data file.

    Without `weights`, C gets a copy of the model's.
    """
    graph = model.graph
    if not graph.detectors:
        raise DarknetError("gives no boxes, which --darknet compares", graph.path, hint="compare it with --lib")
    images, data = _find_images(source)
    with tempfile.TemporaryDirectory(prefix="darknet-py-") as work_directory:
        executable = DarknetExecutable(path, Path(work_directory))
        build = executable.probe_build(letter_box=graph.fitting == "letterbox")
        labels = _read_labels(graph, data, build) if data else None
        if labels and data and data.has_key("names"):
            model.names = labels.names
        comparison = _ExecutableComparison(
            executable, build, model, corrected, _DEFAULT_SCORE_THRESHOLD if thresh is None else thresh
        )
        comparison.stage_model(weights)
        try:
            comparison.run(images)
        except DarknetError as error:
            if error.path == executable.path:
                error.hint = describe_fork_mismatch(graph, build.dialect, executable.log) or error.hint
            raise
    image_description = f"{len(images):,} images" if len(images) > 1 else "the image"
    report = Comparison(
        {"darknet": f"{executable.path} ({build})"},
        comparison.tolerance,
        comparison.results,
        f"Objects scoring above {comparison.thresh:g} in {image_description} (boxes are left, top, right, bottom)",
        maps=comparison.compute_maps(labels) if labels else None,
        corrections=comparison.get_corrections(),
        ignored=parse_ignored_keys(executable.log),
        allowances=comparison.get_allowances(images),
    )
    return replace(report, unverified_reason=_get_unverified_reason(report, graph, build, executable.log))


class _ExecutableComparison:
    """Both implementations' runs over the images, and the adjustments that make them comparable."""

    def __init__(
        self, executable: DarknetExecutable, build: BuildProfile, model: Model, corrected: bool, thresh: float
    ) -> None:
        self.executable, self.build, self.model, self.corrected = executable, build, model, corrected
        self.thresh = max(thresh, build.min_score)
        if model.precision != "fp32":  # otherwise a short run would not reach the reduced-precision kernels
            model.engine.compile()
        self.tolerance = select_tolerance(model, c_reduced_precision=build.gpu)
        self.results: list[ResultPair] = []
        self._detections: tuple[list[Detections], list[Detections]] = [], []  # (reference, actual) per image
        self._adjusted_layers: list[int] = []
        self._padded_image_count = self._truncated_image_count = 0

    def stage_model(self, weights: PathLike | None) -> None:
        """Write the cfg and the weights to the executable's work directory."""
        graph, work_directory, layer_weights = (
            self.model.graph,
            self.executable.work_directory,
            dict(self.model.get_layer_weights()),
        )
        net_overrides = {"batch": "1", "subdivisions": "1"}
        if get_fitting_allowances(graph, self.build.dialect):
            net_overrides["letter_box"] = "1" if self.build.fitting == "letterbox" else "0"
        stage_cfg(work_directory, graph, **net_overrides)
        # Rewriting the file would also repair a header that C misreads.
        has_misread_header = weights and has_port_header(weights, graph)
        if self.corrected and not has_misread_header and not self.build.exact_batch_norm:
            self._adjusted_layers = [index for index, tensors in layer_weights.items() if "rolling_variance" in tensors]
        for index in self._adjusted_layers:
            layer_weights[index] = layer_weights[index] | {
                "rolling_variance": adjust_variance_for_c(layer_weights[index]["rolling_variance"])
            }
        if weights and not self._adjusted_layers:
            stage_weights(work_directory, weights)
        else:
            write_weights(work_directory / WEIGHTS_FILENAME, graph, layer_weights, self.model.header)

    def run(self, images: Sequence[Path | np.ndarray]) -> None:
        """Run both implementations on `images`, and append the matched pairs to `results`."""
        model, build = self.model, self.build
        with create_progress_bar(None, "C Darknet", len(images)) as bar:
            for staged in self._stage_images(images):
                start, files = len(self._detections[0]), list(staged)
                reference_rows = self.executable.run_detector_valid(
                    CFG_FILENAME,
                    WEIGHTS_FILENAME,
                    model.graph.classes,
                    [file.name for file in files],
                    build.min_image_count,
                    bar.update,
                )
                actual_stream = model.detect_stream(
                    files,
                    build.min_score,
                    build.nms,
                    hier=HIER_THRESHOLD,
                    fitting=build.fitting,
                    pixel_nms=True,
                    tile=0,
                )
                for file, image, rows, detections in zip(files, images[start:], reference_rows, actual_stream):
                    label = str(image) if len(images) > 1 else ""
                    self._compare_image(file, label, staged[file], convert_to_detections(rows, detections), detections)
                    file.unlink()

    def _compare_image(self, file: Path, label: str, size: Size, reference: Detections, actual: Detections) -> None:
        thresh = self.thresh
        for detections in reference, actual:
            if len(detections) > MAX_DETECTIONS:
                thresh = max(thresh, float(detections.confidence[MAX_DETECTIONS]))
        self._truncated_image_count += thresh > self.thresh
        build = self.build
        matcher = DetectionComparator(
            self.model, file, thresh, build.nms, self.tolerance, build.fitting, True, clip_as_valid, label
        )
        self.results += matcher.build_pairs(reference, actual)
        self._detections[0].append(replace(reference, size=size))
        self._detections[1].append(replace(actual, xyxy=clip_as_valid(actual), size=size))

    def _stage_images(self, images: Sequence[Path | np.ndarray]) -> Iterator[dict[Path, Size]]:
        """Write the images to the work directory in chunks, and yield each chunk as {path: original size}."""
        staged, staged_bytes = dict[Path, Size](), 0
        for index, image in enumerate(images):
            if isinstance(image, Path) and not self.corrected:
                file = shutil.copyfile(image, self.executable.work_directory / f"{index}{image.suffix}")
                staged[file] = read_image_size(image)
            else:
                file = self.executable.work_directory / f"{index}.bmp"
                staged[file] = self._write_image(file, read_image(image))
            staged_bytes += file.stat().st_size
            if staged_bytes > _MAX_STAGED_BYTES or index == len(images) - 1:
                yield staged
                staged, staged_bytes = {}, 0

    def _write_image(self, file: Path, image: np.ndarray) -> Size:
        image, plan = plan_resize(image, self.model.graph.input, self.build.fitting)
        width, height = plan.source_size
        while self.corrected and _has_last_row_bug(plan):
            plan = replace(plan, source_size=(width, plan.source_size[1] + 1))
        self._padded_image_count += plan.source_size[1] > height
        image = np.pad(image, ((0, plan.source_size[1] - height), (0, 0), (0, 3 - image.shape[2])), "edge")
        write_image(file, image)
        return width, height

    def compute_maps(self, labels: evaluation.EvalSet) -> MeanAveragePrecisions:
        reference, actual = (evaluation.score_results(labels, detections).value for detections in self._detections)
        return MeanAveragePrecisions(reference, actual, f"as `detector valid` runs: {labels.protocol}")

    def get_corrections(self) -> list[Correction]:
        corrections = collect_corrections(("epsilon", index) for index in self._adjusted_layers)
        if self._padded_image_count:
            bug = f"resizing blackens the last row at the height of {self._padded_image_count:,} of the images"
            corrections.append(Correction(bug, "repeated their last row, for both implementations, until it did not"))
        return corrections

    def get_allowances(self, images: Sequence[Path | np.ndarray]) -> list[str]:
        build, graph = self.build, self.model.graph
        sentences = get_fitting_allowances(graph, build.dialect) if build.fitting == graph.fitting else []
        sentences += get_staging_allowances(graph)
        rounding_sources = [f"our --precision {self.model.precision}"] if self.model.precision != "fp32" else []
        if build.gpu:
            rounding_sources.append(f"this build's {'fp16' if build.fp16 else 'GPU, which may use TF32'}")
        reason = f", to allow for {' and '.join(rounding_sources)}" if rounding_sources else ""
        sentences.append(f"The limits are {self.tolerance}{reason}.")
        sentences.append("Boxes are cut off at the image's edges, as C writes them.")
        if self._truncated_image_count:
            sentences.append(
                f"In {self._truncated_image_count:,} of the images only the best {MAX_DETECTIONS:,} were compared."
            )
        if self.corrected and any(isinstance(image, Path) and image.suffix.lower() != ".png" for image in images):
            sentences.append("C was given the pixels that we decoded, since JPEG decoders differ.")
        return sentences


def _has_last_row_bug(plan: ResizePlan) -> bool:
    """Return whether C's resize_image zeroes the last row, because its source position rounds down."""
    last_row, resized_last_row = np.float32(plan.source_size[1] - 1), np.float32(plan.resized_size[1] - 1)
    return bool(resized_last_row and resized_last_row * (last_row / resized_last_row) < last_row)


def _find_images(source: ImageLike) -> tuple[Sequence[Path | np.ndarray], DataFile | None]:
    if not isinstance(source, str | os.PathLike):
        return [read_image(source)], None
    data = read_data_file(source) if Path(source).suffix.lower() == ".data" else None
    if data:
        images = data.read_images("valid")
    else:
        images = [
            Path(input_source.location)
            for input_source in find_sources([source])
            if input_source.source_type == "image"
        ]
    if not images:
        raise DarknetError("has no images", source, hint="name an image, a directory of images or a .data file")
    map_collecting_errors(read_image_size, images)  # fail on an unreadable image before C starts
    return images, data


def _read_labels(graph: Graph, data: DataFile, build: BuildProfile) -> evaluation.EvalSet | None:
    try:
        labels = evaluation.build_eval_set(
            graph.info, data, "voc", fitting=build.fitting, min_score=build.min_score, nms=build.nms
        )
    except DarknetError as error:
        logger.warning(f"the objects are compared, but there is no mAP: {error}")
        return None
    if labels.class_map:
        logger.warning("the objects are compared, but there is no mAP for classes that a `map` file renumbers")
        return None
    return labels


def _get_unverified_reason(report: Comparison, graph: Graph, build: BuildProfile, log: str) -> str:
    """Return why this build could not verify what `detect` runs, if it could not."""
    if (
        not report.agrees
        and has_fork_specific_inference(graph, log)
        and (reason := describe_fork_mismatch(graph, build.dialect, log))
    ):
        return reason
    if build.fitting != graph.fitting:
        return (
            f"`detect` would {graph.fitting} images for this model ({graph.fitting_reason}), but this "
            f"build's `detector valid` can only {build.fitting} them, as --fitting {build.fitting} does"
        )
    if report.agrees:
        if any(pair.differences for pair in report.results):
            return ""
        return "there is no object to compare; name images that show some, or lower --thresh"
    if bug := build.find_known_bug(graph):
        return f"this build is known to be wrong: {bug}; use another build, or --lib"
    return ""
