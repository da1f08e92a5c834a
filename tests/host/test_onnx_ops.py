"""What ONNX's node tests leave out, against ONNX Runtime: mixed attributes, old opsets and fused ops."""

import os
import random

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from kimectl.importers.onnx.reader import MALFORMED  # noqa: E402
from kimectl.importers.traced.graph import UnsupportedModel  # noqa: E402
from tests.onnx_models import by_onnxruntime, normal, on_cpu  # noqa: E402

DRAWS = int(os.environ.get("KIMECTL_TEST_ONNX_DRAWS", 25))


def one_node(path, op, inputs, opset=21, outputs=1, **attributes):
    """An input that is a list is a constant, and None is left out. It gives the inputs of a call."""
    helper, (domain, _, op) = onnx.helper, op.rpartition(".")
    names = ["" if each is None else f"x{index}" for index, each in enumerate(inputs)]
    given = dict(zip(names, inputs, strict=True))
    feed = {name: each for name, each in given.items() if isinstance(each, np.ndarray)}
    constants = {name: np.array(each) for name, each in given.items() if isinstance(each, list)}
    results = [f"y{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attributes)],
        "one",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
            for name, each in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [
            onnx.numpy_helper.from_array(each.astype(np.float32) if each.dtype == float else each, name)
            for name, each in constants.items()
        ],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return feed


def assert_agrees(path, feed, wanted, label=""):
    found = on_cpu(path)(feed)
    for name, value in (found if isinstance(found, dict) else {"y0": found}).items():
        np.testing.assert_allclose(value, wanted[name], rtol=2e-4, atol=2e-5, strict=True, err_msg=label)


def image(draw, channels=2):
    return normal(2, channels, *(draw.randint(4, 9) for _ in range(draw.randint(1, 3))))


def window(draw, x, dilates=True):
    def each(low, high, times=1):
        return [draw.randint(low, high) for _ in range(times * (x.ndim - 2))]

    taps = each(1, 3)
    options = {"kernel_shape": taps, "strides": each(1, 3)}
    if draw.random() < 0.3:  # ONNX Runtime does not dilate such a window
        return options | {"auto_pad": draw.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])}
    pads = [draw.randrange(size) for size in taps * 2]
    options["pads"] = pads if draw.random() < 0.5 else pads[: len(taps)] * 2
    return options | ({"dilations": each(1, 2)} if dilates and draw.random() < 0.4 else {})


def pooling(draw):
    x, op = image(draw), draw.choice(["MaxPool", "AveragePool", "AveragePool", "LpPool"])
    options = window(draw, x)
    if "auto_pad" in options:  # where ONNX Runtime would shift the windows by a negative padding
        options["strides"] = list(map(min, options["strides"], options["kernel_shape"]))
    else:
        options["ceil_mode"] = draw.randint(0, 1)
    options |= {"count_include_pad": draw.randint(0, 1)} if op == "AveragePool" else {}
    return op, [x], options


def convolution(draw):
    x, groups = image(draw, 4), draw.choice([1, 2, 4])
    options = window(draw, x) | {"group": groups}
    return "Conv", [x, normal(4, 4 // groups, *options["kernel_shape"]), normal(4)], options


def transposed_convolution(draw):
    x, groups = image(draw, 4), draw.choice([1, 2])
    options = window(draw, x) | {"group": groups}
    if "auto_pad" in options:  # where ONNX Runtime gives less than the size that ONNX defines
        options["strides"] = list(map(min, options["strides"], options["kernel_shape"]))
    else:
        options["output_padding"] = [draw.randrange(each) for each in options["strides"]]
    return "ConvTranspose", [x, normal(4, 3, *options["kernel_shape"]), normal(3 * groups)], options


def resize(draw):
    x, mode = (
        normal(2, 2, draw.randint(2, 9), draw.randint(2, 9)),
        draw.choice(["nearest", "linear", "cubic"]),
    )
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]
    options = {"mode": mode, "coordinate_transformation_mode": draw.choice(transforms)}
    if mode == "nearest":
        options["nearest_mode"] = draw.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
    if mode == "cubic" and draw.random() < 0.5:
        options |= {"cubic_coeff_a": -0.5, "exclude_outside": draw.randint(0, 1)}
    if draw.random() < 0.5:
        return "Resize", [x, None, [1.0, 1.0, *draw.choices([0.5, 0.75, 1.5, 2.0, 3.0], k=2)]], options
    return "Resize", [x, None, None, [2, 2, draw.randint(1, 13), draw.randint(1, 13)]], options


def slicing(draw):
    def places():
        return [draw.choice([draw.randint(-9, 9), draw.randint(-9, 9), -(2**63), 2**62]) for _ in range(2)]

    return "Slice", [normal(5, 6, 7), places(), places(), [-1, 0], draw.choices([-3, -1, 1, 2], k=2)], {}


def padding(draw):
    mode = draw.choice(["constant", "reflect", "edge", "wrap"])
    counts = [draw.randint(-1 if mode == "constant" else 0, 3) for _ in range(6)]
    return "Pad", [normal(4, 5, 6), counts, normal() if mode == "constant" else None], {"mode": mode}


def einstein_sum(draw):
    sizes = dict(zip("abcde", (2, 3, 4, 5, 1), strict=True))
    terms = ["".join(draw.sample("abcde", draw.randint(1, 4))) for _ in range(draw.randint(1, 3))]
    labels = sorted(set("".join(terms)))
    result = "->" + "".join(draw.sample(labels, draw.randint(0, len(labels)))) if draw.random() < 0.8 else ""
    operands = [normal(*(sizes[label] for label in term)) / 2 for term in terms]
    return "Einsum", operands, {"equation": ",".join(terms) + result}


@pytest.mark.parametrize(
    "kind", [pooling, convolution, transposed_convolution, resize, slicing, padding, einstein_sum]
)
def test_random_attributes(kind, tmp_path):
    path, compared = tmp_path / "one.onnx", 0
    for seed in range(DRAWS):
        op, inputs, options = kind(random.Random(seed))
        feed = one_node(path, op, inputs, **options)
        try:
            wanted = by_onnxruntime(path, feed)
        except Exception:  # a window that is larger than its image, say
            continue
        label = f"{seed}: {op} {[getattr(each, 'shape', each) for each in inputs]} {options}"
        try:
            assert_agrees(path, feed, wanted, label)
            compared += 1
        except UnsupportedModel as error:
            assert MALFORMED not in str(error), label
            assert "empty" in str(error) or "disagree" in str(error), label
    assert compared >= DRAWS // 8


X, WIDTH = normal(2, 5, 16), normal(16)
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]], np.int32)
IDS = np.array([[3, 1, 4, 1, 5], [9, 2, 6, 5, 3]], np.int32)
QKV, HEADS = [X, normal(16, 48) / 4, normal(48)], {"num_heads": 2}
FUSED = "com.microsoft."
NODES = {
    "softmax flattens before opset 13": ("Softmax", [X], {"opset": 11, "axis": 1}),
    "log softmax's old default": ("LogSoftmax", [X], {"opset": 11}),
    "old hardmax": ("Hardmax", [X], {"opset": 11}),
    "old clip": ("Clip", [X], {"opset": 9, "min": -0.5}),
    "old slice": ("Slice", [X], {"opset": 9, "starts": [1], "ends": [-1], "axes": [2]}),
    "old pad": ("Pad", [X], {"opset": 9, "pads": [0, 1, 0, 0, 2, 3], "value": 2.0}),
    "old split": ("Split", [X], {"opset": 11, "outputs": 2, "axis": 1, "split": [2, 3]}),
    "old sum": ("ReduceSum", [X], {"opset": 11, "axes": [0, 2], "keepdims": 0}),
    "old squeeze": ("Squeeze", [X[:1]], {"opset": 11}),
    "upsample": ("Upsample", [X[None], [1.0, 1.0, 2.0, 1.5]], {"opset": 9, "mode": "linear"}),
    "integer mean": ("ReduceMean", [IDS - 7, [1]], {}),
    "integer division": ("Div", [IDS - 7, IDS], {}),
    "integer power": ("Pow", [IDS, [0.5]], {}),
    "negative ids": ("Gather", [X, IDS % 5 - 3], {"axis": 1}),
    "antialias": ("Resize", [X[None], None, None, [1, 2, 3, 5]], {"mode": "linear", "antialias": 1}),
    "output shape": ("ConvTranspose", [X, normal(5, 2, 4)], {"strides": [2], "output_shape": [31]}),
    "rms norm": ("SimplifiedLayerNormalization", [X, WIDTH], {"epsilon": 0.1}),
    "gelu": (FUSED + "Gelu", [X], {}),
    "bias gelu": (FUSED + "BiasGelu", [X, WIDTH], {}),
    "fast gelu": (FUSED + "FastGelu", [X, WIDTH], {}),
    "quick gelu": (FUSED + "QuickGelu", [X], {}),
    "fused product": (FUSED + "FusedMatMul", [X, X + 1], {"transB": 1, "alpha": 0.25}),
    "skip norm": (
        FUSED + "SkipLayerNormalization",
        [X, X * X, WIDTH, WIDTH + 1, -WIDTH],
        {"outputs": ["y0", "", "", "y3"]},
    ),
    "skip rms norm": (
        FUSED + "SkipSimplifiedLayerNormalization",
        [X, X * X, WIDTH, -WIDTH],
        {"epsilon": 0.1},
    ),
    "embeddings": (
        FUSED + "EmbedLayerNormalization",
        [IDS, MASK, normal(10, 16), normal(8, 16), normal(2, 16), WIDTH, -WIDTH, MASK],
        {"outputs": 3},
    ),
    "attention with lengths": (FUSED + "Attention", [*QKV, np.array([5, 2], np.int32)], HEADS),
    "attention with a mask": (FUSED + "Attention", [*QKV, MASK], HEADS | {"scale": 0.1}),
    "causal attention": (FUSED + "Attention", [*QKV, MASK], HEADS | {"unidirectional": 1}),
    "attention with a bias": (FUSED + "Attention", [*QKV, None, None, normal(1, 2, 5, 5)], HEADS),
    "cross attention": (FUSED + "MultiHeadAttention", [X[:, :3], X, -X, normal(48), MASK], HEADS),
}


@pytest.mark.parametrize("name", NODES)
def test_a_node(name, tmp_path):
    (op, inputs, options), path = NODES[name], tmp_path / "one.onnx"
    feed = one_node(path, op, inputs, **options)
    assert_agrees(path, feed, by_onnxruntime(path, feed))
