"""Emit the code that distributes a program's tasks over threads, and that parks threads between programs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from .ir import IrFunction, IrInt, Pointer

MAX_ARGUMENTS = 8
STEP_FIELD_COUNT = 2 + MAX_ARGUMENTS  # function address, task count and arguments, 64 bits each
COUNTER_STRIDE = 16  # in 64-bit integers, so that counters do not share cache lines
_MXCSR_FLUSH_DENORMALS = 0x9FC0  # the default x86 MXCSR, plus flush-to-zero and denormals-are-zero
_FPCR_FLUSH_DENORMALS = 1 << 24  # the default AArch64 FPCR, plus FZ
_SPIN_COUNT = 2000  # some tens of microseconds
_IDLE_SPIN_ROUNDS = 8  # of _SPIN_COUNT each, before an idle thread sleeps


class MailboxState(IntEnum):
    """The first field of a pool thread's mailbox. Then come its wake-up lock, job, index and pool's arguments."""

    IDLE = 0
    POSTED = 1
    RUNNING = 2
    SLEEPING = 3
    STOPPING = 4
    STOPPED = 5


def emit_functions(architecture: str) -> str:
    """Return the definitions of the scheduler's functions for "x86_64" or "aarch64"."""
    functions = {
        "run_steps": _emit_run_steps(architecture),
        "run_openmp_thread": _emit_run_openmp_thread(),
        "run_pool_thread": _emit_run_pool_thread(architecture),
        "dispatch_job": _emit_dispatch_job(architecture),
        "stop_pool": _emit_stop_pool(architecture),
    }
    return "".join(f"define void @{name}{f.render_ir()}" for name, f in functions.items())


def _emit_run_steps(architecture: str) -> IrFunction:
    """Emit thread `task`'s loop: run its own range of a step's tasks, then steal from the other threads' ranges.

    Ranges are contiguous, so a thread mostly reads what it wrote in the previous step. A step ends when its
    tasks are complete, not at a thread barrier, so a late or descheduled idle thread does not stall the others.
    """
    f = IrFunction()
    _, yield_core, steps, counters, scratch, *integers = f.load_arguments(8)
    thread_index, (step_count, scratch_size, thread_count) = f.task, (value.as_integer() for value in integers)
    thread_scratch, completed = scratch + thread_index * scratch_size, f.emit_alloca("i64")
    with _flush_denormals(f, architecture):
        for index in f.emit_loop(0, step_count):
            step = steps + index * (2 * STEP_FIELD_COUNT)
            step_counters = counters + index * (thread_count + 1) * (2 * COUNTER_STRIDE)
            kernel, task_count = step.load_typed("ptr"), (step + 2).load_int64()
            arguments, done_counter = (step + 4).as_operand(), step_counters + thread_count * (2 * COUNTER_STRIDE)
            completed.store_typed("i64", 0)  # tasks that this thread has done in this step
            for offset in f.emit_loop(0, thread_count):
                owner = (thread_index + offset) % thread_count
                first, stop = task_count * owner // thread_count, task_count * (owner + 1) // thread_count
                claim_counter = step_counters + owner * (2 * COUNTER_STRIDE)
                # Load before incrementing, so that an exhausted range's counter stays in every core's cache.
                with f.emit_retry_block() as retry, f.emit_if(f.is_in_range(first + _load_atomic(claim_counter), stop)):
                    task = first + _update_atomic(claim_counter, "add", 1, "monotonic")
                    with f.emit_if(f.is_in_range(task, stop)):
                        f.emit(f"call void {kernel}({arguments}, i64 {task}, {thread_scratch.as_operand()})")
                        completed.store_typed("i64", completed.load_int64() + 1)
                        retry()
            _update_atomic(done_counter, "add", completed.load_int64(), "release")
            with _spin(f, architecture, yield_core) as finished:
                _emit_exit_unless(f.is_in_range(_load_atomic(done_counter), task_count), finished)
    return f


def _emit_run_openmp_thread() -> IrFunction:
    """Emit the callback of GOMP_parallel. The job's first argument is omp_get_thread_num."""
    f = IrFunction()
    (get_thread_index,) = f.load_arguments(1)
    result = f.emit_value(f"call i32 {get_thread_index.base}()")
    thread_index = f.emit_value(f"zext i32 {result} to i64")
    f.emit(f"call void @run_steps(ptr %arguments, i64 {thread_index}, ptr null)")
    return f


def _emit_run_pool_thread(architecture: str) -> IrFunction:
    """Emit the loop of the thread whose mailbox is `arguments`: run a job, spin briefly for the next, then sleep."""
    f = IrFunction()
    mailbox = Pointer(f, "%arguments")
    thread_index, pool_arguments = (mailbox + 6).load_int64(), Pointer(f, (mailbox + 8).load_typed("ptr"))
    yield_core, acquire_lock = (Pointer(f, (pool_arguments + 2 * i).load_typed("ptr")) for i in (1, 2))
    with f.emit_retry_block() as retry:
        with _spin(f, architecture, yield_core, _IDLE_SPIN_ROUNDS) as finished:
            _emit_exit_unless(_is_in_state(mailbox, MailboxState.IDLE), finished)
        with f.emit_if(_change_state(mailbox, MailboxState.IDLE, MailboxState.SLEEPING)):
            f.emit_value(f"call i32 {acquire_lock.base}(ptr {(mailbox + 2).load_typed('ptr')}, i32 1)")
        with f.emit_if(_change_state(mailbox, MailboxState.POSTED, MailboxState.RUNNING)):
            f.emit(f"call void @run_steps(ptr {(mailbox + 4).load_typed('ptr')}, i64 {thread_index}, ptr null)")
            _change_state(mailbox, MailboxState.RUNNING, MailboxState.IDLE)
        with f.emit_if(f.is_in_range(_load_atomic(mailbox), int(MailboxState.STOPPING))):
            retry()
    _change_state(mailbox, MailboxState.STOPPING, MailboxState.STOPPED)
    return f


def _emit_dispatch_job(architecture: str) -> IrFunction:
    """Emit the calling thread's part in the job `scratch`, on `task` threads including itself.

    It withdraws the job from a thread that has not started it, so it never waits for a wake-up.
    """
    f = IrFunction()
    mailboxes, yield_core, _, release_lock = f.load_arguments(4)
    for mailbox in _iter_mailboxes(mailboxes):
        (mailbox + 4).store_typed("ptr", f.scratch.base)
        _post_state(mailbox, MailboxState.POSTED, release_lock)
    f.emit("call void @run_steps(ptr %scratch, i64 0, ptr null)")
    for mailbox in _iter_mailboxes(mailboxes):
        _change_state(mailbox, MailboxState.POSTED, MailboxState.IDLE)
        with _spin(f, architecture, yield_core) as finished:
            _emit_exit_unless(_is_in_state(mailbox, MailboxState.RUNNING), finished)
    return f


def _emit_stop_pool(architecture: str) -> IrFunction:
    f = IrFunction()
    mailboxes, yield_core, _, release_lock = f.load_arguments(4)
    for mailbox in _iter_mailboxes(mailboxes):
        _post_state(mailbox, MailboxState.STOPPING, release_lock)
        with _spin(f, architecture, yield_core) as finished:
            _emit_exit_unless(_is_in_state(mailbox, MailboxState.STOPPING), finished)
    return f


def _iter_mailboxes(mailboxes: Pointer) -> Iterator[Pointer]:
    """Emit a loop over the mailboxes of threads 1 to `task` - 1. Thread 0 is the caller."""
    for index in mailboxes.f.emit_loop(1, mailboxes.f.task):
        yield mailboxes + index * (2 * COUNTER_STRIDE)


def _post_state(mailbox: Pointer, state: MailboxState, release_lock: Pointer) -> None:
    """Set the mailbox's state, and wake its thread if that sleeps."""
    f, previous = mailbox.f, _update_atomic(mailbox, "xchg", int(state), "acq_rel")
    with f.emit_if(f.is_equal(previous, int(MailboxState.SLEEPING))):
        f.emit(f"call void {release_lock.base}(ptr {(mailbox + 2).load_typed('ptr')})")


def _is_in_state(mailbox: Pointer, state: MailboxState) -> IrInt:
    return mailbox.f.is_equal(_load_atomic(mailbox), int(state))


def _change_state(mailbox: Pointer, old: MailboxState, new: MailboxState) -> IrInt:
    """Emit a compare-and-swap, and return the condition that it succeeded."""
    f = mailbox.f
    result = f.emit_value(f"cmpxchg {mailbox.as_operand()}, i64 {old:d}, i64 {new:d} acq_rel acquire")
    return IrInt(f, f.emit_value(f"extractvalue {{i64, i1}} {result}, 1"))


def _load_atomic(address: Pointer) -> IrInt:
    return IrInt(address.f, address.f.emit_value(f"load atomic i64, {address.as_operand()} acquire, align 8"))


def _update_atomic(address: Pointer, operation: str, value: IrInt | int, ordering: str) -> IrInt:
    """Emit an atomic read-modify-write, and return the previous value."""
    f = address.f
    return IrInt(f, f.emit_value(f"atomicrmw {operation} {address.as_operand()}, i64 {value} {ordering}"))


def _emit_exit_unless(condition: IrInt, label: str) -> None:
    condition.f.emit(f"br i1 {condition}, label %{label}.not, label %{label}\n{label}.not:")


@contextmanager
def _spin(f: IrFunction, architecture: str, yield_core: Pointer, round_count: int = 2**62) -> Iterator[str]:
    """Emit a spin loop, and yield its exit label. After each round it yields the core to any runnable thread."""
    for round_index in f.emit_loop(0, round_count):
        label = f"finished.{str(round_index).lstrip('%')}"
        for _ in f.emit_loop(0, _SPIN_COUNT):
            yield label
            # AArch64's `yield` takes no time on most cores, whereas `isb` takes about as long as x86's `pause`.
            f.emit(f"call void @llvm.{'x86.sse2.pause()' if architecture == 'x86_64' else 'aarch64.isb(i32 15)'}")
        f.emit_value(f"call i32 {yield_core.base}()")
    f.emit(f"br label %{label}\n{label}:")


@contextmanager
def _flush_denormals(f: IrFunction, architecture: str) -> Iterator[None]:
    """Treat denormals as zero in the block. Dead channels hold them, and they are very slow on many CPUs."""
    if architecture == "x86_64":
        saved_mxcsr, kernel_mxcsr = f.emit_alloca("i32"), f.emit_alloca("i32")
        f.emit(f"call void @llvm.x86.sse.stmxcsr({saved_mxcsr.as_operand()})")
        kernel_mxcsr.store_typed("i32", _MXCSR_FLUSH_DENORMALS)
        f.emit(f"call void @llvm.x86.sse.ldmxcsr({kernel_mxcsr.as_operand()})")
        yield
        f.emit(f"call void @llvm.x86.sse.ldmxcsr({saved_mxcsr.as_operand()})")
    else:
        saved_fpcr = f.emit_value("call i64 @llvm.aarch64.get.fpcr()")
        f.emit(f"call void @llvm.aarch64.set.fpcr(i64 {_FPCR_FLUSH_DENORMALS})")
        yield
        f.emit(f"call void @llvm.aarch64.set.fpcr(i64 {saved_fpcr})")
