"""Parse the YAML file of an Ultralytics data set: its class names, and where each split's images are."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from darknet_py.data.dataset import MAX_CLASSES, make_placeholder_names
from darknet_py.data.labels import ExtraColumns
from darknet_py.errors import DarknetError
from darknet_py.utils import limits
from darknet_py.utils.files import read_text
from darknet_py.utils.messages import truncate_repr

logger = logging.getLogger(__name__)
COMPLETE_NAMES_KEY = "complete_names"  # written by `detect --labels --classes`
MAX_ALIASES = 100  # each one multiplies the content
MAX_PATH_LENGTH = 4096
_SPLITS_BY_KEY = {"train": "train", "val": "valid", "valid": "valid", "validation": "valid", "test": "test"}


@dataclass(frozen=True)
class DataYaml:
    """The parsed YAML file of an Ultralytics data set."""

    path: Path
    names: list[str]
    root: str  # the key `path`
    entries: dict[str, list[str]]  # each split's directories and lists, as written
    extra_columns: ExtraColumns
    complete_names: list[str] | None = None  # the classes that were labeled in every image

    def locate_splits(self) -> dict[str, list[Path]]:
        """Return the existing directories and lists of each split. Only the train split is required."""
        root = self._find_root()
        locations: dict[str, list[Path]] = {}
        for split, entries in self.entries.items():
            for entry in dict.fromkeys(entries):
                if path := _locate_entry(root, entry):
                    locations.setdefault(split, []).append(path)
                elif split == "train" or len(entries) > 1:
                    message = f"names {truncate_repr(entry)}, which is not in {root}"
                    raise DarknetError(message, self.path, hint="correct it, or the key path")
                else:
                    logger.warning(f"{self.path}: there is no {entry}, so it gives no {split} images")
        return {split: list(dict.fromkeys(paths)) for split, paths in locations.items()}

    def _find_root(self) -> Path:
        """Resolve the key `path`, which is often stale, in the directories that Ultralytics searches."""
        parent_directory = Path(os.path.abspath(self.path)).parent
        if not self.root:
            return parent_directory
        declared_path = os.path.expanduser(self.root.replace("\\", "/"))
        first_train_entry = next(iter(self.entries.get("train", ())), "")
        for bases in (
            (parent_directory, parent_directory / "datasets"),
            (parent_directory.parent, parent_directory.parent / "datasets", Path.cwd()),
        ):
            candidates = [Path(os.path.abspath(base / declared_path)) for base in bases]
            if not Path(declared_path).name:  # `.` and `..` would be found anywhere
                candidates = [Path(os.path.abspath(parent_directory / declared_path))]
            matches = {
                candidate.resolve(): candidate
                for candidate in candidates
                if os.path.isdir(candidate) and _locate_entry(candidate, first_train_entry)
            }
            if len(matches) > 1:
                message = f"has a path that could mean {' or '.join(map(str, matches))}"
                raise DarknetError(message, self.path, hint="write it in full")
            if matches:
                return matches.popitem()[1]
        logger.info(f"{self.path}: there is no {self.root}, so the directory of the YAML file is read")
        return parent_directory


class _TextYamlLoader(yaml.BaseLoader):
    """Leave every value as text, so that classes called `no` and `1.10` keep their names, and count aliases."""

    alias_count = 0

    def fetch_alias(self) -> None:
        self.alias_count += 1
        if self.alias_count > MAX_ALIASES:
            raise OverflowError
        super().fetch_alias()


def is_data_yaml(path: Path) -> bool:
    """Return whether `path` describes a data set, rather than a model or a run."""
    text = read_text(path, limits.MAX_CFG_BYTES)
    return all(
        re.search(rf"(?m)(?:^[ \t]*|[{{,] *)['\"]?(?:{keys})['\"]? *:", text) for keys in ("names|nc", "names|train")
    )


def read_yaml(path: Path) -> DataYaml:
    """Parse and validate a data set's YAML file."""
    try:
        content = yaml.load(read_text(path, limits.MAX_CFG_BYTES), _TextYamlLoader)
    except OverflowError:
        raise DarknetError(f"has more than the limit of {MAX_ALIASES} aliases", path) from None
    except yaml.reader.ReaderError:
        raise DarknetError("is not plain UTF-8 text", path, hint="save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        hint = "indent with spaces, and put a name or path with : or # in single quotes"
        raise DarknetError(f"is not valid YAML: {error.problem}", path, line, hint) from None
    except RecursionError:
        raise DarknetError("is nested too deeply", path) from None
    if not isinstance(content, dict) or not (content.get("names") or content.get("nc")):
        raise DarknetError("has no names", path, hint="an Ultralytics data set has train, val and names")
    entries = {
        split: _parse_strings(path, key, content[key]) for key, split in _SPLITS_BY_KEY.items() if key in content
    }
    entries = {split: values for split, values in entries.items() if values not in ([], ["null"], ["~"])}
    root = "".join(_parse_strings(path, "path", content.get("path", ""))[:1])
    if any(len(entry) > MAX_PATH_LENGTH for values in entries.values() for entry in values):
        raise DarknetError(f"has a path longer than the limit of {MAX_PATH_LENGTH:,} characters", path)
    complete_names = (
        _parse_strings(path, COMPLETE_NAMES_KEY, content[COMPLETE_NAMES_KEY]) if COMPLETE_NAMES_KEY in content else None
    )
    extra_columns: ExtraColumns = "keypoints" if "kpt_shape" in content else "polygons"
    return DataYaml(path, _parse_names(path, content), root, entries, extra_columns, complete_names)


def _parse_names(path: Path, content: dict[str, Any]) -> list[str]:
    names, count = content.get("names", ""), "".join(_parse_strings(path, "nc", content.get("nc", "")))
    if count and not (re.fullmatch("[0-9]{1,6}", count) and int(count) <= MAX_CLASSES):
        raise DarknetError(f"has nc: {truncate_repr(count)}, which is no number of classes", path)
    if isinstance(names, dict):
        if set(names) != set(make_placeholder_names(len(names))):
            raise DarknetError("names is not numbered from 0 without gaps", path)
        names = [names[class_id] for class_id in make_placeholder_names(len(names))]
    elif names and isinstance(names, str):
        raise DarknetError("names is not a list", path, hint="write names: [cat, dog]")
    names = [" ".join(name.split()) for name in _parse_strings(path, "names", names)] or make_placeholder_names(
        int(count)
    )
    if count and int(count) != len(names):
        raise DarknetError(f"has nc: {count}, but {len(names)} names", path, hint="is a comma missing?")
    return names


def _parse_strings(path: Path, key: str, value: Any) -> list[str]:
    values = value if isinstance(value, list) or not value else [value]
    if not all(isinstance(entry, str) and entry.strip() for entry in values):
        raise DarknetError(f"{key} has an entry that is empty or not text", path, hint="is a quote missing?")
    return [entry.strip() for entry in values]


def _locate_entry(root: Path, entry: str) -> Path | None:
    """Resolve `entry`, which may be stale, or Roboflow's `../train/images` for `train/images`."""
    declared_path = Path(os.path.expanduser(entry.replace("\\", "/")))
    suffix_paths = [root.joinpath(*declared_path.parts[start:]) for start in range(1, len(declared_path.parts))]
    if declared_path.parts[:1] == ("..",):
        candidates = [*suffix_paths[:1], root / declared_path, *suffix_paths]
    elif declared_path.is_absolute() or re.match("[A-Za-z]:", entry) or root.name in declared_path.parts:
        candidates = [root / declared_path, *suffix_paths]
    else:
        candidates = [root / declared_path]
    return next((Path(os.path.abspath(path)) for path in candidates if os.path.exists(path)), None)
