"""Parsing of cfg text: encodings, formatting variants and errors."""

from dataclasses import fields

import pytest

from darknet_py import DarknetError, read_cfg
from darknet_py.graph import parse_cfg

CLEAN_CFG = """[net]
width=64
height=64
channels=3
max_batches=100
learning_rate=0.001
exposure=1.5

[convolutional]
filters=8
size=3
stride=2
pad=1
activation=leaky

[route]
layers=-1

[convolutional]
filters=21
activation=linear

[yolo]
mask=0,1,2
anchors=4,6,8,7,9,14
num=3
classes=2
"""


def edit_cfg(old, new):
    assert old in CLEAN_CFG
    return CLEAN_CFG.replace(old, new, 1)


EQUIVALENT_CFGS = {
    "crlf": CLEAN_CFG.replace("\n", "\r\n").encode(),
    "cr": CLEAN_CFG.replace("\n", "\r").encode(),
    "bom": CLEAN_CFG.encode("utf-8-sig"),
    "blanks": CLEAN_CFG.replace("=", " \t= ").replace(",", " , ").replace("\n", "  \n\t").encode(),
    "no-break spaces": CLEAN_CFG.replace("=", "\u00a0=\u00a0").encode(),
    "blanks inside words": edit_cfg("filters=21", "fil ters = 2 1").encode(),
    "no last newline": CLEAN_CFG.strip().encode(),
    "comment after a number": edit_cfg("filters=8", "filters=8 #16, or 32").encode(),
    "comment after a list": edit_cfg("mask=0,1,2", "mask=0,1,2 # was 3,4").encode(),
    "comment after a heading": edit_cfg("[route]", "[route] # back").encode(),
    "comment in another encoding": ("# 网络\n; Größe\n" + CLEAN_CFG).encode("gb18030"),
    "trailing comma in anchors": edit_cfg("9,14", "9,14,").encode(),
    "whole number with a point": edit_cfg("filters=8", "filters=8.0").encode(),
    "exponent in a float": edit_cfg("0.001", "1e-3").encode(),
    "empty value": edit_cfg("size=3", "size=3\ngroups=").encode(),
    "short names": CLEAN_CFG.replace("[convolutional]", "[conv]").replace("[net]", "[network]").encode(),
}


@pytest.mark.parametrize("content", EQUIVALENT_CFGS.values(), ids=EQUIVALENT_CFGS)
def test_variants_read_as_the_clean_file(content, tmp_path, caplog):
    (tmp_path / "a.cfg").write_bytes(content)
    assert read_cfg(tmp_path / "a.cfg") == parse_cfg(CLEAN_CFG)
    assert not caplog.text


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("exposure=1.5", "exposure=1.5y", "a.cfg:7: [net] reads exposure='1.5y' as 1.5"),
        ("0.001", "0.001,0.0005", "reads learning_rate='0.001,0.0005' as 0.001"),
        ("size=3", "size=3\nsize=5", "a.cfg:11: [convolutional] size is given again on line 12"),
        ("size=3", "size=3\nbatch_normalise=1", "'batch_normalise'; did you mean batch_normalize?"),
        ("size=3", "size=3\nStride=1", "did you mean stride?"),
        ("9,14", "9,14,20,20", "has 8 numbers in anchors, but num=3 takes 6"),
    ],
)
def test_input_that_c_ignores_logs_a_warning(old, new, warning, caplog):
    assert parse_cfg(edit_cfg(old, new), "a.cfg") == parse_cfg(CLEAN_CFG)
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("=leaky", "=leaky # note", "a.cfg:14: .*would use its fallback \\(relu\\), not leaky"),
        ("layers=-1", "layers=-1 #,-2", "a.cfg:17: .*lists 1, but C counts every comma and reads 2"),
        ("layers=-1", "layers=-1,", "a.cfg:17: .*reads 2"),
        ("filters=8", "filters=8.5", "read by C as 8;"),
        ("layers=-1", "layers=\u22121", "read by C as 0;"),
        ("size=3", "size 3", "a.cfg:11: .*has no ="),
        ("size=3", "size: 3", "a.cfg:11: .*has no ="),
        ("[route]", "route]", "a.cfg:16: .*is not a heading"),
        ("[route]", "[route", "a.cfg:16: .*is not a heading"),
        ("[route]", "[rout]", "a.cfg:16: unknown section 'rout'; did you mean route"),
        ("[route]", "[gru]", "a.cfg:16: \\[gru\\] is not supported"),
        ("=leaky", "=silu", "did you mean swish"),
        ("=leaky", "=Sigmoid", "did you mean logistic"),
        ("=leaky", "=leeky", "a.cfg:14: .*did you mean leaky"),
        ("classes=2", "classes=20", "a.cfg:20: .*needs 75 = 3 \\* \\(20 \\+ 5\\); set filters=75"),
        ("mask=0,1,2", "mask=1,2,3", "a.cfg:24: .*provides 0 to 2"),
        ("layers=-1", "layers=5", "a.cfg:17: .*can name 0 to 0"),
        ("layers=-1", "layers=-2", "does not come before it"),
        ("stride=2", "stride=0", "a.cfg:12: .*at least 1"),
        ("size=3", "size=3\ngroups=2", "groups=2 must divide"),
        ("size=3", "size=3\ncoordconv=1", "a.cfg:12: .*coordconv=1 is not supported"),
        ("width=64\n", "", "needs width"),
        ("[net]\n", "", "a.cfg:1: .*comes before any section"),
        ("[net]", "<!DOCTYPE html>\n[net]", "is a web page"),
        ("filters=8", "filters=2000000000", "past the limit"),
        ("width=64", "width=1000000", "at most 16,384"),
        ("size=3", "size=16001", "at most 128"),
        ("[route]", "[maxpool]\nsize=16384\n[route]", "at most 128"),
        ("[route]", "[connected]\noutput=200000\n[route]", "past the limit of 1,073,741,824 parameters"),
        ("[route]", "[upsample]\nstride=128\n" + "[empty]\n" * 40 + "[route]", "outputs past the limit"),
        ("num=3", "num=2000000000", "at most 1,000"),
    ],
)
def test_errors_name_the_line_and_the_fix(old, new, message):
    with pytest.raises(DarknetError, match=message):
        parse_cfg(edit_cfg(old, new), "a.cfg")


def test_utf16_is_named(tmp_path):
    (tmp_path / "a.cfg").write_text(CLEAN_CFG, "utf-16")
    with pytest.raises(DarknetError, match=r"UTF-16.*save it as UTF-8"):
        read_cfg(tmp_path / "a.cfg")


def test_limits_on_bytes_and_layers(tmp_path):
    (tmp_path / "a.cfg").write_text(CLEAN_CFG + "#" * (5 << 20))
    with pytest.raises(DarknetError, match="limit of 4 MB"):
        read_cfg(tmp_path / "a.cfg")
    with pytest.raises(DarknetError, match="10,004 layers"):
        parse_cfg(CLEAN_CFG + "[avg]\n" * 10_000)


def test_an_option_that_only_training_needs_stops_only_training():
    graph = parse_cfg(edit_cfg("width=64", "width=64\nadversarial_lr=0.05"), "a.cfg")
    with pytest.raises(DarknetError, match=r"a\.cfg:3: .*adversarial_lr=0.05 is not supported in training"):
        graph.check_trainable()
    parse_cfg(edit_cfg("width=64", "width=64\nadversarial_lr=0")).check_trainable()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_batches=100", "max_batches=1e4", "a.cfg:5: .*read by C as 1;"),
        ("max_batches=100", "max_batches=10,000", "read by C as 10;"),
        ("max_batches=100", "max_batches=10_000", "read by C as 10;"),
        ("0.001", "0,001", "a.cfg:6: .*read by C as 0;"),
        ("0.001", "nan", "read by C as 0;"),
        ("0.001", "1e999", "out of range"),
        ("0.001", "0.001\npolicy=cosine", "unknown policy"),
        ("0.001", "0.001\npolicy=steps # note", "has a comment"),
        ("0.001", "0.001\nsteps=80%,90x1", "read by C as 90"),
        ("0.001", "0.001\nsubdivisions=0", "at least 1"),
        ("max_batches=100", "max_batches: 100", "a.cfg:5: .*has no ="),
        ("size=3", "size=3\nstopbackward=-1", "a.cfg:12: .*at least 0"),
        ("size=3", "size=3\ndontsave=1", "dontsave=1 is not supported in training"),
        ("0.001", "0.001\ntrack=1", "track=1 is not supported in training"),
        ("num=3", "num=3\njitter=1.5", "at most 1"),
        ("num=3", "num=3\niou_loss=siou", "unknown iou_loss"),
        ("num=3", "num=3\nignore_thresh=0,7", "read by C as 0"),
        ("anchors=4,6", "anchors=0,3", "a width or height of 0"),
    ],
)
def test_invalid_training_key_blocks_only_training(old, new, message):
    graph = parse_cfg(edit_cfg(old, new), "a.cfg").resized(32, 32)
    with pytest.raises(DarknetError, match=message):
        graph.check_trainable()


def test_loss_option_keys_are_training_only(case):
    """Collect the keys from the layers' option classes, so that a new key is covered automatically."""
    graph = read_cfg(case)
    for layer, section in zip(graph.layers, graph.sections[1:]):
        options = [getattr(layer, name) for name in ("schedule", "sampling", "loss_options") if hasattr(layer, name)]
        keys = [field.name for option_set in options for field in fields(option_set)]
        assert keys and all(map(section.is_training_only, keys))


def test_unknown_nms_kind_falls_back_to_standard_nms(caplog):
    graph = parse_cfg(edit_cfg("num=3", "num=3\nnms_kind=greedy"))
    assert graph.detectors[0].nms_exponent is None and "did you mean greedynms?" in caplog.text
