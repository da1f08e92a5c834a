"""Every error that kimectl raises, and the exit status that the command line gives it."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# The system's errors that are the machine's lack, and no fault of the input.
LACKS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EIO, errno.EMFILE, errno.ENFILE)


class KimeError(Exception):
    """The base of all errors. Its message is complete: it names the place, the cause and the way out."""

    exit_status = 2


class InputError(KimeError):
    """A spec, plan, checkpoint, source, tensor or option is wrong."""


class CompileError(InputError):
    """The CUDA compiler rejected a source."""


class CheckError(KimeError):
    """A kernel gave a wrong result, faulted or hung."""

    exit_status = 1


class MachineError(KimeError):
    """The machine lacks something: a fitting GPU, a library, memory or disk space."""

    exit_status = 4


class RefusedError(MachineError):
    """The driver or cuBLASLt will not run this one launch, though it may run another for the same work."""


@contextmanager
def needing_packages(purpose: str, requirement: str = "kimectl") -> Iterator[None]:
    """Around imports that a small install may lack. `requirement` is what pip must be given to mend that."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "kimectl").partition(".")[0]
        if package == "kimectl":
            raise
        raise MachineError(
            f"{purpose} needs the module {package}, which is not installed; run: pip install {requirement}"
        ) from None


def suggest(name: str, known: Iterable[str]) -> str:
    """The tail of an "unknown name" message: the nearest known name, or else the first few."""
    names = list(known)
    if nearest := difflib.get_close_matches(name, names, n=1):
        return f"; did you mean '{nearest[0]}'?"
    if not names:
        return ""
    return f"; known: {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}"
