"""The scores of several models in one table, by class."""

from collections.abc import Sequence
from statistics import mean

from darknet_py.data.merge import normalize_class_name
from darknet_py.utils.tables import format_table

from . import CocoReport, Report, VocReport


def get_class_scores(report: Report) -> dict[str, float]:
    """Return the AP or top-1 accuracy of each class that has ground truth, by name."""
    if isinstance(report, VocReport):
        return {score.name: score.ap for score in report.classes if score.ground_truth_count}
    if isinstance(report, CocoReport):
        return {report.eval_set.names[class_id]: ap for class_id, (ap, _) in report.classes.items()}
    return {row["name"]: row["right"] / row["images"] for row in report.as_dict()["classes"] if row["images"]}


def format_score_table(model_names: Sequence[str], reports: Sequence[Report]) -> str:
    """Format one column for each model. The mean covers the classes that all of them have."""
    eval_set, columns = reports[0].eval_set, [get_class_scores(report) for report in reports]
    if reports[0].eval_set.protocol.metric == "top":  # a classifier's report has the model's spelling
        columns = [{normalize_class_name(name): score for name, score in column.items()} for column in columns]
    class_names = list(dict.fromkeys(name for column in columns for name in column))
    rows = [[name, *(f"{100 * c[name]:.2f}" if name in c else "-" for c in columns)] for name in class_names]
    if shared_names := [name for name in class_names if all(name in column for column in columns)]:
        title = "mean" if shared_names == class_names else f"mean of {len(shared_names)} shared"
        rows.append([title, *(f"{100 * mean(column[name] for name in shared_names):.2f}" for column in columns)])
    metric = {"voc": f"AP@{eval_set.iou_thresh:g}", "coco": "AP@[.5:.95]", "top": "Top-1 accuracy"}
    conditions = (f"{name}: {report.eval_set.conditions}" for name, report in zip(model_names, reports))
    heading = f"{metric[eval_set.protocol.metric]} in percent, against {eval_set.source}"
    return "\n".join([heading, *conditions, "", format_table([["class", *model_names], *rows])])
