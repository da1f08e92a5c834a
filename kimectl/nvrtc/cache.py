"""Compiled kernels on disk. It only saves time, so no fault of its folder stops a compile."""

import fcntl
import hashlib
import os
import re
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kimectl.base.errors import InputError, KimeError
from kimectl.base.files import file_error, replacing

DEFAULT_LIMIT = 2 << 30
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry")
_PARTIAL = re.compile(r"\.kimectl-[0-9a-f]+\.partial")
_ABANDONED_SECONDS = 3600
_CHECKSUM_BYTES = 32


def _checksum(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit_bytes: int

    @property
    def _store(self) -> Path:
        return self.folder / "compiled"

    def read(self, key: str) -> bytes | None:
        """None if the entry is absent or damaged."""
        path = self._store / f"{key}.entry"
        try:
            content = path.read_bytes()
        except OSError:
            return None
        packed = content[_CHECKSUM_BYTES:]
        if content[:_CHECKSUM_BYTES] != _checksum(key, packed):
            return None
        with suppress(OSError):
            os.utime(path)
        return zlib.decompress(packed)

    def write(self, key: str, content: bytes) -> None:
        packed = zlib.compress(content)
        if _CHECKSUM_BYTES + len(packed) <= self.limit_bytes:
            with suppress(OSError, KimeError):
                # The folder is too large to list for each entry. Eviction tidies it.
                with replacing(self._store / f"{key}.entry", tidy=False) as file:
                    file.write(_checksum(key, packed) + packed)
                self._account(_CHECKSUM_BYTES + len(packed))

    def entries(self) -> dict[Path, os.stat_result]:
        return self._files(_ENTRY)

    def clear(self) -> None:
        try:
            for path in (*self.entries(), *self._files(_PARTIAL)):
                path.unlink(missing_ok=True)
            if self._store.is_dir():
                (self._store / "kimectl-usage").unlink(missing_ok=True)
        except OSError as error:
            raise file_error("clear", self.folder, error) from None

    def _files(self, pattern: re.Pattern[str]) -> dict[Path, os.stat_result]:
        found = {}
        for path in self._store.glob("*"):
            if pattern.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    found[path] = path.stat()
        return found

    def _account(self, added: int) -> None:
        """Keeps a running total, so that the folder is listed only when the total passes the limit."""
        with (self._store / "kimectl-usage").open("a+b") as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            ledger.seek(0)
            recorded = ledger.read(20)
            known = recorded.isdigit() and int(recorded) + added <= self.limit_bytes
            total = int(recorded) + added if known else self._evict()
            ledger.truncate(0)
            ledger.write(b"%d" % total)

    def _evict(self) -> int:
        """The bytes that remain. A fifth of the limit is freed, which puts off the next listing."""
        for path, status in self._files(_PARTIAL).items():
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
        entries = self.entries()
        total = sum(status.st_size for status in entries.values())
        if total > self.limit_bytes:
            for path in sorted(entries, key=lambda path: entries[path].st_mtime_ns)[:-1]:
                if total <= self.limit_bytes * 0.8:
                    break
                path.unlink(missing_ok=True)
                total -= entries[path].st_size
        return total


def _parse_limit(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])I?)?B?", text.strip().upper())
    if not match:
        raise InputError(
            f"KIMECTL_CACHE_SIZE is '{text}'; give a size such as 500M or 4G, or 0 to store nothing"
        )
    return int(float(match[1]) * (1 << 10 * " KMGT".index(match[2] or " ")))


def open_cache() -> Cache:
    """The cache that the environment names."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("KIMECTL_CACHE") or os.path.join(shared, "kimectl")
    limit = os.environ.get("KIMECTL_CACHE_SIZE")
    return Cache(Path(os.path.expanduser(folder)), _parse_limit(limit) if limit else DEFAULT_LIMIT)
