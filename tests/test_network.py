"""Every case through shapes, the weights file and the backward pass."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from darknet_py import load, read_cfg
from darknet_py.graph import parse_cfg
from darknet_py.layers.base import LossContext
from darknet_py.network import Network
from darknet_py.weights.init import generate_random_weights, initialize_weights


def create_images(graph, count=2):
    return torch.rand(count, *graph.input, generator=torch.Generator().manual_seed(0))


def test_layers_have_the_shapes_that_they_declare(case):
    graph = read_cfg(case)
    outputs = Network(graph, generate_random_weights(graph)).trace_layers(create_images(graph))
    assert [output.shape[1:] for output in outputs] == [layer.shape for layer in graph.layers]


def test_weights_round_trip_through_the_network(case, write_random_model, tmp_path):
    model = load(*(files := write_random_model(case)))
    model.network.to(memory_format=torch.channels_last)
    model.save_weights(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == files[1].read_bytes()


def test_every_parameter_gets_a_gradient(case):
    graph = read_cfg(case)
    network = Network(graph, generate_random_weights(graph))
    sum(output.square().sum() for output in network(create_images(graph))).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_the_network_trains_with_adam_and_pickles(root):
    graph = read_cfg(root / "tests/cases/yolov3.cfg")
    network = pickle.loads(pickle.dumps(Network(graph, initialize_weights(graph))))
    optimizer, losses = torch.optim.Adam(network.parameters(), 0.02), []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(sum(output.square().mean() for output in network(create_images(graph))))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3


def test_rolling_statistics_move_one_percent_towards_the_minibatchs():
    graph = parse_cfg("[net]\nwidth=4\nheight=4\nchannels=1\n[batchnorm]")
    network, x = Network(graph, initialize_weights(graph)), create_images(graph)
    network(x)
    statistics = network.get_layer_weights()[0]
    np.testing.assert_allclose(statistics["rolling_mean"], 0.01 * x.mean(), rtol=1e-5)
    np.testing.assert_allclose(statistics["rolling_variance"], 0.99 + 0.01 * x.var(), rtol=1e-5)


def test_dropout_drops_in_training_only():
    graph = parse_cfg("[net]\nwidth=64\nheight=64\nchannels=1\n[dropout]\nprobability=.2")
    network, x = Network(graph, {}), torch.ones(1, *graph.input)
    (dropped,) = network(x)
    assert dropped.unique().tolist() == [0, 1.25]
    assert dropped.mean() == pytest.approx(1, abs=0.05)  # six standard deviations
    assert network.eval()(x)[0].equal(x)


def test_the_ignore_mask_considers_every_target(root):
    (head,) = read_cfg(root / "tests/cases/grey.cfg").heads
    head = replace(head, mask=(0,), boxes_per_cell=1, anchors=((8, 8), (9, 9)))
    # Zeros predict the anchor, 8 pixels wide, in the middle of each cell. Every truth belongs to the other.
    far, near = [0.875, 0.875, 9 / 32, 9 / 32, 0], [0.125, 0.125, 9 / 32, 9 / 32, 0]
    delta, _ = head.compute_delta(
        torch.zeros(1, 8, 4, 4), torch.tensor([[far] * 500 + [near]]), LossContext((32, 32), 1)
    )
    assert delta[0, 4].flatten().tolist() == [0] + [-0.5] * 14 + [0]


def test_fx_traces_every_case(case):
    graph = read_cfg(case)
    network = Network(graph, generate_random_weights(graph)).eval()
    traced = torch.fx.symbolic_trace(network)
    for actual, expected in zip(traced(create_images(graph, 3)), network(create_images(graph, 3)), strict=True):
        assert actual.equal(expected)


def test_standard_torch_modules_hold_the_parameters_and_are_called(root):
    graph = read_cfg(root / "tests/cases/connected.cfg")
    network, called = Network(graph, generate_random_weights(graph)), []
    modules = [module for module in network.modules() if type(module) in (nn.Conv2d, nn.BatchNorm2d, nn.Linear)]
    for module in modules:
        module.register_forward_hook(lambda module, *_: called.append(module))
    network(create_images(graph))
    assert called == modules and len({type(module) for module in called}) == 3
    assert {id(parameter) for module in modules for parameter in module.parameters()} == set(
        map(id, network.parameters())
    )


def test_darknets_names_read_and_replace_torchs_tensors():
    network = load("demo").network
    first, last = network.layers[0], network.layers[network.graph.outputs[-1]]
    assert first.weights is first.conv.weight and first.rolling_variance is first.norm.running_var
    assert first.biases is first.norm.bias and last.biases is last.conv.bias and not hasattr(last, "scales")
    first.scales = nn.Parameter(torch.full_like(first.scales, 3))
    assert first.norm.weight.eq(3).all() and (network.get_layer_weights()[0]["scales"] == 3).all()


def test_sync_batch_norm_replaces_batch_norm(case):
    graph = read_cfg(case)
    network = Network(graph, generate_random_weights(graph)).eval()
    expected, count = network(create_images(graph)), sum(type(module) is nn.BatchNorm2d for module in network.modules())
    network = nn.SyncBatchNorm.convert_sync_batchnorm(network)
    assert sum(type(module) is nn.SyncBatchNorm for module in network.modules()) == count
    assert all(actual.equal(reference) for actual, reference in zip(network(create_images(graph)), expected))
    np.testing.assert_equal(network.get_layer_weights(), generate_random_weights(graph))


@pytest.mark.parametrize("name", ["yolov3", "convolutional-fork", "xnor"])
def test_a_pruned_network_saves_and_predicts_what_it_computes(name, write_random_model, tmp_path):
    cfg, weights = write_random_model(name)
    model = load(cfg, weights)
    network, x = model.network, create_images(model.graph)
    model.predict(x)
    convolutions = [module for module in network.modules() if isinstance(module, nn.Conv2d)]
    for convolution in convolutions:
        prune.l1_unstructured(convolution, "weight", 0.5)
    sum(output.square().mean() for output in network(x)).backward()
    torch.optim.SGD(network.parameters(), 1e-3).step()  # which leaves each module's `weight` behind
    model.save_weights(tmp_path / "pruned.weights")
    saved = load(cfg, tmp_path / "pruned.weights")
    assert (saved.get_layer_weights()[0]["weights"] == 0).mean() == pytest.approx(0.5, abs=0.02)
    torch.testing.assert_close(model.predict(x), expected := network(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(saved.network(x), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_torch_compile_takes_the_network_as_one_graph(root):
    graph = read_cfg(root / "tests/cases/yolov3.cfg")
    reference, compiled = (Network(graph, generate_random_weights(graph)) for _ in range(2))
    for network in (reference, torch.compile(compiled, fullgraph=True, backend="aot_eager")):
        sum(output.square().mean() for output in network(create_images(graph))).backward()
    torch.testing.assert_close(compiled.state_dict(), reference.state_dict())
    torch.testing.assert_close(compiled.layers[0].weights.grad, reference.layers[0].weights.grad)


@pytest.mark.parametrize(
    "keys",
    [
        "width=1 height=7 channels=1 [convolutional] size=3 pad=1 stride_x=2 stride_y=1",
        "width=2 height=12 channels=16 [convolutional] size=3 pad=1 stride_x=3 stride_y=2",
        "width=12 height=12 channels=3 [convolutional] size=1 stride=2",
    ],
)
def test_strides_that_onednn_gets_wrong_never_reach_it(keys):
    """Only some CPUs show its wrong values, and its overrun may crash much later, so look at the stride."""
    graph = parse_cfg("\n".join(f"[net] {keys} filters=17 activation=linear".split()))
    network, x = Network(graph, generate_random_weights(graph)), create_images(graph)
    (output,) = network(x.contiguous(memory_format=torch.channels_last))
    assert network.layers[0].conv.stride == (1, 1)
    module, (layer,) = network.layers[0], graph.layers
    exact = torch.conv2d(x.double(), module.weights.double(), module.biases.double(), layer.stride, layer.padding)
    torch.testing.assert_close(output, exact.float())
    gradients = (torch.autograd.grad(tensor.square().sum(), module.weights) for tensor in (output, exact))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_state_dict_with_darknets_names_loads(case):
    """Release 0.1.0 saved state dicts with these keys."""
    graph = read_cfg(case)
    layer_weights, network = generate_random_weights(graph, 1), Network(graph, generate_random_weights(graph, 0))
    network.load_state_dict(
        {f"layers.{i}.{name}": torch.tensor(array) for i in layer_weights for name, array in layer_weights[i].items()}
    )
    torch.testing.assert_close(network.get_layer_weights(), layer_weights, rtol=0, atol=0)
