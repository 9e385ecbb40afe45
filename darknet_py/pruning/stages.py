"""The files of a pruning run: a new project, a masked run in its `masking` directory, and then the cut model."""

import hashlib
import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from darknet_py.cfg.edit import Edits, edit_text, merge_edits
from darknet_py.cfg.settings import edit_settings
from darknet_py.data.datafile import read_data_file, read_names
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph, parse_cfg
from darknet_py.layout import BackupLayout, ProjectLayout
from darknet_py.project.create import init_project
from darknet_py.training.schedule import make_schedule_edits
from darknet_py.training.state import read_state
from darknet_py.utils import limits
from darknet_py.utils.files import read_text, write_atomically
from darknet_py.weights.channels import trace_channels
from darknet_py.weights.cut import cut_weights, make_cut_edits
from darknet_py.weights.io import WeightsHeader, read_weights, write_weights

from .trainer import KEEP_MASK_KEY

MASKING_FRACTION = 1 / 3  # of the iterations; the others train the cut model
_PLAN_NAME = "pruning.json"
# Every layer must train, since a layer without gradients has no importance and cannot adapt.
_FREEZE_KEYS = "stopbackward", "train_only_bn", "dont_update", "burnin_update"


@dataclass(frozen=True)
class PruningPlan:
    """The inputs that a resumed run must repeat. They are stored in the new project's pruning.json."""

    flops: float
    iterations: int
    source_sha256: str  # of the weights file that is pruned

    @classmethod
    def from_weights(cls, flops: float, iterations: int, weights_path: Path) -> "PruningPlan":
        with open(weights_path, "rb") as file:
            return cls(flops, iterations, hashlib.file_digest(file, "sha256").hexdigest())

    @property
    def masking_iterations(self) -> int:
        return max(round(MASKING_FRACTION * self.iterations), 1)


def get_masking_layout(layout: ProjectLayout) -> BackupLayout:
    """Return the layout of the masked run, whose directory also holds its cfg."""
    return BackupLayout(layout.directory / "masking", layout.name)


def get_masking_cfg(layout: ProjectLayout) -> Path:
    """Return the path of the masked run's cfg."""
    return get_masking_layout(layout).directory / layout.cfg_path.name


def prepare_project(source: ProjectLayout, graph: Graph, directory: Path, plan: PruningPlan) -> ProjectLayout:
    """Create the project in `directory` with the data of `source`, or check that it was created for `plan`."""
    plan_path = directory / _PLAN_NAME
    if plan_path.is_file() and (layout := ProjectLayout.find(directory)):
        _check_plan(plan_path, plan)
        return layout
    first_image = Path(read_data_file(source.data_path).read_images("train")[0])
    project = init_project(
        source.data_path,
        source.directory,
        directory,
        classes=read_names(source.names_path),
        copy=not first_image.is_symlink(),
    )
    layout = ProjectLayout.from_file(project.cfg)
    layout.cfg_path.unlink()  # `cut_model` writes both
    layout.start_weights_path.unlink()
    get_masking_layout(layout).directory.mkdir()
    edits: Edits = {index: dict.fromkeys(_FREEZE_KEYS) for index in range(1, len(graph.sections))}
    text = _edit_cfg(graph, edits, plan.masking_iterations)
    _write_text(get_masking_cfg(layout), edit_settings(text, freeze=0))
    _write_text(plan_path, json.dumps(asdict(plan)) + "\n")
    return layout


def cut_model(layout: ProjectLayout, graph: Graph, plan: PruningPlan) -> None:
    """Write the project's cfg and starting weights from the finished masked run of `graph`, and delete that run."""
    masking_layout = get_masking_layout(layout)
    layer_weights = read_weights(masking_layout.get_weights_path("final"), graph).layer_weights
    state_path = masking_layout.get_state_path(plan.masking_iterations)
    if not (checkpoint := read_state(state_path, layer_weights, plan.masking_iterations)):
        raise DarknetError("is missing, or belongs to other weights", state_path, hint="prune into a new directory")
    ties, keep_mask = trace_channels(graph), checkpoint.optimizer_state[KEEP_MASK_KEY]
    iterations = max(plan.iterations - plan.masking_iterations, 1)
    text = _edit_cfg(graph, make_cut_edits(graph, ties, keep_mask), iterations)
    cut_graph = parse_cfg(text, layout.cfg_path, graph.dialect.name)
    layer_weights = cut_weights(graph, cut_graph, layer_weights, ties, keep_mask)
    write_weights(layout.start_weights_path, cut_graph, layer_weights, WeightsHeader(graph.trained_version))
    _write_text(layout.cfg_path, text)  # last, since it marks this stage as complete
    shutil.rmtree(masking_layout.directory, ignore_errors=True)


def _check_plan(path: Path, plan: PruningPlan) -> None:
    try:
        stored_plan = PruningPlan(**json.loads(read_text(path, limits.MAX_CFG_BYTES)))
    except (ValueError, TypeError):
        raise DarknetError("is damaged", path, hint="prune into a new directory") from None
    if stored_plan != plan:
        difference = f"with flops={stored_plan.flops} for {stored_plan.iterations} iterations"
        difference = difference if stored_plan.source_sha256 == plan.source_sha256 else "from other weights"
        hint = "repeat that command to resume it, or name a new directory with --out"
        raise DarknetError(f"was pruned {difference}", path.parent, hint=hint)


def _edit_cfg(graph: Graph, edits: Edits, iterations: int) -> str:
    edits = merge_edits(edits, {0: make_schedule_edits(graph, iterations)})
    return edit_text(read_text(graph.path, limits.MAX_CFG_BYTES), graph.sections, edits)


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path, durable=True) as temporary_path:
        temporary_path.write_text(text, "utf-8", "surrogateescape", newline="\n")
