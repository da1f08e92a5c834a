import gc
import time
from dataclasses import asdict, astuple

import pytest

import kimectl
from kimectl import MachineError, Memory
from kimectl.plan.summary import summarise
from tests.gpu.serving_plans import (
    MIXED,
    MLP,
    assert_right,
    captured,
    compiled,
    inputs,
    loaded,
    on_gpu,
    poisoned,
    weights,
)

pytest_plugins = ["tests.gpu.serving_fixtures"]

GRANULE = 2 << 20
# Its weights, arenas and scratch are each many granules.
LARGE = """
dtype: f32
dims: {tokens: [8, 8192]}
inputs:
  x: [tokens, 2048]
weights:
  w: {shape: [4096, 2048], dtype: f16}
  gamma: [4096]
ops:
  h: linear(cast(x, f16), w)
  y: rms_norm(h, gamma, eps=1e-5)
"""
# The second bucket's arena is larger than any GPU's memory.
HUGE = MLP.replace("[4, 64, 256]", f"[4, {1 << 29}]")


@pytest.fixture
def free_bytes(torch):
    """The driver's figure. Reading it moves none of torch's memory."""

    def read():
        torch.cuda.synchronize()
        return torch.cuda.mem_get_info()[0]

    gc.collect()
    return read


@pytest.mark.parametrize("spec", [MLP, MIXED], ids=["arenas", "scratch"])
def test_inspect_predicts_memory(spec):
    predicted = summarise(compiled(spec))["memory"]
    with loaded(spec) as plan:
        assert plan.memory == Memory(predicted["weights"], 0, 0)
        plan.warm()
        assert asdict(plan.memory) == predicted
        for bucket in plan.buckets:
            plan(on_gpu(inputs(spec, bucket["tokens"])))
        assert asdict(plan.memory) == predicted
    assert plan.memory == Memory(0, 0, 0)
    assert predicted["plans" if spec == MLP else "scratch"] > 0
    # Held once, however many buckets there are.
    assert predicted["weights"] < 1.01 * sum(weight.bytes for weight in plan.weights)


def test_numpy_calls_add_the_staging_that_inspect_predicts(mlp):
    bucket = summarise(compiled(MLP))["buckets"][1]
    mlp.warm(host=True, tokens=5)
    assert mlp.memory.plans == bucket["arena_bytes"] + bucket["staging_bytes"]
    for tokens in (5, 64, 5):
        mlp(inputs(MLP, tokens))
    assert mlp.memory.plans == bucket["arena_bytes"] + bucket["staging_bytes"]


def test_each_warmed_stream_has_its_own_arena(torch, mlp):
    mlp.warm()
    one = mlp.memory
    mlp.warm(stream=torch.cuda.Stream())
    assert mlp.memory == Memory(one.weights, 2 * one.plans, one.scratch)


def test_scratch_grows_to_the_largest_need_under_the_graphs_that_use_it(torch, mixed):
    needs = [bucket.scratch_bytes for bucket in compiled(MIXED).programs[0].buckets]
    small, large = on_gpu(inputs(MIXED, 8)), on_gpu(inputs(MIXED, 129))
    out = poisoned(MIXED, 8)
    for _ in range(3):
        mixed(small, out=out)
    assert mixed.memory.scratch == needs[0]
    assert_right(MIXED, mixed(large), large)
    small["x"].neg_()
    assert_right(MIXED, mixed(small, out=out), small)
    assert mixed.memory.scratch == needs[2]


def test_running_out_of_memory_states_the_bytes_and_leaves_the_plan_usable():
    small, needed = on_gpu(inputs(HUGE, 4)), compiled(HUGE).programs[0].buckets[1].arena_bytes
    with loaded(HUGE) as plan:
        plan(small)
        before = plan.memory
        for use in (lambda: plan(on_gpu(inputs(HUGE, 5))), plan.warm):
            with pytest.raises(MachineError, match=rf"{needed:,} bytes needed, [\d,]+ bytes free"):
                use()
        with pytest.raises(MachineError, match="out of GPU memory"):
            plan(inputs(HUGE, 5))
        assert plan.memory == before
        assert_right(HUGE, plan(small), small)


@pytest.mark.alone
def test_memory_agrees_with_the_driver_and_closing_frees_it(torch, free_bytes):
    values, given, out = on_gpu(weights(LARGE)), on_gpu(inputs(LARGE, 9)), poisoned(LARGE, 9)

    def use():
        plan = loaded(LARGE, values)
        for _ in range(3):
            plan(given, out=out)
        plan(inputs(LARGE, 9))
        return plan, captured(lambda: plan(given, out=out))

    def close(plan, graph):
        graph.reset()  # or it would keep the plan's memory
        time.sleep(0.2)  # the driver says from a thread of its own that the graph is gone
        plan.close()

    close(*use())  # the driver and torch keep some memory from their first graphs
    start = free_bytes()
    plan, graph = use()
    assert min(plan.memory.weights, plan.memory.plans, plan.memory.scratch) > 7 * GRANULE
    # One for each of seven allocations, and one for the code.
    assert abs(start - free_bytes() - sum(astuple(plan.memory))) <= 8 * GRANULE
    close(plan, graph)
    assert start - free_bytes() <= 4 * GRANULE

    dropped = kimectl.load(compiled(LARGE))
    dropped.warm()
    del dropped
    assert start - free_bytes() <= 4 * GRANULE


@pytest.mark.alone
def test_warm_calls_and_refits_allocate_nothing(torch, mlp, free_bytes):
    calls = [(on_gpu(inputs(MLP, tokens)), poisoned(MLP, tokens)) for tokens in (1, 33, 256)]
    values = on_gpu(weights(MLP))

    def serve(rounds):
        for _ in range(rounds):
            mlp.refit(values)
            for given, out in calls:
                mlp(**given, out=out)
        return mlp.memory, free_bytes(), torch.cuda.memory_stats()["allocation.all.allocated"]

    assert serve(3) == serve(100)
