"""Calling a function in a process that one of NVIDIA's tools watches."""

import pickle
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kimectl.base.errors import KimeError, MachineError
from kimectl.base.files import file_error
from kimectl.base.processes import child_environment, start_python
from kimectl.nvrtc.toolkit import PROGRAM_COMMANDS, find_program

# Relative, since the tools expand % in the name of a log.
_JOB, _REPLY, _LOG = "job.pickle", "reply.pickle", "tool.log"


@dataclass(frozen=True)
class Watched:
    log: str  # the tool's report
    output: str  # all else that was printed
    finished: bool  # the function returned, or raised `error`
    error: KimeError | None

    @property
    def last_words(self) -> str:
        return "\n".join(f"{self.log}\n{self.output}".strip().splitlines()[-12:])


def require_tool(name: str) -> str:
    if program := find_program(name):
        return program
    raise MachineError(f"{name} is not installed; install it with: {PROGRAM_COMMANDS[name]}")


def call_under(
    tool: str, options: Sequence[str], function: Callable[..., None], *arguments: object
) -> Watched:
    """The function runs in a folder of its own, so paths among its arguments must be absolute."""
    program = require_tool(tool)
    # The tools write numbers in the locale's way.
    environment = child_environment() | {"LC_ALL": "C"}
    try:
        with tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
            log, reply = Path(folder, _LOG), Path(folder, _REPLY)
            Path(folder, _JOB).write_bytes(pickle.dumps((function, arguments)))
            with start_python(
                ["-c", f"from {__name__} import serve; serve()"],
                environment,
                under=[program, *options, "--log-file", _LOG],
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            ) as process:
                try:
                    output = process.communicate()[0].decode(errors="replace")
                finally:
                    process.kill()
            report = log.read_text(errors="replace") if log.exists() else ""
            error = pickle.loads(reply.read_bytes()) if reply.exists() else None
            return Watched(report, output, finished=reply.exists(), error=error)
    except OSError as error:
        raise file_error("run", program, error) from None


def serve() -> None:
    function, arguments = pickle.loads(Path(_JOB).read_bytes())
    reply = None
    try:
        function(*arguments)
    except KimeError as error:
        reply = error
    Path(_REPLY).write_bytes(pickle.dumps(reply))
