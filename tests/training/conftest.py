"""Tiny networks and data sets to train on."""

import csv
import re
from pathlib import Path

import pytest

from darknet_py.data.synthetic import write_scenes
from darknet_py.graph import parse_cfg
from darknet_py.training.trainer import Trainer

BACKBONE_CFG = """
[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky
{0}
[convolutional]
batch_normalize=1
filters=16
size=3
stride=2
pad=1
activation=leaky
{1}
[convolutional]
batch_normalize=1
filters=16
size=3
stride=2
pad=1
activation=leaky
{2}
"""
DETECTOR_HEAD_CFG = "[convolutional]\nfilters=18\nactivation=linear\n[yolo]\nclasses=4\nnum=2\nanchors=6,6,12,12\n{3}"
CLASSIFIER_HEAD_CFG = "[convolutional]\nfilters=4\nactivation=linear\n[avgpool]\n[softmax]\n{3}"
DEFAULT_NET_OPTIONS = {"width": 32, "height": 32, "channels": 3, "batch": 4, "max_batches": 3}


@pytest.fixture(scope="session")
def make_cfg_text():
    """Return `make_cfg_text(layers={index: lines}, **net)`: three convolutions, and the head at index 3."""

    def make_text(layers=None, classifier=False, **net):
        net_lines = "".join(f"{key}={value}\n" for key, value in (DEFAULT_NET_OPTIONS | net).items())
        extra_lines = [(layers or {}).get(layer_index, "") for layer_index in range(4)]
        return (
            f"[net]\n{net_lines}"
            + (BACKBONE_CFG + (CLASSIFIER_HEAD_CFG if classifier else DETECTOR_HEAD_CFG)).format(*extra_lines)
            + "\n"
        )

    return make_text


@pytest.fixture(scope="session")
def make_tiny_graph(make_cfg_text):
    """Return a function that parses the result of `make_cfg_text` into a graph."""
    return lambda *layers, dialect=None, **net: parse_cfg(make_cfg_text(*layers, **net), dialect=dialect)


@pytest.fixture
def write_tiny_cfg(make_cfg_text, tmp_path, monkeypatch):
    """Return a function that writes the result of `make_cfg_text` to tiny.cfg in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def write_file(*layers, **net):
        (tmp_path / "tiny.cfg").write_text(make_cfg_text(*layers, **net))
        return tmp_path / "tiny.cfg"

    return write_file


@pytest.fixture(scope="session")
def load_case_graph(root):
    """Return a loader for the cfgs in tests/cases, which replaces `filters=8` with a multiple of 16."""

    def load_graph(name):
        text = (root / f"tests/cases/{name}.cfg").read_text()
        return parse_cfg(re.sub("filters=8$", "filters=16", text, flags=re.MULTILINE))

    return load_graph


@pytest.fixture(scope="session")
def detector_data(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 15, size=(64, 48))


@pytest.fixture(scope="session")
def classifier_data(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("portraits"), 20, classification=True)


@pytest.fixture
def no_chart(monkeypatch):
    """Disable chart rendering, which takes longer than these runs."""
    monkeypatch.setattr("darknet_py.training.chart.TrainingChart.write_png", lambda *_: None)


@pytest.fixture
def read_log_rows():
    """Return a function that reads the rows of a run's CSV log."""
    return lambda path="backup/tiny_log.csv": list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.fixture
def call_before_step(monkeypatch):
    """Return `call_before_step(iteration, action)`, which calls `action()` once at the start of that step."""

    def register_action(target_iteration, action):
        original_step, pending_actions = Trainer.run_step, [action]

        def patched_step(self, iteration, *args):
            if iteration == target_iteration and pending_actions:
                pending_actions.pop()()
            return original_step(self, iteration, *args)

        monkeypatch.setattr(Trainer, "run_step", patched_step)

    return register_action
