"""Which launches a decoder's step gets, and that its kernels compile without spilling."""

import itertools
from dataclasses import replace

import pytest

from kimectl.base.targets import TARGETS
from kimectl.passes.explain import explain_program
from kimectl.passes.pipeline import lower
from kimectl.plan.launch import Pointer
from kimectl.planner.assemble import assemble_program
from kimectl.planner.selection import Selection
from tests.decoding_specs import CACHED, FEW_ROWS, cached_spec, few_rows, streamed


def chosen(spec, arch="sm_90a"):
    selection = Selection(spec, lower(spec, TARGETS[arch]), TARGETS[arch])
    selection.choose_by_model()
    return selection


def families(spec, arch="sm_90a"):
    """Those of each bucket's launches."""
    selection = chosen(spec, arch)
    assert not any(built.spill_penalty for built in selection.built.values())
    return [[selection.choices[site].family for site in chain] for chain in selection.chains]


@pytest.mark.parametrize("name", FEW_ROWS)
def test_a_few_rows_take_one_launch_with_their_norm(name):
    assert families(few_rows(*FEW_ROWS[name])) == [["gemv"]]


@pytest.mark.parametrize(
    "change",
    [{"dims": {"m": [9]}}, {"batch_invariant": True}, {"device_sizes": False}, {"outputs": ["n", "y"]}],
)
def test_otherwise_the_norm_is_stored(change):
    ((first, _),) = families(few_rows(*FEW_ROWS["gated"], **change))
    assert first == "norm"


@pytest.mark.parametrize("quantize", [None, "lossless"])
def test_prefetches_lie_apart_inside_weights_that_are_still_to_be_streamed(quantize):
    program, ranges = assemble_program(chosen(spec := streamed(quantize))), {}
    allowed = {"s": {"gate", "down"}, "h": {"gate", "down"}, "y": {"down"}}
    for step in (each for each in program.buckets[0].steps if each.choice.startswith("gemv")):
        given = step.launch.arguments[-4:]
        own = [(start, count.size * 1024) for start, count in (given[:2], given[2:]) if count.size]
        assert {start.buffer for start, _ in own} <= allowed.pop(step.line)
        assert own or step.line == "y"
        for start, size in own:
            ranges.setdefault(start.buffer, []).append((start.offset, start.offset + size))
    assert not allowed
    for slot in program.slots:
        edges = [0, *itertools.chain(*sorted(ranges.get(slot.weight, []))), slot.bytes]
        assert edges == sorted(edges)
    assert explain_program(spec, program).current


def test_any_other_launch_that_names_a_strange_weight_is_not_of_the_present_passes():
    program = assemble_program(chosen(spec := streamed()))
    steps = tuple(
        replace(each, launch=replace(each.launch, arguments=(*each.launch.arguments, Pointer("down"))))
        if each.line == "t"
        else each
        for each in program.buckets[0].steps
    )
    changed = replace(program, buckets=(replace(program.buckets[0], steps=steps),))
    assert not explain_program(spec, changed).current


@pytest.mark.parametrize("name", CACHED)
def test_a_few_tokens_are_turned_appended_and_attended_in_one_launch(name):
    before = "append" if name == "as they come" else "prepare"
    assert families(cached_spec(*CACHED[name])) == [["split_attention"], [before, "attention"]]


def test_other_gpus_attend_on_their_tensor_cores():
    assert families(cached_spec(*CACHED["llama"]), "sm_80") == [
        ["split_attention"],
        ["prepare", "portable_attention"],
    ]


def test_an_invariant_plan_has_one_kind_of_attention():
    assert families(cached_spec(*CACHED["llama"], batch_invariant=True)) == [["prepare", "attention"]] * 2
