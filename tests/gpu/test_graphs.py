import time

import pytest

from kimectl import InputError
from kimectl.runtime.core.driver import check, cuda
from tests.gpu.serving_plans import (
    MIXED,
    MLP,
    assert_right,
    captured,
    compiled,
    inputs,
    on_gpu,
    poisoned,
    stall,
    weights,
)

pytest_plugins = ["tests.gpu.serving_fixtures"]


def test_capture_needs_no_warm_up_and_gives_the_eager_bits(torch, mlp):
    given, graph = on_gpu(inputs(MLP, 70)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = mlp(**given)
    for seed in (1, 2):
        given["x"].copy_(on_gpu(inputs(MLP, 70, seed))["x"])
        graph.replay()
        assert_right(MLP, y, given)
        assert torch.equal(y, mlp(**given))


def test_a_captured_call_runs_only_when_replayed(torch, mlp):
    given, out = on_gpu(inputs(MLP, 3)), poisoned(MLP, 3)
    for _ in range(3):
        mlp(**given, out=out)
    out["y"].fill_(torch.nan)
    graph = captured(lambda: mlp(**given, out=out))
    torch.cuda.synchronize()
    assert out["y"].isnan().all()
    graph.replay()
    assert_right(MLP, out, given)


def test_one_graph_holds_a_chain_of_calls_in_several_buckets(torch, mlp):
    x, results = on_gpu(inputs(MLP, 70))["x"], []

    def chain():
        return mlp(x=mlp(x=mlp(x=x) * 0.5)[:3])

    captured_chain = captured(lambda: results.append(chain()))
    captured_chain.replay()
    assert torch.equal(results[0], chain())


def test_a_captured_call_overlaps_a_call_before_it_but_not_another_kernel(torch, mlp):
    x, out = on_gpu(inputs(MLP, 70))["x"], poisoned(MLP, 70)
    overlapping = []

    def chain():
        for step in (lambda: x.mul_(0.5), *[lambda: mlp(x=x, out=out)] * 2):
            step()
            graph = check(cuda.cuStreamGetCaptureInfo(torch.cuda.current_stream().cuda_stream))[2]
            *_, edges, count = check(cuda.cuGraphGetEdges(graph, 64))
            overlapping.append(sum(bool(edge.type) for edge in edges[:count]))

    captured(chain).replay()
    assert_right(MLP, out, {"x": x})
    inside = overlapping[1]
    assert inside > 0 and overlapping == [0, inside, 2 * inside + 1]


def test_captured_scratch_survives_larger_eager_calls_between_replays(torch, mixed):
    given, out = on_gpu(inputs(MIXED, 8)), poisoned(MIXED, 8)
    needs = [bucket.scratch_bytes for bucket in compiled(MIXED).programs[0].buckets]
    mixed(given)
    graph = captured(lambda: mixed(given, out=out))
    for bucket, tokens in enumerate((8, 100, 2048)):
        eager = on_gpu(inputs(MIXED, tokens, seed=1))
        result = mixed(eager)
        given["x"].mul_(-1.5)
        graph.replay()
        assert_right(MIXED, out, given)
        assert_right(MIXED, result, eager)
        assert mixed.memory.scratch == needs[0] + needs[bucket]


@pytest.mark.parametrize(("name", "spec"), [("mlp", MLP), ("mixed", MIXED)], ids=["arenas", "scratch"])
def test_graphs_and_eager_calls_run_at_once(torch, request, name, spec):
    plan = request.getfixturevalue(name)
    calls = [(on_gpu(inputs(spec, 250, seed)), poisoned(spec, 250)) for seed in range(3)]
    runs = [captured(lambda call=call: plan(call[0], out=call[1])).replay for call in calls[:2]]
    runs.append(lambda: plan(calls[2][0], out=calls[2][1]))
    streams, results = [torch.cuda.Stream() for _ in runs], [[] for _ in runs]
    plan.warm(stream=streams[2])
    stall()
    for stream, run, (_, out), seen in zip(streams, runs, calls, results, strict=True):
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            for _ in range(20):
                run()
                seen.append(out["y"].clone())
    torch.cuda.synchronize()
    for (given, out), seen in zip(calls, results, strict=True):
        assert_right(spec, out, given)
        assert all(torch.equal(y, out["y"]) for y in seen)


@pytest.mark.parametrize(("name", "spec"), [("mlp", MLP), ("mixed", MIXED)], ids=["arenas", "scratch"])
def test_captured_memory_is_freed_with_its_graph(torch, request, name, spec):
    plan, given, out = request.getfixturevalue(name), on_gpu(inputs(spec, 8)), poisoned(spec, 8)
    before = plan.memory
    graph = captured(lambda: plan(given, out=out))
    held = plan.memory
    graph.replay()
    assert_right(spec, out, given)
    assert plan.memory == held != before
    del graph
    # The driver reports a graph's end from a thread of its own.
    deadline = time.monotonic() + 5
    while plan.memory != before and time.monotonic() < deadline:
        torch.cuda.synchronize()
        time.sleep(0.01)
    assert plan.memory == before


def test_refusals_leave_a_capture_sound(mlp):
    given, out, values = on_gpu(inputs(MLP, 8)), poisoned(MLP, 8), on_gpu(weights(MLP, 1))

    def record():
        with pytest.raises(InputError, match="overlaps"):
            mlp(**given, out=given["x"])
        with pytest.raises(InputError, match="captur"):
            mlp.refit(values)
        mlp(**given, out=out)

    graph = captured(record)
    graph.replay()
    assert_right(MLP, out, given)
