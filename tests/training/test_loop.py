"""The loop between steps: evaluation, early stopping, callbacks, signals and checkpoints."""

import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

import darknet_py as dn
from darknet_py.data.synthetic import write_scenes
from darknet_py.inference.decode import NonFiniteOutputError
from darknet_py.training import checkpoint as checkpoint_module
from darknet_py.training import loop as loop_module
from darknet_py.training import train as train_module
from darknet_py.training.optimizer import Optimizer
from darknet_py.utils.signals import STOP_SIGNALS
from darknet_py.weights.io import read_header

pytestmark = pytest.mark.usefixtures("no_chart")
LAST_WEIGHTS, BEST_WEIGHTS, FINAL_WEIGHTS = (Path(f"backup/tiny_{tag}.weights") for tag in ("last", "best", "final"))


def read_iteration(weights):
    return read_header(weights).seen // 4


@pytest.fixture
def mock_scores(monkeypatch):
    """Return `mock_scores(a, b, ...)`, which evaluates every second iteration with these results."""

    def set_scores(*values):
        intervals_class, pending_scores = loop_module.TrainingIntervals, list(values)
        monkeypatch.setattr(
            train_module, "TrainingIntervals", lambda **fields: intervals_class(**fields | {"evaluation_interval": 2})
        )
        monkeypatch.setattr(loop_module.TrainingLoop, "_compute_score", lambda *_: pending_scores.pop(0))

    return set_scores


def test_patience_ends_the_run_after_that_many_scores_without_a_gain(
    cli, write_tiny_cfg, detector_data, mock_scores, read_log_rows
):
    mock_scores(0, 0, 0, 0.5, 0.4, 0.6, 0.6, 0.3)  # zero scores do not count toward `patience`; a tie is no improvement
    result = cli("detector", "train", detector_data, write_tiny_cfg(max_batches=99), "--patience", 2)
    assert result.status == 0 and "Ending early" in result.err
    assert (
        len(read_log_rows()),
        read_iteration(BEST_WEIGHTS),
        read_iteration(FINAL_WEIGHTS),
        read_iteration(LAST_WEIGHTS),
    ) == (16, 14, 16, 16)


@pytest.mark.parametrize(("later_scores", "best_iteration"), [((0.5, 0.6, 0.7), 0), ((0.5, 0.9, 0.7), 4)])
def test_best_is_never_worse_than_the_start(
    cli, write_tiny_cfg, detector_data, mock_scores, write_random_model, read_log_rows, later_scores, best_iteration
):
    path, initial_weights = write_random_model(Path(write_tiny_cfg(max_batches=6)))
    mock_scores(0.8, *later_scores)
    result = cli("detector", "train", detector_data, path, initial_weights, "--patience", 2)
    assert len(read_log_rows()) == 6  # improving scores do not trigger early stopping
    assert read_iteration(BEST_WEIGHTS) == best_iteration
    assert (BEST_WEIGHTS.read_bytes()[20:] == initial_weights.read_bytes()[20:]) == (best_iteration == 0)
    assert ("is a copy of the starting weights" in result.err) == (best_iteration == 0)


def test_best_weights_are_reevaluated_on_the_current_validation_set(root, tmp_path, monkeypatch):
    """A high score on the old list, even one that the state file holds, does not protect the old weights."""
    monkeypatch.chdir(tmp_path)
    data, text = write_scenes("set", 10), (root / "weights/demo.cfg").read_text()
    text = re.sub(r"batch=\d+", "batch=4", text)
    Path("tiny.cfg").write_text(re.sub(r"max_batches=\d+", "max_batches=1", text))
    first_model = dn.train(data, "tiny.cfg", "demo", backup="backup")
    shutil.copy(FINAL_WEIGHTS, BEST_WEIGHTS)
    old_score = dn.evaluate(first_model, data).value
    for labels in Path("set/images").glob("*.txt"):  # an object that no model finds
        labels.write_text(labels.read_text() + "".join(f"{class_id} .5 .5 .9 .01\n" for class_id in range(4)))
    Path("tiny.cfg").write_text(re.sub(r"max_batches=\d+", "max_batches=2", text))
    current_score = dn.evaluate(first_model, data).value
    assert current_score < old_score - 0.1
    compute_score = loop_module.TrainingLoop._compute_score
    for later_score, best_iteration in (current_score - 0.01, 1), (current_score + 0.01, 2):
        shutil.copytree("backup", directory := f"resumed{best_iteration}")
        monkeypatch.setattr(
            loop_module.TrainingLoop,
            "_compute_score",
            lambda self, x, new_score=later_score: new_score if self.iteration == 2 else compute_score(self, x),
        )
        dn.train(data, "tiny.cfg", f"{directory}/{LAST_WEIGHTS.name}", evaluate=True, backup=directory)
        assert read_iteration(f"{directory}/{BEST_WEIGHTS.name}") == best_iteration


def test_training_continues_after_evaluation_overflow(cli, write_tiny_cfg, detector_data, monkeypatch, read_log_rows):
    def raise_overflow(*_):
        raise NonFiniteOutputError("overflows")

    monkeypatch.setattr(loop_module.evaluation, "score_model", raise_overflow)
    result = cli("detector", "train", detector_data, write_tiny_cfg(), "-map")
    assert result.status == 0 and "there is no score after iteration 3" in result.err
    assert FINAL_WEIGHTS.exists() and not BEST_WEIGHTS.exists() and len(read_log_rows()) == 3


def test_a_callback_sees_every_iteration_and_ends_the_run_only_with_true(write_tiny_cfg, detector_data, read_log_rows):
    entries = []

    def callback(entry):
        entries.append(entry)
        return True if entry.iteration == 3 else 17  # as `file.write` might return

    model = dn.train(detector_data, write_tiny_cfg(max_batches=50), callback=callback)
    assert (model.header.seen, read_iteration(FINAL_WEIGHTS)) == (12, 3)
    assert [entry.loss for entry in entries] == pytest.approx([float(row["loss"]) for row in read_log_rows()], rel=1e-5)
    assert sum(entries[0].parts.values()) == pytest.approx(entries[0].loss, rel=1e-5)


def test_callback_exception_saves_a_checkpoint(write_tiny_cfg, detector_data):
    with pytest.raises(ZeroDivisionError):
        dn.train(detector_data, write_tiny_cfg(max_batches=50), callback=lambda entry: 1 / (entry.iteration - 4))
    assert read_iteration(LAST_WEIGHTS) == 4 and not FINAL_WEIGHTS.exists()


@pytest.mark.parametrize("signal_number", STOP_SIGNALS, ids=signal.strsignal)
def test_every_stop_signal_saves_and_raises_keyboard_interrupt(
    write_tiny_cfg, detector_data, call_before_step, signal_number
):
    if signal.getsignal(signal_number) == signal.SIG_IGN:
        pytest.skip("the tests were started with this signal ignored")
    call_before_step(3, lambda: signal.raise_signal(signal_number))
    with pytest.raises(KeyboardInterrupt, match=r"to resume, train from backup.tiny_last.weights"):
        dn.train(detector_data, write_tiny_cfg(max_batches=50))
    assert read_iteration(LAST_WEIGHTS) == 2


def test_checkpoint_is_saved_before_evaluation(write_tiny_cfg, detector_data, mock_scores, monkeypatch):
    mock_scores()
    saved_iterations = []
    monkeypatch.setattr(
        loop_module.TrainingLoop, "_compute_score", lambda *_: saved_iterations.append(read_iteration(LAST_WEIGHTS))
    )
    dn.train(detector_data, write_tiny_cfg(), evaluate=True)
    assert saved_iterations == [2, 3]


@pytest.mark.parametrize(("max_fraction", "expected_iterations"), [(0, [2, 7]), (1e9, [2, 4, 6, 7])])
def test_saves_are_skipped_while_they_would_slow_the_run(
    write_tiny_cfg, detector_data, monkeypatch, max_fraction, expected_iterations
):
    monkeypatch.setattr(loop_module, "SAVE_INTERVAL_ITERATIONS", 2)
    monkeypatch.setattr(loop_module, "MAX_SAVE_FRACTION", max_fraction)
    saved_iterations, write_state = [], checkpoint_module.write_state
    monkeypatch.setattr(
        checkpoint_module, "write_state", lambda *args: saved_iterations.append(args[1].iteration) or write_state(*args)
    )
    dn.train(detector_data, write_tiny_cfg(max_batches=7))
    assert saved_iterations == expected_iterations


def raise_sigint_twice(*_):
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("location", ["a step", "a callback"])
def test_second_sigint_saves_a_checkpoint(write_tiny_cfg, detector_data, call_before_step, location):
    if location == "a step":
        call_before_step(3, raise_sigint_twice)
    with pytest.raises(KeyboardInterrupt, match="to resume"):
        dn.train(
            detector_data,
            write_tiny_cfg(max_batches=50),
            callback=lambda entry: location == "a callback" and entry.iteration == 2 and raise_sigint_twice(),
        )
    assert read_iteration(LAST_WEIGHTS) == 2


def test_partially_updated_weights_are_not_saved(write_tiny_cfg, detector_data, call_before_step, monkeypatch):
    call_before_step(3, lambda: monkeypatch.setattr(Optimizer, "update_weights", raise_sigint_twice))
    with pytest.raises(KeyboardInterrupt):
        dn.train(detector_data, write_tiny_cfg(max_batches=50))
    assert not LAST_WEIGHTS.exists()


def test_the_callers_inference_mode_changes_nothing(write_tiny_cfg, detector_data):
    dn.train(detector_data, write_tiny_cfg(), backup="outside")
    with torch.inference_mode():
        dn.train(detector_data, write_tiny_cfg())
    assert FINAL_WEIGHTS.read_bytes() == Path("outside", FINAL_WEIGHTS.name).read_bytes()


@pytest.mark.parametrize("batch", [2, 8])
def test_resuming_keeps_the_iteration_after_a_batch_size_change(
    write_tiny_cfg, detector_data, read_log_rows, batch, caplog
):
    dn.train(detector_data, write_tiny_cfg(max_batches=4))
    before = read_log_rows()
    dn.train(detector_data, write_tiny_cfg(max_batches=6, batch=batch), LAST_WEIGHTS)
    assert read_log_rows()[:4] == before and len(read_log_rows()) == 6 and "no state file" not in caplog.text


@pytest.mark.parametrize("stop_iteration", [1, 3])
def test_resumed_run_keeps_initial_weights_as_best(
    write_tiny_cfg, detector_data, mock_scores, write_random_model, read_log_rows, caplog, stop_iteration
):
    path, initial_weights = write_random_model(write_tiny_cfg(max_batches=8))
    mock_scores(0.8, *[0.3][: stop_iteration // 2], 0.8, *[0.3, 0.4, 0.5, 0.6][stop_iteration // 2 :])

    def raise_interrupt(entry):
        if entry.iteration == stop_iteration:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        dn.train(detector_data, path, initial_weights, patience=2, callback=raise_interrupt)
    caplog.clear()
    dn.train(detector_data, path, LAST_WEIGHTS, patience=2)
    assert (len(read_log_rows()), read_iteration(BEST_WEIGHTS)) == (
        8,
        0,
    ) and "a copy of the starting weights" in caplog.text


def test_a_write_protected_checkpoint_stops_the_run_before_its_first_step(write_tiny_cfg, detector_data, read_log_rows):
    dn.train(detector_data, write_tiny_cfg(max_batches=2))
    LAST_WEIGHTS.chmod(0o444)
    with pytest.raises(dn.DarknetError, match="write-protected"):
        dn.train(detector_data, write_tiny_cfg(max_batches=4), LAST_WEIGHTS)
    assert len(read_log_rows()) == 2


def test_the_final_weights_can_be_trained_on_after_a_smaller_batch(write_tiny_cfg, detector_data):
    dn.train(detector_data, write_tiny_cfg(max_batches=4), save_every=4)
    for max_batches in 5, 6:
        dn.train(detector_data, write_tiny_cfg(max_batches=max_batches, batch=2), FINAL_WEIGHTS)
    assert read_header(FINAL_WEIGHTS).seen == 12


def test_a_callback_has_the_callers_float32_settings(write_tiny_cfg, detector_data):
    observed_settings = []
    dn.train(
        detector_data,
        write_tiny_cfg(max_batches=1),
        callback=lambda _: observed_settings.append(torch.backends.cudnn.allow_tf32),
    )
    assert observed_settings == [torch.backends.cudnn.allow_tf32]
