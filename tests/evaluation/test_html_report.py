"""Label issues, and the HTML page and CSV file that list them."""

import base64
import csv
import hashlib
import os
import re
import warnings
from dataclasses import replace
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest

from darknet_py import DarknetError
from darknet_py.evaluation import html_report, label_issues, pictures, score_results
from darknet_py.evaluation.html_report import save_report

A, B, C, D = (0, 0, 10, 10), (20, 0, 30, 10), (40, 0, 50, 10), (100, 100, 110, 110)
CORRECT = [(0, *A), (1, *B)], [(0, *A, 0.9), (1, *B, 0.8)]
MISSING = [(0, *A)], [(0, *A, 0.9), (1, *D, 0.7), (0, *D, 0.3), (1, *C, 0.1)]
MISCLASSED = [(0, *A)], [(1, *A, 0.95), (0, *A, 0.05)]
SPURIOUS = [(1, *B), (1, *C)], [(1, *B, 0.9)]


class ParsedPage(HTMLParser):
    """The tags, attributes and text nodes of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


def test_every_issue_type_is_reported_once(make_report):
    actual = label_issues.find_label_issues(make_report(CORRECT, MISSING, MISCLASSED, SPURIOUS))
    assert [[issue[1:] for issue in issues] for issues in actual] == [
        [],
        [("missing", None, 1, D)],
        [("misclassed", 0, 1, A)],
        [("spurious", 1, None, C)],
    ]


def test_crowds_duplicates_and_coincident_objects_are_not_issues(make_report):
    crowd = [(0, 90, 90, 190, 190, True)], [(0, *D, 0.9)]
    duplicate = [(0, *A)], [(0, *A, 0.9), (0, *A, 0.8), (1, *A, 0.3)]
    rider = [(0, *A), (1, *A)], [(1, *A, 0.9), (0, *A, 0.4)]
    assert label_issues.find_label_issues(make_report(crowd, duplicate, rider)) == [[], [], []]


def test_a_false_negative_is_an_issue_only_in_a_class_with_high_recall(make_report):
    actual = label_issues.find_label_issues(
        make_report(*[([(0, *A), (1, *B)], [(0, *A, 0.9)])] * 5, CORRECT, ([(0, *A)], []))
    )
    assert list(map(len, actual)) == [0, 0, 0, 0, 0, 0, 1]


def test_html_and_csv_have_the_same_rows_by_descending_suspicion(make_report, tmp_path):
    html_path, csv_path = save_report(make_report(CORRECT, SPURIOUS, MISSING, MISCLASSED), tmp_path / "out/labels.html")
    heading, *rows = csv.reader(csv_path.read_text().splitlines())
    assert ",".join(heading) == "image,suspicion,missing,spurious,misclassed,labels,suspects,original"
    assert [row[1:-1] for row in rows[:2]] == [
        ["0.9", "0", "0", "1", "1", "misclassed a -> b at 0 0 10 10 (0.90)"],
        ["0.7", "1", "0", "0", "1", "missing b at 100 100 110 110 (0.70)"],
    ]
    assert len(rows) == 3 and "|".join(rows[0]) in "|".join(ParsedPage(html_path).texts)
    assert [text for text in ParsedPage(html_path).texts if " at " in text and text.endswith(")")] == [
        r[6] for r in rows
    ]


def test_the_page_is_self_contained_and_escapes_names(make_eval_case, tmp_path):
    names = ['</td><script>alert("a")</script>', "=1+1 & <b>猫"]
    eval_set, detections = make_eval_case(MISSING, MISCLASSED, names=names)
    image = tmp_path / os.fsdecode(b'<img src=x onerror="1">\xe9.png')
    os.link(eval_set.images[0], image)
    eval_set = replace(eval_set, images=[image] * 2, source="<i>list</i>")
    html_path, csv_path = save_report(score_results(eval_set, detections), tmp_path / "report.html")
    parsed = ParsedPage(html_path)
    assert parsed.tags.count("script") == 1 and not {"img", "i"} & set(parsed.tags)
    assert all(name in parsed.texts for name in names) and any("<img src=x" in text for text in parsed.texts)
    links = [value for key, value in parsed.attributes if key in ("href", "src")]
    assert all(link.startswith(("#", "data:image/jpeg")) for link in links) and parsed.tags.count("image") == 2
    assert not re.search(r"https?:|url\(", html_path.read_text("utf-8"))
    assert not any(cell.startswith("=") for row in csv.reader(csv_path.read_text("utf-8").splitlines()) for cell in row)


def test_a_symlink_is_listed_with_its_target(make_eval_case, tmp_path):
    eval_set, detections = make_eval_case(MISSING)
    (link := tmp_path / "link.png").symlink_to(original := eval_set.images[0].resolve())
    html_path, csv_path = save_report(score_results(replace(eval_set, images=[link]), detections), tmp_path / "r.html")
    (row,) = csv.DictReader(csv_path.read_text().splitlines())
    assert (row["image"], row["original"]) == (str(link), str(original))
    assert f"a link to {original}" in ParsedPage(html_path).texts


def test_a_large_set_has_a_bounded_page_and_a_complete_csv(make_report, tmp_path, monkeypatch):
    monkeypatch.setattr(html_report, "MAX_THUMBNAILS", 2)
    monkeypatch.setattr(html_report, "MAX_ROWS", 3)
    html_path, csv_path = save_report(make_report(*[MISSING] * 5), tmp_path / "report.html")
    assert (ParsedPage(html_path).tags.count("image"), ParsedPage(html_path).tags.count("ol")) == (2, 3)
    assert len(csv_path.read_text().splitlines()) == 6 and "all are in the CSV file" in html_path.read_text()


@pytest.mark.parametrize("metric", ["voc", "coco"])
def test_a_report_replaces_an_earlier_one_and_may_have_no_rows(make_report, tmp_path, metric):
    for image in (([(0, *A)], []), CORRECT):
        _, csv_path = save_report(make_report(image, metric=metric), tmp_path / "report.html")
    assert len(csv_path.read_text().splitlines()) == 1
    csv_path.write_text(csv_path.read_text().strip() + ',"my notes"\n')
    with pytest.raises(DarknetError, match="would be overwritten"):
        save_report(make_report(CORRECT), tmp_path / "report.html")
    with pytest.raises(DarknetError, match=r"end it in \.html"):
        save_report(make_report(CORRECT), tmp_path / "report.csv")


def test_map_writes_the_report(cli, region_files, write_dataset, tmp_path):
    status, out, err = cli("detector", "map", write_dataset(2), *region_files, "--report", "r.html")
    assert status == 0 and "Saved r.html, r.csv" in err
    assert re.search(r"or ([0-9.]+) %", out)[1] + "%" in (tmp_path / "r.html").read_text()


def test_confusion_matrix_shade_increases_with_count(make_report):
    report = make_report(*[CORRECT] * 36, ([], [(0, *D, 0.9), (0, *C, 0.9)]))
    figure = pictures._plot_confusion_matrix(label_issues.compute_confusion_pairs(report), ["a", "b"], "")
    cell_shades = figure.axes[0].images[0].get_array()
    assert cell_shades[0, 0] > cell_shades[2, 0] > cell_shades[0, 1] == 0


def test_plots_have_a_legend_and_support_non_latin_names(make_report, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        paths = pictures.save_pictures(make_report(CORRECT, names=["猫", "ёж"]), tmp_path)
    legend = cv2.imread(str(paths[2]))[: pictures.CAPTION_HEIGHT].astype(int)
    for color in pictures.LEGEND.values():
        assert (np.abs(legend - color).max(2) < 40).sum() > 200


def test_the_content_security_policy_allows_the_embedded_script(make_report, tmp_path):
    html_path, _ = save_report(make_report(MISSING), tmp_path / "report.html")
    script = re.search("<script>(.+)</script>", html_path.read_text("utf-8"), re.DOTALL)[1]
    assert f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" in html_path.read_text(
        "utf-8"
    )
