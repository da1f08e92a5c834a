"""The launches of convolutions with wide groups, and their tensor maps."""

import pytest

import kimectl
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.families.sm90.gemm import mapping_of
from kimectl.families.sm90.sections import Sections
from kimectl.families.table import ranked_choices
from kimectl.passes.pipeline import lower
from kimectl.plan.launch import MapArgument
from kimectl.spec.load import load_spec
from tests.compile.test_convolution_plans import families
from tests.compile.test_planner import check_launches
from tests.gpu.convolutions import WIDE_GROUPS, in_groups

pytestmark = pytest.mark.filterwarnings("ignore:.*no tensor-core kernel")


def task_of(write_spec, *sizes, outputs=("y",)):
    (task,) = lower(load_spec(write_spec(**in_groups(*sizes, outputs=outputs)))).tasks
    return task


@pytest.mark.parametrize("name", WIDE_GROUPS)
def test_launches_are_sound_and_none_is_direct(compile_spec, name):
    plan = compile_spec(**WIDE_GROUPS[name])
    check_launches(plan)
    assert "direct" not in families(plan)
    arguments = [each for step in plan.programs[0].buckets[0].steps for each in step.launch.arguments]
    for walk in (each.im2col for each in arguments if isinstance(each, MapArgument) and each.im2col):
        limit = {1: 32768, 2: 128, 3: 16}[len(walk.lower)]
        assert all(-limit <= corner < limit for corner in walk.lower + walk.upper)


@pytest.mark.parametrize(
    ("sizes", "sections"),
    [
        (((8, 8), 6, 32, 32, 3), Sections(3, paired=True)),
        (((8, 8), 5, 32, 32, 3), Sections(5, 2, own_axis=True)),
        (((8, 8), 6, 32, 128, 3), Sections(6, 2, own_axis=True)),
        (((8, 8), 6, 40, 40, 1), Sections(6, 3, own_axis=True)),
        (((8, 8), 6, 128, 128, 3), Sections(6)),
        (((8, 8), 6, 112, 112, 3), Sections(6, own_axis=True)),
        (((8, 8), 6, 48, 48, 3, 1, 17), Sections(6, 3)),
        (((8, 8), 6, 40, 40, 3, 1, 17), None),
        (((200,), 16, 48, 48, 128, 1, 64), Sections(16, 3, own_axis=True)),
        (((4, 4, 4), 6, 48, 48, 3), Sections(6, 3)),
        (((4, 4, 4), 6, 96, 96, 3), None),
    ],
)
def test_a_stage_never_multiplies_a_neighbours_channels(write_spec, sizes, sections):
    mapping = mapping_of(task_of(write_spec, *sizes))
    assert (mapping and mapping.sections) == sections


@pytest.mark.parametrize(
    ("channels", "filters", "output", "family", "layout"),
    [
        (24, 8, "y", "product", "filter"),
        (24, 8, "dx", "depthwise", "dense"),
        (16, 24, "y", "depthwise", "dense"),
        (16, 24, "dx", "product", "filter"),
        (20, 24, "y", "direct", "dense"),
        (24, 20, "y", "direct", "dense"),
    ],
)
def test_the_widths_choose_the_family(compile_spec, channels, filters, output, family, layout):
    plan = compile_spec(**in_groups((8, 8), 4, channels, filters, 3, outputs=[output]))
    slots = {slot.weight: slot.layout for slot in plan.programs[0].slots}
    assert (families(plan), slots["w"]) == ([family], layout)


def test_a_pair_of_groups_is_one_tile(write_spec):
    choices = ranked_choices(task_of(write_spec, (14, 14), 8, 32, 40, 3), {"n": 5}, DEFAULT_TARGET)
    assert {(each.family, each.settings["tile_n"], each.settings["cluster_n"]) for each in choices} == {
        ("tile", 80, 1)
    }


def test_another_target_has_tensor_cores_for_the_forward_direction(write_spec):
    plan = kimectl.compile(write_spec(**WIDE_GROUPS["pairs of 32"]), arch="sm_80", warn=lambda text: None)
    assert families(plan) == ["portable", "direct"]
