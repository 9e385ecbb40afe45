"""The machine code of the innermost GEMM loop, cross-compiled for several CPUs."""

import re

import pytest

from darknet_py.backends.llvm import cost_model
from darknet_py.backends.llvm import target as cpu_target
from darknet_py.backends.llvm.layout import ConvSpec, FeatureLayout
from darknet_py.backends.llvm.target import CpuTarget

pytestmark = pytest.mark.skipif(not cpu_target.detect_host(), reason="this CPU gets no compiled kernels")


def compile_innermost_loops(kernel, target):
    from darknet_py.backends.llvm.compiler import compile_to_assembly

    text = compile_to_assembly(f"define void @f{kernel.ir_text}", target, "x86_64-unknown-linux-gnu")
    return [loop[0] for loop in re.finditer(r"^(\.LBB\w+):\n(\t.*\n)*?\tj\w+\t\1$", text, re.MULTILINE)]


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (cpu_target.AVX2, r"vpmaddwd.*ymm"),
        (cpu_target.AVX_VNNI, r"vpdpwssd.*ymm"),
        (CpuTarget("AVX-512", "sapphirerapids", "", 16, 32, vnni=True), r"vpdpwssd.*zmm"),
        (CpuTarget("AVX-512", "znver4", "", 16, 32, vnni=True), r"vpdpwssd.*zmm"),
    ],
    ids=["avx2", "avx-vnni", "sapphirerapids", "znver4"],
)
def test_int16_product_is_one_instruction_without_register_spills(target, instruction):
    conv = ConvSpec(FeatureLayout(256, 20, 20, 256), FeatureLayout(256, 20, 20, 256), 1, (1, 1), 0)
    for _, method in cost_model._iter_pointwise_methods(conv, target):
        kernel = cost_model.partition_work(method, 1).build_kernels()[-1]
        (loop,) = [
            assembly for assembly in compile_innermost_loops(kernel, target) if re.search("vpmadd|vpdp", assembly)
        ]
        assert len(re.findall(instruction, loop)) == 4 * method.block_rows * method.panels.vectors, loop
        assert not re.search(r"mm\d.*\(%r[sb]p\)|\(%r[sb]p\).*mm\d", loop), loop
