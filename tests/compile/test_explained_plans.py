"""`inspect --graph` of a plan, whose launches may not be those that the passes give now."""

from dataclasses import replace

import pytest

import kimectl
from kimectl.base.files import PLANS
from kimectl.passes.explain import explain_program
from kimectl.plan.model import Buffer
from kimectl.spec.check import check_spec
from tests.fused_specs import FUSED


@pytest.mark.parametrize("spec", [FUSED["a decoder's block"].document, PLANS / "custom-rms-norm.yaml"])
def test_a_new_plan_is_current(spec):
    plan = kimectl.compile(spec, arch="sm_90a", lock=False)
    assert explain_program(check_spec(plan.spec, plan.name), plan.programs[0]).current


def test_a_plan_that_was_fused_otherwise_shows_its_own_launches(cli, tmp_path):
    document = {"dtype": "f32", "inputs": {"x": [8]}, "ops": {"a": "x * 2", "b": "a + 1", "y": "relu(b)"}}
    fused, apart = (kimectl.compile(document | {"outputs": names}) for names in (["y"], ["b", "y"]))
    (program,) = apart.programs
    (bucket,) = program.buckets
    held = replace(bucket, buffers=(Buffer("b", 0, 256, scratch=False),), arena_bytes=256)
    replace(fused, programs=(replace(program, buckets=(held,)),)).save(tmp_path / "old.kime")
    text = cli("inspect", "old.kime", "--graph").stdout
    assert "Another version" in text and "launch 1: b\n  fuses a\n" in text and "launch 2: y" in text
    assert "stored because" not in text
    assert "do not give the plan's launches" in cli("inspect", "old.kime", "--graph", "--passes").stdout
