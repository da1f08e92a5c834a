"""Every kind of product compiles to launches that stay inside their buffers."""

import pytest

from kimectl.base.targets import DEFAULT_TARGET, TARGETS
from kimectl.passes.pipeline import lower
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from tests.compile.test_planner import check_launches
from tests.host.product_specs import CASES
from tests.selections import lower_exactly, selected

ONE_OF_EACH_KIND = (
    "fp8: mixed block scales",
    "integer: batched tn",
    "matmul: odd tt",
    "matmul: tf32 linear",
    "grouped: odd K",
    "grouped: ragged",
)


@pytest.mark.parametrize("name", CASES)
def test_a_product_compiles_to_sound_launches(name):
    selection = selected(CASES[name].spec, lower, DEFAULT_TARGET)
    check_launches(assemble_plan(selection.spec, [selection], {}), most_sizes=4)


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_the_reference_is_the_plain_family_and_does_not_spill(name):
    selection = selected(CASES[name].spec, lower_exactly, DEFAULT_TARGET)
    last = selection.chains[0][-1]
    assert (selection.choices[last].family, selection.built[last].spill_penalty) == ("plain", 0)


@pytest.mark.parametrize("arch", TARGETS)
def test_every_target_has_a_family_for_every_product(arch):
    target = TARGETS[arch]
    for name, case in CASES.items():
        if target.has_fp8 or "fp8" not in name.lower():
            selection = Selection(case.spec, lower(case.spec, target), target)
            assert all(selection.ranked(site) for site in selection.sites), name


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_every_kind_of_product_compiles_for_the_oldest_and_newest_targets(arch):
    target = TARGETS[arch]
    for name in (name for name in ONE_OF_EACH_KIND if target.has_fp8 or not name.startswith("fp8")):
        selection = selected(CASES[name].spec, lower, target)
        check_launches(assemble_plan(selection.spec, [selection], {}), most_sizes=2)
