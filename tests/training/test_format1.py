"""Runs that version 0.1.0 stopped, in format 1 of the state file. Never rewrite the files in format1/.

That version trained each cfg there with seed 3, once to its end and once until Ctrl-C after iteration 2.
The cfgs have one image and no augmentation, so the data is the same whatever random numbers are drawn.
"""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import darknet_py as dn

TOLERANCE = 2e-5  # float32 sums in another order; losing the momentum costs a hundred times as much


@pytest.fixture(autouse=True)
def copy_interrupted_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format1", tmp_path / "run"))
    monkeypatch.setattr("darknet_py.training.chart.TrainingChart.write_png", lambda *_: None)


def resume_and_compute_max_error(name):
    actual = dn.train("noise.data", f"{name}.cfg", f"stopped/{name}_last.weights", backup="stopped").get_layer_weights()
    expected = dn.load(f"{name}.cfg", f"{name}-unbroken.weights").get_layer_weights()
    return max(np.abs(actual[i][key] - expected[i][key]).max() for i in expected for key in expected[i])


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_resumed_run_matches_uninterrupted_run(name):
    assert resume_and_compute_max_error(name) < TOLERANCE


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_resumed_run_differs_without_its_state_file(name):
    Path(f"stopped/{name}_2.state.npz").unlink()
    assert resume_and_compute_max_error(name) > 50 * TOLERANCE


def test_the_log_keeps_its_rows_and_its_average():
    def read_rows():
        return list(csv.DictReader(Path("stopped/sgd_log.csv").read_text().splitlines()))

    before = read_rows()
    resume_and_compute_max_error("sgd")
    after = read_rows()
    assert [{key: row[key] for key in before[0]} for row in after[:2]] == before
    assert [row["iteration"] for row in after] == list("1234")
    average = 0.9 * float(before[1]["average_loss"]) + 0.1 * float(after[2]["loss"])
    assert float(after[2]["average_loss"]) == pytest.approx(average, rel=1e-4)
