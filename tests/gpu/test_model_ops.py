"""The ops of imported models on the GPU, against their references."""

import numpy as np
import pytest

import kimectl
from tests.gpu.checks import assert_right, choice_faults, verified_faults
from tests.model_op_cases import EXTREMES, GROUPS, SPECIAL, extremes, special_values

pytestmark = pytest.mark.filterwarnings("ignore:.*no tensor-core kernel")


def assert_each_element(group, inputs, relative, absolute):
    """Infinities and NaN must be where the reference has them."""
    plan = kimectl.compile(group.document("f32"))
    wanted = kimectl.load(plan, "cpu")(inputs)
    results = {name: np.zeros_like(each) for name, each in wanted.items()}
    with kimectl.load(plan) as loaded:
        loaded(inputs, out=results)
    wrong = [
        line
        for line, name in zip(group.lines, group.document("f32")["ops"], strict=True)
        if not np.allclose(results[name], wanted[name], relative, absolute, equal_nan=True)
    ]
    assert wrong == []


@pytest.mark.parametrize(("name", "dtype"), [(name, each) for name in GROUPS for each in GROUPS[name].dtypes])
def test_a_group_is_right_by_both_references(gpu, name, dtype):
    group = GROUPS[name]
    plan = kimectl.compile(group.document(dtype))
    assert_right(plan, *group.sizes)
    assert verified_faults(plan, group.sizes[0]) == {}


def test_functions_are_right_over_the_whole_range(gpu):
    assert_each_element(EXTREMES, extremes(), 1e-5, 1e-37)


def test_infinities_and_nan_pass_along_axes(gpu):
    assert_each_element(SPECIAL, special_values(), 1e-5, 1e-6)


def test_the_tuner_admits_each_number_of_slices(gpu):
    assert choice_faults(GROUPS["axes"].spec("bf16"), gpu, lambda site: site.task.line in ("y0", "y9")) == {}


def test_an_id_outside_its_axis_is_reported(gpu):
    inputs = {"x": np.ones((3, 4), np.float32), "ids": np.int32([[0, 4]] * 3)}
    declared = {"x": [3, 4], "ids": {"shape": [3, 2], "dtype": "i32"}}
    plan = kimectl.compile({"dtype": "f32", "inputs": declared, "ops": {"y": "gather(x, ids, 1)"}})
    with kimectl.load(plan) as loaded, pytest.raises(kimectl.InputError, match="the id 4 is outside"):
        loaded(inputs)
