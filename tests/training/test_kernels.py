"""The training kernels against torch's own operations in float64."""

import pytest
import torch
from torch.nn import functional as F

from darknet_py.backends.llvm import target as machine
from darknet_py.backends.llvm.training import ops as trainable
from darknet_py.backends.llvm.training import winograd
from darknet_py.backends.llvm.training.batch_norm import BatchNormKernels
from darknet_py.network import Network
from darknet_py.training.fused import FusedNetwork, PassContext
from darknet_py.weights.init import generate_random_weights

pytestmark = pytest.mark.skipif(not machine.detect_host(), reason="this CPU gets no compiled kernels")
TOLERANCE = 1e-5  # relative L2: float32 rounding, which Winograd's transforms magnify about tenfold
TARGETS = pytest.mark.parametrize("target", [machine.detect_host(), machine.AVX2], ids=["host", "AVX2"])


def compute_relative_error(actual, reference):
    return float((actual.double() - reference).norm() / reference.norm())


def generate_random_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@TARGETS
@pytest.mark.parametrize(
    ("batch_size", "channels", "filters", "height", "width"),
    [(3, 16, 48, 61, 67), (1, 16, 48, 1, 2), (5, 320, 192, 21, 19)],
    ids=["large map", "smaller than a tile", "several chunks of tiles and filters"],
)
def test_winograd_gives_the_convolution_and_both_gradients(target, batch_size, channels, filters, height, width):
    x, weights = (
        generate_random_tensor(batch_size, channels, height, width),
        generate_random_tensor(filters, channels, 3, 3),
    )
    gradient = generate_random_tensor(batch_size, filters, height, width)
    reference = [tensor.double().requires_grad_() for tensor in (x, weights)]
    y = F.conv2d(*reference, padding=1)
    y.backward(gradient.double())
    assert compute_relative_error(winograd.convolve(x, weights, target), y.detach()) < TOLERANCE
    assert (
        compute_relative_error(winograd.compute_input_gradient(gradient, weights, target), reference[0].grad)
        < TOLERANCE
    )
    assert compute_relative_error(winograd.compute_weight_gradient(gradient, x, target), reference[1].grad) < TOLERANCE


@TARGETS
@pytest.mark.parametrize(("channels", "slope", "pool"), [(32, 0.1, 2), (24, 0.0, 1), (4, 1.0, 1)])
def test_fused_normalization_matches_batch_norm_activation_and_pool(target, channels, slope, pool):
    x = (generate_random_tensor(3, channels, 30, 34) * 3).round() + 2  # rounding makes ties within windows
    gradient = generate_random_tensor(3, channels, 30 // pool, 34 // pool)
    actual = [
        tensor.requires_grad_()
        for tensor in (x, generate_random_tensor(channels), generate_random_tensor(1, channels)[0])
    ]
    reference = [tensor.detach().double().requires_grad_() for tensor in actual]
    reference_statistics = [torch.zeros(channels).double() for _ in range(2)]
    y, batch_statistics = trainable._BatchNormFunction.apply(*actual, BatchNormKernels(channels, slope, pool, target))
    normalized = F.batch_norm(reference[0], *reference_statistics, *reference[1:], True, 1)
    expected = F.max_pool2d(F.leaky_relu(normalized, slope), pool)
    y.backward(gradient)
    expected.backward(gradient.double())
    assert compute_relative_error(y.detach(), expected.detach()) < TOLERANCE
    assert max(compute_relative_error(a.grad, b.grad) for a, b in zip(actual, reference)) < TOLERANCE
    assert max(map(compute_relative_error, batch_statistics, reference_statistics)) < TOLERANCE


def test_variance_is_accurate_with_a_large_mean():
    x = (generate_random_tensor(2, 16, 90, 90) + 1000).contiguous(memory_format=torch.channels_last)
    _, variance = BatchNormKernels(16, 1.0, 1, machine.detect_host()).compute_moments(x)
    assert compute_relative_error(variance, x.double().var((0, 2, 3), correction=0)) < TOLERANCE


@pytest.mark.parametrize("name", ["yolov3", "maxpool", "convolutional-fork", "shortcut"])
def test_compiled_kernel_gradients_match_reference_network(name, load_case_graph, monkeypatch):
    for limit in ("MIN_NORM_FLOATS", "MIN_WINOGRAD_FLOPS", "MIN_WINOGRAD_PIXELS"):
        monkeypatch.setattr(trainable, limit, 0)
    graph = load_case_graph(name)
    compiled_network, reference_network = (Network(graph, generate_random_weights(graph)) for _ in range(2))
    x, operations = generate_random_tensor(2, *graph.input), trainable.CompiledTrainingOps(machine.detect_host())
    for outputs in (FusedNetwork(compiled_network, operations)(x, PassContext()), reference_network(x)):
        sum((y * generate_random_tensor(*y.shape)).sum() for y in outputs).backward()
    actual, reference = (
        torch.cat([p.grad.flatten() for p in n.parameters()]) for n in (compiled_network, reference_network)
    )
    assert 0 < compute_relative_error(actual, reference.double()) < TOLERANCE  # 0 would mean that no kernel ran
