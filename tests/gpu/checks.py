"""Comparing a plan on the GPU with its NumPy reference."""

import random

import numpy as np

import kimectl
from kimectl.passes.pipeline import lower
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.verify.once import random_inputs, with_random_weights
from kimectl.verify.tolerance import compare_arrays
from tests.tolerances import output_tolerance

# Settings that a kernel reads at run time, of which it is enough to try none and some.
AMOUNTS = ("band", "early", "prefetch", "ahead", "scouts", "scouted", "pace")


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


def covering(choices, beside=()):
    """A few choices among which, with those `beside`, each value of each setting occurs in each family."""

    def features(choice):
        return {
            (choice.family, name, bool(value) if name in AMOUNTS else value)
            for name, value in choice.settings.items()
        }

    pool, picked = random.Random(0).sample(choices, len(choices)), []
    uncovered = set().union(*map(features, pool)).difference(*map(features, beside))
    while uncovered:
        picked.append(max(pool, key=lambda choice: len(features(choice) & uncovered)))
        uncovered -= features(picked[-1])
    return picked


def assert_every_kind_is_right(path, gpu, m):
    """For a spec of one launch, whose dim `m` has this one bucket."""
    spec = load_spec(path)
    selection = Selection(spec, lower(spec), gpu.target)
    selection.choose_by_model()
    plan = with_random_weights(assemble_plan(spec, [selection], {}))
    cases = [expected(plan, {"m": size}) for size in (m, m // 3)]
    (site,), wrong = selection.sites, {}
    choices = covering(selection.ranked(site))
    choices += covering(
        [each for choice in choices for each in choice.variants(site.task, site.dims)], choices
    )
    for choice, built in zip(choices, selection.build((site, choice) for choice in choices), strict=True):
        selection.choose(site, choice, built)
        wrong[str(choice)] = faults(assemble_plan(spec, [selection], plan.values), cases)
    assert {choice: found for choice, found in wrong.items() if found} == {}
