"""Run, fine-tune and verify Darknet models from their stock .cfg and .weights files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .utils.extras import explain_missing_package

if TYPE_CHECKING:
    from .comparison.run import compare as compare
    from .compat.dnn import readNet as readNet
    from .compat.dnn import readNetFromDarknet as readNetFromDarknet
    from .compat.dnn_models import ClassificationModel as ClassificationModel
    from .compat.dnn_models import DetectionModel as DetectionModel
    from .errors import DarknetError as DarknetError
    from .evaluation import evaluate as evaluate
    from .export.exporter import export_onnx as export_onnx
    from .factory import load as load
    from .graph import Graph as Graph
    from .graph import read_cfg as read_cfg
    from .inference.detections import Detections as Detections
    from .inference.predictor import Predictor as Predictor
    from .model import Model as Model
    from .pipeline.run import detect_sources as detect_sources
    from .pipeline.tiles import detect_tiled as detect_tiled
    from .project.check import check_data as check_data
    from .project.create import init_project as init_project
    from .pruning.run import prune as prune
    from .training.data.dataset import Dataset as Dataset
    from .training.train import train as train
    from .viz.draw import draw_detections as draw_detections
    from .weights.convert import convert as convert

__version__ = "0.2.0"

# Each name's module is imported on first use, so that reading a cfg does not wait for torch.
_MODULE_BY_NAME = {
    "ClassificationModel": "compat.dnn_models",
    "DarknetError": "errors",
    "DetectionModel": "compat.dnn_models",
    "Dataset": "training.data.dataset",
    "Detections": "inference.detections",
    "Graph": "graph",
    "Model": "model",
    "Predictor": "inference.predictor",
    "check_data": "project.check",
    "compare": "comparison.run",
    "convert": "weights.convert",
    "detect_sources": "pipeline.run",
    "detect_tiled": "pipeline.tiles",
    "draw_detections": "viz.draw",
    "evaluate": "evaluation",
    "export_onnx": "export.exporter",
    "init_project": "project.create",
    "load": "factory",
    "prune": "pruning.run",
    "readNet": "compat.dnn",
    "readNetFromDarknet": "compat.dnn",
    "read_cfg": "graph",
    "train": "training.train",
}
__all__ = list(_MODULE_BY_NAME)


if not TYPE_CHECKING:  # a type checker would accept every misspelled name

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with explain_missing_package():
            return getattr(import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
