"""Time a whole training step beside a plain eager forward and backward pass of the same network.

    python benchmarks/training.py              the step, for yolov3-tiny and yolov3
    python benchmarks/training.py --memory     resident memory over a run, and against the number of images

The exit status is 1 if a target is missed: 1.3 times as fast, loss and data under 10%, or flat memory.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from darknet_py.backends.training import TrainingBackend
from darknet_py.data.datafile import read_data_file
from darknet_py.data.synthetic import write_scenes
from darknet_py.graph import parse_cfg
from darknet_py.layers.heads.yolo import Yolo
from darknet_py.network import Network
from darknet_py.training.data.loader import load_batches
from darknet_py.training.data.split import load_split
from darknet_py.training.trainer import Trainer
from darknet_py.utils.paths import get_bundled_directory
from darknet_py.weights.init import initialize_weights

MINIBATCHES = {"yolov3-tiny": 8, "yolov3": 4}


def parse_cfg_with_keys(path, **keys):
    text = path.read_text()
    for key, value in keys.items():
        text = re.sub(rf"(?m)^{key} *=.*", f"{key}={value}", text)
    return parse_cfg(text, path)


def build_trainer(graph, store, iterations):
    trainer = Trainer(graph, initialize_weights(graph), TrainingBackend.from_device("cpu"))
    return trainer, load_batches(graph, store, range(1, iterations + 1), trainer.sample_indices, 0)


def wrap_with_timer(function, totals, key):
    def wrapper(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        totals[key] += time.perf_counter() - start
        return result

    return wrapper


def measure_step_speed(name, data, rounds):
    """Time the eager pass and the training step alternately, each after a warmup pass."""
    batch = MINIBATCHES[name]
    keys = {"batch": batch, "subdivisions": 1, "width": 416, "height": 416, "random": 0}
    graph = parse_cfg_with_keys(get_bundled_directory("cfg") / f"{name}.cfg", **keys)
    trainer, stream = build_trainer(graph, load_split(graph, data), 3 * rounds)
    reference, images = Network(graph, initialize_weights(graph)).train(), torch.rand(batch, *graph.input)

    def run_eager():
        reference.zero_grad()
        sum(output.sum() for output in reference(images)).backward()

    times = []
    for first in range(1, 3 * rounds, 3):
        totals = Counter()
        run_eager()
        wrap_with_timer(run_eager, totals, "eager")()
        with trainer.apply_settings():
            trainer.run_step(first, next(stream))
            trainer.run_step(first + 1, next(stream))
            with patch.object(Yolo, "compute_delta", wrap_with_timer(Yolo.compute_delta, totals, "loss")):
                batch = wrap_with_timer(next, totals, "data")(stream)
                wrap_with_timer(trainer.step, totals, "step")(first + 2, batch)
                totals["step"] += totals["data"]
        times.append(totals)
    ms = {key: median(timings[key] for timings in times) * 1000 / batch for key in times[0]}
    min_ms = {key: min(timings[key] for timings in times) * 1000 / batch for key in ("eager", "step")}
    speedup, overhead_fraction = ms["eager"] / ms["step"], (ms["loss"] + ms["data"]) / ms["step"]
    print(
        f"{name:12} minibatch {batch}: eager {ms['eager']:.1f} ms an image (least {min_ms['eager']:.1f}), "
        f"step {ms['step']:.1f} (least {min_ms['step']:.1f}): {speedup:.2f}x. "
        f"Loss {ms['loss']:.2f} and data {ms['data']:.2f}: {overhead_fraction:.1%}"
    )
    return speedup >= 1.3 and overhead_fraction < 0.1


def get_resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure_memory(data, iterations=600):
    """Check that memory stays constant with random=1, whose changing sizes fragment the heap."""
    graph = parse_cfg_with_keys(
        get_bundled_directory("weights") / "demo.cfg", random=1, batch=8, max_batches=iterations
    )
    listing = data.resolve_file("train")
    listing.write_text(listing.read_text() * (50_000 // len(data.read_images("train"))))
    before = get_resident_megabytes()
    store = load_split(graph, data)
    print(f"{len(store):,} images and their labels take {get_resident_megabytes() - before:.0f} MB")
    (trainer, stream), sizes = build_trainer(graph, store, iterations), []
    with trainer.apply_settings():
        for iteration in range(1, iterations + 1):
            trainer.run_step(iteration, next(stream))
            sizes += [get_resident_megabytes()] * (iteration % (iterations // 6) == 0)
    print(f"Resident MB every {iterations // 6} iterations:", *(f"{size:.0f}" for size in sizes))
    return sizes[-1] < 1.05 * sizes[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MINIBATCHES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        data = read_data_file(write_scenes(directory, 50, size=(640, 480)))
        print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
        passed = (
            [measure_memory(data)] if args.memory else [measure_step_speed(x, data, args.rounds) for x in args.models]
        )
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
