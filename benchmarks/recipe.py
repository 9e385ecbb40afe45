"""Fine-tune yolov4-tiny with both recipes, and print the tables of docs/fine-tuning.md.

    python benchmarks/recipe.py ../shared --processes 15                      everything, for a GPU with 16 cores
    python benchmarks/recipe.py ../shared --tasks cards --seeds 1 --no-variants   about 9 minutes of one CPU core

The directory has models/yolov4-tiny, datasets/cards, datasets/uav and bccd. Each run is scored with its final weights.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import darknet_py as dn
from darknet_py.cfg.edit import edit_text
from darknet_py.cfg.settings import RECIPES
from darknet_py.layers.heads._loss import compute_loss
from darknet_py.training import adamw, schedule, trainer
from darknet_py.training.data import augment
from darknet_py.training.schedule import make_schedule_edits
from darknet_py.utils.tables import format_table
from darknet_py.weights.io import write_weights

MODEL = "models/yolov4-tiny/yolov4-tiny"
BACKBONE_LAYER_COUNT = 27  # up to the first convolution at stride 32; the six later ones start from random values
SHORTER_RUN_FRACTIONS = 0.3, 0.4, 0.5, 0.7


class Task(NamedTuple):
    """A data set with the options of `init`. None is init's default."""

    data: str
    size: int | None
    iterations: int | None = 500
    from_backbone: bool = False


TASKS = {
    "cards": Task("datasets/cards/obj.data", 256),
    "uav": Task("datasets/uav/obj.data", 320),
    "bccd": Task("bccd/bccd.data", 256),
    "cards-backbone": Task("datasets/cards/obj.data", 256, from_backbone=True),
    "bccd-backbone": Task("bccd/bccd.data", 128, 150, from_backbone=True),
    "cards-default": Task("datasets/cards/obj.data", None, None),
}
ABLATED_TASKS = "cards", "uav", "bccd"
SHORTENED_TASKS = "cards", "uav"
ABLATIONS = {  # each is the arguments of `patch.object` that remove one part of the recipe
    "Darknet's loss": (
        trainer.Trainer,
        "compute_loss",
        lambda self, _, *arguments: compute_loss(self.graph.heads, *arguments),
    ),
    "Darknet's SGD and steps": (trainer, "AveragedAdamW", trainer.Optimizer),
    "no moving average": (adamw, "AVERAGE_WINDOW_FRACTION", 0),
    "the cfg's mosaic and jitter": (augment, "apply_augmentation_schedule", lambda graph, _: graph),
    "mosaic to the end": (schedule, "MOSAIC_FRACTION", 1),
}


class Run(NamedTuple):
    """The settings of one training run, apart from its seed."""

    task: str
    recipe: str
    ablation: str | None = None
    length_fraction: float = 1


def create_project(arguments, directory, task_name, recipe):
    """Write the task's project. BCCD is scored on its valid and test images together."""
    task, cfg = TASKS[task_name], arguments.shared / f"{MODEL}.cfg"
    project = dn.init_project(
        arguments.shared / task.data,
        cfg,
        directory / f"{task_name}-{recipe}",
        weights=directory / "backbone" if task.from_backbone else None,
        size=64 if arguments.tiny else task.size,
        iterations=10 if arguments.tiny else task.iterations,
        recipe=recipe,
    )
    valid_list, test_list = (project.data.with_name(f"{split}.txt") for split in ("valid", "test"))
    if project.images.get("test"):
        valid_list.write_text(valid_list.read_text() + test_list.read_text())
    return project


def train_model(project, run, seed, **options):
    """Train from a copy of the project's cfg in a temporary directory, and return the model."""
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        graph, cfg = dn.read_cfg(project.cfg), Path(directory, "run.cfg")
        edits = make_schedule_edits(graph, round(run.length_fraction * graph.net.max_batches))
        cfg.write_text(edit_text(project.cfg.read_text(), graph.sections, {0: edits}))
        if run.ablation:
            stack.enter_context(patch.object(*ABLATIONS[run.ablation]))
        return dn.train(project.data, cfg, project.weights, backup=directory, seed=seed, **options)


def measure_accuracy(project, run, seed):
    """Return AP@[.5:.95], AP50 and F1 at the threshold 0.25, in percent."""
    model = train_model(project, run, seed, workers=0)  # a worker would not see an ablation's patch
    figures = dn.evaluate(model, project.data, "coco").figures
    scores = 100 * np.array([figures["AP"], figures["AP50"], dn.evaluate(model, project.data).counts.f1])
    print(*run, seed, scores.round(1), file=sys.stderr, flush=True)
    return scores


def measure_iteration_seconds(project, run):
    """Return the median time of an iteration, loading included, in the second half of a short run."""
    times = []
    train_model(project, run, 0, callback=lambda _: times.append(time.perf_counter()))
    return float(np.median(np.diff(times)[(len(times) - 1) // 2 :]))


def print_tables(scores):
    """Print the mean over seeds of each run's scores."""
    means = {run: np.mean(values, 0) for run, values in scores.items()}
    rows = [("task", "darknet: AP (AP50)", "dynamic: AP (AP50)", "gain", "F1 at 0.25", "images to reach darknet's AP")]
    for task in (task for task in TASKS if Run(task, "dynamic") in means):
        old, new = (means[Run(task, recipe)] for recipe in RECIPES)
        shorter_runs = [run for run in means if run.task == task and run.length_fraction < 1]
        fraction = min((run.length_fraction for run in shorter_runs if means[run][0] >= old[0]), default=1)
        accuracy_cells = (f"{ap:.1f} ({ap50:.1f})" for ap, ap50, _ in (old, new))
        f1_cell, fraction_cell = f"{old[2]:.1f} to {new[2]:.1f}", f"{fraction:.0%}" if shorter_runs else ""
        rows.append((task, *accuracy_cells, f"{new[0] - old[0]:+.1f}", f1_cell, fraction_cell))
    print(format_table(rows, "<>"), end="\n\n")
    if ablated_tasks := sorted({run.task for run in means if run.ablation}):
        rows = [("change in AP with", *ablated_tasks)]
        for ablation in ABLATIONS:
            changes = (means[Run(task, "dynamic", ablation)] - means[Run(task, "dynamic")] for task in ablated_tasks)
            rows.append((ablation, *(f"{change[0]:+.1f}" for change in changes)))
        print(format_table(rows, "<>"))
    variances = [np.var(values, 0, ddof=1)[0] for values in scores.values() if len(values) > 1]
    if variances:
        print(f"The standard deviation of AP between seeds is {np.mean(variances) ** 0.5:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--no-variants", action="store_true", help="omit the ablations and the shorter runs")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--processes", type=int, default=1, help="concurrent training runs")
    parser.add_argument("--tiny", action="store_true", help="10 iterations at 64 pixels, to check the script")
    arguments = parser.parse_args()
    runs = [Run(task, recipe) for task in reversed(TASKS) for recipe in RECIPES]  # the longest first
    variants = [Run(task, "dynamic", ablation) for task in ABLATED_TASKS for ablation in ABLATIONS]
    variants += [Run(task, "dynamic", None, fraction) for task in SHORTENED_TASKS for fraction in SHORTER_RUN_FRACTIONS]
    runs = [run for run in runs + ([] if arguments.no_variants else variants) if run.task in arguments.tasks]
    os.environ["OMP_NUM_THREADS"] = "1"  # for the child processes
    executor = ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as directory:
        model = dn.load(*(arguments.shared / f"{MODEL}.{suffix}" for suffix in ("cfg", "weights")), device="cpu")
        write_weights(
            Path(directory, "backbone"), model.graph, model.get_layer_weights(), model.header, BACKBONE_LAYER_COUNT
        )
        with executor:
            keys = [(task, recipe) for task in arguments.tasks for recipe in RECIPES]
            projects = dict(zip(keys, executor.map(partial(create_project, arguments, Path(directory)), *zip(*keys))))
            jobs = [(projects[run[:2]], run, seed) for run in runs for seed in range(arguments.seeds)]
            scores = defaultdict(list)
            for (_, run, _), result in zip(jobs, executor.map(measure_accuracy, *zip(*jobs))):
                scores[run].append(result)
        print_tables(scores)
        task = runs[0].task
        old, new = (measure_iteration_seconds(projects[task, x], Run(task, x, None, 0.2)) for x in RECIPES)
        print(f"An iteration of {task} takes {1000 * old:.1f} ms, and {1000 * new:.1f} ms ({new / old:.2f}×)")


if __name__ == "__main__":
    main()
