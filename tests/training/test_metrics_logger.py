"""The log lines, the CSV file, the chart and TensorBoard's events."""

import re
import sys
from pathlib import Path

import pytest
from matplotlib.figure import Figure

import darknet_py as dn
from darknet_py.training.chart import TrainingChart

pytestmark = pytest.mark.usefixtures("no_chart")
ORIGINAL_WRITE_PNG = TrainingChart.write_png
FLOAT_PATTERN = r"\d+\.\d{6}"
SUFFIX_PATTERN = rf"{FLOAT_PATTERN} rate, {FLOAT_PATTERN} seconds, 12 images, {FLOAT_PATTERN} hours left"


def test_detector_stdout_matches_c_format_and_loss_parts_sum_to_total(
    cli, write_tiny_cfg, detector_data, read_log_rows
):
    result = cli("detector", "train", detector_data, write_tiny_cfg(), "-map")
    *_, loss, parts, score, ap = result.out.splitlines()
    assert re.fullmatch(rf" AP@\[.5:.95\] = {FLOAT_PATTERN}", ap)
    assert re.fullmatch(rf" 3: {FLOAT_PATTERN}, {FLOAT_PATTERN} avg loss, {SUFFIX_PATTERN}", loss)
    assert re.fullmatch(rf"   box {FLOAT_PATTERN}, objectness {FLOAT_PATTERN}, class {FLOAT_PATTERN}", parts)
    assert re.fullmatch(rf" mean_average_precision \(mAP@0.50\) = {FLOAT_PATTERN}", score)
    assert "avg loss" not in result.err
    for row in read_log_rows():
        values = [float(row[name]) for name in ("box", "objectness", "class")]
        assert min(values) > 0 and sum(values) == pytest.approx(float(row["loss"]), rel=1e-4)


def test_classifier_stdout_matches_c_format(cli, write_tiny_cfg, classifier_data):
    *_, loss, score = cli(
        "classifier", "train", classifier_data, write_tiny_cfg(classifier=True), "-topk"
    ).out.splitlines()
    assert re.fullmatch(
        rf"3, 0.750: {FLOAT_PATTERN}, {FLOAT_PATTERN} avg, {SUFFIX_PATTERN}", loss
    )  # 12 of the 16 images
    assert re.fullmatch(rf" accuracy top1 = {FLOAT_PATTERN}", score)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_resumed_log_keeps_other_metrics_and_drops_a_truncated_row(
    write_tiny_cfg, detector_data, read_log_rows, encoding
):
    dn.train(detector_data, write_tiny_cfg(), evaluate=True)
    log, before = Path("backup/tiny_log.csv"), read_log_rows()
    log.write_text(log.read_text() + "4,1.5,1", encoding)
    dn.train(detector_data, write_tiny_cfg(max_batches=4), "backup/tiny_last.weights", evaluate=True, iou_thresh=0.75)
    *old_rows, new_row = read_log_rows()
    assert old_rows == [row | {"mAP@0.75": ""} for row in before] and before[-1]["mAP@0.5"]
    assert (new_row["iteration"], new_row["mAP@0.5"], bool(new_row["mAP@0.75"])) == ("4", "", True)


def test_tensorboard_scalars_match_csv_log(cli, write_tiny_cfg, detector_data, read_log_rows):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert cli("detector", "train", detector_data, write_tiny_cfg(), "-map", "--tensorboard").status == 0
    accumulator = events.EventAccumulator("backup/tiny_tensorboard").Reload()
    for tag, column in ("loss/total", "loss"), ("loss/box", "box"), ("valid/mAP_0.5", "mAP@0.5"):
        expected = {int(row["iteration"]): float(row[column]) for row in read_log_rows() if row[column]}
        assert {event.step: event.value for event in accumulator.Scalars(tag)} == pytest.approx(expected, rel=1e-5)


def test_missing_tensorboard_error_names_the_extra(cli, write_tiny_cfg, detector_data, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "[tensorboard]" in cli("detector", "train", detector_data, write_tiny_cfg(), "--tensorboard").err
    assert not Path("backup").exists()


@pytest.mark.parametrize("losses", [(0.9, 0.55), (4000, 0.02), (0, 0)], ids=str)
def test_chart_axis_labels_use_decimal_notation(tmp_path, monkeypatch, losses):
    figures, chart = [], TrainingChart(tmp_path / "chart.png", 2, "mAP@0.5")
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    for iteration, loss in enumerate(losses, 1):
        chart.add_point(iteration, loss, {"box": loss / 2}, {})
    ORIGINAL_WRITE_PNG(chart, None)
    (axes,) = figures[0].axes
    labels = [label.get_text() for label in axes.get_yticklabels(which="both") if label.get_text()]
    assert len(labels) > 2 and all(re.fullmatch(r"−?[\d,.]+", label) for label in labels), labels
    assert [line.get_label() for line in axes.lines] == ["total", "box"]
