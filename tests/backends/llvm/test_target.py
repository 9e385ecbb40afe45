"""Detection of the CPU's compilation target."""

import platform
import sys

import pytest

from darknet_py.backends.llvm import target as cpu_target

pytestmark = pytest.mark.skipif(not cpu_target.detect_host(), reason="this CPU gets no compiled kernels")


def test_missing_llvmlite_disables_kernels(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    assert cpu_target.detect_host.__wrapped__() is None
    assert "llvmlite cannot be used" in caplog.text


@pytest.mark.parametrize(
    ("cpu", "extra_features", "expected"),
    [
        ("znver2", "", ("AVX2", False, False, False)),
        ("znver3", "", ("AVX2", True, False, False)),
        ("alderlake", "avxvnni", ("AVX-VNNI", True, True, False)),
        ("skylake-avx512", "avx512f avx512vl avx512bw", ("AVX-512", False, False, False)),
        ("sapphirerapids", "avx512f avx512vl avx512bw avx512vnni amx-bf16", ("AVX-512", True, True, True)),
    ],
)
def test_cpu_features_select_the_target(cpu, extra_features, expected, monkeypatch):
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    present = f"avx2 fma bmi2 movbe {extra_features}".split()
    features.update({name: name in present for name in features})
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "x86_64-pc-windows-msvc")
    monkeypatch.setattr(platform, "machine", lambda: "ARM64")  # as under emulation on Windows
    monkeypatch.delenv("ATEN_CPU_CAPABILITY", raising=False)
    target = cpu_target.detect_host.__wrapped__()
    assert (target.name, target.int16, target.vnni, target.amx) == expected


@pytest.mark.parametrize(
    ("triple", "expected"),
    [
        ("aarch64-unknown-linux-gnu", cpu_target.NEON),
        ("arm64-apple-darwin24.0.0", cpu_target.NEON),
        ("armv7l-unknown-linux-gnueabihf", None),
        ("i686-pc-windows-msvc", None),
    ],
)
def test_process_architecture_selects_the_target(triple, expected, monkeypatch):
    monkeypatch.setattr("llvmlite.binding.get_process_triple", lambda: triple)
    assert cpu_target.detect_host.__wrapped__() == expected
