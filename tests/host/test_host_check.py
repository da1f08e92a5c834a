"""How far a deep plan's output may drift, and `run --expect`."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kimectl
from kimectl.base.dtypes import DType
from kimectl.ir.evaluation import round_to, run_definitions
from kimectl.spec.check import check_spec
from kimectl.tensorio.values import whole
from kimectl.verify.host_check import HostCheck
from kimectl.verify.once import random_inputs
from kimectl.verify.tolerance import compare_arrays, line_tolerance
from tests.deep_specs import MUTATIONS, deep_document
from tests.host.codeless_plans import codeless


@pytest.fixture(scope="module")
def deep():
    plan = codeless(deep_document())
    return plan, random_inputs(plan, {})


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_lines_tolerance_sees_a_mutation_at_any_depth(deep, mutation):
    (plan, inputs), (name, wrong) = deep, MUTATIONS[mutation]
    tensors = inputs | {each.name: whole(each, plan.values[each.name]) for each in plan.weights}
    right, mutated = (check_spec(each, "deep") for each in (deep_document(), deep_document(**{name: wrong})))
    value, other = (dict(run_definitions(each.lines, tensors, None))[name] for each in (right, mutated))
    allowed = line_tolerance(right.graph.behind([name])[-1])
    assert compare_arrays(other, value, allowed).error > 4 * allowed


def test_a_fused_line_may_be_as_far_off_as_the_roundings_before_it_explain():
    weights = {"w": [256, 256]}
    ops = {"h": "3 * linear(x, w)", "y": "exp(h)"}
    plan = codeless({"dtype": "bf16", "inputs": {"x": [256, 256]}, "weights": weights, "ops": ops})
    inputs = random_inputs(plan, {})
    h = 3 * inputs["x"].astype(np.float64) @ whole(plan.weights[0], plan.values["w"]).astype(np.float64).T
    # As from a kernel whose sums differ in their last bits, so that some roundings of h fall the other way.
    flipped = round_to(np.exp(round_to(h * (1 + 1e-4), DType.BF16).astype(np.float64)), DType.BF16)
    check = HostCheck(plan, inputs)
    assert check.compare("y", flipped).fault == ""
    assert check.compare("y", flipped, known={"h"}).fault
    assert check.compare("y", round_to(np.exp(1.03 * h), DType.BF16)).fault


def test_the_drift_allows_for_other_roundings_and_little_more(deep):
    plan, inputs = deep
    outputs = {"x32": kimectl.load(plan, "cpu")(inputs)}
    with kimectl.load(codeless(deep_document() | {"dtype": "f32"}), "cpu") as exact:
        exact.refit({each.name: whole(each, plan.values[each.name]) for each in plan.weights})
        unrounded = exact(x0=inputs["x0"].astype(np.float32))
    check = HostCheck(plan, inputs)
    assert check.expect(outputs, {"x32": unrounded}).fault == ""
    assert "'x32' is wrong" in check.expect(outputs, {"x32": 1.3 * unrounded}).fault


@pytest.fixture
def gated(tmp_path):
    """A plan with SiLU in a folder with its inputs. It gives the block's value with any activation."""
    ops = {"h": "silu(linear(x, g)) * linear(x, u)", "y": "linear(h, d)"}
    weights = {name: [64, 64] for name in "gud"}
    plan = codeless(
        {"dtype": "f16", "dims": {"t": [16]}, "inputs": {"x": ["t", 64]}, "weights": weights, "ops": ops}
    )
    plan.save(tmp_path / "p.kime")
    x = random_inputs(plan, {})["x"].reshape(2, 8, 64)
    save_file({"x": x}, tmp_path / "in.safetensors")
    g, u, d = (whole(each, plan.values[each.name]).astype(np.float32).T for each in plan.weights)
    return lambda activation: (activation(x @ g) * (x @ u)) @ d


def silu(x):
    return x / (1 + np.exp(-x))


def expecting(cli, tmp_path, tensors, *more):
    save_file(tensors, tmp_path / "out.safetensors")
    return cli(
        "run", "p.kime", "--device", "cpu", "--inputs", "in.safetensors", "--expect", "out.safetensors", *more
    )


@pytest.mark.parametrize("name", ["y", "last_hidden_state"])
def test_outputs_from_elsewhere_agree_with_the_right_spec(cli, tmp_path, gated, name):
    done = expecting(cli, tmp_path, {name: gated(silu)})
    assert done.returncode == 0 and "y agreed with out.safetensors" in done.stdout


def test_outputs_from_elsewhere_show_a_wrong_activation(cli, tmp_path, gated):
    tensors = {"y": gated(lambda x: silu(1.702 * x) / 1.702)}
    done = expecting(cli, tmp_path, tensors, "-o", "ours.safetensors")
    assert done.returncode == 1 and "beside out.safetensors: 'y' is wrong" in done.stderr
    assert not (tmp_path / "ours.safetensors").exists()
    assert expecting(cli, tmp_path, tensors, "--tolerance", "0.5").returncode == 0


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        (lambda y: {"y": y * np.nan}, 1, "not finite"),
        (lambda y: {"y": y[0]}, 2, "has shape [8, 64], but the plan gave [2, 8, 64]"),
        (lambda y: {"y": y, "z": y}, 2, "no output or line 'z'"),
        (lambda y: {}, 2, "holds no tensor"),
    ],
)
def test_expected_outputs_that_prove_nothing_are_refused(cli, tmp_path, gated, change, status, message):
    done = expecting(cli, tmp_path, change(gated(silu)))
    assert done.returncode == status and message in done.stderr


def test_expect_needs_the_inputs(cli, gated):
    assert "needs --inputs" in cli("run", "p.kime", "--expect", "in.safetensors").stderr


def test_run_replaces_its_own_outputs_but_no_checkpoint(cli, tmp_path, gated):
    for _ in range(2):
        assert cli("run", "p.kime", "--device", "cpu", "-o", "out.safetensors").returncode == 0
    save_file({"y": np.ones(2), "fc.weight": np.ones(2)}, tmp_path / "model.safetensors")
    (tmp_path / "notes").write_text("kept")
    for name in ("model.safetensors", "notes"):
        done = cli("run", "p.kime", "--device", "cpu", "-o", name)
        assert done.returncode == 2 and f"cannot write {name}" in done.stderr
    assert "fc.weight" in load_file(tmp_path / "model.safetensors")
    assert (tmp_path / "notes").read_text() == "kept"
