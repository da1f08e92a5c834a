"""State in specs, and attention over a paged cache, on the reference."""

import tracemalloc
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from kimectl.base.errors import InputError
from kimectl.base.sizes import evaluate
from kimectl.ir import ops
from kimectl.ir.evaluation import run_definitions, run_graph
from kimectl.passes.pipeline import lower
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec, spec_from_dict
from tests.state_cases import UPDATES, cached, paged_call, updating, zeros

RNG = np.random.default_rng(0)


def counter(lines, **changes):
    document = {
        "dtype": "f32",
        "dims": {"n": 4, "rows": [8]},
        "inputs": {"x": ["rows", 4]},
        "state": {"s": ["n"]},
    }
    return spec_from_dict(document | {"ops": lines} | changes)


def test_a_line_gives_state_its_value_for_later_lines_and_calls():
    spec = counter({"old": "s", "s": "s + x[0]", "y": "s * 10 + old"})
    state, x = zeros(spec), np.ones((1, 4), "f4")
    assert [run_graph(spec.graph, state | {"x": x})["y"][0] for _ in range(3)] == [10, 21, 32]
    assert spec.state_dims == {} and state["s"].tolist() == [3] * 4


def test_blocks_have_state_of_their_own_and_update_the_specs():
    inner = {"own": "own + layer + 1", "s": "s + own"}
    block = {"repeat": 2, "state": {"own": {"shape": [], "dtype": "i32"}}, "ops": inner}
    spec = counter({"layer": block, "y": "x + s"})
    state = zeros(spec)
    for _ in range(2):
        run_graph(spec.graph, state | {"x": np.ones((1, 4), "f4")})
    assert {name: value.flat[0] for name, value in state.items()} == {
        "s": 9,
        "layer.0.own": 2,
        "layer.1.own": 4,
    }
    assert check_spec(spec.document, "stored").lines[-1].value == spec.lines[-1].value


def test_a_call_that_fails_changes_no_plain_state():
    spec = counter({"s": "s + 1", "y": "embedding(cast(x, i32), s)"})
    state = zeros(spec)
    with pytest.raises(InputError, match="outside its table"):
        run_graph(spec.graph, state | {"x": np.full((1, 4), 9, "f4")})
    assert not state["s"].any()


@pytest.mark.parametrize(
    ("lines", "changes", "message"),
    [
        ({"s": "x", "y": "s"}, {}, r"the state 's' is \[4\], but its line gives \[rows, 4\]"),
        ({"s": "s + 1"}, {}, "'s' is state; add a line"),
        ({"y": "x"}, {"state": {"s": ["rows"]}}, "cannot have the bucketed 'rows'"),
        ({"y": "x"}, {"state": {"x": [1]}}, "already used under `inputs`"),
        ({"y": "x"}, {"state": {"s": {"shape": [1], "from": "a"}}}, "unknown key"),
        ({"y": "x"}, {"state": [1]}, "state"),
        ({"b": {"repeat": 1, "state": {"s": [1]}, "ops": {"z": "x"}}, "y": "x"}, {}, "another tensor"),
    ],
)
def test_bad_state_is_refused(lines, changes, message):
    with pytest.raises(InputError, match=message):
        counter(lines, **changes)


def test_a_dim_is_sized_at_load_only_if_nothing_else_needs_its_size():
    spec = spec_from_dict(cached())
    assert spec.state_dims == {"pages": 12} and spec.state[0].shape[0] == "pages"
    assert check_spec(spec.document, "stored").state_dims == {"pages": 12}
    for line in ("a * pages", "a + cache[0, 0, 0, 0]"):
        document = cached()
        document["ops"]["y"] = line
        spec = spec_from_dict(document)
        assert spec.state_dims == {} and spec.state[0].shape[0] == 12
    document = cached()
    document["dims"]["twice"] = "2 * pages"
    assert check_spec(spec_from_dict(document).document, "stored").state[0].shape[0] == 12
    assert counter({"s": "x[0]", "y": "x"}).state[0].shape == (4,)


def test_a_shape_that_an_input_shares_by_an_alias_is_fixed(write_spec):
    text = "dtype: f32\ndims: {n: 4}\nstate: {s: &shape [n]}\ninputs: {x: *shape}\nops: {y: x}"
    assert load_spec(write_spec(text)).inputs[0].shape == (4,)


def random_updates(seed):
    random, names, lines = Random(seed), ["x", "s", "t"], {}
    forms = (
        "{}",
        "{}.T",
        "{} + {}",
        "tanh({}) * {}[2]",
        "tanh(linear({}, w))",
        "rms_norm({}, w[0])",
        "{}[::1]",
    )
    for name in random.sample(["s", "t", *"abcd"], 6):
        lines[name] = random.choice(forms).format(random.choice(names), random.choice(names))
        names.append(name)
    return updating(lines | {"y": " + ".join(random.sample(names, 3))})


@pytest.mark.parametrize("options", ["causal=True", "causal=True, window=5, softcap=2, scale=0.3"])
def test_steps_through_a_cache_equal_attention_over_the_whole(options):
    spec = spec_from_dict(cached(options, dtype="f32"))
    whole = cached(dtype="f32") | {"ops": {"a": f"attention(q, k, v, ends=ends, {options})"}}
    rows = {
        name: RNG.normal(size=(22, heads, 16)).astype("f4")
        for name, heads in zip("qkv", (4, 2, 2), strict=True)
    }
    expected = run_graph(spec_from_dict(whole).graph, rows | {"ends": np.array([13, 22], "i4")})["a"]
    cache = np.full((20, 2, 4, 2, 16), np.nan, "f4")  # larger than the default
    table = np.array([[19, 3, 7, 0, -1], [-1] * 5, [2, 11, 5, -1, -1]], "i4")
    for (a, b), (c, d) in (((0, 6), (0, 0)), ((6, 7), (0, 8)), ((7, 13), (8, 9))):
        taken = [*range(a, b), *range(13 + c, 13 + d)]
        paging = {"ends": np.array([b - a, b - a, len(taken)], "i4"), "lengths": np.array([b, -7, d], "i4")}
        given = {name: value[taken] for name, value in rows.items()} | paging
        result = run_graph(spec.graph, given | {"table": table, "cache": cache})["a"]
        np.testing.assert_allclose(result, expected[taken], atol=1e-6)
    assert np.isfinite(cache).sum() == 22 * 2 * 2 * 16


def test_pages_before_the_window_are_not_read():
    spec = spec_from_dict(cached("causal=True, window=3"))
    given = paged_call(spec, new=[1], lengths=[12])
    given["table"][0, :2] = -1
    assert np.isfinite(run_graph(spec.graph, given)["a"].astype("f4")).all()


def test_the_cache_is_not_copied():
    spec = spec_from_dict(cached())
    given = paged_call(spec, new=[2], lengths=[9], pages=20_000)
    tracemalloc.start()
    run_graph(spec.graph, given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < given["cache"].nbytes / 20


def test_definitions_alone_change_no_array():
    spec = spec_from_dict(cached())
    given = paged_call(spec, new=[2], lengths=[9])
    before = given["cache"].tobytes()
    assert (
        dict(run_definitions(spec.lines, given, None))["cache@1"].tobytes()
        != before
        == given["cache"].tobytes()
    )


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("table", (1, 1), 12, "the page 12 is outside the cache, which has 12 pages"),
        ("table", (1, 1), -1, "the page -1 is outside"),
        ("lengths", 1, 2, "length is 2, but must count its 3 new tokens"),
        ("lengths", 1, 21, "has 21 tokens, but the page table holds 20"),
        ("ends", 1, 1, "`ends` must not fall"),
    ],
)
def test_a_bad_step_is_reported_and_writes_nothing(name, place, value, message):
    spec = spec_from_dict(cached())
    given = paged_call(spec, new=[2, 3], lengths=[9, 7])
    given[name][place], before = value, given["cache"].tobytes()
    with pytest.raises(InputError, match=message):
        run_graph(spec.graph, given)
    assert given["cache"].tobytes() == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", lengths=lengths", "", "also needs lengths="),
        *(("cache=cache", f"cache={each}", "must be a tensor under `state`") for each in ("k", "cache[1:]")),
        ("q, k, v", "q, q, q", r"the cache must be \[pages, 2, page size, 4, 16\]"),
        ("page_table=table", "page_table=ends", "the page table must be"),
        ("lengths=lengths", "lengths=table", "must have one shape"),
        ("causal=True", "key_ends=ends", "takes no key_ends"),
        ("q, k, v", "cast(q, f32), cast(k, f32), cast(v, f32)", "is bf16, but q, k and v are f32"),
        (
            "attention(q",
            "attention(q, v, k, ends=ends, cache=cache, lengths=ends, page_table=table) + attention(q",
            "twice",
        ),
    ],
)
def test_a_bad_call_is_refused(old, new, message):
    document = cached()
    document["ops"]["a"] = document["ops"]["a"].replace(old, new)
    with pytest.raises(InputError, match=message):
        spec_from_dict(document)


def in_one_memory(graph, tensors):
    """Runs a graph as a plan does, with each version of a state tensor written over the last."""
    values = dict(tensors)
    for definition in graph.with_operands(lambda each: replace(each, buffer=each.memory)).definitions:
        values |= dict(run_definitions([definition], values, {}))
    return values


@pytest.mark.parametrize("name", UPDATES)
def test_the_passes_keep_each_version_until_it_has_been_read(name):
    lines, launches = UPDATES[name]
    assert len(checked_tasks(updating(lines))) == launches


def test_they_do_so_in_random_specs():
    tasks = [task for seed in range(60) for task in checked_tasks(random_updates(seed))]
    assert sum(task.name.endswith(".0") for task in tasks) > 10


def checked_tasks(document):
    spec = spec_from_dict(document)
    given = {name: RNG.normal(size=(16, 16)).astype("f4") for name in "xwst"}
    lowered = lower(spec)
    found = in_one_memory(lowered.graph, given)
    for name, value in (run_graph(spec.graph, given) | given).items():
        np.testing.assert_allclose(found[name], value, atol=1e-5)
    return lowered.tasks


def test_two_appends_to_one_cache_keep_their_order_and_copy_nothing():
    document = cached()
    document["ops"] |= {"b": document["ops"]["a"].replace("q, k, v", "q, v, k"), "y": "a + b"}
    spec = spec_from_dict(document)
    tasks = lower(spec).tasks
    assert [task.op for task in tasks] == [ops.APPEND, ops.CACHED_ATTENTION] * 2 + [None]
    # Their counts of work name no size of the cache.
    step = {"tokens": 3, "sequences": 3}
    assert [evaluate(task.flops, step) for task in tasks[:2]] == [0, 4 * 3 * 4 * 16 * 20]
    assert evaluate(tasks[1].bytes, step) == 2 * 3 * (2 * 4 * 16 + 20 * 2 * 2 * 16) + 4 * 3 * 7
