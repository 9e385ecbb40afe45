"""The public names, flags and keys of released versions must keep existing. Additions are allowed.

`snapshot.json` holds what the collectors below returned for release 0.2.0. They use only public interfaces,
so `PYTHONPATH=RELEASE_CHECKOUT python tests/contract/test_contract.py` adds another release's entries.
"""

import contextlib
import csv
import importlib
import inspect
import io
import json
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import darknet_py as dn
from darknet_py.cli import main

SNAPSHOT_PATH = Path(__file__).with_name("snapshot.json")
PHOTO = str(Path(__file__).parents[2] / "weights/demo.jpg")
DATA = "scenes/scenes.data"
CFG_PREFIX = (
    "[net]\nwidth=32\nheight=32\nchannels=3\nbatch=2\nmax_batches=2\n[convolutional]\nsize=1\nactivation=linear\n"
)
COLLECTORS = {}


def register_collector(function):
    COLLECTORS[function.__name__.removeprefix("collect_")] = function
    return function


def run_command(command):
    """Return the standard output of a successful command."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            status = main([PHOTO if argument == "PHOTO" else argument for argument in command.split()])
        except SystemExit as exit_request:
            status = exit_request.code
    assert not status, command
    return output.getvalue()


def create_workspace():
    """Create the data sets, models and video that the collectors read, in the working directory."""
    import cv2

    run_command("scenes scenes --count 10 --size 96x64")
    run_command("scenes shapes --count 20 --size 32 --classification")
    Path("detector.cfg").write_text(CFG_PREFIX + "stride=8\nfilters=9\n[yolo]\nmask=0\nnum=1\nanchors=9,9\nclasses=4\n")
    Path("classifier.cfg").write_text(CFG_PREFIX + "filters=4\n[avgpool]\n[softmax]\n")
    for name in ("detector", "classifier"):
        dn.load(f"{name}.cfg", partial=True).save_weights(f"{name}.weights")
    image = cv2.imread(PHOTO)
    writer = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, image.shape[1::-1])
    for _ in range(2):
        writer.write(image)
    writer.release()
    state = torch.nn.Conv2d(3, 9, 1).state_dict(prefix="module_list.0.conv_0.")
    torch.save(state, "port.pt")


def list_key_paths(value, prefix):
    """Yield the path of each key in a JSON value, such as `prefix.objects[].name`."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"{prefix}.{key}"
            yield from list_key_paths(child, f"{prefix}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from list_key_paths(child, f"{prefix}[]")


def list_json_keys(*commands):
    for command in commands:
        yield from list_key_paths(json.loads(run_command(f"{command} --json")), f"{command}: ")


def list_columns(label, text):
    return [f"{label}: {index} {name}" for index, name in enumerate(next(csv.reader(io.StringIO(text))))]


def list_parameters(label, function):
    """Yield the function's name, each parameter's name, and the index of each positional parameter."""
    yield label
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name == "pixel_nms":  # never documented
            continue
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{label}({parameter.name})"
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"{label}({parameter.name} at {index})"


def list_members(label, instance, names):
    for name in names.split():
        if inspect.ismethod(member := getattr(instance, name, ...)):
            yield from list_parameters(f"{label}.{name}", member)
        elif member is not ...:
            yield f"{label}.{name}"


@register_collector
def collect_flags():
    for command in re.findall(r"^  (\w+(?: \w+)?)  ", run_command("--help"), re.MULTILINE):
        yield command
        for line in re.findall(r"^  (-.*?)(?:  |$)", run_command(f"{command} --help"), re.MULTILINE):
            yield from (f"{command} {flag}" for flag in re.findall(r"(?:^|, )(--?[\w-]+)", line))


@register_collector
def collect_functions():
    for name in dn.__all__:
        yield name
        if name not in ("Model", "Graph", "Detections", "read_cfg"):  # their constructors are internal
            yield from list_parameters(name, getattr(dn, name))
    for module_name, name in (("pictures", "save_pictures"), ("html_report", "save_report")):
        if callable(getattr(importlib.import_module(f"darknet_py.evaluation.{module_name}"), name, None)):
            yield f"evaluation.{module_name}.{name}"


@register_collector
def collect_replacements():
    darknet = importlib.import_module("darknet_py.darknet")
    for name, member in vars(darknet).items():
        if not name.startswith("_") and name not in ("Any", "SimpleNamespace", "detecting"):
            yield from list_parameters(f"darknet.{name}", member) if inspect.isfunction(member) else [f"darknet.{name}"]
    net = dn.readNetFromDarknet("detector.cfg", "detector.weights")
    for instance in (net, dn.DetectionModel(net), dn.ClassificationModel("classifier.weights", "classifier.cfg")):
        names = [name for name in dir(instance) if re.fullmatch("forward|detect|classify|predict|[a-z]+[A-Z].*", name)]
        yield from list_members(type(instance).__name__, instance, " ".join(names))


@register_collector
def collect_inference_members():
    model = dn.load("demo")
    graph = dn.read_cfg(path="detector.cfg", dialect=None)
    options = {"thresh": 0.25, "nms": 0.45, "classes": [0, 1, 2, 3], "agnostic": False, "hier": 0.5}
    options["fitting"] = "stretch"
    detections = model.detect(PHOTO, **options)
    model.detect_batch([PHOTO], **options)
    list(model.detect_stream([PHOTO], batch=1, **options))
    dn.detect_tiled(model, PHOTO, tile=320, classes=[0], agnostic=True)
    (result,) = dn.detect_sources(model, PHOTO, **options)
    model.postprocess(raws=model.predict(torch.zeros(1, 3, 64, 64)), thresh=0.25, nms=0.45, size=(64, 64))
    methods = "detect detect_batch detect_stream classify predict loss features save_weights"
    yield from list_members("Model", model, f"{methods} network graph names fitting device batch_size engine")
    yield from list_members("Engine", model.engine, "describe")
    yield from (
        name for name in list_members("Engine", model.engine, "compile") if "(" not in name or "(batch)" in name
    )
    yield from list_members("Result", result, "source frame found pixels time seconds")
    yield from list_members("Detection", next(iter(detections)), "name confidence xyxy")
    fields = "xyxy xywh confidence class_id names size tracker_id records to_supervision"
    yield from list_members("Detections", detections, fields)
    yield from list_key_paths(detections.records(), "Detections.records()")
    fields = "resized net classes parameters flops dialect heads detectors layers input"
    yield from list_members("Graph", graph, fields)
    yield from list_members("Graph.input", graph.input, "width height")
    yield from list_members("Graph.net", graph.net, "batch")
    yield from list_members("Graph.dialect", graph.dialect, "name")
    yield from list_members("Layer", graph.layers[1], "index shape inputs")
    yield from (name for name in list_members("Head", graph.heads[0], "decode") if "(" not in name)
    fields = "conv norm weights biases scales rolling_mean rolling_variance"
    yield from list_members("network.layers[0]", model.network.layers[0], fields)
    yield from list_members("DarknetError", dn.DarknetError("message"), "path line hint")
    yield from list_members("Dataset", dn.Dataset(DATA, graph), "names")
    assert callable(dn.Dataset(DATA, graph).collate)


@register_collector
def collect_report_members():
    model = dn.load("demo")
    options = {"split": "valid", "annotations": None, "fitting": None, "min_score": 0.005, "nms": 0.45}
    report = dn.evaluate(model, DATA, thresh=0.25, iou_thresh=0.5, points=11, **options)
    yield from list_members("voc", report, "value counts best classes as_dict")
    yield from list_members("voc.counts", report.counts, "recall")
    yield from list_members("voc.best", report.best, "thresh")
    yield from list_members("voc.classes[0]", report.classes[0], "name ap")
    yield from list_key_paths(dn.evaluate(model, DATA, metric="coco").figures, "coco.figures")
    classifier = dn.load("classifier.cfg", "classifier.weights")
    yield from list_members("top_k", dn.evaluate(classifier, "shapes/scenes.data", top=2), "value top_k")
    conversion = dn.convert("port.pt", "detector.cfg", "converted.weights")
    yield from list_members("Conversion", conversion, "changes differences cfg weights")


@register_collector
def collect_inference_json():
    yield from list_json_keys(
        "detect demo PHOTO --no-draw",
        "detect demo clip.avi --no-draw",
        "classify classifier.cfg classifier.weights PHOTO",
        "info demo",
        "download",
        "scenes more --count 5",
        "convert port.pt detector.cfg",
    )
    run_command(f"detector test {DATA} demo PHOTO -dont_show -out result.json")
    yield from list_key_paths(json.loads(Path("result.json").read_text()), "detector test -out: ")


@register_collector
def collect_bench_json():
    yield from list_json_keys("bench detector.cfg detector.weights --image PHOTO --runs 1")


@register_collector
def collect_evaluation_json():
    yield from list_json_keys(
        f"detector map {DATA} demo",
        f"detector map {DATA} demo --metric coco",
        f"detector valid {DATA} demo",
        f"detector recall {DATA} demo",
        f"detector calc_anchors {DATA} -num_of_clusters 2 -width 64 -height 64",
        "classifier valid shapes/scenes.data classifier.cfg classifier.weights",
    )


@register_collector
def collect_csv_headers():
    for command in ("detect demo PHOTO --no-draw --csv", "detect demo clip.avi --no-draw --csv"):
        yield from list_columns(command, run_command(command))
    run_command(f"detector map {DATA} demo --report labels.html")
    yield from list_columns("--report", Path("labels.csv").read_text(encoding="utf-8-sig"))


@register_collector
def collect_tracking():
    yield from list_json_keys("detect demo clip.avi --no-draw --track")
    yield from list_columns("--track --csv", run_command("detect demo clip.avi --no-draw --track --csv"))


@register_collector
def collect_results_list():
    run_command("detect demo PHOTO --out drawn")
    lines = Path("drawn/.darknet-py-results").read_text().split("\n")
    status = Path("drawn/demo.jpg").stat()
    if json.loads([line for line in lines if line][-1]) == ["demo.jpg", status.st_size, status.st_mtime_ns]:
        yield "[name, size, mtime_ns]"


@register_collector
def collect_project():
    yield from list_json_keys("init scenes --from demo --out first", "check first/first.data")
    yield from (f"file {path.name}" for path in Path("first").iterdir())
    for line in Path("first/first.sides").read_text().splitlines():
        split, path, digest, thumbnail = json.loads(line)
        if Path("first", path).is_file():
            yield f".sides: [{split}, path, {len(digest)} hex digits, {len(thumbnail)} base64 digits]"
    project = dn.init_project("scenes", "demo", "second")
    yield from list_members("Project", project, "data cfg weights command")
    yield from list_members("check_data", dn.check_data(project.data), "ok counts")


@register_collector
def collect_training():
    def interrupt(entry):
        entries.append(entry)
        if entry.iteration == 2:
            raise KeyboardInterrupt

    entries = []
    Path("adam.cfg").write_text(Path("detector.cfg").read_text().replace("max_batches=2", "max_batches=4\nadam=1"))
    with contextlib.suppress(KeyboardInterrupt):
        dn.train(DATA, "adam.cfg", backup="backup", evaluate=True, save_every=1, callback=interrupt)
    yield from list_members("LogEntry", entries[0], "iteration images loss average_loss parts rate seconds score")
    yield from list_key_paths(dict(entries[0].parts), "LogEntry.parts")
    yield from list_columns("log", Path("backup/adam_log.csv").read_text())
    with np.load(max(Path("backup").glob("*.state.npz"))) as state:
        yield from (f"state: {name}" for name in state)
        yield from list_key_paths(json.loads(str(state["facts"])), "state: facts")


@register_collector
def collect_export():
    import onnx

    yield from list_json_keys("export detector.cfg detector.weights --out plain.onnx")
    run_command("export detector.cfg detector.weights --nms --preprocess --out ready.onnx")
    for path in ("plain.onnx", "ready.onnx"):
        model = onnx.load(path)
        yield from (f"{path}: metadata {entry.key}" for entry in model.metadata_props)
        yield from (f"{path}: input {value.name}" for value in model.graph.input)
        yield from (f"{path}: output {index} {value.name}" for index, value in enumerate(model.graph.output))


@register_collector
def collect_comparison():
    yield from list_json_keys(
        "compare detector.cfg detector.weights --train",
        f"compare demo --image PHOTO --darknet {shutil.which('darknet')}",
    )
    report = dn.compare("detector.cfg", "detector.weights")
    yield from (
        name for name in list_members("report", report, "ok verdict divergence worst layers") if "(" not in name
    )
    yield from list_members("report.layers[0]", report.layers[0], "errors")


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("contract")
    with contextlib.chdir(directory):
        create_workspace()
    return directory


SLOW_SECTIONS = ("bench_json", "export", "comparison", "tracking", "training")


@pytest.mark.parametrize(
    "section", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_SECTIONS)) for name in COLLECTORS]
)
def test_released_names_still_exist(section, workspace, monkeypatch, request):
    if section == "comparison":
        request.getfixturevalue("debian")
    monkeypatch.chdir(workspace)
    expected = json.loads(SNAPSHOT_PATH.read_text())[section]
    assert expected
    assert sorted(set(expected) - set(COLLECTORS[section]())) == []


if __name__ == "__main__":
    snapshot = json.loads(SNAPSHOT_PATH.read_text()) if SNAPSHOT_PATH.exists() else {}
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        create_workspace()
        for section, collect in COLLECTORS.items():
            snapshot[section] = sorted({*snapshot.get(section, ()), *collect()})
    SNAPSHOT_PATH.write_text(json.dumps(snapshot, indent=0) + "\n")
