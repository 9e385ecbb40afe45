"""The inputs of the recordings, and how C's results for them are obtained and stored.

Random numbers come from RandomState, whose streams NumPy keeps unchanged, so that recordings stay valid.
"""

from pathlib import Path

import c_jobs
import numpy as np
import torch
from heads import stage_model

from darknet_py.comparison import jobs
from darknet_py.comparison.synthetic import BATCH_SIZE, collate_boxes
from darknet_py.comparison.training_step import build_training_graph, get_compared_iteration, record_training_step
from darknet_py.graph import read_cfg
from darknet_py.training.data.loader import TrainingBatch
from darknet_py.weights.io import read_weights

CASES = sorted((Path(__file__).resolve().parent.parent / "cases").glob("*.cfg"))
OUTPUT_SAMPLE_COUNT = 256  # of each layer's output, evenly spread
TENSOR_SAMPLE_COUNT = 16  # of each gradient and updated tensor
# No batch norm, branch or non-smooth activation, so C needs no correction. Of two equal keys, the first wins.
SEQUENTIAL_CFG = """[net] {keys} width=16 height=12 channels=3 batch=6 subdivisions=2 max_batches=12 learning_rate=.003
momentum=.8 decay=.2 burn_in=3 power=2
[convolutional] filters=6 size=3 stride=2 pad=1 activation=tanh
[convolutional] filters=16 size=3 pad=1 activation=linear learning_rate=.5
[yolo] classes=3 num=2 anchors=2,3,8,6"""
_COMMON_UPDATES = {
    "steps": "policy=steps steps=4,6 scales=.5,.1",
    "constant": "policy=constant",
    "step": "policy=step step=2 scale=.7",
    "exp": "policy=exp gamma=.8",
    "poly": "policy=poly",
    "adam": "adam=1 burn_in=0",
    "adam-keys": "adam=1 burn_in=0 B1=.7 B2=.9 eps=.5",
    "adam-small-gradients": "adam=1 burn_in=0 decay=0",  # as small as the default eps
}
UPDATES = {
    "pjreddie": _COMMON_UPDATES,
    "alexeyab": _COMMON_UPDATES
    | {"sgdr": "policy=sgdr sgdr_cycle=4 learning_rate_min=.001", "sigmoid": "policy=sigmoid gamma=.7 step=5"},
}
RESIZE_TARGET = 96, 64
RESIZES = [
    (fitting, width, height)
    for fitting in ("letterbox", "stretch", "crop")
    for width, height in [(768, 576), (333, 500), (41, 23), (96, 64), (1000, 37)]
]


def is_case_supported(fork, case):
    if fork == "alexeyab":
        return case.stem != "shortcut"  # it lacks alpha and beta, and aborts on shortcuts across sizes
    return read_cfg(case).dialect.name == fork


def generate_inputs(graph):
    """Return weights and a (C, H, W) image that do not depend on the package's own random numbers."""
    rng = np.random.RandomState(0)
    layer_weights = {
        layer.index: {
            param.name: np.float32(param.fill + rng.uniform(-1, 1, param.shape) * (param.std or 0.3))
            for param in layer.params()
        }
        for layer in graph.layers
    }
    return layer_weights, rng.randint(256, size=graph.input).astype(np.uint8)


def sample_values(output, count=OUTPUT_SAMPLE_COUNT):
    flat = np.ravel(output)
    return flat[np.linspace(0, flat.size - 1, min(flat.size, count)).astype(int)]


def write_cfg(directory, text, fork):
    """Write a cfg for C to read, and return its graph."""
    (path := Path(directory, "case.cfg")).write_text(text)
    return read_cfg(path, fork)


def generate_boxes(graph, rng):
    """Return (x, y, w, h, class) rows for IMAGES images. A detector's second image has none."""
    classes, boxes = min(head.label_class_count for head in graph.heads), []
    for count in (5, 0, 8) if graph.detectors else (1, 1, 1):
        sizes = rng.uniform(0.05, 0.7, (count, 2))
        centers = rng.uniform(sizes / 2, 1 - sizes / 2)
        boxes.append(np.float32(np.column_stack((centers, sizes, rng.randint(classes, size=count)))))
    return boxes


class StepCase:
    """One training step of a cfg in tests/cases, with `actual` as the trainer takes it."""

    def __init__(self, fork, path, directory):
        graph = read_cfg(path, fork)
        if not graph.heads:  # a [cost] gives any network a delta
            graph = write_cfg(directory, path.read_text() + "\n[cost]\n", fork)
        self.graph, self.weights, rng = build_training_graph(graph), generate_inputs(graph)[0], np.random.RandomState(1)
        self.images, self.boxes = (
            np.uint8(rng.randint(256, size=(BATCH_SIZE, *graph.input))),
            generate_boxes(graph, rng),
        )
        batch = TrainingBatch(
            torch.from_numpy(self.images).permute(0, 2, 3, 1).contiguous(), collate_boxes(graph, self.boxes)
        )
        self.iteration = get_compared_iteration(self.graph)
        self.actual = record_training_step(self.graph, self.weights, batch, self.iteration)

    def record_reference(self, library):
        """Return C's loss, and samples of its gradients and updated tensors, in the order of `actual`'s.

        C takes two things from `actual`, as in `compare`: the window of a [crop], which is random, and the delta
        before a layer for which C has no true gradient.
        """
        stage_model(library, self.graph, self.weights)
        crops = {
            layer.index: self.actual.outputs[layer.index] for layer in self.graph.layers if "crop" in layer.sections
        }
        sizes = {key: values.size for key, values in self.actual.updated_weights.items()}
        images = self.images / np.float32(255)
        step = library.run(jobs.run_training_step, images, self.boxes, self.iteration, crops, self.actual.deltas, sizes)
        recording = {"loss": np.float32(step.loss)}
        for name, tensors in ("gradients", step.gradients), ("updated", step.updated_weights):
            samples = [sample_values(tensors.get(key, np.float32([])), TENSOR_SAMPLE_COUNT) for key in sorted(sizes)]
            recording[f"{name}.sizes"], recording[name] = np.uint8(list(map(len, samples))), np.concatenate(samples)
        return recording


class UpdateCase:
    """Eight updates of SEQUENTIAL_CFG, each from two minibatches."""

    def __init__(self, fork, name, directory):
        self.graph = write_cfg(directory, "\n".join(SEQUENTIAL_CFG.format(keys=UPDATES[fork][name]).split()), fork)
        self.weights, rng = generate_inputs(self.graph)[0], np.random.RandomState(2)
        scale = 1e-7 if name == "adam-small-gradients" else 1
        self.minibatches = [
            (np.float32(rng.uniform(0, scale, (BATCH_SIZE, *self.graph.input))), generate_boxes(self.graph, rng))
            for _ in range(16)
        ]

    def sample_changes(self, weights):
        """Return the change from the initial weights, with a row for each tensor."""
        changes = [
            weights[index][name] - self.weights[index][name] for index in (0, 1) for name in ("weights", "biases")
        ]
        return np.stack([np.resize(sample_values(change, 64), 64) for change in changes])

    def record_reference(self, library):
        stage_model(library, self.graph, self.weights)
        job = c_jobs.train_with_adam if self.graph.net.adam else c_jobs.train_with_sgd
        losses = library.run(job, self.minibatches, "trained.weights")
        weights = read_weights(library.work_directory / "trained.weights", self.graph).layer_weights
        return {"losses": np.float32(losses), "changes": self.sample_changes(weights)}


def generate_image(width, height):
    """Return (H, W, 3) BGR noise."""
    return np.uint8(np.random.RandomState(3).randint(256, size=(height, width, 3)))


def record_resize(library, fitting, width, height):
    """Return samples of C's resized image, and the rows that they are from."""
    image = generate_image(width, height)[..., ::-1].transpose(2, 0, 1) / np.float32(255)
    resized = library.run(c_jobs.resize_image, image, *RESIZE_TARGET, fitting)
    rows = np.flatnonzero(resized.mean((0, 2)) > 0.01)  # C blackens the last row at some heights
    return {"rows": np.uint8(rows), "values": sample_values(resized[:, rows])}
