"""Convolutions, pooling, means and layouts, as the checker reads them."""

import re

import numpy as np
import pytest

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.files import PLANS
from kimectl.ir import ops
from kimectl.ir.evaluation import run_definitions
from kimectl.ir.node import Node, Window, tensor
from kimectl.ir.operand import Operand
from kimectl.ir.ops.copies import CHANNELS_LAST
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.verify.samples import distributions, random_array

BASE = {
    "dtype": "f16",
    "dims": {"n": [1, 4], "two": 2},
    "inputs": {
        "x": ["n", 8, 9, 6],
        "dy": ["n", 3, 4, 4],
        "one": [1, 3, 4, 4],
        "tall": [1, "n", 9, 6],
        "unmarked": ["n", 6, 8, 9],
        "image": {"shape": ["n", 6, 8, 9], "layout": "NCHW", "dtype": "bf16"},
    },
    "weights": {"w": [4, 6, 3, 3], "half": [4, 3, 3, 2]},
}


def value(expression, **sections):
    return check_spec({**BASE, "ops": {"y": expression}, **sections}, "test").lines[0].value


@pytest.mark.parametrize(
    ("expression", "shape", "window"),
    [
        ("conv2d(x, w)", ("n", 6, 7, 4), ((3, 3), (1, 1), (0, 0), (1, 1))),
        (
            "conv2d(x, half, [two, 1], (0, two - 1), 2, two)",
            ("n", 2, 9, 4),
            ((3, 2), (2, 1), (0, 1), (2, 2), 2),
        ),
        ("conv2d_dgrad(dy, w, stride=2)", ("n", 7, 9, 6), ((3, 3), (2, 2), (0, 0), (1, 1))),
        ("conv2d_dgrad(dy, w, stride=2, size=[8, 9])", ("n", 8, 9, 6), ((3, 3), (2, 2), (0, 0), (1, 1))),
        ("conv2d_wgrad(x, dy, groups=2)", (4, 3, 6, 6), ((6, 6), (1, 1), (0, 0), (1, 1), 2)),
        ("conv2d_wgrad(x, dy, stride=2, size=3)", (4, 6, 3, 3), ((3, 3), (2, 2), (0, 0), (1, 1))),
        ("conv2d_wgrad(x, dy, stride=2, dilation=2)", (4, 6, 2, 2), ((2, 2), (2, 2), (0, 0), (2, 2))),
        ("max_pool2d(x + 1, [2, 3])", ("n", 4, 3, 6), ((2, 3), (2, 3), (0, 0), (1, 1))),
    ],
)
def test_geometry(expression, shape, window):
    node = value(expression)
    assert (node.shape, node.window, node.dtype) == (shape, Window(*window), DType.F32)


def test_a_mean_drops_its_axes():
    assert [(node.shape, node.axes) for node in map(value, ["mean(x)", "mean(x, [-2, 1])"])] == [
        (("n", 8, 9), ()),
        (("n", 6), (1, 2)),
    ]


def test_a_channels_first_input_counts_as_stored():
    x, w = value("conv2d(image, w * 2)").args
    declared = tensor(Operand("image", ("n", 6, 8, 9), DType.BF16, "input"))
    assert x == Node(CHANNELS_LAST, (declared,), ("n", 8, 9, 6), DType.BF16)
    assert (w.op, w.dtype) == (ops.CAST, DType.BF16)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("conv2d(x, w, dilation=4)", "the output is empty: the window spans [9, 9], but the image [8, 9] is"),
        ("conv2d(x, half)", "has 6 channels, but half [4, 3, 3, 2] with groups=1 takes 3"),
        ("conv2d(unmarked, w)", "unless an input has `layout: nchw`"),
        ("conv2d(x, w, groups=3)", "groups=3 does not divide the 4 filters"),
        ("conv2d(x, w, groups=0)", "groups 0 is outside the range"),
        ("conv2d(x, w, groups=[1, 1])", "groups must be one number"),
        ("conv2d(x, w, stride=0)", "stride 0 is outside the range"),
        ("conv2d(x, w, padding=-1)", "padding -1 is outside the range"),
        ("conv2d(x, w, padding=2000000000)", "past the limit of 2147483647"),
        ("conv2d(x, w, stride=[1, 1, 1])", "must be one number, or a list of 2"),
        ("conv2d(x, w, stride=1.5)", "stride takes whole numbers and fixed dims"),
        ("conv2d(x, w, stride=n)", "stride takes whole numbers and fixed dims"),
        ("conv2d(x, w, size=3)", "has no parameter 'size'"),
        ("conv2d(tall, w)", "x must be [N, H, W, C], with only N bucketed"),
        ("conv1d(x, w)", "x must be [N, W, C]"),
        ("conv2d(x, dy)", "w must be [K, C / groups, R, S], all fixed"),
        ("conv2d(image, w)", "image (channels-last: [n, 8, 9, 6]) is bf16 and w"),
        ("conv2d(cast(x, i8), cast(w, i8))", "conv2d takes floats, but its operands are i8"),
        ("conv2d_dgrad(x, w)", "has 6 channels, but w [4, 6, 3, 3] has 4 filters"),
        ("conv2d_dgrad(dy, w, stride=2, size=9)", "dy [n, 3, 4, 4] does not fit: an image of [9, 9]"),
        ("conv2d_dgrad(dy, w, padding=4)", "give [7, 7]"),
        ("conv2d_wgrad(x, dy, stride=2)", "filters from [3, 2] to [4, 3] take"),
        ("conv2d_wgrad(x, dy, stride=4)", "no filter takes an image of [8, 9] to [3, 4]"),
        ("conv2d_wgrad(x, dy, size=3)", "give [6, 7]"),
        ("conv2d_wgrad(x, dy, groups=4)", "groups=4 does not divide the 6 channels of x"),
        ("conv2d_wgrad(x, one)", "the batches of"),
        ("max_pool2d(x)", "is missing kernel"),
        ("max_pool2d(x, 3, padding=2)", "padding [2, 2] is more than half of the kernel [3, 3]"),
        ("max_pool2d(x, 9)", "the output is empty"),
        ("mean(x, 4)", "has no axis 4"),
        ("x + mean(2)", "has no axis -1"),
        ("mean(x, [3, -1])", "one axis or more, each once"),
        ("mean(x, [])", "one axis or more, each once"),
        ("channels_last(x)", "unknown function 'channels_last'"),
    ],
)
def test_what_is_refused(expression, message):
    with pytest.raises(InputError, match=re.escape(message)):
        value(expression)


@pytest.mark.parametrize(
    ("layout", "message"), [("nchw", "needs three axes or more"), ("chwn", "expected one of nhwc")]
)
def test_a_bad_layout(layout, message):
    with pytest.raises(InputError, match=message):
        value("x", inputs={"x": {"shape": ["n", 3], "layout": layout}})


def test_random_weights_keep_every_line_of_resnet50_near_one():
    spec = load_spec(PLANS / "resnet50.yaml")
    spread = distributions(spec)
    tensors = {each.name: random_array(each, spread[each.name], {}) for each in spec.weights}
    tensors["x"] = random_array(spec.inputs[0], spread["x"], {"batch": 1})
    lines = dict(run_definitions(spec.lines, tensors, None))
    for name, line in lines.items():
        assert 0.1 < line.astype(np.float32).std() < 10, name
