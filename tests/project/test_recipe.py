"""`init` writes a run that can succeed: its anchors, learning rate and starting weights."""

import shutil

import numpy as np
import pytest
import torch

import darknet_py as dn
from darknet_py.cfg.forks import describe_forks, find_fork_incompatibilities
from darknet_py.data.datafile import read_data_file
from darknet_py.data.labels import read_all_labels
from darknet_py.graph import parse_cfg
from darknet_py.layout import ProjectLayout
from darknet_py.weights.io import WeightsHeader, read_weights, write_weights


@pytest.fixture
def dataset(write_files):
    labels = "".join(f"0 .5 .5 {size} {size}\n" for size in (0.004, 0.02, 0.05, 0.1, 0.3, 0.6))
    return write_files({f"{name}.jpg": None for name in "abc"} | {f"{name}.txt": labels for name in "abc"})


@pytest.fixture
def class_directories(write_files):
    return write_files({f"{name}/{index}.jpg": None for name in ("cat", "dog") for index in range(3)}, "pets")


def count_unassigned_boxes(graph, box_sizes):
    """Apply C's rule: a head learns a box only if the best of all its anchors is in its mask."""
    is_assigned = np.zeros(len(box_sizes), bool)
    for head in graph.detectors:
        anchors = np.array(head.anchors)
        intersection = np.minimum(box_sizes[:, None], anchors).prod(2)
        iou = intersection / (box_sizes.prod(1)[:, None] + anchors.prod(1) - intersection)
        is_assigned |= np.isin(iou.argmax(1), head.mask)
    return int((~is_assigned).sum())


def get_head_anchors(cfg):
    return [[head.anchors[index] for index in head.mask] for head in dn.read_cfg(cfg).detectors]


@pytest.mark.parametrize("fit_anchors", [False, True])
def test_every_box_size_has_an_anchor_that_a_head_uses(root, dataset, tmp_path, fit_anchors):
    cfg = root / "cfg/yolov3-tiny.cfg"  # anchor 0 is in no mask
    project = dn.init_project(dataset, cfg, tmp_path / "p", anchors=fit_anchors)
    box_sizes = np.random.default_rng(0).uniform(0.7, 20, (2000, 2)) ** 2
    assert count_unassigned_boxes(dn.read_cfg(cfg), box_sizes) > 0
    assert count_unassigned_boxes(dn.read_cfg(project.cfg), box_sizes) == 0
    assert fit_anchors or get_head_anchors(project.cfg) == get_head_anchors(cfg)


@pytest.mark.slow
def test_yolov4_tiny_leaves_no_aerial_box_unassigned(shared, get_model_files, tmp_path):
    cfg, _ = get_model_files("yolov4-tiny")
    project = dn.init_project(shared / "datasets/uav", cfg, tmp_path / "p")
    box_sizes = (
        np.vstack(read_all_labels(read_data_file(project.data).read_images("train"), len(project.names)))[:, 2:4] * 416
    )
    assert count_unassigned_boxes(dn.read_cfg(cfg), box_sizes) > len(box_sizes) / 3
    assert count_unassigned_boxes(dn.read_cfg(project.cfg), box_sizes) == 0
    assert get_head_anchors(project.cfg) == get_head_anchors(cfg)


@pytest.mark.parametrize("name", ["backup/first_best.weights", "renamed.weights", "../first_last.weights"])
def test_an_earlier_projects_weights_keep_their_anchors_and_fitting(write_random_model, dataset, tmp_path, name):
    cfg, weights = write_random_model("yolov3")
    first = dn.init_project(dataset, cfg, tmp_path / "first", weights=weights, anchors=True, fitting="stretch")
    checkpoint = shutil.copy(first.weights, tmp_path / "first" / name)
    stock_cfg = shutil.copy(cfg, tmp_path / "first/stock.cfg") if name.startswith("..") else cfg
    second = dn.init_project(dataset, stock_cfg, tmp_path / "second", weights=checkpoint)
    assert get_head_anchors(second.cfg) == get_head_anchors(first.cfg) != get_head_anchors(cfg)
    assert dn.read_cfg(second.cfg).fitting == "stretch"


@pytest.mark.parametrize(
    ("seen", "scored_at", "expected"),
    [
        ({"best": 0, "last": 50}, [], "last"),  # stopped before the first score
        ({"best": 0, "last": 50}, None, "last"),
        ({"best": 100, "final": 210, "last": 210}, [100, 200], "final"),  # extended without -map
        ({"best": 100, "final": 200, "last": 900}, [100, 200], "last"),  # the same, then stopped
        ({"final": 200, "last": 300}, [], "last"),
        ({"best": 100, "last": 250}, [100, 200], "best"),  # stopped between two scores
        ({"best": 100, "final": 200, "last": 200}, [100, 200], "best"),
        ({"best": 0, "final": 200, "last": 200}, [100, 200], "best"),  # no score reached the starting weights'
        ({"best": 100, "last": 300}, None, "best"),  # trained by C, so there is no log
    ],
)
def test_a_later_round_starts_from_the_best_trained_weights(dataset, tmp_path, seen, scored_at, expected):
    first = dn.init_project(dataset, "demo", tmp_path / "first")
    graph = dn.read_cfg(first.cfg)
    layer_weights = read_weights(first.weights, graph).layer_weights
    backup = ProjectLayout.from_file(first.cfg).backup
    for tag, image_count in seen.items():
        write_weights(backup.get_weights_path(tag), graph, layer_weights, WeightsHeader((0, 2, 5), image_count))
    if scored_at is not None:
        rows = [f"{count},{'0.5' * (count in scored_at)}" for count in range(10, seen["last"] + 1, 10)]
        backup.log_path.write_text("\n".join(["images,mAP@0.5", *rows]))
    assert dn.init_project(dataset, first.cfg, tmp_path / "second").source_weights == backup.get_weights_path(expected)


@pytest.mark.slow
def test_the_log_of_a_real_run_decides_between_best_and_final(cli, dataset, tmp_path):
    project = dn.init_project(dataset, "demo", tmp_path / "p", iterations=2, batch=2)
    layout = ProjectLayout.from_file(project.cfg)
    assert cli(*project.command[1:]).status == 0
    assert layout.find_weights().name == "p_best.weights"
    project.cfg.write_text(project.cfg.read_text().replace("max_batches=2", "max_batches=3"))
    assert cli("detector", "train", project.data, project.cfg, layout.backup.get_weights_path("last")).status == 0
    assert layout.find_weights().name == "p_final.weights"


@pytest.mark.parametrize(
    ("pretrained", "batch", "expected"), [(True, 8, 0.0001), (True, 4, 0.00005), (False, 8, 0.004), (False, 16, 0.008)]
)
def test_classifier_learning_rate_scales_with_batch_size_once(
    write_random_model, class_directories, tmp_path, pretrained, batch, expected
):
    case, weights = write_random_model("classifier")
    cfg = tmp_path / "imagenet.cfg"
    cfg.write_text(case.read_text().replace("[net]", "[net]\nbatch=128\nlearning_rate=0.064"))
    first = dn.init_project(
        class_directories, cfg, tmp_path / "p", weights=weights if pretrained else None, batch=batch
    )
    second = dn.init_project(class_directories, first.cfg, tmp_path / "q", batch=batch)
    assert [dn.read_cfg(project.cfg).net.learning_rate for project in (first, second)] == [expected] * 2


def test_a_classifiers_new_head_starts_with_small_weights(write_random_model, class_directories, tmp_path):
    cfg, weights = write_random_model("classifier")
    project = dn.init_project(class_directories, cfg, tmp_path / "p", weights=weights)
    graph = dn.read_cfg(project.cfg)
    rows = read_weights(project.weights, graph).layer_weights[graph.find_class_layer(graph.heads[0]).index]["weights"]
    assert 0 < rows.std() < 0.1 * np.sqrt(2 / rows[0].size)  # a tenth of He initialization


@pytest.mark.parametrize(("object_count", "batch", "expected"), [(250, 8, "0.00008"), (100, 2, "0.00005")])
def test_low_learning_rate_is_written_without_an_exponent(write_files, tmp_path, object_count, batch, expected):
    labels = dict.fromkeys(["a.txt", "b.txt"], "0 .5 .5 .1 .1\n" * object_count)
    project = dn.init_project(
        write_files(dict.fromkeys(["a.jpg", "b.jpg"]) | labels), "demo", tmp_path / "p", batch=batch
    )
    assert f"\nlearning_rate={expected}\n" in project.cfg.read_text()


def test_a_class_count_of_zero_trains_like_one(write_random_model, tmp_path):
    cfg, weights = write_random_model("yolov3")
    classes = dn.read_cfg(cfg).classes
    losses = []
    for count in 0, 1, 9:
        counters = ",".join(map(str, [count] + [9] * (classes - 1)))
        (tmp_path / "a.cfg").write_text(cfg.read_text().replace("[yolo]", f"[yolo]\ncounters_per_class={counters}"))
        model = dn.load(tmp_path / "a.cfg", weights)
        model.graph.check_trainable()
        images = torch.full((1, *model.graph.input), 0.5)
        losses.append(float(model.loss(images, torch.tensor([[[0.5, 0.5, 0.3, 0.3, 0]]])).detach()))
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[maxpool]", {}),
        ("[maxpool]\n[route]\nlayers=-1\ngroups=2\ngroup_id=1", {"pjreddie": "groups, line 6"}),
        ("[logistic]", {"AlexeyAB": "[logistic], line 5", "hank-ai": "[logistic], line 5"}),
        ("[reorg]\nstride=2", {"hank-ai": "[reorg], line 5"}),
        ("learning_rate=8e-05\n[maxpool]", {"hank-ai": "learning_rate=8e-05, line 1"}),
        ("width=8\n[maxpool]", {"hank-ai": "a second width, line 1"}),
    ],
)
def test_each_fork_is_named_with_what_it_cannot_run(text, expected):
    graph = parse_cfg(f"[net]\nwidth=8\nheight=8\nchannels=4\n{text}")
    assert {fork: reason for fork, reason in find_fork_incompatibilities(graph.sections).items() if reason} == expected


def test_init_and_info_print_the_forks(cli, get_model_files, dataset):
    cfg, _ = get_model_files("yolov4-tiny")
    output = cli("init", dataset, "--from", cfg, "--out", "p", "--fitting", "letterbox").out
    line = describe_forks(dn.read_cfg("p/p.cfg").sections)
    assert line.startswith("AlexeyAB, hank-ai (its predict stretches); not pjreddie (group")
    assert line in output and line in cli("info", "p/p.cfg").out


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [("yolov3", [], "dynamic"), ("yolov3", ["--recipe", "darknet"], "darknet"), ("region", [], "darknet")],
)
def test_init_writes_the_recipe_as_a_comment_only(cli, root, dataset, name, options, expected):
    cfg = root / f"tests/cases/{name}.cfg"
    assert cli("init", dataset, "--from", cfg, "--out", "a", *options).status == 0
    reference = dn.init_project(dataset, cfg, "b", recipe="darknet")
    assert dn.read_cfg("a/a.cfg").settings.recipe == expected
    text = ProjectLayout.find(reference.cfg.parent.with_name("a")).cfg_path.read_text()
    assert text.removeprefix("# darknet_py: recipe=dynamic\n") == reference.cfg.read_text()


@pytest.mark.parametrize(("name", "recipe"), [("region", "dynamic"), ("gaussian", "dynamic"), ("yolov3", "fast")])
def test_init_rejects_a_recipe_that_cannot_train_the_model(root, dataset, tmp_path, name, recipe):
    with pytest.raises(dn.DarknetError, match=recipe):
        dn.init_project(dataset, root / f"tests/cases/{name}.cfg", tmp_path / "p", recipe=recipe)
    assert not (tmp_path / "p").exists()
