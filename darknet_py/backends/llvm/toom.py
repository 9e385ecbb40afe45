"""The matrices of Winograd's convolution in one dimension, from Toom-Cook interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np

from .ir import Vector

# Keyed by product count. Opposite points share partial sums, and points near 1 minimize rounding error.
_POINTS = {
    3: (1, -1),
    4: (0, 1, -1),
    5: (0.625, -0.625, 1.5, -1.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.5, -0.5, 1, -1, 2, -2),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}


@dataclass(frozen=True, eq=False)
class WinogradScheme:
    """F(m, 3): outputs = Aᵀ @ ((G @ taps)[filter_rows] * (Bᵀ @ inputs))."""

    input_transform: np.ndarray  # Bᵀ: (products, inputs)
    filter_transform: np.ndarray  # G: (distinct weights, 3)
    output_transform: np.ndarray  # Aᵀ: (outputs, products)
    filter_rows: tuple[int, ...]  # each product's row of G


def _compute_toom_cook(output_count: int, tap_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    product_count = output_count + tap_count - 1
    points = np.array(_POINTS[product_count][: product_count - 1], np.float64)

    def build_vandermonde(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])  # last: infinity

    inverse = np.linalg.inv(build_vandermonde(product_count)).T
    inverse[abs(inverse) < 1e-9] = 0
    # Scale each row to end in 1, which saves a multiplication. The filter transform compensates.
    scale = np.array([row[row != 0][-1] for row in inverse])[:, None]
    return (inverse / scale).round(12), build_vandermonde(tap_count) * scale, build_vandermonde(output_count).T


@cache
def build_scheme(output_count: int, stride: int) -> WinogradScheme:
    """Build F(output_count, 3). At stride 2, even inputs use taps 0 and 2, and odd inputs use tap 1."""
    if stride == 1:
        return WinogradScheme(*_compute_toom_cook(output_count, 3), filter_rows=tuple(range(output_count + 2)))
    even_input, even_filter, even_output = _compute_toom_cook(output_count, 2)
    inputs, taps = np.eye(2 * output_count + 1), np.eye(3)
    return WinogradScheme(
        input_transform=np.vstack([even_input @ inputs[::2], inputs[1::2]]),
        filter_transform=np.vstack([even_filter @ taps[::2], taps[1]]),
        output_transform=np.hstack([even_output, np.eye(output_count)]),
        filter_rows=(*range(output_count + 1), *[output_count + 1] * output_count),
    )


def _emit_dot(row: np.ndarray, vectors: Sequence[Vector]) -> Vector:
    terms = sorted(((float(c), v) for c, v in zip(row, vectors) if c), key=lambda t: t[0] != 1)
    return reduce(lambda total, term: total + term[1] * term[0], terms[1:], terms[0][1] * terms[0][0])


def _find_mirrored_rows(rows: np.ndarray) -> list[int]:
    """Return each i where rows i and i + 1 differ only in signs, as for opposite interpolation points."""
    return np.flatnonzero((abs(rows[:-1]) == abs(rows[1:])).all(1)).tolist()


def emit_transform(matrix: np.ndarray, vectors: Sequence[Vector]) -> list[Vector]:
    """Emit matrix @ vectors, sharing the subexpressions of mirrored rows and columns."""
    matrix, vectors = matrix.copy(), list(vectors)
    if matrix.shape[0] < matrix.shape[1]:
        for i in _find_mirrored_rows(matrix.T):
            a, b = matrix[:, i].copy(), matrix[:, i + 1].copy()
            matrix[:, i], matrix[:, i + 1] = (a + b) / 2, (a - b) / 2
            vectors[i : i + 2] = vectors[i] + vectors[i + 1], vectors[i] - vectors[i + 1]
        return [_emit_dot(row, vectors) for row in matrix]
    results = {}
    for i in _find_mirrored_rows(matrix):
        symmetric, antisymmetric = (matrix[i] + matrix[i + 1]) / 2, (matrix[i] - matrix[i + 1]) / 2
        common, signed = _emit_dot(symmetric, vectors), _emit_dot(antisymmetric, vectors)
        results[i], results[i + 1] = common + signed, common - signed
    return [results[i] if i in results else _emit_dot(row, vectors) for i, row in enumerate(matrix)]
