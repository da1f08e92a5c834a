from pathlib import Path

import numpy as np

import kimectl
from kimectl.plan.safetensors import read_tensors

GOLDEN = Path(__file__).parents[1] / "golden"


def test_a_plan_of_format_1_still_runs_its_own_kernels():
    tensors = read_tensors(GOLDEN / "format-1.safetensors")
    with kimectl.load(GOLDEN / "format-1.kime") as plan:
        np.testing.assert_allclose(plan(x=tensors["x"]), tensors["y"], rtol=4e-3, atol=1e-2)
