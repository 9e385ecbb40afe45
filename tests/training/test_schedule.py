"""Rates and input sizes against the formulas of C's get_current_rate and train_detector."""

import math

import pytest

from darknet_py.training.schedule import compute_learning_rate, get_statistics_momentum, sample_input_size

LEARNING_RATE_CASES = [
    ({}, 50, 1),
    ({"burn_in": 10}, 1, 0.1**4),
    ({"burn_in": 10, "power": 1}, 9, 0.9),
    ({"burn_in": 10}, 10, 1),
    ({"policy": "steps", "steps": "20,40", "scales": "10,.01"}, 19, 1),
    ({"policy": "steps", "steps": "20,40", "scales": "10,.01"}, 20, 10),
    ({"policy": "steps", "steps": "20,40", "scales": "10,.01"}, 40, 0.1),
    ({"policy": "steps", "steps": "40,20", "scales": "10,.01"}, 30, 1),  # C stops at the first one ahead
    ({"policy": "step", "step": 7, "scale": 0.5}, 22, 0.125),
    ({"policy": "exp", "gamma": 0.9}, 3, 0.729),
    ({"policy": "poly", "power": 2}, 25, 0.5625),
    ({"policy": "sigmoid", "gamma": 0.1, "step": 50}, 60, 1 / (1 + math.e)),
    ({"policy": "sigmoid", "gamma": 100}, 60, 0),
    ({"policy": "sgdr", "learning_rate_min": 0.2}, 50, 0.6),
    ({"policy": "sgdr", "learning_rate_min": 0.2, "sgdr_cycle": 10}, 10, 0.2),
    ({"policy": "sgdr", "learning_rate_min": 0.2, "sgdr_cycle": 10}, 20, 0.6),
    (
        {"policy": "sgdr", "learning_rate_min": 0, "sgdr_cycle": 10, "sgdr_mult": 3},
        50,
        math.cos(math.pi / 18) ** 2,
    ),
]


@pytest.mark.parametrize(("net_options", "iteration", "expected"), LEARNING_RATE_CASES)
def test_each_policy_follows_its_formula(make_tiny_graph, net_options, iteration, expected):
    assert compute_learning_rate(
        make_tiny_graph(learning_rate=1, max_batches=100, **net_options).net, iteration
    ) == pytest.approx(expected)


def test_the_random_policy_is_a_uniform_draw_to_the_power(make_tiny_graph):
    net = make_tiny_graph(learning_rate=1, policy="random", power=3).net
    mean = sum(compute_learning_rate(net, t) for t in range(1, 1001)) / 1000
    assert mean == pytest.approx(1 / 4, abs=0.03)  # three standard errors
    assert compute_learning_rate(net, 5) == compute_learning_rate(net, 5) != compute_learning_rate(net, 5, seed=1)


def test_statistics_momentum_matches_c_after_1000_minibatches(make_tiny_graph):
    assert get_statistics_momentum(make_tiny_graph().net, 1) == 1
    assert get_statistics_momentum(make_tiny_graph(subdivisions=4).net, 250) == 0.01


def sample_all_sizes(graph):
    return [sample_input_size(graph, t) for t in range(1, graph.net.max_batches + 1)]


def test_pjreddies_sizes_run_from_320_to_608_and_change_every_ten(make_tiny_graph):
    sampled_sizes = sample_all_sizes(make_tiny_graph({3: "random=1"}, width=416, height=416, max_batches=3000))
    assert set(sampled_sizes) == {(length, length) for length in range(320, 609, 32)}
    assert all(len(set(sampled_sizes[start : start + 10])) == 1 for start in range(0, 3000, 10))
    assert set(sampled_sizes[-200:]) == {(608, 608)}


def test_alexeyabs_sizes_scale_the_cfgs_and_start_and_end_with_the_largest(make_tiny_graph):
    sampled_sizes = sample_all_sizes(
        make_tiny_graph({3: "random=1"}, dialect="alexeyab", width=416, height=416, max_batches=3000)
    )
    assert (min(sampled_sizes), max(sampled_sizes)) == ((320, 320), (608, 608))  # 32 · round(13 · 1.4^±1 + 1)
    assert set(sampled_sizes[:10] + sampled_sizes[-100:]) == {(608, 608)}


@pytest.mark.parametrize("dialect", ["pjreddie", "alexeyab"])
def test_random_sizes_preserve_aspect_ratio(make_tiny_graph, dialect):
    sampled_sizes = set(
        sample_all_sizes(make_tiny_graph({3: "random=1"}, dialect=dialect, width=640, height=320, max_batches=500))
    )
    assert len(sampled_sizes) > 5
    assert all(abs(width - 2 * height) <= 64 and width % 32 == height % 32 == 0 for width, height in sampled_sizes)


def test_a_classifiers_size_changes_with_random_in_net(make_tiny_graph):
    sampled_sizes = sample_all_sizes(make_tiny_graph(classifier=True, random=1, max_batches=4000))
    assert set(sampled_sizes) == {(length, length) for length in range(128, 449, 32)}
    assert set(sample_all_sizes(make_tiny_graph(classifier=True))) == {(32, 32)}
