"""State, the plain kernels of cached attention, sampling and experts against their references."""

import numpy as np
import pytest

import kimectl
from kimectl.families.table import Choice
from kimectl.ir import ops
from kimectl.passes.pipeline import lower
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.spec.load import spec_from_dict
from kimectl.verify.once import random_inputs, with_random_weights
from tests.documents import typed
from tests.gpu.checks import assert_right
from tests.state_cases import UPDATES, cached, mixture, sampler, settings, updating

RNG = np.random.default_rng(0)


def assert_rows_close(found, wanted, allowed):
    found, wanted = (np.asarray(each, np.float64) for each in (found, wanted))
    assert (np.linalg.norm(found - wanted, axis=-1) <= allowed * np.linalg.norm(wanted, axis=-1)).all()


@pytest.mark.parametrize("name", ["in place", "an input", "swap", "shifted", "product"])
def test_state_follows_the_reference_from_call_to_call(name):
    plan = with_random_weights(kimectl.compile(updating(UPDATES[name][0], device_sizes=name == "swap")))
    with kimectl.load(plan) as loaded, kimectl.load(plan, "cpu") as reference:
        for x in RNG.normal(size=(3, 16, 16)).astype("f4"):
            np.testing.assert_allclose(loaded(x), reference(x), atol=1e-4)


def step(document, new, lengths, table):
    dtype = spec_from_dict(document).dtype.numpy
    rows = {name: RNG.normal(size=(sum(new), *document["inputs"][name][1:])).astype(dtype) for name in "qkv"}
    return rows | {
        "ends": np.cumsum(new, dtype="i4"),
        "lengths": np.array(lengths, "i4"),
        "table": table.copy(),
    }


@pytest.mark.parametrize(
    "document",
    [
        cached(dtype="f32", size=21, page_size=5, width=16),
        cached("causal=True, window=9, softcap=3", page_size=16, device_sizes=True),
    ],
)
def test_steps_of_many_sequences_through_a_cache(document):
    plan, width = kimectl.compile(document), document["inputs"]["table"]["shape"][1]
    table, lengths = RNG.permutation(40 * width).reshape(40, width).astype("i4"), np.zeros(40, int)
    state = {"pages": table.size}
    with kimectl.load(plan, state=state) as loaded, kimectl.load(plan, "cpu", state=state) as reference:
        for new in ([50, 0, 3, 1] + [0] * 35 + [33], [1] * 40, [9, 0, 40, 0] + [2] * 36):
            lengths += new
            given = step(document, new, np.where(new, lengths, -1), np.where(np.c_[new] > 0, table, -1))
            assert_rows_close(loaded(given), reference(given), 0.01 if document["dtype"] == "bf16" else 1e-5)


def test_a_bad_step_is_reported_and_harms_no_other_sequence():
    document, table = cached(dtype="f32"), np.arange(10, dtype="i4").reshape(2, 5)
    with kimectl.load(kimectl.compile(document)) as loaded:
        loaded(step(document, [7, 7], [7, 7], table))
        probe = step(document, [1, 0], [8, 0], table)
        wanted = loaded(probe)
        for name, place, value, cause in [
            *(
                ("table", (1, page), value, f"the page {value} is outside")
                for page in (0, 2)
                for value in (12, -1)
            ),
            ("lengths", 1, 2, "length is 2, but must count its 3 new tokens"),
            ("lengths", 1, -(2**31), "must count its 3 new tokens"),
            ("lengths", 1, 2**31 - 1, "but the page table holds 20"),
            ("ends", 1, 2**31 - 1, "a sequence ends at"),
        ]:
            given = step(document, [0, 3], [0, 10], table)
            given[name][place] = value
            with pytest.raises(kimectl.InputError, match=cause):
                loaded(given)
            assert loaded(probe).tobytes() == wanted.tobytes()


def sampling_plan(document, target, blocks):
    spec = spec_from_dict(document)
    selection, choice = Selection(spec, lower(spec, target), target), Choice("sample", {"blocks": blocks})
    (site,) = selection.sites
    selection.choose(site, choice, *selection.build([(site, choice)]))
    return assemble_plan(spec, [selection], {})


@pytest.mark.parametrize(("vocabulary", "dtype"), [(128256, "f32"), (50257, "bf16"), (7, "f16")])
def test_ids_are_the_references_whatever_the_blocks(gpu, vocabulary, dtype):
    document, found = sampler(vocabulary, dtype, device_sizes=True), []
    logits = RNG.normal(size=(60, vocabulary)) * RNG.choice([0.1, 3], (60, 1)) - 4
    logits[7::9, 1::2], logits[8], logits[9, -1] = -np.inf, 0, np.inf
    logits = logits.astype(spec_from_dict(document).dtype.numpy)
    given = settings(60, [0, 1, 0.3, 1.7, 1e-9], [0, 1, 50, 20_000], [1, 0.9, 0.2, 1, 0, 0.999, 0.5])
    for blocks in (1, 8) if gpu.target.capability >= (9, 0) else (1,):
        with kimectl.load(sampling_plan(document, gpu.target, blocks)) as loaded:
            found += [loaded(given | {"logits": logits}).tolist() for _ in range(2)]
    assert found == found[:1] * len(found)
    assert np.flatnonzero(~ops.SAMPLE.allows(found[0], logits, *given.values())).tolist() == []


def test_a_row_that_gives_no_id_is_reported():
    with kimectl.load(kimectl.compile(sampler(40_000, rows=[4]))) as loaded:
        for name, place, value, cause in [
            ("logits", (2, 39_999), -np.nan, "row 2 of the logits"),
            ("logits", 1, -np.inf, "row 1 of the logits"),
            ("temperature", 0, np.nan, "row 0 has a negative temperature"),
            ("top_p", 2, -1, "row 2 has a negative temperature"),
        ]:
            given = {"logits": np.zeros((3, 40_000), "f4")} | settings(3)
            given[name][place] = value
            with pytest.raises(kimectl.InputError, match=cause):
                loaded(given)


@pytest.mark.parametrize(
    ("document", "sizes"),
    [
        (mixture("top_k=8, normalize=True", 128, 128, 64, (1, 1100), device_sizes=True), (1100, 1, 37, 700)),
        (mixture("top_k=3", 37, 21, 13, dtype="f32"), (64, 5, 0)),
        (mixture(hidden=256, inner=128, weight={"quantize": "int4"}, device_sizes=True), (64, 3)),
    ],
)
def test_each_token_gets_its_own_experts(document, sizes):
    plan = with_random_weights(kimectl.compile(document))
    with kimectl.load(plan) as loaded, kimectl.load(plan, "cpu") as reference:
        for tokens in sizes:
            given = random_inputs(plan, {"tokens": tokens})
            given["scores"][: tokens // 2, 1] = 3  # a crowded expert
            given["scores"][::5] = 0  # and ties
            found = loaded(given)
            assert_rows_close(found, reference(given), 0.01 if document["dtype"] == "bf16" else 1e-5)
            assert loaded(given).tobytes() == found.tobytes()


def test_an_embedding_with_its_own_ids_reads_a_tiled_table_and_only_true_rows(compile_spec):
    lines = {
        "x": "embedding(where(carried < 0, ids, embedding(clamp(carried, min=0), previous)), words)",
        "y": "linear(embedding(rows, x), words)",
    }
    inputs = {
        "carried": typed("i32", "t"),
        "ids": typed("i64", "t"),
        "previous": typed("i64", 2),
        "rows": typed("i32", "s"),
    }
    tensors = {"inputs": inputs, "weights": {"words": [300, 203]}}
    plan = with_random_weights(
        compile_spec(dims={"t": [16], "s": [4]}, **tensors, ops=lines, device_sizes=True)
    )
    given = {
        "carried": np.array([-1, 1, 0], "i4"),
        "ids": np.array([299, -5, 0]),
        "previous": np.array([7, 64]),
    }
    with kimectl.load(plan) as loaded:
        good = given | {"rows": np.array([2, 0, 1], "i4")}
        assert_rows_close(loaded(good), kimectl.load(plan, "cpu")(good), 0.01)
        with pytest.raises(kimectl.InputError, match="the id 3 is outside its table, which has 3 rows"):
            loaded(given | {"rows": np.array([3], "i4")})


def test_ropes_scale(compile_spec):
    inputs = {"x": [9, 2, 64], "at": typed("i32", 9)}
    assert_right(compile_spec(inputs=inputs, ops={"y": "rope(x, at, size=32, scale=1.3)"}))
