"""Fine-tune with and without tiles, and print the small objects table of docs/fine-tuning.md. It needs a GPU.

    python benchmarks/small_objects.py ../shared/datasets/traps/obj.data ../shared/models/yolov4-tiny/yolov4-tiny.cfg

Every run has the same number of iterations, and is scored on the valid split with its final weights.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import darknet_py as dn
from darknet_py.utils.tables import format_table


def list_runs(tile: int) -> list[tuple[str, dict[str, Any]]]:
    """Return each row's options of `init`, as text and as keywords."""
    turns = {"flip_vertical": True, "quarter_turns": True}
    return [
        (f"--tile {tile}", {"tile": tile}),
        ("none", {}),
        (f"--tile {tile} --flip-vertical --quarter-turns", {"tile": tile, **turns}),
        ("--size 832", {"size": 832}),
        (f"--recipe darknet --tile {tile}", {"recipe": "darknet", "tile": tile}),
        ("--recipe darknet", {"recipe": "darknet"}),
    ]


def train_and_score(args: argparse.Namespace, run_index: int) -> list[str]:
    """Run one row of the table, and return its cells."""
    start_time, (name, options) = time.perf_counter(), list_runs(args.tile)[run_index]
    with tempfile.TemporaryDirectory() as directory:
        project = dn.init_project(args.data, args.cfg, Path(directory, "run"), iterations=args.iterations, **options)
        model = dn.train(project, evaluate=False, workers=args.workers)
        report = dn.evaluate(model, project.data)
        scores = report.value, dn.evaluate(model, project.data, "coco").value, report.counts.f1
    row = [name, *(f"{100 * score:.1f}" for score in scores)]
    class_scores = ", ".join(f"{score.name} {100 * score.ap:.1f}" for score in report.classes)
    print(*row, class_scores, f"{time.perf_counter() - start_time:.0f} s", sep=" | ", file=sys.stderr, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("cfg", help="with its weights beside it")
    parser.add_argument("--iterations", type=int, default=1000)
    parser.add_argument("--tile", type=int, default=416)
    parser.add_argument("--processes", type=int, default=6, help="runs at a time")
    parser.add_argument("--workers", type=int, default=2, help="data loader processes of each run")
    parser.add_argument("--runs", type=int, nargs="+", default=range(6), help="the row indices (default: all)")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.processes, multiprocessing.get_context("spawn")) as executor:
        rows = list(executor.map(partial(train_and_score, args), args.runs))
    print(format_table([("Options of init", "mAP@0.5", "AP@[.5:.95]", "F1 at 0.25"), *rows]))


if __name__ == "__main__":
    main()
