"""`fast` keeps float32 in the layers that exceed its error limit, and in no others."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from darknet_py.backends import onednn, select_backend
from darknet_py.backends.cuda import CudaBackend
from darknet_py.backends.llvm import activations, reference
from darknet_py.backends.llvm import target as cpu_target
from darknet_py.backends.precision_check import ERROR_LIMIT, exceeds_error_limit
from darknet_py.engine import Engine
from darknet_py.graph import parse_cfg
from darknet_py.inference.preprocess import ImageBatch, plan_resize
from darknet_py.network import Network
from darknet_py.weights.init import generate_random_weights

needs_kernels = pytest.mark.skipif(not cpu_target.detect_host(), reason="this CPU gets no compiled kernels")


def make_graph(width, height, *sections):
    return parse_cfg(f"[net]\nwidth={width}\nheight={height}\nchannels=3\n" + "".join(sections))


def format_section(name, **keys):
    return f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items())


def format_conv(size=3, activation="leaky", pad=1, **keys):
    return format_section("conv", filters=64, size=size, activation=activation, pad=pad, batch_normalize=1, **keys)


LAYERS = (
    format_conv(),
    format_conv(),
    format_conv(1),
    format_section("route", layers="-1,-2"),
    format_conv(),
    format_conv(1, "linear"),
)
GRAPH = make_graph(12, 12, *LAYERS)
BATCH = torch.rand(2, *GRAPH.input, generator=torch.Generator().manual_seed(0))


def make_unbalanced_weights(factor, channels=0):
    """Scale channels of layer 2, and divide the weights that read them. Leaky is homogeneous, so nothing changes."""
    layer_weights = generate_random_weights(GRAPH)
    for name in "scales", "biases":
        layer_weights[2][name][channels] *= factor
    layer_weights[4]["weights"][:, channels] /= factor
    return layer_weights


def make_cpu_backend(target=cpu_target.AVX2):
    backend = select_backend("cpu", "fast")
    backend.target = lambda: target
    return backend


def make_gpu_backend(uses_triton=False):
    return CudaBackend(
        precision="fast",
        dtype=torch.float16,
        uses_triton=uses_triton,
        pin_memory=False,
        capture=lambda: lambda work: work,
        seconds=lambda work: work.__class__.__name__ != "partial",
    )


def compute_error(outputs, batch=BATCH):
    with torch.no_grad():
        (expected,) = Network(GRAPH, generate_random_weights(GRAPH)).eval()(batch)
    return (torch.as_tensor(outputs[0]) - expected).norm() / expected.norm()


@needs_kernels
@pytest.mark.parametrize("factor", [1e3, 1e5])
def test_int16_is_dropped_where_one_channel_dominates(factor):
    runner = make_cpu_backend().compile(GRAPH, make_unbalanced_weights(factor), 2)
    assert compute_error(runner.runner(BATCH)) > ERROR_LIMIT
    assert compute_error(runner(BATCH)) < ERROR_LIMIT
    assert runner.name == "compiled AVX2 kernels in int16, with float32 in layers 4" and runner.runner.batch == 2


@needs_kernels
def test_the_engine_checks_the_first_image_after_an_explicit_compile():
    engine = Engine(GRAPH, make_unbalanced_weights(1e3), make_cpu_backend())
    engine.compile()
    image = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    images = ImageBatch([plan_resize(image, GRAPH.input, "stretch")])
    assert compute_error(engine.run_batch(images), images.to_tensor(BATCH.device)) < ERROR_LIMIT
    assert engine.describe().endswith("float32 in layers 4")


def test_only_the_first_image_and_the_first_varied_image_are_checked(monkeypatch):
    runner, checked_images = make_gpu_backend().build_eager_runner(GRAPH, generate_random_weights(GRAPH)), []
    monkeypatch.setattr(runner.runner, "find_inexact_layers", lambda image: checked_images.append(image) or set())
    for batch in 0 * BATCH, 0 * BATCH, torch.cat((0 * BATCH, BATCH)), BATCH:
        runner(batch)
    torch.testing.assert_close(checked_images, [0 * BATCH[:1], BATCH[:1]])


@needs_kernels
@pytest.mark.parametrize("activation", [*activations.ACTIVATIONS, "tanh"])
def test_the_numpy_reference_agrees_with_each_type_of_int16_kernel(activation):
    layers = [
        format_conv(),
        format_conv(3, activation),
        format_section("shortcut", **{"from": -2}),
        format_conv(1, activation),
    ]
    layers += [
        format_conv(3, activation),
        format_section("maxpool", size=2, stride=2),
        format_conv(stride_x=2, stride_y=1),
    ]
    graph = make_graph(24, 20, *layers)
    runner = make_cpu_backend().compile(graph, generate_random_weights(graph), 1)
    runner(torch.rand(1, *graph.input, generator=torch.Generator().manual_seed(0)))
    assert {step.fused_op.layer.index for step in runner.runner.single_schedule.steps if "int16" in step.method} == {
        1,
        3,
        4,
        6,
    }
    assert not runner.float32_layers and set(reference._ACTIVATIONS) == set(activations.ACTIVATIONS)


@pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")  # Triton's interpreter, on the overflow
@pytest.mark.parametrize(
    ("path", "factor", "channels"),
    [
        ("eager", 1e6, 0),
        ("eager", 1e-8, slice(8)),
        ("cudnn", 1e6, 0),
        pytest.param("triton", 1e6, 0, marks=pytest.mark.slow),
    ],
)
def test_fp16_is_dropped_where_values_leave_its_range(path, factor, channels, monkeypatch):
    if path == "triton":
        from darknet_py.backends.triton import conv as triton_conv

        for dtype in triton_conv.TILES:
            monkeypatch.setitem(triton_conv.TILES, dtype, [triton_conv.TileConfig(128, 64, 32, 4, 3)])
    backend, layer_weights = make_gpu_backend(path == "triton"), make_unbalanced_weights(factor, channels)
    runner = (
        backend.build_eager_runner(GRAPH, layer_weights)
        if path == "eager"
        else backend.compile(GRAPH, layer_weights, 2)
    )
    assert not compute_error(runner.runner(BATCH)) < ERROR_LIMIT
    assert compute_error(runner(BATCH)) < ERROR_LIMIT
    assert {2, 3, 4} <= runner.float32_layers <= {1, 2, 3, 4} and ("Triton" in runner.name) == (path == "triton")


def test_bf16_is_dropped_where_a_sum_cancels(monkeypatch):
    monkeypatch.setattr(onednn, "is_available", lambda: False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    graph = make_graph(8, 8, format_conv(3, "linear"), format_conv(3, pad=0), format_conv(), format_conv())
    layer_weights = generate_random_weights(graph)
    layer_weights[0]["biases"] += 300
    layer_weights[1]["rolling_mean"] += 300 * layer_weights[1]["weights"].sum((1, 2, 3))
    runner = make_cpu_backend(replace(cpu_target.AVX2, amx=True)).compile(graph, layer_weights, 1)
    batch = BATCH[:, :, :8, :8]
    (actual,), (expected,) = runner(batch), Network(graph, layer_weights).eval()(batch)
    assert runner.name.endswith("in bf16, with float32 in layers 0, 1")
    assert (actual - expected).norm() < 2e-2 * expected.norm()


def test_a_large_channel_does_not_hide_the_error_of_the_others():
    expected = np.ones((10, 8)) * [1e6, *[1] * 7]
    assert exceeds_error_limit(expected + 0.1, expected) and not exceeds_error_limit(expected * 1.001, expected)
    assert exceeds_error_limit(expected * np.nan, expected)
