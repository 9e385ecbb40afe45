"""The detection half of gpu_check.py. Each check takes the device, and whether to run at a tiny size."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import torch
from yolov4_tiny import yolov4_tiny

import darknet_py as dn
from darknet_py.backends import select_backend
from darknet_py.backends.cuda_graph import CudaGraphRunner
from darknet_py.benchmark import create_benchmark_model
from darknet_py.data.synthetic import generate_scene
from darknet_py.engine import Engine
from darknet_py.graph import parse_cfg
from darknet_py.network import Network
from darknet_py.weights.init import generate_random_weights

ROOT = Path(__file__).resolve().parent.parent
ERROR_LIMITS = {"fp32": 1e-4, "fast": 2e-2}  # the heads' relative error; on a GPU, fast is fp16, which has 11 bits


def compute_relative_error(actual, expected):
    return max(float((a.cpu().double() - b).norm() / b.norm()) for a, b in zip(actual, expected, strict=True))


def compute_reference_outputs(graph, layer_weights, batch):
    with torch.no_grad():
        return Network(graph, layer_weights).double().eval()(batch.double())


def generate_batch(image_count, graph):
    return torch.rand(image_count, *graph.input, generator=torch.Generator().manual_seed(0))


def generate_images(count, size=(320, 240)):
    return [generate_scene(np.random.default_rng(seed), size)[0] for seed in range(count)]


def are_detections_equal(actual, expected):
    pairs = list(zip(actual, expected, strict=True))
    classes = all(a.class_id.tolist() == b.class_id.tolist() for a, b in pairs)
    return classes and all(np.allclose(a.xyxy, b.xyxy, atol=0.05) for a, b in pairs)


def measure_seconds(work, backend, runs):
    """Return the median seconds of `work`, after one warmup run."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        work()
        backend.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def check_cases(device, tiny):
    paths = [ROOT / "tests/cases/yolov3.cfg"] if tiny else sorted((ROOT / "tests/cases").glob("*.cfg"))
    for precision, limit in ERROR_LIMITS.items():
        errors, uncompiled = {}, []
        for path in paths:
            graph = dn.read_cfg(path)
            if precision == "fast" and path.stem == "xnor":  # a sign can flip at any rounding
                continue
            layer_weights, batch = generate_random_weights(graph), generate_batch(2, graph)
            engine, expected = (
                Engine(graph, layer_weights, select_backend(device, precision)),
                compute_reference_outputs(graph, layer_weights, batch),
            )
            eager = engine(batch)
            engine.compile(batch=2)
            compiled = engine(batch)
            engine(1 - batch)  # must not change the last result
            errors[path.stem] = np.max(
                [compute_relative_error(eager, expected), compute_relative_error(compiled, expected)]
            )
            if engine.describe() == engine.backend.describe_eager():
                uncompiled.append(path.stem)
        worst = max(errors, key=lambda name: np.nan_to_num(errors[name], nan=np.inf))
        result = f"error {errors[worst]:.0e} ({worst}); not compiled: {', '.join(uncompiled) or 'none'}"
        passed = bool(errors[worst] <= limit) and not uncompiled
        yield f"{len(errors)} cases in {precision}, eager and compiled", result, passed


def check_objects(device, tiny):
    images = generate_images(3 if tiny else 40) + generate_images(2, (333, 517))
    reference, model = dn.load("demo", device="cpu"), dn.load("demo", device=device)
    for fitting in "stretch", "letterbox":
        expected = [reference.detect(image, fitting=fitting) for image in images]
        passed = are_detections_equal(model.detect_batch(images, fitting=fitting), expected)
        model.engine.compile(batch=model.batch_size)
        passed &= are_detections_equal(model.detect_batch(images, fitting=fitting), expected)
        yield f"objects in batches, {fitting}", f"{sum(map(len, expected))} as on the CPU", passed
    large = np.hstack(images[:3])
    tiled = [dn.detect_tiled(detector, large) for detector in (model, reference)]
    yield "objects in tiles", f"{len(tiled[1])} as on the CPU", are_detections_equal(tiled[:1], tiled[1:])
    before = model.detect(images[0], 0.01)
    model.network.layers[0].weights.data.mul_(0.5)
    reference.network.layers[0].weights.data.mul_(0.5)
    after = [detector.detect(images[0], 0.01) for detector in (model, reference)]
    yield (
        "an edit of the weights",
        "reaches detect",
        are_detections_equal(after[:1], after[1:]) and not are_detections_equal(after[:1], [before]),
    )


def check_threads(device, tiny):
    images = generate_images(4 if tiny else 32)
    expected = dn.load("demo", device="cpu").detect_batch(images)
    models = [dn.load("demo", device=device) for _ in range(2)]

    def run_worker(index):
        model, results = models[index % 2], []
        for batch in (1,) if tiny else (1, 8, 4):
            results.append(model.detect_batch(images, batch=batch))
            model.engine.compile(batch=batch)  # while the other threads work
            results.append([model.detect(image) for image in images])
        return all(are_detections_equal(detections, expected) for detections in results)

    with ThreadPoolExecutor(4) as pool:
        passed = all(pool.map(run_worker, range(4)))
    passed &= all(model.engine.describe() != model.backend.describe_eager() for model in models)
    yield "two models, two threads each", models[0].engine.describe(), passed


def check_forward(device, tiny):
    """Time the engine against eager torch, and against cuDNN with folding, autotuning and graph capture."""
    name, size, runs = ("yolov3-tiny", 32, 1) if tiny else ("yolov3", 416, 15)
    graph = dn.read_cfg(ROOT / f"cfg/{name}.cfg").resized(size, size)
    layer_weights, batch = generate_random_weights(graph), generate_batch(1 if tiny else 32, graph)
    expected = compute_reference_outputs(graph, layer_weights, batch[:1])
    for precision, limit in ERROR_LIMITS.items():
        for image_count in sorted({1, len(batch)}):
            backend = select_backend(device, precision)
            x = batch[:image_count].to(device)
            # First, since cuDNN keeps the algorithm that it first chose for a shape.
            eager_seconds, captured_seconds = _measure_torch_seconds(graph, layer_weights, x, backend, runs)
            engine, start = Engine(graph, layer_weights, backend), time.perf_counter()
            engine.compile(batch=image_count)
            compile_seconds, error = (
                time.perf_counter() - start,
                compute_relative_error([head_output[:1] for head_output in engine(x)], expected),
            )
            engine_seconds = measure_seconds(lambda: engine(x), backend, runs)  # noqa: B023
            result = (
                f"{1e3 * engine_seconds:.2f} ms: {captured_seconds / engine_seconds:.2f}x folded and "
                f"captured, {eager_seconds / engine_seconds:.1f}x plain"
            )
            result += f"; error {error:.0e}; compiled in {compile_seconds:.0f} s"
            result += f" to {engine.describe()}"
            yield f"{name} in {precision}, batch {image_count}", result, error <= limit


def _measure_torch_seconds(graph, layer_weights, x, backend, runs):
    network, typed = Network(graph, layer_weights).to(x.device, backend.dtype).eval(), x.to(dtype=backend.dtype)
    torch.backends.cudnn.benchmark = True
    try:
        with torch.no_grad(), backend.precision_context():
            folded = backend.build_eager_runner(graph, layer_weights)
            if capture := getattr(backend, "capture", None):
                folded = CudaGraphRunner(folded, x.shape, capture())
            return measure_seconds(lambda: network(typed), backend, runs), measure_seconds(
                lambda: folded(x), backend, runs
            )
    finally:
        torch.backends.cudnn.benchmark = False


def check_files(device, tiny):
    graph = parse_cfg(yolov4_tiny(width=32, height=32) if tiny else yolov4_tiny())
    with tempfile.TemporaryDirectory() as directory:
        paths, rng = [], np.random.default_rng(0)
        for index, image in enumerate(generate_images(4 if tiny else 32, (640, 480))):
            paths.append(Path(directory, f"{index}.jpg"))
            cv2.imwrite(str(paths[-1]), cv2.add(image, rng.integers(0, 12, image.shape, np.uint8)))
        kilobytes = statistics.mean(path.stat().st_size for path in paths) / 1000
        model, repeated_paths = create_benchmark_model(graph, device, "fast"), paths if tiny else paths * 128
        model.engine.compile(batch=model.batch_size)
        engine_fps = len(repeated_paths) / measure_seconds(
            lambda: model.detect_batch(repeated_paths), model.backend, 1 if tiny else 3
        )
        network = Network(graph, model.get_layer_weights()).to(device, model.backend.dtype).eval()

        def run_baseline():
            for path in paths:
                image = cv2.resize(cv2.imread(str(path)), (graph.input.width, graph.input.height))
                x = torch.from_numpy(image).to(device, model.backend.dtype).flip(2).permute(2, 0, 1)[None]
                with torch.no_grad():
                    model.postprocess(network(x / 255))

        baseline_fps = len(paths) / measure_seconds(run_baseline, model.backend, 1 if tiny else 3)
    result = (
        f"{engine_fps:,.0f} images a second: {engine_fps / baseline_fps:.1f}x a plain loop; {kilobytes:.0f} kB files"
    )
    yield "yolov4-tiny in fast, JPEG files to boxes", result, None


CHECKS = [check_cases, check_objects, check_threads, check_forward, check_files]
