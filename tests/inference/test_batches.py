"""The batch loop, with a stub network."""

import traceback
from dataclasses import replace
from operator import itemgetter

import numpy as np
import pytest

import darknet_py as dn
from darknet_py.backends.llvm.backend import LlvmBackend
from darknet_py.backends.llvm.resize import ResizeKernel
from darknet_py.inference import preprocess
from darknet_py.inference.batches import InferenceTask
from darknet_py.layers.base import Shape


@pytest.fixture
def task():
    """Each output is the image's first value, and the image count of its batch."""
    return InferenceTask(
        input=Shape(3, 8, 8),
        fitting="stretch",
        collate=list,
        forward=lambda images: [int(image.pixels[0, 0, 0]) for image in images],
        postprocess=lambda values, plans: [(value, len(plans)) for value in values],
        batch_size=3,
        decode_thread_count=2,
    )


def create_item(index):
    return index, np.full((2, 2, 3), index, np.uint8)


@pytest.mark.parametrize("prefetch", [False, True])
def test_outputs_and_errors_keep_item_order(task, prefetch):
    items = [(index, b"not an image") if index in (1, 3, 4, 5) else create_item(index) for index in range(8)]
    events = []
    for result in task.run_batches(items, itemgetter(1), prefetch=prefetch, on_error=lambda _: events.append("error")):
        events.append((result.item[0], *result.output))
    assert events == [(0, 0, 2), "error", (2, 2, 2), "error", "error", "error", (6, 6, 2), (7, 7, 2)]


@pytest.mark.parametrize("prefetch", [False, True])
def test_an_error_of_the_iterator_follows_the_results_of_its_earlier_items(task, prefetch):
    def generate_items():
        yield from map(create_item, range(4))
        raise ConnectionError

    indices = []
    with pytest.raises(ConnectionError):
        for result in task.run_batches(generate_items(), itemgetter(1), prefetch=prefetch):
            indices.append(result.item[0])
    assert indices == [0, 1, 2, 3]


@pytest.mark.parametrize("prefetch", [False, True])
def test_only_prefetching_reads_ahead_and_stopping_leaves_the_iterator_open(task, prefetch):
    items = (create_item(index) for index in range(100))
    results = replace(task, batch_size=1).run_batches(items, itemgetter(1), prefetch=prefetch)
    next(results)
    results.close()
    next_index, _ = next(items)
    assert 1 < next_index < 20 if prefetch else next_index == 1


@pytest.mark.parametrize("path", ["compiled", "eager"])
@pytest.mark.parametrize("options", [[], ["--json"], ["--csv", "--out", "drawn"], None], ids=str)
def test_detect_resizes_within_12_package_frames(cli, root, demo_image, monkeypatch, options, path):
    monkeypatch.setattr(LlvmBackend, "can_compile", lambda _: path == "compiled")
    owner, name = (ResizeKernel, "__call__") if path == "compiled" else (preprocess, "resize_bilinear")
    resize, stacks = getattr(owner, name), []

    def record_stack(*arguments):
        frames = traceback.extract_stack()
        stacks.append([frame.name for frame in frames if frame.filename.startswith(str(root / "darknet_py"))])
        return resize(*arguments)

    monkeypatch.setattr(owner, name, record_stack)
    if options is None:
        dn.load("demo").detect(demo_image)
    else:
        assert cli("detect", "demo", demo_image, *options).status == 0
    (stack,) = stacks
    assert stack[0] == ("detect" if options is None else "main") and len(stack) <= 12, " ".join(stack)
