"""Tensors past 2^31 elements, in grids past 65,535 tiles.

They hold zeros but for some entries of the first axis: the first, the last, and those round each tensor's
2^31st element and byte. Those entries alone make a small call, which NumPy checks.
"""

import fcntl
import math

import numpy as np
import pytest

import kimectl
from kimectl.base.sizes import resolve
from kimectl.spec.check import check_spec
from kimectl.verify.once import with_random_weights
from kimectl.verify.tolerance import compare_arrays
from tests.documents import typed
from tests.gpu.checks import expected
from tests.tolerances import output_tolerance

ROWS, IMAGES = (1 << 24) + 5, 140_001
IMAGE = ["m", 16, 16, 64]
# Each has the size of m, a line, inputs and weights.
CASES = {
    "linear": (ROWS, "linear(x, w) + x", {"x": ["m", 136]}, {"w": [136, 136]}),
    "padded rows": (ROWS, "linear(x, w)", {"x": ["m", 131]}, {"w": [8, 131]}),
    "fp8": (ROWS, "linear(x, w)", {"x": typed("e4m3", "m", 144)}, {"w": typed("e4m3", 136, 144)}),
    "f32": (ROWS, "linear(x, w)", {"x": typed("f32", "m", 132)}, {"w": typed("f32", 8, 132)}),
    "int4": (ROWS, "linear(x, w)", {"x": ["m", 160]}, {"w": typed("bf16", 136, 160, quantize="int4")}),
    "grouped": (
        ROWS,
        "grouped_linear(x, w, e)",
        {"x": ["m", 136], "e": typed("i32", 5)},
        {"w": [5, 136, 136]},
    ),
    "batched": (IMAGES, "(a @ a.T + a).T", {"a": ["m", 128, 128]}, {}),
    "convolution": (IMAGES, "conv2d(x, w, padding=1) + x", {"x": IMAGE}, {"w": [64, 64, 3, 3]}),
    "stem": (IMAGES, "conv2d(x, w, padding=1)", {"x": ["m", 16, 16, 3]}, {"w": [64, 3, 3, 3]}),
    "depthwise": (IMAGES, "conv2d(x, w, padding=1, groups=64)", {"x": IMAGE}, {"w": [64, 1, 3, 3]}),
    "data gradient": (IMAGES, "conv2d_dgrad(x, w, padding=1)", {"x": IMAGE}, {"w": [64, 64, 3, 3]}),
    "weight gradient": (IMAGES, "conv2d_wgrad(x, x, padding=1)", {"x": IMAGE}, {}),
    "pooling": (IMAGES, "max_pool2d(x, 3, 1, 1)", {"x": IMAGE}, {}),
    "softmax": (ROWS, "softmax(x)", {"x": ["m", 136]}, {}),
    "sum": (IMAGES, "sum(x * x)", {"x": IMAGE}, {}),
    "norm": (ROWS, "rms_norm(x, g)", {"x": ["m", 136]}, {"g": [136]}),
    "pointwise": (ROWS, "tanh(x) + g", {"x": ["m", 131]}, {"g": [131]}),
}


@pytest.fixture
def device_to_itself(tmp_path_factory):
    """A function that waits until no other of these tests holds its gigabytes, and then gives torch."""
    import torch

    with (tmp_path_factory.getbasetemp().parent / "far-corner.lock").open("w") as lock:
        yield lambda: fcntl.flock(lock, fcntl.LOCK_EX) or torch
        torch.cuda.empty_cache()


def small_call(compile_spec, case):
    """The plan, the chosen entries, and the inputs and reference of a call on those alone."""
    size, line, inputs, weights = CASES[case]
    plan = with_random_weights(
        compile_spec(dims={"m": [size]}, inputs=inputs, weights=weights, ops={"y": line})
    )
    large = [each for each in (*plan.inputs, *plan.outputs) if each.shape[0] == "m"]
    widths = [math.prod(each.shape[1:]) * unit for each in large for unit in (1, each.dtype.bytes)]
    assert size * max(widths[::2]) > 1 << 31
    centres, reach = [0, size, *((1 << 31) // width for width in widths)], 70 if size == ROWS else 2
    entries = np.unique(np.add.outer(centres, np.arange(-reach, reach)).clip(0, size - 1))
    return plan, entries, *expected(plan, {"m": len(entries)})


def assert_close(plan, result, reference):
    allowed = output_tolerance(check_spec(plan.spec, plan.name), "y")
    assert compare_arrays(result.float().cpu().numpy(), reference, allowed).fault == ""


@pytest.mark.parametrize("case", CASES)
def test_the_far_corner(compile_spec, device_to_itself, case):
    plan, entries, small, references = small_call(compile_spec, case)
    dims, torch = {"m": CASES[case][0]}, device_to_itself()
    chosen, inputs = torch.from_numpy(entries).cuda(), {}
    for tensor in plan.inputs:
        given = small[tensor.name]
        if tensor.shape[0] != "m":
            inputs[tensor.name] = torch.from_numpy(np.r_[0, entries + 1][given].astype(np.int32)).cuda()
            continue
        given = torch.from_numpy(given.view(np.uint8)).cuda()
        held = given.new_zeros((dims["m"], *given.shape[1:]))
        held[chosen] = given
        inputs[tensor.name] = held.view(getattr(torch, tensor.dtype.numpy_name))
    shape = plan.outputs[0].shape
    y = torch.full(resolve(shape, dims), math.nan, dtype=torch.bfloat16, device="cuda")
    with kimectl.load(plan) as loaded:
        loaded(inputs, out=y)
        assert_close(plan, y[chosen] if shape[0] == "m" else y, references["y"])
    assert not any(part.isnan().any() for part in y.view(-1).split(1 << 28)), "some of y is unwritten"


def test_a_weight_past_the_limit(compile_spec, device_to_itself):
    columns, depth = (1 << 19) + 8, 4104
    plan = compile_spec(inputs={"x": [3, depth]}, weights={"w": [columns, depth]}, ops={"y": "linear(x, w)"})
    torch = device_to_itself()
    x, w = (torch.randn(rows, depth, dtype=torch.bfloat16, device="cuda") for rows in (3, columns))
    with kimectl.load(plan) as loaded:
        loaded.refit({"w": w})
        reference = torch.cat([x.double() @ part.double().T for part in w.split(1 << 14)], 1)
        assert_close(plan, loaded(x=x), reference.cpu().numpy())


def test_the_longest_row(compile_spec, device_to_itself):
    plan = compile_spec(dtype="i8", dims={"n": [2**31 - 1]}, inputs={"x": ["n"]}, ops={"y": "amax(x)"})
    torch = device_to_itself()
    x = torch.zeros(2**31 - 1, dtype=torch.int8, device="cuda")
    x[-9], x[-1] = 5, 7
    with kimectl.load(plan) as loaded:
        assert (loaded(x=x).item(), loaded(x=x[:-7]).item()) == (7, 5)
