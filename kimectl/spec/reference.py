"""A whole spec, run with NumPy."""

from collections.abc import Callable, Iterator, Mapping

from kimectl.base.dtypes import Array
from kimectl.ops.node import TENSOR
from kimectl.ops.reference import evaluate
from kimectl.ops.rounding import round_to
from kimectl.spec.model import Line, Spec

# Changes a line's value before it is rounded.
Disturb = Callable[[Line, Array], Array]


def reference_lines(
    spec: Spec, tensors: Mapping[str, Array], disturb: Disturb | None = None
) -> Iterator[tuple[Line, Array]]:
    """Each line that an output needs, with its value, for the inputs and weights in `tensors`."""
    lines = spec.lines_behind(output.name for output in spec.outputs)
    last_reader = {node.name: line for line in lines for node in line.value.walk() if node.op == TENSOR}
    values = dict(tensors)
    for line in lines:
        value = evaluate(line.value, values)
        values[line.tensor.name] = round_to(disturb(line, value) if disturb else value, line.tensor.dtype)
        yield line, values[line.tensor.name]
        # Only live values are kept, so that memory does not grow with the number of lines.
        for node in line.value.walk():
            if last_reader.get(node.name) is line:
                values.pop(node.name, None)


def run_reference(
    spec: Spec, tensors: Mapping[str, Array], disturb: Disturb | None = None
) -> dict[str, Array]:
    """The outputs, in their own dtypes."""
    lines = reference_lines(spec, tensors, disturb)
    found = {line.tensor: value for line, value in lines if line.tensor in spec.outputs}
    return {output.name: found[output] for output in spec.outputs}
