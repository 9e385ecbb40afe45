"""`DetectionOptions`: the options of every detection call, with their defaults and validation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from darknet_py.errors import DarknetError
from darknet_py.types import Fitting
from darknet_py.utils.limits import check_fractions

DEFAULT_THRESH, DEFAULT_NMS, DEFAULT_HIER = 0.25, 0.45, 0.5
DEFAULT_TILE_OVERLAP = 0.2
ClassKey = int | str  # a class id or name
ClassFilter = ClassKey | Iterable[ClassKey] | None
# In a mapping, the key None stands for all other classes. Mapping is invariant in its key type.
Thresholds = (
    float
    | Mapping[str, float]
    | Mapping[int, float]
    | Mapping[str | None, float]
    | Mapping[int | None, float]
    | Mapping[ClassKey, float]
    | Mapping[ClassKey | None, float]
)


@dataclass(frozen=True)
class DetectionOptions:
    """Validated detection options. `Predictor.detect` documents each field."""

    thresh: Thresholds = DEFAULT_THRESH
    nms: float = DEFAULT_NMS
    classes: ClassFilter = None  # stored as a tuple or None
    agnostic: bool = False
    hier: float | None = DEFAULT_HIER
    fitting: Fitting | None = None
    pixel_nms: bool = False
    batch: int | None = None

    def __post_init__(self) -> None:
        for threshold in self.class_thresholds.values():
            check_fractions(thresh=threshold)
        check_fractions(nms=self.nms, hier=self.hier or 0)
        check_batch_size(self.batch)
        if self.classes is not None:  # an iterator would be exhausted by its first use
            object.__setattr__(self, "classes", self.class_keys)

    @property
    def class_thresholds(self) -> dict[ClassKey | None, float]:
        """`thresh` as a mapping whose first key is None, for all other classes."""
        if isinstance(self.thresh, Mapping):
            return dict([(None, DEFAULT_THRESH), *self.thresh.items()])
        return {None: self.thresh}

    @property
    def class_keys(self) -> tuple[ClassKey, ...] | None:
        """`classes` as a tuple, or None to keep all classes."""
        if self.classes is None:
            return None
        if isinstance(self.classes, str) or not isinstance(self.classes, Iterable):
            return (self.classes,)
        return tuple(sorted(self.classes, key=str))  # a job's digest must not depend on a set's order


def check_batch_size(batch: int | None) -> None:
    """Raise DarknetError unless `batch` is None or positive."""
    if batch is not None and batch < 1:
        raise DarknetError(f"batch={batch} is not 1 or more")
