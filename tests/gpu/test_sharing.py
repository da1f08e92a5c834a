"""Plans, streams and graphs share arenas, and never meet in one."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import yaml

import kimectl
from kimectl.runtime.core.arenas import MOST_ARENAS
from kimectl.runtime.core.lanes import MOST_LANES
from kimectl.runtime.core.resources import Stream
from tests.gpu.serving_plans import (
    MIXED,
    MLP,
    assert_right,
    compiled,
    inputs,
    loaded,
    on_gpu,
    poisoned,
    stall,
)
from tests.sized_specs import long_spec

pytest_plugins = ["tests.gpu.serving_fixtures"]

WIDE = MLP.replace("[4, 64, 256]", "[256, 8192]")
LOOKUP = """
dtype: f16
dims: {tokens: [64]}
inputs: {ids: {shape: [tokens], dtype: i32}}
weights: {table: [10, 64], w: [64, 64]}
ops: {e: "embedding(ids, table)", y: "linear(e, w)"}
"""


def arena_bytes(spec):
    return compiled(spec).programs[0].buckets[-1].arena_bytes


def test_many_plans_hold_one_arena_which_shrinks_as_they_close(torch, mlp):
    gc.collect()
    given, small = on_gpu(inputs(WIDE, 300)), on_gpu(inputs(MLP, 9))
    for _ in range(4):
        wanted = mlp(small)
    before = kimectl.device_memory()
    with ExitStack() as stack:
        plans = [stack.enter_context(loaded(WIDE)) for _ in range(6)]
        results = [plan(given) for plan in plans]
        held = kimectl.device_memory()
        assert held.weights == before.weights + 6 * plans[0].memory.weights
        assert held.plans - before.plans <= arena_bytes(WIDE) == plans[0].memory.plans <= held.plans
        assert_right(WIDE, results[0], given)
        assert all(torch.equal(each, results[0]) for each in results)
        assert torch.equal(mlp(small), wanted)
    assert kimectl.device_memory() == before
    assert torch.equal(mlp(small), wanted)


def test_threads_call_several_plans_in_one_stream(torch, mlp, mixed):
    with loaded(MLP + "device_sizes: true") as moving:
        calls = [
            (plan, on_gpu(inputs(spec, 250, seed)))
            for seed, (plan, spec) in enumerate([(mlp, MLP), (mixed, MIXED), (moving, MLP)] * 2)
        ]
        wanted = [plan(given) for plan, given in calls]
        with ThreadPoolExecutor(len(calls)) as pool:
            served = list(pool.map(lambda call: [call[0](call[1]) for _ in range(300)], calls))
        for results, right in zip(served, wanted, strict=True):
            torch.testing.assert_close(results, [right] * 300, rtol=0, atol=0)


@pytest.mark.parametrize("more", ["", "device_sizes: true"], ids=["plain", "movers"])
def test_more_busy_streams_than_arenas_take_turns(torch, more):
    spec = MLP + more
    with loaded(spec) as plan:
        calls = [(on_gpu(inputs(spec, 200 + seed, seed)), poisoned(spec, 200 + seed)) for seed in range(48)]
        wanted = [plan(given) for given, _ in calls]
        streams = [Stream() for _ in calls]
        for _ in range(10):
            stall()
        for _ in range(5):
            for stream, (given, out) in zip(streams, calls, strict=True):
                plan(given, out=out, stream=int(stream.handle))
        torch.cuda.synchronize()
        assert all(torch.equal(out["y"], right) for (_, out), right in zip(calls, wanted, strict=True))
        assert 2 * arena_bytes(spec) < plan.memory.plans <= MOST_ARENAS * arena_bytes(spec)
        assert len(plan._engine._lanes) <= MOST_LANES


@pytest.mark.parametrize("more", ["", "device_sizes: true"], ids=["plain", "movers"])
def test_queued_calls_keep_their_own_arguments_and_do_not_wait(torch, more):
    spec = MLP + more
    with loaded(spec) as plan:
        calls = [(on_gpu(inputs(spec, 65 + seed, seed)), poisoned(spec, 65 + seed)) for seed in range(100)]
        wanted = [plan(given).cpu() for given, _ in calls]
        for _ in range(25):
            stall()
        (stalled := torch.cuda.Event()).record()
        for given, out in calls:
            plan(given, out=out)
        assert not stalled.query()
        assert all(torch.equal(out["y"].cpu(), right) for (_, out), right in zip(calls, wanted, strict=True))


def test_streams_that_follow_each_other_hold_one_arena(torch, mlp):
    given, out = on_gpu(inputs(MLP, 256)), poisoned(MLP, 256)
    for stream in [Stream() for _ in range(20)]:
        mlp(given, out=out, stream=int(stream.handle))
        stream.synchronize()
    assert_right(MLP, out, given)
    assert mlp.memory.plans == arena_bytes(MLP) and len(mlp._engine._lanes) == 1


def test_a_fault_stays_with_its_stream_when_another_takes_its_lane(torch):
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    good, bad = (torch.full((3,), value, dtype=torch.int32, device="cuda") for value in (1, 77))
    with loaded(LOOKUP) as plan:
        plan(ids=bad, stream=first)
        first.synchronize()
        plan(ids=good, stream=second)
        plan.check(second)
        with pytest.raises(kimectl.InputError, match="the id 77"):
            plan.check(first)
        plan.check(first)


def capture_many(torch, plan, calls):
    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    with torch.cuda.stream(torch.cuda.Stream()):
        for graph, (given, out) in zip(graphs, calls, strict=True):
            graph.capture_begin()
            for _ in range(2):
                plan(given, out=out)
            graph.capture_end()
    return graphs


def test_many_graphs_may_be_replayed_at_once(torch, mlp):
    calls = [(on_gpu(inputs(MLP, 250, seed)), poisoned(MLP, 250)) for seed in range(8)]
    wanted = [mlp(given) for given, _ in calls]
    graphs, streams, seen = capture_many(torch, mlp, calls), [torch.cuda.Stream() for _ in calls], []
    assert mlp.memory.plans <= 4 * arena_bytes(MLP)
    for _ in range(10):
        stall()
        for stream, graph, (_, out), right in zip(streams, graphs, calls, wanted, strict=True):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                out["y"].fill_(torch.nan)
                graph.replay()
                seen.append((out["y"] == right).all())
    torch.cuda.synchronize()
    assert all(seen)


@pytest.mark.alone
def test_the_driver_agrees_that_48_graphs_share_their_memory(torch):
    x, y = on_gpu(inputs(WIDE, 8192))["x"], poisoned(WIDE, 8192)["y"]
    with loaded(WIDE) as plan:
        wanted = plan(x=x)
        # A first capture makes torch's streams and loads kernels of its own, which take far more memory.
        capture_many(torch, lambda given, out: out.zero_(), [({}, y)])
        free = torch.cuda.mem_get_info()[0]
        graphs = capture_many(torch, plan, [({"x": x[:-rows]}, y[:-rows]) for rows in range(1, 49)])
        for graph in graphs:
            graph.replay()
        torch.cuda.synchronize()
        taken = free - torch.cuda.mem_get_info()[0]  # before a comparison loads torch's kernels
        assert torch.equal(y[:-1], wanted[:-1])
        assert taken < 8 * arena_bytes(WIDE), kimectl.device_memory()


@pytest.mark.parametrize("more", ["", "device_sizes: false\n"], ids=["by default", "declined"])
def test_a_long_plan_gives_its_graphs_bits_at_every_new_size(torch, more):
    document = long_spec(6) | {"dtype": "f16"}
    document["ops"]["y"] = document["ops"].pop("x6")
    spec = yaml.safe_dump(document, sort_keys=False) + more
    assert bool(compiled(spec).programs[0].movers) == (not more)
    with loaded(spec) as plan:
        for rows in (700, 1, 17, 16, 129, 128, 1024, 33):
            given, out = on_gpu(inputs(spec, rows)), poisoned(spec, rows)
            eager, (graph,) = plan(given), capture_many(torch, plan, [(given, out)])
            graph.replay()
            assert torch.equal(eager, out["y"])
        assert_right(spec, eager, given)
