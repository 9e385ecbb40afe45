"""Every cfg in tests/cases, and random graphs, against a live C Darknet: inference and a training step."""

import random
import shutil

import pytest
import torch
from limits import assert_parity
from recorded_cases import CASES, is_case_supported

from darknet_py import DarknetError, compare
from darknet_py.graph import parse_cfg, read_cfg
from darknet_py.network import Network
from darknet_py.weights.init import generate_random_weights
from darknet_py.weights.io import WeightsHeader, read_weights, write_weights

FORKS = ("pjreddie", "alexeyab")


@pytest.mark.parametrize(
    ("fork", "name"), [(fork, case.stem) for fork in FORKS for case in CASES if is_case_supported(fork, case)]
)
def test_case_runs_and_trains_as_in_c(fork, name, request, root, tmp_path):
    cfg = root / f"tests/cases/{name}.cfg"
    if not read_cfg(cfg).heads:  # a [cost] gives any network a delta
        cfg = shutil.copy(cfg, tmp_path / cfg.name)
        cfg.write_text(cfg.read_text() + "\n[cost]\n")
    assert not assert_parity(compare(cfg, lib=request.getfixturevalue(fork), dialect=fork, train=True)).ignored


@pytest.mark.parametrize("section", ["[batchnorm]", "[activation] activation=elu", "[upsample] stride=-2"])
def test_sections_without_a_case_for_each_fork_act_as_in_c(section, library, tmp_path):
    convolution = "[convolutional] filters=4 size=3 activation=tanh"
    cfg_text = f"[net] width=14 height=10 channels=3 {convolution} {section} {convolution} [cost]"
    (tmp_path / "my.cfg").write_text("\n".join(cfg_text.split()))
    assert_parity(compare(tmp_path / "my.cfg", lib=library, dialect=library.fork, train=True))


@pytest.mark.parametrize("key", ["stopbackward=1", "learning_rate=0.3"])
def test_a_layers_training_keys_act_as_in_c(key, library, root, tmp_path):
    sections = (root / "tests/cases/region.cfg").read_text().split("[convolutional]")
    sections[2] = f"\n{key}{sections[2]}"
    (tmp_path / "my.cfg").write_text("[convolutional]".join(sections))
    assert_parity(compare(tmp_path / "my.cfg", lib=library, dialect=library.fork, train=True))


@pytest.mark.parametrize("name", ["activations-fork", "shortcut-fork", "pool-fork", "convolutional-fork"])
def test_gradients_that_c_gets_wrong_match_finite_differences(name, root):
    graph = read_cfg(root / f"tests/cases/{name}.cfg")
    network = Network(graph, generate_random_weights(graph)).double().eval()
    x = torch.rand(1, *graph.input, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    tensors = dict(network.named_parameters())

    def run(*values):
        return torch.func.functional_call(network, dict(zip(tensors, values)), x)[0]

    assert torch.autograd.gradcheck(run, tuple(tensors.values()), fast_mode=True)


def generate_random_section(rng, layer_count, is_alexeyab):
    """Return a section that may or may not be valid after `layer_count` layers."""
    choose_source, choose = lambda: rng.choice([-rng.randint(1, layer_count), rng.randrange(layer_count)]), rng.choice
    activation = choose(
        ["leaky", "leaky", "linear", "relu", "logistic", "tanh", "elu", *["mish", "swish"] * is_alexeyab]
    )
    window = f"size={choose([1, 1, 2, 3, 3, 5])} stride={choose([1, 1, 1, 2])}"
    padding = choose(["pad=1", "pad=1", "pad=0", "padding=1"])
    convolution = (
        f"[convolutional] filters={choose([3, 4, 8, 12, 16, 20])} {window} groups={choose([1, 1, 1, 2, 4])} "
        f"{padding} batch_normalize={choose([0, 1])} activation={activation}"
    )
    if not layer_count:
        return convolution
    sections = [
        *[convolution] * 5,
        f"[maxpool] {window} {choose(['', '', 'padding=0'])}",
        f"[route] layers={choose_source()}",
        f"[route] layers=-1,{choose_source()}",
        f"[shortcut] from={choose_source()} activation={choose(['linear', 'leaky'])}",
        f"[shortcut] from={choose_source()} activation=linear",
        f"[upsample] stride=2 scale={choose([1, 0.5])}",
        "[reorg] stride=2",
        "[dropout] probability=.3",
    ]
    if is_alexeyab:
        sections += [
            f"[route] layers={choose_source()} groups=2 group_id={choose([0, 1])}",
            f"[sam] from={choose_source()} activation=tanh",
            f"[convolutional] filters=8 size=3 pad=1 dilation=2 activation={activation}",
            "[reorg3d] stride=2",
        ]
    return choose(sections)


def generate_random_cfg(seed, fork):
    """Return the text of a valid cfg, built by rejection sampling of sections."""
    rng, is_alexeyab = random.Random(seed), fork == "alexeyab"
    width, height = rng.randint(8, 24), rng.choice([8, 12, 16, 17])
    cfg_text, layer_count = f"[net] width={width} height={height} channels={rng.choice([1, 3])} max_batches=9", 0
    length = rng.randint(4, 14)
    while layer_count < length:
        candidate_text = f"{cfg_text} {generate_random_section(rng, layer_count, is_alexeyab)}"
        try:
            layers = parse_cfg("\n".join(candidate_text.split()), dialect=fork).layers
        except DarknetError:
            continue
        input_sizes = {layers[index].shape[1:] for index in layers[-1].inputs if index >= 0}
        if 2 <= min(layers[-1].shape[1:]) <= 32 and (len(input_sizes) < 2 or not is_alexeyab):  # that fork would abort
            cfg_text, layer_count = candidate_text, layer_count + 1
    head = rng.choice(
        [
            "[convolutional] filters=14 activation=linear [yolo] classes=2 num=2 anchors=3,4,9,7",
            "[convolutional] filters=14 activation=linear [region] classes=2 num=2 anchors=1,1,3,2 softmax=1",
            "[convolutional] filters=6 activation=linear [avgpool] [softmax]",
            "[connected] output=5 activation=tanh [cost]",
        ]
    )
    return "\n".join(f"{cfg_text} {head}".split())


@pytest.mark.parametrize("seed", range(12))
def test_random_graph_shapes_weights_round_trip_and_parity(seed, library, tmp_path):
    cfg, weights = tmp_path / "random.cfg", tmp_path / "random.weights"
    cfg.write_text(generate_random_cfg(seed, library.fork))
    graph = read_cfg(cfg, library.fork)
    write_weights(
        weights, graph, generate_random_weights(graph, seed), WeightsHeader.from_dialect(graph.dialect, seen=seed)
    )
    stored = read_weights(weights, graph)
    write_weights(tmp_path / "again.weights", graph, stored.layer_weights, stored.header)
    assert (tmp_path / "again.weights").read_bytes() == weights.read_bytes()
    outputs = Network(graph, stored.layer_weights).eval().trace_layers(torch.zeros(2, *graph.input))
    assert [output.shape[1:] for output in outputs] == [layer.shape for layer in graph.layers]
    assert_parity(compare(cfg, weights, lib=library, dialect=library.fork, train=True, thresh=0.6))
