"""Cutting channels out of a cfg and its weights gives the outputs of masking them."""

import numpy as np
import pytest
import torch

from darknet_py import DarknetError, read_cfg
from darknet_py.cfg.edit import edit_text
from darknet_py.graph import parse_cfg
from darknet_py.network import Network
from darknet_py.utils.files import read_text
from darknet_py.weights.channels import mixes_channels, trace_channels
from darknet_py.weights.cut import cut_weights, make_cut_edits
from darknet_py.weights.init import generate_random_weights

TOLERANCE = 1e-5  # relative to the largest output


def sample_keep_mask(ties, seed=0):
    """Keep a random number of random ids in each group."""
    rng, keep_mask = np.random.default_rng(seed), np.ones(ties.id_count, bool)
    for group in ties.groups:
        keep_mask[rng.permuted(group, axis=1)[:, rng.integers(1, group.shape[1] + 1) :]] = False
    return keep_mask


def resize_to_smallest(graph):
    for size in (32, 64, 128):
        try:
            return graph.resized(size, size)
        except DarknetError:
            continue
    return graph


def assert_cut_equals_masked(path, monkeypatch):
    """Return the fraction of the FLOPs that is left."""
    monkeypatch.setattr("darknet_py.weights.init._sample_param", sample_param)
    graph = read_cfg(path)
    ties = trace_channels(graph)
    keep_mask = sample_keep_mask(ties)
    text = edit_text(read_text(path, 1 << 22), graph.sections, make_cut_edits(graph, ties, keep_mask))
    cut_graph, layer_weights = parse_cfg(text, path), generate_random_weights(graph)
    cut_network = Network(cut_graph, cut_weights(graph, cut_graph, layer_weights, ties, keep_mask)).eval()
    masked_network = Network(graph, layer_weights).eval()
    for layer, module in zip(graph.layers, masked_network.layers):
        if mixes_channels(layer):
            mask = torch.from_numpy(keep_mask[ties.ids[layer.inputs[0]]])[:, None, None]
            module.register_forward_pre_hook(lambda _, inputs, mask=mask: inputs[0] * mask)
    images = torch.rand(1, *resize_to_smallest(graph).input, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        for actual, expected in zip(cut_network(images), masked_network(images), strict=True):
            assert 0 < expected.abs().max() < np.inf
            assert (actual - expected).abs().max() <= TOLERANCE * expected.abs().max()
    return cut_graph.flops / max(graph.flops, 1)


NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


def sample_param(param, rng):
    """Repeat one array of noise, since drawing it would take most of the time."""
    if param.std:
        return np.resize(NOISE[rng.integers(1000) :][: param.size] * np.float32(param.std), param.shape)
    return np.full(param.shape, param.fill, np.float32)


def test_cut_equals_masked_for_every_layer_type(case, monkeypatch):
    assert_cut_equals_masked(case, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("directory", ["cfgs/alexeyab", "cfgs/third-party", "models"])
def test_cut_equals_masked_for_stock_cfgs(shared, directory, monkeypatch, subtests, pytestconfig):
    """Every eighth cfg; with `--all-cfgs`, every one."""
    paths = [path for path in sorted((shared / directory).rglob("*.cfg")) if is_trainable(path)]
    assert len(paths) >= 10
    for path in paths[:: 1 if pytestconfig.getoption("all_cfgs") else 8]:
        with subtests.test(path.name):
            assert assert_cut_equals_masked(path, monkeypatch) < (1 if "xnor" in path.name else 0.9)


def is_trainable(path):
    try:
        read_cfg(path).check_trainable()
    except DarknetError:
        return False
    return True


def test_the_shortcuts_of_a_yolov3_stage_share_their_channels(root):
    graph = read_cfg(root / "cfg/yolov3.cfg")
    ties = trace_channels(graph)
    assert all(np.array_equal(ties.ids[12], ties.ids[index]) for index in range(14, 37, 3))
    # 75 convolutions, less 3 that feed a head and 23 that a shortcut ties to an earlier one
    assert len(ties.groups) == 75 - 3 - 23
    assert not np.isin(np.concatenate([ties.ids[index] for index in graph.outputs]), np.hstack(ties.groups)).any()


def test_the_slices_of_a_route_form_one_group(get_model_files):
    ties = trace_channels(read_cfg(get_model_files("yolov4-tiny")[0]))
    assert sorted(group.shape for group in ties.groups if len(group) > 1) == [(2, 32), (2, 64), (2, 128)]


def test_a_layer_type_whose_channels_cannot_be_followed_stays_whole():
    convolution = "[convolutional]\nfilters=8\n"
    graph = parse_cfg(f"[net]\nwidth=4\nheight=4\nchannels=3\n{convolution * 2}[reorg]\nstride=2\n{convolution}")
    ties = trace_channels(graph)
    assert [group.tolist() for group in ties.groups] == [[ties.ids[0].tolist()]]
