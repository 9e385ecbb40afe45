"""Find the cfg, weights and class names that a new project starts from."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from darknet_py import zoo
from darknet_py.data.datafile import DataFile, read_data_file, read_names
from darknet_py.data.project_files import find_project_weights
from darknet_py.errors import DarknetError
from darknet_py.factory import read_graph
from darknet_py.graph import Graph, read_cfg
from darknet_py.layout import ProjectLayout, is_checkpoint_name
from darknet_py.types import PathLike
from darknet_py.weights.io import LayerWeights, infer_class_count, read_header, read_weights
from darknet_py.weights.transfer import read_edited_weights
from darknet_py.zoo.published import PublishedModel

from .class_edits import set_class_count


@dataclass(frozen=True)
class StartModel:
    """What `--from` and `--weights` resolve to."""

    graph: Graph  # the cfg that was named
    weights: Path | None = None
    weights_graph: Graph | None = None  # `graph` with the class count of the weights
    names: Sequence[str] = ()  # of the weights' classes, if known
    project: DataFile | None = None  # the .data file of the project that trained the weights
    training_graph: Graph | None = None  # the cfg that the weights were trained with, if known and not `graph`
    source_graph: Graph | None = None  # `--weights-cfg`, with the class count of the weights

    def read_layer_weights(self) -> LayerWeights:
        """Return the weights of those layers of `weights_graph` that the weights file provides."""
        assert self.weights and self.weights_graph
        if self.source_graph:
            return read_edited_weights(self.weights, self.source_graph, self.weights_graph).layer_weights
        return read_weights(self.weights, self.weights_graph, partial=True).layer_weights


def find_start_model(model: PathLike, weights: PathLike | None, weights_cfg: PathLike | None = None) -> StartModel:
    """Resolve a model name, cfg or project directory. `weights` default to its own, or to its project's best."""
    if layout := ProjectLayout.find(Path(model)):
        model = layout.cfg_path
    cfg, weights_path = zoo.resolve_model_files(model, weights)
    weights_path = weights_path or _find_default_weights(cfg)
    graph = read_graph(cfg, weights_path)
    graph.check_trainable()
    if weights_path is None:
        if weights_cfg is not None:
            raise DarknetError("is given as weights_cfg, but there are no weights", weights_cfg, hint="pass --weights")
        return StartModel(graph)
    source_graph = graph if weights_cfg is None else read_graph(weights_cfg, weights_path)
    file_size = weights_path.stat().st_size
    # The header of a PyTorch port has 20 bytes, whatever its version says.
    class_counts = (infer_class_count(source_graph, file_size - header_size) for header_size in (16, 20))
    class_count = next(filter(None, class_counts), source_graph.classes or graph.classes)
    weights_graph, source_graph = (
        candidate if candidate.classes in (0, class_count) else set_class_count(candidate, class_count)
        for candidate in (graph, source_graph)
    )
    published_model = zoo.MODELS.get(str(weights or model)) if zoo.is_model_name(weights or model) else None
    published_model = published_model or zoo.identify_coco_model(weights_path)
    layout = None if published_model else _find_project(weights_path, cfg)
    names_files = [weights_path.with_suffix(".names")]
    if published_model:
        names_files.append(zoo.fetch_file(published_model.names))
    if layout:
        names_files.append(layout.names_path)
    names = _read_first_names([*names_files, source_graph.path.with_suffix(".names")], class_count)
    training_graph = _read_training_graph(graph, weights_path, published_model, layout)
    project = read_data_file(layout.data_path) if layout else None
    if weights_cfg is None:
        return StartModel(graph, weights_path, weights_graph, names, project, training_graph)
    return StartModel(graph, weights_path, weights_graph, names, project, source_graph=source_graph)


def _read_first_names(paths: Sequence[Path], class_count: int) -> list[str]:
    for path in filter(Path.is_file, paths):
        with suppress(DarknetError):  # a file with another class count belongs to other weights
            return read_names(path, class_count)
    return []


def _find_default_weights(cfg: Path) -> Path | None:
    if cfg.with_suffix(".weights").is_file():
        return cfg.with_suffix(".weights")
    layout = ProjectLayout.from_file(cfg)
    return find_project_weights(layout) if layout.data_path.is_file() else None


def _find_project(weights: Path, cfg: Path) -> ProjectLayout | None:
    """Return the project that contains `weights`, or else `cfg`, since weights are often saved elsewhere."""
    directories = (*Path(os.path.abspath(weights)).parents[:2], cfg.parent)
    return next(filter(None, map(ProjectLayout.find, directories)), None)


def _read_training_graph(
    graph: Graph, weights: Path, published: PublishedModel | None, layout: ProjectLayout | None
) -> Graph | None:
    """Read the cfg that `weights` were trained with, if it is known and should override the anchors of `graph`."""
    if published and published.masks:
        original = read_cfg(zoo.fetch_file(published.cfg))
        has_same_anchors = [head.anchors for head in graph.detectors] == [head.anchors for head in original.detectors]
        return original if has_same_anchors else None
    if not layout or not layout.cfg_path.is_file() or layout.cfg_path.samefile(graph.path):
        return None
    is_inside = layout.directory.resolve() in weights.resolve().parents
    if is_checkpoint_name(layout.cfg_path, weights) or (is_inside and not is_checkpoint_name(graph.path, weights)):
        return read_cfg(layout.cfg_path, version=read_header(weights).version)
    return None
