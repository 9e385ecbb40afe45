"""Triton batch norm: results in Triton's interpreter, first-use validation, and compilation."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from darknet_py.backends.training_ops import TrainingOps
from darknet_py.backends.triton import ghost_norm
from darknet_py.backends.triton.autotune import Autotuner
from darknet_py.backends.triton.ghost_norm import ACTIVATIONS, GhostNorm, TritonTrainingOps
from darknet_py.graph import read_cfg
from darknet_py.network import Network
from darknet_py.training.fused import FusedNetwork, PassContext
from darknet_py.weights.init import generate_random_weights

TOLERANCE = 2e-6  # relative L2 against float64: float32 rounding


def generate_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def compute_max_error(normalize, shape, subdivisions, activation, pool=False, has_addend=False):
    """Return the maximum relative error of the output, statistics and gradients against torch in float64."""
    x = (generate_noise(*shape) * 3).round() + 2  # rounding makes ties within blocks
    tensors, results = (
        (x, generate_noise(shape[1]), generate_noise(1, shape[1])[0], generate_noise(1, 1, *shape)[0, 0]),
        [],
    )
    for function, dtype in ((normalize, torch.float32), (TrainingOps().normalize, torch.float64)):
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors[: 4 if has_addend else 3]]
        y, batch_statistics = function(*inputs[:3], subdivisions, activation, pool, inputs[3] if has_addend else None)
        gradients = torch.autograd.grad(y, inputs, generate_noise(1, *y.shape)[0].to(dtype))
        results.append([y.detach(), *batch_statistics.unbind(1), *gradients])
    return max(float((actual - expected).norm() / expected.norm()) for actual, expected in zip(*results, strict=True))


@pytest.mark.parametrize(("pool", "has_addend"), [(True, False), (False, True)])
def test_fused_pool_or_shortcut_matches_torch_and_passes_validation(make_training_ops, pool, has_addend):
    training_ops = make_training_ops(2, 1)
    assert compute_max_error(training_ops.normalize, (4, 24, 14, 10), 2, "leaky", pool, has_addend) < TOLERANCE
    assert list(training_ops.choices.values()) == ["triton"]


def test_fused_network_gradients_match_reference(root):
    graph = read_cfg(root / "tests/cases/yolov3.cfg")
    network, reference = (Network(graph, generate_random_weights(graph)) for _ in range(2))
    fused = FusedNetwork(network, TritonTrainingOps(SimpleNamespace(read_cached_choice=lambda _: "triton")))
    x = generate_noise(4, *graph.input)
    for outputs in (fused(x, PassContext(2)), map(torch.cat, zip(*map(reference, x.chunk(2))))):
        sum((y * generate_noise(*y.shape)).sum() for y in outputs).backward()
    actual, expected = (
        torch.cat([parameter.grad.flatten() for parameter in n.parameters()]) for n in (network, reference)
    )
    assert (actual - expected).norm() < 1e-5 * expected.norm()
    assert len({(key.pool, key.has_addend) for key in fused.operations.choices}) == 3


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_matches_torch(activation):
    assert compute_max_error(GhostNorm.apply, (4, 24, 5, 7), 2, activation) < TOLERANCE


@pytest.mark.parametrize(("shape", "subdivisions"), [((6, 130, 5, 4), 3), ((1, 3, 40, 30), 1), ((16, 1, 1, 1), 2)])
def test_ragged_tiles_and_long_spans_match_torch(shape, subdivisions, monkeypatch):
    monkeypatch.setattr(ghost_norm, "_TARGET_PROGRAM_COUNT", 12 if subdivisions == 3 else 2)
    assert compute_max_error(GhostNorm.apply, shape, subdivisions, "leaky") < TOLERANCE


def test_variance_is_accurate_with_a_large_mean():
    x = generate_noise(2, 16, 9, 9) + 1000
    variance = GhostNorm.apply(x, torch.ones(16), torch.zeros(16), 1, "linear", False, None)[1][0, 1]
    torch.testing.assert_close(variance.double(), x.double().var((0, 2, 3)), rtol=1e-5, atol=0)


@pytest.fixture
def make_training_ops(monkeypatch, tmp_path):
    """Return a factory of untuned ops, taking the mocked (torch seconds, kernel seconds)."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(ghost_norm, "_PROBE_VALUES", 0)

    def make(*seconds):
        times = iter(seconds)
        return TritonTrainingOps(Autotuner("a card", lambda work: next(times)))

    return make


@pytest.mark.parametrize(("seconds", "choice"), [((2, 1), "triton"), ((1, 2), "torch")])
def test_kernel_is_selected_only_if_faster_and_tuned_once(make_training_ops, seconds, choice):
    for training_ops in (make_training_ops(*seconds), make_training_ops()):
        assert compute_max_error(training_ops.normalize, (4, 4, 3, 3), 2, "mish") < TOLERANCE
        assert list(training_ops.choices.values()) == [choice]


@pytest.mark.parametrize("job", ["MOMENTS", "OUTPUT", "SUMS", "GRADIENT"])
def test_incorrect_kernel_is_rejected(make_training_ops, job, monkeypatch, caplog):
    launch, training_ops = ghost_norm._launch_kernel, make_training_ops(2, 1)

    def launch_with_error(*arguments, **tensors):
        result = launch(*arguments, **tensors)
        if arguments[3] is getattr(ghost_norm, job):
            result[-1] *= 1.01
        return result

    monkeypatch.setattr(ghost_norm, "_launch_kernel", launch_with_error)
    assert compute_max_error(training_ops.normalize, (4, 4, 3, 3), 2, "leaky") < TOLERANCE
    assert list(training_ops.choices.values()) == ["torch"]
    assert caplog.text.count("wrong results") == 1


COMPILE_SCRIPT = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from darknet_py.backends.triton.ghost_norm import ghost_norm_kernel, compute_tile_shape

cards = [(80, "bf16", "leaky", 32), (86, "fp16", "mish", 1024), (90, "fp32", "swish", 3)]
for capability, kind, activation, channels in cards:
    for job in range(4):
        types = dict.fromkeys(ghost_norm_kernel.arg_names[:8], "*fp32") | {"x": f"*{kind}", "other": f"*{kind}"}
        types |= {"out": f"*{kind}" if job % 2 else "*fp32"} | dict.fromkeys(ghost_norm_kernel.arg_names[8:12], "i32")
        pool = 2 if job and activation == "leaky" else 1
        constants = dict(zip(ghost_norm_kernel.arg_names[12:], (job, activation, pool, *compute_tile_shape(channels))))
        source = ASTSource(ghost_norm_kernel, types | dict.fromkeys(constants, "constexpr"), constants)
        print(triton.compile(source, target=GPUTarget("cuda", capability, 32)).metadata.shared)
"""


@pytest.mark.slow
def test_kernel_compiles_for_three_gpu_generations(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", COMPILE_SCRIPT], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    shared = [int(line) for line in run.stdout.split()]
    assert len(shared) == 12 and max(shared) <= 99 * 1024  # the shared memory limit of compute capability 8.6
