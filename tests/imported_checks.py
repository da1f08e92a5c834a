"""Running an imported model on the NumPy reference, with no compiler."""

import numpy as np

from kimectl.ir.evaluation import run_graph
from kimectl.passes.pipeline import lower
from kimectl.tensorio.values import whole


def as_array(tensor):
    return np.asarray(tensor.detach().double() if tensor.is_floating_point() else tensor)


def results(imported, inputs):
    """`inputs` are arrays or torch's tensors, by the spec's names."""
    spec, values = imported.spec, imported.values()
    tensors = {each.name: whole(each, values[each.name]) for each in spec.weights}
    for each in spec.inputs:
        given = inputs[each.name]
        tensors[each.name] = (given if isinstance(given, np.ndarray) else as_array(given)).astype(
            each.dtype.numpy
        )
    return run_graph(spec.graph, tensors)


def launches(spec):
    """Before the joins that only some buckets have."""
    return lower(spec).tasks


def ops_of(spec):
    return [node.op.name for line in spec.lines for node in line.value.walk()]


def assert_close(got, wanted, error=2e-6, name=""):
    """By the norm of the difference, as a share of the wanted one's. NaN fails."""
    wanted = wanted if isinstance(wanted, np.ndarray) else as_array(wanted)
    assert got.shape == wanted.shape, name
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    assert np.linalg.norm(got - wanted) <= error * np.linalg.norm(wanted), name
