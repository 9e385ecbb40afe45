"""When the engine compiles, and that compiling does not change its results."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from darknet_py import engine as engine_module
from darknet_py.backends import select_backend
from darknet_py.backends.llvm import compiler
from darknet_py.backends.llvm import target as llvm_target
from darknet_py.backends.llvm.compiled import CompiledRunner
from darknet_py.backends.llvm.direct import DirectConv
from darknet_py.backends.packed_batch import PackedBatch
from darknet_py.engine import Engine
from darknet_py.errors import DarknetError
from darknet_py.graph import parse_cfg, read_cfg
from darknet_py.inference.preprocess import ImageBatch, PlannedImage, plan_resize
from darknet_py.network import Network
from darknet_py.utils.arrays import to_tensor
from darknet_py.weights.init import generate_random_weights

TOLERANCES = {"rtol": 1e-4, "atol": 1e-5}  # float32 rounding in another order
needs_kernels = pytest.mark.skipif(not llvm_target.detect_host(), reason="this CPU gets no compiled kernels")
TINY_CFG = "[net]\nwidth=20\nheight=14\nchannels={}\n[convolutional]\nfilters=4\nsize=3\npad=1\nactivation=linear"
FITTINGS = ["letterbox", "stretch", "crop", "square"]


@pytest.fixture
def engine(root):
    graph = read_cfg(root / "tests/cases/yolov3.cfg")
    return Engine(graph, generate_random_weights(graph), select_backend("cpu"))


def compute_reference_outputs(engine, batch):
    return Network(engine.graph, generate_random_weights(engine.graph)).eval().requires_grad_(False)(batch)


def build_tiny_engine(channels=3):
    graph = parse_cfg(TINY_CFG.format(channels))
    engine = Engine(graph, generate_random_weights(graph), select_backend("cpu"))
    engine.compile()
    return engine


def run_python(script, *argv, **environment):
    command = [sys.executable, "-c", script, *map(str, argv)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=100)


@needs_kernels
def test_the_first_image_runs_on_compiled_kernels(engine):
    batch = torch.rand(1, *engine.graph.input)
    description, first = engine.describe(), engine(batch)
    assert description.startswith("compiled") and engine.describe() == description
    engine.compile(batch=2)
    assert all(map(torch.equal, engine(batch), first))


@needs_kernels
@pytest.mark.parametrize("capacity", [1, 4])
def test_varying_sizes_do_not_compile_without_end(capacity, monkeypatch):
    graph, backend, sizes = parse_cfg(TINY_CFG.format(3)), select_backend("cpu"), []
    backend.max_compiled_sizes, compile_runner = capacity, backend.compile
    backend.compile = lambda graph, *others: sizes.append(graph.input_size) or compile_runner(graph, *others)
    engine = Engine(graph, generate_random_weights(graph), backend)
    for width in [20, 21] * 4 + [*range(22, 30)] * 2:
        batch = torch.rand(1, 3, 14, width)
        torch.testing.assert_close(engine(batch), compute_reference_outputs(engine, batch), **TOLERANCES)
    assert [width for width, _ in sizes] == ([20, 21, 20, 21] if capacity == 1 else [20, 21, 22, 23])
    monkeypatch.setattr(engine_module, "_SECONDS_PER_LAYER", 1000)  # a size with enough work is still compiled
    engine(batch), engine(batch)
    assert sizes[4:] == [(29, 14)] and len(engine._compiled_by_size) == capacity


@pytest.mark.parametrize("can_compile", [True, False])
def test_an_array_gives_arrays_on_both_paths(engine, can_compile):
    engine.backend.can_compile = lambda: can_compile and bool(llvm_target.detect_host())
    batch = np.random.default_rng(0).random((2, *engine.graph.input), np.float32)[:, ::-1]
    expected = [output.numpy() for output in compute_reference_outputs(engine, torch.from_numpy(batch.copy()))]
    torch.testing.assert_close(engine.run_array(batch), expected, **TOLERANCES)
    with pytest.raises(DarknetError, match="cannot be float64"):
        engine.run_array(batch.astype(np.float64))


def test_other_sizes_run_before_and_after_compiling(engine):
    default_batch, resized_batch = torch.rand(1, *engine.graph.input), torch.rand(2, 3, 32, 96)
    for size in None, (96, 32):
        engine.compile(size)
        for batch in default_batch, resized_batch, default_batch:
            torch.testing.assert_close(engine(batch), compute_reference_outputs(engine, batch), **TOLERANCES)


@needs_kernels
def test_a_result_does_not_depend_on_its_batch_on_later_calls_or_on_threads(engine):
    engine.compile()
    batch = torch.rand(6, *engine.graph.input)
    batched_outputs = engine(batch)
    with ThreadPoolExecutor(3) as pool:
        single_outputs = list(pool.map(engine, batch.split(1)))
    assert all(torch.equal(torch.cat(parts), batched) for parts, batched in zip(zip(*single_outputs), batched_outputs))
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert all(map(torch.equal, engine(batch), batched_outputs))
    finally:
        torch.set_num_threads(threads)


def test_the_callers_modes_and_layouts_change_nothing(engine):
    batch = torch.rand(1, *engine.graph.input)
    expected = compute_reference_outputs(engine, batch)
    with torch.inference_mode(), torch.autocast("cpu"):
        torch.testing.assert_close(engine(batch), expected, **TOLERANCES)
        engine.compile()
        torch.testing.assert_close(engine(batch), expected, **TOLERANCES)
    for same in (
        batch.double(),
        batch.clone().requires_grad_(),
        batch.contiguous(memory_format=torch.channels_last),
    ):
        torch.testing.assert_close(engine(same), expected, **TOLERANCES)


@pytest.mark.parametrize(
    "batch",
    [
        np.zeros((1, 3, 32, 32)),
        torch.zeros(3, 32, 32),
        torch.zeros(1, 32, 32, 3),
        torch.zeros(0, 3, 32, 32),
        torch.zeros(1, 3, 32, 32, dtype=torch.uint8),
    ],
)
def test_an_invalid_batch_raises(engine, batch):
    with pytest.raises(DarknetError, match=r"pass a float tensor of \(images, 3, height, width\)"):
        engine(batch)


def test_an_unsupported_input_size_raises(engine):
    with pytest.raises(DarknetError, match="width=33 is not a multiple of"):
        engine(torch.zeros(1, 3, 32, 33))


@pytest.mark.parametrize(
    ("device", "precision", "message"),
    [
        ("gpu", "fp32", "unknown device"),
        ("cuda:99", "fp32", "CUDA device"),
        ("cpu", "fp16", "needs a GPU"),
        ("cpu", "int8", "unknown precision"),
    ],
)
def test_an_unavailable_device_or_precision_raises(device, precision, message):
    with pytest.raises(DarknetError, match=message):
        select_backend(device, precision)


@pytest.mark.parametrize("channels", [1, 3])
def test_all_resize_implementations_match(channels):
    engine = build_tiny_engine(channels)
    image = np.random.default_rng(0).integers(0, 256, (61, 47, 4), np.uint8)
    views = (
        image[..., :3],
        image[::-2, 5:, :3],
        image[:1, :1, :3],
        image[:9, :, 2::-1],
        image[..., :3].copy("F"),
    )
    images = []
    for view in views:
        for fitting in FITTINGS:
            images.append(plan_resize(view, engine.graph.input, fitting))
    batch = ImageBatch(images).to_tensor(torch.device("cpu"))
    torch.testing.assert_close(
        list(map(to_tensor, engine.run_batch(ImageBatch(images)))),
        compute_reference_outputs(engine, batch),
        **TOLERANCES,
    )
    torch.testing.assert_close(PackedBatch(images, pin_memory=False).to_tensor(batch.device), batch, **TOLERANCES)


@needs_kernels
def test_kernels_check_image_bounds_and_restore_the_floating_point_mode():
    engine = build_tiny_engine()
    pixels, plan = plan_resize(np.zeros((50, 50, 3), np.uint8), engine.graph.input, "stretch")
    engine.run_batch(ImageBatch([PlannedImage(pixels, plan)]))
    assert np.float32(1e-38) / np.float32(100) > 0
    with pytest.raises(DarknetError, match="do not match"):
        engine.run_batch(ImageBatch([PlannedImage(pixels[:10], plan)]))


@needs_kernels
def test_kernels_are_cached_and_a_damaged_file_is_replaced(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    writes, directory = [], compiler.get_kernel_cache_directory()
    original = compiler.write_atomically
    monkeypatch.setattr(compiler, "write_atomically", lambda path: writes.append(path) or original(path))
    batch = torch.rand(1, 3, 14, 20)
    expected = build_tiny_engine()(batch)
    paths = writes[-2:]  # the network's machine code, and its methods and IR
    with monkeypatch.context() as patch:
        patch.setattr(DirectConv, "build_kernels", lambda _: pytest.fail("generated the IR again"))
        writes.clear()
        torch.testing.assert_close(build_tiny_engine()(batch), expected)
    assert not writes
    for path in paths:
        path.write_bytes(path.read_bytes()[:-50])
    torch.testing.assert_close(build_tiny_engine()(batch), expected)
    assert writes == paths and all(compiler.read_cache(path.name) for path in paths)
    directory.chmod(0o777)  # now anyone could have put code there
    assert not any(compiler.read_cache(path.name) for path in paths)


@needs_kernels
def test_kernels_work_where_nothing_can_be_cached(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    engine, batch = build_tiny_engine(), torch.rand(1, 3, 14, 20)
    assert engine.describe().startswith("compiled")
    torch.testing.assert_close(engine(batch), compute_reference_outputs(engine, batch), **TOLERANCES)


@needs_kernels
@pytest.mark.slow
def test_fresh_processes_start_together_on_avx2_and_survive_a_fork(tmp_path):
    script = """
import gc, sys, torch, darknet_py as dn
model = dn.load("demo")
batch = torch.rand(1, *model.graph.input)
first = model.engine.run_eager(batch)
model.engine.compile()
torch.testing.assert_close(model.predict(batch), first, rtol=1e-4, atol=1e-4)
class Heads(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield model.predict(batch)
(forked,) = torch.utils.data.DataLoader(Heads(), None, num_workers=1, multiprocessing_context="fork")
torch.testing.assert_close(forked, model.predict(batch))
print(model.engine.describe())
model.cycle = model
del model
gc.collect()
"""
    limits = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "XDG_CACHE_HOME": str(tmp_path)}
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda _: run_python(script, **limits), range(2)):
            assert (result.returncode, result.stdout) == (0, "compiled AVX2 kernels\n"), result.stderr


def test_a_cpu_without_kernels_stays_on_torch(engine, monkeypatch):
    monkeypatch.setattr(llvm_target, "detect_host", lambda: None)
    monkeypatch.setattr(llvm_target.platform, "machine", lambda: "riscv64")
    engine.backend.target = llvm_target.detect_host
    engine.compile()
    batch = torch.rand(1, *engine.graph.input)
    torch.testing.assert_close(engine(batch), compute_reference_outputs(engine, batch), **TOLERANCES)
    assert engine.describe() == llvm_target.describe_cpu_backend() == "torch"


@needs_kernels
@pytest.mark.parametrize("stage", ["compiling", "running"])
def test_a_fast_path_that_fails_falls_back_once_with_a_warning(engine, stage, monkeypatch, caplog):
    attempts = []

    def fail(*_, **__):
        attempts.append(1)
        raise MemoryError("no room")

    monkeypatch.setattr(CompiledRunner, {"compiling": "__init__", "running": "__call__"}[stage], fail)
    monkeypatch.setattr(engine_module, "_SECONDS_PER_LAYER", 1000)
    batch = torch.rand(1, *engine.graph.input)
    for _ in range(5):
        torch.testing.assert_close(engine(batch), compute_reference_outputs(engine, batch), **TOLERANCES)
    assert len(attempts) == caplog.text.count("the fastest path failed (MemoryError: no room)") == 1


@pytest.mark.parametrize("stride", ["stride_x=2\nstride_y=1", "stride_x=1\nstride_y=2", "stride=2"])
@pytest.mark.parametrize(("width", "height"), [(1, 7), (2, 7), (7, 1), (7, 2)])
def test_a_one_pixel_wide_output_matches_conv2d(stride, width, height):
    layer = f"[convolutional]\nfilters=17\nsize=3\npad=1\nactivation=linear\n{stride}"
    for channels in 3, 8, 20:
        graph = parse_cfg(f"[net]\nwidth={width}\nheight={height}\nchannels={channels}\n{layer}")
        layer_weights, batch = generate_random_weights(graph), torch.rand(2, *graph.input)
        weights, biases = (torch.tensor(layer_weights[0][name]).double() for name in ("weights", "biases"))
        expected = torch.conv2d(batch.double(), weights, biases, graph.layers[0].stride, 1).float()
        torch.testing.assert_close(Engine(graph, layer_weights, select_backend("cpu"))(batch), [expected], **TOLERANCES)


@needs_kernels
def test_compile_takes_a_size_as_load_does(engine):
    for size in 64, [96, 32]:
        engine.compile(size)
        assert engine._get_compiled_runner((64, 64) if size == 64 else (96, 32))
    with pytest.raises(DarknetError, match="batch=0"):
        engine.compile(batch=0)
