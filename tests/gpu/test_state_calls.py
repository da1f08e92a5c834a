"""State in the runtime: its memory, its zeros, and the order of the calls that share it."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import kimectl
from kimectl import InputError, MachineError
from kimectl.plan.summary import predict_memory
from kimectl.verify.once import random_inputs, with_random_weights
from tests.gpu.checks import step_faults
from tests.gpu.serving_plans import on_gpu, stall
from tests.paged_specs import DECODER, RUNNING, document

pytest_plugins = ["tests.gpu.serving_fixtures"]


@cache
def compiled(text, **changes):
    return with_random_weights(kimectl.compile(document(text) | changes, warn=lambda message: None))


@pytest.fixture(params=[False, True], ids=["eager", "movers"])
def running(request):
    with kimectl.load(compiled(RUNNING, device_sizes=request.param)) as plan:
        plan.refit({"gain": np.ones(256, "f4")})
        yield plan


def call(step, rows=1):
    return {"step": np.full(256, step, "f4"), "x": np.zeros((rows, 256), "f4")}


def test_state_starts_as_zeros_lasts_and_is_reset(torch, running):
    assert [running(call(4, rows))[-1, -1] for rows in (1, 64, 3)] == [4, 6, 7]
    running(call(0.5, rows=0))
    given = on_gpu(call(2))
    assert [running(given, out=out)[0, 0].item() for out in [torch.empty(1, 256, device="cuda")] * 3] == [
        4,
        4,
        4,
    ]
    running.reset()
    assert running(call(1))[0, 0] == 1 and running.memory.state == 1024


def test_calls_and_resets_are_ordered_across_streams_that_share_one_arena(torch, running):
    streams, steps = (
        [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()],
        [on_gpu(call(each)) for each in range(12)],
    )
    running.warm()
    torch.cuda.synchronize()
    before, results, wanted, total = running.memory, [], [], 0
    for number, given in enumerate(steps):
        with torch.cuda.stream(streams[number % 3]):
            if number % 2 == 0:
                stall()
            if number == 7:
                running.reset(stream=streams[0])
                total = 0
            results.append(running(given))
            wanted.append(total := total / 2 + number)
    assert running.memory == before
    assert running(call(0))[0, 0] == total / 2
    torch.cuda.synchronize()
    assert [each[0, 0].item() for each in results] == wanted


def test_no_thread_loses_anothers_update():
    counting = document(RUNNING) | {"ops": {"total": "total + step", "y": "x + total"}, "weights": {}}
    with kimectl.load(kimectl.compile(counting)) as plan, ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda rows: plan(call(1, 1 + rows % 64))[0, 0], range(200))) == [
            *range(1, 201)
        ]


def test_a_graph_moves_the_state_on_and_keeps_it_alive(torch, running):
    given, graph = on_gpu(call(4)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = running(given)
        with pytest.raises(InputError, match="cannot be reset while its stream is being captured"):
            running.reset()
    graph.replay()
    assert running(given)[0, 0].item() == 6
    with pytest.raises(InputError, match="a graph has captured"):
        running.refit({"gain": np.ones(256, "f4")})
    running.close()
    graph.replay()
    assert y[0, 0].item() == 7


def test_a_refit_stops_even_the_quickest_calls_until_a_reset(running):
    given = on_gpu(call(4))
    for _ in range(3):
        y = running(given, out=given["x"].clone())
    running.refit({"gain": np.full(256, 2, "f4")})
    with pytest.raises(InputError, match="call reset"):
        running(given, out=y)
    running.reset()
    assert running(given, out=y)[0, 0].item() == 8


def test_an_output_whose_address_is_0_is_not_copied(torch):
    with kimectl.load(compiled(RUNNING, device_sizes=True)) as plan, plan.context:
        plan.refit({"gain": np.ones(256, "f4")})
        given = on_gpu(call(4))
        plan.enqueue(0, [1, given["step"].data_ptr(), given["x"].data_ptr(), 0], 0)
        assert plan(given)[0, 0].item() == 6


@pytest.mark.parametrize("pages", [3, 70])
def test_a_decoders_steps_agree_with_the_reference_at_the_loads_size(pages):
    plan = compiled(DECODER)
    sizes = [(96, 3), (3, 3), (1, 4), (50, 1), (4, 4)]
    calls = [random_inputs(plan, {"tokens": t, "sequences": s, "pages": pages}, seed=t) for t, s in sizes]
    assert step_faults(plan, calls, {"pages": pages}) == []


def test_the_state_is_counted_and_one_too_large_is_refused():
    plan = compiled(DECODER)
    with kimectl.load(plan) as loaded:
        loaded.warm()
        assert loaded.memory == predict_memory(plan, plan.programs[0])
    with kimectl.load(plan, state={"pages": 24}) as loaded:
        assert loaded.memory.state == 2 * predict_memory(plan, plan.programs[0]).state
    with pytest.raises(MachineError, match="out of GPU memory for the state with pages=8000000"):
        kimectl.load(plan, state={"pages": 8_000_000})
