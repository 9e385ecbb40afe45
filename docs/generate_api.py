"""Regenerate the reference in docs/api.md from the public docstrings. Run it with `make docs`."""

from __future__ import annotations

import inspect
import re
from pathlib import Path
from typing import Any

import darknet_py as dn

PAGE_PATH = Path(__file__).with_name("api.md")
MARKER = "<!-- `make docs` generates the rest of this page from the docstrings -->\n"
# The functions in the order of the page.
FUNCTION_NAMES = (
    "load read_cfg draw_detections detect_sources detect_tiled init_project check_data train prune evaluate compare "
    "export_onnx convert readNetFromDarknet readNet"
)
# The public members of each class. Its other members are internal.
MEMBER_NAMES_BY_CLASS = {
    "Predictor": "detect detect_batch detect_stream classify info fitting device batch_size",
    "Model": "predict network loss postprocess features save_weights",
    "Detections": "xywh records to_supervision",
    "Graph": "resized path input heads detectors classes parameters flops",
    "Dataset": "collate",
    "DarknetError": "",
    "DetectionModel": "",
    "ClassificationModel": "",
}
TABLE_HEADINGS = {"Args": "Argument", "Attributes": "Attribute", "Raises": "Raises"}


def format_signature(name: str, function: Any) -> str:
    """Return the call signature without annotations, `self` and private parameters."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def format_paragraph(paragraph: str) -> str:
    """Convert one paragraph or section of a Google-style docstring to Markdown."""
    title, _, body = paragraph.partition(":\n")
    if title in TABLE_HEADINGS:
        entries = re.findall(r"^    (\S+): (.*(?:\n {8}.*)*)", body, re.MULTILINE)
        rows = [f"| `{name}` | {' '.join(text.split())} |" for name, text in entries]
        return "\n".join([f"| {TABLE_HEADINGS[title]} | Description |", "|---|---|", *rows])
    return " ".join((f"**Returns:** {body}" if title == "Returns" else paragraph).split())


def format_entry(heading: str, name: str, value: Any) -> str:
    """Return the heading, signature and docstring of a function, class or property."""
    docstring = inspect.getdoc(value)
    if not docstring:
        raise ValueError(f"the public name {name} has no docstring")
    has_signature = inspect.isfunction(value) or "\nArgs:\n" in docstring
    signature = [format_signature(name, value)] if has_signature else []
    return "\n\n".join([heading, *signature, *map(format_paragraph, docstring.split("\n\n"))])


def generate_page() -> str:
    """Return the page's introduction as it is, followed by the current reference."""
    entries = ["## Functions"]
    entries += [format_entry(f"### {name}", f"dn.{name}", getattr(dn, name)) for name in FUNCTION_NAMES.split()]
    for class_name, member_names in MEMBER_NAMES_BY_CLASS.items():
        cls = getattr(dn, class_name)
        entries.append(format_entry(f"## {class_name}", f"dn.{class_name}", cls))
        entries += [format_entry(f"### {class_name}.{name}", name, getattr(cls, name)) for name in member_names.split()]
    introduction = PAGE_PATH.read_text("utf-8").partition(MARKER)[0]
    return introduction + MARKER + "\n" + "\n\n".join(entries) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(generate_page(), "utf-8")
