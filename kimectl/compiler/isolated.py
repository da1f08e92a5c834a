"""Running one compile in a process of its own."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import TypeVar

from kimectl.errors import KimeError, MachineError
from kimectl.processes import child_environment

Result = TypeVar("Result")

_POLL_SECONDS = 0.05


def run_isolated(name: str, work: Callable[[], Result], stopped: Callable[[], object]) -> Result:
    """What `work` returns or raises. It is pickled, and `name` is its source's."""
    # Not through multiprocessing, which would import the caller's main script a second time.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=child_environment(),
    ) as child:
        try:
            answer, errors = _exchange(child, pickle.dumps(work), stopped)
        finally:
            child.kill()
    if child.returncode:
        last = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise MachineError(f"{name}: the compiler ended with status {child.returncode}. {last}".strip())
    outcome: Result | KimeError = pickle.loads(answer)
    if isinstance(outcome, KimeError):
        raise outcome
    return outcome


def _exchange(
    child: subprocess.Popen[bytes], request: bytes, stopped: Callable[[], object]
) -> tuple[bytes, bytes]:
    assert child.stdin
    # `communicate` sends no more of its input once it has timed out.
    with suppress(BrokenPipeError):
        child.stdin.write(request)
        child.stdin.flush()
    while not stopped():
        with suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=_POLL_SECONDS)
    raise CancelledError


def _serve() -> None:
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # some flags make NVRTC print
        try:
            outcome = pickle.load(sys.stdin.buffer)()
        except KimeError as error:
            outcome = error
        pickle.dump(outcome, answer)


if __name__ == "__main__":
    _serve()
