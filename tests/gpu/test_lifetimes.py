"""Arrays, plans and streams that go away while work on them is queued, captured or under way."""

import gc
import subprocess
import sys
import threading
import time
import weakref

import pytest

import kimectl
from kimectl.runtime.core.driver import check, cuda
from tests.gpu.serving_plans import (
    MIXED,
    MLP,
    assert_right,
    captured,
    inputs,
    loaded,
    on_gpu,
    poisoned,
    stall,
    weights,
)

pytest_plugins = ["tests.gpu.serving_fixtures"]

DOUBLE = 'extern "C" __global__ void twice(float* y, const float* x) { y[threadIdx.x] = 2 * x[threadIdx.x]; }'


def is_allocated(address):
    return not cuda.cuMemGetAddressRange(address)[0]


def eventually(holds):
    deadline = time.monotonic() + 20
    while not holds() and time.monotonic() < deadline:
        time.sleep(0.01)
    return holds()


@pytest.mark.parametrize(
    "form", [lambda stream: stream, lambda stream: stream.cuda_stream], ids=["torch", "raw"]
)
def test_a_call_in_another_stream_follows_the_current_one_and_keeps_its_arrays(torch, mlp, form):
    side, given = torch.cuda.Stream(), on_gpu(inputs(MLP, 16))
    for _ in range(4):
        torch.cuda.synchronize()
        stall()
        torch.full_like(given["x"], 7.0)  # its memory is free for the output, but still to be written
        with torch.cuda.stream(side):
            stall(), stall()
        result = mlp(x=given["x"] * 1, stream=form(side))
        later = [torch.zeros_like(given["x"]) for _ in range(4)]
        torch.cuda.synchronize()
        assert_right(MLP, result, given)
        del result, later


def test_a_kept_array_is_let_go_once_its_work_has_ended(torch, mlp):
    x = on_gpu(inputs(MLP, 4))["x"]
    mlp(x=x, stream=torch.cuda.Stream())
    watcher = weakref.ref(x)
    del x
    torch.cuda.synchronize()
    mlp(on_gpu(inputs(MLP, 4)))
    assert watcher() is None


@pytest.mark.parametrize("scan", [True, False])
def test_a_refit_in_another_stream_keeps_its_temporaries(torch, mlp, scan):
    side, given, new = torch.cuda.Stream(), on_gpu(inputs(MLP, 16)), weights(MLP, 1)
    mlp.refit(on_gpu(weights(MLP)), stream=side)
    fresh = on_gpu(new)
    with torch.cuda.stream(side):
        stall()
    mlp.refit(fresh, stream=side, check=scan)
    shapes = [each.shape for each in fresh.values()]
    del fresh
    later = [torch.zeros(shape, dtype=torch.float16, device="cuda") for shape in shapes]
    assert_right(MLP, mlp(given), given, new)
    del later


@pytest.mark.parametrize("ending", ["drop", "close"])
def test_a_captured_graph_keeps_the_plan_until_it_goes_too(torch, ending):
    plans, given, out = [loaded(MLP)], on_gpu(inputs(MLP, 16)), poisoned(MLP, 16)
    graph, address = captured(lambda: plans[0](given, out=out)), plans[0]._engine._weights.address
    plans.clear() if ending == "drop" else plans[0].close()
    gc.collect()
    assert is_allocated(address)
    with loaded(MLP, weights(MLP, 1)):
        graph.replay()
        assert_right(MLP, out, given)
    del graph
    assert eventually(lambda: not is_allocated(address))


def test_a_users_kernel_outlasts_its_graph_and_its_launch_in_another_stream(torch):
    kernel = kimectl.compile_kernel(DOUBLE).load()
    x, side = torch.arange(32.0, device="cuda"), torch.cuda.Stream()
    y, z = torch.zeros_like(x), torch.zeros_like(x)
    graph = captured(lambda: kernel(y, x, grid=1, block=32))
    with torch.cuda.stream(side):
        stall()
    kernel(z, x + 1, grid=1, block=32, stream=side)
    later = torch.zeros_like(x)
    kernel.close()
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(y, 2 * x) and torch.equal(z, 2 * (x + 1)) and not later.any()


def test_streams_may_be_destroyed_with_work_queued(torch, mlp):
    given = [on_gpu(inputs(MLP, 256, seed)) for seed in range(2)]
    right = [mlp(each) for each in given]
    outs = [[poisoned(MLP, 256) for _ in range(4)] for _ in range(6)]
    for _ in range(5):
        for out in (out for own in outs for out in own):
            out["y"].fill_(float("nan"))
        stall()
        for index, own in enumerate(outs):
            stream = check(cuda.cuStreamCreate(1))
            for out in own:
                mlp(given[index % 2], out=out, stream=int(stream))
            check(cuda.cuStreamDestroy(stream))
        mlp.refit(on_gpu(weights(MLP)))
        torch.cuda.synchronize()
        assert all(torch.equal(out["y"], right[index % 2]) for index, own in enumerate(outs) for out in own)


def test_a_destroyed_streams_work_may_run_beside_that_of_its_successor(torch, mlp, tmp_path):
    """Two plans do not wait for each other, so their first calls at each address run at once."""
    given = on_gpu(inputs(MLP, 256))
    right, outs = mlp(given), [[poisoned(MLP, 256) for _ in range(8)] for _ in range(3)]
    mlp.save(tmp_path / "mlp.kime")
    plans = [kimectl.load(tmp_path / "mlp.kime") for _ in outs]
    stall()
    for plan, own in zip(plans, outs, strict=True):
        stream = check(cuda.cuStreamCreate(1))
        for out in own:
            plan(given, out=out, stream=int(stream))
        check(cuda.cuStreamDestroy(stream))
    torch.cuda.synchronize()
    assert all(torch.equal(out["y"], right) for own in outs for out in own)


@pytest.mark.parametrize("action", ["close", "call", "refit", "load", "save"])
def test_another_threads_use_of_a_plan_leaves_a_capture_sound(torch, mlp, mixed, tmp_path, action):
    given, out, side = on_gpu(inputs(MLP, 16)), poisoned(MLP, 16), torch.cuda.Stream()
    mixed(on_gpu(inputs(MIXED, 8)))
    new, done = on_gpu(weights(MIXED, 1)), []
    work = {
        "close": mixed.close,
        "call": lambda: mixed(inputs(MIXED, 8)),
        "refit": lambda: mixed.refit(new, stream=side),
        "load": lambda: loaded(MIXED).close(),
        "save": lambda: mixed.save(tmp_path / "saved.kime"),
    }[action]

    def call_and_disturb():
        thread = threading.Thread(target=lambda: done.append(work()))
        thread.start(), thread.join()
        mlp(given, out=out)

    captured(call_and_disturb).replay()
    assert len(done) == 1
    assert_right(MLP, out, given)


def test_closing_under_numpy_callers_gives_each_a_right_result_or_the_cause():
    plan, given, endings = loaded(MLP), inputs(MLP, 256), []
    right = plan(given).tobytes()

    def call():
        try:
            while plan(given).tobytes() == right:
                pass
        except kimectl.KimeError as error:
            endings.append(str(error))

    threads = [threading.Thread(target=call) for _ in range(6)]
    for thread in threads:
        thread.start()
    time.sleep(0.2)
    plan.close()
    for thread in threads:
        thread.join()
    assert endings == ["mlp is closed"] * 6


FORKING = """
import os, sys, numpy as np, kimectl

def in_child(work):
    if not (child := os.fork()):
        try:
            print(work(), flush=True)
        except kimectl.MachineError as error:
            print(error, flush=True)
        os._exit(0)
    os.waitpid(child, 0)

x = np.ones((4, 8), np.float32)
compiled = kimectl.compile(sys.argv[1])
kimectl.compile_kernel("__global__ void f(int* x) { *x = 1; }")
print(compiled.programs[0].arch, flush=True)
in_child(lambda: kimectl.load(compiled)(x).sum())
plan = kimectl.load(compiled)
plan(x)
in_child(lambda: plan(x))
in_child(lambda: kimectl.load(compiled))
in_child(lambda: plan.close() or "closed")
print(plan(x).sum())
"""


def test_a_fork_works_after_compiling_and_is_told_the_cause_after_loading(
    write_spec, tmp_path, gpu, monkeypatch
):
    monkeypatch.setenv("KIMECTL_CACHE", str(tmp_path / "empty"))
    spec = write_spec(dtype="f32", inputs={"x": [4, 8]}, ops={"y": "2 * x"})
    done = subprocess.run([sys.executable, "-c", FORKING, spec], capture_output=True, text=True, timeout=120)
    arch, before, called, reloaded, closed, after = done.stdout.splitlines()
    assert (arch, before, closed, after) == (gpu.target.name, "64.0", "closed", "64.0"), done.stderr
    assert "forked" in called and "forked" in reloaded
