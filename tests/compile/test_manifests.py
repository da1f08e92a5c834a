"""What newly compiled plans write in their files."""

import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import yaml

import kimectl
from kimectl.plan.file import read_plan
from kimectl.tensorio.safetensors import write_tensors
from kimectl.verify.once import with_random_weights
from tests.library_plans import PRODUCTS, library_plan
from tests.manifests import SCHEMA, VALIDATOR, key_of, manifest_of, metadata_of
from tests.sized_specs import ENCODER
from tests.state_cases import cached

ROOT = Path(__file__).parents[2]
SCALED = {"dtype": "f32", "inputs": {"x": [4]}, "weights": {"w": [4]}, "ops": {"y": "x * w"}}
SPECS = {
    "movers": yaml.safe_load(ENCODER),
    "state": cached(),
    "im2col and folds": {
        "dtype": "f16",
        "inputs": {"x": [2, 16, 16, 64]},
        "weights": {"w": [64, 64, 3, 3]} | {name: [64] for name in ("mean", "variance", "gamma", "beta")},
        "ops": {"y": "batch_norm(conv2d(x, w, padding=1), mean, variance, gamma, beta)"},
    },
    "quantised": {
        "dtype": "bf16",
        "inputs": {"x": [8, 256]},
        "weights": {"w": {"shape": [128, 256], "quantize": "int4", "from": "é.weight", "ignore": ["é.bias"]}},
        "ops": {"y": "linear(x, w)"},
    },
    "lossless": {
        "dtype": "bf16",
        "inputs": {"x": [8, 256]},
        "weights": {"w": {"shape": [128, 256], "quantize": "lossless"}},
        "ops": {"y": "linear(x, w)"},
    },
    "views and conditions": {
        "dtype": "f32",
        "dims": {"m": [64]},
        "inputs": {"x": ["m", 128]},
        "weights": {"w": {"shape": [64, 64], "transpose": True}},
        "ops": {"y": "linear(x[1:, 64:], w, precision=tf32)", "z": "softmax(x[:, 64:])"},
        "outputs": ["y", "z"],
    },
    "shared weights": SCALED
    | {"weights": {name: {"shape": [4], "from": "one"} for name in "vw"}, "ops": {"y": "x * w + v"}},
}


def plans():
    yield from (with_random_weights(kimectl.compile(each, arch="sm_90a")) for each in SPECS.values())
    yield from (library_plan(PRODUCTS[name]) for name in ("bias and relu", "tf32", "batched and transposed"))
    yield from (kimectl.compile(path, arch="sm_90a") for path in ROOT.glob("plans/custom-*.yaml"))
    plan = kimectl.compile(SCALED, arch="sm_80,sm_120")
    adapted = tuple(replace(each, adapted=True) for each in plan.weights)
    yield replace(plan, weights=adapted, assets={"labels.json": b"[]"})


def field_names(data):
    if isinstance(data, dict):
        return set(data).union(*(field_names(value) for name, value in data.items() if name != "spec"))
    return set().union(*map(field_names, data)) if isinstance(data, list) else set()


def test_manifests_that_use_every_field_fit_the_schema_and_state_their_keys(tmp_path):
    path, used = tmp_path / "plan.kime", set()
    for plan in plans():
        plan.save(path, strip=not plan.values)
        VALIDATOR.validate(manifest := manifest_of(path))
        assert metadata_of(path)["kimectl_key"] == key_of(path) == read_plan(path).key
        used |= field_names(manifest)
    records = (SCHEMA, *SCHEMA["$defs"].values())
    assert {name for each in records for name in each.get("properties", ())} - used == set()


@pytest.mark.parametrize("words", ["--strip", "--weights w.safetensors"])
def test_a_plan_keeps_the_versions_that_compiled_it(tmp_path, cli, words):
    plan = kimectl.compile(SCALED)
    assert (plan.versions.kimectl, plan.versions.nvrtc) == (kimectl.__version__, version("nvidia-cuda-nvrtc"))
    older = replace(plan, versions=replace(plan.versions, kimectl="0.0.1", nvrtc="13.0.1"))
    assert older.key == plan.key == replace(plan, versions=None).key
    write_tensors(tmp_path / "w.safetensors", {"w": np.ones(4, np.float32)})
    with kimectl.load(older, "cpu") as loaded:
        loaded.refit(tmp_path / "w.safetensors")
        loaded.save(tmp_path / "a.kime")
    assert cli("refit", "a.kime", *words.split()).returncode == 0
    summary = json.loads(cli("inspect", "a.kime", "--json").stdout)
    assert summary["versions"] == {"kimectl": "0.0.1", "nvrtc": "13.0.1"}
    assert "compiled by kimectl 0.0.1 with NVRTC 13.0.1\n" in cli("inspect", "a.kime").stdout
