"""cuBLASLt as a candidate, as far as that goes with no GPU."""

import json
import subprocess
import sys

import numpy as np
import pytest

import kimectl
from kimectl.base.sizes import evaluate, resolve
from kimectl.plan.file import read_plan
from kimectl.plan.launch import WORKSPACE, WORKSPACE_BYTES
from kimectl.planner.lock import Lock
from kimectl.spec.check import check_spec
from kimectl.tensorio.values import whole
from kimectl.tune.tuner import shortlist
from kimectl.verify.once import random_inputs
from kimectl.verify.tolerance import compare_arrays
from tests.library_plans import LAYER, PRODUCTS, draft_of, library_plan, product
from tests.tolerances import output_tolerance


def read_matrix(array, matrix, batch, dims):
    rows, columns, pitch, stride = resolve((matrix.rows, matrix.columns, matrix.pitch, matrix.stride), dims)
    assert (array.dtype, array.shape[-1]) == (matrix.dtype.numpy, columns)
    memory = np.pad(array.astype(float).reshape(-1, columns), ((0, 0), (0, pitch - columns))).ravel()
    index = np.ogrid[:batch, :rows, :columns]
    values = memory[index[0] * stride + index[1] * pitch + index[2]]
    return values.swapaxes(1, 2) if matrix.transposed else values


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_described_product_is_the_line(name):
    plan, dims = library_plan(PRODUCTS[name]), {"m": 5}
    *copies, step = plan.programs[0].buckets[0].steps
    tensors = random_inputs(plan, dims)
    wanted = kimectl.load(plan, "cpu")(tensors)
    tensors |= {each.name: whole(each, plan.values[each.name]) for each in plan.weights}
    tensors |= {name: tensors["x"] for copy in copies for name in copy.launch.buffers}

    described, (a, b, y, *bias) = step.launch.library.product, step.launch.buffers
    batch = evaluate(described.batch, dims)
    got = read_matrix(tensors[a], described.a, batch, dims) @ read_matrix(
        tensors[b], described.b, batch, dims
    )
    assert (y, described.bias, described.tf32) == ("y", bool(bias), name == "tf32")
    got = got + sum(tensors[each].astype(float) for each in bias)
    got = np.maximum(got, 0) if described.relu else got
    stored = read_matrix(wanted, described.y, batch, dims)
    assert compare_arrays(got, stored, output_tolerance(check_spec(plan.spec, name), "y")).fault == ""
    assert evaluate(step.launch.grid[0], {"m": 0}) == (name == "transposed")


@pytest.mark.parametrize(
    "changes",
    [
        {"cublaslt": False},
        {"batch_invariant": True},
        {"ops": {"y": "gelu(linear(x, w) + b)"}},
        {"ops": {"y": "linear(x, w) - b"}},
        {"ops": {"y": "relu(linear(x, w)) + b"}},
        {"ops": {"y": "linear(x, w) + linear(x, w)"}},
        {"ops": {"y": "cast(linear(x, w), f16)"}},
        {"weights": {**LAYER, "b": {"shape": [72], "dtype": "f32"}}},
        product("matmul(p, q)", p=[8, "m"], q=["m", 8]),
    ],
    ids=str,
)
def test_it_is_no_candidate_unless_it_is_allowed_and_can_do_all(changes):
    selection = draft_of(PRODUCTS["bias"] | changes | {"dtype": "bf16"})
    assert not any(
        choice.family == "cublaslt" for site in selection.sites for choice in selection.ranked(site)
    )


def test_no_cost_model_chooses_it():
    selection = draft_of(PRODUCTS["plain"])
    selection.choose_by_model()
    (site,) = selection.sites
    assert selection.choices[site].family != "cublaslt"
    assert all(choice in shortlist(selection.ranked(site)) for choice in selection.library_choices(site))


def test_untuned_it_does_each_launch_that_it_can_do_whole(write_spec):
    def choices(ops, **options):
        warnings = []
        spec = write_spec(inputs={"x": [8, 64]}, weights={"w": [64, 64]}, ops=ops, **options)
        (bucket,) = kimectl.compile(spec, arch="sm_90a", warn=warnings.append).programs[0].buckets
        return [step.launch.library and (step.choice, step.tuned) for step in bucket.steps], warnings

    ops = {"h": "gelu(linear(x, w))", "y": "linear(h, w)"}
    assert choices(ops, cublaslt=True) == ([None, ("cublaslt rank=0", False)], [])
    assert choices(ops) == ([None, None], [])
    found, (warning,) = choices({"y": ops["h"]}, cublaslt=True)
    assert found == [None] and "no launch that the library can do whole" in warning


def test_a_lock_records_its_rank_and_inspect_shows_where_it_won(write_spec, tmp_path, cli):
    document = PRODUCTS["padded"] | {"cublaslt": True, "dims": {"m": [4, 70]}}
    selection, lock = draft_of(document), Lock(tmp_path / "spec.lock", must_exist=False)
    site = selection.chains[1][-1]
    choice = selection.library_choices(site)[2]
    selection.choose(site, choice, *selection.build([(site, choice)]))
    lock.record(selection, site, "a GPU")

    plan = kimectl.compile(write_spec(**document), arch="sm_90a", lock=lock.path, warn=lambda message: None)
    plan.save(tmp_path / "spec.kime")
    assert read_plan(tmp_path / "spec.kime").programs == plan.programs
    small, large = plan.programs[0].buckets
    assert large.steps[-1].launch.library.rank == 2
    copy, workspace = large.buffers
    assert (workspace.name, workspace.scratch, workspace.offset) == (WORKSPACE, True, copy.bytes)
    assert large.scratch_bytes == copy.bytes + WORKSPACE_BYTES > small.scratch_bytes

    summary = json.loads(cli("inspect", "spec.kime", "--json").stdout)
    assert summary["libraries"] == ["cuBLASLt"]
    assert summary["buckets"][1]["steps"][-1]["choice"] == "cublaslt rank=2"
    assert all(kernel["registers"] for kernel in summary["kernels"])
    assert "needs cuBLASLt at load, which does 2 of its 4 launches" in cli("inspect", "spec.kime").stdout
    assert "__global__" in cli("inspect", "spec.kime", "--source", "pointwise").stdout

    lock.path.write_text(lock.path.read_text().replace("rank=2", "rank=3"))
    assert cli("compile", "spec.yaml", "--locks", "--arch", "sm_90a", "-o", "new.kime").returncode == 0
    gated = cli("gate", "spec.kime", "new.kime", "--static")
    assert (gated.returncode, gated.stdout.count("same code")) == (0, 1), gated.stdout


def test_loading_the_runtime_does_not_open_the_library():
    script = "import kimectl.runtime.loading; assert 'cublas' not in open('/proc/self/maps').read()"
    subprocess.run([sys.executable, "-c", script], check=True)
