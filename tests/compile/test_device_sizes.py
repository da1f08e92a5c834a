import itertools
from collections import Counter

import numpy as np
import pytest
import yaml

import kimectl
from kimectl.base.processes import Worker
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.gate.static import judge_static
from kimectl.passes.pipeline import lower
from kimectl.plan.file import read_plan
from kimectl.plan.launch import SIZES, Pointer
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.runtime.core.binding import AddressOf, bind_arguments
from kimectl.spec.check import check_spec
from kimectl.tune import tuner
from kimectl.tune.worker import TuningWorker
from tests.sized_specs import ENCODER, ROWS, long_spec


def test_a_plan_carries_movers_and_fixed_buffers_through_its_file(write_spec, cli, tmp_path):
    plan = kimectl.compile(write_spec(ENCODER), arch="sm_90a")
    plan.save(tmp_path / "a.kime")
    assert read_plan(tmp_path / "a.kime") == plan
    (program,) = plan.programs
    assert not any(kernel.spill_bytes or kernel.stack_bytes for kernel in program.kernels)
    for bucket in program.buckets:
        inward, first, *_ = program.call_steps(bucket)
        assert not (inward.launch.overlap or first.launch.overlap or bucket.scratch_bytes)
        assert max(each.offset + each.bytes for each in bucket.buffers) <= bucket.fixed[0].offset
        assert all(a.offset + a.bytes <= b.offset for a, b in itertools.pairwise(bucket.fixed))
        assert bucket.fixed[-1].offset + bucket.fixed[-1].bytes == bucket.arena_bytes
    shown = cli("inspect", "a.kime", COLUMNS="200").stdout
    assert "layer.*.h ×4" in shown and "layer.*.up ×4" in shown and "layer.2." not in shown


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("name", ROWS)
def test_a_product_reads_its_rows_on_the_device_only_if_the_spec_says_so(write_spec, name, arch):
    for switch in (True, False):
        plan = kimectl.compile(write_spec(device_sizes=switch, dims={"m": [700]}, **ROWS[name]), arch=arch)
        (step,) = plan.programs[0].buckets[0].steps
        assert step.choice.split()[0] in ("tile", "stream", "portable")
        assert (Pointer(SIZES) in step.launch.arguments) == switch
        assert SIZES not in step.launch.buffers


def test_a_products_views_are_bound_at_their_offsets(write_spec):
    def plan_of(line):
        return kimectl.compile(
            write_spec(dims={"m": [64]}, **ROWS["views"] | {"ops": {"y": line}}), arch="sm_90a"
        )

    plan = plan_of(line := ROWS["views"]["ops"]["y"])
    (step,) = plan.programs[0].buckets[0].steps
    assert {each.strides[0] for each in step.launch.arguments if getattr(each, "over", "") == "x"} == {1536}
    bound = bind_arguments(step.launch, {"m": 5, "$multiprocessors": 132})
    addresses = dict.fromkeys(step.launch.buffers, 1 << 20)
    found = {(each.buffer, each.find(addresses) - (1 << 20)) for each in bound if isinstance(each, AddressOf)}
    assert found == {("x", 2 * 320), ("w", 2 * 128 * 192), ("r", 2 * 128), ("y", 0)}
    assert AddressOf(SIZES).find(addresses) == 0
    (check,) = judge_static({"a": plan}, {"a": plan_of(line.replace(":, 1,", ":, 2,"))}, []).checks
    assert any("offset 640 → 1152" in change for change in check.changes)


def test_an_outputs_shape_may_be_arithmetic_and_a_size_may_be_too_small(write_spec, tmp_path):
    ops = {"y": "reshape(x[1:], [-1]) * 2"}
    kimectl.compile(write_spec(dtype="f32", dims={"m": [8]}, inputs={"x": ["m", 4]}, ops=ops)).save(
        tmp_path / "a.kime"
    )
    plan = kimectl.load(tmp_path / "a.kime", "cpu")
    assert plan(x=np.ones((3, 4), np.float32)).tolist() == [2] * 8
    with pytest.raises(kimectl.InputError, match="cannot run at m=0: it must hold that"):
        plan(x=np.ones((0, 4), np.float32))


def test_the_chain_has_the_last_word_on_a_repeated_site(monkeypatch):
    """The workers' answers are a script: alone the first entrant wins, and in the chain the second."""
    call, chains, launched = Worker.call, {}, Counter()

    def scripted(worker, seconds, method, *arguments):
        if method == TuningWorker.prepare:
            return "cuda:0", 1 << 40
        if method in (TuningWorker.open, TuningWorker.open_chain):
            chains[worker] = {} if method == TuningWorker.open_chain else None
        elif method == TuningWorker.admit_chain:
            chains[worker][arguments[0]] = arguments[2]
        elif method == TuningWorker.race:
            if chains[worker]:
                launched.update(set(chains[worker][1]) - set(chains[worker][0]))
            return {n: [9.0 if chains[worker] and n == 1 else 10.0 + n] * 6 for n in arguments[0]}
        elif method != TuningWorker.admit:
            return call(worker, seconds, method, *arguments)
        return ""

    monkeypatch.setattr(Worker, "call", scripted)
    monkeypatch.setattr(tuner, "_CANDIDATES", 2)
    monkeypatch.setattr(tuner, "_MINOR_CANDIDATES", 1)
    monkeypatch.setattr(tuner, "_SIBLINGS", 0)
    spec = check_spec(yaml.safe_load(ENCODER.replace("[4, 16]", "[16]")), "encoder")
    selection = Selection(spec, lower(spec), DEFAULT_TARGET)
    selection.choose_by_model()
    tuned = list(tuner.Tuner(Worker(object), pytest.fail).tune(selection, selection.sites))
    assert Counter(tuned) == Counter(selection.sites) == Counter(selection.tuned)
    buckets = assemble_plan(spec, [selection], {}).programs[0].buckets
    assert len(launched) >= 8
    assert launched.keys() <= {step.launch for bucket in buckets for step in bucket.steps}


def test_a_long_spec_reads_its_sizes_on_the_device_unless_it_cannot_or_declines(write_spec):
    def spec(layers=8, **changes):
        return check_spec(long_spec(layers) | changes, "long")

    assert spec().device_sizes and not spec().whole_model
    assert not spec(layers=2).device_sizes
    assert not spec(device_sizes=False).device_sizes
    assert not spec(cublaslt=True).device_sizes
    assert not spec(dtype="f32").device_sizes
    assert not spec(ops=long_spec(8)["ops"] | {"y": "x8 @ x8.T"}).device_sizes
    assert not spec(outputs=[f"h{layer}" for layer in range(8)]).device_sizes

    def signatures(spec):
        return [site.signature for site in Selection(spec, lower(spec), DEFAULT_TARGET).sites]

    # So a lock holds whichever way the default falls.
    assert signatures(spec()) == signatures(spec(device_sizes=False)) != signatures(spec(device_sizes=True))
    assert kimectl.compile(write_spec(**long_spec(8)), arch="sm_90a").programs[0].movers
