"""Darknet's flags: their position, the dialect that they select, and the handling of unused ones."""

from itertools import permutations
from pathlib import Path

import pytest

from darknet_py.cli import COMMANDS, create_command, split_command_name
from darknet_py.cli.arguments import resolve_device
from darknet_py.cli.flags import REFUSED_COMMANDS, normalize_darknet_argv

DARKNET_COMMANDS = [name for name in COMMANDS if name.split()[0] in ("detect", "classify", "detector", "classifier")]


# The flags that each fork's executable reads: switches, and then flags that take a value.
FORK_FLAGS = {
    "pjreddie": ("-nogpu -clear -fullscreen", "-i -gpus -thresh -hier -out -prefix -c -s -t -w -h -fps -avg"),
    "alexeyab": (
        "-dont_show -benchmark -benchmark_layers -show -letter_box -map -show_imgs -dontdraw_bbox -ext_output "
        "-save_labels -topk -dontuse_opencv -cuda_debug_sync",
        "-mAP_epochs -mjpeg_port -avgframes -json_port -http_post_host -time_limit_sec -out_filename -iou_thresh "
        "-json_file_output -num_of_clusters -width -height -points -chart",
    ),
    "hank-ai": (
        "--dont-show --noshow --verbose --show-details --trace --colour --color --nocolour --nocolor --fuse "
        "--dontfuse --nofuse --heatmaps --heatmap --random --fp16 --fp32 --boxes --noboxes --int8",
        "--threshold --nms-thresh --camera --num-of-clusters --save-weights --skip-classes --log "
        "--load-threads --batch",
    ),
}


def parse_command_line(command_line):
    return create_command(*split_command_name(command_line.split(" "))).parse_arguments()


def build_command_line(command, flags):
    return f"{command} {'a.data' if 'anchors' in command else 'a.data a.cfg a.weights'} {flags}".strip()


@pytest.mark.parametrize("command", DARKNET_COMMANDS)
def test_a_forks_flag_selects_it_in_every_command(command):
    assert parse_command_line(build_command_line(command, "")).dialect is None
    for flag in ("-dont_show", "-ext_output", "-mjpeg_port 8090", "--dont-show", "-noshow"):
        assert parse_command_line(build_command_line(command, flag)).dialect == "alexeyab"
    assert parse_command_line(build_command_line(command, "-dont_show --dialect pjreddie")).dialect == "pjreddie"


@pytest.mark.parametrize("fork", FORK_FLAGS)
@pytest.mark.parametrize("command", DARKNET_COMMANDS)
def test_every_flag_of_c_is_accepted_and_consumes_its_value(command, fork):
    switches, value_flags = (flags.split() for flags in FORK_FLAGS[fork])
    if (command, fork) == ("detector demo", "alexeyab"):
        value_flags.remove("-http_post_host")
    flags = " ".join([*(f"{flag} 1" for flag in value_flags), *switches])
    args = parse_command_line(f"{command} {flags} a.data a.cfg")
    assert ([args.data, args.cfg] if "data" in args else [args.cfg, *args.sources]) == ["a.data", "a.cfg"]


def test_demo_refuses_http_post_host(cli):
    assert (
        "-http_post_host is not supported" in cli(*build_command_line("detector demo", "-http_post_host 1").split()).err
    )


def test_normalize_darknet_argv_keeps_only_the_declared_flags():
    argv = ["a.cfg", "--dont-show", "-s", "2", "--out", "x", "--threshold=0.3", "--", "-s"]
    normalized = normalize_darknet_argv(argv, {"-dont_show", "-thresh", "--out", "-out"})
    assert normalized.argv == ["a.cfg", "-dont_show", "--out", "x", "-thresh=0.3", "--", "-s"]
    assert normalized.ignored_flags == ["-s"]


@pytest.mark.parametrize("switch", ["-clear 1", "-clear 0", "-map 1 -clear", "-clear true", "-show_imgs 1 -clear"])
def test_a_surplus_value_after_a_switch_is_ignored_as_in_c(switch, caplog):
    args = parse_command_line(f"detector train a.data a.cfg a.weights {switch} -dont_show")
    assert (args.weights, args.clear) == ("a.weights", True)
    assert "takes no value" in caplog.text


def test_a_number_after_a_switch_still_fills_a_positional():
    assert parse_command_line("partial a.cfg a.weights out -nogpu 15").layers == 15
    assert parse_command_line("detector demo a.data a.cfg a.weights -dont_show 1").source == "1"
    assert parse_command_line("detector demo a.data a.cfg a.weights in.mp4 -dont_show 1").source == "in.mp4"


@pytest.mark.parametrize("surplus", ["-dont_show b.jpg", "--size 608 352"])
def test_other_surplus_arguments_are_errors(cli, surplus):
    assert "unrecognized arguments" in cli(*build_command_line("detector test", f"a.jpg {surplus}").split()).err


def test_flags_may_come_before_the_command():
    args = parse_command_line("detector -gpus 0 -verbose -map -dont_show train a.data a.cfg")
    assert (args.data, args.cfg, args.weights, args.map) == ("a.data", "a.cfg", None, True)
    args = parse_command_line("-i 0 --size 64 detector -thresh 0.3 test a.data a.cfg -ext_output a.weights test\r")
    assert (args.thresh, args.size, args.source) == (0.3, (64, 64), "test")
    assert parse_command_line("detector calcanchors a.data --numofclusters 6").num_of_clusters == 6


@pytest.mark.parametrize("command", ["test", "demo", "map", "valid", "recall", "train"])
def test_the_three_files_may_come_in_any_order(command):
    for files in permutations(["a.data", "a.cfg", "a.conv.74"]):
        args = parse_command_line(f"detector {command} {' '.join(files)}")
        assert (args.data, args.cfg, args.weights) == ("a.data", "a.cfg", "a.conv.74")


def test_files_with_ambiguous_suffixes_keep_their_order():
    args = parse_command_line("detector map data.cfg a.cfg a.data")
    assert (args.data, args.cfg, args.weights) == ("data.cfg", "a.cfg", "a.data")


def test_unused_flag_logs_a_warning(caplog):
    assert (
        parse_command_line("detector demo a.data a.cfg a.weights -s 2 -h 720 -benchmark_layers in.mp4").source
        == "in.mp4"
    )
    assert [record.message.split()[0] for record in caplog.records] == ["-s", "-h", "-benchmark_layers"]


@pytest.mark.parametrize("flag", ["-dont_sho", "-tresh", "-save", "-i0", "-hiier", "-mjpeg_port"])
def test_a_misspelt_or_unfinished_flag_is_an_error(cli, flag):
    status, _, err = cli("detector", "test", "a.data", "a.cfg", "a.weights", flag)
    assert status == 2 and flag in err


@pytest.mark.parametrize(
    ("flags", "device_count", "device", "gpus", "warns"),
    [
        ("", 0, "auto", None, False),
        ("-i 0", 0, "auto", None, True),
        ("-gpus 0,1", 0, "auto", None, True),
        ("-i -1", 2, "cpu", None, False),
        ("-i 1 -nogpu", 2, "cpu", None, False),
        ("-i 1", 2, "cuda:1", [1], False),
        ("-gpus 1,0", 2, "cuda:1", [1, 0], False),
    ],
)
def test_gpu_index_is_used_if_it_exists(monkeypatch, caplog, flags, device_count, device, gpus, warns):
    monkeypatch.setattr("darknet_py.backends.gpu_count", lambda: device_count)
    resolve_device(args := parse_command_line(build_command_line("detector train", flags)))
    assert (args.device, args.gpus, "there is no GPU" in caplog.text) == (device, gpus, warns)


def test_the_first_line_names_the_device_and_how_images_are_fitted(cli, demo_image):
    first = cli("detect", "demo", demo_image, "--no-draw", "--device", "cpu", "-letter_box").err.splitlines()[0]
    assert first == "Running on the CPU: 192 x 192, letterbox, dialect alexeyab (-letter_box is that fork's flag)"


def test_log_appends_standard_output_and_overwrites_nothing(cli):
    for _ in range(2):
        assert cli("-log", "output.log", "ops", "demo")[:2] == (0, "")
    assert Path("output.log").read_text().count("Floating Point Operations") == 4
    Path("train.txt").write_text("a.jpg\n")
    assert "it is not a log" in cli("ops", "demo", "-log", "train.txt").err


def test_the_manual_lists_every_command_that_is_refused(cli, root):
    manual = (root / "docs/migrating.md").read_text()
    for name, reason in REFUSED_COMMANDS.items():
        assert f"`{name}`" in manual and reason in cli(*name.split(), "a.cfg").err
