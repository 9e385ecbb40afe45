"""Forks, and OpenMP settings that limit the thread count. Each test runs in a subprocess."""

import os
import subprocess
import sys

import pytest

from darknet_py.backends.llvm.target import detect_host

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not detect_host(), reason="this CPU gets no compiled kernels"),
]
SCRIPT_PREAMBLE = """
import os, signal, threading, torch
import darknet_py as dn
from darknet_py.backends.llvm import openmp
from darknet_py.backends.llvm.target import detect_host
from darknet_py.backends.llvm.compiled import CompiledRunner
signal.alarm(60)
torch.set_num_threads(4)
model = dn.load("demo")
batch = torch.rand(2, *model.graph.input)
compiled = CompiledRunner(model.graph, model.get_layer_weights(), detect_host())
def check():
    with torch.no_grad():
        torch.testing.assert_close(compiled(batch), model.network.eval()(batch), rtol=1e-4, atol=1e-4)
"""


def run_script(script, **environment):
    command = [sys.executable, "-c", SCRIPT_PREAMBLE + script]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_child_forked_after_warmup_runs_both_paths():
    script = """
def fork():
    check()
    if not os.fork():
        signal.alarm(30)
        check()
        print(torch.get_num_threads(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
print(openmp._can_pause(), flush=True)
fork()
openmp._can_pause = lambda: False
fork()
check()
"""
    can_pause, first, second = run_script(script).split()
    # GNU's OpenMP gives the child its parent's 4 threads. LLVM's, as in conda, gives it the cores.
    thread_counts = {"4", str(len(os.sched_getaffinity(0)))}
    assert first in (thread_counts if can_pause == "True" else {"1"}) and second == "1"


def test_openmp_thread_limit_does_not_deadlock():
    script = """
unsettled = compiled(batch)
def train():
    openmp.clamp_thread_count()
    x = torch.rand(8, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    weights = torch.rand(16, 3, 1, 1, requires_grad=True)
    torch.conv2d(x, weights).sum().backward()
    torch.testing.assert_close(weights.grad[0].flatten(), x.sum((0, 2, 3)), rtol=1e-4, atol=0)
    check()
    assert all(map(torch.equal, unsettled, compiled(batch)))
    print("done")
thread = threading.Thread(target=train)
thread.start()
thread.join()
train()
"""
    assert run_script(script, OMP_THREAD_LIMIT="3", OMP_DYNAMIC="true").split() == ["done", "done"]
