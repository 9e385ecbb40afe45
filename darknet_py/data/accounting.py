"""Count the images, label files and boxes that a reader sees, keeps and drops."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from darknet_py.errors import DarknetError

logger = logging.getLogger(__name__)
CountUnit = Literal["images", "label files", "boxes"]
MAX_LOSS_FRACTION = 0.05  # default for `max_loss`: the fraction of each unit that may be lost or repaired
TOLERATED_COUNT = 3  # losses of each unit that are always accepted, so that one error does not fail a small data set


class ChangeReason(NamedTuple):
    """Why an item was dropped or changed. A `loss` counts toward the limit; the others were declared or are benign."""

    unit: CountUnit
    description: str  # completes "12 images ..."
    severity: Literal["silent", "warning", "loss"] = "warning"
    hint: str | None = None  # the likely cause and its remedy
    dropped: bool = True


@dataclass
class LoadReport:
    """The totals of one data set. Boxes are counted in the label files that are read for an image."""

    seen: Counter[CountUnit] = field(default_factory=Counter)
    counts: Counter[ChangeReason] = field(default_factory=Counter)
    examples: dict[ChangeReason, str] = field(default_factory=dict)  # the first location of each reason

    def record(self, reason: ChangeReason, locations: Iterable[object]) -> None:
        """Count one item for each of `locations`, which are paths or `path:line` strings."""
        for location in locations:
            self.counts[reason] += 1
            self.examples.setdefault(reason, str(location))

    def count_dropped(self, unit: CountUnit) -> int:
        """Count the items of `unit` that were dropped for any reason."""
        return sum(count for reason, count in self.counts.items() if reason.unit == unit and reason.dropped)

    def check_balance(self, kept_counts: Mapping[CountUnit, int]) -> None:
        """Raise RuntimeError unless seen = kept + dropped for each unit. A difference is a bug in a reader."""
        for unit, kept_count in kept_counts.items():
            if (seen_count := self.seen[unit]) != kept_count + (dropped_count := self.count_dropped(unit)):
                raise RuntimeError(f"the reader saw {seen_count} {unit}, kept {kept_count} and dropped {dropped_count}")

    def find_errors(self, max_loss: float = MAX_LOSS_FRACTION) -> list[DarknetError]:
        """Return an error, with the most frequent cause, for each unit of which more than `max_loss` is lost."""
        errors = []
        for unit in get_args(CountUnit):
            reasons = [reason for reason, _ in self.counts.most_common() if reason.unit == unit]
            losses = [reason for reason in reasons if reason.severity == "loss"]
            lost_count = sum(self.counts[reason] for reason in losses)
            if lost_count > max(TOLERATED_COUNT, max_loss * self.seen[unit]):
                causes = "; ".join(map(self._describe_reason, losses))
                message = f"{lost_count:,} of {self.seen[unit]:,} {unit} would be lost or changed: {causes}"
                errors.append(DarknetError(message, hint=f"{losses[0].hint}. `init --max-loss 1` accepts the loss"))
        return errors

    def format_totals(self) -> str:
        """Format the seen, kept and dropped count of each unit as one line."""
        totals = [(unit, self.seen[unit], self.count_dropped(unit)) for unit in get_args(CountUnit) if self.seen[unit]]
        return "; ".join(
            f"{unit}: {seen_count:,} seen, {seen_count - dropped_count:,} kept, {dropped_count:,} dropped"
            for unit, seen_count, dropped_count in totals
        )

    def list_warnings(self) -> list[str]:
        """Describe each reason that is not silent."""
        return [self._describe_reason(reason) for reason in self.counts if reason.severity != "silent"]

    def log_warnings(self) -> None:
        """Log the result of `list_warnings`."""
        for warning in self.list_warnings():
            logger.warning(warning)

    def _describe_reason(self, reason: ChangeReason) -> str:
        return f"{self.counts[reason]:,} {reason.unit} {reason.description}, such as {self.examples[reason]}"
