"""The commands that time a model."""

import json
import re

import pytest

from darknet_py.backends.llvm import target


@pytest.mark.parametrize("has_native_kernels", [True, False])
def test_bench_accounts_for_every_stage_and_convolution(cli, root, monkeypatch, has_native_kernels):
    if not has_native_kernels:
        monkeypatch.setattr(target, "detect_host", lambda: None)
    cfg = root / "tests/cases/yolov3.cfg"
    report = json.loads(cli("bench", cfg, "--runs", 2, "--json").out)
    assert list(report["stages_ms"]) == ["decode", "resize", "network", "boxes"]
    assert sum(row["flops"] for row in report["layers"]) == json.loads(cli("info", cfg, "--json").out)["flops"]
    assert all(row["ms"] > 0 for row in report["layers"])


def test_bench_prints_a_table_for_a_classifier_with_weights(cli, write_random_model):
    result = cli("bench", *write_random_model("classifier"), "--runs", 1)
    assert result.status == 0 and "images a second" in result.out and "boxes" not in result.out


def test_bench_names_a_missing_image(cli):
    result = cli("bench", "demo", "--image", "absent.jpg")
    assert result.status == 2 and "absent.jpg" in result.err


def test_speed_prints_darknets_lines(cli, root):
    out = cli("speed", root / "tests/cases/yolov3.cfg", 3).out
    seconds_per_pass, passes_per_second = map(
        float,
        re.fullmatch(r"(?s)3 evals, .* Seconds\n.*Speed: (.*) sec/eval\nSpeed: (.*) Hz\n", out).groups(),
    )
    assert seconds_per_pass == pytest.approx(1 / passes_per_second, abs=1e-6)  # the last digit printed
