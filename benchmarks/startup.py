"""Time one photo from the start of a process to its exit, beside an OpenCV 4 script. This needs no torch.

Examples:
  python benchmarks/startup.py
  python benchmarks/startup.py --opencv4 opencv4 --model yolov4-tiny.cfg yolov4-tiny.weights --image dog.jpg
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from yolov4_tiny import yolov4_tiny

ROOT = Path(__file__).resolve().parent.parent
# A child's peak memory starts at its parent's, so this process imports no large library.
WRITE_WEIGHTS = """
import sys, numpy as np, darknet_py as dn
from darknet_py.weights.init import generate_benchmark_weights
graph = dn.read_cfg(sys.argv[1]).resized(64, 64)
noise = np.random.default_rng(0).random((1, *graph.input), np.float32)
run_network = lambda weights: dn.Model(graph, weights, device="cpu").engine.run_array(noise)
dn.Model(graph, generate_benchmark_weights(graph, run_network, True), device="cpu").save_weights(sys.argv[2])
"""
DETECT = """
import sys, darknet_py as dn
dn.load(sys.argv[1], sys.argv[2], size=int(sys.argv[4])).detect(sys.argv[3])
"""
DETECT_WITH_OPENCV = """
import sys, cv2
model = cv2.dnn.DetectionModel(sys.argv[2], sys.argv[1])
model.setInputParams(1 / 255, (int(sys.argv[4]),) * 2, swapRB=True)
model.detect(cv2.imread(sys.argv[3]), 0.25, 0.45)
"""
OPENCV, CACHED, EMPTY, BASELINE = "OpenCV 4", "ours, cached kernels", "ours, empty cache", "the other version"


def run_script(script, arguments, cache_directory, import_path):
    """Return the wall seconds, CPU seconds and peak MiB of a new process. Windows reports only the first."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cache_directory), "PYTHONPATH": str(import_path)}
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-P", "-c", script, *map(str, arguments)], env=environment)
    cpu_seconds = peak_mib = float("nan")
    if hasattr(os, "wait4"):
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode, cpu_seconds = os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime
        peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    if process.wait():
        sys.exit(f"the child process exited with status {process.returncode}")
    return time.perf_counter() - start, cpu_seconds, peak_mib


def write_seeded_models(directory):
    """Write yolov4-tiny and yolov3 with seeded weights, and return their cfg and weights paths."""
    (tiny_cfg := directory / "yolov4-tiny.cfg").write_text(yolov4_tiny())
    models = [(cfg, directory / f"{cfg.stem}.weights") for cfg in (tiny_cfg, ROOT / "cfg/yolov3.cfg")]
    for model in models:
        run_script(WRITE_WEIGHTS, model, directory, ROOT)
    return models


def measure_model(cfg, weights, args, directory):
    """Return the medians of each variant. The variants take turns, after one warm-up run each."""
    arguments = cfg, weights, args.image, args.size
    variants = {OPENCV: (DETECT_WITH_OPENCV, args.opencv4), CACHED: (DETECT, ROOT), EMPTY: (DETECT, ROOT)}
    variants[BASELINE] = DETECT, args.baseline
    samples = {name: [] for name, (_, import_path) in variants.items() if import_path}
    for _ in range(1 + args.runs):
        for name in samples:
            cache_directory = tempfile.mkdtemp(dir=directory) if name in (EMPTY, BASELINE) else directory
            samples[name].append(run_script(variants[name][0], arguments, cache_directory, variants[name][1]))
    return {name: [statistics.median(column) for column in zip(*rows[1:])] for name, rows in samples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", nargs=2, action="append", type=Path, metavar=("CFG", "WEIGHTS"))
    parser.add_argument("--image", default=ROOT / "weights/demo.jpg")
    parser.add_argument("--size", type=int, default=416, help="the input's width and height")
    parser.add_argument("--opencv4", metavar="DIRECTORY", help="an installation of OpenCV 4")
    parser.add_argument(
        "--baseline", metavar="DIRECTORY", help="a checkout of another version, run with an empty cache"
    )
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    print("| Model | Program | Seconds | CPU seconds | Peak MiB |\n|---|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        for cfg, weights in args.model or write_seeded_models(Path(directory)):
            medians = measure_model(cfg, weights, args, directory)
            for name, values in medians.items():
                cells = [f"{value:.{digits}f}" for value, digits in zip(values, (2, 2, 0))]
                if name == CACHED and OPENCV in medians:
                    cells = [f"{cell} ({a / b:.2f}×)" for cell, a, b in zip(cells, values, medians[OPENCV])]
                print(f"| {cfg.stem} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
