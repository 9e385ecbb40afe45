"""Identifiers use the standard technical terms that CONTRIBUTING.md asks for."""

import ast
import re

# Each word is vague, has had several meanings, or has a standard term: see the value.
REPLACEMENTS = {
    "each": "the element's noun",
    "found": "detections, matches or actual",
    "folder": "directory",
    "sides": "splits or sizes",
    "number": "index, count or class_id",
    "words": "argv or tokens",
    "place": "index or location",
    "picture": "image",
    "ours": "actual",
    "theirs": "reference",
    "kept": "keep_mask or keep_indices",
    "raws": "head_outputs",
    "truths": "targets or ground_truth",
    "arrays": "layer_weights",
    "kind": "layer_type or file_type",
    "wanted": "expected",
    "most": "max_count",
    "centre": "center",
    "colour": "color",
    "grey": "gray",
}
DOCUMENTED_NAMES = {
    "darknet_py/model.py": {"raws"},
    "darknet_py/evaluation/pictures.py": {"folder"},
    "darknet_py/pipeline/result.py": {"found"},
    "darknet_py/viz/draw.py": {"found"},
    "darknet_py/project/check.py": {"picture"},
    "darknet_py/project/report.py": {"picture"},
}


def find_nonstandard_names(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
    return {name for name in names if re.sub("^_+", "", name).lower() in REPLACEMENTS}


def test_nonstandard_names_are_detected():
    source = "def _place(folder): return [each for each in folder]"
    assert find_nonstandard_names(source) == {
        "_place",
        "folder",
        "each",
    }


def test_no_identifier_is_a_nonstandard_word(root):
    violations = [
        f"{relative_path}: {name}; use {REPLACEMENTS[name.lstrip('_').lower()]}"
        for directory in ("darknet_py", "tests", "benchmarks")
        for path in (root / directory).rglob("*.py")
        for relative_path in [path.relative_to(root).as_posix()]
        for name in find_nonstandard_names(path.read_text("utf-8")) - DOCUMENTED_NAMES.get(relative_path, set())
    ]
    assert not violations
