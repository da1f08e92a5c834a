"""The specs of one plain product and of one plain convolution."""

from collections.abc import Sequence

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.spec.check import check_spec
from kimectl.spec.model import Spec

DIRECTIONS = ("forward", "dgrad", "wgrad")


def product_spec(
    m: int,
    n: int,
    k: int,
    operands: DType = DType.BF16,
    output: DType | None = None,
    *,
    batch: int = 1,
    suffix: str = "",
) -> Spec:
    """`y = linear(x, w)`, named MxNxK and then `suffix`. In a batch, each x has a w of its own."""
    name, each = f"{m}x{n}x{k}{suffix}", [batch] if batch > 1 else []
    document = {
        "name": name,
        "dtype": str(output or operands),
        "inputs": {"x": {"shape": [*each, m, k], "dtype": str(operands)}},
        "weights": {"w": {"shape": [*each, n, k], "dtype": str(operands)}},
        "ops": {"y": "matmul(x, w.T)" if each else "linear(x, w)"},
    }
    return check_spec(document, f"the product {name}")


def half_window(taps: int, dilation: int) -> int:
    return (dilation * (taps - 1) + 1) // 2


def convolution_spec(
    sizes: Sequence[int],
    direction: str = "forward",
    dtype: DType = DType.BF16,
    *,
    padding: int | None = None,
    dilation: int = 1,
    groups: int = 1,
    suffix: str = "",
) -> Spec:
    """One of `DIRECTIONS` of a square convolution, named by its sizes, padded by default by `half_window`."""
    batch, side, channels, filters, taps, stride = sizes
    name = "x".join(map(str, sizes)) + suffix + ("" if direction == "forward" else f"-{direction}")
    window = dilation * (taps - 1) + 1
    padding = half_window(taps, dilation) if padding is None else padding
    reduced = (side + 2 * padding - window) // stride + 1
    if channels % groups or filters % groups:
        raise InputError(f"{groups} groups must divide both {channels} channels and {filters} filters")
    if reduced < 1:
        raise InputError(f"a window of {window} does not fit a side of {side} with a padding of {padding}")
    x, dy = {"x": [batch, side, side, channels]}, {"dy": [batch, reduced, reduced, filters]}
    w = {"w": [filters, channels // groups, taps, taps]}
    options = f"stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
    parts: dict[str, dict[str, object]] = {
        "forward": {"inputs": x, "weights": w, "ops": {"y": f"conv2d(x, w, {options})"}},
        "dgrad": {"inputs": dy, "weights": w, "ops": {"dx": f"conv2d_dgrad(dy, w, {options}, size={side})"}},
        "wgrad": {"inputs": x | dy, "ops": {"dw": f"conv2d_wgrad(x, dy, {options}, size={taps})"}},
    }
    return check_spec({"name": name, "dtype": str(dtype), **parts[direction]}, f"the convolution {name}")
