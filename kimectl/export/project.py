"""An export's files under one prefix, and writing them over nothing but an earlier export's own."""

import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from kimectl.base.errors import InputError
from kimectl.base.files import file_error, replacing
from kimectl.export.tables import generated_files
from kimectl.plan.model import Plan

_SOURCES = Path(__file__).parent / "c"
# Every name of theirs that a linker or a user can see starts with one of these.
_OWN_PREFIX = re.compile(r"\b(kime|KIME)_")
_PREFIX = re.compile(r"[a-z](_?[a-z0-9]){1,63}")
_STAMP = "Written by `kimectl export`, which replaces this file while the rest of it has the SHA-256 "


@cache
def _sources() -> dict[str, str]:
    paths = (path for pattern in ("*.[ch]", "CMakeLists.txt") for path in _SOURCES.rglob(pattern))
    return {str(path.relative_to(_SOURCES)): path.read_text(encoding="ascii") for path in sorted(paths)}


def _prefixed(text: str, prefix: str) -> str:
    return _OWN_PREFIX.sub(lambda found: f"{prefix if found[1] == 'kime' else prefix.upper()}_", text)


def _clash(prefix: str) -> str | None:
    """A name that the prefix would make, and that the sources already use for something else."""
    names = set(re.findall(r"\w+", "\n".join(_sources().values())))
    own = set(filter(_OWN_PREFIX.match, names))
    return min({_prefixed(name, prefix) for name in own} & (names - own), default=None)


def default_prefix(name: str) -> str:
    prefix = "_".join(re.findall(r"[a-z0-9]+", name.lower()))[:48].rstrip("_")
    return prefix if _PREFIX.fullmatch(prefix) and not _clash(prefix) else f"kime_{prefix}".rstrip("_")


def _stamped(name: str, text: str) -> bytes:
    stamp = _STAMP + hashlib.sha256(text.encode()).hexdigest()
    return (f"# {stamp}\n" if name.endswith(".txt") else f"/* {stamp} */\n").encode() + text.encode()


def project_files(plan: Plan, prefix: str) -> dict[str, bytes]:
    """By their paths in the project. The same plan and prefix give the same bytes."""
    if not _PREFIX.fullmatch(prefix):
        raise InputError(
            f"the prefix {prefix!r} must be 2 to 64 lower-case letters and digits, "
            "with a letter first and only single underscores between them"
        )
    if name := _clash(prefix):
        raise InputError(f"the prefix '{prefix}' would make '{name}', which the sources use; choose another")
    files = {_prefixed(name, prefix): _prefixed(text, prefix) for name, text in _sources().items()}
    return {name: _stamped(name, text) for name, text in (files | generated_files(plan, prefix)).items()}


def _is_unedited(name: str, content: bytes) -> bool:
    return content == _stamped(name, content.partition(b"\n")[2].decode(errors="replace"))


def _content(path: Path) -> bytes:
    """Empty for a file that is absent."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it is not a regular file")
        return path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise file_error("read", path, error) from None


def write_project(files: Mapping[str, bytes], folder: Path, force: bool = False) -> None:
    """No file is replaced until all are written. Those that would not change keep their dates."""
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise InputError(f"cannot export into {folder}: it is not a folder")
    changed = {}
    for name, content in files.items():
        if (old := _content(folder / name)) == content:
            continue
        if old and not force and not _is_unedited(name, old):
            raise InputError(
                f"cannot write {folder / name}: it was edited, or is not an export's, and would be lost; "
                "choose another folder, or pass --force to overwrite it"
            )
        changed[name] = content
    with ExitStack() as renames:
        for name, content in changed.items():
            file = renames.enter_context(replacing(folder / name))
            file.write(content)
            file.flush()
    _remove_other_headers(files, folder)


def _remove_other_headers(files: Mapping[str, bytes], folder: Path) -> None:
    """An earlier export under another prefix left one, which declares what no longer exists."""
    for path in folder.glob("include/*_plan.h"):
        name = str(path.relative_to(folder))
        if name not in files and path.is_file() and _is_unedited(name, _content(path)):
            try:
                path.unlink()
            except OSError as error:
                raise file_error("remove", path, error) from None
