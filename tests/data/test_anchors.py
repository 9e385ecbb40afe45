"""k-means anchors, and the cfg edits that apply them."""

import json

import cv2
import numpy as np
import pytest
from pytest import approx

from darknet_py import DarknetError, read_cfg
from darknet_py.data.anchors.edits import refit_anchors
from darknet_py.data.anchors.fit import calc_anchors
from darknet_py.data.anchors.kmeans import cluster_box_sizes, compute_average_iou
from darknet_py.data.anchors.plot import plot_clusters

CENTROIDS = np.array([(8, 12), (40, 15), (30, 90), (200, 150)])


def test_kmeans_recovers_centroids_in_any_box_order():
    box_sizes = CENTROIDS.repeat(200, 0) * np.random.default_rng(0).uniform(0.9, 1.1, (800, 2))
    assert cluster_box_sizes(box_sizes, 4) == approx(CENTROIDS, rel=0.02)  # the mean of 200 draws within ±10%
    assert np.array_equal(cluster_box_sizes(box_sizes, 4), cluster_box_sizes(box_sizes[::-1], 4))


def test_boxes_of_one_size_work_and_too_few_are_refused():
    assert cluster_box_sizes(np.full((9, 2), 5.0), 3).tolist() == [[5, 5]] * 3
    with pytest.raises(DarknetError, match="3 anchors from 2 boxes"):
        cluster_box_sizes(np.ones((2, 2)), 3)


def test_average_iou_uses_the_best_anchor_of_each_box():
    assert compute_average_iou(np.array([(10, 10), (20, 40)]), np.array([(10, 20), (40, 40)])) == approx(0.5)


def test_no_box_matches_an_anchor_outside_every_mask(root):
    graph = read_cfg(root / "cfg/yolov3-tiny.cfg")  # mask=3,4,5 and mask=1,2,3
    edits, _ = refit_anchors(graph, np.array([(50, 50), (10, 10), (40, 40), (20, 20), (30, 30)], float))
    assert edits == {index: {"anchors": "99999,99999, 10,10, 20,20, 30,30, 40,40, 50,50"} for index in (17, 24)}


def test_calc_anchors_follows_the_cfgs_fitting_and_unit(cli, root, tmp_path):
    cv2.imwrite("wide.png", np.zeros((50, 100, 3), np.uint8))
    (tmp_path / "wide.txt").write_text("0 .5 .5 .25 .5\n0 .5 .5 .5 1\n0 .5 .5 1 1")
    (tmp_path / "list.txt").write_text("wide.png")
    (tmp_path / "set.data").write_text("train=list.txt")
    arguments = ("detector", "calc_anchors", "set.data")
    output = cli(*arguments, "-num_of_clusters", 3, "-width", 400, "-height", 200).out
    assert "avg IoU = 100.00 %\nanchors = 100,100, 200,200, 400,200" in output
    # Letterboxed to 32 × 16, in cells of 4 pixels; the cfg's anchors are 1,1.5, 2.5,2 and 4,5.
    clusters = json.loads(cli(*arguments, root / "tests/cases/region.cfg", "--json").out)
    assert clusters["lines"] == ["2,2, 4,4, 8,4"]
    assert clusters["current_iou"] == approx((4 / 5 + 16 / 20 + 16 / 36) / 3)


def test_clusters_count_the_classes_and_draw_the_anchors(tmp_path):
    (tmp_path / "a.jpg").touch()
    (tmp_path / "a.txt").write_text("0 .5 .5 .2 .4\n2 .5 .5 .2 .4\n2 .5 .5 .8 .6")
    (tmp_path / "t.txt").write_text("a.jpg")
    (tmp_path / "a.data").write_text("classes=4\ntrain=t.txt")
    clusters = calc_anchors(tmp_path / "a.data", count=2, size=(100, 100))
    assert (clusters.lines, clusters.class_counts) == (["20,40, 80,60"], [1, 0, 2, 0])
    assert plot_clusters(clusters, 101)[60, 50].tolist() == [255] * 3 != plot_clusters(clusters, 101)[50, 50].tolist()
