"""Seeded random specs against the reference, with guard bands round every buffer."""

import math
import os

import numpy as np
import pytest

import kimectl
from kimectl.base.sizes import resolve
from kimectl.ir.evaluation import evaluate, round_to
from kimectl.passes.pipeline import lower
from kimectl.runtime.arrays import download
from kimectl.runtime.core.device import context_of
from kimectl.runtime.core.resources import DeviceMemory, Stream, set_bytes
from kimectl.spec.check import check_spec
from kimectl.tensorio.values import whole
from kimectl.verify.by_lines import bind_bucket
from kimectl.verify.once import random_inputs, with_random_weights
from kimectl.verify.tolerance import compare_arrays, tolerance
from tests.random_specs import KINDS, random_spec

SEEDS = int(os.environ.get("KIMECTL_TEST_SEEDS", 3 * len(KINDS)))
GUARD_BYTES = 64 << 10
POISON = 0xFF  # NaN in every float type


def guarded_call(plan, inputs, dims, gpu):
    """The bytes of every buffer after one call, and the names of those whose guards it wrote to."""
    with context_of(gpu):
        stream, memory = Stream(), {}

        def allocate(name, size):
            memory[name] = DeviceMemory(size + 2 * GUARD_BYTES, name)
            set_bytes(memory[name].address, POISON, memory[name].bytes, stream.handle)
            stream.synchronize()
            return memory[name].address + GUARD_BYTES

        bind_bucket(plan, inputs, dims, gpu, allocate).run()
        found = {name: np.empty(each.bytes, np.uint8) for name, each in memory.items()}
        for name, array in found.items():
            download(array, memory[name].address, stream.handle)
    guards = np.r_[:GUARD_BYTES, -GUARD_BYTES:0]
    strayed = [name for name, array in found.items() if (array[guards] != POISON).any()]
    return {name: array[GUARD_BYTES:-GUARD_BYTES] for name, array in found.items()}, strayed


def line_faults(plan, inputs, dims, buffers):
    """Each line is judged from the device's values of those before it, so that no error is amplified."""
    spec = check_spec(plan.spec, plan.name)
    values = inputs | {weight.name: whole(weight, plan.values[weight.name]) for weight in plan.weights}
    stored = lower(spec).graph.buffers
    for line in spec.lines:
        name, dtype = line.name, line.output.dtype
        values[name] = reference = round_to(evaluate(line.value, values, dims), dtype)
        if name not in buffers or stored[name].layout != "dense":
            continue
        shape = resolve(line.output.shape, dims)
        values[name] = buffers[name][: math.prod(shape) * dtype.bytes].view(dtype.numpy).reshape(shape)
        # A few sums may all cancel by chance, so they are measured against the size of their terms.
        level = np.ones(8 * (reference.size < 32))
        pair = (np.append(each.astype(np.float64), level) for each in (values[name], reference))
        if fault := compare_arrays(*pair, tolerance(line.value, dtype)).fault:
            yield f"'{name}' {list(shape)} {fault}"


# These kinds have many forms, and compile quickly.
INDEXING = [
    (turn * len(KINDS) + KINDS.index(kind), 1)
    for kind in ("view", "concat", "embedding", "rope", "choice", "packed")
    for turn in range(3, 11)
]


@pytest.mark.parametrize(("seed", "lines"), [(seed, 2) for seed in range(SEEDS)] + INDEXING)
def test_a_random_spec_is_right_and_stays_in_bounds(compile_spec, gpu, seed, lines):
    document, calls = random_spec(seed, lines)
    plan = with_random_weights(compile_spec(**document))
    choices = [step.choice for bucket in plan.programs[0].buckets for step in bucket.steps]
    with kimectl.load(plan) as loaded:
        for dims in calls:
            case, inputs = f"at {dims}, by {choices}: {document}", random_inputs(plan, dims)
            buffers, strayed = guarded_call(plan, inputs, dims, gpu)
            strayed += [name for name, array in inputs.items() if array.tobytes() != buffers[name].tobytes()]
            assert not strayed, f"stray writes round or to {strayed} {case}"
            faults = list(line_faults(plan, inputs, dims, buffers))
            assert not faults, f"{faults} {case}"
            # In the runtime's arena, values share memory.
            outputs = {
                each.name: np.zeros(resolve(each.shape, dims), each.dtype.numpy) for each in plan.outputs
            }
            loaded(inputs, out=outputs)
            differing = [
                name for name, array in outputs.items() if array.tobytes() != buffers[name].tobytes()
            ]
            assert not differing, f"the runtime gives other bits for {differing} {case}"
