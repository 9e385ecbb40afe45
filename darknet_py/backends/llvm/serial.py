"""Helpers for the postprocessing kernels, which branch on their data and run on the calling thread."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .compiler import MachineCode
from .ir import IrFunction, IrInt, Vector
from .target import CpuTarget

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


class SerialKernels:
    """Compiled kernels that are called by index on the calling thread."""

    def __init__(self, ir_texts: Sequence[str], target: CpuTarget) -> None:
        llvm_type, suffix = f"<{target.lanes} x float>", f"v{target.lanes}f32"
        text = (
            f"declare {llvm_type} @llvm.exp.{suffix}({llvm_type})\ndeclare {llvm_type} "
            f"@llvm.pow.{suffix}({llvm_type}, {llvm_type})\n"
        )
        text += "".join(f"define void @kernel{index}{ir_text}" for index, ir_text in enumerate(ir_texts))
        self._code = MachineCode(text, target)
        self._functions: list[Callable[..., None]] = [
            _SIGNATURE(self._code.get_address(f"kernel{index}")) for index in range(len(ir_texts))
        ]

    def run(self, index: int, task: int, *addresses: int) -> None:
        self._functions[index]((ctypes.c_void_p * len(addresses))(*addresses), task, None)


@dataclass(frozen=True)
class LaneMask:
    """A condition for each lane."""

    f: IrFunction
    name: str

    @classmethod
    def compare_greater(cls, a: Vector, b: Vector) -> LaneMask:
        return cls(a.f, a.f.emit_value(f"fcmp ogt {a.f.vector_type} {a}, {b}"))

    @classmethod
    def compare_bits(cls, a: Vector, b: Vector) -> LaneMask:
        f, integers = a.f, f"<{a.f.lanes} x i32>"
        first, second = (f.emit_value(f"bitcast {f.vector_type} {operand} to {integers}") for operand in (a, b))
        return cls(f, f.emit_value(f"icmp eq {integers} {first}, {second}"))

    def __str__(self) -> str:
        return f"<{self.f.lanes} x i1> {self.name}"

    def __and__(self, other: LaneMask) -> LaneMask:
        return LaneMask(self.f, self.f.emit_value(f"and {self}, {other.name}"))

    def any(self) -> IrInt:
        bits = self.f.emit_value(f"bitcast {self} to i{self.f.lanes}")
        return IrInt(self.f, self.f.emit_value(f"icmp ne i{self.f.lanes} {bits}, 0"))

    def zero_lanes(self, vector: Vector) -> Vector:
        """Return `vector` with 0 in the lanes where the condition holds."""
        llvm_type = self.f.vector_type
        return Vector(self.f, self.f.emit_value(f"select {self}, {llvm_type} zeroinitializer, {llvm_type} {vector}"))


def emit_math_call(name: str, *operands: Vector) -> Vector:
    """Emit a call to the C library's `exp` or `pow`."""
    f = operands[0].f
    argument_list = ", ".join(f"{f.vector_type} {operand}" for operand in operands)
    return Vector(f, f.emit_value(f"call {f.vector_type} @llvm.{name}.v{f.lanes}f32({argument_list})"))
