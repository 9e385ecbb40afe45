"""Runs with `recipe=dynamic`: the update, the schedule, resuming, and the choice of the best weights."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import darknet_py as dn
from darknet_py.backends.training import TrainingBackend
from darknet_py.cfg.settings import Settings, edit_settings
from darknet_py.comparison.synthetic import collate_boxes, generate_synthetic_boxes
from darknet_py.training.data import augment
from darknet_py.training.loop import TrainingLoop
from darknet_py.training.schedule import apply_augmentation_schedule, compute_cosine_learning_rate
from darknet_py.training.trainer import Trainer
from darknet_py.weights.init import generate_random_weights
from darknet_py.weights.io import read_header

pytestmark = pytest.mark.usefixtures("no_chart")
SEQUENTIAL_BACKEND = TrainingBackend(torch.device("cpu"))


@pytest.fixture
def make_graph(make_tiny_graph):
    return lambda *layers, **net: replace(make_tiny_graph(*layers, **net), settings=Settings("dynamic"))


@pytest.fixture
def write_cfg(write_tiny_cfg):
    def write_file(*layers, **net):
        path = write_tiny_cfg(*layers, **net)
        path.write_text(edit_settings(path.read_text(), recipe="dynamic"))
        return path

    return write_file


def run_step(trainer, iteration):
    graph, generator = trainer.graph, torch.Generator().manual_seed(iteration)
    images = torch.randint(256, (graph.net.batch, 32, 32, 3), generator=generator, dtype=torch.uint8)
    boxes = generate_synthetic_boxes(graph)
    targets = collate_boxes(graph, [boxes[index % len(boxes)][:index] for index in range(graph.net.batch)])
    return trainer.run_step(iteration, (images, targets))


def flatten_weights(layer_weights):
    return np.concatenate([array.ravel() for tensors in layer_weights.values() for array in tensors.values()])


def test_update_is_clipped_adamw_and_saved_weights_are_its_moving_average(make_graph):
    graph = make_graph(max_batches=40, learning_rate=0.5, decay=0.5, adam=1)  # C's keys must have no effect
    trainer = Trainer(graph, generate_random_weights(graph), SEQUENTIAL_BACKEND)
    tensor, gradients = trainer.network.layers[1]["weights"], []
    trainer.optimizer.torch_optimizer.register_step_pre_hook(
        lambda *_: gradients.append((tensor.grad.double(), float(trainer.optimizer.gradients.norm())))
    )
    expected, mean, square_mean, average = tensor.detach().double(), 0, 0, 0
    for iteration in range(1, 6):
        run_step(trainer, iteration)
        gradient, norm = gradients[-1]
        assert norm == pytest.approx(10, rel=1e-4)
        mean, square_mean = 0.9 * mean + 0.1 * gradient, 0.999 * square_mean + 0.001 * gradient**2
        direction = mean / (1 - 0.9**iteration) / ((square_mean / (1 - 0.999**iteration)).sqrt() + 1e-8)
        expected = expected - compute_cosine_learning_rate(graph, iteration) * (direction + 0.05 * expected)
        current = flatten_weights(trainer.network.get_layer_weights())  # rolling statistics included
        average += (current - average) / min(iteration, 2)
    np.testing.assert_allclose(tensor.detach(), expected, atol=2e-7)
    np.testing.assert_allclose(flatten_weights(trainer.optimizer.get_layer_weights()), average, atol=1e-6)


@pytest.mark.parametrize(("iteration", "factor"), [(10, 0.2 * 0.99976), (500, 0.51), (1000, 0.02)])
def test_learning_rate_warms_up_and_follows_a_cosine(make_graph, iteration, factor):
    graph = replace(make_graph(max_batches=1000), settings=Settings("dynamic", learning_rate=0.003))
    assert compute_cosine_learning_rate(graph, iteration) == pytest.approx(0.003 * factor, rel=1e-4)


@pytest.mark.parametrize(("net", "expected"), [({}, True), ({"mosaic": 1}, True), ({"mosaic": 0}, False)])
def test_mosaic_is_on_by_default_and_stops_before_the_end(make_graph, make_tiny_graph, net, expected):
    graph, darknet_graph = make_graph(max_batches=100, **net), make_tiny_graph(max_batches=100, **net)
    assert [apply_augmentation_schedule(graph, iteration).net.mosaic for iteration in (85, 86)] == [expected, False]
    assert apply_augmentation_schedule(darknet_graph, 99) is darknet_graph


@pytest.mark.parametrize(("head_lines", "expected"), [("jitter=.3", (0.1, 1.5)), ("jitter=0\nresize=1", (0, 1))])
def test_jitter_is_reduced_and_resize_has_a_default(make_graph, head_lines, expected):
    sampling = apply_augmentation_schedule(make_graph({3: head_lines}), 1).detectors[-1].sampling
    assert (sampling.jitter, sampling.resize) == pytest.approx(expected)


@pytest.mark.parametrize(("recipe", "expected_classes"), [("darknet", [0, 1]), ("dynamic", [1])])
def test_mostly_cropped_boxes_are_dropped(make_tiny_graph, demo_image, monkeypatch, recipe, expected_classes):
    graph = replace(make_tiny_graph(flip=0, mosaic=0), settings=Settings(recipe))
    monkeypatch.setattr(augment, "_sample_placement", lambda *_: (np.array([-16.0, 0]), np.array([32.0, 32])))
    targets = np.array([[0.3, 0.5, 0.5, 0.5, 0], [0.35, 0.5, 0.5, 0.5, 1]], np.float32)  # 10% and 20% remain
    ((_, actual),) = augment.generate_augmented_samples(graph, [demo_image], [targets], count=1)
    assert sorted(actual[:, 4]) == expected_classes


def test_step_does_not_depend_on_the_passes_or_on_target_padding(make_graph):
    graph, results = make_graph(batch=8, subdivisions=4, max_batches=40), []
    single_pass_backend = replace(SEQUENTIAL_BACKEND, memory_bytes=1 << 40, capture=lambda: lambda run: run)
    for backend in SEQUENTIAL_BACKEND, single_pass_backend:
        trainer, gradients = Trainer(graph, generate_random_weights(graph), backend), []
        trainer.optimizer.torch_optimizer.register_step_pre_hook(
            lambda *_, trainer=trainer, gradients=gradients: gradients.append(trainer.optimizer.gradients.clone())
        )
        results.append((run_step(trainer, 1).loss, gradients[0]))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-5)
    assert (results[0][1] - results[1][1]).norm() < 1e-5 * results[0][1].norm()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_loss_decreases_in_16_bits(make_graph, precision):
    graph = make_graph(max_batches=1000)
    trainer = Trainer(graph, generate_random_weights(graph), replace(SEQUENTIAL_BACKEND, precision=precision))
    losses = [run_step(trainer, 50).loss for _ in range(25)]  # fp16 skips steps until its scale is low enough
    assert losses[-1] < 0.9 * losses[0]


def test_frozen_layers_keep_their_bytes(write_cfg, detector_data, write_random_model):
    cfg, weights = write_random_model(write_cfg({2: "stopbackward=1"}, max_batches=60, flip=1))
    start = dn.load(cfg, weights).get_layer_weights()
    end = dn.train(detector_data, cfg, weights, callback=lambda entry: entry.iteration == 5).get_layer_weights()
    assert [np.array_equal(*(flatten_weights({0: x[index]}) for x in (start, end))) for index in (0, 1, 3)] == [1, 1, 0]


def test_resumed_run_ends_with_the_same_bytes(write_cfg, detector_data):
    cfg = write_cfg(max_batches=50)
    dn.train(detector_data, cfg, backup="unbroken")
    dn.train(detector_data, cfg, callback=lambda entry: entry.iteration == 37)
    dn.train(detector_data, cfg, "backup/tiny_last.weights")
    assert Path("backup/tiny_final.weights").read_bytes() == Path("unbroken/tiny_final.weights").read_bytes()


def test_log_has_both_metrics_as_map_computes_them(cli, root, detector_data, read_log_rows):
    dn.init_project(detector_data, "demo", "project", iterations=2, batch=2)
    files = "project/project.data", "project/project.cfg"
    result = cli("detector", "train", *files, "project/project-start.weights", "-map")
    assert result.err.splitlines()[0].endswith(", recipe dynamic")
    row, model = (
        read_log_rows("project/backup/project_log.csv")[-1],
        dn.load(files[1], "project/backup/project_final.weights"),
    )
    for column, metric in ("mAP@0.5", "voc"), ("AP@[.5:.95]", "coco"):
        assert 0 < float(row[column]) == pytest.approx(dn.evaluate(model, files[0], metric).value, rel=1e-5)
    assert f" AP@[.5:.95] = {float(row['AP@[.5:.95]']):f}"[:-2] in result.out


@pytest.mark.parametrize(("recipe", "best_iteration"), [("darknet", 100), ("dynamic", 101)])
def test_recipe_decides_which_metric_selects_the_best(write_cfg, detector_data, monkeypatch, recipe, best_iteration):
    monkeypatch.setattr(TrainingLoop, "_compute_score", lambda loop, _: {100: 0.9, 101: 0.8}[loop.iteration])
    monkeypatch.setattr(TrainingLoop, "_compute_ap", lambda loop, _: {100: 0.4, 101: 0.5}[loop.iteration])
    cfg = write_cfg(max_batches=101, batch=2)
    cfg.write_text(edit_settings(cfg.read_text(), recipe=recipe))
    dn.train(detector_data, cfg, evaluate=True)
    assert read_header("backup/tiny_best.weights").seen == 2 * best_iteration


def test_other_heads_are_rejected(write_cfg, classifier_data):
    with pytest.raises(dn.DarknetError, match=r"trains only \[yolo\] heads"):
        dn.train(classifier_data, write_cfg(classifier=True))
