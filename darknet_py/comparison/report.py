"""The result of a comparison: its errors and its verdict."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .corrections import Correction
from .report_text import format_report
from .tolerances import PIXEL_TOLERANCE, Tolerance


def compute_relative_error(actual: Any, reference: Any, floor: float = 0.0) -> float:
    """Return |actual - reference| / max(|reference|, floor) in the L2 norm, or infinity if the sizes differ."""
    actual, reference = np.ravel(actual), np.ravel(reference)
    if actual.size != reference.size:
        return math.inf
    with np.errstate(all="ignore"):
        error = compute_l2_norm(actual - reference) / max(compute_l2_norm(reference), floor, 1e-30)
    return error if math.isfinite(error) else math.inf


def compute_l2_norm(values: np.ndarray) -> float:
    """Return the L2 norm of `values`, accumulated in float64."""
    flat = values.ravel()
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


@dataclass(frozen=True)
class LayerErrors:
    """One layer's relative errors, by the name of their column. The input image is layer -1."""

    layer: int
    section: str
    line: int
    shape: str
    errors: dict[str, float]


class ScoredResult(NamedTuple):
    """The score of a detection or a class, and a detection's box."""

    score: float
    xyxy: tuple[float, ...] = ()  # pixels; a classifier gives no box


@dataclass(frozen=True)
class ResultPair:
    """A detection or a class, as C (`c`) and this package (`actual`) report it."""

    name: str
    c: ScoredResult | None
    actual: ScoredResult | None
    agrees: bool  # also true if a tie or a threshold explains why one result is missing
    image: str = ""

    @property
    def differences(self) -> tuple[float, float] | None:
        """Return the score difference and the largest edge difference in pixels, if both results exist."""
        if not (self.c and self.actual):
            return None
        edge_differences = [abs(reference - actual) for reference, actual in zip(self.c.xyxy, self.actual.xyxy)]
        return abs(self.c.score - self.actual.score), max(edge_differences, default=0)


class Divergence(NamedTuple):
    """The first layer and quantity whose error exceeds its limit."""

    row: LayerErrors
    quantity: str
    limit: float

    def __str__(self) -> str:
        row, error = self.row, self.row.errors[self.quantity]
        location = f"layer {row.layer}, the [{row.section}] on line {row.line}" if row.layer >= 0 else "the input"
        magnitude = f"{error:.1e}, over the limit of {self.limit:.0e}"
        return f"{location}: `{self.quantity}` is {magnitude if math.isfinite(error) else 'NaN, or of another shape'}"


class MeanAveragePrecisions(NamedTuple):
    """The mAP of C's detections and of this package's, under one protocol."""

    c: float
    actual: float
    protocol: str


@dataclass(frozen=True, repr=False)
class Comparison:
    """The report of `compare`, which `print` shows in full.

    Attributes:
        ok: Whether the model was verified, with every error within its limit.
        verdict: One line that starts with SAME, DIFFERENT or NOT VERIFIED.
        divergence: The first error over its limit, or None.
        layers: A row for the input and each layer, with relative L2 `errors` by column. Empty for an executable.
    """

    metadata: dict[str, str]  # what was compared
    tolerance: Tolerance
    results: list[ResultPair]
    results_title: str
    layers: list[LayerErrors] = field(default_factory=list)
    training: list[LayerErrors] = field(default_factory=list)
    training_title: str = ""
    maps: MeanAveragePrecisions | None = None
    corrections: list[Correction] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)  # keys of the cfg that this build of C does not know
    allowances: list[str] = field(default_factory=list)  # sentences that qualify the verdict
    unverified_reason: str = ""  # why this build of C could not verify what `detect` runs

    @property
    def divergence(self) -> Divergence | None:
        """Return the first error over its limit, in the order in which errors propagate."""
        reversed_training, limits = self.training[::-1], self.tolerance.layer_limits
        for rows, quantities in (
            (self.layers, ["own"]),
            (self.layers, ["accumulated", "engine", "compiled"]),
            (self.training, ["output", "rule", "cost"]),
            (reversed_training, ["delta", "gradients"]),
            (reversed_training, ["update"]),
        ):
            for row in rows:
                for quantity in quantities:
                    if row.errors.get(quantity, 0) > limits[quantity]:
                        return Divergence(row, quantity, limits[quantity])
        return None

    @property
    def agrees(self) -> bool:
        """Return whether all that was compared is within its limits."""
        return self.divergence is None and all(pair.agrees for pair in self.results)

    @property
    def ok(self) -> bool:
        return self.agrees and not self.unverified_reason

    def worst(self, quantity: str) -> float:
        """Return the largest relative L2 error of any layer in column `quantity`, such as "gradients"."""
        return max(row.errors[quantity] for row in self.layers + self.training if quantity in row.errors)

    @property
    def verdict(self) -> str:
        """Return one line, which starts with SAME, DIFFERENT or NOT VERIFIED."""
        if self.unverified_reason:
            sentences = [f"NOT VERIFIED: {self.unverified_reason}."]
            if self.layers or self.results:
                sentences.append(f"As compared, {self._summarize_results()}.")
        else:
            sentences = [f"{'SAME as' if self.agrees else 'DIFFERENT from'} C Darknet: {self._summarize_results()}."]
        sentences += self.allowances
        if self.corrections:
            sentences.append("C was corrected as listed; --uncorrected shows it as it is.")
        return " ".join(sentences)

    def _summarize_results(self) -> str:
        if divergence := self.divergence:
            return f"the first divergence is at {divergence}"
        parts = []
        if self.layers:
            parts.append(f"all {len(self.layers) - 1} layers agree to {self.worst('accumulated'):.1e}")
            if self.tolerance.heads > self.tolerance.layer_limits["accumulated"]:
                engine_error = max(row.errors.get(name, 0) for row in self.layers for name in ("engine", "compiled"))
                parts[0] += f" in fp32, and the heads to {engine_error:.1e} as `detect` runs them"
        if self.results:
            match_count = sum(pair.agrees for pair in self.results)
            tie_count = sum(pair.agrees and not pair.differences for pair in self.results)
            parts.append(f"{match_count:,} of {len(self.results):,} results match")
            if tie_count:
                parts[-1] += f" ({tie_count:,} of them but for a tie)"
        if self.training:
            max_error = max(error for row in self.training for error in row.errors.values())
            parts.append(f"a training step agrees to {max_error:.1e}")
        return "; ".join(parts)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON-serializable data. An error that is not finite becomes None."""

        def serialize_row(row: LayerErrors) -> dict[str, Any]:
            return {
                "layer": row.layer,
                "section": row.section,
                "line": row.line,
                "shape": row.shape,
                "errors": {name: _replace_non_finite(error) for name, error in row.errors.items()},
            }

        def serialize_result(result: ScoredResult | None) -> dict[str, Any] | None:
            return result and {
                "score": _replace_non_finite(result.score),
                "xyxy": list(map(_replace_non_finite, result.xyxy)),
            }

        divergence, tolerance = self.divergence, self.tolerance
        return {
            "ok": self.ok,
            "verdict": self.verdict,
            "obstacle": self.unverified_reason or None,
            "divergence": divergence and {"layer": divergence.row.layer, "quantity": divergence.quantity},
            **self.metadata,
            "limits": tolerance.layer_limits
            | {"score": tolerance.score, "pixels": PIXEL_TOLERANCE, "box": tolerance.box},
            "layers": list(map(serialize_row, self.layers)),
            "results": [
                {
                    "name": pair.name,
                    "c": serialize_result(pair.c),
                    "ours": serialize_result(pair.actual),
                    "agrees": pair.agrees,
                    "image": pair.image,
                }
                for pair in self.results
            ],
            "training": list(map(serialize_row, self.training)),
            "map": self.maps and {"c": self.maps.c, "ours": self.maps.actual, "protocol": self.maps.protocol},
            "corrections": [
                {
                    "bug": correction.bug,
                    "remedy": correction.remedy,
                    "layers": correction.layers,
                    "in_training": correction.in_training,
                }
                for correction in self.corrections
            ],
            "allowances": self.allowances,
            "ignored": self.ignored,
        }

    def __repr__(self) -> str:
        return f"<Comparison: {self.verdict}>"

    def __str__(self) -> str:
        return format_report(self)


def _replace_non_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
