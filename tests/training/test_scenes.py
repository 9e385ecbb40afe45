"""The generated scenes, and the models that learn them."""

import json
from pathlib import Path

import numpy as np
import pytest

import darknet_py as dn
from darknet_py.data import synthetic as scenes
from darknet_py.data.synthetic import write_scenes


def test_each_box_is_the_extent_of_its_shape():
    for seed in range(20):
        rng, image = np.random.default_rng(seed), np.zeros((90, 120, 3), np.uint8)
        x, y, width, height, _ = scenes._draw_shape(rng, image, seed % 4, np.array([50.3, 40.8]), 25)
        expected = (x - width / 2) * 120, (y - height / 2) * 90, (x + width / 2) * 120, (y + height / 2) * 90
        rows, columns = (image.max(2) > image.max() / 4).nonzero()
        edges = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        assert edges == pytest.approx(expected, abs=2)  # the outline and its smoothing


def test_the_command_writes_the_same_set_for_a_seed_and_overwrites_nothing(cli):
    assert json.loads(cli("scenes", "a", "--count", 5, "--json").out)["data"] == str(Path("a/scenes.data"))
    assert cli("scenes", "b", "--count", 5).status == cli("scenes", "c", "--count", 5, "--seed", 1).status == 0
    a, b, c = (Path(name, "images/00004.jpg").read_bytes() for name in "abc")
    assert a == b != c
    assert "is not empty" in cli("scenes", "a").err


def test_the_demo_model_is_small_and_finds_shapes_that_it_has_not_seen(root, tmp_path):
    model = dn.load("demo")
    assert len(model.graph.detectors) == 3
    assert (root / "weights/demo.weights").stat().st_size <= 1_000_000
    assert dn.evaluate(model, write_scenes(tmp_path, 100, seed=99), split="train").value >= 0.9


@pytest.mark.slow
def test_a_short_fine_tuning_from_the_demo_backbone_finds_shapes(root, tmp_path):
    project = dn.init_project(write_scenes(tmp_path / "set", 100, seed=5), "demo", tmp_path / "run", iterations=150)
    model = dn.train(project.data, project.cfg, project.weights, upto=17)  # all three heads start fresh
    assert dn.evaluate(model, project.data).value > 0.3  # an untrained head scores below 0.01
