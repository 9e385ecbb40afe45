"""Run cfgs forward and backward at a small size, and list those that are rejected.

python benchmarks/stock_cfgs.py DIRECTORY...
"""

import logging
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from darknet_py import DarknetError, read_cfg
from darknet_py.layers.base import LossContext
from darknet_py.network import Network

NOISE = np.random.default_rng(0).standard_normal(1 << 28, np.float32)  # drawn once; that is the slow part


def resize_to_smallest(graph):
    for size in (64, 128, 256):
        try:
            return graph.resized(size, size)
        except DarknetError:
            continue
    return graph


def initialize_parameter(param):
    if param.std:
        return NOISE[: param.size].reshape(param.shape) * np.float32(param.std)
    return np.full(param.shape, param.fill, np.float32)


def run_forward_backward(graph):
    network = Network(
        graph, {layer.index: {p.name: initialize_parameter(p) for p in layer.params()} for layer in graph.layers}
    )
    head_outputs = network(torch.rand(2, *graph.input))
    targets = torch.tensor([[[0.4, 0.5, 0.3, 0.2, 0]]] * 2) if graph.detectors else torch.tensor([0, 0])
    step = LossContext((graph.net.width, graph.net.height), 2)
    deltas = [
        head.compute_delta(head_output.detach(), targets, step).delta
        for head, head_output in zip(graph.heads, head_outputs)
    ]
    torch.autograd.backward(head_outputs, deltas or [torch.ones_like(head_outputs[0])])
    if not next(network.parameters()).grad.isfinite().all():
        raise ArithmeticError(f"{graph.path}: the first layer's gradient is not finite")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    counts = Counter()
    for directory in sys.argv[1:]:
        for path in sorted(Path(directory).glob("*.cfg")):
            try:
                run_forward_backward(resize_to_smallest(read_cfg(path)))
                counts[directory, "run"] += 1
            except DarknetError as error:
                counts[directory, "refused"] += 1
                print(error)
    for (directory, outcome), count in sorted(counts.items()):
        print(f"{directory}: {count} {outcome}")
