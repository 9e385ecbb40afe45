"""Select a kernel variant on its first use on a GPU, if it matches torch's result and is faster."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from darknet_py.backends.cuda_graph import create_graph_capture
from darknet_py.utils.files import write_atomically
from darknet_py.utils.paths import get_cache_directory

logger = logging.getLogger(__name__)
Workload = Callable[[], Sequence[Tensor]]
TORCH = "torch"  # the choice when no variant is both correct and faster


def measure_gpu_seconds(work: Callable[[], object]) -> float:
    """Return the device time of `work`, excluding host time. `work` must have run once before."""

    def run_four_times() -> tuple[Tensor, ...]:
        for _ in range(4):
            work()
        return ()

    replay = create_graph_capture()(run_four_times)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    replay()
    start.record()
    replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 4000


class Autotuner:
    """Selects each variant once per GPU and software version, and caches the choice on disk."""

    def __init__(self, gpu_name: str, seconds: Callable[[Workload], float] = measure_gpu_seconds) -> None:
        import triton

        sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
        self._environment_key = repr((gpu_name, torch.__version__, triton.__version__, sources))
        self._measure_seconds, self._has_warned = seconds, False
        self._cache_directory = get_cache_directory("tuning")

    def read_cached_choice(self, key: object) -> str | None:
        """Return the result of `select_variant` for `key` from any process, or None."""
        with suppress(OSError, ValueError):
            return self._get_cache_path(key).read_text("ascii")
        return None

    def select_variant(
        self, key: object, variants: Mapping[str, Workload], reference: Workload, tolerance: float
    ) -> str:
        """Return the name of the fastest variant that matches `reference`, or else TORCH.

        `tolerance` is the maximum difference, as a fraction of each result's largest magnitude. A variant that needs
        more shared memory than the GPU has is skipped.
        """
        from triton import OutOfResources

        expected = [result.to(torch.float32, copy=True) for result in reference()]
        times = {TORCH: self._measure_seconds(reference)}
        for name, work in variants.items():
            with suppress(OutOfResources):
                pairs = zip(work(), expected, strict=True)
                if all(
                    (actual - reference_result).abs().max() <= tolerance * reference_result.abs().max()
                    for actual, reference_result in pairs
                ):
                    times[name] = self._measure_seconds(work)
                elif not self._has_warned:
                    logger.warning("a Triton kernel gives wrong results on this GPU, so it is not used")
                    self._has_warned = True
        fastest = min(times, key=times.__getitem__)
        with (
            suppress(OSError),
            write_atomically(self._get_cache_path(key)) as temporary_path,
        ):  # an unwritable cache only repeats the tuning
            temporary_path.write_text(fastest, "ascii")
        return fastest

    def _get_cache_path(self, key: object) -> Path:
        return self._cache_directory / hashlib.sha256(f"{self._environment_key}{key}".encode()).hexdigest()[:32]
