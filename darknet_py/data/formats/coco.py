"""COCO annotation files, as the COCO site, CVAT, Roboflow and Label Studio write them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from darknet_py.data.accounting import ChangeReason, LoadReport
from darknet_py.data.annotations import AnnotatedBox, Annotation, compute_enclosing_box, parse_flag, parse_number
from darknet_py.data.dataset import AnnotatedDataset, LoadOptions
from darknet_py.data.index import DatasetIndex, scan_directory
from darknet_py.data.path_resolver import find_split_in_path, strip_upload_hash
from darknet_py.data.selection import record_orphan_files, select_samples
from darknet_py.data.splits.assign import resolve_split_conflict
from darknet_py.errors import DarknetError, raise_combined_errors
from darknet_py.types import PathLike
from darknet_py.utils import limits
from darknet_py.utils.files import read_text
from darknet_py.utils.messages import truncate_repr

from .common import build_samples

CROWD_BOX = ChangeReason(
    "boxes",
    "have iscrowd=1 and are not trained on",
    "loss",
    "some exporters mark every mask as a crowd; set iscrowd to 0 for single objects",
    dropped=False,
)
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_")


@dataclass(frozen=True)
class CocoFile:
    """The parsed content of a COCO annotation file."""

    categories: dict[str, int | str]  # name -> id, in ascending order of id
    images: list[Annotation]
    has_annotations: bool  # test-dev's file lists images and categories only


def detect(index: DatasetIndex) -> bool:
    """Return whether the directory has a COCO file with boxes."""
    return any(_find_coco_files(index))


def load(index: DatasetIndex, options: LoadOptions, files: list[str] | None = None) -> AnnotatedDataset | None:
    """Load `files`, by default all of the directory's COCO files. Return None if they list none of its images."""
    is_subset, files = bool(files), files or list(_find_coco_files(index))
    categories: dict[str, object] = {}
    pairs, splits, errors, report = [], dict[str, str | None](), [], LoadReport()
    for name in files:
        coco = read_coco(index.root / name)
        categories |= coco.categories
        find = index.resolver.find_image
        images = [
            find(entry.file_name, name) or find(strip_upload_hash(entry.file_name), name) for entry in coco.images
        ]
        if len(files) > 1 and not any(images):
            record_orphan_files([index.root / name], report)
            continue
        report.seen["label files"] += 1
        split = find_split_in_path(os.path.basename(name)) or index.get_split(os.path.dirname(name), coco.categories)
        for entry, image in zip(coco.images, images):
            if image is None:
                message = f"no image in {index.root} is {truncate_repr(entry.file_name)}"
                errors.append(DarknetError(message, entry.source, hint="add it, or remove its entry"))
            else:
                pairs.append((image, entry))
                splits[image] = resolve_split_conflict({split, splits.get(image)})
    raise_combined_errors(errors)
    if not pairs:
        return None
    names = options.names or list(categories)
    samples = build_samples(index, pairs, names, options.sizes, report)
    for image, sample in samples.items():
        sample.split = splits[image]
        report.record(CROWD_BOX, [sample.label_file] * len(sample.ignored))
    # A COCO file lists its background images, so the other images are not part of the data set.
    unlabelled = "skip" if options.unlabelled == "error" else options.unlabelled
    return AnnotatedDataset(select_samples(index, samples, names, unlabelled, report, is_subset), names, "coco", report)


def load_file(path: Path, options: LoadOptions) -> AnnotatedDataset:
    """Load one COCO file, whose images are in its directory or beside its `annotations` directory."""
    root = Path(os.path.abspath(path)).parent
    root = root.parent if root.name.lower() == "annotations" else root
    if dataset := load(scan_directory(root), options, [Path(os.path.relpath(path, root)).as_posix()]):
        return dataset
    raise DarknetError("lists no images", path)


def _find_coco_files(index: DatasetIndex) -> Iterator[str]:
    """Yield the JSON files that hold boxes. Beside its instances, the COCO kit has the labels of other tasks."""
    files = index.files[".json"]
    instance_files = {name for name in files if os.path.basename(name).startswith("instances_")}
    for name in files:
        if name in instance_files:
            yield name
        elif not (instance_files and os.path.basename(name).startswith(_OTHER_TASKS)):
            text = read_text(index.root / name, limits.MAX_TEXT_BYTES)
            if '"images"' in text and '"annotations"' in text:
                yield name


def read_coco(path: PathLike) -> CocoFile:
    """Read a COCO file, and report all invalid records together. Annotation ids are unused and unchecked."""
    content, path = _load_json(path), Path(path)
    errors: list[Exception] = []

    @contextmanager
    def collect_errors(list_name: str, entry_index: int, entry: Any) -> Iterator[None]:
        try:
            yield
        except DarknetError as error:
            location = f"{list_name}[{entry_index}] (id {str(entry.get('id'))[:40]})"
            errors.append(DarknetError(f"{location}: {error.message}", path, hint=error.hint))

    names: dict[int | str, str] = {}
    for entry_index, entry in enumerate(content["categories"]):
        with collect_errors("categories", entry_index, entry):
            names[_parse_unique_id(entry, names)] = " ".join(_parse_text(entry, "name").split())
    images: dict[int | str, Annotation] = {}
    info = content.get("info")
    is_exif_oriented = isinstance(info, dict) and info.get("contributor") == "Label Studio"  # it draws in a browser
    for entry_index, entry in enumerate(content["images"]):
        with collect_errors("images", entry_index, entry):
            width, height = (round(parse_number(entry.get(key) or 0, key)) for key in ("width", "height"))
            name = _parse_text(entry, "coco_url" if "coco_url" in entry and "file_name" not in entry else "file_name")
            key = _parse_unique_id(entry, images)
            images[key] = Annotation(path, name, (width, height), [], entry["id"], is_exif_oriented)
    raise_combined_errors(errors)
    for entry_index, entry in enumerate(content.get("annotations", ())):
        with collect_errors("annotations", entry_index, entry):
            box = _parse_box(entry, _look_up_id(entry, "category_id", names))
            _look_up_id(entry, "image_id", images).boxes.append(box)
    raise_combined_errors(errors)
    return CocoFile(_parse_categories(path, content), list(images.values()), "annotations" in content)


def _load_json(path: PathLike) -> dict[str, Any]:
    try:
        # Segmentations are most of a file, so they are dropped during parsing.
        content = json.loads(read_text(path, limits.MAX_TEXT_BYTES), object_hook=_drop_segmentation)
    except json.JSONDecodeError as error:
        message = f"is not valid JSON at column {error.colno}: {error.msg}"
        raise DarknetError(message, path, error.lineno, "is it truncated? Export it again") from None
    except (RecursionError, ValueError):
        raise DarknetError("is nested too deeply, or has an integer with too many digits", path) from None
    for key in ("images", "categories", "annotations"):
        entries = content.get(key, [] if key == "annotations" else None) if isinstance(content, dict) else None
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            hint = "a COCO annotation file has the lists images, categories and annotations"
            raise DarknetError(f"has no list of {key}", path, hint=hint)
    return content


def _drop_segmentation(entry: dict[str, Any]) -> dict[str, Any]:
    if entry.get("bbox"):
        entry["segmentation"] = {} if isinstance(entry.get("segmentation"), dict) else None  # {} marks a mask
    return entry


def _parse_id(entry: dict[str, Any], key: str) -> int | str:
    """Parse an id, such that 7, 7.0 and "7" are the same."""
    value = entry.get(key)
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) < 19 else value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise DarknetError(f"{key} is missing, or neither an integer nor a string")


def _parse_unique_id(entry: dict[str, Any], used_ids: dict[int | str, Any]) -> int | str:
    if (value := _parse_id(entry, "id")) in used_ids:
        raise DarknetError("its id is used twice", hint="were two files joined? Give each entry a unique id")
    return value


def _look_up_id(entry: dict[str, Any], key: str, table: dict[int | str, Any]) -> Any:
    if (value := _parse_id(entry, key)) not in table:
        raise DarknetError(f"{key} {truncate_repr(str(value))} is not defined in this file")
    return table[value]


def _parse_text(entry: dict[str, Any], key: str) -> str:
    if not isinstance(entry.get(key), str | int) or not str(entry[key]).strip():
        raise DarknetError(f"{key} is missing")
    return str(entry[key])


def _parse_box(entry: dict[str, Any], name: str) -> AnnotatedBox:
    bbox, segmentation = entry.get("bbox"), entry.get("segmentation")
    if isinstance(bbox, list) and len(bbox) == 4:
        x, y, width, height = (parse_number(value, "bbox") for value in bbox)
        attributes = entry.get("attributes")
        degrees = parse_number(attributes.get("rotation") or 0, "rotation") if isinstance(attributes, dict) else 0
        xyxy = compute_enclosing_box(x, y, x + width, y + height, degrees)
    elif (
        not bbox
        and isinstance(segmentation, list)
        and segmentation
        and all(_is_polygon(value) for value in segmentation)
    ):
        values = [parse_number(value, "segmentation") for polygon in segmentation for value in polygon]
        xyxy = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    else:
        raise DarknetError("has no bbox of four numbers", hint="write [left, top, width, height] in pixels")
    area = parse_number(entry.get("area") or 0, "area")
    return AnnotatedBox(name, xyxy, _is_crowd(entry), area if area > 0 else None)


def _is_crowd(entry: dict[str, Any]) -> bool:
    """Read `iscrowd`, except in CVAT's masks, which have its `occluded` attribute and are all exported with 1."""
    attributes = entry.get("attributes")
    if isinstance(attributes, dict) and "occluded" in attributes and isinstance(entry.get("segmentation"), dict):
        return parse_flag(attributes.get("iscrowd", attributes.get("is_crowd")), "iscrowd")
    return parse_flag(entry.get("iscrowd"), "iscrowd")


def _is_polygon(values: Any) -> bool:
    return isinstance(values, list) and len(values) >= 4 and len(values) % 2 == 0


def _parse_categories(path: Path, content: dict[str, Any]) -> dict[str, int | str]:
    """Map names to ids, without Roboflow's parent category, which has no boxes and often a child's name."""
    entries = sorted(
        content["categories"], key=lambda entry: (isinstance(_parse_id(entry, "id"), str), _parse_id(entry, "id"))
    )
    used_ids = {_parse_id(entry, "category_id") for entry in content.get("annotations", ())}
    parents = {str(entry.get("supercategory")) for entry in entries}
    categories: dict[str, int | str] = {}
    for entry in entries:
        name = " ".join(_parse_text(entry, "name").split())
        if entry.get("supercategory") == "none" and name in parents and _parse_id(entry, "id") not in used_ids:
            continue
        if name in categories:
            raise DarknetError(f"has two categories named {truncate_repr(name)}", path, hint="merge or rename them")
        categories[name] = entry["id"]
    return categories
