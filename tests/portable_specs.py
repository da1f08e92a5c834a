"""Specs of one product each, which between them use every part of the portable family on awkward sizes."""

from kimectl.base.targets import TARGETS
from kimectl.families.table import ranked_choices
from kimectl.passes.pipeline import lower
from kimectl.planner.selection import Selection
from kimectl.spec.check import check_spec
from tests.documents import typed

RESIDUAL = "gelu(linear(x, w) + bias) * scale + r"
GATED = "silu(linear(x, w)) * linear(x, v) + bias"


def _spec(line, dtype, m, inputs, weights):
    return {"dtype": dtype, "dims": {"m": [m]}, "inputs": inputs, "weights": weights, "ops": {"y": line}}


def linear(line, dtype, m, n, k, x=None, w=None):
    inputs = {"x": typed(x or dtype, "m", k), "r": ["m", n], "scale": typed("f32", "m", 1)}
    weights = {name: typed(w or x or dtype, n, k) for name in "wv"} | {"bias": [n]}
    return _spec(line, dtype, m, inputs, weights)


def matmul(order, dtype, m, n, k, batches=(3, 3), options=""):
    first, second = ([size] * (size > 0) for size in batches)
    a, b = (["m", k], [k, "m"])[order[0] == "T"], ([k, n], [n, k])[order[1] == "T"]
    inputs = {"a": first + a, "b": second + b, "c": [max(batches), "m", n]}
    left, right = (".T" * (letter == "T") for letter in order)
    return _spec(f"0.125 * matmul(a{left}, b{right}{options}) + 2 * c", dtype, m, inputs, {})


def convolution(dtype, sizes, channels, filters, taps, options):
    line = f"relu(conv{len(sizes)}d(x, w, {options}) + bias)"
    weights = {"w": [filters, channels, *taps], "bias": [filters]}
    return _spec(line, dtype, 3, {"x": ["m", *sizes, channels]}, weights)


def grouped(dtype, m, groups, n, k):
    line = "silu(grouped_linear(x, w, ends)) * grouped_linear(x, v, ends) + 1"
    inputs = {"x": ["m", k], "ends": typed("i32", groups)}
    return _spec(line, dtype, m, inputs, {"w": [groups, n, k], "v": [groups, n, k]})


def scaled(m, n, k):
    inputs = {"x": typed("fp8_e4m3", "m", k), "x_scale": typed("f32", "m", k // 128)}
    weights = {"w": typed("fp8_e4m3", n, k), "w_scale": typed("f32", -(-n // 128), k // 128)}
    return _spec("scaled_linear(x, w, x_scale, w_scale)", "bf16", m, inputs, weights)


# Each is a spec, the rows and columns of the tile to use, and its split if it has one.
CASES = {
    "one token": (linear(RESIDUAL, "bf16", 5, 203, 1480), (16, 32)),
    "few tokens, gated": (linear(GATED, "f16", 29, 136, 1096), (32, 32)),
    "widest tile": (linear(RESIDUAL, "bf16", 150, 328, 328), (128, 256)),
    "tallest tile, gated": (linear(GATED, "bf16", 300, 72, 328), (256, 64)),
    "two bands": (linear("linear(x, w)", "f16", 2250, 136, 72), (128, 96)),
    "odd depth": (linear(RESIDUAL, "bf16", 70, 67, 131), (64, 48)),
    "matmul NN": (matmul("NN", "bf16", 140, 136, 200), (128, 128)),
    "matmul NT": (matmul("NT", "f16", 70, 51, 77, (3, 0)), (64, 64)),
    "matmul TN": (matmul("TN", "f16", 45, 29, 150, (0, 3)), (32, 32)),
    "matmul TT": (matmul("TT", "bf16", 70, 72, 136), (16, 16)),
    "tf32": (matmul("NT", "f32", 70, 72, 100, options=", precision=tf32"), (64, 64)),
    "int8": (linear("linear(x, w)", "i32", 70, 136, 400, "u8", "i8"), (64, 128)),
    "fp8": (linear(RESIDUAL, "bf16", 70, 136, 403, "fp8_e4m3", "fp8_e5m2"), (64, 64)),
    "block scales": (scaled(70, 200, 640), (64, 64)),
    "grouped": (grouped("bf16", 200, 40, 72, 136), (16, 24)),
    "f32": (linear(GATED, "f32", 150, 67, 145), (128, 32)),
    "f32 matmul TN": (matmul("TN", "f32", 45, 36, 70), (32, 32)),
    "f64": (linear(RESIDUAL, "f64", 70, 67, 145), (64, 64)),
    "f64 matmul TN": (matmul("TN", "f64", 45, 36, 70), (32, 32)),
    "conv1d": (convolution("f16", [75], 72, 40, [5], "stride=2, padding=3, dilation=2"), (64, 32)),
    "conv2d": (convolution("bf16", [13, 11], 80, 136, [3, 2], "stride=(2, 1), padding=(1, 2)"), (128, 128)),
    "conv3d": (convolution("bf16", [4, 5, 6], 16, 24, [3, 2, 3], "padding=1"), (128, 32)),
    "stem": (convolution("f16", [30, 28], 3, 64, [7, 7], "stride=2, padding=3"), (64, 64)),
    "f32 conv2d": (convolution("f32", [9, 11], 5, 40, [3, 3], "stride=(1, 2), padding=1"), (32, 32)),
    "f64 conv1d": (convolution("f64", [45], 6, 20, [4], "padding=2"), (32, 32)),
    # In each, the teams have unequal counts of steps.
    "split among warps": (linear(RESIDUAL, "bf16", 5, 203, 1419), (16, 32, 4)),
    "split, gated": (linear(GATED, "f16", 70, 136, 520), (64, 32, 2)),
    "split matmul TN": (matmul("TN", "bf16", 70, 72, 420), (64, 64, 2)),
    "split int8": (linear("linear(x, w)", "i32", 29, 136, 1700, "u8", "i8"), (32, 32, 4)),
    "split fp8": (linear(RESIDUAL, "bf16", 29, 136, 803, "fp8_e4m3", "fp8_e5m2"), (32, 32, 2)),
    "split grouped": (grouped("bf16", 200, 40, 72, 392), (16, 16, 2)),
    "split conv2d": (convolution("bf16", [13, 11], 40, 72, [3, 3], "padding=(1, 2)"), (64, 64, 2)),
}
FP8_CASES = ("fp8", "block scales", "split fp8")


def selected(case, arch):
    """The case's selection, with its tile if the target has room for that, and the site of its product."""
    document, tile = CASES[case]
    spec = check_spec(document, case)
    selection = Selection(spec, lower(spec, TARGETS[arch]), TARGETS[arch])
    (site,) = (site for site in selection.sites if site.task.flops)
    choices = ranked_choices(site.task, site.dims, selection.target)
    assert {choice.family for choice in choices} == {"portable"}
    sizes = ("tile_m", "tile_n", "split")
    fitting = [each for each in choices if tuple(filter(None, map(each.settings.get, sizes))) == tile]
    assert fitting or arch != "sm_90"
    # Only with two resident blocks does a kernel load weights before its wait.
    choice = min(fitting or choices, key=lambda each: each.settings["resident"] != 2)
    (built,) = selection.build([(site, choice)])
    assert not isinstance(built, Exception), built
    selection.choose(site, choice, built)
    return selection, site
