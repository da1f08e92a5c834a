"""Every family under compute-sanitizer's memcheck, with each buffer in an allocation of its own."""

import pytest

from kimectl.families.table import FAMILIES
from kimectl.passes.pipeline import lower
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.verify.once import random_inputs
from kimectl.verify.sanitizer import judge, memcheck
from tests.family_cases import assignments, cases


def plans(group, target):
    """The group's specs as the cost model plans them, and again for each family that it passes over."""
    wanted = [(spec, None, None) for spec in cases()[group]]
    assigned = assignments(target)
    assert assigned.keys() == FAMILIES.keys()
    wanted += [
        (selection.spec, site, choice) for own, selection, site, choice in assigned.values() if own == group
    ]
    found = {}
    for spec, site, choice in wanted:
        selection = Selection(spec, lower(spec, target), target)
        if choice:
            (built,) = selection.build([(site, choice)])
            assert not isinstance(built, Exception), f"{choice}: {built}"
            selection.choose(site, choice, built)
        selection.choose_by_model()
        plan = assemble_plan(spec, [selection], {})
        found[plan.key] = plan
    return found.values()


def calls(group, target, folder):
    """At the bucket's size, and at an odd one below it."""
    for index, plan in enumerate(plans(group, target)):
        plan.save(path := folder / f"{index}.kime")
        largest = dict(plan.programs[0].buckets[-1].dims)
        for dims in (largest, {name: size // 2 | 1 for name, size in largest.items()}):
            yield path, random_inputs(plan, dims), dims


@pytest.mark.parametrize("group", cases())
def test_clean_under_memcheck(gpu, tmp_path, group):
    judge(memcheck(list(calls(group, gpu.target, tmp_path)), gpu), group)
