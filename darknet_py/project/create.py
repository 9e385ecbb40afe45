"""Create a training project from datasets and a model, for `init`."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from darknet_py.cfg.edit import Edits, edit_sections, edit_text, merge_edits
from darknet_py.cfg.resolve import get_portable_letter_box
from darknet_py.cfg.settings import edit_settings
from darknet_py.data.accounting import MAX_LOSS_FRACTION
from darknet_py.data.anchors.edits import copy_anchors, refit_anchors, remove_unused_anchors
from darknet_py.data.anchors.fit import compute_box_sizes
from darknet_py.data.annotations import ReferenceSize
from darknet_py.data.datafile import read_names
from darknet_py.data.dataset import SPLITS, AnnotatedDataset, DatasetFormat, make_placeholder_names
from darknet_py.data.load import UnlabeledPolicy, load_dataset
from darknet_py.data.merge import merge_datasets
from darknet_py.data.splits.assign import assign_splits, resolve_dataset_splits
from darknet_py.data.splits.records import format_records, read_history
from darknet_py.errors import DarknetError
from darknet_py.graph import Graph, parse_cfg
from darknet_py.inference.tiles import MIN_TILE_SIZE
from darknet_py.layout import ProjectLayout
from darknet_py.types import PathLike, Size
from darknet_py.utils import limits
from darknet_py.utils.files import read_text
from darknet_py.weights.io import WeightsHeader, write_weights

from .class_edits import make_class_edits
from .recipe import choose_recipe, make_recipe_edits
from .staging import check_output_directory, stage_project
from .start_model import StartModel, find_start_model
from .tiling import sample_epoch_tiles, suggest_tiles
from .weight_transfer import transfer_weights
from .writing import make_portable_path, sanitize_filename, write_dataset, write_lines

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Project:
    """The files that `init_project` wrote. It is path-like, so `dn.train` and `dn.load` accept it."""

    data: Path
    cfg: Path
    weights: Path | None  # the starting weights, if the model had any
    names: list[str]
    format: DatasetFormat  # the label format of the first dataset
    images: dict[str, int]  # split -> image count
    iterations: int
    source_weights: Path | None  # the file that the starting weights were transferred from
    known_names: list[str]  # the classes whose weights were transferred

    def __fspath__(self) -> str:
        return str(self.cfg.parent)

    @property
    def command(self) -> list[str]:
        """The arguments of the training command."""
        directory = os.fspath(self)
        return ["darknet-py", "train", f"./{directory}" if directory.startswith("-") else directory]


def init_project(
    dataset: PathLike | Sequence[PathLike],
    model: PathLike,
    out: PathLike | None = None,
    *,
    weights: PathLike | None = None,
    weights_cfg: PathLike | None = None,
    names: PathLike | Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    iterations: int | None = None,
    batch: int | None = None,
    size: int | Size | None = None,
    fitting: Literal["letterbox", "stretch"] | None = None,
    recipe: Literal["dynamic", "darknet"] | None = None,
    anchors: bool = False,
    tile: int | None = None,
    flip_vertical: bool | None = None,
    quarter_turns: bool | None = None,
    format: DatasetFormat | None = None,
    unlabelled: UnlabeledPolicy = "error",
    sizes: ReferenceSize | None = None,
    max_loss: float = MAX_LOSS_FRACTION,
    copy: bool = os.name == "nt",  # symbolic links need a privilege on Windows
) -> Project:
    """Write a project that is ready to train: cfg, .data, .names, image lists and starting weights.

    Args:
        dataset: One dataset, or several to merge by class name. They are only read.
        model: A published model's name, a cfg, or the directory of an earlier project.
        out: A new or empty directory; by default `DATASET-MODEL` in the working directory.
        weights: A complete model or a backbone; by default the model's own, or its project's best.
            The weights of a class with the same name are kept.
        weights_cfg: The cfg that `weights` were trained with, if `model` is an edit of it.
        names: All class names, or a file with one on each line; for text labels, in the order of their ids.
        classes: The classes to keep, in this order, after `rename`.
        rename: Maps old class names to new ones. Classes with the same new name are merged.
        iterations: `max_batches`; by default about 40 epochs, and at least 1,000.
        batch: The number of images in one update; by default 8.
        size: The input size in pixels, as one length or (width, height).
        fitting: The resize mode; by default the one on which the C forks agree.
        recipe: The loss, update rule and schedule; by default "dynamic" for [yolo] heads, and otherwise "darknet".
        anchors: Fit new anchors to the training boxes.
        tile: Train and detect on tiles of this many image pixels, or with 0 on whole images. `size` defaults to it.
        flip_vertical: Also flip the training images upside down.
        quarter_turns: Also rotate them by multiples of 90 degrees. These three default to the model's.
        format: The label format to read, if the dataset has several.
        unlabelled: What to do with an image that has no label file.
        sizes: Which image size the boxes refer to, where the stated and the actual one differ.
        max_loss: The fraction of a dataset that may be dropped or repaired without an error.
        copy: Copy the images instead of linking them.

    Returns:
        The project's paths and counts.

    Raises:
        DarknetError: An input is invalid, or `out` exists already. No project is written then.
    """
    paths = [Path(dataset)] if isinstance(dataset, str | os.PathLike) else [*map(Path, dataset)]
    if not paths or isinstance(classes, str):
        raise DarknetError("give at least one data set, and the classes as a list")
    start_model = find_start_model(model, weights, weights_cfg)
    if tile and not (start_model.graph.detectors and MIN_TILE_SIZE <= tile <= limits.MAX_INPUT_SIZE):
        hint = f"tiles need a detector, and from {MIN_TILE_SIZE} to {limits.MAX_INPUT_SIZE} pixels"
        raise DarknetError(f"cannot train on tiles of {tile}", start_model.graph.path, hint=hint)
    if tile and size is None and tile != start_model.graph.settings.tile:
        size = start_model.graph.net.resize_step * math.ceil(tile / start_model.graph.net.resize_step)
    options = {"tile": tile, "flip_vertical": flip_vertical, "quarter_turns": quarter_turns, "freeze": 0}
    settings: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    graph_with_settings = replace(start_model.graph, settings=replace(start_model.graph.settings, **settings))
    start_model = replace(start_model, graph=graph_with_settings)
    rename = rename or {}
    graph = start_model.graph
    letter_box = _choose_letter_box(start_model, fitting)
    recipe_name = choose_recipe(graph, recipe)
    out = Path(out or f"{Path(os.path.abspath(paths[0])).stem}-{graph.path.stem}")
    check_output_directory(out)
    if any(count is not None and count < 1 for count in (iterations, batch)):
        raise DarknetError("iterations and batch must be 1 or more")
    if isinstance(names, str | os.PathLike):
        names = read_names(names)
    given_names = None if names is None else list(names)
    datasets = [
        load_dataset(path, not graph.detectors, given_names, format, unlabelled, sizes, max_loss) for path in paths
    ]
    for loaded_dataset in datasets:
        loaded_dataset.report.log_warnings()
    _check_mergeable(datasets, paths)
    resolve_dataset_splits(datasets, paths)
    merged_dataset = merge_datasets(datasets, rename, classes, start_model.names, max_loss)
    _check_classes(merged_dataset, paths[0])
    records, older_records = assign_splits(
        merged_dataset.samples, read_history(start_model.project) if start_model.project else []
    )
    name = sanitize_filename(Path(os.path.abspath(out)).name)
    layout = ProjectLayout(out, name)
    edits = _make_cfg_edits(start_model, merged_dataset, iterations, batch, size, letter_box, anchors)
    cfg_text = edit_text(read_text(graph.path, limits.MAX_CFG_BYTES), graph.sections, edits)
    cfg_text = edit_settings(cfg_text, recipe=recipe_name, **settings)
    new_graph = parse_cfg(cfg_text, layout.cfg_path, version=graph.dialect.version)
    if new_graph.classes != len(merged_dataset.names):
        raise DarknetError("ends in layers whose size `init` cannot set for new classes", graph.path)
    layer_weights, known_names = (
        transfer_weights(start_model, new_graph, merged_dataset.names, rename) if start_model.weights else ({}, [])
    )
    final_directory = out.resolve()
    with stage_project(layout) as staged_layout:
        write_lines(staged_layout.cfg_path, [cfg_text.rstrip("\n")])
        if start_model.weights:  # complete and with seen=0, so that C needs neither `partial` nor -clear
            write_weights(
                staged_layout.start_weights_path,
                new_graph,
                layer_weights,
                WeightsHeader.from_dialect(new_graph.dialect),
            )
        images = write_dataset(staged_layout, merged_dataset, copy, final_directory)
        records = [record._replace(image=Path(image)) for record, image in zip(records, images)]
        records += [
            record._replace(image=make_portable_path(record.image, final_directory)) for record in older_records
        ]
        write_lines(staged_layout.split_records_path, format_records(records))
    train_samples = [sample for sample in merged_dataset.samples if sample.split == "train"]
    if suggestion := suggest_tiles(new_graph, *zip(*((sample.image, sample.boxes) for sample in train_samples))):
        logger.warning(suggestion)
    image_counts = {split: sum(sample.split == split for sample in merged_dataset.samples) for split in SPLITS}
    files = layout.data_path, layout.cfg_path, layout.start_weights_path if start_model.weights else None
    return Project(
        *files,
        merged_dataset.names,
        merged_dataset.format,
        image_counts,
        new_graph.net.max_batches,
        start_model.weights,
        known_names,
    )


def _check_mergeable(datasets: Sequence[AnnotatedDataset], paths: Sequence[Path]) -> None:
    unnamed_paths = [
        path for dataset, path in zip(datasets, paths) if dataset.names == make_placeholder_names(len(dataset.names))
    ]
    if 0 < len(unnamed_paths) < len(datasets):
        hint = "put a classes.txt in it, with one name per line"
        raise DarknetError("has no class names, by which to merge it with the others", unnamed_paths[0], hint=hint)


def _check_classes(merged: AnnotatedDataset, path: Path) -> None:
    if merged.format == "folders" and len(merged.names) < 2:
        raise DarknetError("has fewer than two classes", path)
    if merged.format != "folders" and not any(len(sample.boxes) for sample in merged.samples):
        raise DarknetError("has no boxes to train on", path)
    for name in merged.names:
        if not name.strip() or any(c in "\n\r\0" or "\ud800" <= c <= "\udfff" for c in name):
            raise DarknetError(f"the class name {name!r} is not one line of UTF-8 text", path)


def _choose_letter_box(start_model: StartModel, fitting: str | None) -> int | None:
    """Return the new cfg's `letter_box`, or None if no fork would read it."""
    graph = start_model.graph
    portable_value = get_portable_letter_box(graph.sections)
    if fitting is None:
        if portable_value is None or graph.net.mosaic:
            return portable_value
        if start_model.project and start_model.training_graph:
            return int(start_model.training_graph.fitting == "letterbox")
        return portable_value if graph.sections[0].get_bool("letter_box", default=True) else 0
    if fitting not in ("letterbox", "stretch"):
        raise DarknetError(f"cannot fit images by {fitting!r}", hint="choose letterbox or stretch")
    if portable_value is None:
        raise DarknetError("cannot record a fitting, as it has no [yolo] or [region] head", graph.path)
    if fitting == "letterbox" and graph.net.mosaic:
        raise graph.sections[0].make_error("has mosaic=1, with which C trains no letterbox", "mosaic", "set mosaic=0")
    return int(fitting == "letterbox")


def _make_cfg_edits(
    start_model: StartModel,
    dataset: AnnotatedDataset,
    iterations: int | None,
    batch_size: int | None,
    size: int | Size | None,
    letter_box: int | None,
    fit_anchors: bool,
) -> Edits:
    graph = start_model.graph
    samples = [sample for sample in dataset.samples if sample.split == "train"]
    epoch_samples = sample_epoch_tiles(samples, graph.info.tile) if graph.info.tile else samples
    recipe_edits = make_recipe_edits(graph, epoch_samples, iterations, batch_size, pretrained=bool(start_model.weights))
    edits = merge_edits(make_class_edits(graph, len(dataset.names)), recipe_edits)
    if letter_box is not None:
        edits[0]["letter_box"] = letter_box
        graph = replace(graph, fitting="letterbox" if letter_box else "stretch")
    if size is not None:
        graph = graph.resized(*((size, size) if isinstance(size, int) else size))
        edits[0] |= {"width": graph.net.width, "height": graph.net.height}
        for key in {"min_crop", "max_crop"} & graph.sections[0].entries.keys():
            edits[0][key] = getattr(start_model.graph.net, key) * graph.net.width // start_model.graph.net.width
    anchor_edits = copy_anchors(graph, start_model.training_graph or graph)
    anchor_edits = merge_edits(anchor_edits, remove_unused_anchors(_apply_edits(graph, anchor_edits)))
    if fit_anchors:
        images = [sample.image for sample in samples]
        box_sizes = compute_box_sizes(graph, images, [sample.boxes for sample in samples])
        anchor_edits = merge_edits(anchor_edits, refit_anchors(_apply_edits(graph, anchor_edits), box_sizes)[0])
    return merge_edits(edits, anchor_edits)


def _apply_edits(graph: Graph, edits: Edits) -> Graph:
    return graph.rebuild_from_sections(edit_sections(graph.sections, edits))
