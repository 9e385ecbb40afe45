# mypy: ignore-errors
"""Convolution, bias, activation and shortcut in one kernel: a matrix product over channels-last tensors."""

import triton
import triton.language as tl

ACTIVATIONS = ("linear", "leaky", "relu", "relu6", "logistic", "swish", "mish")


@triton.jit
def apply_activation(z, ACTIVATION: tl.constexpr):
    """Apply ACTIVATION, propagating NaN."""
    if ACTIVATION == "leaky":
        z = tl.maximum(z, 0.1 * z)
    if ACTIVATION == "relu" or ACTIVATION == "relu6":
        z = tl.where(z < 0, 0.0, z)
    if ACTIVATION == "relu6":
        z = tl.where(z > 6, 6.0, z)
    if ACTIVATION == "logistic":
        z = tl.sigmoid(z)
    if ACTIVATION == "swish":
        z = z * tl.sigmoid(z)
    if ACTIVATION == "mish":
        e = tl.exp(tl.minimum(z, 20.0))
        e = e * (e + 2)
        z = z * (e / (e + 2))
    return z


@triton.jit
def accumulate_product(acc, a, w, w_low, offsets, filter_mask):
    """Return acc + a @ w[offsets]."""
    b = tl.load(w + offsets, filter_mask, 0.0)
    if a.dtype == tl.float32:
        # tf32x3: a float32 is the sum of two TF32 numbers, and three of the four products matter. Splitting
        # the weights beforehand is a third faster than Triton's own input_precision="tf32x3".
        high = ((a.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        partial_sum = tl.dot(a - high, b, input_precision="tf32")
        partial_sum = tl.dot(high, tl.load(w_low + offsets, filter_mask, 0.0), partial_sum, input_precision="tf32")
        # Tensor cores truncate their sums, so the long sum is kept outside them.
        acc += tl.dot(high, b, partial_sum, input_precision="tf32")
    else:
        acc = tl.dot(a, b, acc)
    return acc


@triton.jit(do_not_specialize=["M", "H", "W", "OH", "OW", "N16", "STRIDE", "PAD"])
def convolution_kernel(
    x, w, w_low, bias, other, y,
    M, H, W, OH, OW, C, N16, x_pitch, y_pitch, other_pitch, STRIDE, PAD,
    K: tl.constexpr, THIN: tl.constexpr, ACTIVATION: tl.constexpr, ADD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """Compute one tile of M output pixels by 16 * N16 filters of size K. A pitch is the stride between pixels.

    THIN is the number of channels C if all taps of all channels fit in one step of BK, as in a first layer.
    """
    columns = tl.cdiv(N16 * 16, BN)
    m = tl.program_id(0) // columns * BM + tl.arange(0, BM)
    n = tl.program_id(0) % columns * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    top, left = m // OW % OH * STRIDE - PAD, m % OW * STRIDE - PAD
    base = ((m // (OW * OH) * H + top) * W + left) * x_pitch
    filter_mask = n < N16 * 16
    acc = tl.zeros((BM, BN), tl.float32)
    if THIN:
        r, s, tap = k // THIN // K, k // THIN % K, k < K * K * THIN
        row, column = top[:, None] + r[None, :], left[:, None] + s[None, :]
        input_mask = (m < M)[:, None] & tap[None, :] & (row >= 0) & (row < H) & (column >= 0) & (column < W)
        a = tl.load(x + base[:, None] + ((r * W + s) * x_pitch + k % THIN)[None, :], input_mask, 0.0)
        offsets = n[None, :] * (K * K * THIN) + k[:, None]
        acc = accumulate_product(acc, a, w, w_low, offsets, filter_mask[None, :] & tap[:, None])
    else:
        steps = C // BK
        for i in range(K * K * steps):
            r, s = i // steps // K, i // steps % K
            input_mask = (m < M) & (top + r >= 0) & (top + r < H) & (left + s >= 0) & (left + s < W)
            start = base + (r * W + s) * x_pitch + i % steps * BK
            a = tl.load(x + start[:, None] + k[None, :], input_mask[:, None], 0.0)
            offsets = n[None, :] * (K * K * C) + (i * BK + k)[:, None]
            acc = accumulate_product(acc, a, w, w_low, offsets, filter_mask[None, :])
    acc = apply_activation(acc + tl.load(bias + n, filter_mask, 0.0)[None, :], ACTIVATION)
    output_mask = (m < M)[:, None] & filter_mask[None, :]
    if ADD:
        acc += tl.load(other + m[:, None] * other_pitch + n[None, :], output_mask, 0.0).to(tl.float32)
    tl.store(y + m[:, None] * y_pitch + n[None, :], acc.to(y.dtype.element_ty), output_mask)
