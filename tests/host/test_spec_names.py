"""A spec's `names`, which callers see in place of its identifiers."""

import re

import numpy as np
import pytest

from kimectl.base.errors import InputError
from kimectl.ir.evaluation import run_graph
from kimectl.passes.pipeline import lower
from kimectl.planner.signature import signature
from kimectl.spec.check import check_spec
from kimectl.spec.load import spec_from_dict
from tests.host.test_passes import check_passes

DOCUMENT = {
    "dtype": "f32",
    "inputs": {"x": [2, 4], "z": [4]},
    "weights": {"w": [4, 4]},
    "ops": {"h": "x + z", "y": "linear(tanh(h), w)", "s": "sum(y) - z[0]"},
    "outputs": ["y", "s"],
}
NAMES = {"x": "495.1", "z": "gpu_0/data", "y": 495}


def test_callers_and_a_stored_spec_use_the_outer_names():
    spec = check_spec(spec_from_dict(DOCUMENT | {"names": NAMES}).document, "stored")
    assert [each.name for each in (*spec.inputs, *spec.outputs)] == ["495.1", "gpu_0/data", "495", "s"]
    x, z, w = np.ones((2, 4), np.float32), np.arange(4, dtype=np.float32), np.eye(4, dtype=np.float32)
    results = run_graph(spec.graph, {"495.1": x, "gpu_0/data": z, "w": w})
    np.testing.assert_allclose(results["495"], np.tanh(x + z), rtol=1e-6)


def test_names_change_no_launch_even_where_a_scratch_value_would_take_one():
    plain, named = spec_from_dict(DOCUMENT), spec_from_dict(DOCUMENT | {"names": NAMES})
    assert [*map(signature, lower(named).tasks)] == [*map(signature, lower(plain).tasks)]
    check_passes(named)


def test_two_tensors_may_exchange_names():
    spec = spec_from_dict(DOCUMENT | {"names": {"x": "z", "z": "x"}})
    assert {each.name: each.shape for each in spec.inputs} == {"z": (2, 4), "x": (4,)}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"h": "hidden.0"}, "(names.h): 'h' is neither an input nor an output"),
        ({"x": "w"}, "the name 'w' is also that of another tensor or line"),
        ({"x": "h"}, "the name 'h' is also that of another tensor or line"),
        ({"x": "a.1", "y": "a.1"}, "the name 'a.1' is also that of another"),
        ({"x": "$sizes"}, "'$sizes' is not a name"),
        ({"x": "a, b"}, "with no space and none of $ @ , ="),
        ({"x": ["a"]}, "expected a name, but found a list"),
        (["x"], "expected a mapping"),
    ],
)
def test_a_bad_name_is_refused(names, message):
    with pytest.raises(InputError, match=re.escape(message)):
        spec_from_dict(DOCUMENT | {"names": names})
