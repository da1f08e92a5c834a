"""Small plans for the runtime's tests, with seeded weights and the NumPy reference to check them by."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np

import kimectl
from kimectl.spec.check import check_spec
from kimectl.verify.tolerance import compare_arrays
from tests.tolerances import output_tolerance

# Three launches with values in the arena. One weight has a source, and one is stored transposed.
MLP = """
name: mlp
dtype: f16
dims: {tokens: [4, 64, 256], hidden: 256, inner: 512}
inputs:
  x: [tokens, hidden]
weights:
  norm: [hidden]
  gate: {shape: [inner, hidden], from: mlp.gate.weight}
  up: {shape: [inner, hidden], transpose: true}
  down: [hidden, inner]
ops:
  n: rms_norm(x, norm, eps=1e-5)
  h: silu(linear(n, gate)) * linear(n, up)
  y: linear(h, down) + x
"""
# Two inputs and two outputs. The converted activation lives in scratch.
MIXED = """
name: mixed
dtype: f32
dims: {tokens: [8, 128, 2048]}
inputs:
  x: [tokens, 256]
  skip: [tokens, 128]
weights:
  w: {shape: [128, 256], dtype: f16}
ops:
  y: linear(cast(x, f16), w)
  z: y + skip
outputs: [y, z]
"""


@cache
def compiled(spec, arch=None):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "spec.yaml")
        path.write_text(spec)
        return kimectl.compile(path, arch=arch)


def weights(spec, seed=0):
    """As a checkpoint stores them, by the weights' own names."""
    random = np.random.default_rng(seed)
    return {
        each.name: (
            random.standard_normal(each.stored_shape) * (each.columns**-0.5 if each.rows > 1 else 1)
        ).astype(each.dtype.numpy)
        for each in compiled(spec).weights
    }


def inputs(spec, tokens, seed=0):
    random = np.random.default_rng([seed, tokens])
    return {
        each.name: random.standard_normal((tokens, *each.shape[1:])).astype(each.dtype.numpy)
        for each in compiled(spec).inputs
    }


def loaded(spec, values=None, device="cuda"):
    plan = kimectl.load(compiled(spec), device)
    plan.refit(values or weights(spec))
    return plan


def on_gpu(arrays):
    import torch

    return {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}


def poisoned(spec, tokens):
    """The outputs, on the GPU and full of NaN."""
    outputs = compiled(spec).outputs
    return on_gpu(
        {each.name: np.full((tokens, *each.shape[1:]), np.nan, each.dtype.numpy) for each in outputs}
    )


def on_host(array):
    if hasattr(array, "cpu"):
        return array.detach().cpu().numpy()
    return array.get() if hasattr(array, "get") else np.asarray(array)


def assert_right(spec, result, given, values=None):
    """`result` is what the reference makes of the inputs `given`, with these weights or else seed 0's."""
    wanted = loaded(spec, values, "cpu")({name: on_host(array) for name, array in given.items()})
    wanted, result = (each if isinstance(each, dict) else {"y": each} for each in (wanted, result))
    assert result.keys() == wanted.keys()
    checked = check_spec(compiled(spec).spec, "spec")
    for name, reference in wanted.items():
        got = on_host(result[name])
        assert (got.shape, got.dtype) == (reference.shape, reference.dtype)
        fault = compare_arrays(got, reference, output_tolerance(checked, name)).fault
        assert not fault, f"{name} {fault}"


def stall():
    """Keeps torch's current stream busy for some 20 ms, so that work which ignores its order overtakes it."""
    import torch

    torch.cuda._sleep(40_000_000)


def captured(call):
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph
