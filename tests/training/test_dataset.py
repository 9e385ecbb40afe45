"""`Dataset` and `transform=`, as a PyTorch user calls them."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import darknet_py as dn
from darknet_py.data.datafile import read_data_file
from darknet_py.data.labels import read_all_labels


def read_split_labels(data, split):
    return read_all_labels(read_data_file(data).read_images(split), 4)


def test_item_i_is_image_i_and_collate_pads_the_boxes(make_tiny_graph, detector_data):
    dataset = dn.Dataset(detector_data, make_tiny_graph({3: "jitter=0"}, flip=0))
    labels = read_split_labels(detector_data, "train")
    assert len(list(dataset)) == len(labels) == 12 and dataset.names[0] == "circle"
    images, targets = next(iter(DataLoader(dataset, 12, collate_fn=dataset.collate)))
    assert images.shape == (12, 3, 32, 32) and images.dtype == torch.float32 and 0.9 < images.max() <= 1
    for rows, label in zip(targets.numpy(), labels):
        np.testing.assert_allclose(sorted(rows[: len(label)].tolist()), sorted(label.tolist()), atol=1e-6)
        assert not rows[len(label) :].any()


def test_valid_split_matches_detect_preprocessing(detector_data):
    model = dn.load("demo")
    assert model.fitting == "letterbox"
    dataset, (path, *_) = (
        dn.Dataset(detector_data, model.graph, "valid"),
        read_data_file(detector_data).read_images("valid"),
    )
    (image, boxes), label = dataset[0], read_split_labels(detector_data, "valid")[0]
    (actual,), expected = model.postprocess(model.network(image[None])), model.detect(path)
    assert len(expected) and actual.confidence == pytest.approx(expected.confidence, abs=1e-4)
    label[:, 1], label[:, 3] = 0.125 + 0.75 * label[:, 1], 0.75 * label[:, 3]  # 64 x 48 in a square
    np.testing.assert_allclose(boxes, label, atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_augmentation_differs_per_epoch_and_worker_and_follows_torch_seed(make_tiny_graph, detector_data, options):
    dataset = dn.Dataset(detector_data, make_tiny_graph())

    def load_two_epochs():
        torch.manual_seed(1)
        loader = DataLoader(dataset, sampler=[0, 0, 0, 0], collate_fn=dataset.collate, **options)
        return [images.numpy().tobytes() for _ in range(2) for images, _ in loader]

    assert len(set(first := load_two_epochs())) == 8 and load_two_epochs() == first


@pytest.mark.parametrize("split", ["train", "valid"])
@pytest.mark.parametrize("net_options", [{}, {"mixup": 1, "channels": 1}], ids=str)
def test_classifier_loss_accepts_dataset_targets(write_tiny_cfg, classifier_data, split, net_options):
    model = dn.load(write_tiny_cfg(classifier=True, **net_options), partial=True)
    dataset = dn.Dataset(classifier_data, model.graph, split, transform=lambda image: {"image": image[::-1]})
    assert model.loss(*dataset.collate([dataset[0], dataset[-1]])) > 0


def test_a_transform_gets_rgb_and_the_boxes_and_what_it_returns_is_used(make_tiny_graph, detector_data):
    def transform(image, bboxes):
        assert image.shape == (48, 64, 3) and bboxes.shape[1] == 5
        return {"image": np.full((9, 9, 3), (255, 0, 0), np.uint8), "bboxes": [[0.5, 0.5, 0.5, 0.25, 2]]}

    image, boxes = dn.Dataset(detector_data, make_tiny_graph({3: "jitter=0"}, flip=0), transform=transform)[0]
    assert image[:, 16, 16].tolist() == [1, 0, 0] and boxes.tolist() == [[0.5, 0.5, 0.5, 0.25, 2]]


def test_random_transform_is_independent_of_worker_count_and_preserves_global_rngs(
    write_tiny_cfg, detector_data, no_chart, caplog
):
    random_values = []

    def transform(image, bboxes):
        random_values.append((random.randrange(99), np.random.randint(99)))
        return {"image": image + np.uint8(sum(random_values[-1])), "bboxes": bboxes}

    state = random.getstate(), np.random.get_state()[1].tolist()
    in_process_model, worker_model = (
        dn.train(detector_data, write_tiny_cfg(), backup=f"{worker_count}", workers=worker_count, transform=transform)
        for worker_count in (0, 2)
    )
    assert len(set(random_values)) == len(random_values) == 12 and "workers have failed" not in caplog.text
    assert np.array_equal(
        in_process_model.get_layer_weights()[0]["weights"], worker_model.get_layer_weights()[0]["weights"]
    )
    assert state == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        ([], "cannot be a list"),
        (lambda image, bboxes: image, "did not return a dict"),
        (lambda image, bboxes: {"image": image}, "did not return a dict"),
        (lambda image, bboxes: {"image": image / 255, "bboxes": bboxes}, "leave out Normalize"),
        (lambda image, bboxes: {"image": image, "bboxes": bboxes[:, :4]}, "then the class"),
        (lambda image, bboxes: {"image": image, "bboxes": bboxes * 64}, "as fractions"),
        (lambda image, bboxes: {"image": image, "bboxes": [[0.5, 0.5, 0.1, 0.1, 4]]}, "from 0 to 3"),
        (lambda image: {"image": image}, "is called as transform.image=, bboxes=."),
    ],
)
def test_invalid_transform_raises_a_specific_error(make_tiny_graph, detector_data, transform, message):
    with pytest.raises(dn.DarknetError, match=message):
        dn.Dataset(detector_data, make_tiny_graph(), transform=transform)[0]


@pytest.mark.slow
@pytest.mark.parametrize("fields", [None, ["class_labels"]])
def test_albumentations(make_tiny_graph, detector_data, fields):
    A = pytest.importorskip("albumentations")
    graph, flips = make_tiny_graph({3: "jitter=0"}, flip=0), [A.VerticalFlip(p=0.5), A.HorizontalFlip(p=0.5)]
    pipeline = A.Compose(flips, A.BboxParams("yolo", fields), seed=0)
    dataset, label = (
        dn.Dataset(detector_data, graph, transform=pipeline, augment=False),
        read_split_labels(detector_data, "train")[0],
    )
    flipped = {tuple((abs(dataset[0][1].numpy() - label)[:, :2] > 1e-5).any(0)) for _ in range(60)}
    assert len(flipped) == 4  # each flip is drawn by itself
    for invalid_pipeline in A.Compose(flips), A.Compose(flips, A.BboxParams("pascal_voc")):
        with pytest.raises(dn.DarknetError, match="yolo"):
            dn.Dataset(detector_data, graph, transform=invalid_pipeline)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (torch.tensor([[[16, 16, 8, 8, 1]]]), "not fractions"),
        (torch.tensor([[[1, 0.5, 0.5, 0.25, 0.25]]]), "class 0.25, not an integer from 0 to 3"),
        (torch.tensor([[[0.5, 0.5, 0.25, 0.25, 4]]]), "class 4"),
        (torch.tensor([-1]), "class -1"),
        ([torch.zeros(1, 5)], "cannot be a list"),
    ],
)
def test_targets_in_another_convention_are_refused(write_tiny_cfg, targets, message):
    model = dn.load(write_tiny_cfg(classifier=targets[0].ndim == 0), partial=True)
    with pytest.raises(dn.DarknetError, match=message):
        model.loss(torch.zeros(1, 3, 32, 32), targets)


def test_region_warm_up_ends_without_explicit_seen(write_random_model):
    model = dn.load(*write_random_model("region"))
    model.header = type(model.header)(model.header.version, 12_800 - 3)
    batch = torch.rand(2, *model.graph.input), torch.zeros(2, 1, 5)
    with torch.no_grad():
        warm_up_loss, regular_loss = model.loss(*batch, seen=0), model.loss(*batch, seen=20_000)
    assert model.loss(*batch) == warm_up_loss != regular_loss == model.loss(*batch)
