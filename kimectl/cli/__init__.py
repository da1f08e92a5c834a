"""The command line: one module a command, and the only place that prints.

Command modules import the rest of kimectl inside their functions, so that `--help` answers at once.
"""

import sys


def main() -> None:
    from kimectl.cli.app import app
    from kimectl.errors import KimeError

    try:
        app(prog_name="kimectl")
    except KimeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
