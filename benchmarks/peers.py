"""Time darknet_py's two precisions against OpenVINO, ONNX Runtime, OpenCV and C Darknet, at one thread count.

OpenVINO runs as it does by default, in the precision that it picks, and in int8 after NNCF's quantization.

Example:
  python benchmarks/peers.py cfg/yolov3.cfg:608x352 cfg/yolov3-tiny.cfg:416:8 --threads 1
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch

import darknet_py as dn
from darknet_py.backends.llvm.compiled import CompiledRunner
from darknet_py.benchmark import create_benchmark_model
from darknet_py.cli.values import parse_size
from darknet_py.comparison.library import DEBIAN_LIBRARY_PATH
from darknet_py.network import Network

ROOT = Path(__file__).resolve().parent.parent
STOCK_CFG_DIRECTORY = ROOT.parent / "shared/cfgs/alexeyab"
MODELS = [
    f"{ROOT}/cfg/yolov3.cfg:416",
    f"{ROOT}/cfg/yolov3.cfg:608",
    f"{STOCK_CFG_DIRECTORY}/yolov3-spp.cfg:512",
    f"{ROOT}/cfg/yolov3-tiny.cfg:416",
    f"{STOCK_CFG_DIRECTORY}/yolov4-tiny.cfg:416",
    f"{STOCK_CFG_DIRECTORY}/yolov4.cfg:416",
    f"{ROOT.parent}/shared/models/yolo-fastest-1.1/yolo-fastest-1.1.cfg:320",
]
TOLERANCES = {"fp32": 1e-4, "int16": 5e-3, "bf16": 5e-2, "fp16": 5e-2, "int8": 0.5}  # relative L2
C_TOLERANCE = 1e-3  # C and OpenCV 4 normalise with another epsilon
ENGINE_NAME, OPENCV_PIPELINE_NAME = "darknet_py", "OpenCV 4 recipe"
sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF would report usage over the network
os.environ["NNCF_CI"] = "1"


def make_model(cfg, size, directory):
    """Build the cfg's model at `size` with seeded weights, and save it in `directory`."""
    text = Path(cfg).read_text()
    for key, value in {"width": size[0], "height": size[1], "batch": 1, "subdivisions": 1}.items():
        text = re.sub(rf"(?m)^{key} *=.*", f"{key}={value}", text)
    (directory / "model.cfg").write_text(text)
    model = create_benchmark_model(dn.read_cfg(directory / "model.cfg"), "cpu")
    model.save_weights(directory / "model.weights")
    return model


def build_openvino_runner(path, thread_count, **settings):
    """Return a function that runs the model, and its floating-point precision."""
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": thread_count, **settings})
    request, type_name = (
        model.create_infer_request(),
        model.get_property("INFERENCE_PRECISION_HINT").get_type_name(),
    )
    precision = {"f32": "fp32", "f16": "fp16"}.get(type_name, type_name)
    return lambda batch: request.infer([batch], share_inputs=True, share_outputs=True).to_tuple(), precision


def quantize_with_nncf(onnx, batch):
    """Return the path of the int8 model, calibrated on the benchmark's `batch`."""
    import nncf
    import openvino

    if not (path := onnx.with_name("int8.xml")).exists():
        nncf.disable_logging()
        model = nncf.quantize(openvino.Core().read_model(onnx), nncf.Dataset([batch]), subset_size=1)
        openvino.save_model(model, path, compress_to_fp16=False)
    return path


def build_onnx_runtime_runner(path, thread_count):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda batch: session.run(None, {"images": batch})


def build_opencv_runner(path, thread_count, names):
    cv2.setNumThreads(thread_count)
    net = cv2.dnn.readNetFromONNX(str(path))

    def run(batch):
        net.setInput(batch)
        return net.forward(names)

    return run


def assert_outputs_match(name, results, expected, tolerance):
    for result, reference in zip(results, expected, strict=True):
        error = np.linalg.norm(np.ravel(result) - np.ravel(reference)) / np.linalg.norm(reference)
        if not error <= tolerance:
            sys.exit(f"{name} differs from the plain network by {error:.1e}")


def make_timer(function, *arguments):
    def time_call():
        start = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - start

    return time_call


def start_child(stack, engine_name, directory, thread_count, *rest, path=None):
    """Start child.py. Return its first result, and a function that times another run."""
    command = [sys.executable, Path(__file__).with_name("child.py"), engine_name, directory, str(thread_count), *rest]
    environment = os.environ | {"OMP_NUM_THREADS": str(thread_count)} | ({"PYTHONPATH": path} if path else {})
    log = stack.enter_context((directory / f"{engine_name}.log").open("w+"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    process = stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
    if not process.stdout.readline():
        log.seek(0)
        sys.exit(f"child.py {engine_name} failed:\n{log.read()[-1000:]}")

    def time_call():
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    return np.load(directory / f"{engine_name}.npy"), time_call


def build_darknet_py_engines(model, image_count):
    """Return {name: (function of a tensor, precision)}."""
    engines, layer_weights = {}, model.get_layer_weights()
    for precision in "fp32", "fast":
        variant = (
            model if precision == "fp32" else dn.Model(model.graph, layer_weights, device="cpu", precision=precision)
        )
        variant.engine.compile(batch=image_count)
        compute_precision = variant.engine.describe().partition(" in ")[2] or "fp32"
        engines[ENGINE_NAME if precision == "fp32" else f"{ENGINE_NAME} fast"] = variant.predict, compute_precision
    if compute_precision == "bf16":  # AMX replaced the int16 kernels, so time those separately
        target = replace(model.backend.target(), amx=False)
        engines[f"{ENGINE_NAME} without AMX"] = (
            CompiledRunner(model.graph, layer_weights, target, image_count, "fast"),
            "int16",
        )
    return engines


def build_peer_engines(model, batch, directory, args):
    """Return {name: (function of an array, precision)}."""
    onnx, thread_count = directory / "model.onnx", args.threads
    if not onnx.exists():
        dn.export_onnx(model, onnx, raw=True, batch=len(batch))
    engines = {"OpenVINO default": build_openvino_runner(onnx, thread_count)}
    if engines["OpenVINO default"][1] != "fp32":
        engines["OpenVINO"] = build_openvino_runner(onnx, thread_count, INFERENCE_PRECISION_HINT="f32")
    engines["OpenVINO NNCF"] = build_openvino_runner(quantize_with_nncf(onnx, batch), thread_count)[0], "int8"
    engines["ONNX Runtime"] = build_onnx_runtime_runner(onnx, thread_count), "fp32"
    if not args.fastest:
        names = [f"layer_{index}" for index in model.graph.outputs]
        engines[f"OpenCV {cv2.__version__}"] = build_opencv_runner(onnx, thread_count, names), "fp32"
    return engines


def build_timers(stack, model, image_count, directory, args):
    """Return each engine's timing function, after checking its outputs against the reference network."""
    graph, include_all = model.graph, not (args.fastest or args.ours)
    batch = torch.rand(image_count, *graph.input, generator=torch.Generator().manual_seed(0))
    network = Network(graph, model.get_layer_weights()).eval().requires_grad_(False)
    expected, timers = network(batch), {}
    groups = [(build_darknet_py_engines(model, image_count), batch)]
    if not args.ours:
        groups.append((build_peer_engines(model, batch.numpy(), directory, args), batch.numpy()))
    if include_all:
        groups.append(({"torch eager": (network, "fp32")}, batch))
    for engines, argument in groups:
        for name, (run, precision) in engines.items():
            assert_outputs_match(name, run(argument), expected, TOLERANCES[precision])
            timers[f"{name} ({precision})"] = make_timer(run, argument)
    if graph.detectors and include_all:
        timers |= build_child_timers(stack, model, batch, expected[-1], directory, args)
    return timers


def build_child_timers(stack, model, batch, head_output, directory, args):
    head, timers = model.graph.heads[-1], {}
    last = head.forward(None, head_output).numpy()
    np.save(directory / "batch.npy", batch.numpy())
    np.save(directory / "last.npy", last)
    if args.lib != DEBIAN_LIBRARY_PATH or (DEBIAN_LIBRARY_PATH.exists() and model.graph.dialect.name == "pjreddie"):
        result, timers["C Darknet"] = start_child(stack, "darknet", directory, args.threads, args.lib)
        assert_outputs_match("C Darknet", [result], [last], C_TOLERANCE)
    if args.opencv4:
        result, timers["OpenCV 4"] = start_child(stack, "forward", directory, args.threads, path=args.opencv4)
        assert_outputs_match(
            "OpenCV 4", [result], [head.compute_objectness(head.to_predictions(head_output))], C_TOLERANCE
        )
        photo = cv2.resize(np.random.default_rng(0).integers(0, 256, (96, 128, 3), np.uint8), (768, 576))
        cv2.imwrite(str(directory / "photo.jpg"), photo)
        timers[OPENCV_PIPELINE_NAME] = start_child(stack, "recipe", directory, args.threads, path=args.opencv4)[1]
        timers["model.detect"] = make_timer(model.detect, directory / "photo.jpg")
    return timers


def run_interleaved(timers, rounds):
    """Time the engines round-robin, so that load spikes affect all of them."""
    times = {name: [] for name in timers}
    for _ in range(rounds):
        for name, time_call in timers.items():
            if times[name] and times[name][0] > 4 * min(times[f"{ENGINE_NAME} (fp32)"]) + 1:
                continue  # much slower than darknet_py, so not repeated
            time.sleep(0.05)  # idle threads of the last engine are still spinning
            samples = [time_call()]
            while sum(samples) < 0.2:
                samples.append(time_call())
            times[name] += samples
    return times


def print_report(times, image_count):
    """Print each engine's time per image and its ratios to darknet_py's, by minimum and by median."""
    darknet_py_names = [name for name in times if name.startswith(ENGINE_NAME)]
    print(f"  {'ms for each image':32}{'best':>9}{'median':>9}", *(f"{name:>30}" for name in darknet_py_names))
    for name, seconds in times.items():
        baselines = {OPENCV_PIPELINE_NAME: ["model.detect"], "model.detect": []}.get(name, darknet_py_names)
        ratios = [
            " and ".join(f"{measure(seconds) / measure(times[baseline]):.2f}" for measure in (min, statistics.median))
            for baseline in baselines
        ]
        scale = 1e3 if name in (OPENCV_PIPELINE_NAME, "model.detect") else 1e3 / image_count
        figures = f"{scale * min(seconds):9.2f}{scale * statistics.median(seconds):9.2f}"
        print(f"  {name:32}{figures}", *(f"{ratio:>30}" for ratio in ratios), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="CFG:SIZE[:BATCH]")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5, help="0 only prepares, for --keep")
    parser.add_argument("--fastest", action="store_true", help="only OpenVINO and ONNX Runtime")
    parser.add_argument("--ours", action="store_true", help="no other engine")
    parser.add_argument("--lib", type=Path, default=DEBIAN_LIBRARY_PATH, help="a libdarknet.so (default: Debian's)")
    parser.add_argument("--opencv4", metavar="DIRECTORY", help="a `pip install --target` of OpenCV 4")
    parser.add_argument("--keep", type=Path, metavar="DIRECTORY", help="cache the peers' files here")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    for spec in args.models:
        cfg, size, image_count = (*spec.split(":"), "1")[:3]
        print(f"{Path(cfg).stem} at {size}, batch {image_count}, {args.threads} threads", flush=True)
        if not Path(cfg).exists():
            print(f"  skipped: there is no {cfg}")
            continue
        with ExitStack() as stack:
            directory = (args.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))) / (
                f"{Path(cfg).stem}-{size}-{image_count}"
            )
            directory.mkdir(parents=True, exist_ok=True)
            model = make_model(cfg, parse_size(size), directory)
            timers = build_timers(stack, model, int(image_count), directory, args)
            if args.rounds:
                print_report(run_interleaved(timers, args.rounds), int(image_count))


if __name__ == "__main__":
    main()
