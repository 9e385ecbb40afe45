"""A plan's steps for one batch size, with their memory and machine code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import groupby

import numpy as np

from darknet_py.inference.preprocess import PlannedImage

from .arena import Arena, BufferView
from .plan import KernelPlan, PlanStep
from .program import Kernel, KernelProgram
from .resize import ResizeKernel
from .target import CpuTarget

Call = Callable[[], object]


class BatchSchedule:
    """Steps grouped into stages. A batched stage runs once; any other stage runs once per image.

    A buffer holds all images only if it outlives its stage or a batched step uses it.
    """

    def __init__(
        self,
        plan: KernelPlan,
        image_count: int,
        constants: Arena,
        target: CpuTarget,
        previous: BatchSchedule | None = None,
    ) -> None:
        self.image_count, self.steps, self._target = image_count, plan.build_steps(image_count), target
        stages = [list(steps) for _, steps in groupby(self.steps, lambda step: step.batched)]
        if not stages or stages[0][0].batched:
            stages.insert(0, [])  # the first stage also loads each image
        self.arena = arena = _allocate_arena(plan, stages, image_count, constants)
        self._inputs = [_crop_center(arena.get_batch(view), *plan.size) for view in plan.input_views]
        self._outputs = [arena.get_batch(view) for view in plan.outputs]
        # (step, image index) in execution order, in one list per loaded image.
        self._steps_by_image = [[(step, image_index) for step in stages[0]] for image_index in range(image_count)]
        for stage in stages[1:]:
            repeat_count = 1 if stage[0].batched else image_count
            self._steps_by_image[-1] += [(step, image_index) for image_index in range(repeat_count) for step in stage]

        def get_address(view: BufferView, image_index: int) -> int:
            return (constants if view.buffer in constants.spans else arena).get_array(view, image_index).ctypes.data

        kernels = [
            (step.operation, [get_address(view, image_index) for view in step.views])
            for steps in self._steps_by_image
            for step, image_index in steps
            if isinstance(step.operation, Kernel)
        ]
        self._program: KernelProgram = KernelProgram(kernels, target, previous._program if previous else None)
        self._calls: list[list[Call]] = [[] for _ in range(image_count)]
        for batch_index, _, call in self.iter_calls(lambda step: None):
            self._calls[batch_index].append(call)

    def run(
        self, images: np.ndarray | Sequence[PlannedImage], prepare: Callable[[PlanStep], None] | None = None
    ) -> list[np.ndarray]:
        """Return the outputs for `image_count` images. For one image, `prepare` can be called before each layer."""
        calls_by_image = self._calls
        if prepare:
            layers = self.iter_calls(lambda step: step.fused_op.last.index)
            calls_by_image = [[part for _, step, call in layers for part in (partial(prepare, step), call)]]
        for batch_index, calls in enumerate(calls_by_image):
            self.load_image(images[batch_index], batch_index)
            for call in calls:
                call()
        return [output.copy("K") for output in self._outputs]

    def load_image(self, image: np.ndarray | PlannedImage, batch_index: int) -> None:
        for i, inputs in enumerate(self._inputs):
            if isinstance(image, np.ndarray):
                inputs[batch_index % len(inputs)] = image
            else:
                self._resize_kernels[i](*image, batch_index % len(inputs))

    @cached_property
    def _resize_kernels(self) -> list[ResizeKernel]:
        return [ResizeKernel(inputs, self._target) for inputs in self._inputs]

    def iter_calls(self, key: Callable[[PlanStep], object]) -> Iterator[tuple[int, PlanStep, Call]]:
        """Yield (batch index, first step, call). Consecutive kernels with the same `key` share one call."""
        stop = 0
        for batch_index, steps in enumerate(self._steps_by_image):
            groups = groupby(steps, lambda entry: key(entry[0]) if isinstance(entry[0].operation, Kernel) else entry)
            for _, ((step, image_index), *rest) in groups:
                if isinstance(step.operation, Kernel):
                    start, stop = stop, stop + 1 + len(rest)
                    yield batch_index, step, partial(self._program.run, start, stop)
                else:
                    operands = [
                        self.arena.get_batch(view, None if step.batched else image_index) for view in step.views
                    ]
                    yield batch_index, step, partial(_run_array_function, step.operation, *operands)


def _allocate_arena(plan: KernelPlan, stages: list[list[PlanStep]], image_count: int, constants: Arena) -> Arena:
    uses = [[[v for v in step.views if v.buffer not in constants.spans] for step in stage] for stage in stages]
    uses[0].insert(0, plan.input_views)
    uses.append([plan.outputs])
    stage_counts = Counter(buffer for stage in uses for buffer in {v.buffer for views in stage for v in views})
    batched = [view for stage in stages for step in stage if step.batched for view in step.views]
    batch_buffers = {view.buffer for view in (*batched, *plan.outputs)} | {b for b, n in stage_counts.items() if n > 1}
    lifetimes = []
    for stage, steps in zip(uses, [*stages, []]):
        repeats = image_count > 1 and not (steps and steps[0].batched)
        # A stage that repeats needs these buffers from its start to its end.
        live_views = [view for views in stage for view in views if view.buffer in batch_buffers] if repeats else []
        lifetimes += [live_views, *stage, live_views]
    return Arena(lifetimes, {buffer: image_count for buffer in batch_buffers if buffer.per_image})


@np.errstate(all="ignore")  # the check of the network's output reports an overflow
def _run_array_function(function: Callable[..., np.ndarray], *operands: np.ndarray) -> None:
    *inputs, out = operands
    out[...] = function(*inputs)


def _crop_center(padded: np.ndarray, height: int, width: int) -> np.ndarray:
    padding = (padded.shape[3] - width) // 2
    return padded[:, :, padding : padding + height, padding : padding + width]
