"""Time the CPU engine and ONNX Runtime at several thread counts, and compare each one's heads with our float32.

Each row is a process. All of them prepare at once, and then they are timed one at a time. Ours import no torch,
except for bf16. The row `int16` is `fast` with AMX turned off.

Example:
  python benchmarks/cores.py --threads 2 16
"""

import argparse
import itertools
import os
import select
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from yolov4_tiny import yolov4_tiny

from darknet_py.backends import select_backend
from darknet_py.engine import Engine
from darknet_py.graph import parse_cfg, read_cfg
from darknet_py.weights.init import generate_random_weights

ROOT = Path(__file__).resolve().parent.parent
TIMING_SECONDS, MIN_RUN_COUNT = 0.3, 4


def build_onnx_runtime_runner(graph, layer_weights, batch, thread_count, path):
    import onnxruntime
    import torch

    from darknet_py.network import Network

    warnings.simplefilter("ignore")  # the tracing exporter is deprecated, but several times faster
    network = Network(graph, layer_weights).eval()
    torch.onnx.export(network, (torch.from_numpy(batch),), path, input_names=["images"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return partial(session.run, None, {"images": batch}), lambda: onnxruntime.__version__


def build_engine_runner(graph, layer_weights, batch, engine_name):
    backend = select_backend("cpu", "fp32" if engine_name == "fp32" else "fast")
    if engine_name == "int16":
        target = replace(backend.target(), amx=False)
        backend.target = lambda: target
    engine = Engine(graph, layer_weights, backend)
    engine.compile()
    return partial(engine.run_array, batch), engine.describe


def run_row(directory, size, model_name, engine_name, thread_count):
    """Prepare, print a line, wait for a line, and then print the best and the median milliseconds."""
    graph = parse_cfg(yolov4_tiny()) if model_name == "yolov4-tiny" else read_cfg(ROOT / f"cfg/{model_name}.cfg")
    graph, stem = graph.resized(int(size), int(size)), f"{directory}/{model_name}-{engine_name}-{thread_count}"
    inputs = graph, generate_random_weights(graph), np.random.default_rng(0).random((1, *graph.input), np.float32)
    if engine_name == "onnxruntime":
        run, describe = build_onnx_runtime_runner(*inputs, int(thread_count), f"{stem}.onnx")
    else:
        run, describe = build_engine_runner(*inputs, engine_name)
    run()
    print(flush=True)
    input()
    times = []
    while len(times) < MIN_RUN_COUNT or sum(times) < TIMING_SECONDS:
        start = time.perf_counter()
        outputs = run()
        times.append(time.perf_counter() - start)
    np.savez(stem, *outputs)
    print(f"{1e3 * min(times):.1f} ms, median {1e3 * np.median(times):.1f} ({describe()})", flush=True)
    os._exit(0)


def compute_relative_error(path, reference_path):
    pairs = zip(np.load(path).values(), np.load(reference_path).values(), strict=True)
    return max(np.linalg.norm(actual - expected) / np.linalg.norm(expected) for actual, expected in pairs)


def main(argv=None, wait_until_idle=lambda: None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["yolov3", "yolov4-tiny"])
    parser.add_argument("--engines", nargs="+", default=["fp32", "fast", "int16", "onnxruntime"])
    parser.add_argument("--threads", nargs="+", default=["2", "16"])
    parser.add_argument("--size", default="416")
    parser.add_argument("--timeout", type=float, default=300, help="the seconds that rows may take to prepare")
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.timeout
    with tempfile.TemporaryDirectory() as directory:
        processes = {
            row: subprocess.Popen(
                [sys.executable, __file__, "--row", directory, args.size, *row],
                env=os.environ | {"OMP_NUM_THREADS": row[2], "OPENBLAS_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for row in itertools.product(args.models, args.engines, args.threads)
        }
        for row, process in list(processes.items()):
            is_readable = select.select([process.stdout], [], [], max(0, deadline - time.monotonic()))[0]
            if not (is_readable and process.stdout.readline()):
                print(*row, "was not prepared")
                processes.pop(row).kill()
        wait_until_idle()
        reference_paths = {}
        for row, process in processes.items():
            result, path = process.communicate("\n")[0].strip(), f"{directory}/{'-'.join(row)}.npz"
            error = compute_relative_error(path, reference_paths.setdefault(row[0], path)) if result else np.nan
            print(f"{row[0]}, {row[1]}, {row[2]} threads: {result}; error {error:.1e}", flush=True)


if __name__ == "__main__":
    run_row(*sys.argv[2:]) if sys.argv[1:2] == ["--row"] else main()
