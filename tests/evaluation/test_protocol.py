"""Evaluation from files: ground truth, class ids, distributed shards and WordTrees."""

import copy
import pickle
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from pytest import approx

import darknet_py as dn
from darknet_py.distributed import DistributedContext
from darknet_py.engine import Engine
from darknet_py.evaluation import build_eval_set, predict_shard, score_model

BOX = [20, 15, 60, 45]  # of every image that `write_dataset` writes


@pytest.fixture
def model(region_files):
    model = dn.load(*region_files)
    model.names = [f"c{class_id}" for class_id in range(model.graph.classes)]
    return model


def score_distributed(model, eval_set, world_size):
    """Return a future of each rank's report. Threads simulate the processes, and pickle what they exchange."""
    barrier, payloads = threading.Barrier(world_size, timeout=30), [b""] * world_size

    def run_rank(rank):
        class ThreadContext(DistributedContext):
            def all_gather(self, value):
                payloads[rank] = pickle.dumps(value)
                barrier.wait()
                values = [pickle.loads(payload) for payload in payloads]
                barrier.wait()
                return values

        return score_model(model, eval_set, ThreadContext(rank, world_size))

    with ThreadPoolExecutor(world_size) as pool:
        return [pool.submit(run_rank, rank) for rank in range(world_size)]


@pytest.mark.parametrize("world_size", [2, 7])
def test_every_rank_gets_the_single_process_report(model, write_dataset, world_size):
    eval_set = build_eval_set(model.info, write_dataset(2), iou_thresh=0.1)
    reference = score_model(model, eval_set)
    assert reference.value > 0
    for future in score_distributed(model, eval_set, world_size):
        report = future.result()
        assert (report.value, report.counts) == (approx(reference.value), approx(reference.counts))
        for detections, expected in zip(report.detections, reference.detections, strict=True):
            assert detections.confidence == approx(expected.confidence, abs=1e-5)


@pytest.mark.parametrize("metric", ["voc", "coco"])
def test_an_unreadable_image_on_one_rank_fails_all_ranks(model, write_dataset, tmp_path, metric):
    eval_set = build_eval_set(model.info, write_dataset(2), metric)
    (tmp_path / "shot_3.png").write_text("text")
    for future in score_distributed(model, eval_set, 2):
        with pytest.raises(dn.DarknetError, match="shot_3"):
            future.result()


def test_a_report_counts_its_overlap_with_the_train_list(model, write_dataset, tmp_path, caplog):
    data = write_dataset(2)
    data.write_text("train=train.txt\nvalid=list.txt")
    assert "train list" not in str(dn.evaluate(model, data))  # that list is absent
    (tmp_path / "linked.png").symlink_to("shot_1.png")
    (tmp_path / "train.txt").write_text("shot_0.png\nlinked.png")
    report = dn.evaluate(model, data)
    assert "2 of these images are in the train list" in str(report).split("\n")[2]
    assert report.as_dict()["also_in_train"] == 2 and "2 of its images are in the train" in caplog.text


@pytest.mark.parametrize(("corrupt_name", "content"), [("shot_3.png", "text"), ("shot_3.txt", "0 0.5")])
def test_an_unreadable_file_is_named_in_the_error(model, write_dataset, corrupt_name, content):
    data = write_dataset(2)
    data.with_name(corrupt_name).write_text(content)
    with pytest.raises(dn.DarknetError, match=corrupt_name):
        dn.evaluate(model, data)


@pytest.mark.parametrize("names", ["ab", "abcd"])
def test_a_model_for_another_number_of_classes_is_refused(model, write_dataset, tmp_path, names):
    (tmp_path / "set.names").write_text("\n".join(names))
    with pytest.raises(dn.DarknetError, match=f"has {len(names)} names, but .* has 3 classes"):
        dn.evaluate(model, write_dataset(2, "names=set.names"))


def test_difficult_boxes_come_from_a_parallel_list(model, write_dataset, tmp_path):
    data = write_dataset(2, "difficult=hard.txt")
    (tmp_path / "none.txt").write_text("")
    (tmp_path / "one.txt").write_text("1 0.5 0.5 1 1")
    (tmp_path / "hard.txt").write_text("one.jpg\n" + "none.jpg\n" * 4)
    assert [ground_truth.ignored.tolist() for ground_truth in build_eval_set(model.info, data).ground_truths][:2] == [
        [False, True],
        [False],
    ]
    (tmp_path / "hard.txt").write_text("one.jpg\n")
    with pytest.raises(dn.DarknetError, match="1 lines for 5 images"):
        build_eval_set(model.info, data)


@pytest.mark.parametrize(
    ("categories", "names", "expected"),
    [
        ({"cat": 0, "dog": 7}, ["dog", "x", "Cat"], [2, 0]),
        ({"motorcycle": 4, "potted plant": 64}, ["x", "pottedplant", "motorbike"], [2, 1]),
        ({"Hund": 5, "Maus": 2, "Igel": 9}, ["mouse", "dog", "hedgehog"], [1, 0]),
    ],
)
def test_categories_become_classes_by_name_or_else_in_order(
    model, write_dataset, write_annotations, categories, names, expected
):
    eval_set = build_eval_set(model.info, write_dataset(2), annotations=write_annotations(categories), names=names)
    assert [ground_truth.class_id[0] for ground_truth in eval_set.ground_truths[:2]] == expected
    assert eval_set.ground_truths[0].scale_boxes((80, 60)).tolist() == [BOX]


def test_categories_that_contradict_the_names_are_refused(model, write_dataset, write_annotations):
    with pytest.raises(dn.DarknetError, match="no class for the category 'eel'"):
        build_eval_set(
            model.info, write_dataset(2), annotations=write_annotations({"c1": 1, "c0": 2, "eel": 3}), names=model.names
        )


def test_an_image_that_the_annotations_lack_is_named(model, write_dataset, write_annotations):
    with pytest.raises(dn.DarknetError, match=r"other_4\.png: is not among"):
        dn.evaluate(model, write_dataset(2, stem="other_{}"), annotations=write_annotations({"c0": 1}))


def test_a_map_scores_the_tree_nodes_that_it_names(write_random_model, write_dataset, tmp_path):
    model = dn.load(*write_random_model("region-tree"), names=list("apdcbtu"))
    (tmp_path / "pets.map").write_text("2\n0\n")
    data = write_dataset(2, "map=pets.map")
    assert [class_score.name for class_score in dn.evaluate(model, data).classes] == ["d", "a"]
    detections = next(predict_shard(model, build_eval_set(model.info, data, nms=0)))
    all_detections = model.detect(tmp_path / "shot_0.png", 0.005, 0, hier=None)
    for class_id, node in enumerate((2, 0)):
        expected = all_detections.confidence[all_detections.class_id == node]
        assert len(expected) and detections.confidence[detections.class_id == class_id] == approx(expected, abs=1e-5)


# C's mAP; TP, FP and FN ranked by score; and AP, AP50, AP75, small, medium and large of C's `detector valid`.
C_METRICS = {
    "yolov3-tiny": (0.2431, (312, 532, 1453), (0.1202, 0.2427, 0.1135, 0.0053, 0.1069, 0.3454)),
    "yolov3-tiny mask=1,2,3": (0.4093, (456, 216, 1309), (0.1969, 0.4068, 0.1670, 0.0736, 0.2427, 0.3423)),
    "yolov4-tiny": (0.4247, (655, 392, 1110), (0.2463, 0.4270, 0.2529, 0.1164, 0.3248, 0.3695)),
    "yolo-fastest-1.1": (0.2885, (446, 615, 1319), (0.1409, 0.2734, 0.1199, 0.0292, 0.1576, 0.2474)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov3-tiny", "yolov4-tiny", "yolo-fastest-1.1"])
def test_real_models_score_as_in_c(name, get_model_files, shared, root, monkeypatch):
    on_images, cache = Engine.run_batch, {}

    def run_once(engine, batch):
        """Both metrics and both masks decode the same outputs, so the network sees each batch once."""
        key = tuple((plan, zlib.crc32(pixels.tobytes())) for pixels, plan in batch.images)
        if key not in cache:
            cache[key] = [copy.deepcopy(output) for output in on_images(engine, batch)]
        return cache[key]

    monkeypatch.setattr(Engine, "run_batch", run_once)
    data, annotations = shared / "coco/coco.data", shared / "coco/annotations/instances_val2017.json"
    for row in (row for row in C_METRICS if row.split()[0] == name):
        cfg, weights = get_model_files(name)
        model = dn.load(root / "cfg/yolov3-tiny.cfg" if "mask" in row else cfg, weights, dialect="alexeyab")
        mean, counts, figures = C_METRICS[row]
        report = dn.evaluate(model, data)
        # Rounding moves a few detections across the thresholds.
        assert (report.value, report.counts[1:4]) == (approx(mean, abs=0.001), approx(counts, rel=0.01))
        report = dn.evaluate(model, data, "coco", annotations=annotations)
        assert list(report.figures.values())[:6] == approx(figures, abs=0.001)


@pytest.mark.parametrize("names", ["c b a", "C B A", "b x y"])
def test_labels_that_number_the_models_classes_in_another_order_are_refused(
    region_files, write_dataset, tmp_path, names
):
    model = dn.load(*region_files, names=["a", "b", "c"])
    (tmp_path / "set.names").write_text(names.replace(" ", "\n"))
    with pytest.raises(dn.DarknetError, match="has the model's classes in another order"):
        dn.evaluate(model, write_dataset(model.graph.classes, "names=set.names"))


def test_thresh_is_raised_to_min_score(model, write_dataset):
    assert dn.evaluate(model, write_dataset(2), min_score=0.4).eval_set.thresh == 0.4
