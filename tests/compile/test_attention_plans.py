"""Attention's families: which is chosen, and that their kernels compile without spilling."""

from dataclasses import replace

import pytest

from kimectl.base.targets import DEFAULT_TARGET, TARGETS
from kimectl.families.attention.hopper import Config
from kimectl.families.table import ranked_choices
from kimectl.planner.kernels import build_all
from tests.attention_cases import CASES, RAGGED, Case, choices


def built(case, chosen, target=DEFAULT_TARGET):
    return build_all([(choice.kernel(case.task, target), case.dims) for choice in chosen])


@pytest.mark.parametrize("name", CASES)
def test_each_family_compiles_each_feature_without_spilling(name):
    leaders = [ranked[0] for ranked in choices(CASES[name], DEFAULT_TARGET).values()]
    assert {each.spill_penalty for each in built(CASES[name], leaders)} == {0}


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_target_has_tensor_cores_for_the_largest_heads(target):
    case = Case(RAGGED, options="causal=True", size=256)
    chosen = ranked_choices(case.task, case.dims, target, count=1)
    assert chosen[0].family == ("attention" if target == DEFAULT_TARGET else "portable_attention")
    assert built(case, chosen, target)[0].spill_penalty == 0


def test_what_does_not_suit_tensor_cores_gets_the_plain_kernel():
    tasks = [CASES["f32"].task, CASES["odd size"].task, replace(CASES["plain"].task, exact=True)]
    dims = {"b": 2, "m": 9, "n": 9}
    found = {choice.family for task in tasks for choice in ranked_choices(task, dims, DEFAULT_TARGET)}
    assert found == {"plain_attention"}


def test_a_block_starts_with_the_registers_that_its_warpgroups_share_out():
    """With fewer, the consumers would wait for theirs for ever."""
    case, smallest = CASES["plain"], {}
    for choice in sorted(
        choices(case, DEFAULT_TARGET)["attention"], key=lambda each: each.settings["tile_n"]
    ):
        config = Config(**choice.settings)
        if config.registers(case.size, reads_extras=False)[1]:
            smallest.setdefault((config.warpgroups, config.resident), choice)
    assert len(smallest) >= 4
    for choice, each in zip(smallest.values(), built(case, smallest.values()), strict=True):
        config = Config(**choice.settings)
        consumer, producer = config.registers(case.size, reads_extras=False)
        assert each.kernel.registers * (config.warpgroups + 1) >= consumer * config.warpgroups + producer


def test_invariance_fixes_the_blocks_of_keys():
    case = Case(RAGGED, settings={"batch_invariant": True})
    buckets = [{"b": 256, "m": rows} for rows in (16, 128, 16384)]
    ranked = [each for dims in buckets for each in ranked_choices(case.task, dims, DEFAULT_TARGET)]
    ranked += [variant for each in ranked for variant in each.variants(case.task, buckets[0])]
    assert len({each.settings["tile_n"] for each in ranked}) == 1
    assert len({each.settings["tile_m"] for each in ranked}) > 1
