"""Generating through the ring of pinned steps, with the host a step ahead of the GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from tests.decoder_folders import seeded_decoder
from tests.generation_checks import prompts_of
from tests.model_folders import ERROR_RATIO, outputs_of, relative_error

PROMPTS = prompts_of(5, 150, 1, 62, 130, 9, 64, 33)
# The logits' spread is about 1, so a wrong id falls short by about 3, and one that rounding tipped by little.
SLACK = 0.15


def assert_greedy(model, prompt, ids, count):
    import torch

    assert len(ids) == count
    with torch.no_grad():
        logits = model(torch.tensor([prompt + ids[:-1]])).logits[0, len(prompt) - 1 :]
    assert (logits.max(1).values - logits[range(count), ids]).max() < SLACK


def fills_the_batch_and_the_cache(model, plan):
    with kimectl.load_model(plan, cache_tokens=384) as lm:
        counts = [40, 3, 70, 9, 1, 20, 2, 33]
        for prompt, ids, count in zip(PROMPTS, lm.generate(PROMPTS, counts, stop=[]), counts, strict=True):
            assert_greedy(model, prompt, ids, count)
        assert lm.free_tokens == 384
        assert lm.plan.memory.state == 2 * 384 * 2 * 2 * 64 * 2


def running_ahead_changes_no_id(model, plan):
    with kimectl.load_model(plan) as lm:
        assert lm.cache_tokens == 4 * 512
        for options in ({}, {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "seed": 1}):
            with lm.sequence(**options) as sequence:
                ids = [lm.step({sequence: PROMPTS[0]}).ids[sequence]]
                while len(ids) < 100:
                    ids.append(lm.step({sequence: ids[-1]}).ids[sequence])
            with lm.sequence(**options) as sequence:
                steps = [lm.step({sequence: None if at else PROMPTS[0]}) for at in range(100)]
            assert [step.ids[sequence] for step in steps] == ids
            assert lm.generate(PROMPTS[0], 100, stop=[], **options) == ids
            assert (
                list(lm.generate(PROMPTS[0], 100, stop=ids[9], stream=True, **options))
                == ids[: ids.index(ids[9]) + 1]
            )
        assert ids != lm.generate(PROMPTS[0], 100, stop=[])


def logits_are_as_accurate_as_transformers(model, plan):
    import torch

    mask = (torch.arange(70) < torch.tensor([70, 9])[:, None]).long()
    batch = {"input_ids": torch.tensor(prompts_of(70, 70)), "attention_mask": mask}
    exact, peer = (outputs_of(model, batch, dtype)["logits"] for dtype in ("f32", "bf16"))
    with kimectl.load_model(plan) as lm:
        lm(input_ids=[[1]])  # the room for logits grows after this
        found = lm(**{name: each.cuda() for name, each in batch.items()})["logits"]
        assert found.is_cuda
        assert relative_error(found, exact, mask) <= ERROR_RATIO * relative_error(peer, exact, mask)
        sequence, ids = lm.sequence(), batch["input_ids"][0].tolist()
        lm.step({sequence: ids[:50]})
        cached = np.concatenate([lm.step({sequence: each}, "last").logits[sequence] for each in ids[50:]])
        assert relative_error(cached, exact[0, 50:]) <= ERROR_RATIO * relative_error(
            peer[0, 50:], exact[0, 50:]
        )


def threads_share_the_model(model, plan):
    with kimectl.load_model(plan, cache_tokens=512) as lm, ThreadPoolExecutor(len(PROMPTS)) as pool:
        results = pool.map(lambda ids: list(lm.generate(ids, 60, stop=[], stream=len(ids) % 2 == 1)), PROMPTS)
        for prompt, ids in zip(PROMPTS, list(results), strict=True):
            assert_greedy(model, prompt, ids, 60)


def a_fault_and_a_refit_end_only_what_they_must(model, plan):
    with kimectl.load_model(plan, cache_tokens=256) as lm:
        poison = max(set(range(320)) - {*PROMPTS[0], *PROMPTS[1], *lm.generate(PROMPTS[0], 20, stop=[])})
        stale = lm.generate(PROMPTS[0], 20, stop=[], stream=True)
        next(stale)
        words = model.get_input_embeddings().weight.detach().bfloat16().cuda()
        words[poison] = float("nan")
        lm.plan.refit({"words": words}, partial=True, check=False)
        with pytest.raises(InputError, match="was refitted"):
            list(stale)
        other = lm.generate(PROMPTS[0], 20, stop=[], stream=True)
        ids = [next(other)]
        with pytest.raises(InputError, match=r"prompt 0: .*NaN"):
            lm.generate([poison] * 150, 5)
        assert_greedy(model, PROMPTS[0], [*ids, *other], 20)
        assert lm.free_tokens == 256
        assert_greedy(model, PROMPTS[1], lm.generate(PROMPTS[1], 1), 1)  # in the pages that hold NaN


def a_model_may_be_dropped_with_a_step_in_flight(model, plan):
    lm = kimectl.load_model(plan)
    lm.warm()
    stream = lm.generate(PROMPTS, 50, stream=True)
    next(stream)
    del lm, stream
    gc.collect()
    with kimectl.load_model(plan) as lm:
        assert_greedy(model, PROMPTS[0], lm.generate(PROMPTS[0], 5, stop=[]), 5)
    with pytest.raises(InputError, match="is closed"):
        lm.generate(PROMPTS[0])


def test_generating(tmp_path):
    """Importing transformers and compiling take each process long, so one test makes all the checks."""
    model = seeded_decoder(tmp_path)
    plan = kimectl.compile(tmp_path, dtype="bf16", dims={"tokens": [4, 96], "sequences": [1, 4]})
    for check in (
        fills_the_batch_and_the_cache,
        running_ahead_changes_no_id,
        logits_are_as_accurate_as_transformers,
        threads_share_the_model,
        a_fault_and_a_refit_end_only_what_they_must,
        a_model_may_be_dropped_with_a_step_in_flight,
    ):
        check(model, plan)
