"""Write a detector's report as a self-contained HTML file, and its list of images as CSV."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from darknet_py.errors import DarknetError
from darknet_py.ops.image_io import MAX_DECODE_THREADS, read_image
from darknet_py.pipeline.text_formats import format_csv
from darknet_py.types import PathLike
from darknet_py.utils.files import write_atomically
from darknet_py.utils.opencv import cv2
from darknet_py.utils.overwrite import check_overwrite, make_signature_matcher
from darknet_py.utils.prefetch import count_usable_cores, prefetch_map

from . import Report, convert_to_voc_report
from .label_issues import (
    ISSUE_TYPES,
    LabelIssue,
    build_confusion_matrix,
    compute_cell_shades,
    compute_confusion_pairs,
    find_label_issues,
)
from .top_k import TopKReport
from .voc import SCORE_THRESHOLDS, ThresholdCurves, VocReport

MAX_THUMBNAILS, MAX_ROWS = 200, 5000  # so that a browser opens any report at once
MAX_ISSUES_PER_ROW = 8
THUMBNAIL_SIZE = 480  # the longer dimension, in pixels
REPORT_COLUMNS = ("image", "suspicion", *ISSUE_TYPES, "labels", "suspects")
_TEMPLATE_DIRECTORY = Path(__file__).with_name("templates")
_REPORT_PAGE = make_signature_matcher(
    "one of our HTML reports", rb'<!DOCTYPE html>\s+<html [^>]*data-generator="darknet_py"'
)
_CSV_HEADER = format_csv([(*REPORT_COLUMNS, "original")])
# The user does not name the CSV file, and one with other columns may hold their notes.
_REPORT_CSV = make_signature_matcher("an unchanged report's CSV file", _CSV_HEADER.replace("\n", r"\r?\n").encode())


class ReportRow(NamedTuple):
    """One image that has label issues."""

    image_index: int
    path: str
    link_target: str  # a project's links have other names than the user's own images
    statistics: list[float]  # the columns from `suspicion` to `labels`
    issues: list[LabelIssue]  # by descending suspicion


class Thumbnail(NamedTuple):
    """A downscaled image, with xyxy boxes in its pixels."""

    width: int
    height: int
    jpeg: str  # base64
    label_boxes: list[list[int]]
    issue_boxes: list[tuple[LabelIssue, list[int]]]


def get_report_paths(path: PathLike) -> list[Path]:
    """Return the paths that `save_report` writes, or raise if they cannot be replaced."""
    html_path = Path(path)
    if html_path.suffix.lower() not in (".html", ".htm") or html_path.is_dir():
        raise DarknetError("does not name an HTML file", html_path, hint="end it in .html")
    check_overwrite(html_path, file_type=_REPORT_PAGE)
    check_overwrite(csv_path := html_path.with_suffix(".csv"), file_type=_REPORT_CSV)
    return [html_path, csv_path]


def save_report(report: Report, path: PathLike) -> list[Path]:
    """Write a detector's curves, confusion matrix and likely wrong labels as a self-contained HTML page.

    Args:
        report: The result of `evaluate` for a detector.
        path: The .html file. A .csv file that lists the same images is written beside it.

    Returns:
        The paths of the HTML file and the CSV file.

    Raises:
        DarknetError: If the report is a classifier's, or a file other than an earlier report would be replaced.
    """
    if isinstance(report, TopKReport):
        raise DarknetError("only a detector has this report", hint="save_pictures draws a classifier's")
    paths, report = get_report_paths(path), convert_to_voc_report(report)
    rows = [_make_row(report, index, issues) for index, issues in enumerate(find_label_issues(report)) if issues]
    rows.sort(key=lambda row: -row.issues[0].suspicion)
    names = report.eval_set.names
    csv_rows = (
        [row.path, *row.statistics, "; ".join(_format_issue(issue, names) for issue in row.issues), row.link_target]
        for row in rows
    )
    for output_path, text in zip(paths, (_render_page(report, rows), _CSV_HEADER + format_csv(csv_rows))):
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_text(text, "utf-8", "backslashreplace")  # a file name may be any bytes
    return paths


def _make_row(report: VocReport, image_index: int, issues: list[LabelIssue]) -> ReportRow:
    path, type_counts = report.eval_set.images[image_index], Counter(issue.issue_type for issue in issues)
    label_count = int((~report.eval_set.ground_truths[image_index].ignored).sum())
    statistics = [round(issues[0].suspicion, 3), *(type_counts[issue_type] for issue_type in ISSUE_TYPES), label_count]
    return ReportRow(image_index, str(path), str(path.resolve()) if path.is_symlink() else "", statistics, issues)


def _format_issue(issue: LabelIssue, names: Sequence[str]) -> str:
    box = " ".join(f"{coordinate:.0f}" for coordinate in issue.xyxy)
    return f"{issue.issue_type} {_format_classes(issue, names)} at {box} ({issue.suspicion:.2f})"


def _format_classes(issue: LabelIssue, names: Sequence[str]) -> str:
    return " -> ".join(
        names[class_id] for class_id in (issue.label_class_id, issue.detected_class_id) if class_id is not None
    )


def _format_curves(curves: ThresholdCurves, min_score: float, width: int, height: int) -> Iterator[tuple[str, str]]:
    """Yield the name and the SVG points of the precision, recall and F1 curves."""
    threshold_indices = np.flatnonzero(min_score <= SCORE_THRESHOLDS)[:: 2000 // width]
    for name, values in (("precision", curves.precision), ("recall", curves.recall), ("f1", curves.f1)):
        indices = (
            threshold_indices[(curves.tp + curves.fp)[threshold_indices] > 0]
            if name == "precision"
            else threshold_indices
        )
        yield name, " ".join(f"{SCORE_THRESHOLDS[i] * width:.1f},{(1 - values[i]) * height:.1f}" for i in indices)


def _make_thumbnail(report: VocReport, row: ReportRow) -> Thumbnail:
    image = read_image(row.path)
    scale = THUMBNAIL_SIZE / max(image.shape[:2])
    size = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
    image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    _, jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 70])
    label_boxes = report.eval_set.ground_truths[row.image_index].scale_boxes(size).round().astype(int).tolist()
    issue_boxes = [(issue, [round(value * scale) for value in issue.xyxy]) for issue in row.issues[:MAX_ISSUES_PER_ROW]]
    return Thumbnail(*size, base64.b64encode(jpeg.data).decode(), label_boxes, issue_boxes)


def _render_page(report: VocReport, rows: Sequence[ReportRow]) -> str:
    loader = FileSystemLoader(_TEMPLATE_DIRECTORY)
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    environment.filters["thousands"] = "{:,}".format
    script = (_TEMPLATE_DIRECTORY / "report.js").read_text("utf-8")
    matrix_names, matrix_counts = build_confusion_matrix(compute_confusion_pairs(report), report.eval_set.names)
    thread_count = min(count_usable_cores(), MAX_DECODE_THREADS)
    return environment.get_template("report.html").render(
        report=report,
        eval_set=report.eval_set,
        rows=rows,
        columns=REPORT_COLUMNS,
        thumbnails=list(prefetch_map(lambda row: _make_thumbnail(report, row), rows[:MAX_THUMBNAILS], thread_count)),
        matrix_names=matrix_names,
        matrix_counts=matrix_counts,
        matrix_shades=compute_cell_shades(matrix_counts),
        max_rows=MAX_ROWS,
        max_thumbnails=MAX_THUMBNAILS,
        max_issues=MAX_ISSUES_PER_ROW,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        format_issue=_format_issue,
        format_classes=_format_classes,
        format_curves=_format_curves,
        zip=zip,
    )
