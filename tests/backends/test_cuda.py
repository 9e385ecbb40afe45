"""The CUDA backend's code paths, run on the CPU. Triton's kernels run in its interpreter."""

import ast
import os
import subprocess
import sys
import threading
from contextlib import nullcontext
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

import darknet_py as dn
from darknet_py.backends import cuda, cuda_graph, select_backend
from darknet_py.backends.cuda import CudaBackend
from darknet_py.backends.cuda_graph import CudaGraphDecoder, CudaGraphRunner
from darknet_py.engine import Engine
from darknet_py.errors import DarknetError
from darknet_py.graph import parse_cfg, read_cfg
from darknet_py.inference.decode import decode_heads
from darknet_py.inference.preprocess import ImageBatch, plan_resize
from darknet_py.network import Network
from darknet_py.ops.image_io import read_image
from darknet_py.weights.init import generate_random_weights

triton = pytest.importorskip("triton")
from darknet_py.backends.triton import conv  # noqa: E402

TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3}  # relative L2: a few roundings of each type


def format_conv(filters, size, activation, stride=1, pad=1):
    keys = f"filters={filters}\nsize={size}\nstride={stride}\npad={pad}\nactivation={activation}"
    return f"[convolutional]\nbatch_normalize=1\n{keys}\n"


GRAPH = parse_cfg(
    "[net]\nwidth=14\nheight=10\nchannels=3\n"
    + format_conv(32, 3, "leaky", stride=2)
    + "[route]\nlayers=-1\ngroups=2\ngroup_id=1\n"
    + format_conv(16, 3, "mish")
    + format_conv(16, 1, "swish")
    + "[shortcut]\nfrom=-2\n[maxpool]\nsize=3\nstride=1\n[route]\nlayers=0,-1,-2,-2\n"
    + format_conv(32, 2, "relu6", pad=0)
    + "[maxpool]\nsize=2\nstride=2\n"
    + format_conv(32, 1, "relu")
    + format_conv(21, 1, "logistic")
)
LAYER_WEIGHTS = generate_random_weights(GRAPH)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def time_triton_as_faster(work):
    return 0 if work.__class__.__name__ == "partial" else 1


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def make_cuda_backend(**overrides):
    """Return a CUDA backend on the CPU, whose graph replay reruns the captured function."""
    return CudaBackend(
        **{"pin_memory": False, "capture": lambda: lambda work: work, "seconds": time_triton_as_faster} | overrides
    )


def compile_engine(backend, image_count=2):
    engine = Engine(GRAPH, LAYER_WEIGHTS, backend)
    engine.compile(batch=image_count)
    return engine


def assert_matches_reference(engine, image_count=2):
    batch = torch.rand(image_count, *GRAPH.input)
    (actual,), (expected,) = engine(batch), Network(GRAPH, LAYER_WEIGHTS).eval()(batch)
    assert (actual - expected).norm() <= TOLERANCES[engine.backend.dtype] * expected.norm()


def get_conv_methods(engine):
    network = engine._compiled._runner
    return [network._get_method_name(fused_op) for fused_op in network.fused_ops if fused_op.convolution]


@pytest.fixture
def single_tile_shape(monkeypatch):
    for dtype in conv.TILES:
        monkeypatch.setitem(conv.TILES, dtype, [conv.TileConfig(128, 32, depth, 4, 3) for depth in (16, 32)])


@pytest.mark.parametrize("dtype", conv.TILES, ids=str)
def test_fused_kernel_matches_reference_network(dtype, single_tile_shape, caplog):
    engine = compile_engine(make_cuda_backend(dtype=dtype))
    assert_matches_reference(engine)
    assert get_conv_methods(engine) == ["Triton"] * 6 and not caplog.text
    assert engine._compiled._runner._route_destinations == {0: (6, 0), 4: (6, 48)}


def test_every_kernel_launch_sets_fp_fusion(root):
    """Triton warns where `enable_fp_fusion` is omitted, since its default changes in 3.10."""
    trees = [ast.parse(path.read_text()) for path in (root / "darknet_py/backends/triton").glob("*.py")]
    calls = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call)]
    launches = [call for call in calls if isinstance(call.func, ast.Subscript)]
    assert len(launches) >= 2
    assert all("enable_fp_fusion" in [keyword.arg for keyword in launch.keywords] for launch in launches)


def test_incorrect_kernel_is_rejected_and_the_choice_is_cached(single_tile_shape, monkeypatch, caplog):
    original_split = conv._split_tf32
    monkeypatch.setattr(conv, "_split_tf32", lambda weights: (original_split(weights)[0], torch.zeros_like(weights)))
    engine = compile_engine(make_cuda_backend())
    assert get_conv_methods(engine) == ["torch"] * 6 and caplog.text.count("gives wrong results") == 1
    assert_matches_reference(engine)
    assert (
        get_conv_methods(compile_engine(make_cuda_backend(seconds=lambda work: pytest.fail("tuned again"))))
        == ["torch"] * 6
    )


def test_slower_or_oversized_kernel_is_not_used(single_tile_shape, monkeypatch, caplog):
    assert (
        get_conv_methods(
            compile_engine(make_cuda_backend(gpu_name="slow", seconds=lambda work: -time_triton_as_faster(work)))
        )
        == ["torch"] * 6
    )

    def raise_out_of_resources(*_):
        raise triton.OutOfResources(200_000, 100_000, "shared memory")

    monkeypatch.setattr(conv.FusedConvolution, "_launch_kernel", raise_out_of_resources)
    assert get_conv_methods(compile_engine(make_cuda_backend(gpu_name="small"))) == ["torch"] * 6 and not caplog.text


def test_triton_or_capture_failure_falls_back_to_cudnn(monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(conv.FusedConvolution, "_launch_kernel", fail)
    engine = compile_engine(make_cuda_backend())
    assert engine.describe() == "a CUDA graph of cuDNN in float32" and "no compiler" in caplog.text
    assert_matches_reference(engine)
    engine = compile_engine(make_cuda_backend(uses_triton=False, capture=fail))
    assert engine.describe() == "cuDNN in float32" and len(caplog.records) == 2
    assert_matches_reference(engine)


@pytest.mark.parametrize("image_count", [1, 3, 8, 19])
def test_cuda_graph_accepts_other_batch_sizes(image_count):
    engine = compile_engine(make_cuda_backend(uses_triton=False), 8)
    first = engine(torch.ones(image_count, *GRAPH.input))[0]
    snapshot = first.clone()
    assert_matches_reference(engine, image_count)
    assert torch.equal(first, snapshot)


def test_only_a_sustained_smaller_batch_recompiles(monkeypatch):
    monkeypatch.setattr("darknet_py.engine._SECONDS_PER_LAYER", 1 / len(GRAPH.layers))  # so a pass counts as 1 second
    engine = compile_engine(make_cuda_backend(uses_triton=False, compile_threshold_seconds=3.5), 8)
    runner = engine._compiled
    for image_count in (1, 2, 8, 1, 5) * 4:
        engine(torch.ones(image_count, *GRAPH.input))
    assert engine._compiled is runner
    for _ in range(5):
        engine(torch.ones(1, *GRAPH.input))
    assert engine._compiled.batch == 1


@pytest.mark.parametrize("image_count", [4, 3])
def test_gpu_pipeline_matches_cpu_detections(image_count, demo_image, monkeypatch):
    image = read_image(demo_image)
    images = [image, image[::-1], image[:100], image[:, 40:]][:image_count]
    expected = dn.load("demo").detect_batch(images, 0.05, fitting="letterbox")
    monkeypatch.setattr("darknet_py.model.select_backend", lambda *_: make_cuda_backend(uses_triton=False))
    model = dn.load("demo")
    model.engine.compile(batch=4)
    assert isinstance(model.engine.box_stages.decoder, CudaGraphDecoder)
    for _ in range(3):  # the resizing warms up, is recorded and is replayed
        for actual, reference in zip(model.detect_batch(images, 0.05, fitting="letterbox"), expected, strict=True):
            assert len(reference) and actual.class_id.tolist() == reference.class_id.tolist()
            assert abs(actual.xyxy - reference.xyxy).max() < 0.01
        images.reverse()
        expected.reverse()


@pytest.mark.parametrize("stage", ["compiling", "replaying"])
def test_out_of_memory_halves_the_batch_and_recompiles(stage, single_tile_shape, monkeypatch, caplog):
    owner, name = (
        (conv.FusedConvolution, "_launch_kernel") if stage == "compiling" else (CudaGraphRunner, "_replay_batch")
    )
    engine = Engine(
        GRAPH, LAYER_WEIGHTS, make_cuda_backend(uses_triton=stage == "compiling", compile_threshold_seconds=0)
    )
    if stage == "replaying":
        engine.compile(batch=4)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, raise_out_of_memory)
        assert_matches_reference(engine, 4)
    assert_matches_reference(engine, 4)
    assert engine._compiled.batch == 2 and "failed" not in caplog.text


def test_decoder_out_of_memory_falls_back_to_sparse_decoding(demo_image, monkeypatch):
    expected = dn.load("demo").detect(demo_image)
    monkeypatch.setattr("darknet_py.model.select_backend", lambda *_: make_cuda_backend(uses_triton=False))
    model = dn.load("demo")
    model.engine.compile()
    model.engine.box_stages.decoder._decode_table = raise_out_of_memory
    assert model.detect(demo_image).class_id.tolist() == expected.class_id.tolist()


def test_images_are_packed_on_the_host_whatever_torchs_default_device(demo_image):
    image = plan_resize(read_image(demo_image), GRAPH.input, "stretch")
    with torch.device("meta"):
        packed = make_cuda_backend().collate_images([image])
    cpu = torch.device("cpu")
    torch.testing.assert_close(packed.to_tensor(cpu), ImageBatch([image]).to_tensor(cpu))


def test_each_gpu_captures_on_a_separate_stream(monkeypatch):
    streams = []
    monkeypatch.setattr(cuda_graph, "_get_capture_stream", cache(cuda_graph._get_capture_stream.__wrapped__))
    for name in "CUDAGraph", "stream":
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: SimpleNamespace(device=device))
    monkeypatch.setattr(torch.cuda, "graph", lambda *arguments, **_: nullcontext(streams.append(arguments[2])))
    for gpu in 0, 1, 0:
        monkeypatch.setattr(torch.cuda, "current_stream", partial(SimpleNamespace, device=gpu))
        cuda_graph._record_graph(tuple, None)
    assert [stream.device for stream in streams] == [0, 1, 0] and streams[0] is streams[2]


def test_gpu_model_raises_in_a_forked_process():
    model = dn.load("demo")
    model.network.eval()
    model._process_id, model._backend.device = -1, torch.device("cuda:0")
    with pytest.raises(DarknetError, match="load the model in each process"):
        model.predict(torch.zeros(1, 3, 32, 32))


def test_first_image_does_not_trigger_autotuning():
    engine = Engine(GRAPH, LAYER_WEIGHTS, make_cuda_backend(seconds_per_flop=1.0, uses_triton=False))
    assert_matches_reference(engine, 1)
    assert engine.describe() == "cuDNN in float32"
    assert_matches_reference(engine, 1)
    assert engine.describe().startswith("a CUDA graph")


class ForbidUploadsMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in ("tensor", "new_tensor", "as_tensor")
        return function(*args, **kwargs or {})


def test_every_case_can_be_captured(case):
    """The meta device holds no values, so any host synchronization raises."""
    graph = read_cfg(case)
    runner = make_cuda_backend(device=torch.device("meta")).build_eager_runner(graph, generate_random_weights(graph))
    batch = torch.empty(2, *graph.input, device="meta")

    def run_pass():
        head_outputs = runner(batch)
        assert [head_output.shape[1:] for head_output in head_outputs] == [
            graph.layers[index].shape for index in graph.outputs
        ]
        if graph.detectors:
            decode_heads(graph, head_outputs, (graph.input.width, graph.input.height))

    run_pass()
    with ForbidUploadsMode():
        run_pass()


@pytest.mark.slow
def test_kernel_compiles_for_ampere_and_later():
    script = """
import triton
from triton.backends.compiler import GPUTarget
from darknet_py.backends.triton.conv import convolution_kernel
for capability, thin, activation in (80, 0, "leaky"), (86, 3, "swish"), (90, 0, "mish"):
    for pointer in "*fp16", "*fp32":
        constants = dict(K=3, THIN=thin, ACTIVATION=activation, ADD=True, BM=64, BN=32, BK=32)
        types = dict.fromkeys(convolution_kernel.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
        types |= dict.fromkeys(("x", "w", "w_low", "other", "y"), pointer) | {"bias": "*fp32"}
        source = triton.compiler.ASTSource(convolution_kernel, types, constants)
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"enable_fp_fusion": True})
        assert "mma" in kernel.asm["ptx"] and kernel.metadata.shared <= 99 * 1024
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


def test_auto_selects_a_working_gpu(monkeypatch):
    gpu = SimpleNamespace(name="T4", major=7, minor=5, total_memory=16 << 30)
    requested_devices, ones = [], torch.ones
    monkeypatch.setattr("darknet_py.backends.is_gpu_possible", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch, "ones", lambda size, device: requested_devices.append(device) or ones(size))
    backend = select_backend("auto", "fast")
    assert "(T4)" in backend.name and backend.dtype == torch.float16 and not backend.uses_triton
    assert backend.lock is select_backend("cuda:1").lock
    monkeypatch.setenv("LOCAL_RANK", "1")
    select_backend()
    assert requested_devices == ["cuda", "cuda:1", "cuda:1"]


def test_driver_failure_falls_back_to_cpu_unless_cuda_is_requested(monkeypatch, caplog):
    monkeypatch.setattr("darknet_py.backends.is_gpu_possible", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert select_backend().name == "the CPU" and "running on the CPU" in caplog.text
    with pytest.raises(DarknetError, match="cannot use the device cuda"):
        select_backend("cuda")


def test_tf32_stays_disabled_until_the_last_thread_exits():
    settings, name, exact = torch.backends.cudnn.conv, "fp32_precision", "ieee"
    before, entered, release = getattr(settings, name), threading.Event(), threading.Event()

    def run_second_thread():
        with cuda.exact_float32():
            entered.set()
            release.wait(10)

    thread = threading.Thread(target=run_second_thread)
    with cuda.exact_float32():
        thread.start()
        entered.wait(10)
    during = getattr(settings, name)
    release.set()
    thread.join()
    assert during == exact != before == getattr(settings, name)


@pytest.mark.slow
def test_tf32_settings_are_restored_with_their_inheritance():
    script = """
import torch
from darknet_py.backends.cuda import exact_float32
backends = torch.backends
leaves = backends.cudnn.conv, backends.cuda.matmul
def get_leaf_values():
    return [leaf.fp32_precision for leaf in leaves]
def run_pass():
    before = get_leaf_values()
    with exact_float32():
        assert get_leaf_values() == ["ieee", "ieee"]
    assert get_leaf_values() == before
run_pass()
for parent in backends, backends.cudnn:
    for precision in "ieee", "tf32", "ieee", "tf32":
        parent.fp32_precision = precision
        assert get_leaf_values() == [precision, precision]
        run_pass()
leaves[0].fp32_precision = "tf32"
run_pass()
backends.cudnn.fp32_precision = "ieee"
assert get_leaf_values() == ["tf32", "ieee"]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
