"""Resolution of a model's dialect and fitting."""

import pytest

from darknet_py import DarknetError, load
from darknet_py.cfg.resolve import get_portable_letter_box
from darknet_py.graph import parse_cfg
from darknet_py.weights.init import generate_random_weights
from darknet_py.weights.io import WeightsHeader, read_header, write_weights


def make_cfg_text(net="", conv="", head="[yolo]\nclasses=1"):
    return f"[net]\nwidth=8\nheight=8\nchannels=3\n{net}\n[conv]\nfilters=6\n{conv}\n{head}"


@pytest.mark.parametrize(
    ("text", "options", "dialect", "fitting"),
    [
        (make_cfg_text(), {}, "pjreddie", "letterbox"),
        (make_cfg_text(), {"version": (0, 2, 5)}, "alexeyab", "stretch"),
        (make_cfg_text(), {"version": (0, 2, 5), "dialect": "pjreddie"}, "pjreddie", "letterbox"),
        (make_cfg_text(conv="activation=mish"), {"version": (0, 2, 0)}, "alexeyab", "stretch"),
        (make_cfg_text(head="[yolo]\nclasses=1\nscale_x_y=1.1"), {}, "alexeyab", "stretch"),
        (make_cfg_text(head="[route]\nlayers=-1,-1\ngroups=2\n[yolo]\nclasses=1"), {}, "alexeyab", "stretch"),
        (make_cfg_text(conv="groups=1"), {}, "pjreddie", "letterbox"),
        (make_cfg_text("letter_box=1"), {}, "alexeyab", "letterbox"),
        (make_cfg_text("letter_box=0"), {"dialect": "pjreddie"}, "pjreddie", "stretch"),
        (make_cfg_text("letter_box=0"), {"version": (0, 2, 1)}, "alexeyab", "stretch"),
        (make_cfg_text("letter_box=1"), {"fitting": "stretch"}, "alexeyab", "stretch"),
        (make_cfg_text(), {"version": (0, 2, 6)}, "alexeyab", "letterbox"),
        (make_cfg_text(head="[softmax]"), {}, "pjreddie", "letterbox"),
        (make_cfg_text("letter_box=1", head="[softmax]"), {}, "alexeyab", "crop"),
    ],
)
def test_precedence_is_argument_then_cfg_then_header(text, options, dialect, fitting):
    graph = parse_cfg(text, **options).resized(16, 16)
    assert (graph.dialect.name, graph.fitting) == (dialect, fitting)


def test_a_detector_cannot_be_cropped():
    with pytest.raises(DarknetError, match=r"choose from letterbox, stretch$"):
        parse_cfg(make_cfg_text(), fitting="crop")


@pytest.mark.parametrize(("net", "dialect"), [("", "alexeyab"), ("flip=0", None)])
def test_weights_trained_in_a_letterbox_keep_it(net, dialect, tmp_path):
    trained = parse_cfg(make_cfg_text())
    write_weights(
        tmp_path / "a.weights", trained, generate_random_weights(trained, 0), WeightsHeader(trained.trained_version)
    )
    (tmp_path / "a.cfg").write_text(make_cfg_text(net))
    model = load(tmp_path / "a.cfg", tmp_path / "a.weights", dialect=dialect)
    assert (model.graph.dialect.name, model.fitting) == ("alexeyab", "letterbox")
    model.save_weights(tmp_path / "b.weights")
    assert parse_cfg(make_cfg_text(net), version=read_header(tmp_path / "b.weights").version).fitting == "letterbox"


def test_standard_header_is_written_when_cfg_determines_fitting():
    assert (
        parse_cfg(make_cfg_text("letter_box=1")).trained_version
        == parse_cfg(make_cfg_text("flip=0")).trained_version
        == (0, 2, 5)
    )


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (make_cfg_text(), 1),
        (make_cfg_text("flip=0\nletter_box=0"), 1),
        (make_cfg_text("mosaic=1"), 0),
        (make_cfg_text(conv="activation=mish"), 0),
        (make_cfg_text("letter_box=1", "activation=mish"), 1),
        (make_cfg_text(head="[softmax]"), None),
    ],
)
def test_the_letter_box_on_which_the_forks_agree(text, value):
    assert get_portable_letter_box(parse_cfg(text).sections) == value
