"""The trainer's step with GPU settings: several subdivisions per pass, CUDA graph replay and fallbacks."""

import logging
import re
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import darknet_py as dn
from darknet_py.backends import training
from darknet_py.backends.llvm import routine
from darknet_py.backends.llvm.target import detect_host
from darknet_py.backends.llvm.training import ops as trainable
from darknet_py.backends.training import TrainingBackend
from darknet_py.backends.training_ops import TrainingOps
from darknet_py.comparison.synthetic import collate_boxes, generate_synthetic_boxes
from darknet_py.graph import parse_cfg
from darknet_py.layers.base import LossContext
from darknet_py.layers.heads._loss import compute_loss
from darknet_py.model import Model
from darknet_py.network import Network
from darknet_py.training.fused import FusedNetwork, PassContext
from darknet_py.training.schedule import get_max_input_size, get_statistics_momentum, sample_input_size
from darknet_py.training.trainer import Trainer
from darknet_py.weights.init import generate_random_weights

TOLERANCE = 1e-5  # relative L2: the same float32 terms, added in another order
SEQUENTIAL_BACKEND = TrainingBackend(torch.device("cpu"))
SINGLE_PASS_BACKEND = replace(SEQUENTIAL_BACKEND, memory_bytes=1 << 40)


def parse_subdivided_case(case):
    """Parse the case with 4 subdivisions of 2 images, adding a head if it has none."""
    text = re.sub(r"(?m)^(batch|subdivisions)=.*", "", case.read_text())
    text = text.replace("[net]", "[net]\nbatch=8\nsubdivisions=4")
    return parse_cfg(text if parse_cfg(text, case).heads else text + "\n[avgpool]\n[cost]\n", case)


def make_batch(graph, seed=0, size=None):
    batch_size, (width, height), boxes = graph.net.batch, size or graph.input[:0:-1], generate_synthetic_boxes(graph)
    shape, generator = (batch_size, height, width, graph.net.channels), torch.Generator().manual_seed(seed)
    images = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    return images, collate_boxes(graph, [boxes[(image_index + seed) % len(boxes)] for image_index in range(batch_size)])


def flatten_tensors(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def run_steps(trainer, iterations=(1,)):
    """Return the last iteration's gradients, the final statistics, and every iteration's loss and loss parts."""
    gradients, losses = [], []
    trainer.optimizer.torch_optimizer.register_step_pre_hook(
        lambda *_: gradients.append(flatten_tensors([trainer.optimizer.gradients]))
    )
    with trainer.apply_settings():
        for iteration in iterations:
            step_result = trainer.run_step(iteration, make_batch(trainer.graph, iteration))
            losses += [step_result.loss, *step_result.loss_parts.values()]
    return gradients[-1], flatten_tensors([torch.zeros(1), *trainer.network.buffers()]), torch.tensor(losses)


def train_graph(graph, backend, iterations=(1,)):
    return run_steps(Trainer(graph, generate_random_weights(graph), backend), iterations)


def assert_tensors_close(actual, expected, tolerance=TOLERANCE):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor - expected_tensor).norm() <= tolerance * expected_tensor.norm()


def test_one_pass_over_four_subdivisions_equals_four_passes(case):
    graph = parse_subdivided_case(case)
    trainer, pass_sizes = Trainer(graph, generate_random_weights(graph), SINGLE_PASS_BACKEND), []
    trainer.fused_network.register_forward_hook(lambda _, inputs, __: pass_sizes.append(len(inputs[0])))
    assert_tensors_close(run_steps(trainer, [20]), train_graph(graph, SEQUENTIAL_BACKEND, [20]))
    assert pass_sizes == [8]


def test_a_regions_warm_up_may_end_inside_a_pass(root):
    text = re.sub(r"(?m)^(batch|subdivisions)=.*", "", (root / "tests/cases/region.cfg").read_text())
    graph = parse_cfg(text.replace("[net]", "[net]\nbatch=12\nsubdivisions=4"))
    assert_tensors_close(
        train_graph(graph, SINGLE_PASS_BACKEND, [1067]), train_graph(graph, SEQUENTIAL_BACKEND, [1067])
    )  # 12,795 to 12,804 images


@pytest.mark.parametrize("name", ["yolov3", "yolo-ciou", "region", "convolutional-fork", "batchnorm"])
def test_trainer_gradients_and_statistics_match_reference_network(name, root):
    """The reference batch norm updates its statistics after each minibatch, as C does."""
    graph = parse_subdivided_case(root / f"tests/cases/{name}.cfg")
    trainer, model = (
        Trainer(graph, generate_random_weights(graph), SEQUENTIAL_BACKEND),
        Model(graph, generate_random_weights(graph), device="cpu"),
    )
    gradients = {}
    trainer.optimizer.torch_optimizer.register_step_pre_hook(
        lambda *_: gradients.update({key: tensor.grad.clone() for key, tensor in trainer.network.named_parameters()})
    )
    step_result, network, loss = trainer.run_step(5, make_batch(graph)), model.network.train(), 0
    network.to(memory_format=torch.channels_last)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = get_statistics_momentum(graph.net, 5)
    for images, targets in zip(*(tensor.chunk(4) for tensor in make_batch(graph))):
        minibatch_loss = model.loss(images.permute(0, 3, 1, 2) / 255, targets) / 4
        minibatch_loss.backward()
        loss += minibatch_loss.item()
    assert loss == pytest.approx(step_result.loss, rel=1e-6)
    assert_tensors_close(
        [flatten_tensors(tensor.grad for tensor in network.parameters())], [flatten_tensors(gradients.values())], 1e-6
    )
    actual, expected = trainer.network.get_layer_weights(), network.get_layer_weights()
    for index, tensors in expected.items():
        for name in {"rolling_mean", "rolling_variance"} & set(tensors):
            np.testing.assert_allclose(actual[index][name], tensors[name], rtol=1e-5, atol=1e-6)


def test_shared_statistics_are_updated_by_both_layers_in_order():
    layer = "[convolutional]\nbatch_normalize=1\nfilters=3\nactivation=tanh\n"
    text = f"[net]\nbatch=8\nsubdivisions=4\nwidth=4\nheight=4\nchannels=3\n{layer}{layer}share_index=0\n[cost]"
    graph = parse_cfg(text)
    trainer, reference_network = (
        Trainer(graph, generate_random_weights(graph), SINGLE_PASS_BACKEND),
        Network(graph, generate_random_weights(graph)),
    )
    reference_network.layers[0].norm.momentum = get_statistics_momentum(graph.net, 5)
    trainer.run_step(5, make_batch(graph))
    for images in make_batch(graph)[0].chunk(4):
        reference_network(images.permute(0, 3, 1, 2) / 255)
    for name in ("rolling_mean", "rolling_variance"):
        torch.testing.assert_close(trainer.network.layers[0][name], reference_network.layers[0][name])


def test_the_parts_of_the_loss_are_the_squared_deltas_of_box_objectness_and_class():
    graph = parse_cfg("[net]\nbatch=1\nwidth=2\nheight=2\nchannels=7\n[yolo]\nclasses=2\nnum=1\nanchors=1,1")
    targets = torch.tensor([[[0.125, 0.25, 0.5, 0.5, 0]]])
    loss = compute_loss(graph.heads, [torch.zeros(1, 7, 2, 2)], targets, LossContext((2, 2), 1))
    assert loss.parts.tolist() == pytest.approx([(1.75 * 0.25) ** 2, 4 * 0.5**2, 2 * 0.5**2])


@pytest.mark.parametrize("targets", [torch.zeros(3, 6), torch.zeros(1, 3, 5), torch.zeros(2, 3, 4)])
def test_targets_of_another_layout_are_refused(make_tiny_graph, targets):
    graph = make_tiny_graph()
    with pytest.raises(dn.DarknetError, match=r"\(2, boxes, 5\)"):
        Model(graph, generate_random_weights(graph)).loss(torch.zeros(2, *graph.input), targets)


def test_out_of_memory_retries_with_fewer_subdivisions_per_pass(make_tiny_graph, caplog):
    graph = make_tiny_graph({1: "[dropout]"}, batch=16, subdivisions=8)
    trainer, pass_sizes = Trainer(graph, generate_random_weights(graph), SINGLE_PASS_BACKEND), []

    def raise_out_of_memory(_):
        if pass_sizes[-1] > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")

    trainer.fused_network.register_forward_hook(lambda _, inputs, __: pass_sizes.append(len(inputs[0])))
    trainer.network.layers[0].weights.register_hook(raise_out_of_memory)  # by when the other gradients have been added
    with caplog.at_level(logging.WARNING):
        assert_tensors_close(run_steps(trainer, [1, 2]), train_graph(graph, SEQUENTIAL_BACKEND, [1, 2]))
    assert (pass_sizes, caplog.text) == ([16, 8, *[4] * 8], "")
    assert trainer.get_subdivisions_per_pass(16, 16) == 8 and trainer.get_subdivisions_per_pass(48, 48) == 1


def test_one_subdivision_that_does_not_fit_is_an_error(make_tiny_graph, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(TrainingOps, "normalize", raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        train_graph(make_tiny_graph(batch=8, subdivisions=4), SINGLE_PASS_BACKEND)


def test_a_stop_between_passes_changes_nothing(make_tiny_graph):
    graph = make_tiny_graph(batch=8, subdivisions=4)
    trainer, stop_flags = Trainer(graph, generate_random_weights(graph), SEQUENTIAL_BACKEND), iter([False, False, True])
    assert trainer.run_step(1, make_batch(graph), lambda: next(stop_flags)) is None
    assert_tensors_close(run_steps(trainer), train_graph(graph, SEQUENTIAL_BACKEND), 0)


def test_replay_reads_new_batches_and_unfreezing_triggers_recapture(make_tiny_graph):
    graph, recorded = make_tiny_graph({0: "stopbackward=3"}, batch=8, subdivisions=4, dialect="alexeyab"), []
    backend = replace(SINGLE_PASS_BACKEND, capture=lambda: lambda run: recorded.append(run) or run)
    assert_tensors_close(train_graph(graph, backend, range(1, 7)), train_graph(graph, SEQUENTIAL_BACKEND, range(1, 7)))
    assert len(recorded) == 2


def test_nothing_is_recorded_where_one_subdivision_may_fill_the_memory(make_tiny_graph):
    graph, recorded = make_tiny_graph({3: "random=4"}, batch=8, subdivisions=4, dialect="alexeyab"), []
    backend = replace(SEQUENTIAL_BACKEND, memory_bytes=1 << 20, capture=lambda: lambda run: recorded.append(run) or run)
    trainer = Trainer(graph, generate_random_weights(graph), backend)
    run_steps(trainer, range(1, 4))
    assert trainer.get_subdivisions_per_pass(32, 32) == 4 and not recorded
    assert trainer.get_subdivisions_per_pass(*get_max_input_size(graph)) == 1


def test_capture_failure_falls_back_with_one_warning(make_tiny_graph, caplog):
    def capture(run):
        run()
        raise RuntimeError("operation not permitted when stream is capturing")

    graph = make_tiny_graph(batch=8, subdivisions=4)
    actual = train_graph(graph, replace(SINGLE_PASS_BACKEND, capture=lambda: capture), range(1, 5))
    assert_tensors_close(actual, train_graph(graph, SEQUENTIAL_BACKEND, range(1, 5)))
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@pytest.mark.skipif(not detect_host(), reason="this CPU gets no compiled kernels")
@pytest.mark.parametrize("failing_call", [1, 8], ids=["forward", "backward"])
def test_kernel_compile_failure_falls_back_with_one_warning(make_tiny_graph, caplog, monkeypatch, failing_call):
    calls, call = [], routine.KernelRoutine.__call__

    def call_or_fail(*arguments):
        calls.append(1)
        if len(calls) == failing_call:
            raise MemoryError("LLVM ran out")
        call(*arguments)

    monkeypatch.setattr(trainable, "MIN_NORM_FLOATS", 0)
    monkeypatch.setattr(routine.KernelRoutine, "__call__", call_or_fail)
    assert_tensors_close(
        train_graph(make_tiny_graph(), TrainingBackend.from_device("cpu"), [1, 2]),
        train_graph(make_tiny_graph(), SEQUENTIAL_BACKEND, [1, 2]),
    )
    assert len(calls) == failing_call and caplog.text.count("LLVM ran out") == 1


def test_kernel_import_failure_falls_back_to_torch(make_tiny_graph, caplog):
    def raise_import_error(_):
        raise ImportError("libtriton.so")

    assert_tensors_close(
        train_graph(make_tiny_graph(), replace(SEQUENTIAL_BACKEND, create_ops=raise_import_error)),
        train_graph(make_tiny_graph(), SEQUENTIAL_BACKEND),
        0,
    )
    assert caplog.text.count("libtriton.so") == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_an_outer_autocast_changes_nothing(make_tiny_graph, precision):
    """Autocast caches its cast copies of the weights until the outermost autocast ends."""
    graph, backend = make_tiny_graph(learning_rate=0.01), replace(SEQUENTIAL_BACKEND, precision=precision)
    expected = train_graph(graph, backend, [1] * 6)
    with torch.autocast("cpu", torch.bfloat16):
        assert_tensors_close(train_graph(graph, backend, [1] * 6), expected, 0)
    losses = expected[2][::4]
    assert losses[-1] < 0.8 * losses[0]  # of one batch, over and over


def test_every_case_trains_in_16_bits(case):
    graph = parse_subdivided_case(case)
    gradients, _, losses = train_graph(graph, replace(SINGLE_PASS_BACKEND, precision="bf16"))
    assert gradients.isfinite().all()
    assert losses[0].item() == pytest.approx(train_graph(graph, SINGLE_PASS_BACKEND)[2][0].item(), rel=0.1)


def test_pass_has_no_device_sync_or_host_transfer(case):
    """Meta tensors have no values, so any device synchronization raises."""

    class NoUploads(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            assert function.__name__ not in ("tensor", "new_tensor", "as_tensor")
            if function.__name__ in ("__getitem__", "__setitem__"):
                indices = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:2]
                assert all(index.is_meta for index in indices if isinstance(index, torch.Tensor))
                assert not any(isinstance(index, list) for index in indices)
            return function(*arguments, **keywords or {})

    graph, meta = parse_subdivided_case(case), torch.device("meta")
    network = Network(graph, generate_random_weights(graph)).to(meta)
    images, targets = (tensor.to(meta) for tensor in make_batch(graph))
    loss_context = LossContext(graph.input[:0:-1], torch.zeros((), device=meta), 4)

    def run():
        head_outputs = FusedNetwork(network, TrainingOps())(images.permute(0, 3, 1, 2) / 255, PassContext(2))
        return compute_loss(graph.heads, head_outputs, targets, loss_context).total

    run()  # the cfg's constants are uploaded once
    with NoUploads():
        assert run().is_meta


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "fp16"), ((8, 6), "bf16")])
def test_gpu_backend_defaults(monkeypatch, capability, precision):
    mock_results = {
        "get_device_capability": capability,
        "get_device_name": "a card",
        "mem_get_info": (900, 1000),
        "memory_reserved": 50,
        "memory_allocated": 20,
    }
    for name, result in mock_results.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, result=result: result)
    monkeypatch.setattr(torch.cuda, "default_generators", (None, torch.Generator()))
    monkeypatch.setattr(training, "count_usable_cores", lambda: 16)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)  # as on Windows
    assert TrainingBackend.from_device("cuda:1").process_group == "gloo"
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    backend = TrainingBackend.from_device("cuda:1")
    assert (backend.precision, backend.memory_bytes, backend.workers, backend.process_group) == (
        precision,
        930,
        6,
        "nccl",
    )
    assert (type(backend.create_ops(backend)) is TrainingOps) == (capability < (8, 0) or not find_spec("triton"))
    assert TrainingBackend.from_device("cuda:1", "fp32").dtype == torch.float32


@pytest.mark.parametrize("dialect", ["pjreddie", "alexeyab"])
@pytest.mark.parametrize("classifier", [False, True])
def test_no_input_is_larger_than_the_largest_size(make_tiny_graph, dialect, classifier):
    net = {"width": 416, "height": 256, "max_batches": 3000, "dialect": dialect}
    graph = make_tiny_graph(classifier=True, random=1, **net) if classifier else make_tiny_graph({3: "random=1"}, **net)
    sizes = np.array([sample_input_size(graph, iteration) for iteration in range(1, 3001, 10)])
    assert tuple(sizes.max(0)) == get_max_input_size(graph)


DISTRIBUTED_SCRIPT = """
import sys
from dataclasses import replace
import darknet_py as dn
from darknet_py.backends.training import TrainingBackend

of = TrainingBackend.from_device
TrainingBackend.from_device = lambda *arguments: replace(of(*arguments), memory_bytes=1 << 40)
dn.train(*sys.argv[1:], backup="together")
"""


@pytest.mark.slow
def test_resumed_distributed_single_pass_run_matches_sequential_run(
    write_tiny_cfg, detector_data, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    net_options = {"batch": 16, "subdivisions": 8, "learning_rate": 0.003}
    dn.train(detector_data, write_tiny_cfg({3: "iou_loss=ciou"}, max_batches=2, **net_options), backup="together")
    path = write_tiny_cfg({3: "iou_loss=ciou"}, max_batches=5, **net_options)
    (tmp_path / "script.py").write_text(DISTRIBUTED_SCRIPT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*launcher, "--nproc-per-node=2", "script.py", detector_data, path, "together/tiny_last.weights"], check=True
    )
    expected, actual = (
        dn.train(detector_data, path).get_layer_weights(),
        dn.load(path, "together/tiny_final.weights").get_layer_weights(),
    )
    assert max(np.abs(actual[i][name] - expected[i][name]).max() for i in expected for name in expected[i]) < TOLERANCE
    logs = [np.genfromtxt(f"{name}/tiny_log.csv", delimiter=",")[1:, 1] for name in ("together", "backup")]
    np.testing.assert_allclose(*logs, rtol=2 * TOLERANCE)  # the losses, printed to six digits


@pytest.mark.slow
def test_training_ends_when_openmp_withholds_threads(write_tiny_cfg, detector_data):
    command = [
        sys.executable,
        "-m",
        "darknet_py",
        "detector",
        "train",
        detector_data,
        write_tiny_cfg(width=64, height=64),
    ]
    subprocess.run(["env", "OMP_NUM_THREADS=2", "OMP_THREAD_LIMIT=1", *command], check=True, timeout=60)
