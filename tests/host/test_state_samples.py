"""Samples for specs with state, and judging their results on the host."""

import numpy as np
import pytest

from kimectl.bench.cases import split_lines
from kimectl.bench.peers.patterns import beyond_torch
from kimectl.ir import ops
from kimectl.ir.evaluation import run_graph
from kimectl.plan.launch import Launch, Pointer
from kimectl.plan.model import Bucket, Buffer, Step
from kimectl.spec.check import check_spec
from kimectl.verify.host_check import HostCheck
from kimectl.verify.live import repeats_itself
from kimectl.verify.once import random_inputs
from kimectl.verify.paging import MOST_STATE_BYTES, sample_state_dims
from kimectl.verify.samples import distributions, random_array
from tests.host.codeless_plans import codeless
from tests.paged_specs import DECODER, RUNNING, document
from tests.state_cases import cached, mixture, sampler

LONG = check_spec(cached(page_size=64, width=64), "long")


def sample(spec, dims):
    spread = distributions(spec)
    return {each.name: random_array(each, spread[each.name], dims) for each in (*spec.inputs, *spec.state)}


def fitted(spec, **dims):
    given = sample(spec, dims | sample_state_dims(spec, dims))
    return np.diff(given["ends"], prepend=0), given["lengths"], given


@pytest.mark.parametrize("pages", [1, 2, 7, 40])
@pytest.mark.parametrize(
    ("tokens", "sequences"), [(1, 1), (3, 8), (8, 8), (9, 8), (50, 3), (200, 1), (0, 2), (4, 0)]
)
def test_a_step_fits_any_cache_and_gives_no_page_twice(tokens, sequences, pages):
    spec = check_spec(cached(), "short")
    given = sample(spec, {"tokens": tokens, "sequences": sequences, "pages": pages})
    assert np.isfinite(run_graph(spec.graph, given)["a"].astype(float)).all()
    used = given["table"][given["table"] >= 0]
    assert len(set(used)) == len(used) == np.ceil(given["lengths"] / 4).sum()
    assert bool(len(used)) == bool(tokens and sequences)


def test_no_more_tokens_than_sequences_make_a_decode_step_at_about_1024():
    new, lengths, given = fitted(LONG, tokens=6, sequences=8)
    assert new.tolist() == [1] * 6 + [0] * 2
    assert lengths[0] == 1024 and min(lengths[:6]) > 960 and len(set(lengths[:6] % 64)) > 3
    assert len(given["cache"]) > (given["table"] >= 0).sum()


def test_more_tokens_make_a_prefill_of_them_all():
    new, lengths, _ = fitted(LONG, tokens=256, sequences=3)
    assert new.sum() == 256 and len(set(new)) == 3
    assert lengths[0] == new[0] and 0 < max(lengths - new) < 64


def test_a_large_models_sample_has_shorter_contexts_than_would_fill_the_gpu():
    spec, dims = (
        check_spec(cached(heads=(512, 512), size=256, page_size=64, width=64), "wide"),
        {"tokens": 64, "sequences": 64},
    )
    dims |= sample_state_dims(spec, dims)
    assert 0.9 * MOST_STATE_BYTES < spec.state[0].bytes(dims) <= MOST_STATE_BYTES
    (ends,) = (each for each in spec.inputs if each.name == "ends")
    assert random_array(ends, distributions(spec)["ends"], dims).tolist() == list(range(1, 65))


@pytest.fixture(scope="module")
def step():
    """A decoder's plan, a call's inputs and state, and its outputs and the state after it."""
    plan = codeless(document(DECODER, layers=2))
    inputs, spec = random_inputs(plan, {"tokens": 4, "sequences": 4, "pages": 5}), check_spec(plan.spec, "")
    state = {
        each.name: random_array(each, distributions(spec)[each.name], {"pages": 5}) for each in plan.state
    }
    check, after = HostCheck(plan, inputs, state=state), {name: each.copy() for name, each in state.items()}
    return check, run_graph(spec.graph, check.tensors | after), after


def test_a_decoders_sample_carries_some_ids_and_draws_some(step):
    check, outputs, _ = step
    assert {*np.sign(check.inputs["carried"])} >= {-1, 1}
    greedy = outputs["next_ids"] == outputs["logits"].argmax(axis=1)
    assert greedy[0] and not greedy.all()


def test_a_cache_is_wrong_if_it_lacks_a_token_or_another_slot_changes(step):
    check, _, after = step
    name, right = "layer.1.cache@1", after["layer.1.cache"]
    stray = right.copy()
    stray[min({*range(5)} - {*check.inputs["page_table"].flat}, default=0), 1, 63, 0, 0] += 1
    assert check.compare(name, right).fault == ""
    assert check.compare(name, check.state["layer.1.cache"]).fault and check.compare(name, stray).fault


def test_ids_are_judged_by_the_logits_that_they_were_drawn_from(step):
    check, outputs, _ = step
    logits = np.roll(outputs["logits"], 1, axis=1)
    settings = (check.inputs[name] for name in ops.SAMPLE.operands[1:])
    ids = ops.SAMPLE.reference(None, logits, *settings)
    assert check.compare_draws("next_ids", ids, {"logits": logits}).fault == ""
    assert check.compare_draws("next_ids", outputs["next_ids"], {"logits": logits}).fault
    assert check.compare_draws("next_ids", ids, {"logits": logits * np.nan}).fault
    assert check.compare("next_ids", ids, known={"logits"}).fault


def test_an_id_is_never_negative_where_it_is_looked_up_as_it_is():
    inputs, lines = {"ids": {"shape": [64], "dtype": "i32"}}, {"y": "embedding(ids, w) * (ids < 0)[:, None]"}
    spec = check_spec({"dtype": "f32", "inputs": inputs, "weights": {"w": [9, 4]}, "ops": lines}, "")
    assert sample(spec, {})["ids"].min() == 0


def test_only_caches_let_a_call_be_repeated():
    summed = cached(dims={"tokens": [8], "sequences": [2], "pages": 3})
    summed["ops"] = {"before": "cache[0, 0, 0] * 1", **summed["ops"]}
    specs = document(DECODER), mixture(), document(RUNNING), summed | {"outputs": ["before", "a"]}
    assert [repeats_itself(check_spec(each, "").graph) for each in specs] == [True, True, False, False]


def test_pytorch_is_left_out_with_a_reason():
    reasons = [
        beyond_torch(check_spec(each, "")) for each in (cached(), sampler(8), mixture(), document(RUNNING))
    ]
    assert len(set(reasons)) == 4 and all(reasons)
    assert not beyond_torch(check_spec(mixture() | {"ops": {"y": "x * 2"}}, ""))


def test_a_line_that_reads_a_cache_is_timed_after_the_append():
    def launch(line, *buffers):
        return Step(line, "", False, 0, 0, Launch("k", (1, 1, 1), (1, 1, 1), tuple(map(Pointer, buffers))))

    steps = launch("k", "x", "k"), launch("c@1", "c", "k"), launch("a", "x", "c", "a")
    bucket = Bucket({}, steps, (Buffer("k", 0, 256, False),), 256, 0)
    _, append, attention = split_lines(bucket, ["k", "c@1", "a"], [], {"c": "c@1"})
    assert (append.prelude, attention.prelude) == ((), steps[1:2])
    assert set(attention.stored) == {"a", "c@1"} and set(attention.tensors) == {"x", "c", "k", "a"}
