"""Files stored by earlier versions open whole. Never regenerate one: a new format gets a new file."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import kimectl
from kimectl.base.dtypes import DType
from kimectl.plan.file import read_plan
from kimectl.plan.model import Versions
from kimectl.plan.wire import DTYPE_CODES, SMALL_FORM
from kimectl.tensorio.safetensors import read_tensors

GOLDEN = Path(__file__).parents[1] / "golden"


def test_a_plan_of_format_1_keeps_its_key_and_its_results(tmp_path):
    plan, tensors = read_plan(GOLDEN / "format-1.kime"), read_tensors(GOLDEN / "format-1.safetensors")
    assert plan.key == "9c9ecd058808a33c41901c482560f1a16ceca3f341b1be9e9cb4981115bfb1fb"
    plan.save(tmp_path / "again.kime")
    assert read_plan(tmp_path / "again.kime").programs == plan.programs
    np.testing.assert_array_equal(kimectl.load(plan, "cpu")(x=tensors["x"]), tensors["y"])


def test_a_quantised_plan_of_format_1_keeps_its_results_and_its_codes(tmp_path):
    path, source = GOLDEN / "format-1-quantized.kime", GOLDEN / "format-1-quantized.safetensors"
    tensors, plan = read_tensors(source), kimectl.load(path, "cpu")
    np.testing.assert_array_equal(plan(x=tensors["x"]), tensors["y"])
    plan.refit(source)
    plan.save(tmp_path / "again.kime")
    for name, values in read_plan(path).values.items():
        assert read_plan(tmp_path / "again.kime").values[name].sha256 == values.sha256


def test_a_plan_with_folds_keeps_its_key_and_its_results(tmp_path):
    plan = read_plan(GOLDEN / "format-1-folds.kime")
    tensors = read_tensors(GOLDEN / "format-1-folds.safetensors")
    assert plan.key == "a09f55a9ef1b1d7adfbd880a38901165d9ed7b18a633a5484abbb6e909394025"
    plan.save(tmp_path / "again.kime")
    assert len(read_plan(tmp_path / "again.kime").programs[0].folds) == 2
    np.testing.assert_array_equal(kimectl.load(plan, "cpu")(x=tensors["x"]), tensors["y"])


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("format-2", "632d09bb2d3769ee0c8ec4117eaafd95509a615f3fa37d31e67e250d7d0cd3aa"),
        ("format-2-views", "69b1c42a9a7a099a3e1c0dc7198c55b12e78e75e2f4da400a441023eb6cc6a1d"),
        ("format-2-versions", "c8a997ff66b3d0d472a68ef3d6ae25d41a2377e5a8ec2ef8fe82114241464288"),
        ("format-2-lossless", "0ebc305bd17b0db0a5e9c64044bdb22448654d86ec7390b3033b55732df35122"),
    ],
)
def test_a_plan_of_format_2_keeps_its_key_and_its_results(tmp_path, name, key):
    plan, tensors = read_plan(GOLDEN / f"{name}.kime"), read_tensors(GOLDEN / f"{name}.safetensors")
    assert plan.key == key
    assert plan.assets == ({"labels.json": b'["no", "yes"]'} if name == "format-2" else {})
    plan.save(tmp_path / "again.kime")
    assert read_plan(tmp_path / "again.kime").programs == plan.programs
    out = {each.name: np.zeros_like(tensors[each.name]) for each in plan.outputs}
    kimectl.load(plan, "cpu")({each.name: tensors[each.name] for each in plan.inputs}, out=out)
    for output, values in out.items():
        np.testing.assert_array_equal(values, tensors[output])


def test_a_plan_with_state_keeps_its_key_and_its_results(tmp_path):
    plan, tensors = (
        read_plan(GOLDEN / "format-2-state.kime"),
        read_tensors(GOLDEN / "format-2-state.safetensors"),
    )
    plan.save(tmp_path / "again.kime")
    assert {plan.key, read_plan(tmp_path / "again.kime").key} == {
        "bd2aa312f0c0e7d7629896f2a3554f49fdc12707099ae2bc2ea3fa5a9dd040c4"
    }
    assert ([each.name for each in plan.state], plan.state_dims) == (["cache", "calls"], {"pages": 6})
    loaded = kimectl.load(plan, "cpu", state={"pages": 9})
    for calls in (1, 2):
        y = loaded({each.name: tensors[each.name] for each in plan.inputs})
        np.testing.assert_array_equal(y, calls * tensors["y"])


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.kime")), ids=lambda path: path.stem)
def test_a_saved_file_states_its_key(tmp_path, path):
    plan = read_plan(path)
    for strip in (False, True):
        plan.save(tmp_path / "again.kime", strip=strip)
        with safe_open(tmp_path / "again.kime", "numpy") as file:
            assert file.metadata()["kimectl_key"] == plan.key == read_plan(tmp_path / "again.kime").key


def test_versions_are_those_of_the_file_or_unknown(tmp_path, cli):
    assert read_plan(GOLDEN / "format-2-versions.kime").versions == Versions("0.1.0", "13.0.88")
    read_plan(GOLDEN / "format-1.kime").save(tmp_path / "again.kime")
    assert json.loads(cli("inspect", "again.kime", "--json").stdout)["versions"] is None
    assert "compiled by unknown versions" in cli("inspect", GOLDEN / "format-2.kime").stdout


def test_inspect_gives_a_files_own_format(cli):
    for version in (1, 2):
        summary = json.loads(cli("inspect", GOLDEN / f"format-{version}.kime", "--json").stdout)
        assert (summary["format"], summary["device_sizes"]) == (version, version == 2)


def test_the_codes_that_stored_cubins_hold_never_change():
    released = ["f64", "f32", "f16", "bf16", "fp8_e4m3", "fp8_e5m2", "i8", "u8", "i32", "i64", "bool"]
    assert [DTYPE_CODES[DType(name)] for name in released] == list(range(11))
    assert len({*DTYPE_CODES.values(), SMALL_FORM}) == len(DType) + 1
