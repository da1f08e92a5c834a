"""Convolutions whose groups are wide enough for the tensor cores, against the NumPy reference."""

import numpy as np
import pytest

import kimectl
from kimectl.base.targets import TARGETS
from kimectl.verify.once import random_inputs
from tests.gpu.checks import assert_right
from tests.gpu.convolution_checks import assert_configurations_are_right, assert_right_at_every_batch
from tests.gpu.convolutions import WIDE_GROUPS, in_groups

pytestmark = pytest.mark.filterwarnings("ignore:.*no tensor-core kernel")

# Few pixels make the candidates split their sums, and many make them persistent.
CONFIGURED = {
    "pairs, few": in_groups((9, 11), 4, 32, 32, 3, 1, 1, batch=3, outputs=["y"]),
    "pairs, many": in_groups((23, 21), 16, 32, 32, (2, 1), batch=12, outputs=["y"]),
    "forward, few": in_groups((9, 11), 3, 72, 136, (3, 2), (1, 2), (1, 0), batch=3, outputs=["y"]),
    "forward, many": in_groups((23, 21), 11, 40, 56, (2, 1), batch=12, outputs=["y"]),
    "dgrad": in_groups((9, 11), 3, 136, 40, (3, 2), 1, (1, 0), batch=3, outputs=["dx"]),
    "dgrad, strided": in_groups((21, 23), 7, 72, 72, (3, 2), (2, 3), (1, 0), batch=6, outputs=["dx"]),
}


@pytest.mark.parametrize("name", WIDE_GROUPS)
def test_widths_and_geometries(compile_spec, name):
    assert_right_at_every_batch(compile_spec, WIDE_GROUPS[name])


@pytest.mark.parametrize("name", CONFIGURED)
def test_configurations(write_spec, gpu, name):
    assert_configurations_are_right(write_spec(**CONFIGURED[name]), gpu.target, most=5)


def test_the_portable_family(write_spec, gpu):
    target = TARGETS[gpu.target.name.removesuffix("a")]
    assert_configurations_are_right(write_spec(**CONFIGURED["forward, few"]), target, most=2)


def test_sizes_that_are_read_on_the_device(compile_spec):
    plan = compile_spec(**WIDE_GROUPS["24 to 40"], device_sizes=True)
    assert_right(plan, {"n": 5}, {"n": 2})


@pytest.mark.parametrize("dtype", ["f32", "e4m3"])
def test_other_outputs_and_a_bias_at_every_phase(compile_spec, dtype):
    document = in_groups((9, 7), 3, 24, 40, 3, 2, 1)
    document["weights"]["c"] = [72]
    document["ops"] = {
        "y": f"cast(conv2d(x, w, 2, 1, groups=3) + b, {dtype})",
        "dx": f"cast(conv2d_dgrad(dy, w, 2, 1, groups=3) + c, {dtype})",
    }
    assert_right(compile_spec(**document), {"n": 5})


@pytest.mark.parametrize(
    ("size", "groups", "width"), [((6, 7), 4, 32), ((6, 7), 3, 24), ((40,), 3, 72), ((3, 3, 4), 3, 48)]
)
def test_a_nan_stays_in_its_group(compile_spec, size, groups, width):
    """Group 1 is spoilt, in the images and in the filter, and the others keep their bits."""
    document = in_groups(size, groups, width, width, 2, held="inputs")
    del document["weights"]
    document["ops"] = {
        "y": f"conv{len(size)}d(x, w, groups={groups})",
        "dx": f"conv{len(size)}d_dgrad(dy, w, groups={groups})",
    }
    plan, spoilt = compile_spec(**document), np.s_[width : 2 * width]
    inputs = random_inputs(plan, {"n": 5})
    with kimectl.load(plan) as loaded:
        clean = loaded(inputs)
        inputs["x"][..., spoilt], inputs["dy"][..., spoilt], inputs["w"][spoilt] = np.nan, np.nan, np.inf
        for name, found in loaded(inputs).items():
            assert np.isnan(found[..., spoilt]).all() and np.isfinite(clean[name]).all()
            assert np.array_equal(np.delete(found, spoilt, -1), np.delete(clean[name], spoilt, -1))
