"""Qualify a verdict when the C build is a different fork from the model's dialect."""

import re

from darknet_py.cfg.dialect import DIALECTS
from darknet_py.cfg.resolve import get_portable_letter_box, resolve_dialect_and_fitting
from darknet_py.graph import Graph

_COMPUTED_DIFFERENTLY = ("region", "batchnorm")


def parse_ignored_keys(log: str) -> list[str]:
    """Return the keys of the cfg that C says it does not know."""
    return sorted(set(re.findall(r"Unused field: '(\w+) =", log)))


def describe_fork_mismatch(graph: Graph, dialect: str, log: str = "") -> str:
    """Return why a build of this fork cannot verify the model, or nothing if it is the model's fork."""
    if dialect == graph.dialect.name:
        return ""
    # --dialect cannot disable a key that C lacks, except letter_box: the fitting is forced on C.
    can_follow = not _find_unknown_keys(graph, log) - {"letter_box"}
    return (
        f"the model follows the {graph.dialect.name} fork ({graph.dialect_reason}), but this C is "
        f"{dialect}'s; name a build of that fork"
    ) + (f", or pass --dialect {dialect} to follow this one" if can_follow else "")


def has_fork_specific_inference(graph: Graph, log: str) -> bool:
    """Return whether the cfg uses anything that the forks compute differently, given C's warnings in `log`."""
    has_unknown_option = _find_unknown_keys(graph, log) or re.search("Couldn't find|not recognized", log)
    return bool(has_unknown_option) or any(layer.sections[0] in _COMPUTED_DIFFERENTLY for layer in graph.layers)


def _find_unknown_keys(graph: Graph, log: str) -> set[str]:
    """Return the keys that detection reads, and C did not."""
    inference_keys = {key for section in graph.sections for key in section.entries if not section.is_training_only(key)}
    return inference_keys.intersection(parse_ignored_keys(log))


def get_fitting_allowances(graph: Graph, dialect: str) -> list[str]:
    """Return a note if C is forced to use a fitting other than the default of its own commands."""
    default_fitting = resolve_dialect_and_fitting(graph.sections, dialect=dialect).fitting
    if DIALECTS[dialect].letterbox and get_portable_letter_box(graph.sections) is not None:
        default_fitting = "letterbox"  # whatever the cfg says
    if default_fitting == graph.fitting:
        return []
    return [
        f"C was made to {graph.fitting} images, as `detect` does; left to itself it would {default_fitting} them, "
        f"and give the results of --fitting {default_fitting}."
    ]
