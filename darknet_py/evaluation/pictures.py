"""Plot a report: precision-recall curves, a confusion matrix, and the images with the most errors."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from darknet_py.errors import DarknetError
from darknet_py.ops.image_io import read_image, write_image
from darknet_py.types import PathLike
from darknet_py.utils.files import write_atomically
from darknet_py.utils.opencv import cv2
from darknet_py.utils.overwrite import IMAGE_FILE_TYPE, check_overwrite
from darknet_py.viz.draw import Color, PixelBox, draw_boxes, get_drawable_name
from darknet_py.viz.fonts import find_font
from darknet_py.viz.grid import make_image_grid

from . import Report, convert_to_voc_report
from .label_issues import build_confusion_matrix, compute_cell_shades, compute_confusion_pairs
from .matcher import match_detections
from .top_k import TopKReport
from .voc import VocReport, compute_precision_envelope

MAX_CURVES, WORST_IMAGE_COUNT = 12, 9  # more would be illegible
TILE_SIZE, CAPTION_HEIGHT = 640, 22  # pixels
MATCHED_COLOR, MISSED_COLOR, TRUE_POSITIVE_COLOR, FALSE_POSITIVE_COLOR = (
    (255, 255, 255),
    (0, 200, 255),
    (80, 220, 80),
    (60, 60, 255),
)
LEGEND = {
    "missed label": MISSED_COLOR,
    "false detection": FALSE_POSITIVE_COLOR,
    "right detection": TRUE_POSITIVE_COLOR,
    "label found": MATCHED_COLOR,
}


def get_plot_paths(output_directory: PathLike, images: Sequence[Path]) -> list[Path]:
    """Return the paths that `save_pictures` writes, or raise if one is an input or is not an image."""
    if Path(output_directory).is_file():
        raise DarknetError("is a file", output_directory, hint="name an output directory for the plots")
    paths = [Path(output_directory, name) for name in ("confusion.png", "curves.png", "worst.jpg")]
    for path in paths:
        check_overwrite(path, images, IMAGE_FILE_TYPE)
    return paths


def save_pictures(report: Report, folder: PathLike) -> list[Path]:
    """Write confusion.png and, for a detector, curves.png and worst.jpg. Boxes are matched by Darknet's rule.

    Args:
        report: The result of `evaluate`.
        folder: The output directory, which is created if necessary.

    Returns:
        The paths of the files written.

    Raises:
        DarknetError: `folder` is a file, or an output would replace an input or a file that is not an image.
    """
    eval_set = report.eval_set
    paths = get_plot_paths(folder, eval_set.images)
    names = [get_drawable_name(name[:30], index) for index, name in enumerate(eval_set.names)]
    with rc_context({"text.parse_math": False, "text.usetex": False}):  # a class may be named $5
        if isinstance(report, TopKReport):
            pairs = np.column_stack((eval_set.class_ids, report.predictions[:, 0]))
            _save_figure(_plot_confusion_matrix(pairs, names, "Top-1 class"), paths[0])
            return paths[:1]
        report = convert_to_voc_report(report)
        title = f"Scores above {eval_set.thresh:g}, IoU above {eval_set.iou_thresh:g}"
        _save_figure(_plot_confusion_matrix(compute_confusion_pairs(report), names, title), paths[0])
        _save_figure(_plot_precision_recall(report, names), paths[1])
    sheet = make_image_grid([_draw_image_tile(report, image_index, names) for image_index in find_worst_images(report)])
    legend = _draw_caption(sheet.shape[1], [(130 * index, *entry) for index, entry in enumerate(LEGEND.items())])
    write_image(paths[2], np.vstack((legend, sheet)))
    return paths


def find_worst_images(report: VocReport) -> list[int]:
    """Return the indices of the images with the most false negatives and false positives, by descending count."""
    eval_set, error_counts = report.eval_set, []
    for detections, ground_truth in zip(report.detections, eval_set.ground_truths):
        matches = match_detections(
            detections[detections.confidence > eval_set.thresh], ground_truth, eval_set.iou_thresh
        )
        error_counts.append(matches.counted.sum() + (~ground_truth.ignored).sum() - 2 * matches.true_positive.sum())
    return np.argsort(-np.array(error_counts), kind="stable")[:WORST_IMAGE_COUNT].tolist()


def _draw_image_tile(report: VocReport, image_index: int, names: Sequence[str]) -> np.ndarray:
    """Draw one image's detections and ground truth under a caption, TILE_SIZE pixels wide."""
    eval_set, detections = report.eval_set, report.detections[image_index]
    detections, ground_truth = detections[detections.confidence > eval_set.thresh], eval_set.ground_truths[image_index]
    matches, scale = match_detections(detections, ground_truth, eval_set.iou_thresh), TILE_SIZE / max(detections.size)
    size = max(1, round(detections.size[0] * scale)), max(1, round(detections.size[1] * scale))
    image = cv2.resize(read_image(eval_set.images[image_index]), size, interpolation=cv2.INTER_AREA)
    boxes: list[tuple[PixelBox, str, Color]] = []
    for detection, is_true_positive in zip(detections[matches.counted], matches.true_positive[matches.counted]):
        box = tuple(np.multiply(detection.xyxy, scale))
        boxes.append(
            (box, "", TRUE_POSITIVE_COLOR)
            if is_true_positive
            else (box, f"{names[detection.class_id]} {detection.confidence:.0%}", FALSE_POSITIVE_COLOR)
        )
    missed = ~ground_truth.ignored & ~np.isin(np.arange(len(ground_truth.ignored)), matches.ground_truth_index)
    for box, class_id, is_missed, ignored in zip(
        ground_truth.scale_boxes(size), ground_truth.class_id, missed, ground_truth.ignored
    ):
        if not ignored:
            boxes.append((tuple(box), names[class_id], MISSED_COLOR) if is_missed else (tuple(box), "", MATCHED_COLOR))
    draw_boxes(image, boxes)
    false_positive_count = (matches.counted & ~matches.true_positive).sum()
    name = eval_set.images[image_index].name.encode(errors="replace").decode()
    texts = [
        (0, f"{missed.sum()} missed", MISSED_COLOR),
        (85, f"{false_positive_count} false", FALSE_POSITIVE_COLOR),
        (170, name, MATCHED_COLOR),
    ]
    return np.vstack((_draw_caption(TILE_SIZE, texts), np.pad(image, ((0, 0), (0, TILE_SIZE - size[0]), (0, 0)))))


def _draw_caption(width: int, texts: Iterable[tuple[int, str, Color]]) -> np.ndarray:
    caption = np.zeros((CAPTION_HEIGHT, width, 3), np.uint8)
    draw_boxes(caption, [((left, 2, left, 2), text, color) for left, text, color in texts])
    return caption


def _plot_precision_recall(report: VocReport, names: Sequence[str]) -> Figure:
    figure = Figure((9, 6), layout="constrained")
    axes = figure.subplots()
    present_classes = [
        (class_score, name) for class_score, name in zip(report.classes, names) if class_score.ground_truth_count
    ]
    present_classes.sort(key=lambda pair: -pair[0].ground_truth_count)
    recalls, curves, lines, labels = np.linspace(0, 1, 501), [], [], []
    for rank, (class_score, name) in enumerate(present_classes):
        recall, precision = compute_precision_envelope(class_score.ranks, class_score.ground_truth_count)
        curves.append(np.append(precision, 0)[np.searchsorted(recall, recalls)])
        if rank < MAX_CURVES:  # matplotlib's color cycle has ten entries
            lines += axes.plot(recalls, curves[-1], linewidth=1.2, linestyle="-" if rank < 10 else "--")
            labels.append(f"{class_score.ap:.1%}  {name}")
        else:
            axes.plot(recalls, curves[-1], linewidth=1.2, color="0.88", zorder=1)
    lines += axes.plot(recalls, np.mean(curves, 0), color="black", linewidth=2.5)
    labels.append(f"{report.map_of_present_classes:.1%}  mean of {len(present_classes)}")
    _choose_fonts(figure.legend(lines, labels, loc="outside right upper").get_texts())
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.01))
    axes.set_title(f"AP at IoU {report.eval_set.iou_thresh:g}\n{report.eval_set.protocol}", fontsize=9)
    return figure


def _plot_confusion_matrix(pairs: np.ndarray, names: Sequence[str], title: str) -> Figure:
    labels, counts = build_confusion_matrix(pairs, names)
    figure, cell_shades = Figure((4 + 0.3 * len(labels),) * 2, layout="constrained"), compute_cell_shades(counts)
    axes = figure.subplots()
    axes.imshow(cell_shades, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*counts.nonzero()):
        color = "white" if cell_shades[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color, fontsize=8)
    axes.set_xticks(range(len(labels)), labels, rotation=90)
    axes.set_yticks(range(len(labels)), labels)
    _choose_fonts([*axes.get_xticklabels(), *axes.get_yticklabels()])
    axes.set(xlabel="predicted", ylabel="truth", title=title)
    return figure


def _choose_fonts(texts: Iterable[Text]) -> None:
    for text in texts:
        text.set_fontproperties(FontProperties(fname=find_font(text.get_text()), size=10))


def _save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
