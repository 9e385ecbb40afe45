"""Write detections as a pseudo-labeled data set (`detect --labels`): unmarked images, labels and class names."""

import logging
import os
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from darknet_py.data.datafile import read_names
from darknet_py.data.labels import get_label_path_candidates
from darknet_py.data.manifest import OutputManifest
from darknet_py.data.yaml_file import COMPLETE_NAMES_KEY, read_yaml
from darknet_py.errors import DarknetError
from darknet_py.ops.image_io import encode_image, read_image_header

from .result import Result
from .sources import Source
from .text_formats import format_label_file

logger = logging.getLogger(__name__)
_CLASSES_FILENAME = "classes.txt"


class PseudoLabelWriter:
    """Writer of images, YOLO label files and class names in one output directory. Thread-safe."""

    def __init__(
        self,
        manifest: OutputManifest,
        sources: Sequence[Source],
        names: Sequence[str],
        class_ids: Collection[int] | None = None,
    ) -> None:
        self._manifest, self._output_directory, self._names = manifest, manifest.directory, list(names)
        self._labeled_images = manifest.list_labeled_images()
        self._source_names = {source.name.casefold() for source in sources}
        self._lock = threading.Lock()
        self._initialized_directories = set[str]()  # label directories whose class names have been written
        self._has_warned = False  # about preserved user labels
        self._check_classes()
        self._complete_names = self._find_complete_names(class_ids)

    def save(self, name: str, result: Result) -> None:
        """Save an image and its labels. Never replace a labeled image, which may be in a project or the only copy."""
        location = result.source.location
        is_input = self._manifest.is_input(f"images/{name}{os.path.splitext(location)[1]}")
        suffix, content = ("", b"") if is_input else _encode_upright_image(result)
        for existing_name in (f"images/{name}.jpg", f"images/{name}.png") if not is_input else ():
            if existing_name not in self._labeled_images:
                self._manifest.remove_file(
                    existing_name
                )  # an unlabeled image that an earlier run wrote has boxes drawn on it
            if (path := self._output_directory / existing_name).is_file() and path.read_bytes() != content:
                message = f"is a different image from {result.source}, and would get its labels"
                raise DarknetError(message, path, hint="use another output directory")
        if (is_input or (self._output_directory / f"images/{name}{suffix}").is_file()) and self._has_user_labels(name):
            return
        self._save_class_names(os.path.dirname(f"labels/{name}"))
        self._manifest.write_file(f"labels/{name}.txt", format_label_file(result.found).encode())
        if not is_input:
            self._manifest.write_file(f"images/{name}{suffix}", content)

    def _has_user_labels(self, name: str) -> bool:
        """Return whether the image `name` has ground truth or corrected labels, and warn the first time."""
        label_paths = set(
            filter(os.path.lexists, get_label_path_candidates(self._output_directory / f"images/{name}.jpg"))
        )
        if self._manifest.is_unchanged_output(f"labels/{name}.txt"):
            label_paths.discard(os.path.abspath(self._output_directory / f"labels/{name}.txt"))
        with self._lock:
            if label_paths and not self._has_warned:
                logger.warning(f"label files that you wrote or corrected are preserved, such as {min(label_paths)}")
                self._has_warned = True
        return bool(label_paths)

    def _save_class_names(self, label_directory: str) -> None:
        """Write class names in `label_directory` (LabelImg), at the root (Label Studio) and as YAML (Ultralytics)."""
        with self._lock:
            if label_directory in self._initialized_directories:
                return
            lines = "".join(f"{name}\n" for name in self._names)
            file_contents = {}
            if not self._initialized_directories:
                settings = {"train": "images", "nc": len(self._names), "names": self._names}
                if self._complete_names != self._names:
                    settings[COMPLETE_NAMES_KEY] = self._complete_names
                file_contents = {_CLASSES_FILENAME: lines, "data.yaml": yaml.safe_dump(settings, allow_unicode=True)}
            if f"{label_directory}/classes".casefold().removeprefix("labels/") not in self._source_names:
                file_contents[f"{label_directory}/{_CLASSES_FILENAME}"] = lines
            for name, text in file_contents.items():
                with suppress(DarknetError):  # the file is a user's, or another process of the job has written it
                    self._manifest.write_file(name, text.encode())
            self._initialized_directories.add(label_directory)

    def _check_classes(self) -> None:
        """Raise if the directory would mix label files whose class ids refer to different class lists."""
        if not os.path.isfile(path := self._output_directory / _CLASSES_FILENAME):
            return
        existing_names = read_names(path)
        if existing_names[: len(self._names)] == self._names:  # a user may have appended classes
            return
        if self._has_remaining_labels() or not self._manifest.is_unchanged_output(_CLASSES_FILENAME):
            message = "names other classes than the model's, so their labels cannot share a directory"
            raise DarknetError(message, path, hint="use another output directory")

    def _find_complete_names(self, class_ids: Collection[int] | None) -> list[str]:
        """Return the classes that this run detects, and that the earlier runs whose labels remain detected too."""
        names = [name for class_id, name in enumerate(self._names) if class_ids is None or class_id in class_ids]
        if self._manifest.is_unchanged_output("data.yaml") and self._has_remaining_labels():
            earlier_names = read_yaml(self._output_directory / "data.yaml").complete_names
            return [name for name in names if earlier_names is None or name in earlier_names]
        return names

    def _has_remaining_labels(self) -> bool:
        label_names = (name for name in self._manifest.recorded_stamps if name.startswith("labels/"))
        return any(
            os.path.basename(name) != _CLASSES_FILENAME and self._is_label_file_retained(name) for name in label_names
        )

    def _is_label_file_retained(self, label_name: str) -> bool:
        """Return whether an earlier run's label file was corrected, or belongs to none of this run's sources."""
        stem = label_name.removeprefix("labels/").removesuffix(".txt").casefold()
        is_corrected = os.path.lexists(self._output_directory / label_name) and not self._manifest.is_unchanged_output(
            label_name
        )
        return is_corrected or not {stem, os.path.dirname(stem)} & self._source_names


def _encode_upright_image(result: Result) -> tuple[str, bytes]:
    """Return the suffix and bytes of the unmarked image, as JPEG or PNG without an EXIF rotation."""
    location = result.source.location
    header = read_image_header(location) if result.frame is None and os.path.isfile(location) else None
    suffix = ".jpg" if not header or header.format == "JPEG" else ".png"
    if header and header.format in ("JPEG", "PNG") and header.orientation == 1:
        return suffix, Path(location).read_bytes()
    return suffix, encode_image(f"{result.source.name}{suffix}", result.pixels)
