"""Jobs over many files: resuming in one process, and sharding under torchrun."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import astuple
from itertools import islice
from pathlib import Path

import pytest

import darknet_py as dn
from darknet_py import backends
from darknet_py import cli as cli_module
from darknet_py.data.synthetic import write_scenes
from darknet_py.distributed import SINGLE_PROCESS
from darknet_py.evaluation import build_eval_set, score_as_job, score_model
from darknet_py.inference import batches
from darknet_py.job import CHUNK_SIZE

IMAGE_COUNT = 4 * CHUNK_SIZE + 5
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
# Runs the command. Each process sends SIGKILL to TARGET once it has stored a chunk.
KILL_SCRIPT = """
import os, signal, sys, time
from darknet_py import cli, job

def write_chunk_and_kill(*arguments, write_chunk=job._write_chunk, parent_id=os.getppid()):
    write_chunk(*arguments)
    if os.getppid() == parent_id:
        os.kill(TARGET, signal.SIGKILL)
    while os.getppid() == parent_id:
        time.sleep(0.01)

job._write_chunk = write_chunk_and_kill
sys.exit(cli.main())
"""


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("job") / "scenes", IMAGE_COUNT, size=(160, 120)).parent


@pytest.fixture(autouse=True)
def working_directory(scenes, tmp_path, monkeypatch):
    """A directory with `photos/`, and `all.data`, which lists them."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    shutil.copytree(scenes / "images", "photos")
    Path("all.txt").write_text("".join(f"{path}\n" for path in list_photos()))
    Path("all.data").write_text("classes = 4\nvalid = all.txt\n")
    shutil.rmtree(get_jobs_directory(), ignore_errors=True)


@pytest.fixture(scope="module")
def model():
    return dn.load("demo")


@pytest.fixture
def read_paths(monkeypatch):
    """The paths of the images that are decoded for the network."""
    paths, read_image = [], batches.read_image
    monkeypatch.setattr(batches, "read_image", lambda image: paths.append(image) or read_image(image))
    return paths


def list_photos():
    return sorted(map(str, Path("photos").glob("*.jpg")))


def get_jobs_directory():
    return Path(os.environ["XDG_CACHE_HOME"], "darknet-py/jobs")


def list_chunk_files():
    return sorted(get_jobs_directory().glob("*/[!.]*"))


def summarize_results(results):
    return [(str(result.source), result.frame, result.time, result.found.records()) for result in results]


def stop_after_two_chunks(model, **options):
    with closing(dn.detect_sources(model, "photos", resume=True, **options)) as results:
        assert len(list(islice(results, 2 * CHUNK_SIZE + 1))) == 2 * CHUNK_SIZE + 1
    assert len(list_chunk_files()) == 2


def read_tree(directory):
    paths = (path for path in Path(directory).rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def run_command(*argv, process_count=1, kill_target=None):
    Path("kill.py").write_text(KILL_SCRIPT.replace("TARGET", str(kill_target)))
    launcher = [*TORCHRUN, f"--nproc-per-node={process_count}"] if process_count > 1 else [sys.executable]
    program = ["kill.py"] if kill_target else ["-m", "darknet_py"]
    return subprocess.run([*launcher, *program, *argv], capture_output=True, text=True, timeout=120)


def test_a_stopped_job_runs_only_the_remaining_files(model, read_paths):
    expected = summarize_results(dn.detect_sources(model, "photos"))
    stop_after_two_chunks(model)
    read_paths.clear()
    assert summarize_results(dn.detect_sources(model, "photos", resume=True)) == expected
    assert sorted(read_paths) == list_photos()[2 * CHUNK_SIZE :]
    assert not list(get_jobs_directory().iterdir())


def test_a_job_of_one_chunk_stores_nothing(model):
    for _ in dn.detect_sources(model, list_photos()[:CHUNK_SIZE], resume=True):
        pass
    assert not get_jobs_directory().exists()


@pytest.mark.parametrize("change", ["thresh", "tile", "size", "names", "weights", "cfg", "cfg comment"])
def test_progress_of_another_model_or_other_options_is_not_reused(root, read_paths, change):
    for suffix in "cfg", "weights":
        shutil.copy(root / f"weights/demo.{suffix}", f"my.{suffix}")
    stop_after_two_chunks(dn.load("my.cfg", "my.weights"))
    if change == "weights":
        Path("my.weights").write_bytes(Path("my.weights").read_bytes()[:-4] + bytes(4))
    if change == "cfg":
        Path("my.cfg").write_text(Path("my.cfg").read_text().replace("leaky", "relu", 1))
    if change == "cfg comment":
        Path("my.cfg").write_text("# darknet_py: tile=150\n" + Path("my.cfg").read_text())
    model = dn.load("my.cfg", "my.weights", **{"size": {"size": 96}, "names": {"names": [*"abcd"]}}.get(change, {}))
    read_paths.clear()
    options = {"thresh": {"thresh": 0.5}, "tile": {"tile": 150}}.get(change, {})
    with closing(dn.detect_sources(model, "photos", resume=True, **options)) as results:
        next(results)
    assert list_photos()[0] in read_paths


def test_the_digested_text_of_a_graph_has_no_address_and_no_set(case):
    assert not re.search(r" at 0x|(, |\()\{|\.\.\.", ascii([*map(astuple, dn.read_cfg(case).layers)]))


@pytest.mark.parametrize("change", ["input", "label", "crop", "drawn image", "chunk"])
def test_a_chunk_runs_again_if_one_of_its_files_has_changed(model, read_paths, change):
    options, photos = {"labels": True, "crops": True}, list_photos()
    stop_after_two_chunks(model, out="actual", **options)
    stem = Path(photos[0]).stem
    if change == "input":  # as `cp -p` would, with the same size
        status, content = os.stat(photos[0]), Path(photos[0]).read_bytes()
        Path(photos[0]).write_bytes(content)
        os.utime(photos[0], ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "chunk":
        path = min(list_chunk_files(), key=os.path.getmtime)
        path.write_bytes(path.read_bytes()[:-1])
    else:
        pattern = {"label": f"labels/{stem}.txt", "crop": f"crops/*/{stem}-1.jpg", "drawn image": f"{stem}.jpg"}
        next(Path("actual").glob(pattern[change])).unlink()
    read_paths.clear()
    list(dn.detect_sources(model, "photos", "actual", resume=True, **options))
    assert sorted(read_paths) == photos[:CHUNK_SIZE] + photos[2 * CHUNK_SIZE :]
    dn.detect_sources(model, "photos", "expected", **options)
    assert read_tree("actual") == read_tree("expected")


def test_an_unreadable_file_is_reported_again_after_a_restart(model):
    Path(list_photos()[3]).write_text("text")
    with closing(dn.detect_sources(model, "photos", resume=True)) as results:
        list(islice(results, 2 * CHUNK_SIZE + 1))
    assert len(list_chunk_files()) == 1
    with pytest.raises(dn.DarknetError, match="1 of the inputs failed"):
        list(dn.detect_sources(model, "photos", resume=True))


def test_finished_videos_are_reused_with_their_tracker_ids(model, demo_video, read_paths):
    videos = [shutil.copy(demo_video, name) for name in ("a.avi", "b.avi")]
    expected = summarize_results(dn.detect_sources(model, videos, track=True))
    with closing(dn.detect_sources(model, videos, track=True, resume=True)) as results:
        list(islice(results, 13))
    read_paths.clear()
    assert summarize_results(dn.detect_sources(model, videos, track=True, resume=True)) == expected
    assert len(read_paths) == 12 and any(record["tracker_id"] for record in expected[5][3])


def test_a_job_finishes_without_a_writable_cache(model, caplog):
    get_jobs_directory().parent.mkdir(exist_ok=True)
    get_jobs_directory().touch()
    try:
        assert len(list(dn.detect_sources(model, "photos", resume=True))) == IMAGE_COUNT
    finally:
        get_jobs_directory().unlink()
    assert caplog.text.count("progress is not saved") == 1


def test_scoring_as_a_job_gives_the_same_report_without_retaining_detections(model):
    eval_set = build_eval_set(model.info, "all.data")
    expected, actual = score_model(model, eval_set), score_as_job(model, eval_set, SINGLE_PROCESS)
    assert actual.as_dict() == expected.as_dict() and expected.value > 0.5
    assert (len(expected.detections), len(actual.detections)) == (IMAGE_COUNT, 0)


def test_abandoned_progress_expires(model):
    for name, age_days in ("old", 31), ("recent", 29):
        (get_jobs_directory() / name).mkdir(parents=True)
        os.utime(get_jobs_directory() / name, (time.time() - age_days * 86400,) * 2)
    list(dn.detect_sources(model, "photos", resume=True))
    assert os.listdir(get_jobs_directory()) == ["recent"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("detect demo photos", True),
        ("detect demo all.txt", True),
        ("detector map all.data demo", True),
        ("detect demo photo.jpg", False),
        ("detect demo photos --show", False),
        ("detect demo 0 1", False),
        ("detect demo --json", False),
    ],
)
def test_several_gpus_start_processes_only_for_files(cli, monkeypatch, demo_image, command, expected):
    shutil.copy(demo_image, "photo.jpg")
    launches = []
    monkeypatch.setattr(backends, "gpu_count", lambda: 2)
    monkeypatch.setattr(cli_module, "launch_processes", lambda *arguments: launches.append(arguments) or 0)
    monkeypatch.setattr("darknet_py.cli.detect.DetectCommand.run", lambda *_: None)
    argv = [*command.split(), "-gpus", "0,1"]
    assert cli(*argv).status == 0
    assert launches == [(argv, 2)] * expected


@pytest.mark.parametrize("arguments", [["--json"], ["photos", "--show"]])
def test_work_that_cannot_be_sharded_is_refused_under_torchrun(cli, monkeypatch, arguments):
    monkeypatch.setenv("WORLD_SIZE", "2")
    result = cli("detect", "demo", *arguments)
    assert result.status == 2 and "needs one process, but WORLD_SIZE=2" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("kill_target", ["os.getpid()", "parent_id"], ids=["worker", "torchrun"])
def test_two_processes_detect_as_one_also_after_sigkill(demo_video, kill_target):
    shutil.copy(demo_video, "clip.avi")
    argv = ["detect", "demo", "photos", "clip.avi", "--json", "--labels", "--no-draw", "--out"]
    expected = run_command(*argv, "expected")
    assert len(json.loads(expected.stdout)) == IMAGE_COUNT + 12
    killed = run_command(*argv, "actual", process_count=2, kill_target=kill_target)
    assert killed.returncode and 1 <= len(list_chunk_files()) <= 3
    actual = run_command(*argv, "actual", process_count=2)
    assert (actual.returncode, actual.stdout) == (0, expected.stdout)
    assert "Resuming: " in actual.stderr and not list_chunk_files()
    assert read_tree("actual") == read_tree("expected")


@pytest.mark.slow
def test_two_processes_print_the_csv_of_one_and_count_unreadable_files():
    Path(list_photos()[CHUNK_SIZE]).write_text("text")  # on rank 1
    argv = ["detect", "demo", "photos", "--csv", "--no-draw"]
    expected, actual = run_command(*argv), run_command(*argv, process_count=2)
    assert actual.stdout == expected.stdout and actual.stdout.count("\n") > IMAGE_COUNT
    assert actual.returncode and actual.stderr.count("1 of the inputs failed") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "killed_process_count"),
    [("detector map all.data demo", 2), ("map demo --data {scenes} --split all --metric coco", 1)],
    ids=["voc", "coco"],
)
def test_two_processes_give_the_map_of_one_also_after_sigkill(scenes, command, killed_process_count):
    argv = [argument.format(scenes=scenes) for argument in command.split()] + ["--json"]
    expected = run_command(*argv)
    assert expected.returncode == 0 and json.loads(expected.stdout)["images"] == IMAGE_COUNT
    assert run_command(*argv, process_count=killed_process_count, kill_target="os.getpid()").returncode
    actual = run_command(*argv, process_count=2)
    assert (actual.returncode, actual.stdout) == (0, expected.stdout)
    assert "Resuming: " in actual.stderr and not list_chunk_files()
