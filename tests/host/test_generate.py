"""Generating on the CPU, which shares all its scheduling with the GPU."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.models.loading import default_pages
from kimectl.models.steps import Limits
from tests.decoder_folders import EOS, VOCABULARY, seeded_decoder
from tests.generation_checks import greedy, prompts_of
from tests.model_folders import F32_ERROR, model_of, plan_of, relative_error, seeded, write_json

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

# Small enough that prompts come in chunks, and must wait for a place.
BUCKETS = {"tokens": [4, 48], "sequences": [3]}
SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
PROMPTS = prompts_of(5, 70, 1, 62, 130, 9)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return seeded_decoder(folder, **SMALL), plan_of(folder, **BUCKETS)


@pytest.fixture(scope="module")
def wanted(llama):
    return [greedy(llama[0], prompt, 8) for prompt in PROMPTS]


@pytest.fixture
def lm(llama):
    with kimectl.load_model(llama[1], "cpu", cache_tokens=256) as model:
        yield model


@pytest.fixture
def steps(lm, monkeypatch):
    """The inputs of each of the plan's calls."""
    calls, call = [], type(lm.plan).__call__

    def recording(plan, inputs, **options):
        calls.append({name: array.copy() for name, array in inputs.items()})
        return call(plan, inputs, **options)

    monkeypatch.setattr(type(lm.plan), "__call__", recording)
    return calls


def test_greedy_ids_are_those_of_transformers_though_prompts_wait_for_pages(lm, wanted, steps):
    assert lm.generate(PROMPTS, max_new_tokens=8, stop=[]) == wanted
    assert max(len(step["ends"]) for step in steps) == 3
    assert any((step["carried"] >= 0).any() and (step["carried"] < 0).any() for step in steps)
    assert sum(len(step["input_ids"]) for step in steps) == sum(len(each) + 7 for each in PROMPTS)
    assert lm.free_tokens == lm.cache_tokens == 256


def test_pages_pass_between_short_sequences_while_a_long_one_keeps_its_own(lm, llama, wanted):
    found = lm.generate([PROMPTS[0], *[PROMPTS[3]] * 5], [30, *[4] * 5], stop=[])
    assert found == [greedy(llama[0], PROMPTS[0], 30), *[wanted[3][:4]] * 5]


def test_learned_positions(tmp_path):
    model = seeded_decoder(tmp_path, "GPT2")
    assert model_of(tmp_path, **BUCKETS).generate(PROMPTS[1], 8, stop=[]) == greedy(model, PROMPTS[1], 8)


def test_under_a_window_a_sequence_goes_round_its_pages_and_outgrows_the_cache(tmp_path):
    model, (prompt,) = seeded_decoder(tmp_path, "Mistral", sliding_window=60), prompts_of(336)
    lm = kimectl.load_model(plan_of(tmp_path, **BUCKETS), "cpu", cache_tokens=192)
    assert lm.generate(prompt, 8, stop=[]) == greedy(model, prompt, 8)
    sequence = lm.sequence()
    found = [lm.step({sequence: prompt[at : at + 48]}, "last").logits[sequence] for at in range(0, 336, 48)]
    with torch.no_grad():
        exact = model(torch.tensor([prompt])).logits[0, 47::48]
    assert relative_error(np.concatenate(found), exact) < F32_ERROR


def test_a_window_that_was_widened_when_compiling_keeps_all_its_pages(tmp_path):
    model, (prompt,) = seeded_decoder(tmp_path, "Mistral", sliding_window=300, **SMALL), prompts_of(336)
    write_json(tmp_path / "config.json", sliding_window=24)
    lm = model_of(tmp_path, window=300, **BUCKETS)
    assert lm.generate(prompt, 4, stop=[]) == greedy(model, prompt, 4)
    assert lm(input_ids=[[1] * 30], attention_mask=[[1, 0] + [1] * 28])["logits"].any()


def test_one_prompt_takes_one_step_for_each_new_id_and_carries_each_on_the_device(lm, wanted, steps):
    assert lm.generate(PROMPTS[0], max_new_tokens=8, stop=[]) == wanted[0]
    assert [step["carried"].tolist() for step in steps] == [[-1] * 5] + [[0]] * 7


def test_a_finished_sequence_gives_its_place_to_a_waiting_one_in_the_next_step(lm, steps):
    found = lm.generate(prompts_of(2, 2, 2, 2), [2, 6, 6, 4], stop=[])
    assert list(map(len, found)) == [2, 6, 6, 4]
    assert [len(step["ends"]) for step in steps] == [3] * 6


def test_prompts_may_be_arrays_or_tensors(lm, wanted):
    prompt = PROMPTS[0]
    assert lm.generate(np.array(prompt, np.int32), 2) == wanted[0][:2]
    assert lm.generate(torch.tensor([prompt, prompt]), 2) == [wanted[0][:2]] * 2
    assert lm.generate([torch.tensor(prompt), tuple(prompt)], [np.int64(1), 0]) == [wanted[0][:1], []]
    assert lm.generate([prompt] * 2, np.array([1, 2])) == [wanted[0][:1], wanted[0][:2]]
    assert lm.generate([]) == []


def test_a_stop_token_is_the_last_id_and_ends_only_its_own_sequence(lm, wanted):
    stop = wanted[0][3]
    cut = [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in wanted]
    assert lm.generate(PROMPTS, 8, stop=[stop]) == cut != wanted
    assert lm.stop_ids == {EOS} and lm.free_tokens == 256


def test_the_default_length_is_what_room_there_is(lm):
    assert len(lm.generate(prompts_of(250)[0], stop=[])) == 6


def test_a_page_never_shows_its_last_owners_tokens(lm, wanted):
    for cache in lm.plan._state.values():
        cache.fill(np.nan)
    assert lm.generate(PROMPTS[::-1], 8, stop=[]) == wanted[::-1]


def test_a_seeded_prompt_draws_the_same_in_any_batch(lm, wanted):
    options = {"max_new_tokens": 8, "temperature": 1.5, "top_k": 100, "top_p": 0.9, "stop": []}
    alone = lm.generate(PROMPTS[1], seed=7, **options)
    assert lm.generate(PROMPTS[:3], seed=[1, 7, None], **options)[1] == alone != wanted[1]
    assert len({*map(tuple, lm.generate([PROMPTS[0]] * 4, seed=[1, 2, None, None], **options))}) == 4
    assert (
        lm.generate([PROMPTS[0]] * 3, 8, temperature=[9, 9, 0], top_k=[1, 0, 0], top_p=[1, 1e-6, 1], stop=[])
        == [wanted[0]] * 3
    )


def test_the_draws_of_one_sequence_are_independent(lm):
    ids = lm.generate([1], 60, temperature=1e6, seed=0, stop=[])
    assert len(set(ids)) > 45 and len(set(np.diff(ids) % VOCABULARY)) > 45


@pytest.mark.parametrize("side", ["whole", "right", "left"])
def test_logits_are_those_of_transformers_at_every_position(lm, llama, side):
    ids = torch.tensor(prompts_of(20, 20, 20))
    mask = (torch.arange(20) < torch.tensor([20, 20, 20] if side == "whole" else [20, 1, 7])[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    found = lm(input_ids=ids, attention_mask=mask)
    with torch.no_grad():
        exact = llama[0](input_ids=ids, attention_mask=mask).logits
    assert found.keys() == {"logits"} and not found["logits"][mask == 0].any()
    assert relative_error(found["logits"], exact, mask) < F32_ERROR


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda lm: lm.generate([[1], [1] * 600]),
            "prompt 1 has 600 tokens .* positions for 512; shorten it$",
        ),
        (lambda lm: lm.generate([1] * 200, 100), "holds 256; load it with a larger cache_tokens.*at most 56"),
        (lambda lm: lm.generate("word " * 10**6), "prompt 0 has over 1024 tokens"),
        (lambda lm: lm.generate([[1], []]), "prompt 1 has no tokens"),
        (
            lambda lm: lm.generate([[1, VOCABULARY]]),
            "prompt 0 has the id 320, but the vocabulary is 0 to 319",
        ),
        (lambda lm: lm.generate([1, -100]), "has the id -100"),
        (lambda lm: lm.generate([[1.5]]), "must be a list of ids"),
        (lambda lm: lm.generate([[1, [2]]]), "must be a list of ids"),
        (lambda lm: lm.generate([2**70]), "must be a list of ids"),
        (lambda lm: lm.generate(b"bytes"), "a prompt is a text"),
        (lambda lm: lm.generate({"input_ids": [[1]]}), "a prompt is a text"),
        (lambda lm: lm.generate("\ud800"), "not valid Unicode"),
        (lambda lm: lm.generate([1], -1), "max_new_tokens takes a whole number"),
        (lambda lm: lm.generate([1], True), "max_new_tokens takes a whole number"),
        (lambda lm: lm.generate([1], temperature=float("nan")), "temperature takes"),
        (lambda lm: lm.generate([1], temperature=1, top_p=0), "top_p takes"),
        (lambda lm: lm.generate([[1], [2]], seed=[1]), "one for each of 2 prompts"),
        (lambda lm: lm.generate([1], stop=["a", ""]), "stop has an empty text"),
        (lambda lm: lm.generate([1], stop=".</s>"), "the special token </s>; give that token alone"),
        (lambda lm: lm.generate([1], stop=[999]), "stop has the id 999"),
        (lambda lm: lm.generate([1] * 600, stream=True), "positions for 512"),
        (lambda lm: lm(input_ids=[[1] * 300]), "holds 256"),
        (lambda lm: lm(input_ids=[[1] * 600]), "positions for 512"),
        (lambda lm: lm(input_ids=[[1, 320]]), "has the id 320"),
        (lambda lm: lm(input_ids=[[1]], position_ids=[[512]]), "position_ids has 512"),
        (lambda lm: lm(input_ids=[[1]], token_type_ids=[[0]]), "takes no token_type_ids"),
        (lambda lm: lm.embed("a"), r"has no embed\(\); use generate\(\)"),
        (lambda lm: lm.step({}), "a dict of sequences"),
        (lambda lm: lm.step({lm.sequence(): None}), "has had no step"),
        (lambda lm: lm.step({lm.sequence(): []}), "no new ids"),
        (lambda lm: lm.step({lm.sequence(): [1] * 49}), "49 tokens .* at most 48 and 3"),
        (lambda lm: lm.step({lm.sequence(): [1] * 4}, "all"), "4 rows of logits"),
        (lambda lm: lm.step({lm.sequence(): [1]}, True), "logits takes"),
    ],
)
def test_bad_input_is_refused_and_harms_no_running_sequence(lm, wanted, call, message):
    running = lm.generate(PROMPTS[0], 4, stop=[], stream=True)
    first = next(running)
    with pytest.raises(InputError, match=message):
        call(lm)
    assert [first, *running] == wanted[0][:4]


def test_a_stream_of_several_prompts_gives_each_id_with_its_index(lm, wanted):
    found = [[] for _ in PROMPTS]
    for index, new in lm.generate(PROMPTS, 8, stop=[], stream=True):
        found[index].append(new)
    assert found == wanted


def test_an_abandoned_stream_frees_its_pages_and_runs_no_further(lm, wanted, steps):
    stream = lm.generate([PROMPTS[0]] * 9, 50, stop=[], stream=True)
    assert lm.free_tokens == 256 and not steps
    next(stream)
    assert lm.free_tokens == 64 and len(steps) == 2
    del stream
    assert lm.free_tokens == 256
    assert lm.generate(PROMPTS[0], 2) == wanted[0][:2] and len(steps) == 4


def test_an_idle_stream_does_not_hold_up_a_prompt_that_needs_its_pages(lm, wanted):
    idle = lm.generate(PROMPTS[4], 8, stop=[], stream=True)
    first = next(idle)
    assert lm.generate(PROMPTS[1], 8, stop=[]) == wanted[1]
    assert [first, *idle] == wanted[4]


def test_an_interrupt_at_any_line_frees_its_pages_and_spares_other_sequences(lm, wanted):
    def interrupt_at(count):
        lines = iter(range(count))

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith(("scheduler.py", "steps.py")):
                return None
            if event == "line" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            assert lm.generate([PROMPTS[2], PROMPTS[5]], 2, stop=[]) == [wanted[2][:2], wanted[5][:2]]
            return False
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)

    before, stride = sys.gettrace(), 19
    for count in range(0, 10**4, stride):
        other = lm.generate(PROMPTS[0], 4, stop=[], stream=True)
        first = next(other)
        was_interrupted = interrupt_at(count)
        assert [first, *other] == wanted[0][:4] and lm.free_tokens == 256, count
        if not was_interrupted:
            break
    assert 300 < count < 5000


def test_threads_share_steps(lm, wanted, steps):
    together = threading.Barrier(len(PROMPTS))

    def work(index):
        together.wait()
        return list(lm.generate(PROMPTS[index], 8, stop=[], stream=bool(index % 2)))

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert list(pool.map(work, range(len(PROMPTS)))) == wanted
    assert max(len(step["ends"]) for step in steps) > 1 and lm.free_tokens == 256


def test_a_prompt_that_overflows_fails_alone(tmp_path):
    model = seeded_decoder(tmp_path, **SMALL)
    expected = greedy(model, PROMPTS[0], 8)
    poison = next(each for each in range(VOCABULARY) if each not in expected + PROMPTS[0])
    lm = model_of(tmp_path, **BUCKETS)
    lm.generate([1], 1)
    lm.plan._arrays["words"] = words = lm.plan._arrays["words"].copy()
    words[poison] = np.nan
    other = lm.generate(PROMPTS[0], 8, stop=[], stream=True)
    first = next(other)
    with pytest.raises(InputError, match=r"prompt 1: .*NaN"):
        lm.generate([PROMPTS[0], [1, poison]], 4)
    assert [first, *other] == expected and lm.free_tokens == lm.cache_tokens


@pytest.mark.parametrize("change", ["refit", "reset"])
def test_a_refit_or_reset_fails_running_sequences_and_serves_new_ones(lm, wanted, tmp_path, change):
    running, sequence, unused = lm.generate(PROMPTS[0], 8, stop=[], stream=True), lm.sequence(), lm.sequence()
    next(running), lm.step({sequence: [1, 2]})
    expected = wanted[0]
    if change == "refit":
        expected = greedy(seeded_decoder(tmp_path, seed=1, **SMALL), PROMPTS[0], 8)
        lm.plan.refit(tmp_path)
    else:
        lm.plan.reset()
    assert lm.generate(PROMPTS[0], 8, stop=[]) == expected
    for go_on in (lambda: list(running), lambda: lm.step({sequence: None})):
        with pytest.raises(InputError, match="was refitted or reset while the sequence was running"):
            go_on()
    assert lm.free_tokens == 256
    assert lm.step({unused: PROMPTS[0]}).ids[unused] == expected[0]


def test_a_closed_model_says_so(lm):
    stream = lm.generate([PROMPTS[0]] * 5, 8, stream=True)
    next(stream)
    lm.close()
    for call in (lambda: list(stream), lambda: lm.generate([1]), lambda: lm.step({lm.sequence(): 1})):
        with pytest.raises(InputError, match="is closed"):
            call()


def test_steps_mix_prefill_with_decode_and_carry_ids_that_were_never_read(lm, wanted):
    a, b = lm.sequence(), lm.sequence()
    feeds = [
        {a: PROMPTS[0], b: PROMPTS[1][:40]},
        {b: PROMPTS[1][40:], a: None},
        {b: None},
        {a: None, b: None},
    ]
    made = [lm.step(each) for each in feeds] + [lm.step({a: None}) for _ in range(5)]
    assert [step.ids[a] for step in made if a in step.ids] == wanted[0]
    assert [step.ids[b] for step in made[1:4]] == wanted[1][:3]
    assert lm.step({b: wanted[1][2]}).ids == {b: wanted[1][3]}
    assert (a.length, b.length, lm.free_tokens) == (12, 73, 64)


def test_a_step_gives_logits_and_draws_as_generate_does(lm):
    exact, a, b = lm(input_ids=[PROMPTS[0]])["logits"][0], lm.sequence(temperature=2, seed=3), lm.sequence()
    assert lm.step({a: PROMPTS[0][:2]}).logits is None
    found = lm.step({b: PROMPTS[0][:1], a: PROMPTS[0][2:4]}, logits="all").logits
    last = lm.step({a: PROMPTS[0][4:]}, logits="last")
    assert (
        relative_error(np.concatenate([found[b], found[a], last.logits[a]]), exact[[0, 2, 3, 4]]) < F32_ERROR
    )
    assert [last.ids[a], lm.step({a: None}).ids[a]] == lm.generate(PROMPTS[0], 2, temperature=2, seed=3)


def test_a_full_cache_refuses_a_step_or_a_prompt_and_changes_nothing(lm, llama, wanted):
    a, *others = (lm.sequence() for _ in range(4))
    lm.step(dict.fromkeys(others, 1)), lm.step({a: PROMPTS[0]})
    for call in (lambda: lm.step({a: None, lm.sequence(): 1}), lambda: lm.generate([1], 2)):
        with pytest.raises(InputError, match=r"too full .* leave 0 of its 256 tokens"):
            call()
    assert lm.step({a: None}).ids[a] == wanted[0][1]
    others[0].close()
    with pytest.raises(InputError, match="sequence 0: it is closed"):
        lm.step({others[0]: 1})
    with pytest.raises(InputError, match="another model"):
        kimectl.load_model(llama[1], "cpu", cache_tokens=1).step({a: 1})
    assert lm.free_tokens == 64
    gc.disable()
    del others
    gc.enable()
    assert lm.free_tokens == 192
    assert lm.generate(PROMPTS[4], 8, stop=[]) == wanted[4] and lm.step({a: None}).ids[a] == wanted[0][2]


def test_a_sequence_cannot_be_stepped_past_the_context(tmp_path):
    seeded_decoder(tmp_path, max_position_embeddings=8, **SMALL)
    lm = model_of(tmp_path, **BUCKETS)
    lm.step({(sequence := lm.sequence()): [1] * 8})
    with pytest.raises(InputError, match=r"would have 9 tokens, but .* has positions for 8"):
        lm.step({sequence: None})
    assert lm.cache_tokens == 3 * lm.page_size  # all that its sequences can use


def test_the_default_cache_follows_the_context_and_the_free_memory():
    limits = Limits(2048, 256, 1000, 64, 1 << 20, longest=8192, held=128)
    assert default_pages(limits, 80 << 30) == 1024
    assert default_pages(replace(limits, longest=131072, held=2048), 80 << 30) == 2048
    assert default_pages(limits, 1 << 30) == 512
    assert default_pages(limits, -1) == 1
    assert default_pages(limits, None) == 128


def test_a_plan_with_a_fixed_size_is_refused_with_the_spelling_of_a_bucket(llama):
    (program,) = llama[1].programs
    fixed = replace(program, buckets=(replace(program.buckets[0], dims={"tokens": 4}),))
    with pytest.raises(InputError, match=r"needs buckets of sequences.* --set sequences=8,$"):
        kimectl.load_model(replace(llama[1], programs=(fixed,)), "cpu")


def test_only_a_language_model_has_a_cache_and_generates(tmp_path, llama):
    seeded(tmp_path, "BertModel")
    with pytest.raises(InputError, match="no language model"):
        kimectl.load_model(plan_of(tmp_path), "cpu", cache_tokens=64)
    with pytest.raises(InputError, match=r"has no generate\(\); use embed\(\)"):
        model_of(tmp_path).generate("a")
    with pytest.raises(InputError, match="cache_tokens takes a whole number above 0"):
        kimectl.load_model(llama[1], "cpu", cache_tokens=0)
