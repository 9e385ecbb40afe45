"""Fixtures that write datasets from a dict of file names, and create projects from them."""

import itertools
import json

import pytest
from PIL import Image

import darknet_py as dn
from darknet_py.data.datafile import read_data_file
from darknet_py.data.labels import read_all_labels


@pytest.fixture
def write_files(tmp_path):
    """Write {name: content} and return the directory. An image is (width, height[, orientation]); None is 100 × 50."""
    color_counter = itertools.count()

    def write_contents(files, directory="set"):
        for name, content in files.items():
            path = tmp_path / directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None or isinstance(content, tuple):
                size, exif = content or (100, 50), Image.Exif()
                exif.update(zip([0x0112], size[2:]))
                Image.new("RGB", size[:2], (next(color_counter) * 7 % 256, 0, 0)).save(path, exif=exif)
            else:
                content = json.dumps(content) if isinstance(content, dict) else content
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / directory

    return write_contents


@pytest.fixture
def run_init(root, tmp_path):
    """Create a project and return {source image: (split, [(class name, left, top, right, bottom in percent)])}."""
    project_counter = itertools.count()

    def create_project(dataset, **options):
        project = dn.init_project(
            dataset, root / "tests/cases/yolov3.cfg", tmp_path / f"p{next(project_counter)}", **options
        )
        create_project.project, data, samples = project, read_data_file(project.data), {}
        for split in (split for split, count in project.images.items() if count):
            images = data.read_images(split)
            for image, rows in zip(images, read_all_labels(images, len(project.names))):
                boxes = [
                    (
                        project.names[int(class_id)],
                        *(round(100 * v) for v in (x - w / 2, y - h / 2, x + w / 2, y + h / 2)),
                    )
                    for x, y, w, h, class_id in rows.tolist()
                ]
                samples[image.resolve().relative_to(tmp_path / "set").as_posix()] = split, boxes
        return samples

    return create_project
