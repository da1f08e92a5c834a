"""Files stored by earlier versions open whole. Never regenerate one: a new format gets a new file."""

from pathlib import Path

import numpy as np

import kimectl
from kimectl.plan.file import read_plan
from kimectl.plan.safetensors import read_tensors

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
