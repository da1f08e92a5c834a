"""`run --line`, and inner lines in `--expect`."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from kimectl.verify.host_check import HostCall
from kimectl.verify.inner_lines import complete_lines
from tests.host.codeless_plans import codeless

X = np.linspace(-2, 2, 48, dtype=np.float32).reshape(2, 3, 8)
LINES = {"double": X * 2, "shifted": X * 2 + 1, "unused": X * 2 - 5, "y": np.maximum(X * 2 + 1, 0)}


@pytest.fixture
def plan():
    ops = {"double": "x * 2", "shifted": "double + 1", "unused": "double - 5", "y": "relu(shifted)"}
    return codeless({"dtype": "f32", "dims": {"t": [16]}, "inputs": {"x": ["t", 8]}, "ops": ops})


@pytest.fixture
def run(cli, tmp_path, plan):
    plan.save(tmp_path / "p.kime")
    save_file({"x": X}, tmp_path / "in.safetensors")
    return lambda *more: cli("run", "p.kime", "--device", "cpu", "--inputs", "in.safetensors", *more)


def test_lines_are_written_beside_the_outputs_with_the_inputs_leading_axes(run, tmp_path):
    done = run("--line", "unused", "--line", "double", "--line", "y", "-o", "out.safetensors")
    assert done.returncode == 0 and done.stdout.index("double") < done.stdout.index("unused")
    written = load_file(tmp_path / "out.safetensors")
    assert written.keys() == {"double", "unused", "y"}
    for name, array in written.items():
        np.testing.assert_array_equal(array, LINES[name], strict=True)
    assert run("-o", "out.safetensors").returncode == 0
    assert load_file(tmp_path / "out.safetensors").keys() == {"y"}


@pytest.mark.parametrize(("name", "message"), [("shifed", "did you mean 'shifted'"), ("x", "is an input")])
def test_a_name_that_is_no_line_is_refused(run, name, message):
    done = run("--line", name)
    assert done.returncode == 2 and message in done.stderr


@pytest.mark.parametrize("more", [(), ("--tolerance", "0.001")])
def test_expect_names_the_first_line_that_differs(run, tmp_path, more):
    save_file(LINES, tmp_path / "theirs.safetensors")
    done = run("--expect", "theirs.safetensors", *more)
    assert done.returncode == 0 and "double, shifted, unused, y agreed" in done.stdout
    save_file(
        LINES | {name: LINES[name] + 1 for name in ("y", "unused", "shifted")},
        tmp_path / "theirs.safetensors",
    )
    done = run("--expect", "theirs.safetensors", *more)
    assert done.returncode == 1 and "the first line that differs is 'shifted'" in done.stderr


def test_a_lone_expected_tensor_with_a_lines_name_is_that_line(run, tmp_path):
    save_file({"double": LINES["double"]}, tmp_path / "theirs.safetensors")
    assert "double agreed" in run("--expect", "theirs.safetensors").stdout


def test_a_line_that_is_not_stored_follows_from_those_that_are(plan):
    stored = {"double": np.full((6, 8), 7, np.float32)}
    values = complete_lines(HostCall(plan, {"x": X}), ["shifted", "double"], stored)
    assert {name: value.source for name, value in values.items()} == {
        "double": "device",
        "shifted": "reference",
    }
    np.testing.assert_array_equal(values["shifted"].array, np.full(X.shape, 8, np.float32), strict=True)
