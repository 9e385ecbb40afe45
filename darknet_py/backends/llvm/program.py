"""Run a sequence of kernels on several threads without returning to Python."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .compiler import MachineCode
from .ir import FLOAT_BYTES
from .openmp import get_thread_count
from .scheduler import COUNTER_STRIDE, STEP_FIELD_COUNT
from .scheduler import MAX_ARGUMENTS as MAX_ARGUMENTS
from .target import CpuTarget
from .thread_pool import get_scheduler


@dataclass(frozen=True)
class Kernel:
    """A function to call once for each task in range(task_count), in any order and on any thread."""

    ir_text: str
    task_count: int
    scratch_size: int = 0  # floats of private memory that a task needs


def allocate_aligned(float_count: int) -> np.ndarray:
    """Return zeros aligned to a cache line. NumPy requests huge pages, which torch does not."""
    allocation = np.zeros(float_count + 16, np.float32)
    start = -allocation.ctypes.data % 64 // FLOAT_BYTES
    return allocation[start : start + float_count]


class KernelProgram:
    """Compiled steps, each a kernel and its argument addresses. Not thread-safe."""

    def __init__(
        self, steps: Sequence[tuple[Kernel, Sequence[int]]], target: CpuTarget, previous: KernelProgram | None = None
    ) -> None:
        """Compile the kernels, reusing those that `previous` has compiled."""
        self._functions: dict[str, tuple[int, MachineCode]] = dict(previous._functions) if previous else {}
        texts = dict.fromkeys(kernel.ir_text for kernel, _ in steps)
        if new_texts := [text for text in texts if text not in self._functions]:
            code = MachineCode("".join(f"define void @kernel{i}{text}" for i, text in enumerate(new_texts)), target)
            self._functions |= {text: (code.get_address(f"kernel{i}"), code) for i, text in enumerate(new_texts)}
        self._steps = np.zeros((len(steps), STEP_FIELD_COUNT), np.uint64)
        for row, (kernel, addresses) in zip(self._steps, steps):
            row[: 2 + len(addresses)] = self._functions[kernel.ir_text][0], kernel.task_count, *addresses
        self._scratch_size = -(-max((kernel.scratch_size for kernel, _ in steps), default=0) // 1024) * 1024
        self._scratch = allocate_aligned(0)
        self._scheduler = get_scheduler(target)

    def run(self, start: int, stop: int) -> None:
        """Run steps `start` to `stop` on get_thread_count() threads, without the GIL."""
        thread_count = get_thread_count()
        if self._scratch.size < thread_count * self._scratch_size:
            self._scratch = allocate_aligned(thread_count * self._scratch_size)
        counters = np.zeros((stop - start, thread_count + 1, COUNTER_STRIDE), np.uint64)
        addresses = (array.ctypes.data for array in (self._steps[start:], counters, self._scratch))
        self._scheduler.run_job((*addresses, stop - start, self._scratch_size), thread_count)
