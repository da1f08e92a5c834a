"""The command line: one module a command, and the only place that prints.

Command modules import the rest of kimectl inside their functions, so that `--help` answers at once.
"""

import gc
import sys
from collections.abc import Callable

from kimectl.base.errors import KimeError, MachineError, needing_packages

_INTERRUPTED = 130
# Imports and the ranking of kernels make many lasting objects, which Python would scan after each 700.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main(program: Callable[[], object] | None = None) -> None:
    """Runs kimectl, or another `program` whose errors are to be reported in the same way."""
    try:
        from kimectl.cli.console import escaped_output, sturdy

        for name in ("stdout", "stderr"):
            # A stream that a calling program put in place is its own affair.
            if (stream := getattr(sys, name)) and stream is getattr(sys, f"__{name}__"):
                setattr(sys, name, sturdy(stream))
        with escaped_output():
            _run(program)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _run(program: Callable[[], object] | None) -> None:
    try:
        if program:
            program()
        else:
            with needing_packages("the command line"):
                from kimectl.cli.app import app

                gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
                app(prog_name="kimectl")
    except KimeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except MemoryError as error:
        print(f"error: the host is out of memory. {error}".strip(), file=sys.stderr)
        sys.exit(MachineError.exit_status)
