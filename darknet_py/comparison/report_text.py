"""Format a comparison report as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from darknet_py.utils.tables import format_table

if TYPE_CHECKING:
    from .report import Comparison, LayerErrors, ResultPair

_MAX_PRINTED_RESULTS = 40  # the rest are in the JSON
_COLUMN_DESCRIPTIONS = {
    "accumulated": "each implementation runs the whole network by itself",
    "own": "our layer alone, given C's inputs",
    "engine": "the eager path, which `detect` takes where it has no kernels",
    "compiled": "the kernels, which `detect` uses on a CPU from the first image on",
    "output": "C's layer in training mode, given our inputs",
    "rule": "the delta that a head sends back",
    "cost": "the loss that it prints",
    "delta": "the delta that reaches the layer's output",
    "gradients": "the worst of the layer's tensors",
    "update": "the change in its weights and rolling statistics",
}


def format_report(report: Comparison) -> str:
    """Return the report's tables, followed by its verdict."""
    blocks = [format_table(report.metadata.items(), "<")]
    if report.layers:
        blocks.append(_format_layers(report, "Layers", report.layers))
    if report.results_title:
        blocks.append(f"{report.results_title}\n{_format_results(report.results)}")
    if report.maps:
        map_rows = [("C", f"{report.maps.c:.3%}"), ("ours", f"{report.maps.actual:.3%}")]
        blocks.append(f"mAP@0.50 ({report.maps.protocol})\n{format_table(map_rows, indent='  ')}")
    if report.training:
        blocks.append(_format_layers(report, report.training_title, report.training))
    if report.corrections:
        lines = [
            f"  {ordinal}. {correction.bug}: {correction.remedy}"
            for ordinal, correction in enumerate(report.corrections, 1)
        ]
        blocks.append("\n".join(["Corrected in C, so that it computes what its GPU code does", *lines]))
    if report.ignored:
        blocks.append(f"Keys that this build of C ignores: {', '.join(report.ignored)}")
    return "\n\n".join([*blocks, report.verdict])


def _format_layers(report: Comparison, title: str, rows: list[LayerErrors]) -> str:
    columns = [name for name in _COLUMN_DESCRIPTIONS if any(name in row.errors for row in rows)]
    divergence, limits = report.divergence, report.tolerance.layer_limits
    corrected = [
        set(correction.layers) if correction.in_training == (rows is report.training) else ()
        for correction in report.corrections
    ]
    lines = [
        [
            "layer",
            "section",
            "shape",
            *(f"{name} " for name in columns),
            "corrected" if any(corrected) else "",
        ]
    ]
    for row in rows:
        cells = [_format_cell(row.errors.get(name), limits[name]) for name in columns]
        cells.append(",".join(str(ordinal) for ordinal, layers in enumerate(corrected, 1) if row.layer in layers))
        if divergence and divergence.row is row:
            cells.append("<- first to diverge")
        lines.append([str(row.layer) if row.layer >= 0 else "", row.section, row.shape, *cells])
    lines.append(["", "worst", "", *(_format_cell(report.worst(name), limits[name]) for name in columns)])
    lines.append(["", "limit", "", *(f"{limits[name]:.1e} " for name in columns)])
    legend = [(f"{name}:", _COLUMN_DESCRIPTIONS[name]) for name in columns]
    if any(corrected):
        legend.append(("corrected:", "the bugs of C that were corrected at this layer, by their numbers below"))
    table = format_table(lines, "><>" + ">" * len(columns) + "<", "  ")
    return f"{title}: relative L2 error\n{format_table(legend, '<', '  ')}\n\n{table}"


def _format_cell(error: float | None, limit: float) -> str:
    if error is None:
        return ""
    return (f"{error:.1e}" if error else "0") + ("!" if error > limit else " ")


def _format_results(pairs: list[ResultPair]) -> str:
    """Format all pairs or, if there are too many, those that differ or else those with the largest differences."""
    if not pairs:
        return "  none in either implementation"
    if len(pairs) <= _MAX_PRINTED_RESULTS:
        return _format_results_table(pairs)
    if different := [pair for pair in pairs if not pair.agrees]:
        shown, selection = different[:_MAX_PRINTED_RESULTS], f"of the {len(different):,} that differ"
    else:
        furthest = {
            max(pairs, key=lambda pair: (pair.differences or (0, 0))[metric_index]): metric_index
            for metric_index in (0, 1)
        }
        shown, selection = list(furthest), f"of {len(pairs):,}: the furthest apart in score and in pixels"
    return f"{_format_results_table(shown)}\n  (shown are {len(shown)} {selection}; --json lists all)"


def _format_results_table(pairs: list[ResultPair]) -> str:
    has_boxes = any(result.xyxy for pair in pairs for result in (pair.c, pair.actual) if result)
    lines = [["", "C", "ours", "C's box", "our box", "pixels apart"] if has_boxes else ["", "C", "ours"]]
    for pair in pairs:
        cells = [f"{result.score:.5f}" if result else "-" for result in (pair.c, pair.actual)]
        if has_boxes:
            cells += [" ".join(f"{x:4.0f}" for x in result.xyxy) if result else "-" for result in (pair.c, pair.actual)]
            cells.append(f"{pair.differences[1]:.4f}" if pair.differences else "")
        if not pair.agrees:
            cells.append("<- differs")
        elif not pair.differences:
            cells.append("(a tie, or at a threshold)")
        lines.append([f"{pair.image}: {pair.name}" if pair.image else pair.name, *cells])
    return format_table(lines, "<" + ">" * (len(lines[0]) - 1) + "<", "  ")
