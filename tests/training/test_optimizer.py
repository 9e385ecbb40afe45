"""The weight update against C's formulas in float64, and layer freezing."""

import numpy as np
import pytest
import torch

from darknet_py.layers.base import LossContext
from darknet_py.layers.heads._loss import compute_loss
from darknet_py.network import Network
from darknet_py.training.optimizer import Optimizer
from darknet_py.weights.init import generate_random_weights

TOLERANCES = {"rtol": 1e-5, "atol": 1e-6}  # a few float32 updates of values near 1
BATCH_SIZE, LEARNING_RATE, DECAY = 4, 0.05, 0.1


def record_updates(graph, name, iterations):
    """Return `deltas` and a tensor of layer 1 after each update, for summed deltas of 1, 2, 3... times `deltas`."""
    network = Network(graph, generate_random_weights(graph))
    optimizer, tensor = Optimizer(network), network.layers[1][name]
    deltas = np.random.default_rng(0).normal(size=tensor.shape)
    values = [tensor.detach().double().numpy()]
    for count, iteration in enumerate(iterations, 1):
        optimizer.prepare_iteration(iteration)
        tensor.grad += torch.tensor(-count * deltas / BATCH_SIZE, dtype=torch.float32)
        optimizer.update_weights(iteration)
        values.append(tensor.detach().double().numpy())
    return deltas, values


@pytest.mark.parametrize(("name", "decay"), [("weights", DECAY), ("scales", 0), ("biases", 0)])
def test_sgd_keeps_the_rate_outside_momentum_and_decays_only_kernels(make_tiny_graph, name, decay):
    graph = make_tiny_graph({1: "learning_rate=2"}, learning_rate=LEARNING_RATE, decay=DECAY, burn_in=4, power=1)
    deltas, (expected, *values) = record_updates(graph, name, (1, 2, 3))
    velocity = 0
    for t, value in enumerate(values, 1):
        velocity = 0.9 * velocity + t * deltas - decay * BATCH_SIZE * expected
        expected = expected + 2 * LEARNING_RATE * t / 4 / BATCH_SIZE * velocity
        np.testing.assert_allclose(value, expected, **TOLERANCES)


@pytest.mark.parametrize("name", ["weights", "scales"])
def test_adam_is_bias_corrected_and_decays_everything(make_tiny_graph, name):
    graph = make_tiny_graph(learning_rate=LEARNING_RATE, decay=DECAY, adam=1, B1=0.8, B2=0.9, eps=0.5)
    deltas, (expected, *values) = record_updates(graph, name, (1, 2, 3))
    first_moment = second_moment = 0
    for t, value in enumerate(values, 1):
        negative_gradient = t * deltas - DECAY * BATCH_SIZE * expected
        first_moment, second_moment = (
            0.8 * first_moment + 0.2 * negative_gradient,
            0.9 * second_moment + 0.1 * negative_gradient**2,
        )
        expected = expected + LEARNING_RATE * first_moment / (1 - 0.8**t) / (
            np.sqrt(second_moment / (1 - 0.9**t)) + 0.5
        )
        np.testing.assert_allclose(value, expected, **TOLERANCES)


def test_clip_bounds_kernels_only(make_tiny_graph):
    for graph in (make_tiny_graph({1: "clip=.125"}), make_tiny_graph(clip=0.125)):
        assert np.abs(record_updates(graph, "weights", [1])[1][-1]).max() == 0.125
        assert record_updates(graph, "scales", [1])[1][-1].min() > 0.5


def test_the_moving_average_starts_half_way_and_replaces_the_weights_1000_before_the_end(make_tiny_graph):
    net_options, iterations = {"learning_rate": LEARNING_RATE, "max_batches": 2006}, range(1002, 1007)
    _, baseline = record_updates(make_tiny_graph(**net_options), "weights", iterations)
    _, averaged = record_updates(make_tiny_graph(ema_alpha=0.75, **net_options), "weights", iterations)
    np.testing.assert_array_equal(averaged[:-1], baseline[:-1])
    expected = 0.75 * (0.75 * baseline[2] + 0.25 * baseline[3]) + 0.25 * baseline[4]  # of iterations 1003 to 1005
    np.testing.assert_allclose(averaged[-1], expected, **TOLERANCES)


def get_change_flags(graph, iteration):
    """Return flags for each convolution: L if its biases changed, D if its kernel did, S if its statistics did."""
    network, before = Network(graph, generate_random_weights(graph)), generate_random_weights(graph)
    optimizer, targets = Optimizer(network), torch.tensor([[[0.5, 0.5, 0.3, 0.3, 1]]] * BATCH_SIZE)
    optimizer.prepare_iteration(iteration)
    head_outputs = network(torch.rand(BATCH_SIZE, *graph.input))
    compute_loss(graph.heads, head_outputs, targets, LossContext((32, 32), BATCH_SIZE)).total.backward()
    optimizer.update_weights(iteration)
    names = {"L": "biases", "D": "weights", "S": "rolling_mean"}
    after = network.get_layer_weights()
    return ["".join(k for k, n in names.items() if (after[i][n] != before[i][n]).any()) for i in range(3)]


@pytest.mark.parametrize(
    ("dialect", "key", "iteration", "expected"),
    [
        ("pjreddie", "", 1, ["LDS", "LDS", "LDS"]),
        ("pjreddie", "stopbackward=1", 1, ["DS", "DS", "LDS"]),
        ("pjreddie", "stopbackward=5", 6, ["DS", "DS", "LDS"]),
        ("alexeyab", "stopbackward=1", 1, ["", "DS", "LDS"]),
        ("alexeyab", "stopbackward=5", 5, ["DS", "DS", "LDS"]),
        ("alexeyab", "stopbackward=5", 6, ["LDS", "LDS", "LDS"]),
        ("alexeyab", "train_only_bn=1", 1, ["S", "S", "LDS"]),
        ("alexeyab", "dont_update=3", 3, ["LDS", "S", "LDS"]),
        ("alexeyab", "dont_update=3", 4, ["LDS", "LDS", "LDS"]),
        ("alexeyab", "burnin_update=3", 5, ["LDS", "S", "LDS"]),
        ("alexeyab", "burnin_update=3", 6, ["LDS", "LDS", "LDS"]),
    ],
)
def test_freezing(make_tiny_graph, dialect, key, iteration, expected):
    assert (
        get_change_flags(
            make_tiny_graph({1: key}, dialect=dialect, burn_in=2, learning_rate=LEARNING_RATE, decay=DECAY), iteration
        )
        == expected
    )
