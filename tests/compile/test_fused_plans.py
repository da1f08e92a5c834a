"""Launches that several lines share compile for every family that takes them."""

import pytest

from kimectl.base.targets import TARGETS
from kimectl.planner.assemble import assemble_plan
from kimectl.spec.check import check_spec
from tests.compile.test_planner import check_launches
from tests.fused_specs import FUSED
from tests.selections import selected


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("arch", ["sm_90a", "sm_89"])
def test_a_fused_spec_has_sound_launches_and_no_spills(name, arch):
    spec = check_spec(FUSED[name].document, name)
    selection = selected(spec, target=TARGETS[arch])
    check_launches(assemble_plan(spec, [selection], {}), most_sizes=4)
    assert not any(built.spill_penalty or built.kernel.stack_bytes for built in selection.built.values())
