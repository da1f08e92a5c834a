"""Long runs of the runtime, and tuning that is cut short."""

import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import kimectl
from kimectl.base.processes import child_environment
from kimectl.planner.lock import read_entries
from kimectl.verify.once import with_random_weights
from tests.gpu.serving_plans import (
    MIXED,
    MLP,
    assert_right,
    captured,
    compiled,
    inputs,
    on_gpu,
    poisoned,
    weights,
)

pytest_plugins = ["tests.gpu.serving_fixtures"]

BUCKETS = 200


def test_replays_between_refits_and_eager_calls_are_whole_and_right(torch, mlp):
    sets, sizes = [on_gpu(weights(MLP, seed)) for seed in (0, 1)], (40, 3, 200)
    given, right = {tokens: on_gpu(inputs(MLP, tokens)) for tokens in sizes}, {}
    for seed, values in enumerate(sets):
        mlp.refit(values)
        for tokens in sizes:
            right[seed, tokens] = mlp(given[tokens])
            assert_right(MLP, right[seed, tokens], given[tokens], weights(MLP, seed))
    replayed, eager = poisoned(MLP, 40)["y"], {tokens: poisoned(MLP, tokens)["y"] for tokens in sizes}
    graph, wrong = captured(lambda: mlp(given[40], out=replayed)), torch.zeros((), dtype=torch.int64).cuda()

    def judge(y, seed):
        """On the device, so that the queue stays full."""
        wrong.add_((y != right[seed, len(y)]).any())
        y.fill_(torch.nan)

    for turn in range(10_000):
        seed, tokens = turn // 7 % 2, sizes[turn % 3]
        if turn % 7 == 0:
            mlp.refit(weights(MLP, seed) if turn % 707 == 0 else sets[seed])
        graph.replay()
        if turn % 5 == 0:
            mlp(given[tokens], out=eager[tokens])
            judge(eager[tokens], seed)
        judge(replayed, seed)
    assert wrong.item() == 0


@pytest.mark.alone
def test_loading_and_closing_leaves_memory_flat(torch, tmp_path):
    with_random_weights(compiled(MIXED)).save(path := tmp_path / "a.kime")
    given, out = on_gpu(inputs(MIXED, 8)), poisoned(MIXED, 8)

    def held_after(cycles):
        """The device's bytes, the host's bytes and the open files."""
        for _ in range(cycles):
            with kimectl.load(path) as plan:
                for _ in range(3):  # a call that repeats becomes a graph
                    plan(given, out=out)
        torch.cuda.synchronize()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return (
            -torch.cuda.mem_get_info()[0],
            pages * os.sysconf("SC_PAGESIZE"),
            len(os.listdir("/proc/self/fd")),
        )

    before, after = held_after(30), held_after(1000)
    device, host, files = (late - early for early, late in zip(before, after, strict=True))
    assert device <= 2 << 20 and host <= 16 << 20 and files <= 0, (device, host, files)


@pytest.mark.parametrize(
    ("send", "number", "status"),
    [(os.kill, signal.SIGKILL, -9), (os.killpg, signal.SIGINT, 130)],
    ids=["kill", "ctrl-c"],
)
def test_interrupted_tuning_leaves_a_whole_lock_and_no_worker(write_spec, tmp_path, send, number, status):
    spec = write_spec(
        dims={"m": list(range(1, BUCKETS + 1))}, inputs={"x": ["m", 16]}, ops={"y": "softmax(x)"}
    )
    lock, plan = tmp_path / "spec.lock", tmp_path / "a.kime"
    with subprocess.Popen(
        [sys.executable, "-m", "kimectl", "compile", spec, "--tune", "--lock", lock, "-o", plan],
        stderr=subprocess.PIPE,
        text=True,
        env=child_environment(),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        while not lock.exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        send(process.pid, number)
        # The worker holds the same pipe, which therefore ends only when both have.
        printed = process.communicate(timeout=60)[1]
    assert process.returncode == status and "Traceback" not in printed, printed
    assert 0 < (finished := len(read_entries(lock))) < BUCKETS and not plan.exists()
    buckets = kimectl.compile(spec, lock=lock, warn=lambda message: None).programs[0].buckets
    assert sum(bucket.steps[0].tuned for bucket in buckets) == finished
