"""A residual network of 32 layers, and the same with one line computed wrongly."""

from dataclasses import replace

import kimectl

LAYERS, WIDTH = 32, 128
# The line, and what a faulty plan computes in its place.
MUTATIONS = {
    "zeroed weight": ("x18", "(0 * linear(h17, d17) + b17) / 4 + x17"),
    "dropped bias": ("x31", "linear(h30, d30) / 4 + x30"),
    "swapped operands": ("h25", "silu(linear(n25, u25)) * linear(n25, g25)"),
}


def deep_document(**changed):
    weights, ops = {}, {}
    for i in range(LAYERS):
        weights |= {f"{name}{i}": [WIDTH, WIDTH] for name in "gud"} | {f"{name}{i}": [WIDTH] for name in "sb"}
        ops[f"n{i}"] = f"rms_norm(x{i}, s{i})"
        ops[f"h{i}"] = f"silu(linear(n{i}, g{i})) * linear(n{i}, u{i})"
        ops[f"x{i + 1}"] = f"(linear(h{i}, d{i}) + b{i}) / 4 + x{i}"
    inputs = {"x0": ["t", WIDTH]}
    return {"dtype": "bf16", "dims": {"t": [16]}, "inputs": inputs, "weights": weights, "ops": ops | changed}


def mutated_plan(write_spec, line, wrong):
    """Its code computes `wrong` for that line, while its spec is the right one."""
    right = kimectl.compile(write_spec(**deep_document()))
    return replace(kimectl.compile(write_spec(**deep_document(**{line: wrong}))), spec=right.spec)
