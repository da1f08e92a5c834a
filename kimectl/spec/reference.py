"""A whole spec, run with NumPy."""

from collections.abc import Mapping

from kimectl.dtypes import Array
from kimectl.ops.node import TENSOR
from kimectl.ops.reference import evaluate
from kimectl.ops.rounding import round_to
from kimectl.spec.model import Spec


def run_reference(spec: Spec, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs, in their own dtypes, for the inputs and weights in `tensors`."""
    outputs = [output.name for output in spec.outputs]
    last_reader = {node.name: line for line in spec.lines for node in line.value.walk() if node.op == TENSOR}
    values = dict(tensors)
    for line in spec.lines:
        values[line.tensor.name] = round_to(evaluate(line.value, values), line.tensor.dtype)
        # Only live values are kept, so that memory does not grow with the number of lines.
        for node in line.value.walk():
            if last_reader.get(node.name) is line and node.name not in outputs:
                values.pop(node.name, None)
    return {name: values[name] for name in outputs}
