"""What the commands say of quantised weights."""

from collections.abc import Container

from kimectl.plan.model import Plan
from kimectl.tensorio.values import quantization_error


def quantization_lines(plan: Plan, names: Container[str]) -> list[str]:
    """One for each quantised weight among `names`, which all have values."""
    lines = []
    for weight in plan.weights:
        if weight.quantization and weight.name in names:
            error = quantization_error(plan.values[weight.name])
            loss = "quantisation error unknown" if error is None else f"quantisation error {error:.2%}"
            lines.append(f"  {weight.name}: {weight.quantization}, {loss}")
    return lines
