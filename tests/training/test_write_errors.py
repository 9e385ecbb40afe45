"""Output files that cannot be written during a run, as when another program has them open on Windows."""

import builtins
import errno
import os
import signal
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

import darknet_py as dn
from darknet_py.training import loop
from darknet_py.training.chart import TrainingChart
from darknet_py.weights.io import read_header

pytestmark = pytest.mark.usefixtures("no_chart")
ORIGINAL_WRITE_PNG = TrainingChart.write_png
LAST_WEIGHTS, BEST_WEIGHTS, FINAL_WEIGHTS = (Path(f"backup/tiny_{tag}.weights") for tag in ("last", "best", "final"))


@pytest.fixture(autouse=True)
def locked_patterns(monkeypatch):
    """A set of file name patterns that cannot be opened, replaced or deleted. Runs save every second iteration."""
    patterns = set()

    def wrap_with_lock_check(function, path_index):
        def call_unless_locked(*arguments, **options):
            name = os.path.basename(str(arguments[path_index]))
            if any(fnmatch(name, pattern) for pattern in patterns):
                raise PermissionError(errno.EACCES, "Permission denied", arguments[path_index])
            return function(*arguments, **options)

        return call_unless_locked

    for module, name, path_index in (builtins, "open", 0), (os, "replace", 1), (os, "unlink", 0):
        monkeypatch.setattr(module, name, wrap_with_lock_check(getattr(module, name), path_index))
    monkeypatch.setattr(loop, "SAVE_INTERVAL_ITERATIONS", 2)
    monkeypatch.setattr(loop, "MAX_SAVE_FRACTION", 1e9)
    return patterns


@pytest.fixture
def train_locked(write_tiny_cfg, detector_data, locked_patterns):
    """Return a function that trains for 8 iterations, with `pattern` locked from iteration `first` to `last`."""

    def train(pattern, first, last, weights=None, **options):
        def update_lock(iteration):
            (locked_patterns.add if first <= iteration <= last else locked_patterns.discard)(pattern)

        update_lock(1)
        return dn.train(
            detector_data,
            write_tiny_cfg(max_batches=8),
            weights,
            callback=lambda entry: update_lock(entry.iteration + 1),
            **options,
        )

    return train


def get_iteration(path):
    return read_header(path).seen // 4


def list_checkpoints():
    paths = (path for path in Path("backup").iterdir() if path.suffix in (".weights", ".npz"))
    return sorted(path.name.removeprefix("tiny_") for path in paths)


@pytest.mark.parametrize(("first", "last"), [(1, 3), (3, 5), (3, 8)])
def test_locked_log_gets_all_its_rows_later(train_locked, read_log_rows, caplog, first, last):
    train_locked("tiny_log.csv", first, last)
    assert [row["iteration"] for row in read_log_rows()] == list("12345678")
    assert caplog.text.count("tiny_log.csv: cannot be written") == 1


def test_log_that_is_locked_when_a_run_resumes_keeps_its_rows(
    write_tiny_cfg, detector_data, train_locked, read_log_rows
):
    dn.train(detector_data, write_tiny_cfg(max_batches=2))
    train_locked("tiny_log.csv", 1, 5, LAST_WEIGHTS)
    assert [row["iteration"] for row in read_log_rows()] == list("12345678")


def test_locked_chart_is_one_warning(train_locked, monkeypatch, caplog):
    monkeypatch.setattr(TrainingChart, "write_png", ORIGINAL_WRITE_PNG)
    monkeypatch.setattr(loop, "SAVE_INTERVAL_ITERATIONS", 4)
    train_locked("tiny_chart.png", 1, 99)
    assert get_iteration(FINAL_WEIGHTS) == 8 and caplog.text.count("tiny_chart.png: cannot be written") == 1


@pytest.mark.parametrize("pattern", ["tiny_last.weights", "tiny_*.npz", "tiny_*"])
def test_checkpoints_that_are_locked_for_a_while_change_nothing(
    write_tiny_cfg, detector_data, train_locked, pattern, caplog
):
    train_locked(pattern, 3, 6)
    assert list_checkpoints() == ["8.state.npz", "final.weights", "last.weights"]
    assert "cannot be written" in caplog.text
    dn.train(detector_data, write_tiny_cfg(max_batches=8), backup="expected")
    assert FINAL_WEIGHTS.read_bytes() == LAST_WEIGHTS.read_bytes() == Path("expected", FINAL_WEIGHTS.name).read_bytes()


@pytest.mark.parametrize("name", ["tiny_last.weights", "tiny_7.weights"])
def test_run_stopped_while_last_is_locked_resumes_from_either_file(
    write_tiny_cfg, detector_data, train_locked, locked_patterns, call_before_step, name
):
    dn.train(detector_data, write_tiny_cfg(max_batches=8), backup="expected")
    call_before_step(8, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match=r"train from backup.tiny_7\.weights"):
        train_locked("tiny_last.weights", 3, 99)
    locked_patterns.clear()
    assert list_checkpoints() == ["2.state.npz", "7.state.npz", "7.weights", "last.weights"]
    dn.train(detector_data, "tiny.cfg", Path("backup", name))
    assert FINAL_WEIGHTS.read_bytes() == Path("expected", FINAL_WEIGHTS.name).read_bytes()


def test_locked_numbered_weights_are_skipped(train_locked):
    train_locked("tiny_4.weights", 1, 99, save_every=4)
    assert list_checkpoints() == ["8.state.npz", "8.weights", "final.weights", "last.weights"]


def test_locked_best_weights_are_written_later(train_locked, monkeypatch):
    intervals = loop.TrainingIntervals(1000, None, 2, None)
    monkeypatch.setattr("darknet_py.training.train._get_intervals", lambda *_: intervals)
    monkeypatch.setattr(loop.TrainingLoop, "_compute_score", lambda run, _: 0.9 if run.iteration == 4 else 0.5)
    train_locked("tiny_best.weights", 3, 6, evaluate=True)
    assert get_iteration(BEST_WEIGHTS) == 4
    assert list_checkpoints() == ["8.state.npz", "best.weights", "final.weights", "last.weights"]


@pytest.mark.parametrize("tag", ["final", "best"])
def test_result_that_stays_locked_is_an_error_that_names_its_copy(train_locked, tag):
    with pytest.raises(dn.DarknetError, match=rf"tiny_{tag}\.weights: cannot be written.*tiny_8\.weights"):
        train_locked(f"tiny_{tag}.weights", 1, 99, evaluate=True)
    assert Path("backup/tiny_8.weights").read_bytes() == LAST_WEIGHTS.read_bytes()


def test_tensorboard_directory_that_cannot_be_made_is_a_warning(write_tiny_cfg, detector_data, caplog):
    path = write_tiny_cfg()
    Path("backup").mkdir()
    Path("backup/tiny_tensorboard").touch()
    dn.train(detector_data, path, tensorboard=True)
    assert get_iteration(FINAL_WEIGHTS) == 3 and "tiny_tensorboard: cannot be written" in caplog.text


def test_standard_output_on_a_full_disk_is_a_warning(cli, write_tiny_cfg, detector_data, monkeypatch):
    original_print = print

    def fail_on_stdout(*values, file=None, **options):
        if file in (None, sys.stdout):
            raise OSError(errno.ENOSPC, "No space left on device")
        original_print(*values, file=file, **options)

    monkeypatch.setattr(builtins, "print", fail_on_stdout)
    result = cli("detector", "train", detector_data, write_tiny_cfg())
    assert (result.status, result.err.count("standard output: cannot be written")) == (0, 1)
