"""Which headers a source can read, and a digest of them that holds no path.

The search is the preprocessor's own, repeated at each look-up, so a new header that shadows an old
one changes the digest as an edit does. Conditions are ignored: both sides of an `#if` count.
"""

import codecs
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from kimectl.base.errors import LACKS, MachineError
from kimectl.base.files import KERNELS
from kimectl.nvrtc.flags import pre_included
from kimectl.nvrtc.model import Job
from kimectl.nvrtc.toolkit import header_folders

_BUNDLED = (str(KERNELS), str(KERNELS / "compat"))
_INCLUDE = re.compile(rb'(?:#[ \t]*include|has_include|HAS_INCLUDE)[ \t(]*(?:"([^"\n\0]+)"|<([^>\n\0]+)>)')
_MACRO_INCLUDE = re.compile(rb'#[ \t]*include(?![ \t]*["<])')
# File times are coarse: a file this young could change again and keep its time.
_SETTLED_NANOSECONDS = 2_000_000_000


class Include(NamedTuple):
    """`beside` is the folder of the file that holds a quoted include, where the search starts."""

    name: str
    beside: str | None


class _Scan(NamedTuple):
    digest: bytes
    includes: tuple[Include, ...]
    includes_by_macro: bool
    has_bom: bool


@dataclass(frozen=True)
class Headers:
    """`paths` says where each include leads, if anywhere. `with_bom` lists files that NVRTC would reject."""

    digest: str
    paths: dict[Include, str | None]
    by_macro: bool
    with_bom: tuple[str, ...]

    def includes(self, *prefixes: str) -> bool:
        return any(include.name.startswith(prefixes) for include in self.paths)


_scans: dict[str, tuple[tuple[int, ...], _Scan]] = {}


def _scan(content: bytes, folder: str) -> _Scan:
    found = _INCLUDE.findall(content)
    includes = (
        Include(os.fsdecode(quoted or angled), folder if quoted else None) for quoted, angled in found
    )
    by_macro = bool(_MACRO_INCLUDE.search(content))
    return _Scan(
        hashlib.sha256(content).digest(), tuple(includes), by_macro, content.startswith(codecs.BOM_UTF8)
    )


def _scan_file(path: str) -> _Scan | None:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return None
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if (known := _scans.get(path)) and known[0] == stamp:
            return known[1]
        with open(path, "rb") as file:
            scan = _scan(file.read(), _folder_of(path))
    except OSError as error:
        if error.errno in LACKS:
            raise MachineError(f"cannot read {path}: {error.strerror}") from None
        return None
    if time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS:
        _scans[path] = stamp, scan
    return scan


def _folder_of(path: str) -> str:
    # Without this, headers that include each other through ".." would have ever longer paths.
    return os.path.realpath(os.path.dirname(path))


def source_folder(job: Job) -> str:
    """A source with no folder counts as bundled, so the current folder never has a say."""
    return os.path.abspath(job.source.folder or KERNELS)


def search_path(job: Job) -> Iterator[str]:
    """Lazy, so that a source which needs no header package does not look for any."""
    yield from map(os.path.abspath, job.options.include_dirs)
    yield from _BUNDLED
    yield from header_folders()


def _find(job: Job, include: Include) -> tuple[str, _Scan] | None:
    for folder in chain([include.beside] if include.beside else [], search_path(job)):
        path = os.path.join(folder, include.name)
        if scan := _scan_file(path):
            return path, scan
    return None


def find_headers(job: Job, macro_names: Sequence[str] = ()) -> Headers:
    """Each `#include MACRO` is taken to include all of `macro_names`, in quotes and in angle brackets."""
    folder = source_folder(job)
    root = _scan(job.source.text.encode(), folder)
    macro_folders = {folder} if root.includes_by_macro else set()
    pending = [*root.includes, *(Include(name, place) for name in macro_names for place in (folder, None))]
    # NVRTC looks for these in the current folder, and not in the source's.
    pending += (Include(name, os.path.realpath(os.curdir)) for name in pre_included(job.options))
    digest, with_bom = hashlib.sha256(), []
    paths: dict[Include, str | None] = {}
    while pending:
        include = pending.pop()
        if include in paths:
            continue
        path, scan = _find(job, include) or (None, None)
        paths[include] = path
        digest.update(scan.digest if scan else b"absent")
        if path and scan:
            pending += scan.includes
            if scan.has_bom:
                with_bom.append(path)
            if scan.includes_by_macro and (folder := _folder_of(path)) not in macro_folders:
                macro_folders.add(folder)
                if not path.startswith(header_folders()):
                    pending += (Include(name, folder) for name in macro_names)
    return Headers(digest.hexdigest(), paths, bool(macro_folders), tuple(with_bom))


def possible_names(job: Job, read: Sequence[str], headers: Headers) -> tuple[str, ...]:
    """Every name under which a macro could have included one of the files that the compiler has `read`."""
    packages = header_folders()
    known = {os.path.normpath(path) for path in headers.paths.values() if path}
    unexplained = [
        path for path in read if not (path.startswith(packages) and os.path.normpath(path) in known)
    ]
    own_folders = (os.path.dirname(path) for path in read if not path.startswith(packages))
    folders = {f"{folder}/" for folder in (source_folder(job), *search_path(job), *own_folders)}
    names = set()
    for path in unexplained:
        names |= {path.removeprefix(folder) for folder in folders if path.startswith(folder)}
        if not path.startswith((*packages, *_BUNDLED)):
            names.add(path)
    return tuple(sorted(names))
