"""Render a network diagram with Graphviz."""

import html
from collections.abc import Sequence
from pathlib import Path

from darknet_py.errors import DarknetError
from darknet_py.graph import Graph
from darknet_py.layers.base import INPUT_INDEX, Head, Layer, Shape
from darknet_py.types import PathLike
from darknet_py.utils.extras import require_extra
from darknet_py.utils.files import write_atomically

_FORMATS = (".svg", ".png", ".pdf")
_SCALE_COLORS = ("#fde7c8", "#fbf3c0", "#d9f0cf", "#cdeeee", "#d3e0fa", "#e6d9f7", "#f8d9e8")
_MAX_LAYER_COUNT = 2_000  # layout takes minutes past this


def plot_graph(graph: Graph, path: PathLike, names: Sequence[str] | None = None) -> None:
    """Draw each layer with its output shape. Fill colors encode the stride, and dashed edges are shortcuts."""
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise DarknetError(f"has the unsupported diagram format {suffix!r}", path, hint=f"use {', '.join(_FORMATS)}")
    if len(graph.layers) > _MAX_LAYER_COUNT:
        raise DarknetError(f"has more than the {_MAX_LAYER_COUNT:,} layers that can be drawn", graph.path)
    require_extra("plot", "pygraphviz")
    from pygraphviz import AGraph

    diagram = AGraph(name="network", directed=True, strict=False, ranksep=0.22, nodesep=0.35)
    diagram.graph_attr.update(
        label=_format_label(graph.path.name, *_format_summary(graph, names or ())), labelloc="t", fontname="Helvetica"
    )
    diagram.node_attr.update(shape="box", style="rounded,filled", fontname="Helvetica", fontsize=11, height=0)
    diagram.edge_attr.update(arrowsize=0.6)
    diagram.add_node(INPUT_INDEX, label=_format_label("image", str(graph.input)), fillcolor="white", group="0")
    group_ids = {INPUT_INDEX: 0}
    for layer in graph.layers:
        # Graphviz keeps a group in a straight line: here, a run of layers that each read the one before.
        group_ids[layer.index] = group_ids[layer.index - 1] if layer.index - 1 in layer.inputs else layer.index
        diagram.add_node(layer.index, group=str(group_ids[layer.index]), **_get_node_attributes(graph, layer))
        for source in layer.inputs:
            if source == layer.index - 1:
                diagram.add_edge(source, layer.index)
            else:
                style, color = ("dashed", "#c0392b") if layer.sums_inputs else ("solid", "#1f5fbf")
                diagram.add_edge(source, layer.index, style=style, color=color)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(diagram.draw(format=suffix[1:], prog="dot"))


def _format_summary(graph: Graph, names: Sequence[str]) -> tuple[str, str]:
    classes = ", ".join(name[:30] for name in names[:4])
    if len(names) > 4:
        classes += f" and {len(names) - 4:,} more"
    return f"{graph.parameters:,} parameters, {graph.flops / 1e9:.3f} BFLOPs", classes


def _get_node_attributes(graph: Graph, layer: Layer) -> dict[str, str]:
    title = f"{layer.index} {layer.sections[0]}"
    shape_text = f"{layer.shape}, stride {_compute_stride(graph, layer.shape):.3g}"
    stride_exponent = max(0, round(_compute_stride(graph, layer.shape)).bit_length() - 1)
    return {
        "label": _format_label(title, layer.describe(), shape_text),
        "fillcolor": _SCALE_COLORS[stride_exponent % len(_SCALE_COLORS)],
        "penwidth": "3" if isinstance(layer, Head) else "0.7",
    }


def _compute_stride(graph: Graph, shape: Shape) -> float:
    """Return the horizontal stride of `shape`, in input pixels per cell."""
    return graph.input.width / shape.width


def _format_label(title: str, *lines: str) -> str:
    """Return a Graphviz HTML label in which markup and backslashes are escaped."""

    def escape_text(text: str) -> str:
        printable = "".join(character if character.isprintable() else "?" for character in text)
        return html.escape(printable).replace("\\", "\\\\")

    return "<" + "<br/>".join([f"<b>{escape_text(title)}</b>", *map(escape_text, filter(None, lines))]) + ">"
