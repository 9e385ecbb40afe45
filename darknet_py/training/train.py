"""The `train` entry point: validate the inputs, lock the backup directory, and run the training loop."""

import logging
import math
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Literal

import torch

from darknet_py import evaluation, zoo
from darknet_py.backends import select_backend
from darknet_py.backends.training import TrainingBackend
from darknet_py.data.datafile import DataFile, read_data_file
from darknet_py.distributed import init_distributed
from darknet_py.errors import DarknetError
from darknet_py.factory import load, read_graph
from darknet_py.graph import Graph
from darknet_py.model import Model
from darknet_py.types import DialectName, PathLike, Size
from darknet_py.utils.signals import SignalInterrupt, defer_signals, get_exit_status, stop_on_signals

from .checkpoint import Checkpointer, find_resumed_dialect
from .checks import check_graph, check_minimum, reject_options
from .data.loader import load_batches
from .data.split import load_split, read_class_names
from .data.transform import UserTransform
from .distillation import DistillationTrainer, load_teacher
from .loop import TrainingCallback, TrainingIntervals, TrainingLoop
from .metrics_logger import MetricsLogger
from .project_run import prepare_project_run
from .schedule import get_batch_size
from .tensorboard_log import import_summary_writer
from .trainer import Trainer

logger = logging.getLogger(__name__)


class TrainingInterrupt(SignalInterrupt):
    """A signal has stopped the run, which can resume from `checkpoint`."""

    def __init__(self, signal_number: int, checkpoint: Path) -> None:
        super().__init__(signal_number)
        self.checkpoint = checkpoint

    def __str__(self) -> str:
        return f"to resume, train from {self.checkpoint}"


def train(
    data: PathLike,
    cfg: PathLike | None = None,
    weights: PathLike | None = None,
    *,
    epochs: float | None = None,
    learning_rate: float | None = None,
    freeze: int | None = None,
    restart: bool = False,
    teacher: PathLike | None = None,
    evaluate: bool | None = None,
    evaluate_epochs: float = 4,
    iou_thresh: float = 0.5,
    points: int = 0,
    patience: int | None = None,
    backup: PathLike | None = None,
    save_every: int | None = None,
    tensorboard: bool = False,
    clear: bool = False,
    overwrite: bool = False,
    upto: int | None = None,
    transform: UserTransform | None = None,
    callback: TrainingCallback | None = None,
    seed: int | None = None,
    workers: int | None = None,
    device: str = "auto",
    precision: Literal["fp32", "bf16", "fp16"] | None = None,
    dialect: DialectName | None = None,
    size: int | Size | None = None,
    _trainer_factory: Callable[..., Trainer] | None = None,  # replaces DistillationTrainer, for `prune`
) -> Model:
    """Train a detector or a classifier as its cfg prescribes.

    Given a project directory alone, it scores as it goes, and resumes the project's run if there is one.
    `epochs`, `learning_rate` and `freeze` are then written to the project's cfg, so a resumed run keeps them.

    Args:
        data: Path of a project directory, or of a .data file.
        cfg: Path of the .cfg file, which holds every hyperparameter.
        weights: A backbone, a whole model for any classes, or a checkpoint of this run, which resumes. It is
            a path or a published model's name. None starts from random values.
        epochs: For a project, the length of the whole run. A larger value continues a finished run.
        learning_rate: For a project, the peak learning rate of its recipe.
        freeze: For a project, leave layers 0 to `freeze - 1` unchanged. 0 trains all layers.
        restart: For a project, replace its run with a new one from the starting weights.
        teacher: A project or a model's name, with the same heads and classes, whose outputs are further targets.
            By default none, or that of the resumed run.
        evaluate: Score the valid images during the run, and keep the best weights. By default only in a project.
        evaluate_epochs: Epochs between scores, which are at least 100 iterations apart.
        iou_thresh: The IoU at which a detection matches a label in the mAP.
        points: Recall points of the mAP, such as 11 or 101; 0 takes the area under the curve.
        patience: Stop after this many scores in a row without improvement. Implies `evaluate`.
        backup: The output directory; by default the .data file's `backup`.
        save_every: Iterations between numbered weights files.
        tensorboard: Also write TensorBoard events.
        clear: Start from iteration 0, even from a checkpoint.
        overwrite: Allow replacing another run's weights in the output directory.
        upto: Take only layers 0 to `upto - 1` from `weights`.
        transform: Your own augmentation, as for `Dataset`.
        callback: Called with each iteration's `LogEntry`. Returning True ends the run.
        seed: Seed of all random choices. By default 0, or that of the resumed run.
        workers: Number of loading processes. By default none on a CPU, and up to 16 with a GPU.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: Precision of the forward and backward pass. By default fp32 on a CPU, and 16 bits on a GPU.
        dialect: The fork whose rules apply. By default it is inferred from the cfg and the weights.
        size: Input size in pixels, as one length or (width, height), in place of the cfg's.

    Returns:
        The model with the final weights, or for a project with its best.

    Raises:
        DarknetError: An option or an input file is invalid, the loss has diverged, or the final or best
            weights cannot be written.
        KeyboardInterrupt: A signal has stopped the run. The message names the checkpoint to resume from.
    """
    check_minimum(0, seed=seed, workers=workers, evaluate_epochs=evaluate_epochs)
    check_minimum(1, patience=patience, save_every=save_every)
    if tensorboard:
        import_summary_writer()
    engine_backend = select_backend(device)
    backend = TrainingBackend.from_device(torch.device(engine_backend.device), precision)
    project = data if cfg is None else None
    if cfg is None:
        reject_options("with a project", weights=weights, backup=backup, clear=clear, overwrite=overwrite, upto=upto)
        data, cfg, weights, is_finished = prepare_project_run(data, epochs, learning_rate, freeze, restart)
        evaluate, clear, overwrite = evaluate is not False, restart, restart
        if is_finished:
            return load(cfg.parent, device=device, dialect=dialect, size=size)
    else:
        reject_options("with a cfg", epochs=epochs, learning_rate=learning_rate, freeze=freeze, restart=restart)
    weights_path = None if weights is None else zoo.find_weights(weights)
    resumed_dialect = find_resumed_dialect(Path(cfg), weights_path) if weights_path and not (dialect or clear) else None
    graph, data_file = read_graph(cfg, weights_path, dialect or resumed_dialect, size), read_data_file(data)
    check_graph(graph)
    dialect_reason = "as the run began" if resumed_dialect else graph.dialect_reason
    logger.info(
        f"Training on {engine_backend.name} in {backend.precision}: {graph.net.width} x {graph.net.height}, "
        f"{graph.fitting}, dialect {graph.dialect.name} ({dialect_reason}), recipe {graph.settings.recipe}"
    )
    class_names, store = read_class_names(graph, data_file), load_split(graph, data_file, transform=transform)
    teacher_network = load_teacher(teacher, graph, class_names) if teacher else None
    eval_set = None
    if evaluate or patience:
        eval_set = evaluation.build_eval_set(graph.info, data_file, iou_thresh=iou_thresh, points=points)
    intervals = _get_intervals(graph, data_file, save_every, evaluate_epochs * len(store), patience)
    checkpointer = Checkpointer(data_file.resolve_output_directory("backup") if backup is None else Path(backup), graph)
    with ExitStack() as stack:
        stack.enter_context(stop_on_signals())
        stack.enter_context(torch.inference_mode(False))  # a caller's inference mode would disable gradients
        backend.set_current_device()
        context = stack.enter_context(init_distributed(backend.process_group))
        if context.is_main_process:
            stack.enter_context(checkpointer.lock_directory())
        initial_checkpoint = checkpointer.load_initial_checkpoint(weights_path, seed or 0, clear, upto)
        seed = initial_checkpoint.metadata.get("seed", 0) if seed is None else seed
        rank_summaries = context.all_gather(
            (initial_checkpoint.iteration, bool(initial_checkpoint.metadata), seed, len(store))
        )
        if len(set(rank_summaries)) > 1:
            message = f"ranks disagree on (start iteration, has state, seed, image count): {rank_summaries}"
            raise DarknetError(message, hint="use the same weights, state file and train list on every machine")
        create_trainer: Callable[..., Trainer] = Trainer
        if teacher := teacher or initial_checkpoint.metadata.get("teacher"):
            logger.info(f"The teacher is {os.fspath(teacher)}")
            teacher_network = teacher_network or load_teacher(teacher, graph, class_names)
            create_trainer = partial(_trainer_factory or DistillationTrainer, teacher=teacher_network)
            teacher = os.path.abspath(teacher) if os.path.exists(teacher) else os.fspath(teacher)
            initial_checkpoint.metadata["teacher"] = teacher
        trainer, metrics_logger = create_trainer(graph, initial_checkpoint.layer_weights, backend, context, seed), None
        if context.is_main_process:
            checkpointer.claim_directory(weights_path, initial_checkpoint.iteration, overwrite)
            logger.info(f"{graph.path} learns from {store.describe_epoch()}, into {checkpointer.directory}")
            if eval_set:
                logger.info(f"Scoring {len(eval_set.images):,} valid images. {eval_set.protocol}")
            metric = f"mAP@{iou_thresh:g}" if graph.detectors else "top-1"
            metrics_logger = MetricsLogger(
                checkpointer.layout, graph, initial_checkpoint.iteration, metric, len(store), tensorboard
            )
            stack.callback(metrics_logger.close)
        loop = TrainingLoop(trainer, initial_checkpoint, checkpointer, intervals, eval_set, metrics_logger)
        loop.evaluate_initial_weights(initial_checkpoint)
        iterations = range(initial_checkpoint.iteration + 1, graph.net.max_batches + 1)
        del initial_checkpoint
        workers = backend.workers if workers is None else workers
        batches = load_batches(graph, store, iterations, trainer.sample_indices, seed, workers, backend.pin_memory)
        allow_second_interrupt = "LOCAL_RANK" not in os.environ  # torchrun repeats a Ctrl-C
        try:
            with trainer.apply_settings(), defer_signals(allow_second_interrupt) as received_signals, closing(batches):
                loop.run(batches, callback, received_signals)
        except KeyboardInterrupt as interrupt:
            checkpoint_path = checkpointer.paths_by_tag.get("last", weights_path)
            if checkpoint_path and 0 < loop.saved_iteration < graph.net.max_batches:
                raise TrainingInterrupt(get_exit_status(interrupt) - 128, checkpoint_path) from None
            raise
        if project and context.is_main_process:  # other ranks may be on machines without the checkpoints
            return load(project, device=device, dialect=dialect, size=size)
        return loop.build_model(names=class_names)


def _get_intervals(
    graph: Graph, data_file: DataFile, save_every: int | None, images_per_evaluation: float, patience: int | None
) -> TrainingIntervals:
    default_interval = 1000 if graph.net.max_batches < 10_000 else 10_000
    return TrainingIntervals(
        numbered_save_interval=save_every or data_file.section.get_int("saveweights", default_interval, 1),
        last_save_interval=data_file.section.get_int("savelast", 0, 0) or None,
        evaluation_interval=max(100, math.ceil(images_per_evaluation / get_batch_size(graph.net))),
        patience=patience,
    )
