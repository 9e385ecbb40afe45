"""Plot a run's loss and validation score."""

from pathlib import Path

import numpy as np

from darknet_py.utils.extras import require_package
from darknet_py.utils.files import write_atomically

_MAX_POINTS = 5000
_PART_COLORS = ("C1", "C2", "C4")


class TrainingChart:
    """Loss and score curves. Each loss curve is subsampled to at most `_MAX_POINTS` points."""

    def __init__(self, path: Path, last_iteration: int, metric: str) -> None:
        require_package("matplotlib")  # now, not at the first checkpoint
        self.path, self.last_iteration, self.metric = path, last_iteration, metric
        self.losses: dict[str, list[tuple[int, float]]] = {}
        self.scores: dict[str, list[tuple[int, float]]] = {}  # `metric` selects the best weights
        self._part_averages: dict[str, float] = {}

    def add_point(
        self, iteration: int, average_loss: float, loss_parts: dict[str, float], scores: dict[str, float]
    ) -> None:
        """Record one iteration's losses, and its scores by metric if it was evaluated."""
        for name, value in loss_parts.items():  # same moving average as the total loss
            self._part_averages[name] = 0.9 * self._part_averages.get(name, value) + 0.1 * value
        if iteration % (self.last_iteration // _MAX_POINTS + 1) == 0:
            for name, value in ({"total": average_loss} | self._part_averages).items():
                self.losses.setdefault(name, []).append((iteration, value))
        for name, score in scores.items():
            self.scores.setdefault(name, []).append((iteration, score))

    def write_png(self, best_score: float | None) -> None:
        """Write the PNG file. `best_score` differs from the curve's maximum if the validation set has changed."""
        from matplotlib import ticker
        from matplotlib.figure import Figure

        figure = Figure((7, 3.8), layout="constrained")
        axes = figure.subplots()
        for (name, points), color in zip(self.losses.items(), ("C0", *_PART_COLORS)):
            line_width = 1.4 if name == "total" else 0.8
            axes.plot(*np.transpose(points), color=color, linewidth=line_width, label=name)
        axes.set(xlim=(0, self.last_iteration), xlabel="iteration", ylabel="average loss")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=True, steps=(1, 2, 5, 10)))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        positive_losses = [value for points in self.losses.values() for _, value in points if value > 0]
        if positive_losses and (loss_ratio := max(positive_losses) / min(positive_losses)) > 10:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if loss_ratio < 1e4 else (1,)))
            axes.yaxis.set_minor_locator(ticker.NullLocator())
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.grid(alpha=0.3)
        if self.scores:
            score_axes = axes.twinx()
            for name, points in self.scores.items():
                style = "o-" if name == self.metric else "o:"
                score_axes.plot(*np.transpose(points), style, color="C3", markersize=3, clip_on=False, label=name)
            score_axes.set_ylim(0, 1)
            score_axes.set_ylabel(
                self.metric if best_score is None else f"{self.metric} (best {best_score:.3f})", color="C3"
            )
        if len(self.losses) > 1:
            figure.legend(loc="outside upper center", ncols=6, frameon=False, columnspacing=1, handlelength=1.5)
        with write_atomically(self.path) as temporary_path:
            figure.savefig(temporary_path, dpi=100)
