"""Run any fork's `darknet` executable, and detect how that build behaves."""

import re
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.inference.detections import Detections
from darknet_py.layers.base import Layer
from darknet_py.layers.maxpool import Maxpool
from darknet_py.ops.image_io import write_image
from darknet_py.types import Fitting, PathLike

from .libdarknet import Float32Array
from .library import make_exit_error

_HINT = "name the `darknet` program of pjreddie's, AlexeyAB's or hank-ai's fork"
_LOADER_THREAD_COUNT = 4  # pjreddie's `detector valid` starts on this many images, however short the list is
_MAX_LOG_LINES = 10_000

# One grid cell predicts boxes whose scores and sizes depend only on its biases. See `_make_probe_weights`.
_PROBE_IOUS = np.arange(0.025, 1, 0.05)
_LOW_SCORE_CLASS, _BATCH_NORM_CLASS = len(_PROBE_IOUS), len(_PROBE_IOUS) + 1  # two further classes
_BOX_COUNT, _CLASS_COUNT = len(_PROBE_IOUS) + 1, len(_PROBE_IOUS) + 2
_PROBE_CFG = f"""[net] width=32 height=32 channels=3 batch=1 subdivisions=1 letter_box={{letter_box}}
[convolutional] filters=1 size=1 stride=1 activation=linear [maxpool] size=32 stride=32 padding=0
[convolutional] filters={_BOX_COUNT * (5 + _CLASS_COUNT)} size=1 stride=1 batch_normalize=1 activation=linear
[yolo] classes={_CLASS_COUNT} num={_BOX_COUNT} anchors={",".join(["8,8"] * _BOX_COUNT)}
mask={",".join(map(str, range(_BOX_COUNT)))}"""


@dataclass(frozen=True)
class BuildProfile:
    """How an executable's `detector valid` behaves. Much of it changed over the years within each fork."""

    fork: str  # pjreddie, alexeyab or hank-ai
    gpu: bool
    fp16: bool
    avx: bool
    fitting: Fitting
    min_score: float
    nms: float
    exact_batch_norm: bool  # it divides by sqrt(v + 1e-5), as cuDNN does, and not by sqrt(v) + 1e-6

    @property
    def dialect(self) -> str:
        return "alexeyab" if self.fork == "hank-ai" else self.fork

    @property
    def min_image_count(self) -> int:
        return _LOADER_THREAD_COUNT if self.fork == "pjreddie" else 1

    def find_known_bug(self, graph: Graph) -> str | None:
        """Return a known bug of this build that affects `graph` and has no external workaround."""
        for layer, section in zip(graph.layers, graph.sections[1:]):
            location = f"the [{section.name}] on line {section.line}"
            if self.avx and _has_avx_maxpool_bug(layer):
                return f"with AVX, {location} is wrong in its first columns"
            if section.get_value("activation") == "relu6" and self.fork != "pjreddie" and not self.gpu:
                return f"on a CPU, the relu6 of {location} gives 0"
            if section.name == "region" and section.get_value("tree") and self.fork == "pjreddie" and not self.gpu:
                return f"on a CPU, {location} gets the softmax of its tree wrong"
            if section.name == "detection" and self.fitting == "letterbox":
                return f"the boxes of {location} are left in the letterbox"
        return None

    def __str__(self) -> str:
        return f"{self.fork}, {'GPU' if self.gpu else 'CPU'}{', fp16' if self.fp16 else ''}"


class DarknetExecutable:
    """A `darknet` executable that reads and writes only inside its work directory."""

    def __init__(self, path: PathLike, work_directory: Path) -> None:
        self.path, self.work_directory, self.log = _find_executable(path), work_directory, ""

    def probe_build(self, letter_box: bool) -> BuildProfile:
        """Infer the build's behavior from a tiny network with known outputs, in a cfg with this `letter_box`."""
        (self.work_directory / "probe.cfg").write_text("\n".join(_PROBE_CFG.format(letter_box=int(letter_box)).split()))
        (self.work_directory / "probe.weights").write_bytes(_make_probe_weights())
        write_image(self.work_directory / "probe.bmp", np.zeros((32, 64, 3), np.uint8))
        (detections,) = self.run_detector_valid(
            "probe.cfg", "probe.weights", _CLASS_COUNT, ["probe.bmp"], _LOADER_THREAD_COUNT
        )
        class_counts = np.bincount(detections[:, 5].astype(int), minlength=_CLASS_COUNT)
        if class_counts[_BATCH_NORM_CLASS] != 1 or not class_counts[:_LOW_SCORE_CLASS].all():
            raise DarknetError("gives wrong boxes for a tiny network with known answers", self.path, hint=_HINT)
        _, top, _, bottom, score, _ = detections[detections[:, 5] == _BATCH_NORM_CLASS][0]
        if re.search(r"Darknet [vV]\d", self.log):
            fork = "hank-ai"
        else:
            fork = "alexeyab" if "Total BFLOPS" in self.log else "pjreddie"
        exact_batch_norm = bool(score < 0.65)  # the logistic of 0.3, not of 1
        return BuildProfile(
            fork,
            gpu=exact_batch_norm
            if fork == "pjreddie"
            else "compute_capability" in self.log,  # pjreddie's prints no banner
            fp16=bool(re.search(r"cudnn_half ?= ?1", self.log)),
            avx=bool(re.search(r"Used (FMA & )?AVX|AVX detected", self.log)),
            fitting="letterbox" if bottom - top > 12 else "stretch",  # 16 pixels, or 8
            min_score=0.001 if class_counts[_LOW_SCORE_CLASS] else 0.005,
            nms=round(0.05 * np.count_nonzero(class_counts[:_LOW_SCORE_CLASS] == 2), 2),
            exact_batch_norm=exact_batch_norm,
        )

    def run_detector_valid(
        self,
        cfg: str,
        weights: str,
        class_count: int,
        images: Sequence[str],
        min_image_count: int = 1,
        on_progress: Callable[[int], object] = lambda images: None,
    ) -> list[Float32Array]:
        """Return each image's detections by descending score: rows of left, top, right, bottom, score and class.

        File names are relative to the work directory. Boxes are clipped as by `clip_as_valid`.
        """
        image_names = list(images)
        for index in range(len(images), min_image_count):
            image_names.append(f"spare{index}{Path(images[0]).suffix}")
            shutil.copyfile(self.work_directory / images[0], self.work_directory / image_names[-1])
        results_directory = self.work_directory / "results"
        shutil.rmtree(results_directory, ignore_errors=True)
        results_directory.mkdir()
        for name, lines in {
            "images.txt": image_names,
            "numbers.names": range(class_count),
            "set.data": [f"classes={class_count}", "valid=images.txt", "names=numbers.names", "results=results"],
        }.items():
            (self.work_directory / name).write_text("".join(f"{line}\n" for line in lines), newline="\n")
        self._run_command(["detector", "valid", "set.data", cfg, weights], on_progress)
        rows: dict[str, list[list[float]]] = {Path(name).stem: [] for name in image_names}
        for class_id in range(class_count):
            for line in (results_directory / f"comp4_det_test_{class_id}.txt").read_text().splitlines():
                stem, score, *xyxy = line.split()
                rows[stem].append([*(float(coordinate) - 1 for coordinate in xyxy), float(score), class_id])
        image_rows = (np.array(rows.pop(Path(name).stem), np.float32).reshape(-1, 6) for name in images)
        return [detections[np.argsort(-detections[:, 4], kind="stable")] for detections in image_rows]

    def _run_command(self, argv: list[str], on_progress: Callable[[int], object]) -> None:
        lines: deque[str] = deque(maxlen=_MAX_LOG_LINES)
        try:
            child = subprocess.Popen(
                [self.path, *argv],
                cwd=self.work_directory,
                stdin=subprocess.DEVNULL,  # some of C's errors wait for a key
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        except OSError as error:
            raise DarknetError(f"cannot be run: {error.strerror}", self.path, hint=_HINT) from None
        with child:
            try:
                for line in child.stdout or ():
                    if line.strip().isdecimal():  # it counts the images each time it starts on a few more
                        on_progress(_LOADER_THREAD_COUNT if int(line) > _LOADER_THREAD_COUNT else 0)
                    else:
                        lines.append(re.sub(r"\x1b\[[0-9;]*m", "", line))
            except BaseException:
                child.kill()
                raise
        self.log = "".join(lines)
        if "total detection time" not in self.log.lower():  # C exits with status 0 on some errors
            raise make_exit_error(self.path, child.returncode, self.log, f"{_HINT}, in a build that can run this model")


def clip_as_valid(detections: Detections) -> np.ndarray:
    """Return boxes clipped as `detector valid` does: it counts pixels from 1, so the far edges end at size - 1."""
    return np.hstack(
        (detections.xyxy[:, :2].clip(min=0), detections.xyxy[:, 2:].clip(max=np.array(detections.size, np.float32) - 1))
    )


def _has_avx_maxpool_bug(layer: Layer) -> bool:
    """Return whether AVX skips cells: at stride 1 it pools eight at once, or none if the first is in the padding."""
    if not isinstance(layer, Maxpool) or layer.depth:
        return False
    return layer.stride == (1, 1) and layer.padding > 1 and layer.shape.width > layer.size + 7


def _find_executable(path: PathLike) -> Path:
    """Resolve a file, its build directory or a name on PATH to the executable's absolute path."""
    requested_path = Path(path).expanduser()
    if requested_path.suffix in (".so", ".dylib"):
        raise DarknetError("is the library, not the program", requested_path, hint="name it with --lib")
    candidate_paths = (
        [requested_path / "darknet", requested_path / "build/src-cli/darknet"] if requested_path.is_dir() else []
    )
    for candidate in (requested_path.absolute(), *candidate_paths, requested_path):
        if resolved_path := shutil.which(candidate):
            return Path(resolved_path).absolute()
    raise DarknetError("is not a program" if requested_path.exists() else "no such program", requested_path, hint=_HINT)


def _make_probe_weights() -> bytes:
    """Return weights where box 0 has every class, and box k + 1 has only class k and IoU _PROBE_IOUS[k] with box 0.

    The classes that keep two boxes then reveal the NMS threshold.
    """
    biases = np.full((_BOX_COUNT, 5 + _CLASS_COUNT), -20.0)
    biases[:, :4], biases[:, 4] = 0, 20
    biases[1:, 2] = np.log(_PROBE_IOUS)
    np.fill_diagonal(biases[1:, 5:], 1)
    biases[0, 5:] = 2
    biases[0, 5 + _LOW_SCORE_CLASS], biases[0, 5 + _BATCH_NORM_CLASS] = np.log(0.003), 0
    mean, variance = np.zeros_like(biases), np.ones_like(biases)
    mean[0, 5 + _BATCH_NORM_CLASS], variance[0, 5 + _BATCH_NORM_CLASS] = -1e-3, 1e-6
    tensors = np.zeros(4), biases, np.ones_like(biases), mean, variance, np.zeros_like(biases)
    return np.array([0, 2, 5, 0, 0], "<i4").tobytes() + np.concatenate(tensors, None, dtype="<f4").tobytes()
