"""The direction of imports, and what must stay quick to import."""

import ast
import graphlib
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest

import darknet_py


@pytest.fixture(scope="module")
def imports(root):
    """For each module, the others that it imports anywhere but under TYPE_CHECKING."""
    paths = {path.relative_to(root).with_suffix(""): path for path in (root / "darknet_py").rglob("*.py")}
    dependencies = {".".join(stem.parts).removesuffix(".__init__"): set() for stem in paths}
    for (stem, path), targets in zip(paths.items(), dependencies.values()):
        for node in find_runtime_imports(ast.parse(path.read_text("utf-8"))):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(stem.parent.parts))
            names = [f"{module}.{alias.name}" for alias in node.names]
            targets.update(name if name in dependencies else module for name in names)
    del dependencies["darknet_py"], dependencies["darknet_py.__main__"]
    return {module: targets & set(dependencies) for module, targets in dependencies.items()}


def find_runtime_imports(node):
    if isinstance(node, ast.ImportFrom):
        yield node
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from find_runtime_imports(child)


def test_there_are_no_circular_imports(imports):
    assert "darknet_py.graph" in imports["darknet_py.weights.io"]
    graphlib.TopologicalSorter(imports).prepare()


def test_imports_follow_the_documented_package_order(root, imports):
    page = (root / "docs/architecture.md").read_text("utf-8")
    order = re.findall(r"^\|[^|]*\| `(\w+)(?:/|\.py)` \|", page, re.MULTILINE)
    assert sorted(order) == sorted({module.split(".")[1] for module in imports})

    def get_rank(module):
        return order.index(module.split(".")[1])

    assert not [(name, target) for name in imports for target in imports[name] if get_rank(target) > get_rank(name)]


def test_info_and_help_load_no_heavy_library(root):
    script = f"""
import contextlib, sys
from darknet_py.cli import COMMANDS, main
assert main(["info", {str(root / "cfg/yolov3.cfg")!r}]) == 0
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
sys.exit(", ".join({{"torch", "cv2", "numba", "matplotlib"}} & set(sys.modules)) or None)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_public_names_resolve_and_no_module_hides_one(root):
    assert all(callable(getattr(darknet_py, name)) for name in darknet_py.__all__)
    assert not {path.stem for path in (root / "darknet_py").iterdir()} & set(darknet_py.__all__)
