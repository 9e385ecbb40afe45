"""Cross-compile every kind of kernel for each supported architecture and operating system."""

import re
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import pytest
import torch

from darknet_py.backends.llvm import compiler, scheduler
from darknet_py.backends.llvm.compiled import CompiledRunner
from darknet_py.backends.llvm.decode import DecodeKernel
from darknet_py.backends.llvm.nms import NmsKernel
from darknet_py.backends.llvm.target import AVX2, NEON, detect_host
from darknet_py.backends.llvm.thread_pool import get_scheduler
from darknet_py.backends.llvm.training import ops
from darknet_py.graph import parse_cfg
from darknet_py.weights.init import generate_random_weights

pytestmark = pytest.mark.skipif(not detect_host(), reason="this CPU gets no compiled kernels")
CONV = "[convolutional]\nbatch_normalize=1\npad=1\n"
CFG = f"""[net]\nwidth=24\nheight=24\nchannels=3
{CONV}filters=32\nsize=3\nactivation=mish
{CONV}filters=32\nsize=3\nactivation=leaky
{CONV}filters=32\nsize=3\ngroups=32\nactivation=swish
[shortcut]\nfrom=-2
[maxpool]\nsize=3\nstride=2
{CONV}filters=8\nsize=5\nactivation=relu
[upsample]\nstride=2
[route]\nlayers=-1,1
{CONV}filters=16\nsize=1\nactivation=linear
[yolo]\nmask=0,1\nanchors=4,4,8,8\nnum=2\nclasses=3
"""


@cache
def record_modules(target):
    """Return the IR of each module that inference, training and the scheduler compile for `target`.

    The kernels are built with the target's vectors and registers, but run on the host.
    """
    host = replace(detect_host(), name="uncached", lanes=target.lanes, registers=target.registers, int16=target.int16)
    graph, initialize = parse_cfg(CFG), compiler.MachineCode.__init__
    layer_weights = generate_random_weights(graph)
    get_scheduler(host)
    with patch.object(compiler.MachineCode, "__init__", autospec=True, side_effect=initialize) as spy:
        runner = CompiledRunner(graph, layer_weights, host, precision="fast")
        assert runner.single_schedule._resize_kernels
        DecodeKernel(graph, host)
        NmsKernel(host)
        x = torch.rand(2, 16, 6, 6, requires_grad=True).contiguous(memory_format=torch.channels_last)
        y = ops._WinogradFunction.apply(x, torch.rand(16, 16, 3, 3, requires_grad=True), host)
        norm = ops.BatchNormKernels(16, 0.1, 2, host)
        ops._BatchNormFunction.apply(y, torch.ones(16), torch.zeros(16), norm)[0].sum().backward()
    methods = {step.method.split()[0] for step in runner.single_schedule.steps}
    assert methods >= {"winograd", "direct", "depthwise", "kernel"}
    assert ("int16" in runner.name) == target.int16
    return [*(call.args[1] for call in spy.call_args_list), scheduler.emit_functions(target.architecture)]


@pytest.mark.parametrize(
    ("target", "triple"),
    [
        (NEON, "aarch64-unknown-linux-gnu"),
        (NEON, "arm64-apple-darwin"),
        (NEON, "aarch64-pc-windows-msvc-elf"),
        (AVX2, "x86_64-pc-windows-msvc-elf"),
        (AVX2, "x86_64-apple-darwin"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_kernels_compile_and_need_only_symbols_that_the_system_has(target, triple):
    assembly = "".join(compiler.compile_to_assembly(text, target, triple) for text in record_modules(target))
    assert re.search(r"fmla.*4s" if target is NEON else r"vfmadd.*ymm", assembly)
    assert re.search(r"msr\tFPCR" if target is NEON else "ldmxcsr", assembly)
    references = re.findall(r"(?:\tbl?\t|\tcallq?\t|\tmovabsq\t\$|:abs_g3:|\tadrp\tx\d+, )([A-Za-z_]\w*)", assembly)
    external_symbols = {name.lstrip("_") for name in set(references) - set(re.findall(r"(?m)^(\w+):", assembly))}
    # On Windows, ntdll.dll exports the stack probe.
    assert {"expf"} <= external_symbols <= {"expf", "powf", *["chkstk"] * ("windows" in triple)}
