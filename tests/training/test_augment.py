"""Augmentation, on images whose pixel colors identify the objects."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from darknet_py.cfg.settings import Settings
from darknet_py.training.data.augment import generate_augmented_samples

INPUT_SIZE = {"width": 96, "height": 64}
TOLERANCE_PIXELS = 2  # pixels: interpolation blurs an edge, and a box under one pixel wide is dropped
CLASS_CHANNELS = (0, 2)  # class 0 is blue and class 1 red; green is the same in every grey


@pytest.fixture(scope="module")
def labeled_images(tmp_path_factory):
    """Write images of several sizes, each with a blue and a red rectangle on black."""
    directory, rng, image_paths, labels = tmp_path_factory.mktemp("boxes"), np.random.default_rng(0), [], []
    for index in range(12):
        image_size = rng.integers(90, 200, 2)
        image, rows = np.zeros((*image_size[::-1], 3), np.uint8), []
        for class_id, channel in enumerate(CLASS_CHANNELS):
            extent = (image_size * rng.uniform(0.15, 0.35, 2)).astype(int)
            start = rng.integers(0, image_size - extent + 1)
            image[start[1] : start[1] + extent[1], start[0] : start[0] + extent[0], channel] = 255
            rows.append([*(start + extent / 2) / image_size, *extent / image_size, class_id])
        image_paths.append(directory / f"{index}.png")
        labels.append(np.float32(rows))
        cv2.imwrite(str(image_paths[-1]), image)
    return image_paths, labels


def compute_box_mask(boxes, margin):
    """Return the mask of the pixels inside any box expanded by `margin` pixels."""
    y, x = np.mgrid[: INPUT_SIZE["height"], : INPUT_SIZE["width"]][..., None] + 0.5
    cx, cy, w, h = (boxes[:, :4] * (2 * list(INPUT_SIZE.values()))).T
    return ((abs(x - cx) <= w / 2 + margin) & (abs(y - cy) <= h / 2 + margin)).any(-1)


@pytest.mark.parametrize("dialect", ["pjreddie", "alexeyab"])
@pytest.mark.parametrize("head", ["jitter=0", "jitter=.4", "jitter=.3\nresize=1.5", "jitter=1\nresize=.6"])
@pytest.mark.parametrize(
    "net_options",
    [{}, {"letter_box": 1}, {"mosaic": 1}, {"mosaic": 1, "mosaic_bound": 1, "letter_box": 1}, {"mixup": 1}],
    ids=str,
)
@pytest.mark.parametrize(
    "settings", [Settings(), Settings(flip_vertical=True, quarter_turns=True)], ids=["C", "turned"]
)
def test_boxes_stay_on_their_objects(make_tiny_graph, labeled_images, dialect, head, net_options, settings):
    graph, box_count = make_tiny_graph({3: head}, dialect=dialect, **INPUT_SIZE, **net_options), 0
    graph = replace(graph, settings=settings)
    for image, boxes in generate_augmented_samples(graph, *labeled_images, count=24, seed=len(head)):
        assert (np.abs(boxes[:, :2] - 0.5) + boxes[:, 2:4] / 2 <= 0.5 + 1e-6).all()
        box_count += len(boxes)
        for class_id, channel in enumerate(CLASS_CHANNELS):
            class_boxes, color_mask = (
                boxes[boxes[:, 4] == class_id],
                image[..., channel].astype(int) - image[..., 1] > 90,
            )
            assert color_mask[compute_box_mask(class_boxes, -TOLERANCE_PIXELS)].all(), (
                "a box holds something other than its object"
            )
            eroded_mask = cv2.erode(color_mask.astype(np.uint8), np.ones((3, 3)), borderValue=0) > 0
            assert compute_box_mask(class_boxes, TOLERANCE_PIXELS - 1)[eroded_mask].all(), "an object has no box"
    assert box_count > 10


@pytest.mark.parametrize(("key", "max_count"), [("flip", 2), ("mixup", 4), ("mosaic", 3)])
def test_half_of_the_samples_mix_several_images(make_tiny_graph, labeled_images, key, max_count):
    counts = [
        len(targets)
        for _, targets in generate_augmented_samples(
            make_tiny_graph({3: "jitter=0"}, **INPUT_SIZE, **{key: 1}), *labeled_images, 60
        )
    ]
    assert max(counts) == max_count if key != "mosaic" else max(counts) >= max_count
    assert counts.count(2) >= 20


def test_flip_mirrors_half_of_the_images_unless_it_is_off(make_tiny_graph, labeled_images):
    images, labels = (values[:1] for values in labeled_images)
    for flip, expected in ((1, 2), (0, 1)):
        batch = generate_augmented_samples(make_tiny_graph({3: "jitter=0"}, flip=flip), images, labels, 12)
        assert len({image.tobytes() for image, _ in batch}) == expected
    np.testing.assert_allclose(sorted(batch[0][1].tolist()), sorted(labels[0].tolist()), atol=1e-6)


def test_hsv_jitter_stays_within_cfg_limits_and_hue_wraps(make_tiny_graph, tmp_path):
    cv2.imwrite(str(tmp_path / "red.png"), np.full((32, 32, 3), (60, 60, 120), np.uint8))
    graph = make_tiny_graph({3: "jitter=0"}, hue=0.1, saturation=1.5, exposure=2)
    batch = generate_augmented_samples(graph, [tmp_path / "red.png"], [np.zeros((0, 5), np.float32)], 300)
    hue, saturation, value = cv2.cvtColor(np.float32([[image[9, 9] / 255 for image, _ in batch]]), cv2.COLOR_BGR2HSV)[
        0
    ].T
    actual_ranges = [
        (channel.min(), channel.max()) for channel in ((hue + 180) % 360 - 180, saturation / 0.5, value * 255 / 120)
    ]
    np.testing.assert_allclose(actual_ranges, [(-36, 36), (1 / 1.5, 1.5), (1 / 2, 2)], rtol=0.06)  # bytes round


@pytest.mark.parametrize(("net_options", "expected_fraction"), [({"blur": 1}, 2 / 3), ({"gaussian_noise": 9}, 1 / 2)])
def test_blur_and_noise_change_expected_fraction_of_images_and_no_box(
    make_tiny_graph, labeled_images, net_options, expected_fraction
):
    baseline, changed = (
        generate_augmented_samples(make_tiny_graph(flip=1, **INPUT_SIZE, **options), *labeled_images, 90)
        for options in ({}, net_options)
    )
    assert all(sorted(a.tolist()) == sorted(b.tolist()) for (_, a), (_, b) in zip(baseline, changed))
    changed_fraction = np.mean([(a != b).any() for (a, _), (b, _) in zip(baseline, changed)])
    assert changed_fraction == pytest.approx(expected_fraction, abs=0.15)  # three standard errors


@pytest.mark.parametrize("key", ["mixup", "cutmix", "mosaic"])
def test_classifier_targets_equal_class_pixel_fractions(make_tiny_graph, tmp_path, key):
    images = [tmp_path / f"{class_id}.png" for class_id in range(3)]
    for class_id, path in enumerate(images):
        cv2.imwrite(str(path), np.full((50, 70, 3), 254 * np.eye(3)[class_id], np.uint8))
    graph = make_tiny_graph(classifier=True, min_crop=40, **{key: 1})
    batch = generate_augmented_samples(graph, images, np.arange(3)[:, None], 30)
    assert {len(targets) for _, targets in batch} == {1, 4 if key == "mosaic" else 2}
    for image, targets in batch:
        class_fractions = np.bincount(targets[:, 0].astype(int), targets[:, 1], 3)
        np.testing.assert_allclose(image.mean((0, 1)) / 254, class_fractions, atol=0.005)


@pytest.mark.parametrize(
    ("net_options", "min_width", "max_width"),
    [
        ({"center": 1}, 8, 8),
        ({"min_crop": 32, "max_crop": 48}, 8, 12),
        ({"max_crop": 32, "angle": 45}, 8, 11.3),
    ],
)
def test_classifier_crop_scale_and_rotation_follow_cfg(make_tiny_graph, tmp_path, net_options, min_width, max_width):
    source_image = np.zeros((128, 128, 3), np.uint8)
    source_image[48:80, 48:80] = 255  # a quarter of the width
    cv2.imwrite(str(tmp_path / "square.png"), source_image)
    batch = generate_augmented_samples(
        make_tiny_graph(classifier=True, **net_options), [tmp_path / "square.png"], [np.array([0])], 60
    )
    widths = [(image[..., 0] > 127).any(0).sum() for image, _ in batch]
    assert (min(widths), max(widths)) == pytest.approx((min_width, max_width), abs=1.5)


@pytest.mark.parametrize("classifier", [False, True])
@pytest.mark.parametrize(
    ("flip", "settings", "transforms"),
    [
        (0, Settings(), [np.array]),
        (0, Settings(flip_vertical=True), [np.array, np.flipud]),
        (1, Settings(flip_vertical=True), [np.array, np.flipud, np.fliplr, lambda image: image[::-1, ::-1]]),
        (0, Settings(quarter_turns=True), [lambda image, count=count: np.rot90(image, count) for count in range(4)]),
    ],
)
def test_flips_and_turns_give_exactly_their_orientations(
    make_tiny_graph, tmp_path, classifier, flip, settings, transforms
):
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    cv2.imwrite(str(tmp_path / "noise.png"), image)
    graph = make_tiny_graph({3: "" if classifier else "jitter=0"}, classifier=classifier, flip=flip, center=1)
    label = np.array([0]) if classifier else np.float32([(0.5, 0.5, 0.2, 0.2, 0)])
    samples = generate_augmented_samples(replace(graph, settings=settings), [tmp_path / "noise.png"], [label], 40)
    assert {sample.tobytes() for sample, _ in samples} == {transform(image).tobytes() for transform in transforms}


def test_a_quarter_turn_keeps_the_scale_of_a_wide_input(make_tiny_graph, tmp_path):
    cv2.imwrite(str(tmp_path / "wide.png"), np.zeros((128, 192, 3), np.uint8))
    graph = make_tiny_graph({3: "jitter=0"}, dialect="alexeyab", **INPUT_SIZE)
    label = np.float32([(0.5, 0.5, 40 / 192, 16 / 128, 0)])
    graph = replace(graph, settings=Settings(quarter_turns=True))
    samples = generate_augmented_samples(graph, [tmp_path / "wide.png"], [label])
    assert {tuple((boxes[0, 2:4] * (96, 64)).round()) for _, boxes in samples} == {(20, 8), (8, 20)}
