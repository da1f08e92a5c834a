"""A small plan built by hand, which needs no compiler."""

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.base.tensors import Tensor, Weight
from kimectl.checkpoints.loading import host_values
from kimectl.plan.launch import Integer, Launch, MapArgument, Pointer, Real
from kimectl.plan.model import Bucket, Buffer, Kernel, Plan, Program, Slot, Step
from kimectl.tensorio.values import whole


def sample_weights(layer=0):
    return (
        Weight("scale", (3,), DType.E4M3, "scale"),
        Weight("w", (3, 5), DType.BF16, f"layers.{layer}.w", transpose=True),
        Weight("bias", (3,), DType.F32, f"layers.{layer}.bias"),
    )


def sample_tensors(seed=0, layer=0):
    """A checkpoint's tensors for the sample plan, in small integers that every dtype holds exactly."""
    random = np.random.default_rng(seed)
    return {
        weight.source: random.integers(-8, 9, weight.stored_shape).astype(np.float32)
        for weight in sample_weights(layer)
    }


def sample_plan(stripped=False, layer=0):
    weights, tensors = sample_weights(layer), sample_tensors(layer=layer)
    kernels = tuple(
        Kernel(
            name,
            f"{name}_entry",
            40,
            0,
            0,
            1024,
            b"\x7fELF" + name.encode(),
            f"// é {name}\n",
            f".entry {name}\n",
        )
        for name in ("gemm", "copy")
    )
    copy = Launch("copy", (1, 1, 1), (32, 1, 1), (Pointer("w"),))
    arguments = (
        MapArgument("x", 2, (5, "tokens"), (16,), (8, 8), 0),
        Pointer("y"),
        Integer("tokens"),
        Real(0.1),
    )
    launch = Launch("gemm", (("cdiv", "tokens", 8), 1, 1), (128, 1, 1), arguments, overlap=True)
    step = Step("y", "tile [8x8]", True, ("*", "tokens", 30), 64, launch)
    buffers = (Buffer("h", 0, 256, False),)
    buckets = tuple(Bucket({"tokens": size}, (step,), buffers, 256 * size, 512 * size) for size in (1, 32))
    slots = tuple(
        Slot(each.name, "rows", 256 * at, each.bytes, copy, copy) for at, each in enumerate(weights)
    )
    document = {
        "dims": {"tokens": [1, 32], "layer": layer},
        "weights": {each.name: {"shape": list(each.shape), "from": each.source} for each in weights},
        "ops": {"y": "linear(x, w) * scale + bias"},
    }
    return Plan(
        "sample",
        document,
        (Tensor("x", ("tokens", 5), DType.BF16),),
        (Tensor("y", ("tokens", 3), DType.BF16),),
        weights,
        tuple(Program(arch, kernels, slots, buckets) for arch in ("sm_90a", "sm_80")),
        {} if stripped else {each.name: host_values(each, tensors[each.source]) for each in weights},
    )


def stored_values(weights, values):
    """The values as lists, under the names and in the orientation of a checkpoint."""
    arrays = {each: whole(each, values[each.name]).astype(float) for each in weights if each.name in values}
    return {each.source: (array.T if each.transpose else array).tolist() for each, array in arrays.items()}


def as_lists(tensors):
    return {name: array.tolist() for name, array in tensors.items()}


def plan_of(spec):
    """The CPU runs a plan's spec, so this stripped plan needs no kernels."""
    program = Program("sm_90a", (), (), tuple(Bucket(dims, (), (), 0, 0) for dims in spec.buckets))
    return Plan(spec.name, spec.document, spec.inputs, spec.outputs, spec.weights, (program,))
