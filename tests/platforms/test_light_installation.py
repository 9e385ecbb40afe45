"""What runs, and what names its missing package, when the light installation's omitted packages are unimportable."""

import configparser
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from packaging.requirements import Requirement

from darknet_py.utils.extras import OMITTED_PACKAGES, explain_missing_package

MODEL_NAME = "yolov3-tiny"
CLI_SCRIPT = "from darknet_py.cli import main\nsys.exit(main(sys.argv[1:]))"


@pytest.fixture
def run_light(tmp_path, root):
    """Return a function that runs a script in `tmp_path`, with the omitted packages but `installed` unimportable."""

    def run_script(script, *arguments, installed=(), expected_status=0):
        blocked = [name for name in OMITTED_PACKAGES if name not in installed]
        command = [sys.executable, "-c", f"import sys\nsys.modules |= dict.fromkeys({blocked})\n{script}"]
        environment = os.environ | {"PYTHONPATH": str(root)}
        del environment["CUDA_VISIBLE_DEVICES"]
        result = subprocess.run(
            [*command, *map(str, arguments)], cwd=tmp_path, env=environment, capture_output=True, text=True, input=""
        )
        assert result.returncode == expected_status, result.stderr
        return result

    return run_script


@pytest.fixture
def model_files(get_model_files, tmp_path):
    """The cfg and weights of a real model. This also writes coco.data."""
    cfg, weights = get_model_files(MODEL_NAME)
    (tmp_path / "coco.data").write_text(f"classes=80\nnames={cfg.with_suffix('.names')}\nvalid=valid.txt\neval=coco")
    return cfg, weights


@pytest.fixture
def assert_c_scores(shared):
    """Return a function that compares scores with those of C's detections in dog.png."""
    objects = json.loads((shared / f"expected/{MODEL_NAME}.json").read_text())[0]["objects"]
    expected = sorted(record["confidence"] for record in objects)
    return lambda scores: np.testing.assert_allclose(sorted(scores), expected, rtol=0, atol=1e-3)


def test_the_requirements_file_has_every_dependency_that_is_not_omitted(root):
    (setup := configparser.ConfigParser()).read(root / "setup.cfg")
    default_names = {Requirement(line).name for line in setup["options"]["install_requires"].strip().splitlines()}
    light_names = set(re.findall(r"^[\w-]+", (root / "requirements-light.txt").read_text(), re.MULTILINE))
    assert default_names - light_names == {*OMITTED_PACKAGES, "opencv-python"}


def test_other_import_errors_are_not_converted():
    with pytest.raises(ModuleNotFoundError, match="No module named"), explain_missing_package():
        import torchless_module  # noqa: F401


@pytest.mark.slow
def test_published_models_match_c_detections(run_light, root, shared):
    names = [path.stem for path in (shared / "expected").glob("*.json")]
    script = "import runpy\ndel sys.argv[0]\nrunpy.run_path(sys.argv[0], run_name='__main__')"
    assert run_light(script, root / "tests/platforms/check_detections.py", *names).stdout.count("are C's") == 8


@pytest.mark.slow
def test_detect_prints_and_draws(run_light, model_files, shared, tmp_path, assert_c_scores):
    arguments = "detect", *model_files, shared / "images/dog.png", "--dialect", "alexeyab"
    (record,) = json.loads(run_light(CLI_SCRIPT, *arguments, "--json", "--out", "drawn.png").stdout)
    assert_c_scores(detection["confidence"] for detection in record["objects"])
    assert (tmp_path / "drawn.png").exists()


@pytest.mark.slow
def test_detector_test_matches_c(run_light, model_files, shared, tmp_path, assert_c_scores):
    arguments = "coco.data", *model_files, shared / "images/dog.png", "-dont_show", "-out", "result.json"
    run_light(CLI_SCRIPT, "detector", "test", *arguments)
    assert_c_scores(record["confidence"] for record in json.loads((tmp_path / "result.json").read_text())[0]["objects"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "installed"),
    [
        ("classify {classifier} {shared}/images/dog.png", ()),
        ("classifier predict imagenet.data {classifier} {shared}/images/dog.png", ()),
        ("detect demo {image} --tile 128 --no-draw", ()),
        ("detect demo {video} --csv --out drawn.mp4", ("av",)),
        ("detector demo scenes/scenes.data {demo} {video} -dont_show -ext_output", ("av",)),
        ("detector map scenes/scenes.data {demo}", ()),
        ("detector recall scenes/scenes.data {demo}", ()),
        ("detector valid scenes/scenes.data {demo}", ()),
        ("detect {root}/tests/export/yolov3-0.2.0.onnx {image} --json --no-draw --thresh 0.01", ()),
    ],
    ids=lambda value: value.split(" {")[0] if isinstance(value, str) else "",
)
def test_a_command_gives_the_output_of_the_full_installation(
    run_light, cli, root, shared, get_model_files, demo_image, demo_video, tmp_path, command, installed
):
    cfg, weights = get_model_files("tiny-darknet-imagenet")
    (tmp_path / "imagenet.data").write_text(f"classes=1000\nnames={cfg.with_suffix('.names')}\ntop=5")
    assert cli("scenes", "scenes", "--count", "10").status == 0
    paths = {"classifier": f"{cfg} {weights}", "demo": f"{root}/weights/demo.cfg {root}/weights/demo.weights"}
    arguments = command.format(root=root, shared=shared, image=demo_image, video=demo_video, **paths).split()

    def collect_output(stdout):
        lines = [line for line in stdout.splitlines() if not re.search("FPS|seconds", line)]
        return lines + [path.read_text() for path in sorted(tmp_path.glob("results/*"))]

    actual = collect_output(run_light(CLI_SCRIPT, *arguments, installed=installed).stdout)
    assert any(actual) and actual == collect_output(cli(*arguments).out)


@pytest.mark.slow
def test_bench_times_the_compiled_kernels(run_light):
    result = json.loads(run_light(CLI_SCRIPT, "bench", "yolov3-tiny", "--size", 96, "--runs", 1, "--json").stdout)
    assert result["engine"].startswith("compiled") and result["stages_ms"]["network"] > 0


@pytest.mark.slow
def test_the_opencv_drop_in_matches_opencv_4(run_light, root, tmp_path):
    script = """
import runpy, numpy as np, darknet_py as dn
np.savez("actual.npz", **runpy.run_path(sys.argv[1])["run_recipe"](dn, *sys.argv[2:]))
"""
    demo_files = [root / f"weights/demo.{suffix}" for suffix in ("cfg", "weights", "jpg")]
    run_light(script, root / "tests/compat/opencv4/recipe.py", *demo_files, 192, 160)
    with np.load(tmp_path / "actual.npz") as actual, np.load(root / "tests/compat/opencv4/demo.npz") as expected:
        for key in "rows", "first", "detected":
            np.testing.assert_allclose(actual[key], expected[key], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_darknet_drop_in_matches_c(run_light, model_files, shared, assert_c_scores):
    script = """
from darknet_py import darknet
network, names, _ = darknet.load_network(sys.argv[1], "coco.data", sys.argv[2])
image = darknet.load_image(sys.argv[3], 0, 0)
for _ in range(2):  # from bytes, then from floats
    print(*(float(score) / 100 for _, score, _ in darknet.detect_image(network, names, image, 0.25)))
    assert image.data and darknet.predict_image(network, image).size
"""
    from_bytes, from_floats = run_light(script, *model_files, shared / "images/dog.png").stdout.splitlines()
    assert_c_scores(map(float, from_bytes.split()))
    assert_c_scores(map(float, from_floats.split()))


@pytest.mark.slow
def test_non_ascii_names_are_drawn_as_class_ids_with_a_warning(run_light, demo_image, tmp_path):
    (tmp_path / "my.names").write_text("круг\nb\nc\nd\n", "utf-8")
    stderr = run_light(CLI_SCRIPT, "detect", "demo", demo_image, "--names", "my.names").stderr
    assert stderr.count("pip install matplotlib") == 1 and (tmp_path / "predictions.jpg").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "package"),
    [
        ("detector train scenes/scenes.data {cfg}", "torch"),
        ("export demo --out demo.onnx", "torch"),
        ("compare demo", "cffi"),
        ("detect demo {image} --device cuda", "torch"),
        ("bench {root}/tests/cases/xnor.cfg", "torch"),  # it has no kernel
        ("detect demo {video}", "av"),
        ("detector map scenes/scenes.data demo --metric coco", "pycocotools"),
        ("detector map scenes/scenes.data demo --report report.html", "jinja2"),
        ("detector map scenes/scenes.data demo --pictures plots", "matplotlib"),
    ],
)
def test_a_command_names_its_missing_package(run_light, cli, root, demo_image, demo_video, command, package):
    assert cli("scenes", "scenes", "--count", "10").status == 0
    arguments = command.format(root=root, cfg=root / "weights/demo.cfg", image=demo_image, video=demo_video).split()
    stderr = run_light(CLI_SCRIPT, *arguments, expected_status=2).stderr
    (line,) = [line for line in stderr.splitlines() if not line.startswith("Running on")]
    assert line == f"error: this feature needs {package}, which is not installed; run: pip install {package}"


@pytest.mark.slow
def test_python_features_name_their_missing_package(run_light, cli, demo_image, demo_video):
    assert cli("scenes", "scenes", "--count", "10").status == 0
    package_by_expression = {
        "dn.train": "torch",
        "dn.compare": "cffi",
        "dn.export_onnx": "torch",
        "dn.Dataset": "torch",
        "dn.load('demo', device='cuda')": "torch",
        "dn.convert(image, 'yolov3', 'out.weights')": "torch",
        "model.network": "torch",
        "model.predict(None)": "torch",
        "model.features(image, 0)": "torch",
        "model.loss(None, None)": "torch",
        "list(dn.detect_sources(model, [video]))": "av",
        "dn.evaluate(model, 'scenes/scenes.data', 'coco')": "pycocotools",
    }
    script = """
import darknet_py as dn
model, image, video = dn.load("demo"), *sys.argv[1:3]
for expression in sys.argv[3:]:
    try:
        eval(expression)
    except dn.DarknetError as error:
        print(isinstance(error, ImportError), error.hint)
"""
    lines = run_light(script, demo_image, demo_video, *package_by_expression).stdout.splitlines()
    assert lines == [f"True run: pip install {package}" for package in package_by_expression.values()]
