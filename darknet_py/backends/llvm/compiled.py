"""The compiled CPU runner: a kernel plan with its packed weights and schedules."""

import ctypes
import sys
from collections.abc import Callable, Collection, Iterator
from functools import partial

import numpy as np

from darknet_py.backends.fusion import FusedOp, fold_batch_norm
from darknet_py.backends.precision_check import exceeds_error_limit
from darknet_py.backends.runner import Runner
from darknet_py.graph import Graph
from darknet_py.inference.preprocess import ImageBatch, PlannedImage
from darknet_py.utils.arrays import Array, to_numpy, to_tensor
from darknet_py.weights.io import LayerWeights

from .arena import Arena
from .memo import Memo
from .openmp import get_thread_count
from .packing import WeightPacker
from .plan import KernelPlan
from .program import Kernel
from .reference import sample_outputs
from .schedule import BatchSchedule
from .target import CpuTarget


class CompiledRunner(Runner):
    """Runs the network at the graph's input size. With "fast", it uses int16 products where they are faster.

    Full groups of `batch` images share each pass over the weights; the remaining images run one at a time.

    Packed weights take several times the file's size. So a first single image packs each layer just before its
    use, into one shared buffer, and only `preload` or a later image packs all layers. The results are identical.
    """

    device, uses_numpy = "cpu", True

    def __init__(
        self,
        graph: Graph,
        layer_weights: LayerWeights,
        target: CpuTarget,
        batch: int = 1,
        precision: str = "fp32",
        float32_layers: Collection[int] = (),
    ) -> None:
        self._target = target
        thread_count, shapes = get_thread_count(), [graph.input, *(layer.shape for layer in graph.layers)]
        self._memo = Memo(repr((shapes, target, thread_count, precision)))
        self.plan = plan = KernelPlan(graph, layer_weights, target, thread_count, precision, float32_layers, self._memo)
        self._layer_weights = layer_weights
        self._biases = [plan.zeros, *(packed.biases for packed in plan.packed.values())]
        self._constants = Arena([self._biases, *([packed.weights] for packed in plan.packed.values())], {})
        self.single_schedule = self._batch_schedule = BatchSchedule(plan, 1, self._constants, target)
        self._is_packed = self._has_run = False
        self.add_batch_size(batch)
        int16 = any(step.method.endswith("int16") for step in self.single_schedule.steps)
        self.name = f"compiled {target.name} kernels{' in int16' if int16 else ''}"

    def __call__(self, batch: Array) -> list[Array]:
        outputs = _concatenate_outputs([run() for run in self._plan_passes(to_numpy(batch))])
        return outputs if isinstance(batch, np.ndarray) else list(map(to_tensor, outputs))

    def run_images(self, images: ImageBatch) -> list[np.ndarray]:
        return _concatenate_outputs([run() for run in self._plan_passes(list(images.images))])

    def preload(self) -> None:
        """Pack the weights of all layers."""
        if self._is_packed:
            return
        constants = Arena([[*self._biases, *(packed.weights for packed in self.plan.packed.values())]], {})
        packer = WeightPacker(self.plan.packed, self._layer_weights, constants, self._target)
        schedule = BatchSchedule(self.plan, 1, constants, self._target, self.single_schedule)
        self._constants, self.single_schedule, self._batch_schedule = constants, schedule, schedule
        self._has_run = True  # the shared buffer is gone, even if packing is interrupted
        _trim_heap()
        for index in self.plan.packed:
            packer.pack_layer(index)
        self._is_packed = True

    def add_batch_size(self, image_count: int) -> bool:
        if image_count not in (1, self.batch):
            self.preload()
            self._batch_schedule = BatchSchedule(
                self.plan, image_count, self._constants, self._target, self.single_schedule
            )
            self.batch = image_count
        self._memo.save()
        return True

    def run_steps(self, images: ImageBatch) -> Iterator[tuple[FusedOp | None, str]]:
        self.preload()
        calls = list(self.single_schedule.iter_calls(lambda step: step.fused_op.last.index))
        self.single_schedule.load_image(images.images[0], 0)
        yield None, "kernel"
        for _, step, call in calls:
            call()
            yield step.fused_op, step.method

    def find_inexact_layers(self, image: Array) -> set[int]:
        """Return the layers whose int16 kernel exceeds the error limit against NumPy on the same input."""
        self.preload()
        inexact_layers = set()
        self.single_schedule.load_image(to_numpy(image)[0], 0)
        for _, step, call in self.single_schedule.iter_calls(lambda step: step.fused_op.last.index):
            call()
            if step.method.endswith("int16") and isinstance(step.operation, Kernel):
                packed = self.plan.packed[step.fused_op.layer.index]
                feature_maps = [self.single_schedule.arena.get_feature_map(view) for view in step.views[:3]]
                samples = sample_outputs(
                    packed.method.conv, feature_maps, *fold_batch_norm(packed.layer, self._layer_weights)
                )
                if exceeds_error_limit(*samples):
                    inexact_layers.add(packed.layer.index)
        return inexact_layers

    def _plan_passes(self, images: np.ndarray | list[PlannedImage]) -> list[Callable[[], list[np.ndarray]]]:
        """Return the calls that together run `images`, in order."""
        if len(images) == 1 and not self._has_run:
            packer = WeightPacker(self.plan.packed, self._layer_weights, self._constants, self._target)
            self._has_run = True
            return [partial(self.single_schedule.run, images, packer.prepare_step)]
        self.preload()
        batched_count = len(images) // self.batch * self.batch
        return [
            *(
                partial(self._batch_schedule.run, images[i : i + self.batch])
                for i in range(0, batched_count, self.batch)
            ),
            *(partial(self.single_schedule.run, images[i : i + 1]) for i in range(batched_count, len(images))),
        ]


def _concatenate_outputs(results: list[list[np.ndarray]]) -> list[np.ndarray]:
    return results[0] if len(results) == 1 else [np.concatenate(parts) for parts in zip(*results)]


def _trim_heap() -> None:
    """Return freed memory to the OS: glibc retains small freed blocks, which one large allocation cannot reuse."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
