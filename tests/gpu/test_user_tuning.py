import numpy as np
import pytest

import kimectl
from kimectl.base.files import PLANS
from kimectl.spec.check import check_spec
from kimectl.verify.once import random_inputs, with_random_weights
from kimectl.verify.tolerance import compare_arrays
from tests.tolerances import output_tolerance

FLAWED = """
enum { SOUND, OVERRUNS, FAULTS, SKIPS, ACCUMULATES, HANGS };

__global__ void twice(float* out, const float* x, int count) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= count || (FLAW == SKIPS && blockIdx.x == gridDim.x - 1)) return;
  out[index] = (FLAW == ACCUMULATES ? out[index] : 0) + 2 * x[index];
  if (index > 0) return;
  if (FLAW == OVERRUNS) out[count] = 0;
  if (FLAW == FAULTS) out[1ll << 44] = 0;
  // No input is this large, which the compiler cannot know.
  while (FLAW == HANGS && *static_cast<const volatile float*>(x) < 1e30f) {}
}
"""
# A fault comes first, and the hang takes down a worker that already holds the sound candidate.
REPORTS = {
    2: "a kernel faulted",
    1: "writes out of bounds",
    3: "has 232 of 1000 elements left unwritten",
    0: None,
    5: "hung",
    4: "accumulates into its output",
}


def steps(plan):
    return [step for bucket in plan.programs[0].buckets for step in bucket.steps]


# Each width leaves a part of a tile or of a vector.
@pytest.mark.parametrize(
    ("name", "width"),
    [("rms-norm", {"hidden": 4104}), ("swiglu", {"inner": 1032}), ("scaled-add", {"hidden": 1003})],
    ids=["rms-norm", "swiglu", "scaled-add"],
)
def test_an_example_tunes_and_is_right_between_its_buckets(name, width):
    warnings = []
    dims = {"tokens": [5, 131], **width}
    plan = kimectl.compile(PLANS / f"custom-{name}.yaml", dims=dims, tune=True, warn=warnings.append)
    assert warnings == []
    assert [(step.tuned, step.choice.split()[0]) for step in steps(plan)] == [(True, "user")] * 2
    plan = with_random_weights(plan)
    allowed = output_tolerance(check_spec(plan.spec, plan.name), plan.outputs[0].name)
    with kimectl.load(plan) as device, kimectl.load(plan, "cpu") as reference:
        for tokens in (1, 4, 6, 77, 131):
            inputs = random_inputs(plan, {"tokens": tokens}, seed=tokens)
            assert compare_arrays(device(inputs), reference(inputs), allowed).fault == "", tokens


def test_each_flaw_is_reported_and_the_sound_candidate_wins(tmp_path, write_spec):
    (tmp_path / "twice.cu").write_text(FLAWED)
    kernel = {
        "source": "twice.cu",
        "function": "twice",
        "inputs": ["x"],
        "output": ["count"],
        "arguments": ["out", "x", "count"],
        "tune": {"FLAW": list(REPORTS)},
        "grid": ["cdiv(count, 256)"],
        "block": 256,
        "reference": "2 * x",
    }
    spec = write_spec(
        dtype="f32",
        dims={"count": [1000]},
        inputs={"x": ["count"]},
        kernels={"twice": kernel},
        ops={"y": "twice(x)"},
    )
    warnings = []
    plan = kimectl.compile(spec, tune=True, warn=warnings.append)
    expected = {flaw: report for flaw, report in REPORTS.items() if report}
    assert len(warnings) == len(expected), warnings
    for warning, (flaw, report) in zip(warnings, expected.items(), strict=True):
        assert f"rejected user FLAW={flaw}: " in warning and report in warning, warnings
    assert [(step.choice, step.tuned) for step in steps(plan)] == [("user FLAW=0", True)]
    x = np.arange(777, dtype=np.float32)
    with kimectl.load(plan) as loaded:
        np.testing.assert_array_equal(loaded(x=x), 2 * x)
