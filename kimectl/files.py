"""Writing files so that a failure leaves the old one whole."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from kimectl.errors import InputError, KimeError, MachineError

StrPath = str | os.PathLike[str]


def file_error(action: str, path: StrPath, error: OSError) -> KimeError:
    """`error` in kimectl's terms: a full disk is the machine's lack, and all else is bad input."""
    lacking = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EIO)
    return (MachineError if lacking else InputError)(f"cannot {action} {path}: {error.strerror or error}")


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once the block has ended without an error."""
    target = Path(os.path.realpath(path))
    partial = target.parent / f".kimectl-{secrets.token_hex(6)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w+b") as file:
                if target.exists():
                    partial.chmod(target.stat().st_mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise file_error("write", path, error) from None


def write_file(path: StrPath, content: str | bytes) -> None:
    with replacing(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)
