"""The specs of tests/gpu/test_model_ops.py compile to kernels that need no local memory."""

import pytest

import kimectl
from tests.model_op_cases import EXTREMES, GROUPS, SPECIAL


def local_memory(document, arch="sm_90a"):
    kernels = kimectl.compile(document, arch=arch).programs[0].kernels
    return {each.name: used for each in kernels if (used := each.spill_bytes + each.stack_bytes)}


@pytest.mark.parametrize("name", GROUPS)
def test_a_group_compiles_with_no_stack_and_no_spill(name):
    for dtype in GROUPS[name].dtypes:
        assert local_memory(GROUPS[name].document(dtype)) == {}


@pytest.mark.parametrize("group", [EXTREMES, SPECIAL])
def test_no_function_needs_a_stack_in_f32(group):
    assert local_memory(group.document("f32")) == {}
