"""Resolve a published model's name to its files, downloading them if necessary.

An existing file or project takes precedence over a name, and only a bare name is ever downloaded.
"""

import errno
import os
from pathlib import Path

from darknet_py.data.project_files import find_project_weights
from darknet_py.errors import DarknetError
from darknet_py.layout import ProjectLayout
from darknet_py.types import PathLike
from darknet_py.utils.messages import suggest_closest_match
from darknet_py.utils.paths import get_bundled_directory, get_cache_directory

from .mirrors import describe_mismatch, download_file
from .published import BACKBONES, COCO_NAMES, MODELS, PublishedModel, RemoteFile

DEMO_MODEL_NAME = "demo"  # the small model that comes with the package


def is_model_name(name_or_path: PathLike) -> bool:
    """Return whether `name_or_path` names a known model and is not an existing file or project."""
    is_known = os.fspath(name_or_path) in (DEMO_MODEL_NAME, *MODELS)
    return is_known and not (os.path.isfile(name_or_path) or ProjectLayout.find(Path(name_or_path)))


def implies_weights(name_or_path: PathLike) -> bool:
    """Return whether `name_or_path` is a model's name or a project, and so needs no weights argument."""
    return is_model_name(name_or_path) or ProjectLayout.find(Path(name_or_path)) is not None


def resolve_model_files(cfg: PathLike, weights: PathLike | None = None) -> tuple[Path, Path | None]:
    """Resolve `NAME|PROJECT|CFG [WEIGHTS]` to paths. A name implies its published weights, a project its best."""
    if weights is None and (project := ProjectLayout.find(Path(cfg))):
        weights = find_project_weights(project)
    if weights is None and is_model_name(cfg):
        weights = cfg
    return find_cfg(cfg), None if weights is None else find_weights(weights)


def find_cfg(name_or_path: PathLike) -> Path:
    """Return the path of an existing cfg file, or of a project's or a named model's cfg."""
    if project := ProjectLayout.find(Path(name_or_path)):
        return _require_existing_path(project.cfg_path)
    if os.path.isdir(name_or_path) and not is_model_name(name_or_path):
        raise DarknetError("is a directory, but not a project", name_or_path, hint="give a .cfg and its .weights")
    if not is_model_name(name_or_path):
        return _require_existing_path(name_or_path)
    return (
        get_bundled_directory("weights") / "demo.cfg"
        if str(name_or_path) == DEMO_MODEL_NAME
        else fetch_file(MODELS[str(name_or_path)].cfg)
    )


def find_weights(name_or_path: PathLike) -> Path:
    """Return the path of an existing weights file, or of a named model's or backbone's weights."""
    if is_model_name(name_or_path):
        return (
            get_bundled_directory("weights") / "demo.weights"
            if str(name_or_path) == DEMO_MODEL_NAME
            else fetch_file(MODELS[str(name_or_path)].weights)
        )
    if str(name_or_path) in BACKBONES and not os.path.isfile(name_or_path):
        return fetch_file(BACKBONES[str(name_or_path)])
    return _require_existing_path(name_or_path)


def identify_coco_model(weights: PathLike) -> PublishedModel | None:
    """Return the published COCO model with the checksum of `weights`, or None. Other sizes are not hashed."""
    candidates = (model for model in MODELS.values() if model.weights.sha256 and model.names == COCO_NAMES)
    return next((model for model in candidates if not describe_mismatch(Path(weights), model.weights)), None)


def get_model_cache_directory() -> Path:
    """Return the directory of downloaded models."""
    return Path(os.environ.get("DARKNET_PY_CACHE") or get_cache_directory("models"))


def fetch_file(file: RemoteFile | str) -> Path:
    """Return a verified copy of `file`: bundled, cached, or else newly downloaded."""
    if isinstance(file, str):
        return get_bundled_directory("cfg") / file
    if not describe_mismatch(bundled_path := get_bundled_directory("weights") / file.name, file):
        return bundled_path
    if describe_mismatch(cached_path := get_model_cache_directory() / file.name, file):
        download_file(file, cached_path)
    return cached_path


def download_model(name: str, output_directory: PathLike | None = None) -> list[Path]:
    """Fetch a model's or backbone's files that are not bundled, into the cache or `output_directory`."""
    if name not in MODELS and name not in BACKBONES:
        hint = suggest_closest_match(name, [*MODELS, *BACKBONES]) or "`darknet-py download` lists the names"
        raise DarknetError(f"there is no published model named {name!r}", hint=hint)
    model = MODELS.get(name)
    files = (model.cfg, model.names, model.weights) if model else (BACKBONES[name],)
    remotes = [file for file in files if isinstance(file, RemoteFile)]
    if output_directory is None:
        return [fetch_file(file) for file in remotes]
    for file in remotes:
        if not (target := Path(output_directory, file.name)).exists():
            download_file(file, target)
        elif reason := describe_mismatch(target, file):
            raise DarknetError(f"is not the published file: {reason}", target, hint="move it away first")
    return [Path(output_directory, file.name) for file in remotes]


def _require_existing_path(name_or_path: PathLike) -> Path:
    path = Path(name_or_path)
    if path.exists():
        return path
    names, hint = (DEMO_MODEL_NAME, *MODELS, *BACKBONES), None
    if name := next((candidate for candidate in (path.name, path.stem) if candidate in names), None):
        hint = f"for the published one, give just its name: {name}"
    elif not path.suffix:
        hint = suggest_closest_match(path.name, names) or "`darknet-py download` lists the models that have a name"
    reason = os.strerror(errno.ENOENT) + (f"; {hint}" if hint else "")
    raise FileNotFoundError(errno.ENOENT, reason, os.fspath(name_or_path))
