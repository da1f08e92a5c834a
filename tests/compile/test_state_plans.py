"""Plans with state: their data, their loading, and the work that their buckets share."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.build.builder import Builder, LockFile
from kimectl.gate.static import judge_static
from kimectl.passes.pipeline import lower
from kimectl.plan.file import read_plan
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.lock import read_entries
from kimectl.planner.selection import Selection, compile_locally, twins
from kimectl.spec.check import check_spec
from kimectl.tune.chain import chain_start, looked_up, rotating_bytes, timed_part
from kimectl.tune.tuner import context_for
from kimectl.verify.once import with_random_weights
from tests.paged_specs import DECODER, RUNNING, document

SPEC = check_spec(document(DECODER, layers=4), "decoder")
CACHE_BYTES = 12 * 2 * 64 * 2 * 64 * 2


@pytest.fixture(scope="module")
def asked():
    return []


@pytest.fixture(scope="module")
def selection(asked):
    def compile(wanted, target, progress):
        asked.extend((site.work, str(choice)) for site, choice in wanted)
        return compile_locally(wanted, target, progress)

    chosen = Selection(SPEC, lower(SPEC), DEFAULT_TARGET, compile)
    chosen.choose_by_model()
    return chosen


@pytest.fixture(scope="module")
def plan(selection):
    return assemble_plan(SPEC, [selection], {})


def test_launches_name_the_state_itself_and_it_takes_no_room_in_the_arena(plan):
    state = {each.name for each in plan.state}
    assert len(state) == 4 and plan.state_dims == {"pages": 12}
    for bucket in plan.programs[0].buckets:
        placed = {each.name for each in (*bucket.buffers, *bucket.fixed, *plan.weights)}
        assert {name for step in bucket.steps for name in step.launch.buffers} - placed == state
        assert list(bucket.dims) == ["tokens", "sequences"]


def test_a_file_keeps_the_state_and_its_default_size_is_no_part_of_the_key(plan, tmp_path, cli):
    plan.save(tmp_path / "a.kime")
    read = read_plan(tmp_path / "a.kime")
    assert (read.state, read.state_dims, read.key) == (plan.state, plan.state_dims, plan.key)
    with Builder(lambda message: None, arch="sm_90a") as builder:
        larger = builder.build(check_spec(document(DECODER, layers=4, pages=5000), "decoder"))
    assert larger.key == plan.key != replace(plan, state=plan.state[1:]).key
    summary = json.loads(cli("inspect", "a.kime", "--json").stdout)
    assert summary["memory"]["state"] == 4 * summary["state"][0]["bytes"] == 4 * CACHE_BYTES
    assert "layer.*.cache ×4" in cli("inspect", "a.kime").stdout


@pytest.mark.parametrize("sizes", [{}, {"pages": 0}])
def test_a_plan_whose_state_has_no_size_is_refused(plan, tmp_path, sizes):
    with pytest.raises(InputError, match=r"the state 'layer\.0\.cache' has an impossible shape"):
        replace(plan, state_dims=sizes).save(tmp_path / "a.kime")


def test_the_static_gate_sees_a_change_of_state(plan):
    wider = replace(plan, state=tuple(replace(each, shape=(*each.shape[:-1], 128)) for each in plan.state))
    assert all(
        "128]" in " ".join(each.changes) for each in judge_static({"a": plan}, {"a": wider}, []).checks
    )


def test_a_load_sizes_the_state(plan):
    assert kimectl.load(plan, "cpu").state_dims == {"pages": 12}
    assert kimectl.load(plan, "cpu", state={"pages": np.int64(3)}).state_dims == {"pages": 3}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"page": 3}, "no dim 'page' that is sized at load.*pages"),
        ({"tokens": 3}, "no dim 'tokens' that is sized at load"),
        *(
            ({"pages": size}, "pages takes a whole number from 1 to 8,388,607")
            for size in (0, 2.0, True, "3", 2**23)
        ),
        (3, "state takes a dict by name"),
    ],
)
def test_a_wrong_size_is_refused(plan, state, message):
    with pytest.raises(InputError, match=message):
        kimectl.load(plan, "cpu", state=state)


def test_buckets_that_agree_on_a_tasks_dims_compile_it_once(selection, asked):
    groups = {site.task.line: (site.bucket, len(group)) for site, group in twins(selection.sites).items()}
    assert groups["next_ids"] == ("tokens=4 sequences=4", 2)
    assert groups["layer.0.x"] == ("tokens=96 sequences=4", 2)
    assert set(Counter(asked).values()) == {1} and selection.choices.keys() == set(selection.sites)


def test_twins_are_tuned_once_and_each_gets_an_entry_in_the_lock(tmp_path, monkeypatch):
    spec = check_spec(document(RUNNING), "running")
    builder, tuned = Builder(pytest.fail), []
    monkeypatch.setattr(builder, "tunes", True)
    monkeypatch.setattr(builder.executor, "gpu_for", lambda target, lock: "a GPU")
    monkeypatch.setattr(builder.executor, "tune", lambda selection, sites: tuned.extend(sites) or sites)
    plan = builder.build(spec, lock=LockFile(tmp_path / "a.lock", named=True))
    assert Counter(site.task.line for site in tuned) == {"total@1": 1, "y": 2}
    assert len(read_entries(tmp_path / "a.lock")) == 4
    assert all(step.tuned for bucket in plan.programs[0].buckets for step in bucket.steps)


def test_a_chain_is_timed_on_its_first_layers_weights_without_the_table(selection, plan):
    part = timed_part(selection.chains[0])
    start = chain_start(plan, part[0].bucket, len(part))
    names = {each.name for each in (*start.weights, *start.state)}
    assert {"words", "layer.1.wq", "layer.1.cache"} <= names and not {
        "head",
        "layer.3.wq",
        "layer.3.cache",
    } & names
    assert {slot.weight for slot in start.programs[0].slots} == {each.name for each in start.weights}
    assert looked_up(part) == {"words"} and rotating_bytes(part[:2]) < 512 * 256 * 2


def test_a_layers_first_product_is_timed_after_a_layer_and_not_after_the_embedding(selection):
    chain = selection.chains[0]
    for site in {each for each in chain if chain.count(each) > 1}:
        assert not any("words" in launch.buffers for launch in context_for(selection, site).before)


def test_torch_compile_keeps_every_call_of_a_plan_with_state_in_its_order():
    torch = pytest.importorskip("torch")
    from kimectl.torch import PlanModule

    loaded = kimectl.load(with_random_weights(kimectl.compile(document(RUNNING))), "cpu")
    loaded.refit({"gain": np.ones(256, "f4")})
    first, second, x = PlanModule(loaded), PlanModule(loaded), torch.zeros(1, 256)

    def calls(step):
        first(step, x)
        second(4 * step, x)
        return first(step, x), first(step, x)

    run = torch.compile(calls, backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        assert [each[0, 0].item() for each in run(torch.ones(256))] == [3.25, 2.625]
        assert second(x[0], x)[0, 0] == 2.625 / 2
    with pytest.raises(InputError, match="loaded already"):
        PlanModule(loaded, state={})
