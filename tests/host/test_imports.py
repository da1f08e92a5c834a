"""Imports run one way, and the quick paths stay light."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kimectl

PACKAGE = Path(kimectl.__file__).parent
# No row imports a row below it. The parts of one row may import each other.
ROWS = [
    "base",
    "tensorio",
    "ir ops",
    "spec",
    "nvrtc",
    "plan",
    "checkpoints",
    "importers",
    "families",
    "passes",
    "planner",
    "runtime",
    "sass",
    "verify",
    "measure",
    "tune build",
    "callables bench profile gate export models backend",
    "custom cli torch",
]
ROW_OF = {part: index for index, row in enumerate(ROWS) for part in row.split()}


def imports(path):
    """Each imported name in full, wherever in the file the import stands."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_of(part):
    return [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]


PARTS = sorted(
    {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    - {"__init__", "__main__"}
)


@pytest.mark.parametrize("part", PARTS)
def test_no_part_imports_a_row_below_its_own(part):
    assert part in ROW_OF, "give it a row"
    below = tuple(f"kimectl.{other}." for other, row in ROW_OF.items() if row > ROW_OF[part])
    assert not [
        f"{path}: {name}" for path in files_of(part) for name in imports(path) if f"{name}.".startswith(below)
    ]


def test_the_runtimes_core_knows_only_plans_and_the_driver():
    allowed = ("kimectl.base.", "kimectl.plan.", "kimectl.runtime.core.", "cuda.bindings.")
    assert not [
        f"{path}: {name}"
        for path in files_of("runtime/core")
        for name in imports(path)
        if name == "kimectl.base.dtypes.Array"
        or not (name.startswith(allowed) or name.partition(".")[0] in sys.stdlib_module_names)
    ]


def test_one_module_starts_python():
    starting = {
        str(path.relative_to(PACKAGE))
        for path in PACKAGE.rglob("*.py")
        if re.search(r"sys\.executable|ProcessPoolExecutor|multiprocessing\.get_context", path.read_text())
    }
    assert starting == {"base/processes.py"}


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
            {"typer", "rich", "yaml", "cuda.bindings.nvrtc", "kimectl.nvrtc", "scipy", "torch"},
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
