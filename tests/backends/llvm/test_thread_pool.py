"""The threads that run kernels when torch is not loaded. Each test runs in a subprocess."""

import os
import subprocess
import sys

import pytest

from darknet_py.backends.llvm.target import detect_host

pytestmark = pytest.mark.skipif(not detect_host(), reason="this CPU gets no compiled kernels")
SCRIPT_PREAMBLE = '''
import os, sys, threading, time, warnings
import numpy as np
from darknet_py.backends.llvm import openmp, thread_pool
from darknet_py.backends.llvm.ir import IrFunction
from darknet_py.backends.llvm.program import Kernel, KernelProgram
from darknet_py.backends.llvm.target import detect_host
warnings.simplefilter("error")

class Reverser:
    """Each of 6 steps stores the previous row, reversed and plus 1, so it depends on other threads' results."""

    def __init__(self):
        f = IrFunction(1)
        source, target = f.load_arguments(2)
        (target + f.task).store((source + (499 - f.task)).load() + 1)
        self.rows = rows = np.zeros((7, 500), np.float32)
        steps = [(Kernel(f.render_ir(), 500), [a.ctypes.data, b.ctypes.data]) for a, b in zip(rows, rows[1:])]
        self.program = KernelProgram(steps, detect_host())

    def check(self, call_count=1):
        for call in range(call_count):
            self.rows[0] = np.arange(500) + call
            self.program.run(0, 6)
            assert (self.rows[6] == self.rows[0] + 6).all()

def run_rendezvous(thread_count):
    """Run tasks that each wait for all the others, which ends only if `thread_count` threads take part."""
    f = IrFunction(1)
    (counter,) = f.load_arguments(1)
    f.emit_value(f"atomicrmw add {counter.as_operand()}, i64 1 seq_cst")
    with f.emit_retry_block() as retry:
        count = f.emit_value(f"load atomic i64, {counter.as_operand()} seq_cst, align 8")
        with f.emit_if(f.is_in_range(count, thread_count)):
            retry()
    arrivals = np.zeros(1, np.int64)
    KernelProgram([(Kernel(f.render_ir(), thread_count), [arrivals.ctypes.data])], detect_host()).run(0, 1)
    assert arrivals[0] == thread_count
'''


def run_script(script, **environment):
    command = [sys.executable, "-c", f"{SCRIPT_PREAMBLE}{script}\nassert 'torch' not in sys.modules"]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OMP_")}
    environment = inherited | {"OPENBLAS_NUM_THREADS": "1"} | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def test_pool_threads_sleep_when_idle_and_wake_for_each_call():
    script = """
Reverser().check(200)
for _ in range(2):
    time.sleep(0.1)
    start = time.process_time()
    time.sleep(0.1)
    assert time.process_time() - start < 0.05
    run_rendezvous(3)
"""
    run_script(script, OMP_NUM_THREADS="3")


def test_pool_does_not_use_the_threading_module_that_gevent_patches():
    run_script("threading.Thread = None\nrun_rendezvous(2)", OMP_NUM_THREADS="2")


def test_tasks_complete_if_no_thread_can_start():
    run_script("thread_pool._start_thread = lambda *_: -1\nReverser().check(3)", OMP_NUM_THREADS="4")


def test_concurrent_callers_get_correct_results():
    script = """
threads = [threading.Thread(target=Reverser().check, args=(200,)) for _ in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
"""
    run_script(script, OMP_NUM_THREADS="16")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_parent_and_child_use_all_threads_after_a_fork():
    script = """
reverser = Reverser()
reverser.check()
child = os.fork()
reverser.check(20)
run_rendezvous(2)
if child:
    assert os.wait()[1] == 0
    assert len(thread_pool._live_pools) == 1
"""
    run_script(script, OMP_NUM_THREADS="2")


def test_kernels_flush_denormals_and_restore_the_callers_mode():
    script = """
f = IrFunction(1)
(values,) = f.load_arguments(1)
(values + f.task).store((values + f.task).load() * 2)
values = np.full(64, 1e-40, np.float32)
KernelProgram([(Kernel(f.render_ir(), 64), [values.ctypes.data])], detect_host()).run(0, 1)
assert not values.view(np.int32).any() and (np.float32(1e-40) * np.float32(2)).view(np.int32)
"""
    run_script(script, OMP_NUM_THREADS="2")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity mask")
@pytest.mark.parametrize(
    ("setup", "environment", "expected"),
    [
        ("", {"OMP_NUM_THREADS": "5,2"}, 5),
        ("", {"OMP_NUM_THREADS": "5", "OMP_THREAD_LIMIT": "3"}, 3),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {"OMP_NUM_THREADS": "many"}, 1),
        (
            "os.sched_getaffinity = lambda _: range(64); openmp.count_usable_cores = lambda: 3",
            {"OMP_NUM_THREADS": "8"},
            3,
        ),
    ],
    ids=["OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "affinity", "quota"],
)
def test_thread_count_obeys_limits(setup, environment, expected):
    script = f"{setup}\nrun_rendezvous({expected})\nprint(openmp.get_thread_count())"
    assert run_script(script, **environment) == [str(expected)]


def test_threads_option_overrides_the_environment():
    script = """
from darknet_py.cli import main
sys.stderr = sys.stdout
assert main(["bench", "demo", "--runs", "1", "--threads", "3"]) == 0
print(*(pool.thread_count for pool in thread_pool._idle_pools))
"""
    assert run_script(script, OMP_NUM_THREADS="1")[-1] == "3"
