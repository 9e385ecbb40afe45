"""The eager and compiled paths against the reference network."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from darknet_py.backends import onednn, select_backend
from darknet_py.backends.base import Backend
from darknet_py.backends.llvm import plan
from darknet_py.backends.llvm import target as cpu_target
from darknet_py.backends.llvm.compiled import CompiledRunner
from darknet_py.backends.llvm.program import Kernel
from darknet_py.engine import Engine
from darknet_py.errors import DarknetError
from darknet_py.graph import parse_cfg, read_cfg
from darknet_py.inference.preprocess import ImageBatch, plan_resize
from darknet_py.network import Network
from darknet_py.weights.init import generate_random_weights

# Float32 rounding, in another order and through Winograd's transforms, is about 1e-6 on these short networks.
TOLERANCE = 1e-5
FAST_TOLERANCE = 5e-3  # int16 rows retain about 13 bits, of which the largest Winograd tiles lose 3
# The choices of CPUs with VNNI, and AVX-512's vectors, in code that any CPU with AVX2 can run.
VNNI_TARGET = replace(cpu_target.AVX2, vnni=True)
WIDE_TARGET = replace(VNNI_TARGET, name="16 lanes", lanes=16, registers=32)
needs_kernels = pytest.mark.skipif(not cpu_target.detect_host(), reason="this CPU gets no compiled kernels")
parametrize_targets = pytest.mark.parametrize(
    "target",
    [cpu_target.detect_host(), cpu_target.AVX2 if cpu_target.detect_host() != cpu_target.AVX2 else WIDE_TARGET],
    ids=["host", "other"],
)


def assert_matches_reference(build_runner, graph, image_count=2, tolerance=TOLERANCE):
    layer_weights = generate_random_weights(graph)
    batch = torch.rand(image_count, *graph.input, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        runner = build_runner(graph, layer_weights)
        first_outputs = runner(batch[:1])  # compiled kernels pack each layer's weights during this pass
        runner(torch.full_like(batch, float("nan")))  # stale buffer contents must not affect the next result
        assert all(map(torch.equal, runner(batch[:1]), first_outputs))
        for actual, expected in zip(runner(batch), Network(graph, layer_weights).eval()(batch), strict=True):
            assert actual.shape == expected.shape
            assert (actual - expected).norm() <= tolerance * expected.norm()
    return runner


def make_int16_builder(target):
    return partial(CompiledRunner, target=target, precision="fast")


def make_graph(width, height, channels, *sections):
    return parse_cfg(f"[net]\nwidth={width}\nheight={height}\nchannels={channels}\n" + "\n".join(sections))


def format_conv(filters, size=3, activation="leaky", **keys):
    keys = {"filters": filters, "size": size, "activation": activation, "pad": 1, "batch_normalize": 1} | keys
    return format_section("convolutional", **keys)


def format_section(name, **keys):
    return f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in keys.items())


def generate_random_graph(seed):
    """Generate a graph of randomly connected layers of mixed types and irregular sizes."""
    choose = random.Random(seed).choice
    input_shape, sections = (choose(range(9, 45)), choose(range(9, 45)), choose([1, 3, 3, 4, 7])), []
    while len(sections) < 9:
        channels = make_graph(*input_shape, *sections).layers[-1].shape.channels if sections else input_shape[2]
        filters, offsets = choose([1, 4, 5, 8, 16, 19, 32, 48, 67, 80]), [choose(range(-4, 0)) for _ in range(2)]
        activation = choose(["leaky", "leaky", "linear", "mish", "swish", "relu", "relu6", "tanh"])
        choices = [
            [format_conv(filters, choose([1, 3, 3]), activation)],
            [format_conv(filters, 3, activation, stride_x=choose([1, 2]), stride_y=choose([1, 2]), pad=choose([0, 1]))],
            [format_conv(filters, choose([1, 2, 5]), activation, stride=choose([1, 2, 3]), pad=choose([0, 1]))],
            [format_conv(filters, dilation=2), format_conv(choose([8, 32, 96]), groups=choose([2, 4]))],
            [format_conv(channels, choose([3, 5]), activation, groups=channels, stride=choose([1, 2]))],
            [format_conv(channels, choose([1, 3]), activation), format_section("shortcut", **{"from": -2})],
            [format_conv(filters, choose([1, 3]), activation), format_section("maxpool", size=2, stride=2)],
            [format_section("shortcut", activation=activation, **{"from": offsets[0]})],
            [format_section("maxpool", size=choose([2, 3, 5]), stride=choose([1, 2]))],
            [format_section("route", layers=f"-1,{offsets[0]}")],
            [format_section("route", layers=f"{offsets[0]},-1,{offsets[1]}", groups=choose([1, 1, 2]))],
            [format_section("route", layers=-1, groups=2, group_id=1)],
            [
                format_section("avgpool"),
                format_conv(channels, 1, "logistic"),
                format_section("scale_channels", **{"from": -3}),
            ],
            [format_conv(channels, 1, "logistic"), format_section("sam", **{"from": -2})],
            [format_section("upsample", stride=2), format_section("dropout")],
        ]
        try:
            make_graph(*input_shape, *sections, *(added := choose(choices)))
        except DarknetError:  # these layers' shapes are incompatible with the previous ones
            continue
        sections += added
    return make_graph(*input_shape, *sections)


def test_the_eager_path_agrees_on_every_section(case):
    assert_matches_reference(select_backend("cpu").build_eager_runner, read_cfg(case))


def test_the_path_without_onednn_agrees(case, monkeypatch):
    monkeypatch.setattr(onednn, "is_available", lambda: False)
    assert assert_matches_reference(select_backend("cpu").build_eager_runner, read_cfg(case)).name == "torch"


@pytest.mark.parametrize("operator", ["_convolution_pointwise", "_reorder_convolution_weight"])
@pytest.mark.parametrize("replacement", [None, torch.ops.aten.relu], ids=["removed", "other arguments"])
def test_a_changed_private_operator_selects_torchs_convolution(operator, replacement, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, operator, replacement)
    monkeypatch.setattr(onednn, "_probe_operators", onednn._probe_operators.__wrapped__)
    assert assert_matches_reference(select_backend("cpu").build_eager_runner, generate_random_graph(0)).name == "torch"


@needs_kernels
def test_kernels_agree_on_every_section(case):
    assert_matches_reference(lambda *model: CompiledRunner(*model, cpu_target.detect_host()), read_cfg(case))


@needs_kernels
@parametrize_targets
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 36))])
def test_random_networks_agree(seed, target):
    assert_matches_reference(select_backend("cpu").build_eager_runner, generate_random_graph(seed))
    assert_matches_reference(lambda *model: CompiledRunner(*model, target), generate_random_graph(seed))


@pytest.mark.parametrize("seed", range(4))
def test_random_networks_pass_the_precision_check_in_fp16(seed):
    runner = Backend(precision="fast", dtype=torch.float16).build_eager_runner(
        graph := generate_random_graph(seed), generate_random_weights(graph)
    )
    runner(torch.rand(1, *graph.input, generator=torch.Generator().manual_seed(0)))
    assert not runner.float32_layers


@needs_kernels
@parametrize_targets
def test_winograd_matches_reference_on_large_and_deep_feature_maps(target):
    residual = format_section("shortcut", **{"from": -2})
    layers = [
        format_conv(32),
        format_conv(32, activation="mish"),
        residual,
        format_conv(70, stride=2),
        format_conv(130),
    ]
    layers += [
        format_section("maxpool", size=2, stride=2),
        format_section("maxpool", size=3, stride=3),
        format_conv(400),
        format_conv(400),
    ]
    runner = assert_matches_reference(
        lambda *model: CompiledRunner(*model, target), make_graph(196, 172, 3, *layers, residual), image_count=1
    )
    assert {
        step.method.split()[0] for step in runner.single_schedule.steps if step.fused_op.layer.index in (1, 3, 4, 8)
    } == {"winograd"}


@needs_kernels
@parametrize_targets
def test_the_layers_of_stock_classifiers_match_the_reference_without_torch_steps(target):
    layers = [format_section("crop", crop_width=12, crop_height=12), format_conv(16, activation="ramp")]
    for filters, stride in (48, 2), (24, 1), (32, 3):  # a shortcut from a thinner, a wider and a larger layer
        layers += [
            format_conv(48 if filters == 24 else 16, 1),
            format_conv(filters, stride=stride),
            format_section("shortcut", **{"from": -2}),
        ]
    layers += [format_section("connected", output=20, activation="relu", batch_normalize=1)]
    layers += [format_section("connected", output=7, activation="linear"), format_section("avgpool")]
    runner = assert_matches_reference(lambda *model: CompiledRunner(*model, target), make_graph(14, 14, 3, *layers))
    assert "torch" not in {step.method for step in runner.single_schedule.steps}


@needs_kernels
def test_vector_aligned_routes_need_no_copy():
    layers = (
        format_conv(32),
        format_section("route", layers=-1, groups=2, group_id=1),
        format_conv(16),
        format_conv(16, 1),
    )
    graph = make_graph(
        10,
        10,
        3,
        *layers,
        format_section("route", layers="-1,-2"),
        format_section("route", layers="0,-1"),
        format_conv(8, 1),
    )
    runner = assert_matches_reference(lambda *model: CompiledRunner(*model, cpu_target.detect_host()), graph)
    assert not {"copy", "torch"} & {step.method for step in runner.single_schedule.steps}


@needs_kernels
@pytest.mark.parametrize("precision", ["fp32", "fast"])
def test_packed_weights_stay_within_budget(precision, monkeypatch):
    graph = make_graph(48, 48, 64, format_conv(64), format_conv(64))

    def compute_packed_bytes():
        layers = plan.KernelPlan(graph, {}, cpu_target.AVX2, 2, precision).packed.values()
        return 4 * sum(packed.method.packed_size for packed in layers)

    budget = compute_packed_bytes() * 2 // 3
    monkeypatch.setitem(plan.MAX_PACKED_BYTES, precision, budget)
    assert compute_packed_bytes() <= budget


@needs_kernels
@pytest.mark.parametrize("precision", ["fp32", "fast"])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 6))])
def test_output_is_bitwise_independent_of_batch_size_and_thread_count(seed, precision, monkeypatch):
    graph, target = generate_random_graph(100 + seed), WIDE_TARGET if seed % 2 else cpu_target.detect_host()
    layer_weights, batch = (
        generate_random_weights(graph),
        torch.rand(7, *graph.input, generator=torch.Generator().manual_seed(0)),
    )
    expected = CompiledRunner(graph, layer_weights, target, 1, precision)(batch)
    sample_uniform = random.Random(seed).random

    def should_batch(method):  # these layers are too small to be batched otherwise
        return str(method) != "depthwise" and method.conv.source.plane == 1 and sample_uniform() < 0.7

    monkeypatch.setattr(plan, "should_batch", should_batch)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: 32)
        runner = CompiledRunner(graph, layer_weights, target, 3, precision)
    runner(torch.full_like(batch, float("nan")))
    for actual, reference in zip(runner(batch), expected, strict=True):
        assert torch.equal(actual, reference)


@needs_kernels
def test_layers_with_large_weights_run_batched():
    graph = make_graph(
        8, 6, 3, format_conv(192), format_conv(192), format_section("connected", output=512), format_section("softmax")
    )
    layer_weights, random_pixels = generate_random_weights(graph), np.random.default_rng(0).integers
    source_images = [random_pixels(0, 256, (9 + 3 * i, 20, 3), np.uint8) for i in range(3)]
    images = ImageBatch([plan_resize(image, graph.input, "letterbox") for image in source_images])
    runner = CompiledRunner(graph, layer_weights, cpu_target.detect_host())
    assert runner.add_batch_size(2)
    assert {step.fused_op.layer.index for step in runner.plan.build_steps(2) if step.batched} == {1, 2}
    with torch.no_grad():
        expected = Network(graph, layer_weights).eval()(images.to_tensor(runner.device))
    torch.testing.assert_close(list(map(torch.from_numpy, runner.run_images(images))), expected, rtol=1e-4, atol=1e-5)


@needs_kernels
@pytest.mark.parametrize("precision", ["fp32", "fast"])
def test_every_layer_of_yolov3_has_a_task_for_each_of_32_threads(root, precision, monkeypatch):
    monkeypatch.setattr(plan, "_build_kernels", lambda method: [Kernel("", method.task_count)])
    graph = read_cfg(root / "cfg/yolov3.cfg").resized(416, 416)
    for target in cpu_target.AVX2, WIDE_TARGET:
        assert (
            min(step.operation.task_count for step in plan.KernelPlan(graph, {}, target, 32, precision).build_steps(1))
            >= 32
        )


@needs_kernels
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 12))])
def test_random_networks_agree_in_int16(seed):
    assert_matches_reference(
        make_int16_builder(WIDE_TARGET if seed % 2 else VNNI_TARGET),
        generate_random_graph(seed),
        tolerance=FAST_TOLERANCE,
    )


@pytest.fixture(scope="module", params=[cpu_target.detect_host(), WIDE_TARGET], ids=["host", "16 lanes"])
def int16_runner_and_reference(request):
    """A runner with each type of int16 layer and irregular channel counts, and its reference network."""
    residual = format_section("shortcut", **{"from": -2})
    layers = [
        format_conv(75),
        format_conv(75),
        residual,
        format_conv(88, stride=2),
        format_conv(250, 1),
        format_conv(250, 1, "mish"),
        residual,
    ]
    graph = make_graph(
        52, 44, 3, *layers, format_conv(90), format_section("maxpool", size=2, stride=2), format_conv(45, 1, "linear")
    )
    runner = assert_matches_reference(
        make_int16_builder(request.param if request.param.int16 else cpu_target.AVX2), graph, 1, FAST_TOLERANCE
    )
    assert all("int16" in step.method for step in runner.single_schedule.steps if step.fused_op.layer.index > 0)
    return runner, Network(graph, generate_random_weights(graph)).eval().requires_grad_(False)


@needs_kernels
def test_extreme_images_agree_in_int16(int16_runner_and_reference):
    runner, network = int16_runner_and_reference
    noise = torch.rand(1, 3, 44, 52, generator=torch.Generator().manual_seed(0))
    impulse = torch.zeros_like(noise)
    impulse[0, 1, 20, 20] = 1e6
    for image in 0 * noise, 0 * noise + 1, noise.round(), noise * 1e12, noise * 1e-30, impulse:
        (actual,), (expected,) = runner(image), network(image)
        assert (actual - expected).norm() <= FAST_TOLERANCE * expected.norm()


@needs_kernels
@pytest.mark.parametrize("value", ["nan", "inf", "3e38"])
def test_non_finite_values_propagate_in_int16(int16_runner_and_reference, value):
    image = torch.full((1, 3, 44, 52), 0.5)
    image[0, :, 20:24, 20:24] = float(value)
    assert not int16_runner_and_reference[0](image)[0].isfinite().all()


@needs_kernels
def test_int16_sums_do_not_overflow_for_parallel_inputs_and_weights():
    channels, graph = 4099, make_graph(3, 1, 4099, format_conv(3, 1, "linear", batch_normalize=0))
    rows = np.stack([np.ones(channels, "f4"), -np.ones(channels, "f4"), np.eye(1, channels, dtype="f4")[0]])
    runner = make_int16_builder(VNNI_TARGET)(
        graph, {0: {"weights": rows[:, :, None, None], "biases": np.zeros(3, "f4")}}
    )
    assert runner.name.endswith("int16")
    (actual,) = runner(torch.from_numpy(rows.T.copy()).view(1, channels, 1, 3))
    np.testing.assert_allclose(actual.reshape(3, 3), rows @ rows.T, rtol=FAST_TOLERANCE)


@needs_kernels
def test_fast_uses_float32_where_int16_is_not_faster():
    graph = make_graph(8, 8, 64, format_conv(64, 1))
    assert (
        make_int16_builder(cpu_target.AVX2)(graph, generate_random_weights(graph)).name
        == "compiled AVX2 kernels in int16"
    )
    assert (
        assert_matches_reference(make_int16_builder(replace(cpu_target.AVX2, int16=False)), graph).name
        == "compiled AVX2 kernels"
    )


def test_fast_is_bf16_for_a_dense_network_on_a_cpu_with_amx(monkeypatch):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        monkeypatch.setattr(onednn, "is_available", lambda: False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    backend = select_backend("cpu", "fast")
    backend.target = lambda: replace(cpu_target.AVX2, amx=True)
    graph = make_graph(
        8, 8, 3, format_conv(64), format_conv(64), format_section("shortcut", **{"from": -2}), format_conv(64)
    )
    runner = assert_matches_reference(lambda *model: backend.compile(*model, 1), graph, tolerance=2e-2)  # 8 bits
    assert runner.name.endswith("in bf16") and not runner.float32_layers
    if cpu_target.detect_host():
        thin = make_graph(8, 8, 3, format_conv(8), format_conv(8, groups=8))
        assert backend.compile(thin, generate_random_weights(thin), 1).name.startswith("compiled")


@needs_kernels
@pytest.mark.parametrize("activation", ["mish", "swish", "logistic"])
def test_activations_follow_their_formulas_far_from_zero(activation):
    graph = make_graph(2001, 1, 1, format_conv(1, 1, activation, batch_normalize=0))
    engine = Engine(
        graph, {0: {"weights": np.ones((1, 1, 1, 1), "f4"), "biases": np.zeros(1, "f4")}}, select_backend("cpu")
    )
    engine.compile()
    x = torch.linspace(-8, 8, 2001).sinh()  # to ±1490
    exact = x.double()
    formulas = {
        "mish": exact * exact.exp().log1p().tanh(),
        "swish": exact * exact.sigmoid(),
        "logistic": exact.sigmoid(),
    }
    actual = engine(x.view(1, 1, 1, -1))[0].flatten()
    torch.testing.assert_close(actual.double(), formulas[activation], rtol=TOLERANCE, atol=1e-30)
