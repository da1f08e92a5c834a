"""The kernels of a decoder's step against the NumPy reference."""

import numpy as np
import pytest

import kimectl
from kimectl.base.targets import TARGETS
from kimectl.passes.pipeline import lower
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.verify.once import with_random_weights
from tests.decoding_specs import CACHED, FEW_ROWS, cached_spec, few_rows, steps, streamed
from tests.gpu.checks import assert_right, choice_faults, covering, expected, faults


def each_kind(spec, target, family):
    """The cost model's plan, and then one for each of a few choices of this family."""
    selection = Selection(spec, lower(spec, target), target)
    selection.choose_by_model()
    yield "the first choice", (plan := with_random_weights(assemble_plan(spec, [selection], {})))
    for site in [site for site in selection.sites if selection.choices[site].family == family]:
        choices = covering([each for each in selection.ranked(site) if each.family == family])
        choices += covering(choices[0].variants(site.task, site.dims), choices)[:3]
        for choice, built in zip(choices, selection.build((site, each) for each in choices), strict=True):
            selection.choose(site, choice, built)
            yield str(choice), assemble_plan(spec, [selection], plan.values)


@pytest.mark.parametrize("name", FEW_ROWS)
def test_products_of_a_few_rows(gpu, name):
    spec, cases, wrong = few_rows(*FEW_ROWS[name], "f16" if name == "siblings" else "bf16"), [], {}
    for choice, plan in each_kind(spec, gpu.target, "gemv"):
        cases = cases or [expected(plan, {"m": rows}) for rows in {spec.dims["m"][0], 1}]
        wrong[choice] = faults(plan, cases)
    assert {choice: found for choice, found in wrong.items() if found} == {}


@pytest.mark.parametrize("quantize", [None, "lossless"])
def test_products_that_prefetch_for_later_ones(gpu, quantize):
    assert_right(kimectl.compile(streamed(quantize).document), {"m": 1})


def results(plan, device, poison, calls):
    with kimectl.load(plan, device) as loaded:
        for call in poison if device != "cpu" else ():
            loaded(call)
        return [loaded(call).astype(np.float64) for call in calls]


def wrong_rows(found, wanted, dtype):
    errors, sizes = (np.linalg.norm(each, axis=-1) for each in (found - wanted, wanted))
    return np.argwhere(~(errors <= 5 * dtype.roundoff * sizes))[:4].tolist()


def assert_steps_are_right(spec, target, family):
    (poison, calls), wanted, wrong = steps(spec), [], {}
    for choice, plan in each_kind(spec, target, family):
        wanted = wanted or results(plan, "cpu", poison, calls)
        found = results(plan, "cuda", poison, calls)
        wrong[choice] = [wrong_rows(*pair, spec.dtype) for pair in zip(found, wanted, strict=True)]
    assert {choice: rows for choice, rows in wrong.items() if any(rows)} == {}


@pytest.mark.parametrize("name", CACHED)
def test_steps_over_a_cache_that_held_nan(gpu, name):
    assert_steps_are_right(cached_spec(*CACHED[name]), gpu.target, "split_attention")


@pytest.mark.parametrize("page", [16, 64, 256])
def test_prompts_over_pages_of_any_size(gpu, page):
    assert_steps_are_right(cached_spec(*CACHED["llama"], tokens=[1536], page=page), gpu.target, "attention")


def test_the_portable_kernels():
    assert_steps_are_right(cached_spec(*CACHED["capped window"]), TARGETS["sm_90"], "")


@pytest.mark.parametrize("tokens", [(40, 1536), (1536,)])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("table", 48, "page 48"), ("table", -1, "page -1"), ("lengths", 0, " 0"), ("lengths", 2000, "2000")],
)
def test_a_bad_sequence_is_reported_and_harms_no_other(gpu, tokens, name, value, message):
    spec = cached_spec(*CACHED["llama"], tokens=tokens)
    (_, plan), (_, calls) = next(each_kind(spec, gpu.target, "")), steps(spec)
    wanted, bad = results(plan, "cuda", [], calls), {key: each.copy() for key, each in calls[1].items()}
    bad[name][0] = value
    with kimectl.load(plan) as loaded:
        loaded(calls[0])
        with pytest.raises(kimectl.InputError, match=message):
            loaded(bad)
        np.testing.assert_array_equal(loaded(calls[2])[1:].astype(np.float64), wanted[2][1:])


@pytest.mark.parametrize(
    "spec", [cached_spec(*CACHED["normed, in groups of 7"]), few_rows(*FEW_ROWS["siblings"])]
)
def test_the_tuner_admits_the_joined_launches(gpu, spec):
    assert choice_faults(spec, gpu, lambda site: site.task.fused or len(site.task.outputs) > 1) == {}
