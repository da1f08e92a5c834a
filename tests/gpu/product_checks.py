"""Running products on chosen values, on the plain family, and after a refit."""

import kimectl
from kimectl.families.table import Choice
from kimectl.passes.pipeline import lower
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.spec.check import check_spec
from kimectl.verify.once import random_inputs, with_random_weights
from kimectl.verify.samples import distributions, random_array
from kimectl.verify.tolerance import compare_arrays
from tests.gpu.checks import assert_right
from tests.selections import lower_exactly
from tests.tolerances import output_tolerance


def both(plan, weights, *cases):
    """For each case of inputs, the GPU's result and the reference's. `weights` replace random ones."""
    plan = with_random_weights(plan)
    with kimectl.load(plan) as device, kimectl.load(plan, "cpu") as host:
        for loaded in (device, host) if weights else ():
            loaded.refit(weights, partial=True)
        return [(device(inputs), host(inputs)) for inputs in cases]


def fault(plan, result, reference):
    allowed = output_tolerance(check_spec(plan.spec, plan.name), "y")
    return compare_arrays(result, reference, allowed).fault


def assert_refits(plan, sizes):
    """New weights take the place of those that the plan was loaded with."""
    spread = distributions(check_spec(plan.spec, plan.name))
    weights = {each.name: random_array(each, spread[each.name], {}, seed=7) for each in plan.weights}
    ((result, reference),) = both(plan, weights, random_inputs(plan, sizes))
    assert not fault(plan, result, reference)


def assert_plain_is_right(case, target):
    """As the last resort, on the layouts of the faster families, and as the reference in f64."""
    spec = case.spec
    for lowering in (lower, lower_exactly):
        selection = Selection(spec, lowering(spec, target), target)
        last = [site for site in selection.sites if site.task.name == "y"]
        for site, built in zip(
            last, selection.build((site, Choice("plain", {})) for site in last), strict=True
        ):
            selection.choose(site, Choice("plain", {}), built)
        selection.choose_by_model()
        assert_right(assemble_plan(spec, [selection], {}), *case.sizes)
