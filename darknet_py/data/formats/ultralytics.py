"""Ultralytics data sets: a YAML file that names the classes and each split's images, and text labels."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from darknet_py.data.accounting import LoadReport
from darknet_py.data.datafile import resolve_listed_images
from darknet_py.data.dataset import AnnotatedDataset, LoadOptions, make_placeholder_names
from darknet_py.data.index import DatasetIndex, scan_directory
from darknet_py.data.labels import get_label_path_candidates, has_label_file
from darknet_py.data.selection import UNLABELED_IMAGE, record_orphan_files, record_unsupported_images
from darknet_py.data.yaml_file import DataYaml
from darknet_py.errors import DarknetError

from .darknet import LABEL_FILE_TYPE, load_image_lists


def detect(index: DatasetIndex) -> bool:
    """Return whether the root directory has a YAML file that says where the images are."""
    return bool(index.yaml and index.yaml.entries)


def load(index: DatasetIndex, options: LoadOptions) -> AnnotatedDataset:
    """Load the data set of the root directory's YAML file."""
    yaml = index.yaml
    assert yaml
    for entry, path in zip(yaml.entries.get("train", ()), yaml.locate_splits().get("train", ())):
        if (local_path := index.root / entry).exists() and local_path.resolve() != path.resolve() and ".." not in entry:
            message = f"has {entry}, but its {yaml.path.name} means {path}"
            raise DarknetError(message, index.root, hint="remove the key path, or name that file to follow it")
    return load_yaml_file(yaml, options)


def load_yaml_file(yaml: DataYaml, options: LoadOptions) -> AnnotatedDataset:
    """Load the images that `yaml` names, and no others."""
    lists, report = defaultdict[str, list[Path]](list), LoadReport()
    indices: dict[Path, DatasetIndex] = {}
    for split, paths in yaml.locate_splits().items():
        for path in paths:
            if path.is_dir():
                indices[path] = indices.get(path) or scan_directory(path)
                lists[split] += [path / image for image in indices[path].images]
            else:
                lists[split] += _read_list(path)
    for index in indices.values():
        record_unsupported_images(index, report)
    if not any(lists.values()):
        hint = "convert them to JPEG or PNG" if report.counts else "give train the directory of the images"
        raise DarknetError("names no images of a supported file type", yaml.path, hint=hint)
    record_orphan_files(
        _find_orphan_files(list(indices), [image for images in lists.values() for image in images]), report
    )
    if not any(map(has_label_file, lists["test"])):  # as in a competition
        report.seen["images"] += len(lists["test"])
        report.record(UNLABELED_IMAGE, lists.pop("test"))
    has_names = yaml.names != make_placeholder_names(len(yaml.names))
    dataset = load_image_lists(
        lists, yaml.path, {yaml.path: yaml.names} if has_names else {}, yaml.extra_columns, options, report
    )
    if (
        not has_names
        and len(dataset.names) > len(yaml.names)
        and dataset.names == make_placeholder_names(len(dataset.names))
    ):
        raise DarknetError(f"has nc: {len(yaml.names)}, but a label has the class {dataset.names[-1]}", yaml.path)
    names = yaml.names if dataset.names == yaml.names[: len(dataset.names)] else dataset.names
    complete_names = None
    if yaml.complete_names is not None:  # by index, since --names may spell the classes differently
        complete_names = [name for name, yaml_name in zip(names, yaml.names) if yaml_name in yaml.complete_names]
    return replace(dataset, names=names, complete_names=complete_names)


def _read_list(path: Path) -> list[Path]:
    """Read an image list. CVAT's lists, and those from another machine, name directories that do not exist."""
    images, errors = resolve_listed_images(path)
    return [path.parent / image for image in scan_directory(path.parent).resolve_list(path.name)] if errors else images


def _find_orphan_files(image_directories: list[Path], images: list[Path]) -> list[Path]:
    """Find the label files for `image_directories` that belong to none of `images`."""
    expected = {path for image in images for path in get_label_path_candidates(image)}
    directories = {
        os.path.dirname(path)
        for directory in image_directories
        for path in get_label_path_candidates(directory / "a.jpg")
    }
    indices = (scan_directory(Path(directory)) for directory in directories if os.path.isdir(directory))
    paths = {index.root / name for index in indices for name in index.files[".txt"]}
    return sorted(path for path in paths if str(path) not in expected and LABEL_FILE_TYPE.matches(path))
