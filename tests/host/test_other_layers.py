"""A refit that takes another layer than the one the plan was compiled for."""

from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import kimectl
from kimectl import InputError
from kimectl.checkpoints.refit import refit as refitted
from kimectl.cli.app import app
from kimectl.plan.file import read_plan
from kimectl.spec.load import load_spec
from kimectl.tensorio.safetensors import write_tensors
from tests.host.sample_plans import plan_of

SPEC = """
dtype: f32
dims: {layer: 0, width: 2}
inputs: {x: [width]}
weights:
  w: {shape: [width], from: "layers.{layer}.norm.weight"}
  b: {shape: [width], from: "layers.{layer}.shift.bias"}
ops: {y: x * w + b}
"""
# With x = 1, layer n gives 11 n.
TENSORS = {f"layers.{n}.norm.weight": np.full(2, 10 * n, np.float32) for n in range(4)}
TENSORS |= {f"layers.{n}.shift.bias": np.full(2, n, np.float32) for n in range(4)}


@pytest.fixture(autouse=True)
def compiled(tmp_path, monkeypatch, write_spec):
    monkeypatch.chdir(tmp_path)
    write_tensors("model.safetensors", TENSORS)

    def save(text=SPEC):
        plan_of(load_spec(write_spec(text))).save("a.kime")

    save()
    return save


def refit(line):
    assert CliRunner().invoke(app, ["refit", *line.split()], catch_exceptions=False).exit_code == 0


def result(plan):
    return (kimectl.load(plan, "cpu") if isinstance(plan, str) else plan)(x=np.ones(2, np.float32))[0]


def test_a_dim_that_is_set_stays_set_and_is_no_part_of_the_key():
    refit("a.kime --weights model.safetensors --set layer=3 -o b.kime")
    assert result("b.kime") == 33
    refit("b.kime --weights model.safetensors")
    assert result("b.kime") == 33
    assert read_plan("b.kime").key == read_plan("a.kime").key
    with pytest.raises(InputError, match="lacks 2 of 2"):
        refit("a.kime --weights b.kime")


def test_a_prefix_holds_for_one_refit():
    refit("a.kime --weights model.safetensors --prefix layers.2.")
    assert result("a.kime") == 22
    refit("a.kime --weights model.safetensors")
    assert result("a.kime") == 0


@pytest.mark.parametrize("source", ["model.safetensors", TENSORS])
def test_a_loaded_plan_takes_each_layer(source):
    plan = kimectl.load("a.kime", "cpu")
    for layer in (2, np.int64(1)):
        plan.refit(source, dims={"layer": layer})
        assert result(plan) == 11 * layer
    with pytest.raises(InputError, match="lacks 2 of 2"):
        plan.refit(source, dims={"layer": 4})
    plan.save("b.kime")
    assert (result("b.kime"), read_plan("b.kime").weights[0].source) == (11, "layers.1.norm.weight")


def test_a_partial_refit_does_not_leave_half_of_another_layer():
    refit("a.kime --weights model.safetensors")
    write_tensors("part.safetensors", {"layers.1.norm.weight": TENSORS["layers.1.norm.weight"]})
    with pytest.raises(InputError, match="'b' would keep the values of"):
        refit("a.kime --weights part.safetensors --partial --set layer=1")
    with pytest.raises(InputError, match="'b' would keep the values of"):
        kimectl.load("a.kime", "cpu").refit("part.safetensors", partial=True, dims={"layer": 1})


@pytest.mark.parametrize(
    ("text", "dims", "message"),
    [
        (SPEC, {"lyer": 1}, "no dim 'lyer'; did you mean 'layer'"),
        (SPEC, {"width": 1}, "which the input 'x' uses"),
        (SPEC, {"layer": -1}, "whole number"),
        (SPEC, {"layer": [1, 2]}, "whole number"),
        (SPEC.replace("+ b}", "+ b / (layer + 1)}"), {"layer": 1}, "which the line 'y' uses"),
        (SPEC.replace("width: 2", "width: layer + 2"), {"layer": 1}, "which the dim 'width' uses"),
        (SPEC.replace("{layer}", "0"), {"layer": 1}, "would change nothing"),
    ],
)
def test_only_a_dim_that_just_chooses_tensors_can_be_set(compiled, text, dims, message):
    compiled(text)
    with pytest.raises(InputError, match=message):
        kimectl.load("a.kime", "cpu").refit(TENSORS, dims=dims)


def test_a_format_1_plan_refuses_where_another_dim_may_have_followed(write_spec):
    def stored(text):
        """As format 1 held it: with numbers for all its dims."""
        plan = plan_of(load_spec(write_spec(text.replace("width: 2", "width: 2, next: 1"))))
        return replace(plan, dims_as_written=False)

    naming, computing = (
        stored(SPEC.replace("{layer}.shift", "{next}.shift")),
        stored(SPEC.replace("+ b", "+ next * b")),
    )
    with pytest.raises(InputError, match="whether 'next' is computed from 'layer'; set 'next' too"):
        refitted(naming, "model.safetensors", dims={"layer": 2})
    with pytest.raises(InputError, match="whether 'next' is computed from 'layer'; compile again"):
        refitted(computing, "model.safetensors", dims={"layer": 2})
    assert (
        result(kimectl.load(refitted(naming, "model.safetensors", dims={"layer": 2, "next": 3}), "cpu")) == 23
    )
    assert result(kimectl.load(refitted(stored(SPEC), "model.safetensors", dims={"layer": 2}), "cpu")) == 22
