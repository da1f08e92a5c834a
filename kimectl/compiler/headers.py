"""Which headers a source can read, and a digest of them that holds no path.

The search is the preprocessor's own, repeated at each look-up, so a new header that shadows an old
one changes the digest as an edit does. Conditions are ignored: both sides of an `#if` count.
"""

import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass

from kimectl.bundled import KERNELS
from kimectl.compiler.model import Job
from kimectl.compiler.toolkit import header_folders

_BUNDLED = (str(KERNELS), str(KERNELS / "compat"))
_INCLUDE = re.compile(rb'(?:#[ \t]*include|__has_include)[ \t(]*(?:"([^"\n\0]+)"|<([^>\n\0]+)>)')
# File times are coarse: a file this young could change again and keep its time.
_SETTLED_NANOSECONDS = 2_000_000_000


@dataclass(frozen=True)
class _Scan:
    """`includes` holds (name, whether it is quoted)."""

    digest: bytes
    includes: tuple[tuple[str, bool], ...]


_scans: dict[str, tuple[tuple[int, ...], _Scan]] = {}


def _scan(content: bytes) -> _Scan:
    found = _INCLUDE.findall(content)
    includes = dict.fromkeys((os.fsdecode(quoted or angled), bool(quoted)) for quoted, angled in found)
    return _Scan(hashlib.sha256(content).digest(), tuple(includes))


def _scan_file(path: str) -> _Scan | None:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return None
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if (known := _scans.get(path)) and known[0] == stamp:
            return known[1]
        with open(path, "rb") as file:
            scan = _scan(file.read())
    except OSError:
        return None
    if time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS:
        _scans[path] = stamp, scan
    return scan


def search_path(job: Job) -> Iterator[str]:
    """Lazy, so that a source which needs no header package does not look for any."""
    if job.source.folder:
        yield os.path.abspath(job.source.folder)
    yield from map(os.path.abspath, job.options.include_dirs)
    yield from _BUNDLED
    yield from header_folders()


def digest_headers(job: Job) -> str:
    digest, seen = hashlib.sha256(), set()
    pending: list[tuple[str | None, _Scan]] = [(None, _scan(job.source.text.encode()))]
    while pending:
        beside, scan = pending.pop()
        for name, quoted in scan.includes:
            import itertools

            for folder in itertools.chain([beside] if quoted and beside else [], search_path(job)):
                path = os.path.normpath(os.path.join(folder, name))
                if found := _scan_file(path):
                    digest.update(found.digest)
                    if path not in seen:
                        seen.add(path)
                        pending.append((os.path.dirname(path), found))
                    break
            else:
                digest.update(b"absent")
    return digest.hexdigest()
