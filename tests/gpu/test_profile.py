import json

import pytest

from kimectl.profile.counters import METRICS
from tests.gpu.doubling import doubling_plan

# Few rows and a long sum call for a split product, and many rows for large tiles.
BLOCK = """
name: block
dtype: bf16
dims: {tokens: [4, 512]}
inputs: {x: [tokens, 2048]}
weights: {gamma: [2048], w: [256, 2048]}
ops:
  n: rms_norm(x, gamma)
  h: linear(n, w)
  y: silu(h) * h
outputs: [h, y]
"""


def test_launches_add_up_to_the_call_and_fill_the_trace(cli, write_spec, tmp_path, gpu):
    done = cli("profile", write_spec(BLOCK), "--json", "p.json", "--trace", "t.json")
    assert done.returncode == 0, done.stdout + done.stderr
    cases = json.loads((tmp_path / "p.json").read_text())["cases"]
    assert [case["dims"] for case in cases] == [{"tokens": 4}, {"tokens": 512}]
    for case in cases:
        launches = case["launches"]
        assert [each["line"] for each in launches] == ["n", "h", "y"]
        assert [each["flops"] for each in launches] == [0, 2 * case["dims"]["tokens"] * 256 * 2048, 0]
        assert sum(each["microseconds"] for each in launches) == pytest.approx(case["microseconds"])
        for each in launches:
            assert each["microseconds"] >= 0 and 0 < each["occupancy"] <= 1
            assert 0 < each["multiprocessors"] <= gpu.multiprocessors and each["kernel"] in done.stdout
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert [event["args"]["line"] for event in events if event["ph"] == "X"] == ["n", "h", "y"] * 2


@pytest.mark.alone
def test_ncu_adds_counters_to_each_launch_of_each_bucket(cli, write_spec, tmp_path):
    done = cli("profile", write_spec(BLOCK), "--ncu", "--json", "p.json")
    assert (tmp_path / "p.json").exists(), done.stdout + done.stderr
    cases = json.loads((tmp_path / "p.json").read_text())["cases"]
    launches = [each for case in cases for each in case["launches"]]
    assert len(launches) == 6 and all(case["microseconds"] > 0 for case in cases)
    if done.returncode == 4 and "ERR_NVGPUCTRPERM" in done.stderr:
        pytest.skip("the driver does not permit reading counters")
    assert done.returncode == 0, done.stdout + done.stderr
    for each in launches:
        assert each["counters"].keys() == METRICS.keys() and each["counters"]["gpu__time_duration.sum"] > 0
    tensor = next(metric for metric in METRICS if "tensor" in metric)
    assert launches[4]["counters"][tensor] > launches[3]["counters"][tensor]


@pytest.mark.parametrize("tokens", [3, 301])
def test_generated_kernels_are_clean_under_memcheck(cli, compile_spec, tmp_path, tokens):
    compile_spec(BLOCK).save(tmp_path / "a.kime")
    done = cli("run", "a.kime", "--sanitize", "--check", "--set", f"tokens={tokens}")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "memcheck found no errors" in done.stdout and "the check passed" in done.stdout


def test_memcheck_catches_an_overrun_of_a_few_elements(cli, tmp_path):
    doubling_plan(tmp_path, "overrun").save(tmp_path / "a; $b %p.kime")
    done = cli("run", "a; $b %p.kime", "--sanitize", "-o", "out.safetensors")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "Invalid __global__ write" in done.stderr and "twice" in done.stderr
    assert not (tmp_path / "out.safetensors").exists()
