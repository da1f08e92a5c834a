from pathlib import Path

import numpy as np
import pytest

import kimectl
from kimectl.tensorio.safetensors import read_tensors

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.mark.parametrize("name", ["format-1", "format-1-quantized", "format-1-folds"])
def test_a_plan_of_format_1_still_runs_its_own_kernels(name):
    tensors = read_tensors(GOLDEN / f"{name}.safetensors")
    with kimectl.load(GOLDEN / f"{name}.kime") as plan:
        np.testing.assert_allclose(plan(x=tensors["x"]), tensors["y"], rtol=4e-3, atol=1e-2)
