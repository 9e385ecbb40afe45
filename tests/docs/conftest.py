"""Input files for the manual's examples, and substitutes for their downloads."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch

import darknet_py as dn
from darknet_py import zoo
from darknet_py.comparison.synthetic import generate_synthetic_weights
from darknet_py.data.synthetic import write_scenes
from darknet_py.weights.init import generate_random_weights
from darknet_py.weights.io import WeightsHeader, write_weights

PORT_TENSOR_NAMES = {
    "weights": "{conv}.weight",
    "scales": "{norm}.weight",
    "rolling_mean": "{norm}.running_mean",
    "rolling_variance": "{norm}.running_var",
}


@pytest.fixture
def create_example_files(cli, root, tmp_path, monkeypatch, request):
    """Return a function that fills the working directory, using each factory whose pattern matches the code."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DARKNET_PY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(zoo, "download_file", lambda file, target: fake_download(file.name, target, request))

    def create_for_code(code):
        shutil.copytree(root / "cfg", "cfg")
        Path("cfg/yolov3.cfg").write_text(Path("cfg/yolov3.cfg").read_text().replace("=608", "=128"))
        shutil.copytree(root / "weights", "weights", ignore=shutil.ignore_patterns("yolo*", "darknet*"))
        shutil.copy(root / "weights/demo.jpg", "photo.jpg")
        assert cli("scenes", "scenes", "--count", 24).status == 0
        for pattern, create_files in FILE_FACTORIES.items():
            if re.search(pattern, code):
                create_files(request.getfixturevalue)

    return create_for_code


def fake_download(name, target, request):
    """Copy the published yolov4-tiny, or write synthetic values in the format of any other published file."""
    if target.exists():
        return
    target.parent.mkdir(exist_ok=True)
    stem = name.partition(".")[0]
    if stem == "yolov4-tiny":
        shutil.copy(request.getfixturevalue("shared") / "models" / stem / name, target)
    elif stem == "imagenet":
        target.write_text("".join(f"class {class_id}\n" for class_id in range(1000)))
    else:
        graph = dn.read_cfg(f"cfg/{stem}.cfg")
        layer_weights = generate_synthetic_weights(graph.resized(64, 64))
        for head in graph.detectors:  # only the coarsest head detects objects: one of class 0 in each cell
            biases = layer_weights[head.index - 1]["biases"].reshape(head.boxes_per_cell, -1)
            biases[:, 4:] = -12
            biases[0, 4:6] += 14 * (head is graph.detectors[0])
        write_weights(
            target, graph, layer_weights, WeightsHeader.from_dialect(graph.dialect), 74 if ".conv." in name else None
        )


def link_c_darknet(get_fixture):
    get_fixture("debian")
    os.mkdir("darknet")
    os.symlink(shutil.which("darknet"), "darknet/darknet")


def create_photos(_):
    shutil.copytree("scenes/images", "photos", ignore=lambda _, names: sorted(names)[4:])  # two, with labels


def create_custom_model(_):
    dn.init_project("scenes", "demo", "my", iterations=1)
    shutil.copy("weights/demo.cfg", "my.cfg")
    shutil.copy("weights/demo.weights", "my_best.weights")
    Path("my.data").write_text("valid = scenes/scenes.valid.txt")


def create_pets_dataset(get_fixture):
    """Create a directory for each class, and the files of a classifier for them."""
    for image in list(write_scenes("portraits", 16, classification=True).parent.rglob("*.jpg")):
        os.renames(image, f"pets/{image.stem.split('_')[-1]}/{image.name}")
    project = dn.init_project("pets", get_fixture("root") / "tests/cases/classifier.cfg", "kinds")
    shutil.copy(project.cfg, "pets.cfg")
    dn.load("pets.cfg", partial=True).save_weights("pets.weights")
    Path("pets.data").write_text(project.data.read_text().replace("= kinds", "= kinds/kinds"))


def link_bccd_dataset(get_fixture):
    os.symlink(get_fixture("shared") / "bccd", "bccd")
    for file in get_fixture("get_model_files")("yolov4-tiny"):
        shutil.copy(file, file.name)


def copy_traffic_video(get_fixture):
    shutil.copy(get_fixture("shared") / "video/car-detection.mp4", "traffic.mp4")


def create_coco_subset(get_fixture):
    source = get_fixture("shared") / "coco"
    os.makedirs("coco/annotations")
    shutil.copy(next(source.glob("annotations/*.json")), "coco/annotations/instances_val2014.json")
    Path("coco/5k.txt").write_text(str(min(source.glob("images/**/*.jpg"))))


def create_checkpoints(_):
    """Save the demo network's cfg, and seeded tensors under the key names of two PyTorch ports."""
    os.mkdir("config"), os.mkdir("checkpoints")
    for name in "config/yolov3-custom.cfg", "yolov3-spp.cfg":
        shutil.copy("weights/demo.cfg", name)
    shutil.copy("weights/demo.names", "classes.names")
    layer_weights = generate_random_weights(dn.read_cfg("weights/demo.cfg"))

    def build_state_dict(conv, norm):
        tensors = {}
        for index, layer in layer_weights.items():
            names = PORT_TENSOR_NAMES | {"biases": "{norm}.bias" if "scales" in layer else "{conv}.bias"}
            for name, values in layer.items():
                key = names[name].format(conv=conv, norm=norm).format(index)
                tensors[f"module_list.{index}.{key}"] = torch.from_numpy(values)
        return tensors

    torch.save(build_state_dict("conv_{}", "batch_norm_{}"), "checkpoints/yolov3_ckpt_99.pth")
    torch.save({"model": build_state_dict("Conv2d", "BatchNorm2d")}, "best.pt")


FILE_FACTORIES = {
    "compare": link_c_darknet,
    "photos/": create_photos,
    r"my\.data": create_custom_model,
    "pets": create_pets_dataset,
    "my-boxes": lambda _: write_scenes("my-boxes", 10),
    "bccd": link_bccd_dataset,
    "traffic": copy_traffic_video,
    "coco/5k": create_coco_subset,
    "convert": create_checkpoints,
    "import albumentations": lambda _: pytest.importorskip("albumentations"),
    "import lightning": lambda _: pytest.importorskip("lightning"),
}
