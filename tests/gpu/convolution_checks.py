"""Comparing the specs of convolutions.py with their reference."""

from kimectl.families.table import LAST_RESORTS
from kimectl.ir.ops import Convolution
from kimectl.planner.assemble import assemble_plan
from kimectl.spec.load import load_spec
from kimectl.verify.once import with_random_weights
from tests.gpu.checks import covering, expected, faults
from tests.selections import selected


def assert_right_at_every_batch(compile_spec, document):
    """The message names the launches, since the route that a geometry takes is not plain from its spec."""
    plan = with_random_weights(compile_spec(**document))
    cases = [expected(plan, {"n": size}) for size in (*document["dims"]["n"], 1)]
    steps = [f"{step.launch.kernel}: {step.choice}" for step in plan.programs[0].buckets[0].steps]
    assert faults(plan, cases) == [], "\n".join([str(document), *steps])


def assert_configurations_are_right(path, target, most=None):
    """For a spec of one convolution. The first `most` of the covering choices differ the most."""
    spec = load_spec(path)
    selection = selected(spec, target=target)
    plan, batch = with_random_weights(assemble_plan(spec, [selection], {})), spec.buckets[0]["n"]
    cases = [expected(plan, {"n": size}) for size in (batch, batch // 3)]
    (site,), wrong = [site for site in selection.sites if isinstance(site.task.op, Convolution)], {}
    assert target.name != "sm_90a" or selection.choices[site].family not in LAST_RESORTS
    choices = covering(selection.ranked(site))[:most]
    for choice, built in zip(choices, selection.build((site, choice) for choice in choices), strict=True):
        selection.choose(site, choice, built)
        wrong[str(choice)] = faults(assemble_plan(spec, [selection], plan.values), cases)
    assert {choice: found for choice, found in wrong.items() if found} == {}
