"""The `prune` entry point: mask channels during one training run, cut them, and train the cut model in another."""

import logging
import math
import os
from functools import partial
from pathlib import Path
from typing import Literal

from darknet_py.backends import select_backend
from darknet_py.backends.training import TrainingBackend
from darknet_py.data.datafile import read_data_file
from darknet_py.data.project_files import find_project_weights, require_project
from darknet_py.distributed import DistributedContext, init_distributed
from darknet_py.errors import DarknetError
from darknet_py.factory import read_graph
from darknet_py.graph import Graph
from darknet_py.layout import ProjectLayout
from darknet_py.training.checks import check_minimum, check_positive
from darknet_py.training.loop import TrainingCallback
from darknet_py.training.project_run import compute_iterations_per_epoch
from darknet_py.training.train import train
from darknet_py.types import PathLike

from . import stages
from .report import ModelMeasurements, PruningReport, compute_score, measure_cpu_seconds
from .selection import ChannelSelector
from .trainer import PruningTrainer

logger = logging.getLogger(__name__)
DEFAULT_LENGTH_FACTOR = 2  # times the source project's max_batches


def prune(
    project: PathLike,
    out: PathLike | None = None,
    *,
    flops: float = 0.25,
    epochs: float | None = None,
    evaluate_epochs: float = 4,
    patience: int | None = None,
    save_every: int | None = None,
    tensorboard: bool = False,
    callback: TrainingCallback | None = None,
    seed: int | None = None,
    workers: int | None = None,
    device: str = "auto",
    precision: Literal["fp32", "bf16", "fp16"] | None = None,
) -> PruningReport:
    """Write and train a project with fewer filters, with the best weights of `project` as its teacher.

    The same call resumes a stopped run.

    Args:
        project: The directory of a trained project. It is only read.
        out: A new or empty directory; by default `PROJECT-pruned` in the working directory.
        flops: The fraction of the FLOPs to keep, between 0 and 1.
        epochs: The length of both stages together; by default twice the project's.
        evaluate_epochs: As for `train`, in the second stage.
        patience: As for `train`, in the second stage.
        save_every: As for `train`, in the second stage.
        tensorboard: As for `train`, in the second stage.
        callback: As for `train`, in the second stage.
        seed: As for `train`.
        workers: As for `train`.
        device: As for `train`.
        precision: As for `train`.

    Returns:
        The new project's directory, and the score, FLOPs, file size and CPU time before and after.

    Raises:
        DarknetError: An option or a file is invalid, `out` holds something else, or `flops` cannot be reached.
        KeyboardInterrupt: A signal has stopped the run.
    """
    check_minimum(0, seed=seed, workers=workers, evaluate_epochs=evaluate_epochs)
    check_minimum(1, patience=patience, save_every=save_every)
    source = require_project(project)
    if not (source_weights := find_project_weights(source)):
        raise DarknetError("has no weights yet", project, hint="run `darknet-py train` on it")
    graph = read_graph(source.cfg_path, source_weights)
    _check_flops(graph, flops)
    plan = stages.PruningPlan.from_weights(flops, _count_iterations(source, graph, epochs), source_weights)
    directory = Path(out or f"{Path(os.path.abspath(project)).name}-pruned")
    run_stage = partial(train, teacher=project, seed=seed, workers=workers, device=device, precision=precision)
    backend = TrainingBackend.from_device(select_backend(device).device, precision)
    backend.set_current_device()
    with init_distributed(backend.process_group) as context:
        layout = context.run_on_main_process(partial(stages.prepare_project, source, graph, directory, plan))
        if not context.run_on_main_process(layout.cfg_path.exists):
            logger.info(f"Stage 1 of 2: masking filters of {source_weights}, down to {flops:.0%} of the FLOPs")
            cfg, masking_layout = stages.get_masking_cfg(layout), stages.get_masking_layout(layout)
            last_path = masking_layout.get_weights_path("last")
            if not context.run_on_main_process(masking_layout.get_weights_path("final").exists):
                run_stage(
                    layout.data_path,
                    cfg,
                    last_path if last_path.exists() else source_weights,
                    clear=not last_path.exists(),
                    backup=masking_layout.directory,
                    _trainer_factory=partial(PruningTrainer, flops_fraction=flops),
                )
            context.run_on_main_process(lambda: stages.cut_model(layout, read_graph(cfg, source_weights), plan))
        logger.info(f"Stage 2 of 2: training {layout.cfg_path}")
        run_stage(
            directory,
            evaluate_epochs=evaluate_epochs,
            patience=patience,
            save_every=save_every,
            tensorboard=tensorboard,
            callback=callback,
        )
        return _measure_projects(source, source_weights, layout, device, context)


def _check_flops(graph: Graph, flops: float) -> None:
    if not 0 < flops < 1:
        raise DarknetError(f"flops={flops} is not between 0 and 1", hint="give the fraction to keep, such as 0.25")
    if flops < (min_fraction := ChannelSelector(graph).min_flops_fraction):
        message = f"cannot reach flops={flops}: at its narrowest it keeps {math.ceil(1e4 * min_fraction) / 1e4}"
        raise DarknetError(message, graph.path)


def _count_iterations(source: ProjectLayout, graph: Graph, epochs: float | None) -> int:
    if epochs is None:
        return DEFAULT_LENGTH_FACTOR * graph.net.max_batches
    check_positive(epochs=epochs)
    return math.ceil(epochs * compute_iterations_per_epoch(graph, read_data_file(source.data_path)))


def _measure_projects(
    source: ProjectLayout, source_weights: Path, layout: ProjectLayout, device: str, context: DistributedContext
) -> PruningReport:
    weights = context.run_on_main_process(partial(find_project_weights, layout))
    assert weights
    model_files = [(source.cfg_path, source_weights), (layout.cfg_path, weights)]
    scores = [compute_score(*files, layout, device, context) for files in model_files]
    times = context.run_on_main_process(partial(measure_cpu_seconds, model_files))
    graphs = [read_graph(*files) for files in model_files]
    measurements = (
        ModelMeasurements(score, graph.flops, weights_path.stat().st_size, seconds)
        for score, graph, (_, weights_path), seconds in zip(scores, graphs, model_files, times)
    )
    return PruningReport(layout.directory, "AP@[.5:.95]" if graphs[0].detectors else "top-1", *measurements)
