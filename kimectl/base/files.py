"""Finding our bundled files, reading small ones, and writing so that a failure leaves the old one whole."""

import errno
import fcntl
import os
import secrets
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kimectl.base.errors import InputError, KimeError, MachineError

StrPath = str | os.PathLike[str]

_LOCKING_SECONDS = 60

# The CUDA sources and specs lie inside the installed package, or beside it in a checkout.
_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE.parent if (_PACKAGE.parent / "kernels/sm90/gemm.cuh").exists() else _PACKAGE / "data"

KERNELS = _ROOT / "kernels"
PLANS = _ROOT / "plans"


def file_error(action: str, path: StrPath, error: OSError) -> KimeError:
    """`error` in kimectl's terms: a full disk is the machine's lack, and all else is bad input."""
    lacking = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EIO)
    return (MachineError if lacking else InputError)(f"cannot {action} {path}: {error.strerror or error}")


def path_text(path: object, kind: str) -> str:
    """The path of `kind`, such as "a spec". `open` alone would take a number or True for a descriptor."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputError(f"expected the path of {kind}, but got a value of type {type(path).__name__}")
    if "\0" in (text := os.fsdecode(path)):
        raise InputError(f"the path of {kind} holds a NUL character: {text[:80]!r}")
    return text


def read_file(path: StrPath, limit: int, kind: str) -> bytes:
    """The whole of a file that is `kind`, such as "a spec", and may hold `limit` bytes."""
    try:
        with open(path_text(path, kind), "rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise file_error("read", path, error) from None
    if len(content) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise InputError(f"{path}: {kind} may hold at most {size}")
    return content


def check_file_name(path: StrPath) -> None:
    """`Path` drops a final slash, which would make a file of what was meant as a folder."""
    if path_text(path, "a file to write").endswith(("/", "/.", "/..")):
        raise InputError(f"cannot write {path}: it names a folder; add the file's name")


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """A writer locks its partial file before the first byte, so an unlocked one is a killed writer's."""
    for path in folder.glob(f"{prefix}*.partial"):
        with suppress(OSError), path.open("r+b") as file:
            status = os.fstat(file.fileno())
            if status.st_size or time.time() - status.st_mtime > _LOCKING_SECONDS:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


@contextmanager
def replacing(
    path: StrPath, *, tidy: bool = True, last_check: Callable[[], None] = lambda: None
) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block has ended without an error.

    If `tidy`, the folder is listed, to remove what killed writers of this path have left.
    `last_check` runs when the new file is on the disk, and may still refuse.
    """
    check_file_name(path)
    target = Path(os.path.realpath(path))
    prefix = f".kimectl-{zlib.crc32(os.fsencode(target.name)):08x}"
    partial = target.parent / f"{prefix}{secrets.token_hex(6)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        if tidy:
            _remove_abandoned(target.parent, prefix)
        try:
            with partial.open("w+b") as file:
                # Where the file system has no locks, tidying removes nothing.
                with suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                if target.exists():
                    partial.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
                last_check()
                partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise file_error("write", path, error) from None


def write_file(path: StrPath, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


@contextmanager
def taking_turns(path: StrPath) -> Iterator[Callable[[], None]]:
    """Around reading a file and replacing it, so that no change is lost to another made at the same time.

    It gives a `last_check` for `replacing`, which refuses if a writer that takes no turns came between.
    """
    file, status = _locked(path)

    def check() -> None:
        if not (os.path.exists(path) and os.path.samestat(status, os.stat(path))):
            raise InputError(f"cannot write {path}: something else replaced it meanwhile; try again")

    with file:
        yield check


def _locked(path: StrPath) -> tuple[BinaryIO, os.stat_result]:
    """A lock belongs to a file and not to its name, so it is taken again if its last holder replaced it."""
    try:
        while True:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise InputError(f"{path} is not a regular file")
            with ExitStack() as cleanup:
                # NFS locks only files that are open for writing.
                file = cleanup.enter_context(open(path, "r+b" if os.access(path, os.W_OK) else "rb"))
                with suppress(OSError):  # with no locks, the later writer is refused by its last check
                    fcntl.flock(file, fcntl.LOCK_EX)
                if os.path.samestat(status := os.fstat(file.fileno()), os.stat(path)):
                    cleanup.pop_all()
                    return file, status
    except OSError as error:
        raise file_error("read", path, error) from None
