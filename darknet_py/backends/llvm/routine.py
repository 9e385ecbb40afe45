"""A kernel program whose tensors and sizes are run-time arguments."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from .ir import IrFunction, IrInt, Pointer
from .program import MAX_ARGUMENTS, Kernel, KernelProgram
from .target import CpuTarget


class KernelRoutine:
    """Steps of (kernel, integer arguments). Sizes are arguments, so one compilation serves all of `random=1`."""

    def __init__(self, steps: Sequence[tuple[Kernel, Sequence[int]]], target: CpuTarget) -> None:
        self._addresses = np.zeros(MAX_ARGUMENTS, np.uint64)
        self._step_count, self._lock = len(steps), threading.Lock()
        table = self._addresses.ctypes.data
        self._program = KernelProgram([(kernel, [table, *integers]) for kernel, integers in steps], target)

    def __call__(self, *tensors: Tensor) -> None:
        with self._lock:
            self._addresses[: len(tensors)] = [tensor.data_ptr() for tensor in tensors]
            self._program.run(0, self._step_count)


def load_operands(f: IrFunction, tensor_count: int, integer_count: int) -> tuple[list[Pointer], list[IrInt]]:
    """Emit loads of the call's tensor pointers and the step's integer arguments."""
    table, *arguments = f.load_arguments(1 + integer_count)
    return (
        [Pointer(f, (table + 2 * i).load_typed("ptr")) for i in range(tensor_count)],
        [argument.as_integer() for argument in arguments],
    )
