"""Device-dependent training settings. They are fields, so a CPU test can use a GPU's values."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

import torch

from darknet_py.errors import DarknetError
from darknet_py.utils.prefetch import count_usable_cores

from . import triton
from .cuda import exact_float32
from .cuda_graph import Capture, create_graph_capture
from .llvm import openmp
from .llvm import target as cpu_target
from .training_ops import TrainingOps

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _create_torch_ops(backend: TrainingBackend) -> TrainingOps:
    return TrainingOps()


@dataclass(frozen=True)
class TrainingBackend:
    """The precision, kernels, memory budget and loader settings for training on one device."""

    device: torch.device
    precision: str = "fp32"
    create_ops: Callable[[TrainingBackend], TrainingOps] = (
        _create_torch_ops  # returns the fastest ops that work on `device`
    )
    memory_bytes: int = 0  # the budget for one pass, which has at least one subdivision
    capture: Callable[[], Capture] | None = None  # creates a function that captures passes for replay
    workers: int = 0  # on a CPU, loading is a small part of the work, and a worker displaces a thread
    pin_memory: bool = False
    process_group: str = "gloo"
    generators: tuple[torch.Generator, ...] = (torch.default_generator,)

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            hint = f"choose from {', '.join(PRECISIONS)}"
            raise DarknetError(f"unknown precision {self.precision!r}", hint=hint)

    @classmethod
    def from_device(cls, device: torch.device | str, precision: str | None = None) -> TrainingBackend:
        """Create the backend for a working `device`. The default precision is the fastest that it supports."""
        device = torch.device(device)
        backend = _create_gpu_backend(device) if device.type == "cuda" else cls(device, create_ops=_create_compiled_ops)
        return backend if precision is None else replace(backend, precision=precision)

    @property
    def dtype(self) -> torch.dtype:
        return PRECISIONS[self.precision]

    def autocast(self) -> torch.autocast:
        # torch would keep the first step's cast weights for as long as any outer autocast lasts.
        enabled = self.precision != "fp32"
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)

    def create_grad_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")

    def set_current_device(self) -> None:
        """Select `device`, since torch's process groups and CUDA graphs use the current device."""
        torch.get_device_module(self.device).set_device(self.device)

    def precision_context(self) -> AbstractContextManager[None]:
        """Disable TF32. Use it around the passes only: torch's exporter, as in a user's callback, fails within it."""
        return exact_float32()

    @contextmanager
    def apply_settings(self) -> Iterator[None]:
        """Apply the process-wide settings for training, and restore the caller's on exit."""
        openmp.clamp_thread_count()
        states = [generator.get_state() for generator in self.generators]
        try:
            with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
                yield
        finally:
            for generator, state in zip(self.generators, states):
                generator.set_state(state)


def _create_gpu_backend(device: torch.device) -> TrainingBackend:
    index = device.index or 0
    capability = torch.cuda.get_device_capability(index)  # this also makes the generators
    cached_bytes = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    core_count = count_usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return TrainingBackend(
        torch.device("cuda", index),
        precision="bf16" if capability >= (8, 0) else "fp16",
        create_ops=_create_triton_ops if triton.is_available(capability) else _create_torch_ops,
        memory_bytes=torch.cuda.mem_get_info(index)[0] + cached_bytes,
        capture=create_graph_capture,
        workers=min(max(core_count - 2, 1), 16),
        pin_memory=True,
        process_group="nccl" if torch.distributed.is_available() and torch.distributed.is_nccl_available() else "gloo",
        generators=(torch.default_generator, torch.cuda.default_generators[index]),
    )


def _create_triton_ops(backend: TrainingBackend) -> TrainingOps:
    from .triton.autotune import Autotuner
    from .triton.ghost_norm import TritonTrainingOps

    return TritonTrainingOps(Autotuner(torch.cuda.get_device_name(backend.device)))


def _create_compiled_ops(backend: TrainingBackend) -> TrainingOps:
    if (backend.device.type, backend.precision) != ("cpu", "fp32") or not (target := cpu_target.detect_host()):
        return TrainingOps()
    from .llvm.training.ops import CompiledTrainingOps

    return CompiledTrainingOps(target)
