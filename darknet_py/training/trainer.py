"""One training iteration: forward and backward passes over all subdivisions on all ranks, then the update."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from darknet_py.backends.base import summarize_error
from darknet_py.backends.cuda_graph import CudaGraphCache
from darknet_py.backends.training import TrainingBackend
from darknet_py.backends.training_ops import TrainingOps
from darknet_py.distributed import SINGLE_PROCESS, DistributedContext
from darknet_py.graph import Graph
from darknet_py.layers.base import COST_COMPONENTS, LossContext
from darknet_py.layers.heads._loss import NetworkLoss, compute_loss
from darknet_py.network import Network
from darknet_py.weights.io import LayerWeights

from .adamw import AveragedAdamW
from .data_parallel import SyncBatchNormOps, partition_batch, should_split_minibatches
from .dynamic_loss import compute_dynamic_loss
from .fused import FusedNetwork, PassContext, RollingStatistics
from .memory import estimate_max_pixels, retain_freed_memory
from .optimizer import Optimizer, get_freeze_states
from .schedule import RngStream, create_rng, get_batch_size, get_max_input_size, get_statistics_momentum

logger = logging.getLogger(__name__)
_KERNEL_FALLBACK_WARNING = "The fused training kernels failed; falling back to torch's slower operations (%s)"


class StepResult(NamedTuple):
    """The loss, learning rate and stop flag of one iteration."""

    loss: float  # per image; with recipe=darknet, as C prints it
    learning_rate: float
    stop_requested: bool  # by any rank
    loss_parts: dict[str, float]  # a detector's loss, split into box, objectness and class


class Trainer:
    """A network and its optimizer. The updates do not depend on the process count or the subdivisions per pass."""

    def __init__(
        self,
        graph: Graph,
        layer_weights: LayerWeights,
        backend: TrainingBackend,
        context: DistributedContext = SINGLE_PROCESS,
        seed: int = 0,
    ) -> None:
        self.graph, self.backend, self.context, self.seed = graph, backend, context, seed
        self.last_applied_iteration = 0  # the last iteration that has begun to change the weights
        self.minibatches = partition_batch(graph, context)
        self.sample_indices = [sample_index for minibatch in self.minibatches for sample_index in minibatch]
        self.network = Network(graph, layer_weights).to(backend.device)
        context.broadcast_from_rank_zero(self.network.state_dict().values())
        self.network.to(memory_format=torch.channels_last)
        self.scaler = backend.create_grad_scaler()
        for module, state in zip(self.network.layers, get_freeze_states(graph, 1)):
            module.train(state.uses_batch_statistics)
        # Synchronized batch norm calls all_reduce inside the pass, so every rank must use the same kernels and size.
        self._is_synchronized = should_split_minibatches(graph, context)
        self.fused_network = FusedNetwork(
            self.network, SyncBatchNormOps() if self._is_synchronized else self._create_operations()
        )
        self._rolling_statistics = RollingStatistics(self.fused_network, backend.device)
        # Created after `RollingStatistics`, which moves the tensors that the moving average reads.
        optimizer_class = AveragedAdamW if graph.settings.recipe == "dynamic" else Optimizer
        self.optimizer = optimizer_class(self.network, seed, self.scaler)
        self.optimizer.prepare_iteration(1)
        self._max_pixels = 0 if self._is_synchronized else estimate_max_pixels(graph, backend)  # in one pass
        # A CUDA graph reserves its memory pool, so evaluation needs additional memory.
        has_spare_memory = self._max_pixels >= len(self.minibatches[0]) * math.prod(get_max_input_size(graph))
        can_capture = has_spare_memory and not any(layer.is_stochastic for layer in graph.layers)
        self._cuda_graph_cache = CudaGraphCache(backend.capture()) if backend.capture and can_capture else None

    @contextmanager
    def apply_settings(self) -> Iterator[None]:
        """Apply the process-wide settings that `run_step` needs, and restore the caller's on exit."""
        with self.backend.apply_settings(), retain_freed_memory():
            yield

    def run_step(
        self, iteration: int, batch: Sequence[Tensor], should_stop: Callable[[], bool] = lambda: False
    ) -> StepResult | None:
        """Update the weights from the (N, H, W, C) uint8 images and the targets at this rank's `sample_indices`.

        In a single process, return None without changing any state if `should_stop()` is true between passes.
        """
        context, net = self.context, self.graph.net
        images, targets = (tensor.to(self.backend.device, non_blocking=True) for tensor in batch)
        self.optimizer.prepare_iteration(iteration)
        while True:
            try:
                with self.backend.precision_context():
                    results = self._run_passes(iteration, images, targets, should_stop)
                break
            except Exception as error:  # retry outside this block, whose traceback references the pass's tensors
                self.optimizer.gradients.zero_()
                if self._is_synchronized or not self._apply_fallback(error, images):
                    raise
        if results is None:
            self.optimizer.gradients.zero_()
            return None
        loss_parts, batch_statistics = results
        self.last_applied_iteration = iteration
        if not self._is_synchronized:  # each rank has statistics for its subdivisions only
            preceding_count = context.rank * len(batch_statistics)
            following_count = net.subdivisions - preceding_count - len(batch_statistics)
            batch_statistics = context.all_reduce_sum(
                pad(batch_statistics, (0, 0, 0, 0, preceding_count, following_count))
            )
        self._rolling_statistics.update_running_stats(batch_statistics, get_statistics_momentum(net, iteration))
        context.all_reduce_sum(self.optimizer.gradients)
        learning_rate = self.update_weights(iteration)
        # `tolist` is the step's only device synchronization.
        *losses, stop_request_count = context.all_reduce_sum(pad(loss_parts, (0, 1), value=should_stop())).tolist()
        losses_by_name = dict(zip(COST_COMPONENTS, losses)) if self.graph.detectors else {}
        return StepResult(sum(losses), learning_rate, stop_request_count > 0, losses_by_name)

    def compute_loss(
        self, images: Tensor, head_outputs: Sequence[Tensor], targets: Tensor, loss_context: LossContext
    ) -> NetworkLoss:
        """Return the recipe's mean loss per image of one pass. An override must not synchronize the device."""
        heads: Any = self.graph.heads
        if self.graph.settings.recipe == "dynamic":
            return compute_dynamic_loss(heads, head_outputs, targets, loss_context.size)
        return compute_loss(heads, head_outputs, targets, loss_context)

    def update_weights(self, iteration: int) -> float:
        """Apply the gradients, which are already summed over all ranks, and return the learning rate."""
        return self.optimizer.update_weights(iteration)

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the arrays that the state file stores."""
        return self.optimizer.get_state()

    def load_state(self, state: dict[str, np.ndarray]) -> None:
        """Load the result of `get_state`."""
        self.optimizer.load_state(state)

    def get_subdivisions_per_pass(self, width: int, height: int) -> int:
        """Return how many subdivisions fit in a pass at this size, or fewer to make the passes equal."""
        max_count = max(self._max_pixels // (len(self.minibatches[0]) * width * height), 1)
        return math.ceil(len(self.minibatches) / math.ceil(len(self.minibatches) / max_count))

    def _run_passes(
        self, iteration: int, images: Tensor, targets: Tensor, should_stop: Callable[[], bool]
    ) -> tuple[Tensor, Tensor] | None:
        """Accumulate the gradients, and return the loss parts and each subdivision's batch statistics."""
        net, minibatch_size = self.graph.net, len(self.minibatches[0])
        subdivisions_per_pass, results = self.get_subdivisions_per_pass(images.shape[2], images.shape[1]), []
        if self._cuda_graph_cache and self.graph.detectors:  # pad to a power of two, so that few CUDA graphs are needed
            padded_box_count = max(32, 2 ** math.ceil(math.log2(targets.shape[1])))
            targets = pad(targets, (0, 0, 0, padded_box_count - targets.shape[1]))
        for start_index in range(0, len(self.minibatches), subdivisions_per_pass):
            if self.context.world_size == 1 and should_stop():
                return None
            minibatches = self.minibatches[start_index : start_index + subdivisions_per_pass]
            row_slice = slice(start_index * minibatch_size, (start_index + subdivisions_per_pass) * minibatch_size)
            seen = (iteration - 1) * get_batch_size(net) + (minibatches[-1].start // net.minibatch + 1) * net.minibatch
            inputs = images[row_slice], targets[row_slice], images.new_full((), seen, dtype=torch.long)
            run_pass = partial(self._run_pass, iteration, minibatches)
            if self._cuda_graph_cache:
                results.append(self._cuda_graph_cache(run_pass, tuple(self.optimizer.freeze_states), *inputs))
            else:
                results.append(run_pass(*inputs))
        loss_parts, batch_statistics = zip(*results)
        return torch.stack(loss_parts).sum(0), torch.cat(batch_statistics)

    def _run_pass(
        self, iteration: int, minibatches: list[range], images: Tensor, targets: Tensor, seen: Tensor
    ) -> tuple[Tensor, ...]:
        """Run forward, loss and backward for some subdivisions, without synchronizing the device."""
        pass_context = PassContext(
            len(minibatches), partial(self._seed_generators, iteration, minibatches), self.backend.autocast
        )
        images = images.permute(0, 3, 1, 2) / 255
        head_outputs = self.fused_network(images, pass_context)
        loss_context = LossContext((images.shape[3], images.shape[2]), seen, len(minibatches))
        loss = self.compute_loss(images, head_outputs, targets, loss_context)
        batch_fraction = len(images) / get_batch_size(self.graph.net)
        scaled_loss = self.scaler.scale(loss.total * batch_fraction)
        if scaled_loss.requires_grad:
            scaled_loss.backward()
        return loss.parts * batch_fraction, torch.cat(
            [images.new_zeros(len(minibatches), 2, 0), *pass_context.batch_statistics], 2
        )

    def _create_operations(self) -> TrainingOps:
        try:
            return self.backend.create_ops(self.backend)
        except Exception as error:  # such as a Triton that does not match its torch
            logger.warning(_KERNEL_FALLBACK_WARNING, summarize_error(error))
            return TrainingOps()

    def _seed_generators(
        self, iteration: int, minibatches: list[range], subdivision_index: int, layer_index: int
    ) -> None:
        rng = create_rng(self.seed, RngStream.LAYERS, iteration, minibatches[subdivision_index].start)
        seed = int(rng.integers(1 << 62)) + layer_index
        for generator in self.backend.generators:
            generator.manual_seed(seed)

    def _apply_fallback(self, error: Exception, images: Tensor) -> bool:
        """Disable the optimization that may have caused `error`. Return False if none is left."""
        height, width = images.shape[1:3]
        subdivisions_per_pass, reason = self.get_subdivisions_per_pass(width, height), summarize_error(error)
        out_of_memory = isinstance(error, torch.OutOfMemoryError)
        if self._cuda_graph_cache and self._cuda_graph_cache.started:
            self._cuda_graph_cache = None
            reason = "out of memory" if out_of_memory else reason
            logger.warning(f"CUDA graph capture failed, so passes run eagerly ({reason})")
        elif out_of_memory and subdivisions_per_pass > 1:
            self._max_pixels, self._cuda_graph_cache = (
                subdivisions_per_pass // 2 * len(self.minibatches[0]) * width * height,
                None,
            )
            logger.info(
                f"{subdivisions_per_pass} subdivisions do not fit in memory at once, "
                f"so a pass takes {subdivisions_per_pass // 2}"
            )
        elif not out_of_memory and type(self.fused_network.operations) is not TrainingOps:
            self.fused_network = FusedNetwork(self.network, TrainingOps())
            logger.warning(_KERNEL_FALLBACK_WARNING, reason)
        else:
            return False
        return True
