"""Compile LLVM IR with llvmlite, numba's compiler, and cache the machine code on disk."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

import llvmlite.binding as llvm

from darknet_py.utils.files import write_atomically
from darknet_py.utils.paths import get_cache_directory

from .ir import DECLARATIONS
from .target import CpuTarget

logger = logging.getLogger(__name__)
# Without the vector widths, LLVM splits 512-bit vectors on Intel CPUs. On an unaligned stack, a spilled
# register can straddle two cache lines, which slows a loop by up to 50%.
_X86_ATTRIBUTES = 'alignstack=64 "stackrealign" "min-legal-vector-width"="512" "prefer-vector-width"="512"'
_DIGEST_BYTES = 32
_MAX_CACHE_FILES = 256  # of about 100 kB each


def get_kernel_cache_directory() -> Path:
    """Return the directory of cached machine code."""
    return get_cache_directory("kernels")


class MachineCode:
    """Compiled functions that stay loaded for the lifetime of this object."""

    def __init__(self, ir_text: str, target: CpuTarget) -> None:
        machine = _create_target_machine(target)
        ir_text = _complete_module(ir_text, target)
        key = hashlib.sha256(f"{llvm.llvm_version_info}{machine.triple}{target}{ir_text}".encode()).hexdigest()
        code = read_cache(key)
        if code is None:
            code = _compile_ir(ir_text, machine, machine.emit_object)
            write_cache(key, code)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self._code = code  # LLVM does not copy it

    def get_address(self, name: str) -> int:
        return self._engine.get_function_address(name)


def compile_to_assembly(ir_text: str, target: CpuTarget, triple: str | None = None) -> str:
    """Return the assembly that `MachineCode` would load on the system `triple`, by default the host."""
    machine = _create_target_machine(target, triple)
    return _compile_ir(_complete_module(ir_text, target), machine, machine.emit_assembly)


def _complete_module(ir_text: str, target: CpuTarget) -> str:
    attributes = _X86_ATTRIBUTES if target.architecture == "x86_64" else ""
    return f"{ir_text}{DECLARATIONS}attributes #0 = {{ nounwind {attributes} }}"


def _create_target_machine(target: CpuTarget, triple: str | None = None) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if triple:  # the other targets take 8 MB
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    features = target.features
    if target.vnni:  # otherwise LLVM splits vpdpwssd in two on Intel CPUs
        features = f"+fast-dpwssd,{features}"
    llvm_target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    return llvm_target.create_target_machine(target.cpu, features, jit=True)


def _compile_ir[T](ir_text: str, machine: llvm.TargetMachine, emit: Callable[[llvm.ModuleRef], T]) -> T:
    with llvm.create_context() as context, llvm.parse_assembly(ir_text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # The IR is already optimized, so only promote stack variables to registers and simplify branches.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return emit(module)


def _ensure_private_directory() -> Path:
    """Create and return the cache directory. Refuse one that other users can write to, since its code is run."""
    directory = get_kernel_cache_directory()
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.stat()
    # On Windows, mkdir turns mode 0o700 into an access control list, which `stat` does not report.
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
        raise PermissionError(f"other users can write to {directory}")
    return directory


def _compute_digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read_cache(key: str) -> bytes | None:
    """Return the cached code, or None if it is missing or corrupt."""
    try:
        stored = (_ensure_private_directory() / key).read_bytes()
    except OSError:  # `write_cache` reports an unusable directory
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _compute_digest(key, code) else None


def write_cache(key: str, code: bytes) -> None:
    """Store `code` under the hexadecimal `key`, and delete the oldest files beyond the limit."""
    try:
        directory = _ensure_private_directory()
        with write_atomically(directory / key) as temporary_path:
            temporary_path.write_bytes(_compute_digest(key, code) + code)
        for stale_path in sorted(directory.glob("[0-9a-f]" * len(key)), key=os.path.getmtime)[:-_MAX_CACHE_FILES]:
            stale_path.unlink(missing_ok=True)
    except OSError as error:
        logger.info(f"The compiled kernels are not cached ({error}); set XDG_CACHE_HOME to keep them")
