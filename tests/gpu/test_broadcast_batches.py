"""`matmul` of operands whose leading axes differ, which the plan copies out first."""

import pytest

from tests.gpu.checks import assert_right
from tests.host.product_specs import document

CASES = {
    "shared heads": document("q @ k.T", {"q": ["m", 4, 40, 64], "k": ["m", 1, 72, 64]}, {}, m=3),
    "both, with odd rows": document("relu(x) @ w", {"x": [3, "m", 20]}, {"w": [2, 1, 20, 27]}, m=3),
    "a bucketed batch": document("x @ w", {"x": ["m", 24, 64]}, {"w": [1, 64, 40]}, m=3),
}


@pytest.mark.parametrize("name", CASES)
def test_a_broadcast_product_is_right(compile_spec, name):
    assert_right(compile_spec(**CASES[name]), {"m": 3}, {"m": 2})
