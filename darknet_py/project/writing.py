"""Write a project's images, labels and lists, named so that every fork of C Darknet finds each label."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from darknet_py.data.dataset import SPLITS, AnnotatedDataset
from darknet_py.layout import BACKUP_NAME, ProjectLayout
from darknet_py.utils.names import make_unique_name
from darknet_py.utils.progress import create_progress_bar

_CANONICAL_SUFFIXES = {".jpg": ".jpg", ".jpeg": ".jpg", ".jfif": ".jpg", ".png": ".png"}


def sanitize_filename(text: str) -> str:
    """Return a name that C's label lookup leaves unchanged: pjreddie's replaces `images`, `raw` and `.jpg`."""
    text = re.sub(r"[^\w-]+", "_", text).encode()[:120].decode(errors="ignore").strip("_-")
    text = text.replace("JPEGImages", "JPEG_Images").replace("class-", "class_")
    return re.sub("images|raw", lambda match: match[0].capitalize(), text) or "_"


def make_portable_path(target: Path, directory: Path) -> Path:
    """Return `target` relative to `directory`, so that the two can move together. Both are resolved paths.

    The path stays absolute if they share only the root, as a data set on another drive does.
    """
    if target.parts[:2] != directory.parts[:2]:
        return target
    return target.relative_to(directory, walk_up=True)


def write_dataset(layout: ProjectLayout, dataset: AnnotatedDataset, copy: bool, final_directory: Path) -> list[str]:
    """Write the image links, labels, lists, .names and .data, and return each sample's path in the project.

    Links are made for the project's location after staging, the resolved path `final_directory`. Listed paths
    start with the project's name, since a `train.txt` in the working directory would be found first.
    """
    is_classifier = dataset.format == "folders"
    class_count = len(dataset.names)
    labels = [f"class-{class_id:0{len(str(class_count))}}" for class_id in range(class_count)]
    root = layout.image_directory.name
    directories = [f"{root}/{label}" for label in labels] if is_classifier else [root]
    for directory in directories:
        (layout.directory / directory).mkdir(parents=True)
    image_lists: dict[str, list[str]] = {split: [] for split in SPLITS}
    splits_with_ignored = {sample.split for sample in dataset.samples if len(sample.ignored)}
    difficult_lists: dict[str, list[str]] = {split: [] for split in SPLITS[1:] if split in splits_with_ignored}
    name_counts: dict[str, int] = {}
    images = []
    for sample in create_progress_bar(dataset.samples, "writing"):
        directory = directories[sample.class_id if is_classifier else 0]
        # pjreddie's C finds labels for two suffixes only. Every decoder detects the format from the content.
        suffix = _CANONICAL_SUFFIXES.get(sample.image.suffix.lower())
        name = sanitize_filename(sample.image.stem if suffix else sample.image.name)
        stem = f"{directory}/{make_unique_name(name, name_counts, '~')}"
        image = f"{stem}{suffix or '.png'}"
        if copy:
            shutil.copyfile(sample.image, layout.directory / image)
        else:
            target = make_portable_path(sample.image.resolve(), final_directory / directory)
            os.symlink(target, layout.directory / image)
        image_lists[sample.split or "train"].append(image)
        images.append(image)
        if not is_classifier:
            _write_boxes(layout.directory / f"{stem}.txt", sample.boxes)
        if sample.split in difficult_lists:
            _write_boxes(layout.directory / f"{stem}.difficult.txt", sample.ignored)
            difficult_lists[sample.split].append(f"{stem}.difficult.jpg")
    lists = {split: lines for split, lines in image_lists.items() if lines}
    lists |= {f"difficult_{split}".removesuffix("_valid"): lines for split, lines in difficult_lists.items()}
    lists |= {"labels": labels} if is_classifier else {}
    for key, lines in lists.items():
        write_lines(layout.get_list_path(key), lines)
    write_lines(layout.names_path, dataset.names)
    entries = {"classes": class_count, **{key: layout.get_list_path(key).name for key in lists}}
    entries |= {"names": layout.names_path.name, "backup": BACKUP_NAME}
    if is_classifier:
        entries["top"] = min(5, class_count - 1)
    write_lines(layout.data_path, [f"{key} = {value}" for key, value in entries.items()])
    layout.backup.directory.mkdir()
    return images


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write `lines` to the new file `path`."""
    with open(path, "x", encoding="utf-8", errors="surrogateescape", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)


def _write_boxes(path: Path, boxes: np.ndarray) -> None:
    write_lines(path, (f"{class_id:.0f} {x:.6f} {y:.6f} {w:.6f} {h:.6f}" for x, y, w, h, class_id in boxes.tolist()))
