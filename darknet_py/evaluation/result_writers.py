"""`detector valid`: stream detections to files in the formats of external evaluation tools."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from darknet_py.data.datafile import read_data_file
from darknet_py.data.formats.coco import read_coco
from darknet_py.errors import DarknetError
from darknet_py.inference.detections import Detections
from darknet_py.types import PathLike
from darknet_py.utils.files import write_atomically
from darknet_py.utils.names import make_unique_name
from darknet_py.utils.overwrite import JSON_ARRAY_FILE_TYPE, check_overwrite, make_signature_matcher

from .ground_truth import find_image_annotations, map_categories_to_classes
from .predict import predict_shard
from .protocol import EvalSet, build_unlabeled_eval_set

if TYPE_CHECKING:
    from darknet_py.inference.predictor import Predictor

COCO_CATEGORY_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
MAX_BUFFERED_CHARACTERS = 8 << 20
TextChunks = Iterator[tuple[int, str]]  # a file's index, and text to append to it
_DETECTION_LIST = make_signature_matcher("a list of detections", rb"[^\n]+( -?[0-9]+\.[0-9]+){5}\r?\n")
_FORMATS = {  # by the .data file's `eval`: C's default stem, and the file type that may be replaced
    "voc": ("comp4_det_test_", _DETECTION_LIST),
    "coco": ("coco_results", JSON_ARRAY_FILE_TYPE),
    "imagenet": ("imagenet-detection", _DETECTION_LIST),
    "bdd": ("bdd_results", make_signature_matcher("a BDD100K result", rb'\[\s*(\]|\{\s*"name":[^,]*,\s*"category")')),
    "kitti": ("kitti_results", make_signature_matcher("a KITTI result", rb"\S+ -1 -1 -10 ")),
}


def write_results(
    model: "Predictor",
    data: PathLike,
    *,
    output_directory: PathLike | None = None,
    stem: str | None = None,
    annotations: PathLike | None = None,
    **options: Any,
) -> tuple[list[Path], EvalSet]:
    """Write the detections on the `valid` images in the format of the .data file's `eval`; needs no labels.

    `annotations`, a COCO file, selects that format and gives the ids. `options` go to `build_unlabeled_eval_set`.
    """
    data_file = read_data_file(data)
    format_name = "coco" if annotations else data_file.section.get_choice("eval", "voc", _FORMATS)
    eval_set = build_unlabeled_eval_set(model.info, data_file, "coco", names=model.names, **options)
    results, images = predict_shard(model, eval_set), eval_set.images
    if format_name in ("voc", "kitti", "bdd"):  # KITTI has a file for each line of the list
        _check_unique_stems(images if format_name == "kitti" else list(dict.fromkeys(images)))
    if format_name == "voc":
        suffixes, chunks = _build_class_filenames(eval_set.names), _format_voc_lines(results, images)
    elif format_name == "kitti":
        suffixes, chunks = [f"/data/{image.stem}.txt" for image in images], _format_kitti_lines(results)
    elif format_name == "imagenet":
        suffixes, chunks = [".txt"], _format_imagenet_lines(results)
    elif format_name == "bdd":
        suffixes, chunks = [".json"], _format_json_array(_format_bdd_records(results, images))
    else:
        suffixes, chunks = (
            [".json"],
            _format_json_array(_format_coco_records(results, *_get_coco_ids(eval_set, annotations))),
        )
    default_stem, file_type = _FORMATS[format_name]
    path_prefix = Path(output_directory or data_file.resolve_output_directory("results"), stem or default_stem)
    paths = [Path(f"{path_prefix}{suffix}") for suffix in suffixes]
    for path in paths:
        check_overwrite(path, (data, annotations), file_type)
    _write_chunks(paths, chunks)
    return paths, eval_set


def _write_chunks(paths: Sequence[Path], chunks: TextChunks) -> None:
    """Replace `paths` only after all chunks are written. One file is open at a time, as there may be thousands."""
    with ExitStack() as stack:
        temporary_paths = [stack.enter_context(write_atomically(path)) for path in paths]
        buffers, buffered_length = defaultdict[int, list[str]](list), 0

        def flush_buffers() -> None:
            for file_index, texts in buffers.items():
                with open(temporary_paths[file_index], "a", encoding="utf-8", errors="surrogateescape") as file:
                    file.writelines(texts)
            buffers.clear()

        for file_index, text in chunks:
            buffers[file_index].append(text)
            buffered_length += len(text)
            if buffered_length > MAX_BUFFERED_CHARACTERS:
                flush_buffers()
                buffered_length = 0
        flush_buffers()


def _build_class_filenames(names: Sequence[str]) -> list[str]:
    """Return a unique file name for each class, without path separators or reserved characters."""
    name_counts: dict[str, int] = {}
    stems = (re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", name)[:50] for name in names)
    return [f"{make_unique_name(stem, name_counts, '_')}.txt" for stem in stems]


def _get_coco_ids(eval_set: EvalSet, annotations: PathLike | None) -> tuple[list[int | str], dict[int, int | str]]:
    """Return each image's id, and the category id of each class id."""
    if annotations is not None:
        coco = read_coco(annotations)
        category_to_class = map_categories_to_classes(coco, annotations, eval_set.names)
        categories = {class_id: coco.categories[name] for name, class_id in category_to_class.items()}
        return [entry.id for entry in find_image_annotations(coco, annotations, eval_set.images)], categories
    images_by_id: dict[int | str, Path] = {}
    for image in eval_set.images:
        digits = re.search(r"([0-9]+)$", image.stem)
        if not digits or int(digits[1]) in images_by_id:
            message = f"has the same id as {images_by_id[int(digits[1])]}" if digits else "has no id in its name"
            raise DarknetError(message, image, hint="name the COCO file with --annotations")
        images_by_id[int(digits[1])] = image
    category_ids = (
        COCO_CATEGORY_IDS if len(eval_set.names) == len(COCO_CATEGORY_IDS) else range(1, len(eval_set.names) + 1)
    )
    return list(images_by_id), dict(enumerate(category_ids))


def _check_unique_stems(images: Sequence[Path]) -> None:
    """Raise if two images have the same stem, which identifies them in the results."""
    images_by_stem: dict[str, Path] = {}
    for image in images:
        if image.stem in images_by_stem:
            raise DarknetError(f"would share its results with {images_by_stem[image.stem]}", image, hint="rename it")
        images_by_stem[image.stem] = image


def _format_json_array(records: Iterable[str]) -> TextChunks:
    yield 0, "["
    for index, record in enumerate(records):
        yield 0, f",\n{record}" if index else f"\n{record}"
    yield 0, "\n]\n"


def _format_coco_records(
    results: Iterable[Detections], image_ids: list[int | str], categories: dict[int, int | str]
) -> Iterator[str]:
    encoded_ids = {class_id: json.dumps(category_id) for class_id, category_id in categories.items()}
    for detections, image_id in zip(results, map(json.dumps, image_ids)):
        for (x, y, right, bottom), score, class_id in _iterate_rows(detections):
            if class_id in encoded_ids:
                box = f"[{x:f}, {y:f}, {right - x:f}, {bottom - y:f}]"
                yield (
                    f'{{"image_id":{image_id}, "category_id":{encoded_ids[class_id]}, "bbox":{box}, "score":{score:f}}}'
                )


def _format_bdd_records(results: Iterable[Detections], images: Sequence[Path]) -> Iterator[str]:
    for detections, image in zip(results, images):
        for box, score, class_id in _iterate_rows(detections):
            name, category = image.name.removesuffix(".jpg"), detections.names[class_id]
            yield json.dumps({"name": name, "category": category, "bbox": box, "score": score})


def _format_voc_lines(results: Iterable[Detections], images: Sequence[Path]) -> TextChunks:
    """Yield each detection's class id and line. VOC's pixel coordinates start at 1."""
    for detections, image in zip(results, images):
        stem, one_based = image.stem, replace(detections, xyxy=np.minimum(detections.xyxy + 1, detections.size * 2))
        for box, score, class_id in _iterate_rows(one_based):
            yield class_id, f"{stem} {score:f} {_format_box(box)}\n"


def _format_imagenet_lines(results: Iterable[Detections]) -> TextChunks:
    for image_number, detections in enumerate(results, 1):
        for box, score, class_id in _iterate_rows(detections):
            yield 0, f"{image_number} {class_id + 1} {score:f} {_format_box(box)}\n"


def _format_kitti_lines(results: Iterable[Detections]) -> TextChunks:
    """Yield each detection's image index and line. The constants are placeholders for the unknown 3D pose."""
    for image_index, detections in enumerate(results):
        for box, score, class_id in _iterate_rows(detections):
            name = "_".join(detections.names[class_id].split())
            yield image_index, f"{name} -1 -1 -10 {_format_box(box)} -1 -1 -1 -1000 -1000 -1000 -10 {score:f}\n"


def _iterate_rows(detections: Detections) -> Iterator[tuple[list[float], float, int]]:
    return zip(detections.xyxy.tolist(), detections.confidence.tolist(), detections.class_id.tolist())


def _format_box(box: Sequence[float]) -> str:
    return "{:f} {:f} {:f} {:f}".format(*box)
