"""Measure a project before and after pruning."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from darknet_py import evaluation
from darknet_py.benchmark import measure_forward_seconds
from darknet_py.distributed import DistributedContext
from darknet_py.factory import load
from darknet_py.layout import ProjectLayout
from darknet_py.utils.tables import format_table

_TIMED_PASS_COUNT = 20


class ModelMeasurements(NamedTuple):
    """The accuracy and cost of one model."""

    score: float  # from 0 to 1, on the valid images
    flops: int
    file_bytes: int
    seconds: float  # of one forward pass on the CPU


@dataclass(frozen=True)
class PruningReport:
    """The result of `prune`. `print(report)` shows the table. It is path-like, so `dn.load` accepts it."""

    project: Path
    metric: str
    before: ModelMeasurements
    after: ModelMeasurements

    def __fspath__(self) -> str:
        return str(self.project)

    def __str__(self) -> str:
        rows = [("", self.metric, "BFLOPs", "MB", "CPU ms")]
        for label, (score, flops, file_bytes, seconds) in (("before", self.before), ("after", self.after)):
            rows.append(
                (label, f"{100 * score:.1f}", f"{flops / 1e9:.3f}", f"{file_bytes / 1e6:.2f}", f"{1e3 * seconds:.2f}")
            )
        ratios = (f"1/{before / after:.1f}" for before, after in zip(self.before[1:], self.after[1:]))
        return format_table([*rows, ("change", f"{100 * (self.after.score - self.before.score):+.1f}", *ratios)])


def compute_score(cfg: Path, weights: Path, layout: ProjectLayout, device: str, context: DistributedContext) -> float:
    """Return AP@[.5:.95], or a classifier's top-1 accuracy, on the valid images of the project `layout`."""
    model = load(cfg, weights, device=device)
    metric: evaluation.Metric = "coco" if model.graph.detectors else "top"
    eval_set = evaluation.build_eval_set(model.info, layout.data_path, metric)
    return float(evaluation.score_model(model, eval_set, context).value)


def measure_cpu_seconds(model_files: list[tuple[Path, Path]]) -> list[float]:
    """Return the time of the fastest forward pass for each (cfg, weights). The models alternate, to share any noise."""
    models = [load(cfg, weights, device="cpu") for cfg, weights in model_files]
    rounds = [[measure_forward_seconds(model, 1) for model in models] for _ in range(_TIMED_PASS_COUNT)]
    return [min(seconds) for seconds in zip(*rounds)]
