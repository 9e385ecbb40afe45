"""Work around the known bugs of C's CPU layers, so that they compute what its GPU path does.

The cuDNN path trained the published models, and this package implements it. Each correction changes the inputs of a
C routine and, where possible, leaves the arithmetic to C. The network records the corrections that were needed,
and corrections.py describes them.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np

from .libdarknet import CNetwork, Float32Array, LibDarknet, override_fields

_EPSILON = 1e-5  # cuDNN's batch norm divides by sqrt(variance + _EPSILON)
_MOMENTUM = 0.01  # of its rolling statistics
_LARGE_STD = 2.0**16  # a standard deviation at which C's epsilons are negligible
_SECRET_NUM = -1234  # C's sentinel for a masked target


def adjust_variance_for_c(variance: Float32Array) -> Float32Array:
    """Return the v at which C's sqrt(v) + 1e-6 equals sqrt(variance + 1e-5)."""
    return ((np.sqrt(variance.astype(np.float64) + _EPSILON) - 1e-6) ** 2).astype(np.float32)


class CorrectedNetwork(CNetwork):
    """A C network whose layers follow the GPU's rules."""

    def __init__(self, c: LibDarknet, cfg: str, weights: str, *, train: bool) -> None:
        super().__init__(c, cfg, weights, train=train)
        self._buffers: list[Float32Array] = []  # C points into these
        for index, layer in enumerate(self.layers):
            if self.get_layer_type(layer) == "BATCHNORM" and not layer.x:
                self.applied_corrections.add(("buffers", index))
                self._allocate_buffers(
                    layer, layer.batch * layer.outputs, "x", "x_norm", "mean_delta", "variance_delta"
                )
            elif train and layer.batch_normalize and getattr(layer, "share_layer", None):
                self.applied_corrections.add(("borrowed", index))
                self._allocate_buffers(layer, layer.out_c, "mean", "variance")

    def _allocate_buffers(self, layer: Any, size: int, *fields: str) -> None:
        for field in fields:
            self._buffers.append(np.zeros(size, np.float32))
            setattr(layer, field, self.c.get_pointer(self._buffers[-1]))

    def has_batch_norm(self, layer: Any) -> bool:
        return bool(layer.batch_normalize) or self.get_layer_type(layer) == "BATCHNORM"

    def get_channel_view(self, layer: Any, field: str) -> Float32Array:
        """Return a writable view of an array with one value for each output channel."""
        return self.c.view_floats(getattr(layer, field), layer.out_c)

    def call_layer(self, pass_name: str, index: int, inputs: Float32Array, **state: Any) -> None:
        layer = self.layers[index]
        # For a 1 x 1 kernel C skips im2col: pjreddie's always, AlexeyAB's if the stride is 1.
        skips_im2col = self.get_layer_type(layer) == "CONVOLUTIONAL" and layer.size == 1
        if not skips_im2col or (self.c.is_alexeyab and layer.stride > 1) or (layer.stride, layer.pad) == (1, 0):
            return super().call_layer(pass_name, index, inputs, **state)
        self.applied_corrections.add(("strided", index))
        padded = np.pad(inputs, [(0, 0)] * 2 + [(layer.pad, layer.pad)] * 2)
        strided_inputs = padded[:, :, :: layer.stride, :: layer.stride]
        delta, strided_delta = state.pop("delta", None), np.zeros(strided_inputs.shape, np.float32)
        with override_fields(layer, h=layer.out_h, w=layer.out_w, pad=0):
            super().call_layer(pass_name, index, strided_inputs.copy(), delta=strided_delta, **state)
        if delta is not None:
            padded[:], strided_inputs[:] = 0, strided_delta
            delta += padded[:, :, layer.pad :, layer.pad :][:, :, : layer.h, : layer.w]

    def forward(self, index: int, inputs: Float32Array, targets: Float32Array | None = None) -> None:
        layer = self.layers[index]
        frozen = self.c.is_alexeyab and layer.onlyforward and not layer.train
        if targets is not None and self.get_layer_type(layer) == "SOFTMAX" and layer.softmax_tree:
            self.applied_corrections.add(("masked", index))
            self._forward_corrected(index, inputs, np.where(targets == _SECRET_NUM, np.float32(0), targets))
            self.get_batch_view(layer, "delta").reshape(targets.shape)[targets == _SECRET_NUM] = 0
        elif not self.has_batch_norm(layer):
            self._forward_corrected(index, inputs, None if frozen else targets)
        elif targets is None or frozen:
            self._forward_normalized(
                index, inputs, layer.rolling_mean, self.get_channel_view(layer, "rolling_variance")
            )
        else:
            self._forward_with_statistics(index, inputs, targets)

    def _forward_corrected(self, index: int, inputs: Float32Array, targets: Float32Array | None) -> None:
        layer, lib = self.layers[index], self.c.lib
        relu6 = self.c.get_enum_name("ACTIVATION", layer.activation) == "RELU6"
        with ExitStack() as stack:
            if relu6:
                self.applied_corrections.add(("relu6", index))
                stack.enter_context(override_fields(layer, activation=lib.LINEAR))
            if self.c.is_alexeyab and layer.xnor:
                self.applied_corrections.add(("xnor", index))
                stack.enter_context(override_fields(layer, nweights=layer.nweights // layer.n))
            if self.c.is_alexeyab and self.get_layer_type(layer) == "SHORTCUT":
                source_layer = self.layers[layer.index]
                if source_layer.outputs != layer.outputs and source_layer.c == layer.c:
                    self.applied_corrections.add(("shortcut", index))
                    stack.enter_context(override_fields(source_layer, c=-1))  # rules out the path for equal shapes
            if not self.c.is_alexeyab and self.get_layer_type(layer) == "REGION" and layer.softmax_tree:
                self.applied_corrections.add(("tree", index))
                inputs = _apply_tree_softmax(layer, inputs)
                stack.enter_context(override_fields(layer.softmax_tree, groups=0))
            self.call_layer("forward", index, inputs, train=targets is not None, targets=targets)
        if self.c.is_alexeyab and self.get_layer_type(layer) == "MAXPOOL":
            optimized_output = self.get_batch_view(layer, "output").copy()
            self.call_layer("forward", index, inputs, train=True)  # the scalar loop
            if not np.array_equal(optimized_output, self.get_batch_view(layer, "output")):
                self.applied_corrections.add(("avx", index))
        if relu6:
            output = self.get_batch_view(layer, "output")
            output.clip(0, 6, out=output)

    def _forward_normalized(self, index: int, inputs: Float32Array, mean: Any, variance: Float32Array) -> None:
        """Run a layer so that its batch norm divides by sqrt(variance + 1e-5)."""
        if not self.c.is_alexeyab:
            self.applied_corrections.add(("epsilon", index))
            variance = adjust_variance_for_c(variance)
        with override_fields(self.layers[index], rolling_mean=mean, rolling_variance=self.c.get_pointer(variance)):
            self._forward_corrected(index, inputs, None)

    def _forward_with_statistics(self, index: int, inputs: Float32Array, targets: Float32Array) -> None:
        """Run a layer twice: to update C's rolling statistics, then to normalize as cuDNN does."""
        self.applied_corrections.add(("statistics", index))
        layer = self.layers[index]
        previous_statistics = {
            name: self.get_channel_view(layer, f"rolling_{name}").copy() for name in ("mean", "variance")
        }
        self._forward_corrected(index, inputs, targets)
        if self.c.is_alexeyab:
            self.applied_corrections.add(("momentum", index))
            for name, rolling_value in previous_statistics.items():
                batch_value = self.get_channel_view(layer, name)
                self.get_channel_view(layer, f"rolling_{name}")[:] = (
                    1 - _MOMENTUM
                ) * rolling_value + _MOMENTUM * batch_value
        x = self.c.view_floats(layer.x, layer.batch * layer.outputs).reshape(layer.batch, layer.out_c, -1)
        self.get_channel_view(layer, "mean")[:] = x.mean((0, 2), np.float64)
        self.get_channel_view(layer, "variance")[:] = x.var((0, 2), np.float64)
        self._forward_normalized(index, inputs, layer.mean, self.get_channel_view(layer, "variance"))

    def has_true_gradient(self, index: int) -> bool:
        layer = self.layers[index]
        activation = self.c.get_enum_name("ACTIVATION", layer.activation)
        features = {
            "gelu": activation == "GELU",
            "normalize_channels": activation.startswith("NORM_CHAN"),
            "weights_normalization": getattr(layer, "weights_normalization", 0),
            "antialiasing": getattr(layer, "antialiasing", 0),
            "[local_avgpool]": self.get_layer_type(layer) == "LOCAL_AVGPOOL",
        }
        inexact_features = [name for name, present in features.items() if present]
        self.applied_corrections.update((name, index) for name in inexact_features)
        return not inexact_features

    def backward(self, index: int, inputs: Float32Array, delta: Float32Array) -> None:
        layer = self.layers[index]
        if delta.any():
            self.applied_corrections.add(("overwrite", index))
        if layer.xnor:
            self.applied_corrections.add(("signs", index))
            with override_fields(layer, weights=layer.binary_weights):
                binarized_delta = self._compute_input_delta(index, np.where(inputs > 0, 1, -1).astype(np.float32))
            delta += np.where(abs(inputs) < 1, binarized_delta, 0)
        elif (normalizer := getattr(layer, "delta_normalizer", 0)) not in (0, 1):
            self.applied_corrections.add(("normalizer", index))
            delta += self._compute_input_delta(index, inputs) * np.float32(normalizer)
        else:
            delta += self._compute_input_delta(index, inputs)

    def _compute_input_delta(self, index: int, inputs: Float32Array) -> Float32Array:
        layer, delta = self.layers[index], np.zeros_like(inputs)
        if self.has_batch_norm(layer):
            self._backward_with_statistics(index, inputs, delta)
        elif self.get_layer_type(layer) == "SAM":
            source_delta = self.get_batch_view(self.layers[layer.index], "delta")
            previous_delta = source_delta.copy()
            self.call_layer("backward", index, inputs, train=True, delta=delta)
            source_delta += previous_delta
        elif self.get_layer_type(layer) == "REGION" and not self.c.is_alexeyab:
            self.applied_corrections.add(("region", index))
            delta[:] = self._compute_region_delta(layer).reshape(delta.shape)
        else:
            self.call_layer("backward", index, inputs, train=True, delta=delta)
        return delta

    def _backward_with_statistics(self, index: int, inputs: Float32Array, delta: Float32Array) -> None:
        """Run backward on the normalized values scaled by _LARGE_STD, where C's formula is the true gradient."""
        layer, per_channel = self.layers[index], (slice(None), None, None)
        deviation = np.sqrt(self.get_channel_view(layer, "variance") + np.float32(_EPSILON))
        x, x_norm = self.get_batch_view(layer, "x"), self.get_batch_view(layer, "x_norm")
        x_norm[:] = (x - self.get_channel_view(layer, "mean")[per_channel]) / deviation[per_channel]
        x[:] = x_norm * _LARGE_STD
        self.get_channel_view(layer, "mean")[:] = 0
        self.get_channel_view(layer, "variance")[:] = _LARGE_STD**2
        scales = self.get_channel_view(layer, "scales") * np.float32(_LARGE_STD) / deviation
        activation = layer.activation
        if self.c.is_alexeyab and self.get_layer_type(layer) == "CONVOLUTIONAL":
            self.applied_corrections.add(("bias", index))
            with override_fields(layer, batch_normalize=0, c=0):  # no inputs: only the activation and the bias
                self.call_layer("backward", index, inputs, train=True)
            activation = self.c.lib.LINEAR
        elif self.c.is_alexeyab and self.get_layer_type(layer) == "BATCHNORM":
            self.applied_corrections.add(("bias", index))
            self.get_channel_view(layer, "bias_updates")[:] += self.get_batch_view(layer, "delta").sum((0, 2, 3))
        with override_fields(layer, scales=self.c.get_pointer(scales), activation=activation):
            self.call_layer("backward", index, inputs, train=True, delta=delta)

    def _compute_region_delta(self, layer: Any) -> Float32Array:
        """Return the head's delta times the logistic's slope, as backward_region_layer_gpu has it."""
        shape = (layer.batch, layer.n, -1, layer.h, layer.w)
        delta, output = (
            self.get_batch_view(layer, "delta").reshape(shape),
            self.get_batch_view(layer, "output").reshape(shape),
        )
        logistic = [0, 1] if layer.background else [0, 1, layer.coords]
        slope = np.ones_like(output)
        slope[:, :, logistic] = (output * (1 - output))[:, :, logistic]
        return delta * slope

    def update(self) -> None:
        for index, layer in enumerate(self.layers):
            if self.get_layer_type(layer) == "BATCHNORM" and not layer.update:
                self.applied_corrections.add(("fixed", index))
                rate = self.c.lib.get_current_rate(self.net) * layer.learning_rate_scale / layer.batch
                self.get_channel_view(layer, "scales")[:] += rate * self.get_channel_view(layer, "scale_updates")
            if self.c.is_alexeyab and layer.update and not layer.train and not layer.onlyforward:
                self.applied_corrections.add(("untrained", index))
                layer.train = 1
            if self.c.is_alexeyab and layer.share_layer:
                self.applied_corrections.add(("shared", index))
                layer.train = 0
        super().update()


def _apply_tree_softmax(layer: Any, inputs: Float32Array) -> Float32Array:
    """Return a [region] layer's input with a softmax taken over each group of sibling classes."""
    result = inputs.copy()
    classes = result.reshape(layer.batch, layer.n, -1, layer.h * layer.w)[:, :, layer.coords + 1 :]
    tree = layer.softmax_tree
    for start, size in zip(tree.group_offset[0 : tree.groups], tree.group_size[0 : tree.groups], strict=True):
        group = classes[:, :, start : start + size]
        group[:] = np.exp(group - group.max(2, keepdims=True))
        group /= group.sum(2, keepdims=True)
    return result
