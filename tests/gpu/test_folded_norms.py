"""A norm in the launch of the product before it."""

import numpy as np
import pytest

import kimectl
from kimectl.passes.pipeline import lower
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.verify.once import with_random_weights
from tests.folded_norms import FOLDED, spec_of
from tests.gpu.checks import covering, expected, faults


@pytest.mark.parametrize("name", FOLDED)
def test_each_kind_of_kernel_is_right_at_any_true_size(gpu, name):
    spec = spec_of(*FOLDED[name])
    selection = Selection(spec, lower(spec), gpu.target)
    selection.choose_by_model()
    plan, (site,), wrong = with_random_weights(assemble_plan(spec, [selection], {})), selection.sites, {}
    cases = [expected(plan, {"m": size}) for size in (site.dims["m"], 777, 1)]
    choices = covering(selection.ranked(site))
    for choice, built in zip(choices, selection.build((site, choice) for choice in choices), strict=True):
        assert choice.family == "tile_norm"
        selection.choose(site, choice, built)
        wrong[str(choice)] = faults(assemble_plan(spec, [selection], plan.values), cases)
    assert {choice: found for choice, found in wrong.items() if found} == {}


def test_a_large_mean_costs_no_accuracy_and_nan_stays_in_its_row():
    spec = spec_of(*FOLDED["two blocks"])
    plan = with_random_weights(kimectl.compile(spec.document))
    inputs, _ = expected(plan, {"m": 300})
    inputs["x"][:] = 0  # so that no rounding of the sum can fall the other way
    inputs["r"] += 500
    inputs["r"][7, 300] = np.nan
    with kimectl.load(plan) as loaded:
        found, wanted = loaded(inputs), kimectl.load(plan, "cpu")(inputs)
    assert np.isnan(found).any(axis=1).nonzero()[0].tolist() == [7]
    np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=1e-3)
