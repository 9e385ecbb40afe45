"""Detect the CPU's compilation target. Importing this module does not load torch."""

import logging
import os
import platform
from dataclasses import dataclass, replace
from functools import cache

logger = logging.getLogger(__name__)
# one integer multiplier, two FMA units
_SLOW_INT16_CPUS = ("haswell", "broadwell", "bdver4", "znver1", "znver2")


@dataclass(frozen=True)
class CpuTarget:
    """A CPU as LLVM names it, and its vector registers."""

    name: str
    cpu: str
    features: str
    lanes: int  # floats in a register
    registers: int
    vnni: bool = False  # one instruction multiplies 16-bit integers and adds up the products
    int16: bool = True  # int16 products are faster than float32 products
    amx: bool = False
    architecture: str = "x86_64"
    memory_cycles: float = 0.7  # for a core to load one float of weights from main memory


AVX2 = CpuTarget("AVX2", "x86-64-v3", "", lanes=8, registers=16)
AVX_VNNI = CpuTarget("AVX-VNNI", "x86-64-v3", "+avxvnni", lanes=8, registers=16, vnni=True)
# Every AArch64 CPU has NEON. Its int16 multiply-add has 4 lanes, like its float32 one, so it would gain nothing.
# A Raspberry Pi 5's 4 cores at 2.4 GHz share at most 17 GB/s, which is 2.25 cycles for each float.
NEON = CpuTarget(
    "NEON", "generic", "+neon", lanes=4, registers=32, int16=False, architecture="aarch64", memory_cycles=2.25
)


def is_x86() -> bool:
    """Return whether the host architecture is x86-64."""
    return platform.machine().lower() in ("x86_64", "amd64")


@cache
def detect_host() -> CpuTarget | None:
    """Return the host's target, or None if it is unsupported. ATEN_CPU_CAPABILITY limits it, as it does torch."""
    capability = os.environ.get("ATEN_CPU_CAPABILITY", "avx512")
    if capability == "default":
        return None
    try:
        import llvmlite.binding as llvm

        # `platform.machine` names the hardware, which may be emulating this process or running it in 32 bits.
        if (architecture := llvm.get_process_triple().partition("-")[0]) != "x86_64":
            return NEON if architecture in ("aarch64", "arm64") else None
        features = llvm.get_host_cpu_features()
    except (ImportError, OSError, RuntimeError) as error:
        logger.warning("llvmlite cannot be used (%s); networks will run at about half speed", error)
        return None
    cpu = llvm.get_host_cpu_name()
    if all(features[name] for name in ("avx512f", "avx512vl", "avx512bw")) and capability != "avx2":
        vnni, amx = features["avx512vnni"], features["amx-bf16"]
        return CpuTarget("AVX-512", cpu, features.flatten(), 16, 32, vnni=vnni, int16=vnni, amx=amx)
    if not all(features[name] for name in ("avx2", "fma", "bmi2", "movbe")):
        return None
    if features["avxvnni"] and capability != "avx2":
        return AVX_VNNI
    return replace(AVX2, int16=cpu not in _SLOW_INT16_CPUS)


def describe_cpu_backend() -> str:
    """Return a description of the kernels that run a network on the host CPU."""
    if target := detect_host():
        return f"compiled {target.name} kernels"
    return "oneDNN" if is_x86() else "torch"
