"""The spec of one plain product."""

from kimectl.dtypes import DType
from kimectl.spec.check import check_spec
from kimectl.spec.model import Spec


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
