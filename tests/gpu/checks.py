"""Comparing a plan on the GPU with its NumPy reference."""

import numpy as np

import kimectl
from kimectl.bench.accuracy import compare_arrays, output_tolerance
from kimectl.bench.once import random_inputs, with_random_weights
from kimectl.spec.check import check_spec


def expected(plan, sizes):
    """Random inputs at these sizes, and the reference's outputs."""
    inputs = random_inputs(plan, sizes)
    result = kimectl.load(plan, "cpu")(inputs)
    return inputs, result if isinstance(result, dict) else {plan.outputs[0].name: result}


def faults(plan, cases):
    """What is wrong with the plan's outputs in each case that `expected` made."""
    spec, found = check_spec(plan.spec, plan.name), []
    with kimectl.load(plan) as loaded:
        for inputs, references in cases:
            outputs = {name: np.zeros_like(reference) for name, reference in references.items()}
            loaded(inputs, out=outputs)
            for name, reference in references.items():
                if fault := compare_arrays(outputs[name], reference, output_tolerance(spec, name)).fault:
                    found.append(f"'{name}' {list(reference.shape)} {fault}")
    return found


def assert_right(stripped, *sizes):
    plan = with_random_weights(stripped)
    assert faults(plan, [expected(plan, each) for each in sizes or [{}]]) == []
