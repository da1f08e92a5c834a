import os
import signal
import subprocess
import sys
import time
from multiprocessing import Pipe
from pathlib import Path

import pytest

from kimectl import CheckError, InputError, MachineError
from kimectl.base.processes import Worker, WorkerLost, call_in_child
from kimectl.verify import tooling

ROOT = Path(__file__).parents[2]


class Counter:
    def __init__(self, count):
        if count < 0:
            raise InputError("cannot start")
        self.count = count

    def add(self, step=1):
        self.count += step
        return self.count

    def pid(self):
        return os.getpid()

    def fail(self, error):
        raise error

    def hang(self):
        print("hanging", flush=True)
        time.sleep(300)

    def die(self):
        os._exit(7)

    def be_killed(self):
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def worker():
    with Worker(Counter, 10) as worker:
        yield worker


def test_the_object_lives_in_another_process_until_it_is_closed(worker):
    assert [worker.call(60, Counter.add), worker.call(60, Counter.add, step=5)] == [11, 16]
    pid = worker.call(60, Counter.pid)
    assert pid != os.getpid()
    worker.close()
    assert not Path(f"/proc/{pid}").exists()


def test_bad_input_comes_back_and_the_object_stays(worker):
    worker.call(60, Counter.add)
    with pytest.raises(InputError, match="too odd"):
        worker.call(60, Counter.fail, InputError("too odd"))
    assert worker.call(60, Counter.add) == 12


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((0.1, Counter.hang), "hung"),
        ((60, Counter.die), "ended with status 7"),
        ((60, Counter.fail, CheckError("illegal address")), "illegal address"),
    ],
)
def test_a_lost_worker_is_reported_and_replaced(worker, call, message):
    worker.call(60, Counter.add)
    pid = worker.call(60, Counter.pid)
    with pytest.raises(WorkerLost, match=message):
        worker.call(*call)
    assert not Path(f"/proc/{pid}").exists()
    assert worker.call(60, Counter.add) == 11


def test_a_killed_worker_is_the_machines_fault(worker):
    with pytest.raises(MachineError, match="was killed"):
        worker.call(60, Counter.be_killed)
    assert worker.call(60, Counter.add) == 11


def test_an_object_that_cannot_be_made_fails_every_call():
    with Worker(Counter, -1) as worker:
        for _ in range(2):
            with pytest.raises(InputError, match="cannot start"):
                worker.call(60, Counter.add)


def test_a_function_is_called_in_a_process_that_ends_with_it():
    assert call_in_child(60, divmod, 7, 2) == (3, 1)
    pid = call_in_child(60, os.getpid)
    assert pid != os.getpid() and not Path(f"/proc/{pid}").exists()
    with pytest.raises(MachineError, match="ZeroDivisionError"):
        call_in_child(60, divmod, 7, 0)


def test_a_function_runs_under_a_tool_whose_log_comes_back(tmp_path, monkeypatch):
    tool = tmp_path / "tool"
    tool.write_text('#!/bin/sh\necho "$1" > "$3"\nshift 3\nexec "$@"\n')
    tool.chmod(0o755)
    monkeypatch.setattr(tooling, "require_tool", lambda name: str(tool))
    watched = tooling.call_under("tool", ["--option"], print, "printed")
    assert watched == tooling.Watched("--option\n", "printed\n", finished=True, error=None)
    assert str(tooling.call_under("tool", ["--option"], Counter, -1).error) == "cannot start"


PARENT = """
import signal, sys
from tests.host.test_worker import Counter, Worker
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with Worker(Counter, 0) as worker:
        worker.call(300, Counter.hang)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.parametrize(
    ("send", "number", "status"), [(os.kill, signal.SIGKILL, -9), (os.killpg, signal.SIGINT, 130)]
)
def test_a_busy_worker_ends_with_its_parent(send, number, status):
    command = [sys.executable, "-c", PARENT]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, start_new_session=True) as parent:
        assert parent.stderr.readline() == b"hanging\n"
        send(parent.pid, number)
        # The worker holds the same pipe, which therefore ends only when both have.
        assert parent.communicate(timeout=60)[1] == b""
        assert parent.returncode == status


def test_a_worker_whose_reply_nobody_reads_ends_quietly():
    ours, theirs = Pipe()
    ours.send((int, ()))
    ours.close()
    command = [sys.executable, "-c", f"from kimectl.base.processes import serve; serve({theirs.fileno()})"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "pass_fds": [theirs.fileno()]}
    with theirs, subprocess.Popen(command, cwd=ROOT, **pipes) as worker:
        assert (worker.wait(60), worker.stderr.read()) == (0, b"")
