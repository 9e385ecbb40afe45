"""Emit LLVM IR with Python operators and `for` loops.

A kernel generator is a Python function that runs once, at compile time. Arithmetic on IrInt, Pointer and
Vector appends instructions to an IrFunction. `for i in f.emit_loop(0, n)` emits a run-time loop, and
`for i in range(n)` unrolls.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

FLOAT_BYTES = 4
DECLARATIONS = """
declare i64 @llvm.smin.i64(i64, i64)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
declare void @llvm.x86.sse2.pause()
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
declare void @llvm.aarch64.isb(i32)
""" + "".join(
    f"declare <{lanes} x float> @llvm.{name}.v{lanes}f32(<{lanes} x float>)\n"
    for name in ("sqrt", "arithmetic.fence")
    for lanes in (4, 8, 16)
)


class IrFunction:
    """The body of `void f(ptr arguments, i64 task, ptr scratch)`, with vectors of `lanes` floats."""

    def __init__(self, lanes: int = 1) -> None:
        self.lanes = lanes
        self.vector_type = f"<{lanes} x float>"
        self.task = IrInt(self, "%task")
        self.scratch = Pointer(self, "%scratch")
        self._variables: list[str] = []
        self._lines: list[str] = []

    def render_ir(self) -> str:
        """Return the definition without its name, so that identical kernels have identical IR."""
        body = "\n".join(self._variables + self._lines)
        return f"(ptr %arguments, i64 %task, ptr %scratch) #0 {{\n{body}\nret void\n}}\n"

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def emit_value(self, instruction: str) -> str:
        """Append an instruction and return the SSA name of its result."""
        name = f"%v{len(self._lines)}"
        self.emit(f"{name} = {instruction}")
        return name

    def load_arguments(self, count: int) -> list[Pointer]:
        addresses = [self.emit_value(f"getelementptr ptr, ptr %arguments, i64 {i}") for i in range(count)]
        return [Pointer(self, self.emit_value(f"load ptr, ptr {address}")) for address in addresses]

    def format_splat(self, element: str) -> str:
        return f"<{', '.join([element] * self.lanes)}>"

    def emit_shuffle(self, llvm_type: str, a: object, b: object, lanes: Iterable[int]) -> str:
        indices = [f"i32 {lane}" for lane in lanes]
        return self.emit_value(
            f"shufflevector {llvm_type} {a}, {llvm_type} {b}, <{len(indices)} x i32> <{', '.join(indices)}>"
        )

    def emit_alloca(self, llvm_type: str) -> Pointer:
        """Allocate stack space for one value of `llvm_type`."""
        name = f"%variable{len(self._variables)}"
        self._variables.append(f"{name} = alloca {llvm_type}")
        return Pointer(self, name)

    def make_constant(self, value: float) -> Vector:
        float32_value = struct.unpack("f", struct.pack("f", value))[0]
        return Vector(self, self.format_splat(f"float 0x{struct.pack('>d', float32_value).hex()}"))

    def make_variable(self, initial: Vector) -> Pointer:
        """Allocate a mutable vector, which LLVM promotes to a register."""
        address = self.emit_alloca(self.vector_type)
        address.store(initial)
        return address

    def emit_loop(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        """Emit a loop like `range` with a positive step. The Python body runs at most once."""
        if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
            yield from range(start, stop, step)
            return
        n = len(self._lines)
        self.emit(f"br label %before{n}\nbefore{n}:")
        entry_condition = self.emit_value(f"icmp slt i64 {start}, {stop}")
        self.emit(f"br i1 {entry_condition}, label %body{n}, label %after{n}\nbody{n}:")
        yield IrInt(self, self.emit_value(f"phi i64 [{start}, %before{n}], [%next{n}, %latch{n}]"))
        self.emit(f"br label %latch{n}\nlatch{n}:\n%next{n} = add nsw i64 %v{n + 3}, {step}")
        loop_condition = self.emit_value(f"icmp slt i64 %next{n}, {stop}")
        self.emit(f"br i1 {loop_condition}, label %body{n}, label %after{n}\nafter{n}:")

    @contextmanager
    def emit_if(self, condition: IrInt) -> Iterator[None]:
        n = len(self._lines)
        self.emit(f"br i1 {condition}, label %then{n}, label %end{n}\nthen{n}:")
        yield
        self.emit(f"br label %end{n}\nend{n}:")

    @contextmanager
    def emit_retry_block(self) -> Iterator[Callable[[], None]]:
        """Start a block, and yield a function that emits a jump back to its start."""
        label = f"repeat{len(self._lines)}"
        self.emit(f"br label %{label}\n{label}:")
        yield lambda: self.emit(f"br label %{label}\nunreached{len(self._lines)}:")

    def emit_barrier(self) -> None:
        """Keep LLVM from moving loads across this point."""
        self.emit('fence syncscope("singlethread") seq_cst')

    def emit_min(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return IrInt(self, self.emit_value(f"call i64 @llvm.smin.i64(i64 {a}, i64 {b})"))

    def emit_lookup(self, table: list[int], index: Index) -> Index:
        if table == list(range(len(table))):
            return index
        entries = ", ".join(f"i8 {entry}" for entry in table)
        entry = self.emit_value(f"extractelement <{len(table)} x i8> <{entries}>, i64 {index}")
        return IrInt(self, self.emit_value(f"zext i8 {entry} to i64"))

    def is_in_range(self, index: Index, stop: Index) -> IrInt:
        """Emit the condition 0 <= index < stop."""
        return IrInt(self, self.emit_value(f"icmp ult i64 {index}, {stop}"))

    def is_equal(self, a: Index, b: Index) -> IrInt:
        return IrInt(self, self.emit_value(f"icmp eq i64 {a}, {b}"))

    def emit_select(self, condition: IrInt, a: Pointer, b: Pointer) -> Pointer:
        return Pointer(self, self.emit_value(f"select i1 {condition}, ptr {a.emit_address()}, ptr {b.emit_address()}"))


@dataclass(frozen=True)
class IrInt:
    """A 64-bit integer, or a condition, known only at run time. Division is unsigned."""

    f: IrFunction
    name: str

    def __str__(self) -> str:
        return self.name

    def _emit_binary(self, operation: str, other: Index) -> IrInt:
        return IrInt(self.f, self.f.emit_value(f"{operation} {self}, {other}"))

    def __add__(self, other: Index) -> IrInt:
        return self if other == 0 else self._emit_binary("add i64", other)

    def __sub__(self, other: Index) -> IrInt:
        return self._emit_binary("sub i64", other)

    def __rsub__(self, other: int) -> IrInt:
        return IrInt(self.f, self.f.emit_value(f"sub i64 {other}, {self}"))

    def __mul__(self, other: Index) -> IrInt:
        return self if other == 1 else self._emit_binary("mul i64", other)

    def __floordiv__(self, other: Index) -> IrInt:
        return self._emit_binary("udiv i64", other)

    def __mod__(self, other: Index) -> IrInt:
        return self._emit_binary("urem i64", other)

    def __and__(self, other: IrInt) -> IrInt:
        return self._emit_binary("and i1", other)

    __radd__ = __add__
    __rmul__ = __mul__


Index = IrInt | int


@dataclass(frozen=True)
class Pointer:
    """An address with offsets in floats. Constant offsets are deferred and folded into the load or store."""

    f: IrFunction
    base: str
    offset: int = 0

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int):
            return replace(self, offset=self.offset + offset)
        return replace(self, base=self.f.emit_value(f"getelementptr float, ptr {self.base}, i64 {offset}"))

    def emit_address(self) -> str:
        if not self.offset:
            return self.base
        return self.f.emit_value(f"getelementptr float, ptr {self.base}, i64 {self.offset}")

    def as_operand(self) -> str:
        """Return the address with its LLVM type."""
        return f"ptr {self.emit_address()}"

    def load_typed(self, llvm_type: str, align: int = FLOAT_BYTES) -> str:
        return self.f.emit_value(f"load {llvm_type}, {self.as_operand()}, align {align}")

    def store_typed(self, llvm_type: str, value: object) -> None:
        self.f.emit(f"store {llvm_type} {value}, {self.as_operand()}, align {FLOAT_BYTES}")

    def as_integer(self) -> IrInt:
        """Reinterpret the address as an integer, for integers passed as pointer arguments."""
        return IrInt(self.f, self.f.emit_value(f"ptrtoint ptr {self.emit_address()} to i64"))

    def load(self) -> Vector:
        return Vector(self.f, self.load_typed(self.f.vector_type))

    def load_int64(self) -> IrInt:
        """Load the int64 at this address, which occupies two floats."""
        return IrInt(self.f, self.load_typed("i64"))

    def store(self, vector: Vector) -> None:
        self.store_typed(self.f.vector_type, vector)

    def broadcast(self) -> Vector:
        """Load the float at this address into every lane."""
        scalar = self.load_typed("<1 x float>")
        mask = f"<{self.f.lanes} x i32> zeroinitializer"
        return Vector(self.f, self.f.emit_value(f"shufflevector <1 x float> {scalar}, <1 x float> poison, {mask}"))

    def prefetch(self) -> None:
        """Prefetch this cache line into L2. The address need not be valid."""
        self.f.emit(f"call void @llvm.prefetch.p0({self.as_operand()}, i32 0, i32 2, i32 1)")


@dataclass(frozen=True)
class Vector:
    """`lanes` floats. LLVM may fuse a product with a sum, and reorders nothing else."""

    f: IrFunction
    name: str

    def __str__(self) -> str:
        return self.name

    def _to_vector(self, other: Vector | float) -> Vector:
        return other if isinstance(other, Vector) else self.f.make_constant(other)

    def _emit_binary(self, operation: str, other: Vector | float) -> Vector:
        instruction = f"{operation} contract {self.f.vector_type} {self}, {self._to_vector(other)}"
        return Vector(self.f, self.f.emit_value(instruction))

    def __add__(self, other: Vector | float) -> Vector:
        return self._emit_binary("fadd", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._emit_binary("fsub", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self if other == 1 else self._emit_binary("fmul", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._emit_binary("fdiv", other)

    def _emit_compare_select(self, comparison: str, other: Vector | float) -> Vector:
        llvm_type, bound = self.f.vector_type, self._to_vector(other)
        replaced = self.f.emit_value(f"fcmp {comparison} {llvm_type} {bound}, {self}")
        choice = f"select <{self.f.lanes} x i1> {replaced}, {llvm_type} {bound}, {llvm_type} {self}"
        return Vector(self.f, self.f.emit_value(choice))

    def maximum(self, other: Vector | float) -> Vector:
        """Emit the lanewise maximum. A NaN in `self` propagates."""
        return self._emit_compare_select("ogt", other)

    def apply_leaky(self, slope: float) -> Vector:
        """Emit max(self, self * slope), for a positive `slope`.

        Both operands are NaN or neither is, so any maximum instruction will do. NEON needs two for `maximum`.
        """
        llvm_type = self.f.vector_type
        call = f"call nnan {llvm_type} @llvm.maxnum.v{self.f.lanes}f32({llvm_type} {self}, {llvm_type} {self * slope})"
        return Vector(self.f, self.f.emit_value(call))

    def minimum(self, other: Vector | float) -> Vector:
        return self._emit_compare_select("olt", other)

    def shift_bits(self, bit_count: int) -> Vector:
        """Shift each float's bit pattern to the left."""
        llvm_type = f"<{self.f.lanes} x i32>"
        return self._bitcast_from(
            llvm_type,
            self.f.emit_value(
                f"shl {llvm_type} {self._bitcast_to(llvm_type)}, {self.f.format_splat(f'i32 {bit_count}')}"
            ),
        )

    def arithmetic_fence(self) -> Vector:
        """Return the same value, which LLVM may neither fuse nor reorder with later arithmetic."""
        return self._call_intrinsic("arithmetic.fence")

    def sqrt(self) -> Vector:
        return self._call_intrinsic("sqrt")

    def shuffle(self, other: Vector, lanes: Sequence[int]) -> Vector:
        """Select `lanes` from the concatenation of `self` and `other`."""
        return Vector(self.f, self.f.emit_shuffle(self.f.vector_type, self, other, lanes))

    def mask_tail(self, count: int) -> Vector:
        """Zero all lanes from index `count` on."""
        lanes = self.f.lanes
        if count >= lanes:
            return self
        return self.shuffle(self.f.make_constant(0), [i if i < count else lanes + i for i in range(lanes)])

    def pack_int16(self, high: Vector) -> Vector:
        """Pack the low 16 bits of `self` and of `high` into the low and high half of each lane."""
        count = 2 * self.f.lanes
        int16_type = f"<{count} x i16>"
        indices = [count + i if i % 2 else i for i in range(count)]
        pairs = self.f.emit_shuffle(
            int16_type, self._bitcast_to(int16_type), high.shift_bits(16)._bitcast_to(int16_type), indices
        )
        return self._bitcast_from(int16_type, pairs)

    def add_pair_products(self, a: Vector, b: Vector) -> Vector:
        """Add the products of the int16 pairs of `a` and `b` to the int32 lanes of `self`.

        LLVM knows this pattern as vpmaddwd and an addition, or as vpdpwssd where there is VNNI.
        """
        f, count = self.f, 2 * self.f.lanes
        int16_type, wide_type, sum_type = f"<{count} x i16>", f"<{count} x i32>", f"<{f.lanes} x i32>"
        x, y = (
            f.emit_value(f"sext {int16_type} {operand._bitcast_to(int16_type)} to {wide_type}") for operand in (a, b)
        )
        products = f.emit_value(f"mul {wide_type} {x}, {y}")
        even, odd = (f.emit_shuffle(wide_type, products, "poison", range(first, count, 2)) for first in (0, 1))
        pairs = f.emit_value(f"add {sum_type} {even}, {odd}")
        total = self._bitcast_from(sum_type, f.emit_value(f"add {sum_type} {self._bitcast_to(sum_type)}, {pairs}"))
        return total.arithmetic_fence()  # otherwise LLVM reorders the sums and spills registers

    def convert_from_int32(self) -> Vector:
        """Convert lanes that hold int32 bit patterns to the nearest floats."""
        llvm_type = f"<{self.f.lanes} x i32>"
        return Vector(
            self.f, self.f.emit_value(f"sitofp {llvm_type} {self._bitcast_to(llvm_type)} to {self.f.vector_type}")
        )

    def _call_intrinsic(self, intrinsic: str) -> Vector:
        llvm_type = self.f.vector_type
        return Vector(
            self.f, self.f.emit_value(f"call {llvm_type} @llvm.{intrinsic}.v{self.f.lanes}f32({llvm_type} {self})")
        )

    def _bitcast_to(self, llvm_type: str) -> str:
        return self.f.emit_value(f"bitcast {self.f.vector_type} {self} to {llvm_type}")

    def _bitcast_from(self, llvm_type: str, bits: str) -> Vector:
        return Vector(self.f, self.f.emit_value(f"bitcast {llvm_type} {bits} to {self.f.vector_type}"))
