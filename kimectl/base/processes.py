"""Python processes of our own, and objects that live in one so that a fault or a hang ends nothing else."""

from __future__ import annotations

import operator
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from kimectl.base.errors import CheckError, KimeError, MachineError

if TYPE_CHECKING:  # slow to import, and the compiler's process does without it
    from multiprocessing.connection import Connection

Served = TypeVar("Served")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

_START_SECONDS = 120.0


def child_environment() -> dict[str, str]:
    """This process's environment, in which a child imports the same packages from any folder."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def start_python(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    *,
    under: Sequence[str] = (),
    **options: Any,
) -> subprocess.Popen[bytes]:
    """Starts every Python process of ours. `under` is a tool's command line, and `options` are Popen's.

    multiprocessing would import the caller's main script a second time. A child has a process group of its
    own, so it never sees Ctrl-C and we end it. A tool stays in ours, since ending it would spare its child.
    """
    command = [*under, sys.executable, "-P", *arguments]
    return subprocess.Popen(command, env=environment, process_group=None if under else 0, **options)


class WorkerLost(CheckError):
    """The process faulted, hung or died, and its object is gone. The next call starts a new one."""


class Worker(Generic[Served]):
    """Holds `factory(*arguments)` in a process that starts on the first call."""

    def __init__(self, factory: Callable[..., Served], *arguments: object) -> None:
        self._start = (factory, arguments)
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def call(
        self,
        seconds: float,
        method: Callable[Concatenate[Served, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """Calls a method of the object, and waits at most `seconds` for it."""
        if not self._running:
            self._running = _spawn()
            try:
                self._exchange(self._start, _START_SECONDS)
            except BaseException:
                self.close()
                raise
        result: Result = self._exchange((method, arguments, keywords), seconds)
        return result

    def _exchange(self, message: object, seconds: float) -> Any:
        assert self._running
        process, connection = self._running
        try:
            connection.send(message)
            reply = (
                connection.recv()
                if connection.poll(seconds)
                else WorkerLost(f"hung: no answer in {seconds:.0f} s")
            )
        except (EOFError, ConnectionError):
            if process.wait() == -signal.SIGKILL:  # which no kernel causes
                self.close()
                raise MachineError("the worker process was killed, as happens when memory runs out") from None
            reply = WorkerLost(f"the worker process ended with status {process.wait()}")
        except BaseException:
            self.close()  # or the next call would get this one's reply
            raise
        if isinstance(reply, CheckError):  # a fault ruins the process's context
            self.close()
            raise WorkerLost(str(reply))
        if isinstance(reply, KimeError):
            raise reply
        return reply

    def close(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            with process, connection:
                process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def call_in_child(seconds: float, function: Callable[..., Result], *arguments: object) -> Result:
    """What the function returns in a new process, which ends with it."""
    with Worker(partial, function, *arguments) as worker:
        result: Result = worker.call(seconds, operator.call)
        return result


def _spawn() -> tuple[subprocess.Popen[bytes], Connection]:
    from multiprocessing import Pipe

    ours, theirs = Pipe()
    with theirs:
        script = f"from {__name__} import serve; serve({theirs.fileno()})"
        # What a kernel prints goes to stderr.
        process = start_python(
            ["-c", script], child_environment(), stdin=subprocess.PIPE, stdout=2, pass_fds=[theirs.fileno()]
        )
    return process, ours


def _die_with_parent() -> None:
    os.read(0, 1)  # ends when the parent does, however that happens
    os._exit(1)


def serve(descriptor: int) -> None:
    from multiprocessing.connection import Connection

    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the parent has gone
        _answer(Connection(descriptor))
    os._exit(0)


def _answer(connection: Connection) -> None:
    served = None
    while True:
        message = connection.recv()
        try:
            if served is None:
                served, reply = message[0](*message[1]), None
            else:
                reply = message[0](served, *message[1], **message[2])
        except KimeError as error:
            reply = error
        except Exception as error:  # a peer's own, such as PyTorch running out of memory
            reply = MachineError(f"{type(error).__name__}: {error}")
        connection.send(reply)
