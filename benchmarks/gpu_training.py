"""The training half of gpu_check.py. Each check yields rows of (name, result, passed or None)."""

import logging
import re
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import torch
from yolov4_tiny import yolov4_tiny

import darknet_py as dn
from darknet_py.backends.training import PRECISIONS, TrainingBackend
from darknet_py.cfg.settings import Settings, edit_settings
from darknet_py.data.synthetic import write_scenes
from darknet_py.graph import parse_cfg
from darknet_py.model import Model
from darknet_py.training.trainer import Trainer
from darknet_py.weights.init import generate_random_weights, initialize_weights

ROOT = Path(__file__).resolve().parent.parent
MAX_STEP_ERROR = 1e-3  # of the change in all weights; rounding gives 2e-5, and flips a leaky slope now and then
MIN_MAP = 0.95  # each precision reaches about 0.99, and a run that learns nothing scores 0
MIN_IMAGES_PER_SECOND = {"yolov3": 600, "yolov4-tiny": 1500}  # images a second, on an H100 or H200


def set_cfg_keys(text, **keys):
    """Return the cfg text with `keys` set. A key that is absent is added to [net]."""
    for key, value in keys.items():
        text, match_count = re.subn(rf"(?m)^{key} *=.*", f"{key}={value}", text)
        if not match_count:
            text = text.replace("[net]", f"[net]\n{key}={value}", 1)
    return text


@contextmanager
def capture_fallback_warnings():
    """Collect the warnings that are logged when an optimization is disabled."""
    handler, loggers = BufferingHandler(100), ("darknet_py.training.trainer", "darknet_py.engine")
    handler.setLevel(logging.WARNING)
    for name in loggers:
        logging.getLogger(name).addHandler(handler)
    try:
        yield handler.buffer
    finally:
        for name in loggers:
            logging.getLogger(name).removeHandler(handler)


def generate_targets(graph, image_count):
    """Generate a class ID, or 0 to 7 boxes, for each image."""
    rng, classes = torch.Generator().manual_seed(0), graph.heads[-1].label_class_count
    if not graph.detectors:
        return torch.randint(classes, (image_count,), generator=rng)
    targets = torch.rand(image_count, 7, 5, generator=rng) * torch.tensor([0.6, 0.6, 0.35, 0.35, classes])
    targets[..., :4] += torch.tensor([0.2, 0.2, 0.05, 0.05])
    targets[..., 4].floor_()
    for image in range(image_count):
        targets[image, image % 8 :] = 0
    return targets


def compute_weight_changes(graph, backend):
    """Return the changes of weights and statistics over three iterations. The third replays a CUDA graph."""
    start, rng = generate_random_weights(graph), torch.Generator().manual_seed(0)
    trainer, (channels, height, width) = Trainer(graph, start, backend), graph.input
    with trainer.apply_settings():
        for iteration in range(1, 4):
            images = torch.randint(256, (8, height, width, channels), generator=rng, dtype=torch.uint8)
            trainer.run_step(iteration, (images, generate_targets(graph, 8).roll(iteration, 0)))
    end = trainer.network.get_layer_weights()
    changes = {(i, name): (end[i][name] - start[i][name]).ravel() for i in end for name in end[i]}
    trained = np.concatenate([change for (_, name), change in changes.items() if "rolling" not in name])
    return trained, np.concatenate(list(changes.values()))


def check_training_steps(device, tiny):
    """Compare fp32 steps with batched subdivisions against sequential ones on the CPU, for every case with a head."""
    errors, cases = {}, sorted((ROOT / "tests/cases").glob("*.cfg"))
    with capture_fallback_warnings() as warnings:
        for case in cases[-2:] if tiny else cases:
            # A GPU draws other random numbers than a CPU.
            text = re.sub(r"\[dropout\][^\[]*", "[empty]\n", case.read_text())
            graph = parse_cfg(set_cfg_keys(text, batch=8, subdivisions=4, learning_rate=1e-4), case)
            if graph.heads and not any(layer.is_stochastic for layer in graph.layers):
                actual = compute_weight_changes(
                    graph, replace(TrainingBackend.from_device(device, "fp32"), memory_bytes=1 << 32)
                )
                expected = compute_weight_changes(graph, TrainingBackend(torch.device("cpu")))
                norm = np.linalg.norm
                errors[case.stem] = np.max([norm(a - b) / norm(b) for a, b in zip(actual, expected)])
    worst = list(errors)[np.argmax(list(errors.values()))]  # a NaN counts as the largest
    result = f"{len(errors)} cases, at worst {errors[worst]:.1e} ({worst}); {len(warnings)} fallbacks"
    yield "training steps against the CPU", result, bool(errors[worst] < MAX_STEP_ERROR) and not warnings


def compute_dynamic_gradients(graph, backend):
    """Return the gradients of three iterations of recipe=dynamic. The third replays a CUDA graph."""
    trainer, rng = Trainer(graph, generate_random_weights(graph), backend), torch.Generator().manual_seed(0)
    (channels, height, width), gradients = graph.input, []
    trainer.optimizer.torch_optimizer.register_step_pre_hook(
        lambda *_: gradients.append(trainer.optimizer.gradients.cpu().numpy().copy())
    )
    with trainer.apply_settings():
        for iteration in range(1, 4):
            images = torch.randint(256, (8, height, width, channels), generator=rng, dtype=torch.uint8)
            trainer.run_step(iteration, (images, generate_targets(graph, 8).roll(iteration, 0)))
    return gradients


def check_dynamic_recipe(device, tiny):
    """Compare the gradients of recipe=dynamic with the CPU's, and train the demo network with it."""
    errors, backend = [], replace(TrainingBackend.from_device(device, "fp32"), memory_bytes=1 << 32)
    with capture_fallback_warnings() as warnings:
        for name in "yolov3", "yolo-ciou", "yolo-new-coords":
            # AdamW turns rounding errors in small gradients into whole steps, so the rate is negligible.
            graph = parse_cfg(set_cfg_keys((ROOT / f"tests/cases/{name}.cfg").read_text(), batch=8, subdivisions=4))
            graph = replace(graph, settings=Settings("dynamic", learning_rate=1e-9))
            results = (compute_dynamic_gradients(graph, x) for x in (backend, TrainingBackend(torch.device("cpu"))))
            errors += [
                np.linalg.norm(actual - expected) / np.linalg.norm(expected) for actual, expected in zip(*results)
            ]
    result = f"{len(errors)} steps, at worst {np.max(errors):.1e}; {len(warnings)} fallbacks"
    yield "dynamic recipe against the CPU", result, bool(np.max(errors) < MAX_STEP_ERROR) and not warnings
    count, iterations = (10, 2) if tiny else (1000, 1500)
    keys = {"batch": 4, "width": 64, "height": 64} if tiny else {"batch": 32}
    with tempfile.TemporaryDirectory() as directory:
        data, cfg = write_scenes(Path(directory, "scenes"), count), Path(directory, "demo.cfg")
        text = set_cfg_keys((ROOT / "weights/demo.cfg").read_text(), subdivisions=2, max_batches=iterations, **keys)
        cfg.write_text(edit_settings(text, recipe="dynamic"))
        start = time.perf_counter()
        with capture_fallback_warnings() as warnings:
            model = dn.train(data, cfg, backup=directory, device=device)
        seconds, score = time.perf_counter() - start, dn.evaluate(model, data).value
    result = f"mAP@0.5 {score:.3f} (needs {MIN_MAP}) after {iterations} iterations, {seconds:.0f} s"
    yield "training with the dynamic recipe", result, None if tiny else score >= MIN_MAP and not warnings


def check_learning(device, tiny):
    """Train the demo network from random weights in each precision, and check its mAP."""
    count, iterations = (10, 2) if tiny else (2000, 3000)
    keys = {"batch": 4, "width": 64, "height": 64} if tiny else {"batch": 32}
    steps = f"{iterations * 8 // 10},{iterations * 9 // 10}"
    with tempfile.TemporaryDirectory() as directory:
        data, cfg = write_scenes(Path(directory, "scenes"), count), Path(directory, "demo.cfg")
        text = (ROOT / "weights/demo.cfg").read_text()
        cfg.write_text(set_cfg_keys(text, subdivisions=2, max_batches=iterations, steps=steps, **keys))
        for precision in PRECISIONS:
            start = time.perf_counter()
            with capture_fallback_warnings() as warnings:
                model = dn.train(data, cfg, backup=Path(directory, precision), device=device, precision=precision)
            seconds, score = time.perf_counter() - start, dn.evaluate(model, data).value
            result = f"mAP@0.5 {score:.3f} (needs {MIN_MAP}) after {iterations} iterations, {seconds:.0f} s"
            yield f"training in {precision}", result, None if tiny else score >= MIN_MAP and not warnings


def measure_train_throughput(data, cfg, device, warm_up):
    """Return images per second in `dn.train`, from JPEG files to updates, excluding warmup and the final save."""
    times = []
    dn.train(data, cfg, backup=cfg.with_suffix(""), device=device, callback=lambda _: times.append(time.time()))
    return dn.read_cfg(cfg).net.batch * (len(times) - 2 - warm_up) / (times[-2] - times[warm_up])


def measure_baseline_throughput(graph, device, iterations):
    """Return images per second of a standard torch loop over `model.loss`, with images already on the device."""
    net, backend = graph.net, TrainingBackend.from_device(device)
    model = Model(graph, initialize_weights(graph), device=device)
    network = model.network.train().to(memory_format=torch.channels_last)
    images = torch.rand(net.minibatch, *graph.input, device=device).to(memory_format=torch.channels_last)
    targets = generate_targets(graph, net.minibatch)
    optimizer = torch.optim.SGD(network.parameters(), 1e-6, 0.9)
    times = []
    for _ in range(iterations + 1):
        optimizer.zero_grad()
        for _ in range(net.subdivisions):
            with backend.autocast():
                loss = model.loss(images, targets)
            loss.backward()
        optimizer.step()
        loss.item()
        times.append(time.perf_counter())
    return net.batch / np.median(np.diff(times))


def check_training_speed(device, tiny):
    """Time yolov3 and yolov4-tiny with 80 classes at 416, on synthetic 640 × 480 images."""
    yolov3 = (ROOT / ("weights/demo.cfg" if tiny else "cfg/yolov3.cfg")).read_text()
    augmentation = {"saturation": 1.5, "exposure": 1.5, "hue": 0.1, "burn_in": 1000}
    runs = {
        "yolov3": (yolov3, 100),
        "yolov4-tiny": (yolov4_tiny(4 if tiny else 80, mosaic=1, **augmentation), 400),
    }
    sizes = {"width": 64, "height": 64, "batch": 4, "subdivisions": 2} if tiny else {"width": 416, "height": 416}
    with tempfile.TemporaryDirectory() as directory:
        data = write_scenes(Path(directory, "scenes"), 5 if tiny else 500, size=(640, 480))
        data.write_text(re.sub(r"(?m)^(classes|names) *=.*", "", data.read_text()))
        for name, (text, iterations) in runs.items():
            cfg, iterations = Path(directory, f"{name}.cfg"), 3 if tiny else iterations
            cfg.write_text(set_cfg_keys(text.replace("random=1", "random=0"), max_batches=iterations, **sizes))
            with capture_fallback_warnings() as warnings:
                throughput = measure_train_throughput(data, cfg, device, iterations // 4)
            baseline = measure_baseline_throughput(dn.read_cfg(cfg), device, max(iterations // 20, 1))
            has_threshold = not tiny and re.search("H[12]00", torch.cuda.get_device_name(device))
            passed = False if warnings else throughput >= MIN_IMAGES_PER_SECOND[name] if has_threshold else None
            yield f"training {name}", f"{throughput:,.0f} images a second; plain torch {baseline:,.0f}", passed


CHECKS = [check_training_steps, check_dynamic_recipe, check_learning, check_training_speed]
