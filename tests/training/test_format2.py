"""A run of `recipe=dynamic` that version 0.3.0 stopped after iteration 4. Never rewrite the files in format2/."""

import shutil
from pathlib import Path

import numpy as np

import darknet_py as dn
from darknet_py.training.trainer import Trainer


def test_resumed_run_starts_from_the_stored_state(tmp_path, monkeypatch, no_chart):
    directory, first_steps, run_step = (
        shutil.copytree(Path(__file__).parent / "format2", tmp_path / "run"),
        [],
        Trainer.run_step,
    )
    with np.load(directory / "dynamic_4.state.npz") as archive:
        expected = {key: archive[key] for key in archive if key != "facts"}
    cfg, weights = directory / "dynamic.cfg", directory / "dynamic_last.weights"
    averaged_weights = dn.load(cfg, weights).get_layer_weights()

    def check_and_run_step(trainer, iteration, *arguments):
        if first_steps:
            return None  # as after a stop request
        first_steps.append((iteration, trainer.seed))
        np.testing.assert_equal(trainer.optimizer.get_state(), expected)
        np.testing.assert_equal(trainer.optimizer.get_layer_weights(), averaged_weights)
        current_weights = trainer.network.get_layer_weights()[0]["weights"]
        assert np.array_equal(current_weights, expected["0.weights.current"])
        assert not np.array_equal(current_weights, averaged_weights[0]["weights"])
        return run_step(trainer, iteration, *arguments)

    monkeypatch.setattr(Trainer, "run_step", check_and_run_step)
    dn.train(Path(__file__).parent / "format1/noise.data", cfg, weights, backup=directory)
    assert first_steps == [(5, 3)]
