"""Outputs, deltas, gradients, updates and resizes against recordings of both forks by record.py. No C is needed."""

import itertools

import numpy as np
import pytest
import torch
from heads import HEADS, HeadCase
from limits import GRADIENT_TOLERANCE, HEAD_TOLERANCE, LAYER_TOLERANCE, RESIZE_TOLERANCE, UPDATE_TOLERANCE
from record import RECORDINGS_DIRECTORY, build_recording
from recorded_cases import (
    CASES,
    RESIZE_TARGET,
    RESIZES,
    TENSOR_SAMPLE_COUNT,
    UPDATES,
    StepCase,
    UpdateCase,
    generate_image,
    generate_inputs,
    is_case_supported,
    sample_values,
)

from darknet_py.comparison.jobs import StepRecord
from darknet_py.comparison.report import compute_relative_error
from darknet_py.comparison.synthetic import collate_boxes
from darknet_py.comparison.training_step import compute_step_errors
from darknet_py.graph import read_cfg
from darknet_py.inference.preprocess import preprocess_image
from darknet_py.layers.base import LossContext, Shape
from darknet_py.layers.heads._loss import compute_loss
from darknet_py.network import Network
from darknet_py.training.optimizer import Optimizer


def load_recording(fork):
    return np.load(RECORDINGS_DIRECTORY / f"{fork}.npz")


@pytest.mark.parametrize(
    ("fork", "name"), [(fork, case.stem) for fork in HEADS for case in CASES if is_case_supported(fork, case)]
)
def test_every_layer_matches_the_recording(fork, name, root):
    graph, recorded = read_cfg(root / f"tests/cases/{name}.cfg", fork), load_recording(fork)
    assert f"{name}.layers" in recorded, "run tests/parity/record.py for this fork"
    layer_weights, image = generate_inputs(graph)
    network = Network(graph, layer_weights).eval().requires_grad_(False)
    outputs = list(network.trace_layers(torch.from_numpy(image[None]) / 255))
    actual = [sample_values(outputs[index]) for index in recorded[f"{name}.layers"]]
    expected = np.split(recorded[f"{name}.outputs"], np.cumsum([len(values) for values in actual])[:-1])
    assert max(map(compute_relative_error, actual, expected)) < LAYER_TOLERANCE


@pytest.mark.parametrize(("fork", "name"), [(fork, name) for fork in HEADS for name in HEADS[fork]])
def test_delta_and_cost_match_the_recording(fork, name, tmp_path):
    delta, cost = HeadCase(fork, name, tmp_path).compute_actual()
    assert compute_relative_error(delta, load_recording(fork)[f"{name}.delta"]) < HEAD_TOLERANCE
    assert cost == pytest.approx(load_recording(fork)[f"{name}.cost"], rel=HEAD_TOLERANCE)


@pytest.mark.parametrize("fork", HEADS)
def test_every_option_changes_what_c_computes(fork):
    """Otherwise the targets would miss the option's branch, and its test could not fail."""
    deltas = {name: load_recording(fork)[f"{name}.delta"] for name in HEADS[fork]}
    equal_pairs = [
        pair for pair in itertools.combinations(deltas, 2) if compute_relative_error(*map(deltas.get, pair)) < 1e-3
    ]
    assert not equal_pairs


def sample_tensors(tensors):
    return {key: sample_values(values, TENSOR_SAMPLE_COUNT) for key, values in tensors.items()}


@pytest.mark.parametrize(
    ("fork", "name"), [(fork, case.stem) for fork in HEADS for case in CASES if is_case_supported(fork, case)]
)
def test_gradients_and_one_update_match_the_recording(fork, name, root, tmp_path):
    case, recorded = StepCase(fork, root / f"tests/cases/{name}.cfg", tmp_path), load_recording(fork)

    def read_tensors(key):
        parts = np.split(recorded[key], np.cumsum(recorded[f"{key}.sizes"], dtype=int)[:-1])
        return {key: part for key, part in zip(sorted(case.actual.updated_weights), parts, strict=True) if part.size}

    expected = StepRecord(
        gradients=read_tensors(f"{name}.step.gradients"), updated_weights=read_tensors(f"{name}.step.updated")
    )
    actual = StepRecord(
        gradients=sample_tensors(case.actual.gradients), updated_weights=sample_tensors(case.actual.updated_weights)
    )
    before = {index: sample_tensors(tensors) for index, tensors in case.weights.items()}
    assert expected.gradients and expected.updated_weights
    assert case.actual.loss == pytest.approx(recorded[f"{name}.step.loss"], rel=LAYER_TOLERANCE)
    for layer in case.graph.layers:
        errors = compute_step_errors(layer, before, actual, expected)
        assert max(errors.values(), default=0) < GRADIENT_TOLERANCE, (layer.index, errors)


@pytest.mark.parametrize(("fork", "name"), [(fork, name) for fork in UPDATES for name in UPDATES[fork]])
def test_eight_updates_match_the_recording(fork, name, tmp_path):
    case, recorded, losses = UpdateCase(fork, name, tmp_path), load_recording(fork), []
    graph, network = case.graph, Network(case.graph, case.weights)
    optimizer = Optimizer(network)
    for index, (images, boxes) in enumerate(case.minibatches):
        optimizer.prepare_iteration(index // 2 + 1)
        step = LossContext((16, 12), 3 * index + 3)
        loss = compute_loss(graph.heads, network(torch.tensor(images)), collate_boxes(graph, boxes), step).total
        (loss / 2).backward()  # one of two subdivisions
        losses.append(3 * loss.item())
        if index % 2:
            optimizer.update_weights(index // 2 + 1)
    assert losses == pytest.approx(recorded[f"update.{name}.losses"], rel=UPDATE_TOLERANCE)
    assert (
        max(
            map(
                compute_relative_error,
                case.sample_changes(network.get_layer_weights()),
                recorded[f"update.{name}.changes"],
            )
        )
        < UPDATE_TOLERANCE
    )


@pytest.mark.parametrize("fork", HEADS)
@pytest.mark.parametrize(("fitting", "width", "height"), RESIZES)
def test_resized_image_matches_the_recording(fork, fitting, width, height):
    rows, expected = (load_recording(fork)[f"resize.{fitting}.{width}x{height}.{key}"] for key in ("rows", "values"))
    actual = preprocess_image(generate_image(width, height), Shape(3, *RESIZE_TARGET[::-1]), fitting)[0].transpose(
        2, 0, 1
    )
    assert len(rows) >= RESIZE_TARGET[1] - 1
    assert abs(sample_values(actual[:, rows]) - expected).max() < RESIZE_TOLERANCE


@pytest.mark.slow
def test_recordings_are_what_the_library_computes(library, tmp_path):
    actual, expected = build_recording(library, tmp_path), load_recording(library.fork)
    assert set(actual) == set(expected)
    assert max(compute_relative_error(actual[key], expected[key]) for key in actual) < LAYER_TOLERANCE
