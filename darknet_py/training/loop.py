"""The training loop: step, save, evaluate and log, until `max_batches` or a stop request."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from darknet_py import evaluation
from darknet_py.errors import DarknetError
from darknet_py.inference.decode import NonFiniteOutputError
from darknet_py.model import Model
from darknet_py.weights.io import LayerWeights, read_weights

from .checkpoint import Checkpointer
from .data.loader import TrainingBatch
from .metrics_logger import LogEntry, MetricsLogger
from .schedule import get_batch_size
from .state import Checkpoint
from .trainer import StepResult, Trainer

logger = logging.getLogger(__name__)
# NAME_last.weights is written after whichever interval elapses first.
SAVE_INTERVAL_ITERATIONS, SAVE_INTERVAL_SECONDS = 100, 300
MAX_SAVE_FRACTION = 0.03  # of a run's time: a GPU may do 100 iterations in the time that one save takes
TrainingCallback = Callable[[LogEntry], object]


@dataclass(frozen=True)
class TrainingIntervals:
    """Intervals between saves and between evaluations, in iterations, and the early stopping limit."""

    numbered_save_interval: int  # NAME_1000.weights
    last_save_interval: int | None  # NAME_last.weights, if the .data file sets `savelast`
    evaluation_interval: int
    patience: int | None  # consecutive evaluations without improvement before early stopping


class ValidationScores(NamedTuple):
    """The result of one evaluation."""

    score: float  # Darknet's mAP, or a classifier's top-1 accuracy
    ap: float | None  # a detector's AP@[.5:.95]


class TrainingLoop:
    """The state of a run between iterations. Only the main process writes files and calls the callback."""

    def __init__(
        self,
        trainer: Trainer,
        initial_checkpoint: Checkpoint,
        checkpointer: Checkpointer,
        intervals: TrainingIntervals,
        eval_set: evaluation.EvalSet | None,
        metrics_logger: MetricsLogger | None,
    ) -> None:
        self.trainer, self.checkpointer, self.intervals = trainer, checkpointer, intervals
        self.eval_set, self.metrics_logger, self.net = eval_set, metrics_logger, trainer.graph.net
        self.is_main_process = trainer.context.is_main_process
        self.iteration = self.saved_iteration = initial_checkpoint.iteration
        self.average_loss: float | None = initial_checkpoint.metadata.get("average_loss")
        self.teacher: str | None = initial_checkpoint.metadata.get("teacher")  # an absolute path or a model's name
        self.best_score: float | None = None
        self.initial_weights: LayerWeights | None = None  # the starting weights, while `best_score` is their score
        # `patience` ignores the initial weights, whose score often drops until the learning rate decays.
        self.best_trained_score: float | None = None
        self.evaluations_without_improvement = 0
        self.should_stop = False  # requested by `patience` or by the callback
        self.last_save_time, self.save_seconds = time.monotonic(), 0.0
        trainer.load_state(initial_checkpoint.optimizer_state)
        if initial_checkpoint.metadata.get("loss_scale"):
            trainer.scaler.load_state_dict(initial_checkpoint.metadata["loss_scale"])

    def evaluate_initial_weights(self, initial_checkpoint: Checkpoint) -> None:
        """Set `best_score` from the existing NAME_best.weights when resuming, or else from the initial weights."""
        best_path, context = self.checkpointer.layout.get_weights_path("best"), self.trainer.context
        if self.eval_set and self.iteration:  # the validation set or the file may have changed
            best_file_exists = self.is_main_process and best_path.exists()
            weights_file = context.all_gather(
                read_weights(best_path, self.trainer.graph) if best_file_exists else None
            )[0]
            if weights_file and (score := self._compute_selection_score(weights_file.layer_weights)) is not None:
                self.best_score = score
                self.best_trained_score, self.initial_weights = (
                    (score, None) if weights_file.header.seen else (None, weights_file.layer_weights)
                )
                logger.info(f"{best_path} scores {score:.4f} on these images")
        elif self.iteration and self.is_main_process and best_path.exists():
            logger.warning(f"{best_path} stays as it is, since this run is not scored; -map keeps it up to date")
        elif (
            self.eval_set
            and initial_checkpoint.has_all_layers
            and (score := self._compute_selection_score(initial_checkpoint.layer_weights))
        ):
            self.best_score, self.initial_weights = score, initial_checkpoint.layer_weights
            logger.info(f"The starting weights score {score:.4f} on these images")

    def run(
        self, batches: Iterator[TrainingBatch], callback: TrainingCallback | None, received_signals: list[int]
    ) -> None:
        """Train until the last iteration, a stop request or a signal. On an exception, save before re-raising."""
        try:
            self._run_steps(batches, callback, received_signals)
        except BaseException:  # including a second Ctrl-C, which interrupts stalled I/O
            if (
                self.trainer.last_applied_iteration <= self.iteration
            ):  # the weights are finite and not partially updated
                self._finish_run()
            raise
        signals_by_rank, stop_requests = zip(*self.trainer.context.all_gather((received_signals[:1], self.should_stop)))
        if any(signals_by_rank) and not received_signals:
            received_signals.append(signal.SIGTERM)  # another rank received a signal
        self._finish_run(ended_early=any(stop_requests) and not received_signals)
        if not received_signals:
            self.checkpointer.check_results_saved()

    def build_model(self, layer_weights: LayerWeights | None = None, names: list[str] | None = None) -> Model:
        """Return a `Model` with `layer_weights`, by default the current weights."""
        layer_weights, header = (
            layer_weights or self.trainer.optimizer.get_layer_weights(),
            self.checkpointer.make_header(self.iteration),
        )
        return Model(self.trainer.graph, layer_weights, names, header, str(self.trainer.backend.device))

    def _run_steps(
        self, batches: Iterator[TrainingBatch], callback: TrainingCallback | None, received_signals: list[int]
    ) -> None:
        while self.iteration < self.net.max_batches:
            start_time = time.perf_counter()
            step_result = self.trainer.run_step(
                self.iteration + 1, next(batches), lambda: bool(received_signals) or self.should_stop
            )
            if step_result is None:
                return
            if not math.isfinite(step_result.loss):
                raise self._make_divergence_error()
            self.iteration += 1
            entry = self._record_step(step_result, time.perf_counter() - start_time)
            callback_result = callback(entry) if callback and self.is_main_process else None
            if (
                callback_result is True or callback_result is np.True_
            ):  # ignore other truthy values, such as a write's byte count
                self.should_stop = True
            if step_result.stop_requested:
                return

    def _record_step(self, step_result: StepResult, seconds: float) -> LogEntry:
        """Save and evaluate if due, log the iteration, and return its `LogEntry`."""
        net, iteration, loss = self.net, self.iteration, step_result.loss
        self.average_loss = loss if self.average_loss is None else 0.9 * self.average_loss + 0.1 * loss
        is_score_due = iteration == net.max_batches or (
            iteration % self.intervals.evaluation_interval == 0 and iteration >= net.burn_in
        )
        is_score_due = is_score_due and self.eval_set is not None
        seen_image_count = iteration * get_batch_size(net)
        entry = LogEntry(
            iteration,
            loss,
            self.average_loss,
            step_result.learning_rate,
            seconds,
            seen_image_count,
            None,
            step_result.loss_parts,
        )
        try:
            save_was_due = self._save_if_due(is_score_due)  # save first: a job scheduler may kill the evaluation
            if is_score_due and (iteration == net.max_batches or not step_result.stop_requested):
                scores = self._evaluate_and_save_best()
                entry = entry._replace(**scores._asdict()) if scores else entry
        finally:
            if self.metrics_logger:
                self.metrics_logger.add_entry(entry)
        if save_was_due and self.metrics_logger and iteration < net.max_batches:
            start_time = time.monotonic()
            self.metrics_logger.flush(self.best_score)
            self.save_seconds += time.monotonic() - start_time
        return entry

    def _evaluate_and_save_best(self) -> ValidationScores | None:
        """Return the current weights' scores, save them if they are the best, and update the early stopping state."""
        layer_weights = self._get_finite_weights()
        scores = self._evaluate_weights(layer_weights)
        if (score := self._get_selection_score(scores)) is None:
            logger.warning(f"there is no score after iteration {self.iteration:,}: the network's output overflows")
            return None
        if self.best_score is None or score >= self.best_score:
            self.best_score, self.initial_weights = score, None
            if self.is_main_process:
                self.checkpointer.save_best_weights(layer_weights, self.iteration)
        if self.best_trained_score is None or score > self.best_trained_score:
            self.best_trained_score, self.evaluations_without_improvement = score, 0
        elif self.best_trained_score > 0:  # a new head may score 0 for many evaluations
            self.evaluations_without_improvement += 1
        if self.evaluations_without_improvement == self.intervals.patience and self.iteration < self.net.max_batches:
            logger.info(
                f"Ending early: the last {self.evaluations_without_improvement} scores were no better than the best"
            )
            self.should_stop = True
        return scores

    def _compute_selection_score(self, layer_weights: LayerWeights) -> float | None:
        return self._get_selection_score(self._evaluate_weights(layer_weights))

    def _get_selection_score(self, scores: ValidationScores | None) -> float | None:
        """Return the score that selects NAME_best.weights."""
        if scores is None:
            return None
        return scores.ap if self.trainer.graph.settings.recipe == "dynamic" else scores.score

    def _evaluate_weights(self, layer_weights: LayerWeights) -> ValidationScores | None:
        """Return the validation scores, or None if the output overflows, as with stale rolling statistics."""
        model = self.build_model(layer_weights)
        try:
            score = self._compute_score(model)
            return ValidationScores(score, self._compute_ap(model) if model.graph.detectors else None)
        except NonFiniteOutputError:
            return None

    def _compute_score(self, model: Model) -> float:
        assert self.eval_set
        return float(evaluation.score_model(model, self.eval_set, self.trainer.context).value)

    def _compute_ap(self, model: Model) -> float:
        """Return AP@[.5:.95] from a second pass, since the COCO metrics have their own threshold and NMS."""
        assert self.eval_set
        dialect = model.graph.dialect
        protocol = replace(self.eval_set.protocol, metric="coco", min_score=dialect.valid_thresh, nms=dialect.valid_nms)
        return evaluation.score_model(model, replace(self.eval_set, protocol=protocol), self.trainer.context).value

    def _save_if_due(self, is_score_due: bool) -> bool:
        tags: list[str | int] = []
        if self.iteration % self.intervals.numbered_save_interval == 0:
            tags.append(self.iteration)
        if self.iteration == self.net.max_batches:
            tags.append("final")
        elapsed_seconds = time.monotonic() - self.last_save_time
        if self.intervals.last_save_interval:
            is_due = self.iteration % self.intervals.last_save_interval == 0
        else:
            is_due = (
                is_score_due or self.iteration % SAVE_INTERVAL_ITERATIONS == 0
            ) and self.save_seconds <= MAX_SAVE_FRACTION * elapsed_seconds
        is_due = self.is_main_process and (bool(tags) or is_due or elapsed_seconds > SAVE_INTERVAL_SECONDS)
        if is_due:
            self._save_checkpoint(tags)
        return is_due

    def _save_checkpoint(self, tags: list[str | int]) -> None:
        trainer, checkpointer, start_time = self.trainer, self.checkpointer, time.monotonic()
        metadata = {
            "seed": trainer.seed,
            "average_loss": self.average_loss,
            "loss_scale": trainer.scaler.state_dict(),
            "teacher": self.teacher,
        }
        checkpoint = Checkpoint(self._get_finite_weights(), self.iteration, metadata, trainer.get_state())
        if checkpointer.save_checkpoint(checkpoint, tags):
            self.saved_iteration = self.iteration
        if self.initial_weights and not checkpointer.layout.get_weights_path("best").exists():
            checkpointer.save_best_weights(self.initial_weights, 0)
        self.last_save_time = time.monotonic()
        self.save_seconds = self.last_save_time - start_time

    def _finish_run(self, ended_early: bool = False) -> None:
        """Write any unsaved checkpoint and close the logs. With `ended_early`, also write the final weights."""
        if not (self.metrics_logger and self.iteration):
            return
        is_final = ended_early or self.iteration == self.net.max_batches
        if ended_early or self.iteration > self.saved_iteration:
            self._save_checkpoint(["final"] if is_final else [])
        self.checkpointer.retry_best_write()
        self.metrics_logger.flush(self.best_score)
        self.metrics_logger.close()
        if path := self.checkpointer.paths_by_tag.get("final" if is_final else "last"):
            logger.info(f"Saved {path} after iteration {self.saved_iteration:,}")
        if self.best_trained_score is None:
            return
        best_path = self.checkpointer.paths_by_tag.get("best", self.checkpointer.layout.get_weights_path("best"))
        logger.info(f"Best {self.metrics_logger.selection_metric}: {self.best_score:.4f}, in {best_path}")
        if self.initial_weights:
            logger.warning(
                f"{best_path} is a copy of the starting weights, since training reached only "
                f"{self.best_trained_score:.4f}; train for longer, or on the earlier images too"
            )

    def _get_finite_weights(self) -> LayerWeights:
        layer_weights = self.trainer.optimizer.get_layer_weights()
        if not all(np.isfinite(array).all() for tensors in layer_weights.values() for array in tensors.values()):
            raise self._make_divergence_error()
        return layer_weights

    def _make_divergence_error(self) -> DarknetError:
        checkpoint_status = (
            f"the checkpoint of iteration {self.saved_iteration:,} is kept"
            if self.saved_iteration
            else "nothing was saved"
        )
        iteration = self.trainer.last_applied_iteration
        learning_rate = self.trainer.optimizer.get_learning_rate(iteration)
        hint = f"the learning rate, {learning_rate:g}, is probably too high: lower learning_rate "
        message = f"training diverged to NaN or infinity in iteration {iteration:,}, and {checkpoint_status}"
        if self.trainer.graph.settings.recipe == "dynamic":
            return DarknetError(message, self.trainer.graph.path, hint=f"{hint}in the `# darknet_py:` comment")
        return self.trainer.graph.sections[0].make_error(message, "learning_rate", f"{hint}or lengthen burn_in")
