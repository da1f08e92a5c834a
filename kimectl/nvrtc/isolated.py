"""The compilers run in a child process, never in the caller's.

There, other code may have opened another NVRTC under the same name, or have given ours -G, after which it
makes other code of every source. And NVRTC aborts its process when memory runs out.
"""

import marshal
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Self, TypeVar, TypeVarTuple

from kimectl.base.errors import MachineError
from kimectl.base.processes import start_python
from kimectl.nvrtc import native

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

# What Python may need in order to start. The compilers read many other variables, which no cache key holds.
_INHERITED = ("LD_LIBRARY_PATH", "PYTHONHOME", "TMPDIR")


class Compiler:
    """One process, started on first use. One thread calls it at a time, and any may cancel it."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self._lock, self._cancelled = threading.Lock(), False

    def call(self, function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """What a function of `native` returns there."""
        message: Any = function.__name__, arguments
        process, request = self._running(), marshal.dumps(message)
        assert process.stdin and process.stdout and process.stderr
        with suppress(BrokenPipeError):
            process.stdin.write(len(request).to_bytes(8) + request)
            process.stdin.flush()
        size = int.from_bytes(process.stdout.read(8))
        if size and len(answer := process.stdout.read(size)) == size:
            result: Result = marshal.loads(answer)
            return result
        last = process.stderr.read().decode(errors="replace").strip().splitlines()[-2:]
        status = process.wait()
        cause = f"status {status}" if status >= 0 else f"signal {-status} ({signal.strsignal(-status)})"
        raise MachineError(": ".join([f"the compiler ended with {cause}", *last]))

    def _running(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._cancelled:
                raise CancelledError
            try:
                self.process = self.process or start_python(
                    ["-B", "-S", native.__file__],
                    {name: os.environ[name] for name in _INHERITED if name in os.environ},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                )
            except OSError as error:
                raise MachineError(f"cannot start the compiler: {error}") from None
            return self.process

    def cancel(self) -> None:
        """Ends a call that another thread is in, and refuses later ones."""
        with self._lock:
            self._cancelled = True
            if self.process:
                self.process.kill()

    def stop(self) -> None:
        """Ends the process. A later call starts another."""
        with self._lock:
            process, self.process = self.process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
