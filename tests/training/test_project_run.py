"""`train PROJECT`, and the commands that use a project's best weights."""

import json
import signal
from pathlib import Path

import numpy as np
import pytest

import darknet_py as dn
from darknet_py.cfg.settings import edit_settings
from darknet_py.training.checkpoint import Checkpointer
from darknet_py.weights.io import read_header, read_weights

pytestmark = pytest.mark.usefixtures("no_chart")


@pytest.fixture
def create_project(write_tiny_cfg, write_random_model, detector_data):
    """Return a function that creates a project of 3 iterations. An epoch is 12 images, or 3 iterations."""

    def create(name="birds", recipe="darknet", **options):
        cfg, weights = write_random_model(write_tiny_cfg())
        project = dn.init_project(detector_data, cfg, name, weights=weights, iterations=3, batch=4, **options)
        project.cfg.write_text(edit_settings(project.cfg.read_text(), recipe=recipe))
        assert project.images["train"] == 12
        return project

    return create


def get_seen_count(tag="last"):
    return read_header(f"birds/backup/birds_{tag}.weights").seen


def test_scores_and_repeating_a_finished_run_changes_nothing(create_project, cli, read_log_rows):
    project = create_project()
    assert cli(*project.command[1:]).status == 0
    assert read_log_rows("birds/backup/birds_log.csv")[-1]["mAP@0.5"]
    files = {path: path.read_bytes() for path in Path("birds/backup").glob("birds_*")}
    result = cli("train", "birds", "--epochs", "1")
    assert result.status == 0
    assert "has finished 1 epochs (3 iterations)" in result.err
    assert files == {path: path.read_bytes() for path in Path("birds/backup").glob("birds_*")}


@pytest.mark.parametrize("recipe", ["darknet", "dynamic"])
def test_resumes_with_the_same_options_to_the_same_bytes(create_project, cli, call_before_step, recipe):
    options = ["--epochs", "2", "--learning-rate", "0.00002", "--freeze", "1"]
    create_project("whole", recipe), create_project("birds", recipe)
    assert cli("train", "whole", *options).status == 0
    call_before_step(3, lambda: signal.raise_signal(signal.SIGINT))
    stopped = cli("train", "birds", "--restart", *options)
    assert f"To resume: darknet-py train birds {' '.join(options)}" in stopped.err
    assert 0 < get_seen_count() < 24
    assert cli("train", "birds").status == 0
    assert get_seen_count("final") == 24
    assert (
        Path("birds/backup/birds_final.weights").read_bytes() == Path("whole/backup/whole_final.weights").read_bytes()
    )


@pytest.mark.parametrize("recipe", ["darknet", "dynamic"])
def test_learning_rate_scales_the_schedule(create_project, recipe):
    rates = {}
    for name, learning_rate in ("slow", 1e-5), ("fast", 3e-5):
        entries = []
        dn.train(create_project(name, recipe), learning_rate=learning_rate, evaluate=False, callback=entries.append)
        rates[name] = max(entry.rate for entry in entries)
    assert rates["fast"] == pytest.approx(3 * rates["slow"])
    assert 0.5e-5 < rates["slow"] <= 1e-5


@pytest.mark.parametrize("recipe", ["darknet", "dynamic"])
def test_freeze_leaves_exactly_the_first_layers_unchanged(create_project, recipe):
    project = create_project(recipe=recipe)
    dn.train(project, freeze=2, evaluate=False)
    graph = dn.read_cfg(project.cfg)
    before, after = (
        read_weights(path, graph).layer_weights for path in (project.weights, "birds/backup/birds_final.weights")
    )
    is_unchanged = [all(np.array_equal(before[i][name], after[i][name]) for name in before[i]) for i in range(4)]
    assert is_unchanged == [True, True, False, False]


def test_more_epochs_continue_a_finished_run_and_restart_replaces_it(create_project):
    project, entries = create_project(), []
    dn.train(project)
    dn.train(project, epochs=4, callback=entries.append)
    assert [entry.iteration for entry in entries] == list(range(4, 13))
    assert dn.read_cfg(project.cfg).net.steps == (9, 10)
    assert get_seen_count("final") == 48
    dn.train(project, epochs=1, restart=True)
    assert get_seen_count("final") == get_seen_count("last") == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--epochs", "0.3"], "leave nothing to train"),
        (["--learning-rate", "0.1"], "leave nothing to train"),
        (["--epochs", "nan"], "epochs=nan is out of range"),
        (["--epochs", "2", "--learning-rate", "0"], "learning_rate=0.0 is out of range"),
        (["--epochs", "2", "--freeze", "4"], "leaves no layer to train; lower freeze=4"),
        (["birds.cfg"], "use `detector train`"),
    ],
)
def test_invalid_options_leave_the_cfg_unchanged(create_project, cli, options, message):
    project = create_project()
    dn.train(project, evaluate=False)
    text = project.cfg.read_text()
    result = cli("train", "birds", *options)
    assert (result.status, project.cfg.read_text()) == (2, text)
    assert message in result.err


def test_a_run_in_progress_keeps_its_cfg(create_project):
    project = create_project()
    text = project.cfg.read_text()
    lock = Checkpointer(Path("birds/backup"), dn.read_cfg(project.cfg)).lock_directory()
    with lock, pytest.raises(dn.DarknetError, match="in use by another run"):
        dn.train(project, epochs=2)
    assert project.cfg.read_text() == text


def test_options_of_the_other_form_are_rejected(create_project):
    project = create_project()
    with pytest.raises(dn.DarknetError, match="backup cannot be given with a project"):
        dn.train(project, backup="elsewhere")
    with pytest.raises(dn.DarknetError, match="epochs cannot be given with a cfg"):
        dn.train(project.data, project.cfg, epochs=1)
    with pytest.raises(dn.DarknetError, match="is not a project directory"):
        dn.train(project.data)


def test_commands_use_the_best_weights(create_project, cli, demo_image):
    project = create_project("demo")  # a project takes precedence over a model's name
    assert "demo has no trained weights" in cli("detect", "demo", demo_image).err
    trained_model = dn.train(project, epochs=2)
    best_path = "demo/backup/demo_best.weights"
    assert trained_model.header == dn.load("demo").header == read_header(best_path)
    assert json.loads(cli("info", "demo", "--json").out)["weights"]["path"] == best_path
    options = demo_image, "--json", "--thresh", "0.01"
    short_form, long_form = cli("detect", "demo", *options), cli("detect", project.cfg, best_path, *options)
    assert json.loads(short_form.out)[0]["objects"]
    assert short_form.out == long_form.out
    assert f"Using {best_path}" in short_form.err


def test_a_project_without_weights_names_the_next_step(write_tiny_cfg, detector_data):
    project = dn.init_project(detector_data, write_tiny_cfg(), "birds")
    with pytest.raises(dn.DarknetError, match="has no weights yet; run `darknet-py train`"):
        dn.load(project)
