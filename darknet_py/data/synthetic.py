"""Generate labeled images of shapes on cluttered backgrounds: training data that needs no download."""

import math
from pathlib import Path

import numpy as np

from darknet_py.errors import DarknetError
from darknet_py.ops.image_io import write_image
from darknet_py.types import PathLike, Size
from darknet_py.utils.opencv import cv2
from darknet_py.utils.progress import create_progress_bar

CLASS_NAMES = ("circle", "square", "triangle", "star")
_VERTEX_RADII = ((1,) * 48, (1,) * 4, (1,) * 3, (1, 0.45) * 5)  # of each shape, relative to its radius
_SUBPIXEL_BITS = 4  # OpenCV draws at positions in sixteenths of a pixel


def generate_scene(rng: np.random.Generator, size: Size = (320, 240)) -> tuple[np.ndarray, np.ndarray]:
    """Return a BGR image and its (N, 5) boxes: normalized center x, center y, width and height, then class id."""
    image, bounding_circles, boxes = _generate_background(rng, size), list[tuple[np.ndarray, float]](), []
    for _ in range(rng.integers(2, 10)):
        radius = min(size) * math.exp(rng.uniform(math.log(0.06), math.log(0.32)))
        center = rng.uniform(radius, np.subtract(size, radius))
        if all(
            math.dist(center, other_center) > 0.85 * (radius + other_radius)
            for other_center, other_radius in bounding_circles
        ):
            bounding_circles.append((center, radius))
            boxes.append(_draw_shape(rng, image, int(rng.integers(len(CLASS_NAMES))), center, radius))
    return _add_noise(rng, image), np.array(boxes, np.float32)


def generate_class_image(rng: np.random.Generator, class_id: int, size: Size = (64, 64)) -> np.ndarray:
    """Return a BGR image of one large shape of class `class_id`."""
    image, radius = _generate_background(rng, size), min(size) * rng.uniform(0.25, 0.42)
    _draw_shape(rng, image, class_id, rng.uniform(radius, np.subtract(size, radius)), radius)
    return _add_noise(rng, image)


def write_scenes(
    output_directory: PathLike,
    count: int = 200,
    *,
    seed: int = 0,
    size: Size | None = None,
    classification: bool = False,
) -> Path:
    """Write a data set in Darknet's format to a new or empty directory, and return its .data file.

    Every fifth image is for validation. A classification set has each image's class in its file name.
    """
    root = Path(output_directory)
    size = size or ((64, 64) if classification else (320, 240))
    if count < 5:
        raise DarknetError(f"{count} images are too few", hint="a fifth are for validation, so use 5 or more")
    if not 32 <= min(size) <= max(size) <= 4096:
        raise DarknetError(f"a scene cannot be {size[0]}×{size[1]}", hint="use a width and height from 32 to 4096")
    if root.exists() and any(root.iterdir()):
        raise DarknetError("is not empty", root, hint="name a new directory")
    lists: dict[str, list[str]] = {"train": [], "valid": []}
    for index in create_progress_bar(range(count), "scenes"):
        rng, class_id = np.random.default_rng((seed, index)), index % len(CLASS_NAMES)
        name = f"images/{index:05}_{CLASS_NAMES[class_id]}.jpg" if classification else f"images/{index:05}.jpg"
        if classification:
            write_image(root / name, generate_class_image(rng, class_id, size))
        else:
            image, boxes = generate_scene(rng, size)
            write_image(root / name, image)
            np.savetxt((root / name).with_suffix(".txt"), np.roll(boxes, 1, 1), "%d %.6f %.6f %.6f %.6f")
        lists["valid" if index % 5 == 4 else "train"].append(name)
    data = [
        f"classes = {len(CLASS_NAMES)}",
        "train = scenes.train.txt",
        "valid = scenes.valid.txt",
        "backup = backup",
    ]
    data += ["names = scenes.names", *(["labels = scenes.names", "top = 2"] * classification)]
    files = {f"{key}.txt": lines for key, lines in lists.items()} | {"names": list(CLASS_NAMES), "data": data}
    for suffix, lines in files.items():
        (root / f"scenes.{suffix}").write_text("\n".join(lines) + "\n")
    return root / "scenes.data"


def _generate_background(rng: np.random.Generator, size: Size) -> np.ndarray:
    """Return a BGR image of smooth color patches with random lines, arcs and dots."""
    patches = rng.uniform(60, 200, 3) + rng.normal(0, 28, (*rng.integers(2, 7, 2), 3))
    image = cv2.resize(patches.clip(0, 255).astype(np.uint8), size, interpolation=cv2.INTER_CUBIC)
    scale = min(size) / 240
    for _ in range(int(rng.integers(8, 30) * min(2 * scale, 1))):
        start = rng.integers(0, size).tolist()
        end = (start + rng.normal(0, 50 * scale, 2)).astype(int).tolist()
        color, thickness = rng.integers(0, 256, 3).tolist(), max(1, round(scale * rng.uniform(0.5, 3)))
        match rng.integers(3):
            case 0:
                cv2.line(image, start, end, color, thickness, cv2.LINE_AA)
            case 1:
                axes, angle = (scale * rng.uniform(10, 70, 2)).astype(int).tolist(), rng.uniform(0, 360)
                cv2.ellipse(image, start, axes, angle, 0, rng.uniform(40, 160), color, thickness, cv2.LINE_AA)
            case _:
                cv2.line(image, start, start, color, 2 * thickness, cv2.LINE_AA)
    return image


def _draw_shape(
    rng: np.random.Generator, image: np.ndarray, class_id: int, center: np.ndarray, radius: float
) -> list[float]:
    """Draw a shape with a random rotation and a contrasting color, and return its label row."""
    radii = radius * np.array(_VERTEX_RADII[class_id])
    angles = rng.uniform(0, math.tau) + np.linspace(0, math.tau, len(radii), endpoint=False)
    points = center + radii[:, None] * np.stack((np.cos(angles), np.sin(angles)), 1)
    colors = rng.integers(0, 256, (3, 3))
    color = colors[np.abs(colors - image[int(center[1]), int(center[0])]).sum(1).argmax()]
    outline = [np.round((points - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)]
    cv2.fillPoly(image, outline, color.tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)
    cv2.polylines(image, outline, True, (color * rng.uniform(0.3, 1)).tolist(), 1, cv2.LINE_AA, _SUBPIXEL_BITS)
    top_left, bottom_right = points.min(0) / image.shape[1::-1], points.max(0) / image.shape[1::-1]
    return [*(top_left + bottom_right) / 2, *(bottom_right - top_left), class_id]


def _add_noise(rng: np.random.Generator, image: np.ndarray) -> np.ndarray:
    noise = rng.standard_normal((*image.shape[:2], 1), np.float32) * np.float32(rng.uniform(0, 6))
    return (image + noise).clip(0, 255).astype(np.uint8)
