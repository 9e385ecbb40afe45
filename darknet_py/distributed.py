"""The processes that train, evaluate or run one model together under `torchrun`, or this process alone."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import TYPE_CHECKING

from .errors import DarknetError

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank, and the collective operations. With `world_size=1` they do not import torch."""

    rank: int = 0
    world_size: int = 1
    block_size: int = 1  # the number of consecutive items that `select_shard` assigns to one rank

    @property
    def is_main_process(self) -> bool:
        """Return whether this is rank 0, the only process that prints results and writes checkpoints."""
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all ranks, in place."""
        if self.world_size > 1:
            import_module("torch.distributed").all_reduce(tensor)
        return tensor

    def broadcast_from_rank_zero(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's values."""
        if self.world_size > 1:
            for tensor in tensors:
                import_module("torch.distributed").broadcast(tensor.detach(), 0)

    def all_gather[T](self, value: T) -> list[T]:
        """Return every process's `value`, by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            import_module("torch.distributed").all_gather_object(values, value)
        return values

    def select_shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's shard of `items`: every `world_size`-th block, from block `rank`."""
        if self.world_size == 1:
            return items
        return [item for index, item in enumerate(items) if self._get_owner_rank(index) == self.rank]

    def gather_shards[T](self, results: Iterable[T]) -> list[T]:
        """Invert `select_shard`. An error on one rank is raised on all, so that none blocks."""
        local_shard: list[T] | Exception
        try:
            local_shard = list(results)
        except (DarknetError, OSError) as error:
            local_shard = error
        shards = []
        for shard in self.all_gather(local_shard):
            if isinstance(shard, Exception):
                raise shard
            shards.append(shard)
        iterators = list(map(iter, shards))
        return [next(iterators[self._get_owner_rank(index)]) for index in range(sum(map(len, shards)))]

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result or raise its error on every rank."""
        return self.gather_shards(function() for _ in range(self.is_main_process))[0]

    def _get_owner_rank(self, item_index: int) -> int:
        return item_index // self.block_size % self.world_size


SINGLE_PROCESS = DistributedContext()


def get_world_size() -> int:
    """Return the number of processes that `torchrun` has started, or 1."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_single_process() -> bool:
    """Return whether this process works alone, under neither `torchrun` nor a process group of the caller's."""
    return _find_context() is SINGLE_PROCESS


def _find_context() -> DistributedContext | None:
    """Return the caller's process group or SINGLE_PROCESS, or None if `torchrun`'s group has yet to be joined."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return DistributedContext(distributed.get_rank(), distributed.get_world_size())
    return SINGLE_PROCESS if get_world_size() <= 1 else None


def require_single_process(feature: str) -> None:
    """Raise DarknetError under `torchrun`, where each process would repeat the work that `feature` names."""
    if get_world_size() > 1:
        raise DarknetError(f"{feature} needs one process, but WORLD_SIZE={get_world_size()}", hint="omit torchrun")


def require_distributed() -> None:
    """Raise DarknetError if this build of torch lacks `torch.distributed`."""
    if not import_module("torch.distributed").is_available():
        hint = "use one process, or install a torch built with USE_DISTRIBUTED=1"
        raise DarknetError("several processes need torch.distributed, which this torch lacks", hint=hint)


@contextmanager
def init_distributed(backend_name: str, timeout: timedelta | None = None) -> Iterator[DistributedContext]:
    """Join the process group that `torchrun` describes, or use the caller's. A single process imports no torch."""
    if context := _find_context():
        yield context
        return
    require_distributed()
    if "MASTER_ADDR" not in os.environ:
        raise DarknetError("WORLD_SIZE is set, but MASTER_ADDR is not", hint="start with torchrun")
    # Imported later, this would keep the group in its default arguments. The group's threads would then
    # outlive it, and could abort the process as Python exits.
    import_module("torch.distributed.nn")
    distributed = import_module("torch.distributed")
    distributed.init_process_group(backend_name, timeout=timeout)
    try:
        yield DistributedContext(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def init_job_processes() -> AbstractContextManager[DistributedContext]:
    """Join the processes of a detection job. They exchange host objects, and one may wait for another's long video."""
    return init_distributed("gloo", timedelta(days=7))
