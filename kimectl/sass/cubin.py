"""What a cubin, which is an ELF file, says of its kernels."""

import hashlib
import math
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kimectl.base.errors import InputError

_MAGIC, _CUDA_MACHINE = b"\x7fELF\x02\x01", 190
_HEADER = struct.Struct("<18xH20xQ12xHH")  # machine, the sections' offset and count, the section of names
_SECTION = struct.Struct("<II16xQQI20x")  # name, type, offset, size, link
_SYMBOL = struct.Struct("<IxB18x")  # name, other
_SYMBOL_TABLE, _NO_BITS = 2, 8
# Memory that has a size and no content in the file. Relocatable cubins give it types of NVIDIA's own.
_UNSTORED = (".nv.shared.", ".nv.local.")
_IS_ENTRY, _EXECUTABLE = 0x10, 2

# The records of the `.nv.info` sections.
_SIZED = 4  # the format of one that has a payload
_MAX_THREADS, _REQUIRED_THREADS, _FRAME, _STACK, _PARAMETER, _REGISTERS = 0x05, 0x10, 0x11, 0x12, 0x17, 0x2F
_UNBOUNDED = 0xFFFFFFFF  # the stack of a recursive kernel


@dataclass(frozen=True)
class Entry:
    """A kernel. `sha256` covers its instructions and the constants and functions that it can reach."""

    symbol: str
    sha256: str
    registers: int
    stack_bytes: int
    shared_section_bytes: int
    parameter_bytes: tuple[int, ...]
    max_threads: int | None


@dataclass(frozen=True)
class _Section:
    kind: int
    size: int
    link: int
    content: bytes


def read_entries(cubin: bytes, origin: str) -> tuple[Entry, ...]:
    """`origin` names the file in errors."""
    if not cubin.startswith(_MAGIC):
        raise InputError(f"{origin} is not a cubin: it does not start as a 64-bit ELF file does")
    try:
        return tuple(_entries(cubin, origin))
    except (struct.error, ValueError, LookupError):
        raise InputError(f"{origin} is a damaged cubin: its sections, symbols and records disagree") from None


def code_hashes(cubin: bytes, origin: str) -> list[str]:
    """Equal for two cubins with the same kernels, whatever paths and lines they record."""
    return sorted(entry.sha256 for entry in read_entries(cubin, origin))


def is_linked(cubin: bytes) -> bool:
    """As against relocatable code."""
    return cubin[16] == _EXECUTABLE


def _name(table: bytes, start: int) -> str:
    return table[start : table.index(b"\0", start)].decode()


def _sections(cubin: bytes, origin: str) -> list[tuple[str, _Section]]:
    def part(start: int, size: int, what: str) -> bytes:
        if start + size > len(cubin):
            raise InputError(
                f"{origin} is a damaged cubin: {what} ends at byte {start + size}, "
                f"but the file has {len(cubin)}"
            )
        return cubin[start : start + size]

    machine, start, count, names_index = _HEADER.unpack(part(0, _HEADER.size, "its header"))
    if machine != _CUDA_MACHINE:
        raise InputError(
            f"{origin} is not a cubin: it holds host code; `cuobjdump -xelf all` extracts cubins"
        )
    rows = list(_SECTION.iter_unpack(part(start, count * _SECTION.size, "its table of sections")))
    names = part(rows[names_index][2], rows[names_index][3], "its table of names")
    sections = []
    for name_start, kind, offset, size, link in rows:
        name = _name(names, name_start)
        stored = kind != _NO_BITS and name != ".nv.global" and not name.startswith(_UNSTORED)
        content = part(offset, size, f"the section {name}") if stored else b""
        sections.append((name, _Section(kind, size, link, content)))
    return sections


def _records(content: bytes) -> Iterator[tuple[int, bytes]]:
    """The attribute and payload of each record that has one."""
    position = 0
    while position < len(content):
        form, attribute, size = struct.unpack_from("<BBH", content, position)
        position += 4
        if form == _SIZED:
            yield attribute, content[position : position + size]
            position += size


def _entries(cubin: bytes, origin: str) -> Iterator[Entry]:
    listed = _sections(cubin, origin)
    sections = dict(listed)
    (table,) = (each for each in sections.values() if each.kind == _SYMBOL_TABLE)
    names = listed[table.link][1].content
    symbols = enumerate(_SYMBOL.iter_unpack(table.content))
    kernels = {index: _name(names, start) for index, (start, other) in symbols if other & _IS_ENTRY}
    kernels = {index: symbol for index, symbol in kernels.items() if f".text.{symbol}" in sections}
    if not kernels:
        return
    figures: dict[tuple[int, int], int] = {}
    for attribute, payload in _records(sections[".nv.info"].content):
        if attribute in (_FRAME, _STACK, _REGISTERS):
            index, value = struct.unpack("<II", payload)
            figures[index, attribute] = 0 if value == _UNBOUNDED else value
    common = _common_digest(sections, set(kernels.values()))
    for index, symbol in kernels.items():
        code, own = (
            sections[f".text.{symbol}"].content,
            list(_records(sections[f".nv.info.{symbol}"].content)),
        )
        constants = sections.get(f".nv.constant2.{symbol}")
        shared = sections.get(f".nv.shared.{symbol}")
        parameters = sorted(struct.unpack("<4xH4xH", each) for kind, each in own if kind == _PARAMETER)
        bounds = [
            struct.unpack("<3I", each) for kind, each in own if kind in (_MAX_THREADS, _REQUIRED_THREADS)
        ]
        yield Entry(
            symbol=symbol,
            sha256=hashlib.sha256(common + code + (constants.content if constants else b"")).hexdigest(),
            registers=figures[index, _REGISTERS],
            stack_bytes=max(figures.get((index, attribute), 0) for attribute in (_FRAME, _STACK)),
            shared_section_bytes=shared.size if shared else 0,
            parameter_bytes=tuple(packed >> 2 for _, packed in parameters),
            max_threads=math.prod(bounds[0]) if bounds else None,
        )


def _common_digest(sections: Mapping[str, _Section], kernels: set[str]) -> bytes:
    """Of the functions that stand alone, `__constant__` data and the first values of `__device__` data."""
    digest = hashlib.sha256()
    for name, section in sorted(sections.items()):
        is_function = name.startswith(".text.") and name.removeprefix(".text.") not in kernels
        if is_function or name in (".nv.constant3", ".nv.global.init"):
            digest.update(section.content)
    return digest.digest()
