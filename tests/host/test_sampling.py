"""`sample` draws from what transformers' warpers leave."""

import numpy as np
import pytest

from kimectl.base.errors import InputError
from kimectl.ir import ops
from kimectl.ir.evaluation import run_graph
from kimectl.ir.ops.sampling import kept_ids
from kimectl.spec.load import spec_from_dict
from tests.state_cases import sampler, settings

LOGITS = (np.random.default_rng(0).normal(size=24) * 2).astype("f4")
SETTINGS = [(1, 0, 1), (0.6, 5, 1), (1.7, 0, 0.8), (1.3, 9, 0.7), (1, 0, 0), (1, 1, 1), (2, 99, 0.95)]


def draw(logits, **given):
    spec = spec_from_dict(sampler(logits.shape[1], rows=[len(logits)]))
    return run_graph(spec.graph, {"logits": logits} | given)["ids"]


def warped(logits, temperature, top_k, top_p):
    import torch
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = TemperatureLogitsWarper(float(temperature))(None, torch.tensor(logits)[None].double())
    scores = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    return TopPLogitsWarper(top_p)(None, scores)[0].softmax(-1).numpy()


@pytest.mark.parametrize("given", SETTINGS)
def test_the_draws_have_transformers_distribution(given):
    count, wanted = 3000, warped(LOGITS, *given)
    counts = np.bincount(draw(np.tile(LOGITS, (count, 1)), **settings(count, *given)), minlength=24)
    assert (
        np.abs(counts - count * wanted) <= 4 * np.sqrt(count * wanted * (1 - wanted)) + (wanted > 0)
    ).all()


@pytest.mark.parametrize("given", SETTINGS)
def test_a_large_vocabulary_keeps_the_ids_that_transformers_keeps(given):
    logits = np.random.default_rng(1).normal(size=20_000) * 3
    assert np.array_equal(kept_ids(logits, *given), warped(logits, *given) > 0)


def test_equal_logits_are_kept_together_and_greedy_takes_the_first():
    logits = np.tile(np.array([0, 5, -np.inf, 5, 5], "f4"), (60, 1))
    assert set(draw(logits, **settings(60, top_k=[1, 0], top_p=[1, 0.1]))) == {1, 3, 4}
    assert set(draw(logits, **settings(60, temperature=0))) == {1}
    assert set(draw(logits, **settings(60, temperature=np.inf))) == {0, 1, 3, 4}
    logits[:, 3:] = np.inf
    assert set(draw(logits, **settings(60, top_p=0.5))) == {3}


def test_a_draw_depends_on_its_own_row_alone():
    logits, given = np.tile(LOGITS, (40, 1)), settings(40, 2)
    ids = draw(logits, **given)
    assert (
        draw(logits[:9], **{name: each[::-1][:9] for name, each in given.items()}).tolist()
        == ids[::-1][:9].tolist()
    )


def test_only_a_near_tie_allows_another_id():
    logits, given = np.tile(LOGITS, (200, 1)), settings(200, 1.5, 12, 0.9)
    ids = draw(logits, **given)
    assert ops.SAMPLE.allows(ids, logits, *given.values()).all()
    assert not ops.SAMPLE.allows((ids + 1) % 24, logits, *given.values()).any()
    # The second of two logits has a share of top_p above it, so it may be kept or not.
    logits, given = np.tile(np.log(np.array([0.6, 0.4], "f4")), (50, 1)), settings(50, top_p=0.6)
    assert ops.SAMPLE.allows(np.zeros(50, int), logits, *given.values()).all()
    assert ops.SAMPLE.allows(draw(logits, **settings(50)), logits, *given.values()).all()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        *(("logits", value, "row 1 of the logits has a NaN, or only -inf") for value in (np.nan, -np.inf)),
        *(("temperature", value, "row 1 has a negative temperature") for value in (-1, np.nan)),
        ("top_k", -1, "row 1 has a negative"),
        ("top_p", 1.5, "a top_p outside 0 to 1"),
    ],
)
def test_a_row_that_gives_no_id_is_reported(name, value, message):
    given = {"logits": np.tile(LOGITS, (2, 1))} | settings(2)
    given[name][1] = value
    with pytest.raises(InputError, match=message):
        draw(**given)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(logits", "(logits.T", "with a fixed vocabulary"),
        ("top_p", "0.9", "top_p must be a tensor"),
        ("top_p", "logits", r"top_p must be \[rows\], an entry for each row"),
        ("seeds", "top_p", "seeds must be integers"),
    ],
)
def test_a_wrong_call_names_its_cause(old, new, message):
    document = sampler(24)
    with pytest.raises(InputError, match=message):
        spec_from_dict(document | {"ops": {"ids": document["ops"]["ids"].replace(old, new)}})
