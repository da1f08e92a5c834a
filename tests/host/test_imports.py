"""Imports run one way, and the quick paths stay light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import kimectl

PACKAGE = Path(kimectl.__file__).parent
# What each part may import beside itself and the base, which is every top-level module not named here.
BELOW = {"ops": set(), "plan": set(), "compiler": set(), "spec": {"ops"}, "runtime": {"plan", "spec"}}
BELOW["families"] = {"ops", "spec", "plan", "compiler"}
BELOW["planner"] = {"families", *BELOW["families"]}
BELOW["loading"] = {"ops", "spec", "plan", "runtime"}
# These three are one layer: tuning is part of a build, and a benchmark builds what it measures.
BELOW |= dict.fromkeys(("bench", "building", "api"), frozenset({*BELOW, "bench", "building", "api"}))
BELOW |= dict.fromkeys(("gate", "torch", "custom"), frozenset(BELOW))
BELOW["cli"] = set(BELOW)


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name.split(".")[1] for name in names if name.startswith("kimectl."))


def test_imports_run_one_way():
    wrong = []
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if not part.startswith("__"):
            allowed = {part, *BELOW.get(part, ())}
            wrong += [f"{path}: {other}" for other in imported_parts(path) if other in BELOW.keys() - allowed]
    assert not wrong


def test_every_package_has_its_place():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= BELOW.keys()


def test_only_the_command_line_prints():
    printing = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Name) and node.id == "print"
    }
    assert printing == {"cli"}


@pytest.mark.parametrize(
    ("code", "wanted", "unwanted"),
    [
        ("from kimectl.cli import main; main()", "typer", {"numpy", "rich", "yaml", "cuda"}),
        (
            "import kimectl; kimectl.load",
            "kimectl.runtime.gpu_plan",
            {"typer", "rich", "yaml", "cuda.bindings.nvrtc", "kimectl.compiler", "scipy", "torch"},
        ),
    ],
    ids=["help", "load"],
)
def test_a_quick_path_imports_nothing_heavy(code, wanted, unwanted):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); {code}"
    done = subprocess.run(
        [sys.executable, "-c", script, "--help"],
        capture_output=True,
        text=True,
        cwd=PACKAGE.parent,
        check=True,
    )
    assert set(done.stderr.split()) & {wanted, *unwanted} == {wanted}
