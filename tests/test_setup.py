"""The Makefile's choice of interpreter, and the rule that a skip fails CI."""

import os
import shutil
import subprocess
import sys

import pytest


def test_make_names_the_missing_interpreter(root, tmp_path):
    shutil.copy(root / "Makefile", tmp_path)
    (tmp_path / ".python-version").write_text("3.99\n")
    environment = {"PATH": os.environ["PATH"]}
    result = subprocess.run(["make", ".venv/bin/python"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert "python3.99 was not found" in result.stderr and "uv python install 3.99" in result.stderr


@pytest.mark.slow
def test_an_unexpected_skip_fails_under_require_oracles(root, tmp_path):
    shutil.copy(root / "tests/conftest.py", tmp_path)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('missing_package')")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\n"
        "def test_unexpected(): pytest.skip('needs anything')\n"
        "def test_recorded(): pytest.skip('needs DARKNET_LIB')\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "--continue-on-collection-errors"]
    environment = os.environ | {"REQUIRE_ORACLES": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 failed, 1 skipped, 1 error" in result.stdout
