"""Comparing a plan on the GPU with its NumPy reference."""

import random
from dataclasses import replace

import numpy as np

import kimectl
from kimectl.ir import ops
from kimectl.passes.pipeline import lower
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection, twins
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.tune.tuner import context_for
from kimectl.tune.worker import TuningWorker
from kimectl.verify.host_check import HostCheck
from kimectl.verify.once import random_inputs, with_random_weights
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import References
from kimectl.verify.tolerance import compare_arrays
from kimectl.verify.tools import DeviceTools
from tests.tolerances import output_tolerance

# Settings that a kernel reads at run time, of which it is enough to try none and some.
AMOUNTS = ("band", "early", "prefetch", "ahead", "scouts", "scouted", "pace")


def expected(plan, sizes):
    """Random inputs at these sizes, and the reference's outputs. Any state starts as zeros."""
    inputs = random_inputs(plan, sizes)
    return inputs, by_name(plan, kimectl.load(plan, "cpu")(inputs))


def faults(plan, cases):
    """What is wrong with the plan's outputs in each case that `expected` made."""
    spec, found = check_spec(plan.spec, plan.name), []
    with kimectl.load(plan) as loaded:
        for inputs, references in cases:
            outputs = {name: np.zeros_like(reference) for name, reference in references.items()}
            if plan.state:
                loaded.reset()
            loaded(inputs, out=outputs)
            found += _differences(plan, spec, inputs, outputs, references)
    return found


def _differences(plan, spec, inputs, outputs, references):
    drawn = {line.name for line in spec.lines if line.value.op is ops.SAMPLE}
    for name, reference in references.items():
        found = name in drawn and HostCheck(plan, inputs).compare_draws(name, outputs[name], outputs)
        if fault := (found or compare_arrays(outputs[name], reference, output_tolerance(spec, name))).fault:
            yield f"'{name}' {list(reference.shape)} {fault}"


def by_name(plan, result):
    return result if isinstance(result, dict) else {plan.outputs[0].name: result}


def step_faults(plan, calls, state=None):
    """What differs where the GPU and the CPU each make these calls in turn, on state of these sizes."""
    spec, found = check_spec(plan.spec, plan.name), []
    with kimectl.load(plan, state=state) as loaded, kimectl.load(plan, "cpu", state=state) as reference:
        for number, inputs in enumerate(calls):
            results = (by_name(plan, each(inputs)) for each in (loaded, reference))
            found += [f"call {number}: {each}" for each in _differences(plan, spec, inputs, *results)]
    return found


def state_fault(plan, gpu, tensors):
    """What is wrong with any line or the state after a call. `tensors` has its inputs and its state."""
    state = {each.name: tensors[each.name] for each in plan.state}
    inputs = {each.name: tensors[each.name] for each in plan.inputs}
    return HostCheck(plan, inputs, state=state).verify({}, gpu).fault


def verified_faults(plan, *sizes):
    """What `bench` would refuse the plan for at each of these sizes. It uses random weights and state."""
    spec, references = check_spec(plan.spec, plan.name), References(DeviceTools())
    found = {str(dims): PlanUnderTest(plan, references.at(spec, dims), 0).verify().fault for dims in sizes}
    return {dims: fault for dims, fault in found.items() if fault}


def choice_faults(spec, gpu, wanted=lambda site: True):
    """What the tuner would reject among `covering` choices and their variants, at each wanted site."""
    selection, worker, found = Selection(spec, lower(spec, gpu.target), gpu.target), TuningWorker("cuda"), {}
    selection.choose_by_model()
    for site in filter(wanted, twins(selection.sites)):
        worker.open(replace(context_for(selection, site), rotation_bytes=0))
        choices = _kinds(selection, site)
        for choice, built in zip(choices, selection.build((site, choice) for choice in choices), strict=True):
            found[f"{site}: {choice}"] = worker.admit(0, built.kernel, built.launch)
    assert found
    return {choice: fault for choice, fault in found.items() if fault}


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


def _kinds(selection, site):
    choices = covering(selection.ranked(site)) or selection.ranked(site)[:1]
    variants = [each for choice in choices for each in choice.variants(site.task, site.dims)]
    return choices + covering(variants, choices)


def assert_every_kind_is_right(path, gpu, m):
    """For a spec of one launch, whose dim `m` has this one bucket."""
    spec = load_spec(path)
    selection = Selection(spec, lower(spec), gpu.target)
    selection.choose_by_model()
    plan = with_random_weights(assemble_plan(spec, [selection], {}))
    cases = [expected(plan, {"m": size}) for size in (m, m // 3)]
    (site,), wrong = selection.sites, {}
    choices = _kinds(selection, site)
    for choice, built in zip(choices, selection.build((site, choice) for choice in choices), strict=True):
        selection.choose(site, choice, built)
        wrong[str(choice)] = faults(assemble_plan(spec, [selection], plan.values), cases)
    assert {choice: found for choice, found in wrong.items() if found} == {}
