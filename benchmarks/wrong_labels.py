"""Corrupt 5% of a dataset's labels, train on them, and count those that `detector map --report` draws.

python benchmarks/wrong_labels.py DATASET CFG [--iterations 1000]    (the cfg has its .weights beside it)

Half of the corrupted labels are removed, and half get another class.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import darknet_py as dn
from darknet_py.data.datafile import read_data_file
from darknet_py.data.labels import find_label_path
from darknet_py.evaluation.html_report import MAX_ISSUES_PER_ROW
from darknet_py.evaluation.label_issues import find_label_issues
from darknet_py.ops.boxes import compute_iou, cxcywh_to_xyxy


def corrupt_labels(images, classes):
    """Rewrite the label files. Return each image's changes as (issue type, true class, xyxy box)."""
    rng, corruptions = np.random.default_rng(0), defaultdict(list)
    files = [find_label_path(image).read_text().splitlines() for image in images]
    locations = [(image, line) for image, lines in enumerate(files) for line in range(len(lines))]
    for count, chosen in enumerate(rng.permutation(len(locations))[: len(locations) // 20]):
        image, line = locations[chosen]
        label, *box = files[image][line].split()
        wrong_class = (int(label) + rng.integers(1, classes)) % classes
        files[image][line] = " ".join([str(wrong_class), *box]) if count % 2 else ""
        issue_type = "misclassed" if count % 2 else "missing"
        corruptions[image].append((issue_type, int(label), cxcywh_to_xyxy(np.array([box], np.float32))[0]))
    for image, lines in zip(images, files):
        find_label_path(image).write_text("\n".join(lines))
    return corruptions


def is_matching_issue(issue, change, size):
    issue_type, label, box = change
    iou = compute_iou(np.array(issue.xyxy), box * (size * 2))
    return (issue.issue_type, issue.detected_class_id) == (issue_type, label) and iou > 0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("cfg")
    parser.add_argument("--iterations", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        project = dn.init_project(args.dataset, args.cfg, Path(directory, "set"), iterations=args.iterations)
        data = read_data_file(project.data)
        images = [image for split, count in project.images.items() if count for image in data.read_images(split)]
        corruptions = corrupt_labels(images, len(project.names))
        model = dn.train(project.data, project.cfg, project.weights)
        Path(directory, "all.txt").write_text("\n".join(map(str, images)))
        Path(directory, "all.data").write_text("valid = all.txt")
        report = dn.evaluate(model, Path(directory, "all.data"))
    issues_by_image, sizes = find_label_issues(report), [detections.size for detections in report.detections]
    order = sorted(
        range(len(images)), key=lambda image: -issues_by_image[image][0].suspicion if issues_by_image[image] else 0
    )
    changes = [(image, change) for image in corruptions for change in corruptions[image]]
    drawn = [
        (n, c)
        for n, c in changes
        if any(is_matching_issue(issue, c, sizes[n]) for issue in issues_by_image[n][:MAX_ISSUES_PER_ROW])
    ]
    print(f"{len(changes)} labels were corrupted in {len(images)} images")
    for issue_type in "missing", "misclassed":
        total = sum(change[0] == issue_type for _, change in changes)
        rows = [order.index(image) for image, change in drawn if change[0] == issue_type]
        fractions = ", ".join(f"{np.less(rows, n).sum() / total:.0%} in {n}" for n in (50, 100, 200, len(images)))
        listed = sum(issue.issue_type == issue_type for image_issues in issues_by_image for issue in image_issues)
        print(
            f"{issue_type}: {fractions} rows; the report lists {listed:,} of this type, {len(rows)} of them corrupted"
        )


if __name__ == "__main__":
    main()
