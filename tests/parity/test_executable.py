"""`compare --darknet`, with Debian's executable and with wrapper scripts that simulate other builds."""

import json
import shutil
import sys

import cv2
import numpy as np
import pytest
from limits import assert_parity

from darknet_py import DarknetError, compare, evaluate, load
from darknet_py.comparison import compare_executable as executable_comparison
from darknet_py.comparison.executable import DarknetExecutable
from darknet_py.data.synthetic import write_scenes

# What a GPU build of each fork prints, by their sources.
ALEXEYAB_FP16 = " 0 : compute_capability = 750, cudnn_half = 1, GPU: Tesla T4 \nTotal BFLOPS 0.1"
HANK_GPU = 'Darknet V5 "Moonlit" \x1b[1;37mv5.1-0\x1b[0m\n0: compute_capability=610, cudnn_half=0, GPU=GTX 1080'
# Only weights can be rounded from outside, so they lose 2 bits more than fp16 takes from every value.
ROUND = "bits = values.view('u4'); bits[:] = (bits + 0x4000) & 0xFFFF8000"
CHANGES = {
    "weights": "values[-200:] *= 1.5",
    "anchors": "cfg = re.sub('anchors.*', lambda line: line[0].replace('4', '7'), cfg)",
    "activation": "cfg = cfg.replace('leaky', 'relu', 1)",
}


@pytest.fixture
def write_wrapper(debian, tmp_path):
    """Return a factory of scripts that print a banner, run `change` on `values` and `cfg`, and exec Debian's."""

    def write(banner="", change=""):
        script = tmp_path / "my darknet"
        script.write_text(f"""#!{sys.executable}
import os, pathlib, re, sys
print({banner!r}, flush=True)
if "model.cfg" in sys.argv:
    import numpy
    values, cfg = numpy.memmap("model.weights", "f4", offset=20), pathlib.Path("model.cfg").read_text()
    {change}
    values.flush()
    pathlib.Path("model.cfg").write_text(cfg)
os.execvp("darknet", sys.argv)
""")
        script.chmod(0o755)
        return script

    return write


@pytest.fixture(scope="module")
def data_file(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("my set é"), 30, size=(200, 150))


def test_an_image_gives_the_objects_of_c(cli, executable, demo_image, tmp_path):
    status, out, _ = cli("compare", "demo", "--darknet", executable, "--image", demo_image)
    verdict = out.splitlines()[-1]
    assert (status, verdict.startswith("SAME as C Darknet")) == (0, True)
    assert "JPEG" in verdict
    assert all(name in out for name in ("circle", "square", "triangle", "star"))
    assert not list(tmp_path.iterdir())


def test_a_data_file_gives_both_maps(executable, data_file, monkeypatch):
    monkeypatch.setattr(executable_comparison, "_MAX_STAGED_BYTES", 300_000)  # so that C is started twice
    report = assert_parity(compare("demo", image=data_file, darknet=executable))
    assert len({pair.image for pair in report.results}) == 6
    assert report.maps.c == pytest.approx(report.maps.actual, abs=1e-6)
    assert report.maps.c == pytest.approx(evaluate(load("demo"), data_file).value, abs=0.03)  # by another protocol
    assert report.maps.c > 0.5
    assert f"{report.maps.c:.3%}" in str(report)
    json.dumps(report.to_dict(), allow_nan=False)


@pytest.mark.slow
def test_directory_may_hold_any_names_formats_and_heights(executable, demo_image, tmp_path):
    image = cv2.imread(str(demo_image))
    (tmp_path / "sub").mkdir()
    for name, size in {"a b.v1.jpg": (300, 200), "a b.v2.webp": (90, 200), "sub/é.tif": (200, 401)}.items():
        (tmp_path / name).write_bytes(cv2.imencode(name[name.rindex(".") :], cv2.resize(image, size))[1])
    report = assert_parity(compare("demo", image=tmp_path, darknet=executable))
    assert len({pair.image for pair in report.results}) == 3


@pytest.mark.slow
def test_last_row_resize_bug_is_avoided_unless_uncorrected(executable, demo_image):
    height = next(h for h in range(200, 400) if np.float32(191) * (np.float32(h - 1) / np.float32(191)) < h - 1)
    image = cv2.resize(cv2.imread(str(demo_image))[:400], (height, height))
    assert "blackens" in assert_parity(compare("demo", image=image, darknet=executable)).corrections[-1].bug
    uncorrected = compare("demo", image=image, darknet=executable, corrected=False)
    assert (uncorrected.ok, uncorrected.corrections) == (False, [])


@pytest.mark.slow
def test_a_grey_network_with_seeded_weights(executable, tmp_path):
    convolution = "[convolutional] size=3 pad=1 stride=2 activation=linear"
    cfg_text = f"[net] width=32 height=32 channels=1 {convolution} filters=6 [yolo] classes=1 mask=0 anchors=9,9"
    (tmp_path / "grey.cfg").write_text("\n".join(cfg_text.split()))
    assert assert_parity(compare(tmp_path / "grey.cfg", darknet=executable)).results


@pytest.mark.parametrize("banner", ["", pytest.param(ALEXEYAB_FP16, marks=pytest.mark.slow)], ids=["fp32", "fp16"])
@pytest.mark.parametrize("change", CHANGES)
def test_weights_or_cfg_changed_only_for_c_fail(change, banner, cli, write_wrapper, data_file):
    status, out, _ = cli("compare", "demo", "--darknet", write_wrapper(banner, CHANGES[change]), "--data", data_file)
    assert (status, out.splitlines()[-1].startswith("DIFFERENT")) == (1, True)
    assert "<- differs" in out


def test_unknown_training_key_does_not_mask_a_difference(write_wrapper, root, demo_image, tmp_path):
    cfg, text = tmp_path / "project.cfg", (root / "weights/demo.cfg").read_text()
    cfg.write_text(text.replace("[net]", "[net]\nletter_box=1").replace("[yolo]", "[yolo]\niou_loss=ciou"))
    report = compare(cfg, root / "weights/demo.weights", demo_image, darknet=write_wrapper("", CHANGES["weights"]))
    assert report.ignored == ["iou_loss"]
    assert report.verdict.startswith("DIFFERENT")


@pytest.mark.parametrize(
    ("banner", "build", "allowance"),
    [(ALEXEYAB_FP16, "(alexeyab, GPU, fp16)", "this build's fp16"), (HANK_GPU, "(hank-ai, GPU)", "TF32")],
    ids=["alexeyab", "hank-ai"],
)
def test_rounding_is_allowed_for_in_a_gpu_build(banner, build, allowance, write_wrapper, data_file):
    report = compare("demo", image=data_file, darknet=write_wrapper(banner, ROUND))
    assert report.ok, str(report)
    assert report.metadata["darknet"].endswith(build)
    assert allowance in report.verdict


def test_rounding_is_not_allowed_for_in_a_cpu_build(write_wrapper, data_file):
    assert not compare("demo", image=data_file, darknet=write_wrapper("", ROUND)).ok


def test_the_probe_finds_what_debians_source_says(debian, tmp_path):
    build = DarknetExecutable("darknet", tmp_path).probe_build(letter_box=False)
    assert (build.fork, build.gpu, build.exact_batch_norm) == ("pjreddie", False, False)
    assert (build.fitting, build.min_score, build.nms) == ("letterbox", 0.005, 0.45)


def test_a_fitting_that_the_program_lacks_is_not_verified(cli, debian, demo_image):
    status, out, _ = cli("compare", "demo", "--darknet", "darknet", "--image", demo_image, "--dialect", "alexeyab")
    assert status == 2
    assert out.splitlines()[-1].startswith("NOT VERIFIED: `detect` would stretch images")


@pytest.mark.slow
def test_no_objects_verify_nothing(debian, demo_image):
    report = compare("demo", image=demo_image, darknet="darknet", thresh=1)
    assert (report.ok, report.verdict.startswith("NOT VERIFIED: there is no object")) == (False, True)


def test_a_known_bug_of_the_build_is_named(write_wrapper, tmp_path):
    convolution = "[convolutional] filters=6 size=3 pad=1 stride=2 activation=linear"
    cfg_text = f"[net] width=32 height=32 channels=3 {convolution} [maxpool] size=5 stride=1 [yolo] classes=1"
    (tmp_path / "spp.cfg").write_text("\n".join(cfg_text.split()))
    report = compare(tmp_path / "spp.cfg", darknet=write_wrapper(" Used AVX ", "values *= 1.5"))
    assert "with AVX, the [maxpool] on line 11 is wrong" in report.unverified_reason


@pytest.mark.slow
@pytest.mark.parametrize(("name", "bug"), [("region-tree", "softmax of its tree"), ("detection", "in the letterbox")])
def test_debians_own_bugs_are_named(name, bug, debian, root):
    image = np.random.default_rng(0).integers(256, size=(30, 60, 3), dtype=np.uint8)
    cfg = root / f"tests/cases/{name}.cfg"
    assert bug in compare(cfg, image=image, darknet="darknet", fitting="letterbox", thresh=0).unverified_reason


@pytest.mark.slow
def test_a_set_without_labels_is_compared_without_a_map(debian, demo_image, tmp_path, caplog):
    shutil.copy(demo_image, tmp_path / "a.jpg")
    (tmp_path / "valid.txt").write_text("a.jpg")
    (tmp_path / "my.data").write_text("valid=valid.txt")
    assert assert_parity(compare("demo", image=tmp_path / "my.data", darknet="darknet")).maps is None
    assert "there is no mAP" in caplog.text


@pytest.mark.slow
def test_what_cannot_be_compared_is_explained(write_wrapper, root, demo_image, tmp_path):
    (tmp_path / "empty").mkdir()
    for arguments, message in (
        ({"darknet": tmp_path / "missing"}, "no such program"),
        ({"darknet": demo_image}, "is not a program"),
        ({"darknet": "true"}, "exited with status 0; name the `darknet` program"),
        ({"darknet": write_wrapper("", "sys.exit('CUDA Error: out of memory')")}, "status 1 .*out of memory"),
        ({"darknet": "darknet", "train": True}, "cannot go with --lib or --train"),
        ({"darknet": "darknet", "image": tmp_path / "empty"}, "has no images"),
        ({"darknet": "darknet", "cfg": root / "tests/cases/classifier.cfg"}, "gives no boxes"),
        ({"image": tmp_path}, "holds many images.*--darknet"),
    ):
        with pytest.raises(DarknetError, match=message):
            compare(**{"cfg": "demo"} | arguments)


def test_header_that_c_misreads_is_not_repaired(debian, root, demo_image, tmp_path):
    header = np.array([0, 0, 0, 64, 0], "<i4").tobytes()
    (tmp_path / "port.weights").write_bytes(header + (root / "weights/demo.weights").read_bytes()[20:])
    assert not compare(root / "weights/demo.cfg", tmp_path / "port.weights", demo_image, darknet="darknet").ok
