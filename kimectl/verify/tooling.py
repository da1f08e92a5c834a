"""Calling a function in a process that one of NVIDIA's tools watches."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kimectl.base.errors import KimeError, MachineError
from kimectl.base.files import file_error
from kimectl.base.processes import child_environment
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
    target = [sys.executable, "-c", "from kimectl.verify.tooling import serve; serve()"]
    # The tools write numbers in the locale's way.
    environment = child_environment() | {"LC_ALL": "C"}
    try:
        with tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
            log, reply = Path(folder, _LOG), Path(folder, _REPLY)
            Path(folder, _JOB).write_bytes(pickle.dumps((function, arguments)))
            done = subprocess.run(
                [program, *options, "--log-file", _LOG, *target],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
            report = log.read_text(errors="replace") if log.exists() else ""
            error = pickle.loads(reply.read_bytes()) if reply.exists() else None
            return Watched(report, done.stdout, reply.exists(), error)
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
