"""Specs whose norm joins the launch of their product."""

from kimectl.spec.load import spec_from_dict
from tests.documents import typed

RESIDUAL = {"s": "linear(x, w) + b + r", "y": "layer_norm(s, g, b)"}
# The lines, the rows, the columns and the dtype.
FOLDED = {
    "two blocks": (RESIDUAL, 8000, 384, "f16"),
    "several tiles each": (RESIDUAL, 40000, 128, "bf16"),
    "four blocks": ({"s": "linear(x, w) + r", "y": "layer_norm(s, g)"}, 1500, 512, "f16"),
    "rms, and work after it": (
        {"s": "relu(linear(x, w))", "y": "silu(rms_norm(s, g)) + r"},
        20000,
        96,
        "bf16",
    ),
}


def spec_of(lines, rows, columns, dtype, **more):
    return spec_from_dict(
        {
            "dtype": dtype,
            "dims": {"m": [rows]},
            "inputs": {"x": ["m", 136], "r": ["m", columns]},
            "weights": {"w": [columns, 136], "b": [columns], "g": typed("f32", columns)},
            "ops": lines,
            "device_sizes": True,
        }
        | more
    )
