"""The specs of one plain product and of one plain convolution."""

from collections.abc import Sequence

from kimectl.dtypes import DType
from kimectl.spec.check import check_spec
from kimectl.spec.model import Spec

DIRECTIONS = ("forward", "dgrad", "wgrad")


def product_spec(m: int, n: int, k: int, operands: DType = DType.BF16, output: DType | None = None) -> Spec:
    """`y = linear(x, w)`, named MxNxK."""
    document = {
        "name": f"{m}x{n}x{k}",
        "dtype": str(output or operands),
        "inputs": {"x": {"shape": [m, k], "dtype": str(operands)}},
        "weights": {"w": {"shape": [n, k], "dtype": str(operands)}},
        "ops": {"y": "linear(x, w)"},
    }
    return check_spec(document, f"the product {m}x{n}x{k}")


def convolution_spec(sizes: Sequence[int], direction: str = "forward", dtype: DType = DType.BF16) -> Spec:
    """One of `DIRECTIONS` of a square convolution with a padding of `taps // 2`, named by its sizes."""
    batch, side, channels, filters, taps, stride = sizes
    reduced = (side + taps // 2 * 2 - taps) // stride + 1
    x, dy = {"x": [batch, side, side, channels]}, {"dy": [batch, reduced, reduced, filters]}
    w, options = {"w": [filters, channels, taps, taps]}, f"stride={stride}, padding={taps // 2}"
    parts: dict[str, dict[str, object]] = {
        "forward": {"inputs": x, "weights": w, "ops": {"y": f"conv2d(x, w, {options})"}},
        "dgrad": {"inputs": dy, "weights": w, "ops": {"dx": f"conv2d_dgrad(dy, w, {options}, size={side})"}},
        "wgrad": {"inputs": x | dy, "ops": {"dw": f"conv2d_wgrad(x, dy, {options}, size={taps})"}},
    }
    name = "x".join(map(str, sizes)) + ("" if direction == "forward" else f"-{direction}")
    return check_spec({"name": name, "dtype": str(dtype), **parts[direction]}, f"the convolution {name}")
