"""Compiling through a real Dask scheduler and workers."""

import socket
import subprocess
import sys

import numpy as np
import pytest

import kimectl
from kimectl import InputError, MachineError
from kimectl.plan.file import read_plan
from tests.clusters import running_cluster, wait_until
from tests.compile.test_cluster_jobs import SPEC, user_spec  # noqa: F401

IMPATIENT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "2s"}
CHAIN = {"inputs": {"x": [4, 64]}, "ops": {f"y{n}": f"gelu(x) * {n + 2}" for n in range(8)}}
CHAIN["outputs"] = list(CHAIN["ops"])


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_worker("steady")
        yield cluster


@pytest.fixture
def empty(tmp_path_factory):
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def test_plans_are_the_local_ones_byte_for_byte(shared, user_spec, write_spec, cli, tmp_path):  # noqa: F811
    write_spec(file="norm.yaml", **SPEC)
    write_spec(file="bad.yaml", **SPEC | {"ops": {"y": "z"}})
    np.savez(tmp_path / "weights.npz", gamma=np.ones(64, np.float32))
    words = (
        "compile",
        user_spec,
        "bad.yaml",
        "norm.yaml",
        "--arch",
        "sm_80,sm_90a",
        "--weights",
        "weights.npz",
    )
    done = cli(*words, "-o", "far", "--cluster", shared.address)
    assert (done.returncode, done.stderr) == (2, cli(*words, "-o", "near").stderr)
    for name in ("twice.kime", "norm.kime"):
        assert (tmp_path / "far" / name).read_bytes() == (tmp_path / "near" / name).read_bytes()
    assert read_plan(tmp_path / "far/norm.kime").versions.kimectl == kimectl.__version__
    assert len(list(shared.folder.glob("steady/compiled/*.entry"))) >= 4


def test_a_compile_error_reads_as_it_does_here(shared, user_spec):  # noqa: F811
    (user_spec.parent / "factor.cuh").write_text("#error no factor\n")
    messages = set()
    for cluster in (None, shared.address):
        with pytest.raises(InputError, match="no factor") as raised:
            kimectl.compile(user_spec, cluster=cluster)
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.parametrize("spare_at_start", [True, False])
def test_the_jobs_of_a_killed_worker_are_done_again(empty, write_spec, spare_at_start):
    spec = write_spec(**CHAIN)
    empty.add_worker("doomed")
    if spare_at_start:
        empty.add_worker("spare")
    doomed = empty.workers()["doomed"]

    def kill(stage, done, total):
        if "doomed" in empty.processes:
            wait_until(lambda: empty.client.processing()[doomed])
            empty.kill("doomed")
            if not spare_at_start:
                empty.add_worker("spare")

    plan = kimectl.compile(spec, cluster=empty.address, progress=kill)
    assert "doomed" not in empty.processes
    assert plan.programs == kimectl.compile(spec).programs


@pytest.mark.parametrize(("victim", "message"), [("only", "no workers"), ("scheduler", "failed")])
def test_losing_the_whole_cluster_ends_the_build(empty, write_spec, victim, message):
    import dask

    empty.add_worker("only")

    def kill(stage, done, total):
        if victim in empty.processes:
            empty.client.close()
            empty.kill(victim)

    with (
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        pytest.raises(MachineError, match=message),
    ):
        kimectl.compile(write_spec(**CHAIN), cluster=empty.address, progress=kill)


def test_a_cluster_with_no_fit_worker_is_refused(empty, write_spec, cli):
    words = ("compile", write_spec(**SPEC), "--cluster", empty.address)
    done = cli(*words, **IMPATIENT)
    assert done.returncode == 4 and "has had no workers for 2 s" in done.stderr
    empty.add_worker("elder", "--preload", "import kimectl; kimectl.__version__ = '0.0.1'")
    done = cli(*words)
    assert done.returncode == 4 and "the worker elder has kimectl 0.0.1" in done.stderr


def test_tuning_needs_a_gpu_worker(shared, write_spec, cli):
    done = cli("compile", write_spec(**SPEC), "--tune", "--cluster", shared.address, **IMPATIENT)
    assert done.returncode == 4 and "no GPU worker" in done.stderr and "--resources GPU=1" in done.stderr


def test_an_unreachable_or_malformed_address(write_spec, cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = cli("compile", write_spec(**SPEC), "--cluster", address, **IMPATIENT)
    assert done.returncode == 4 and f"cannot reach a Dask scheduler at {address}" in done.stderr
    for address in ("", "127.0.0.1:port"):
        with pytest.raises(InputError, match="not a scheduler's address"):
            kimectl.compile(write_spec(**SPEC), cluster=address)


def test_the_missing_extra_is_named(write_spec):
    script = "import sys; sys.modules['distributed'] = None; from kimectl.cli import main; main()"
    words = [sys.executable, "-c", script, "compile", write_spec(**SPEC), "--cluster", ""]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 4 and "pip install 'kimectl[cluster]'" in done.stderr
