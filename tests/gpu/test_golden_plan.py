from pathlib import Path

import numpy as np
import pytest

import kimectl
from kimectl.tensorio.safetensors import read_tensors

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.mark.parametrize("name", sorted(path.stem for path in GOLDEN.glob("*.kime")))
def test_a_stored_plan_still_runs_its_own_kernels(name):
    tensors = read_tensors(GOLDEN / f"{name}.safetensors")
    with kimectl.load(GOLDEN / f"{name}.kime") as plan:
        out = {each.name: np.full_like(tensors[each.name], np.nan) for each in plan.outputs}
        plan({each.name: tensors[each.name] for each in plan.inputs}, out=out)
    for output, values in out.items():
        np.testing.assert_allclose(values, tensors[output], rtol=4e-3, atol=1e-2, equal_nan=False)
