"""Rate the NEON kernels' inner loops with llvm-mca, LLVM's model of a core. It needs no Arm machine.

python benchmarks/neon.py [--cpu neoverse-n1] [--mca llvm-mca-19] [--assembly]

The model has no caches and no branch prediction, so its cycles are a lower bound, not a timing.
"""

import argparse
import re
import subprocess
from functools import cache

from darknet_py.backends.llvm.compiler import compile_to_assembly
from darknet_py.backends.llvm.cost_model import partition_work, select_method
from darknet_py.backends.llvm.layout import ConvSpec, FeatureLayout
from darknet_py.backends.llvm.target import NEON


def make_conv(channels, filters, side, size, stride=1):
    source = FeatureLayout(channels, side * stride, side * stride, channels)
    target = FeatureLayout(filters, side, side, filters)
    return ConvSpec(source, target, size, (stride, stride), size // 2, activation="leaky")


LAYERS = {
    "3x3, 64 to 64, 104 x 104": make_conv(64, 64, 104, 3),
    "3x3, 256 to 256, 26 x 26": make_conv(256, 256, 26, 3),
    "3x3 at stride 2, 32 to 64, 104 x 104": make_conv(32, 64, 104, 3, stride=2),
    "1x1, 256 to 128, 26 x 26": make_conv(256, 128, 26, 1),
}


def list_innermost_loops(kernel):
    """Return the instructions of each single-block loop that does floating-point arithmetic."""
    assembly = compile_to_assembly(f"define void @kernel{kernel.ir_text}", NEON, "aarch64-unknown-linux-gnu")
    loops = re.finditer(r"(?m)^(\.LBB\w+):\n((?:\t.*\n)*?)\t(?:b\.\w+\t|cbn?z\t\w+, )\1$", assembly)
    return [loop[2] for loop in loops if re.search(r"\tf(mla|add)\t", loop[2])]


@cache
def estimate_cycles(loop, mca, cpu):
    """Return llvm-mca's cycles for one iteration of `loop`."""
    command = [mca, "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=100", "-all-views=false", "-summary-view"]
    report = subprocess.run(command, input=loop, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"Total Cycles: +(\d+)", report)[1]) / 100


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu", default="neoverse-n1", help="a relative of the Raspberry Pi 5's Cortex-A76")
    parser.add_argument("--mca", default="llvm-mca-19")
    parser.add_argument("--assembly", action="store_true", help="also print each loop")
    args = parser.parse_args()
    print(f"  {'instructions':>12}{'arithmetic':>12}{'stack accesses':>16}{'cycles':>8}{'arithmetic / cycle':>20}")
    for name, conv in LAYERS.items():
        method = partition_work(select_method(conv, NEON, False, 0.02), 4)
        print(f"{name}: {method}, in the order of execution")
        for loop in (loop for kernel in method.build_kernels() for loop in list_innermost_loops(kernel)):
            counts = [len(re.findall(pattern, loop)) for pattern in (r"\n", r"\tf(ml[as]|add|sub|mul)\t", r"\[sp")]
            cycles = estimate_cycles(loop, args.mca, args.cpu)
            print(f"  {counts[0]:12}{counts[1]:12}{counts[2]:16}{cycles:8.1f}{counts[1] / cycles:20.2f}")
            print(loop * args.assembly, end="")


if __name__ == "__main__":
    main()
