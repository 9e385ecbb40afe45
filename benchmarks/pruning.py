"""Fine-tune yolov4-tiny, prune it, and print the table of docs/pruning.md.

python benchmarks/pruning.py train SHARED DIRECTORY [--size N] [--jobs N] [--rows cards:0.25 ...]
python benchmarks/pruning.py table DIRECTORY [--size N]

`train` is slow without a GPU, and resumes if repeated. It writes each model's cfg and score to
DIRECTORY/results.jsonl, from which `table` times the models on this machine's CPU.
"""

import argparse
import json
import logging
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

import darknet_py as dn
from darknet_py.graph import parse_cfg
from darknet_py.layout import ProjectLayout

DATA_FILES = {"cards": "datasets/cards/obj.data", "bccd": "bccd/bccd.data"}
# A fraction of 1 trains the unpruned model for as many iterations as a teacher and its pruning together.
DEFAULT_ROWS = "cards:0.25", "bccd:0.25", "cards:0.5", "cards:0.1", "cards:1"


def train_teacher(args, name, length_factor=1):
    directory = args.directory / (name if length_factor == 1 else f"{name}-long")
    if not directory.exists():
        cfg = args.shared / "models/yolov4-tiny/yolov4-tiny.cfg"
        iterations = args.iterations
        if length_factor > 1:
            iterations = length_factor * dn.read_cfg(args.directory / name / f"{name}.cfg").net.max_batches
        dn.init_project(args.shared / DATA_FILES[name], cfg, directory, size=args.size, iterations=iterations)
    dn.train(directory, workers=args.workers, evaluate_epochs=args.evaluate_epochs)
    record_result(args, name, "teacher" if length_factor == 1 else "unpruned, 3× as long", directory)
    return name


def prune_teacher(args, name, fraction):
    if fraction == 1:
        return train_teacher(args, name, 3)
    directory = args.directory / f"{name}-{round(100 * fraction)}"
    options = {"workers": args.workers, "evaluate_epochs": args.evaluate_epochs}
    print(directory, dn.prune(args.directory / name, directory, flops=fraction, **options), sep="\n", flush=True)
    return record_result(args, name, f"--flops {fraction}", directory)


def record_result(args, name, label, directory):
    layout, model = ProjectLayout.find(directory), dn.load(directory)
    result = {"data": name, "model": label, "ap": dn.evaluate(model, layout.data_path, "coco").value}
    print(time.strftime("%X"), result, flush=True)
    with open(args.directory / "results.jsonl", "a") as file:
        print(json.dumps(result | {"cfg": layout.cfg_path.read_text()}), file=file)


def run_training(args):
    rows = [(name, float(fraction)) for name, fraction in (row.split(":") for row in args.rows)]
    args.directory.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        teachers, students = [pool.submit(train_teacher, args, name) for name in dict(rows)], []
        for teacher in as_completed(teachers):
            students += [pool.submit(prune_teacher, args, *row) for row in rows if row[0] == teacher.result()]
        for student in students:
            student.result()


def print_table(args):
    from darknet_py.benchmark import create_benchmark_model, measure_forward_seconds

    lines = (args.directory / "results.jsonl").read_text().splitlines()
    results = {(result["data"], result["model"]): result for result in map(json.loads, lines)}
    graphs = {key: parse_cfg(result["cfg"]) for key, result in results.items()}
    graphs = {key: graph.resized(args.size, args.size) for key, graph in graphs.items()} if args.size else graphs
    models = {key: create_benchmark_model(graph, "cpu") for key, graph in graphs.items()}
    rounds = [[measure_forward_seconds(model, 1) for model in models.values()] for _ in range(100)]
    seconds = dict(zip(models, map(min, zip(*rounds))))
    print("| Data set | Model | AP@[.5:.95] | Change | BFLOPs | MB | ms | Speed |\n|---|---|--:|--:|--:|--:|--:|--:|")
    for key in sorted(results, key=lambda key: (key[0], -graphs[key].flops, key[1])):
        graph, ap, teacher = graphs[key], results[key]["ap"], (key[0], "teacher")
        print(
            f"| {key[0]} | {key[1]} | {100 * ap:.1f} | {100 * (ap - results[teacher]['ap']):+.1f} | "
            f"{graph.flops / 1e9:.2f} | {4 * graph.parameters / 1e6:.1f} | {1e3 * seconds[key]:.2f} | "
            f"{seconds[teacher] / seconds[key]:.1f}× |"
        )


if __name__ == "__main__":
    logging.basicConfig()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    train_parser, table_parser = commands.add_parser("train"), commands.add_parser("table")
    train_parser.add_argument("shared", type=Path)
    train_parser.add_argument("--rows", nargs="+", default=DEFAULT_ROWS, metavar="DATA:FRACTION")
    train_parser.add_argument("--jobs", type=int, default=1, help="runs at once")
    train_parser.add_argument("--evaluate-epochs", type=float, default=20)
    for option in "--iterations", "--workers":
        train_parser.add_argument(option, type=int)
    for command_parser, function in (train_parser, run_training), (table_parser, print_table):
        command_parser.add_argument("directory", type=Path)
        command_parser.add_argument("--size", type=int, help="the input size, to train or to time at")
        command_parser.set_defaults(function=function)
    arguments = parser.parse_args()
    arguments.function(arguments)
