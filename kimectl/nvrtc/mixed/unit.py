"""A source after NVRTC's own preprocessor, with stand-ins for the headers that cannot be read.

Texts here are decoded as Latin-1, so that an offset is the same in characters as in the parser's bytes.
"""

import bisect
import hashlib
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from kimectl.base.errors import MachineError
from kimectl.base.files import KERNELS
from kimectl.nvrtc.cuda import PRELUDE, run_program
from kimectl.nvrtc.headers import Headers, find_headers, search_path, source_folder
from kimectl.nvrtc.isolated import Compiler
from kimectl.nvrtc.mixed.libraries import STANDARD, HostLibrary, host_library
from kimectl.nvrtc.model import Job
from kimectl.nvrtc.toolkit import header_folders

NVCC_HEADERS = KERNELS / "compat" / "nvcc"
# A raw string, a string, a number, whose digits may have separators, or a character.
LITERAL = (
    r'\b(?:u8|[uUL])?R"(?P<fence>[^\s(]*)\((?s:.*?)\)(?P=fence)"|"(?:\\.|[^"\\\n])*"'
    r"|\b\d[\w.']*|'(?:\\.|[^'\\\n])+'"
)
WORD = re.compile(r"[A-Za-z_$][\w$]*")

_STAND_IN = "<skipped>"
_MARKER = re.compile(r'^#line (\d+)(?: "(.*)")?\n', re.MULTILINE)
_NOTE = re.compile(r'^#pragma kimectl "(.*)"$', re.MULTILINE)
_DIRECTIVE = re.compile(rf"{LITERAL}|^[ \t]*(?P<directive>#.*)", re.MULTILINE)
_TESTED = re.compile(r'__has_include\s*\(\s*[<"]([^>"\n]+)')
_OWN_INTEGERS = re.compile(r"\btypedef\b[^;()]*\blong\b[^;()]*\bu?int64_t\s*;|\busing\s+u?int64_t\s*=")
# The host's headers include parts of the C++ library that a source then need not. They are slow to read.
_ON_DEMAND = {
    "algorithm": r"\bstd::(?:min|max|swap|pair|make_pair|declval|is_\w+|enable_if|conditional|remove_\w+"
    r"|\w+_(?:type|constant))|\bnumeric_limits\b",
    "array": r"\bstd::array\b",
    "tuple": r"\bstd::(?:tuple|make_tuple|tie)\b",
}
# NVRTC's headers spell the 64-bit types `long long`. For nvcc they are `long`, as size_t is.
_LONG_LONG = re.compile(
    r"^(using u?int64_t *= \w+ long|typedef \w+ long(?= long u?int64_t\b)) long", re.MULTILINE
)


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Segment(NamedTuple):
    """Consecutive lines of one file."""

    start: int
    end: int
    place: Place
    is_own: bool


def blank(text: str) -> str:
    """Spaces of the same length, and the same line breaks."""
    return "\n".join(" " * len(line) for line in text.split("\n"))


@dataclass(frozen=True)
class Unit:
    """`files` holds the user's own, as written. `absent` says where each stand-in is included."""

    text: str
    segments: tuple[Segment, ...]
    main: str
    files: dict[str, str]
    absent: dict[str, Place]
    log: str

    @cached_property
    def code(self) -> str:
        """The user's own code at its offsets in `text`, with spaces for libraries and directives."""
        pieces, position = [], 0
        for start, end, _, is_own in self.segments:
            if is_own:
                own = _DIRECTIVE.sub(lambda m: blank(m[0]) if m["directive"] else m[0], self.text[start:end])
                pieces += [" " * (start - position), own]
                position = end
        return "".join(pieces)

    @cached_property
    def library_words(self) -> frozenset[str]:
        """The names by which a library's templates could reach the user's code."""
        pieces = (self.text[start:end] for start, end, _, is_own in self.segments if not is_own)
        return frozenset(WORD.findall("".join(pieces)))

    def place(self, offset: int) -> Place:
        segment = self.segments[bisect.bisect(self.segments, offset, key=lambda each: each.start) - 1]
        return Place(segment.place.file, segment.place.line + self.text.count("\n", segment.start, offset))

    def expanded(self, place: Place) -> str:
        """A line after its macros."""
        found = (
            each for each in self.segments if each.place.file == place.file and each.place.line <= place.line
        )
        lines = (
            self.text[each.start : each.end].split("\n")[place.line - each.place.line :][:1] for each in found
        )
        return " ".join(line for each in lines for line in each)

    @property
    def has_failed(self) -> bool:
        return bool(re.search(r"^\S.*?: (?:catastrophic )?error\b", self.log, re.MULTILINE))

    def short(self, place: Place) -> str:
        """With no folder, for reports that are cached."""
        return f"{os.path.basename(place.file)}:{place.line}"

    @cached_property
    def _libraries(self) -> list[HostLibrary]:
        return list(dict.fromkeys([STANDARD, *filter(None, map(host_library, self.absent))]))

    def library_of(self, name: str) -> HostLibrary | None:
        """The skipped library that may define this name."""
        return next((library for library in self._libraries if re.fullmatch(library.names, name)), None)

    @cached_property
    def fingerprint(self) -> str:
        """All that the device half is made of, with no folders."""
        text = _MARKER.sub(
            lambda marker: f"#line {marker[1]} {os.path.basename(marker[2] or '')}\n", self.text
        )
        parts = text, sorted(self.files.values()), list(self.absent), [each.is_own for each in self.segments]
        return hashlib.sha256(repr((parts, self.has_failed)).encode()).hexdigest()

    @cached_property
    def _lines(self) -> dict[str, list[str]]:
        return {name: text.split("\n") for name, text in self.files.items()}

    def written(self, place: Place, last_line: int = 0) -> str:
        """A line as the user wrote it, or all from there to `last_line`."""
        return "\n".join(self._lines.get(place.file, [])[place.line - 1 : max(place.line, last_line)])


def readable(text: str) -> str:
    return text.encode("latin-1").decode(errors="replace")


def _is_library(path: str) -> bool:
    return path.startswith(tuple(f"{folder}/" for folder in (*header_folders(), KERNELS)))


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="latin-1") if os.path.isfile(path) else ""
    except OSError as error:
        raise MachineError(f"cannot read {path}: {error.strerror}") from None


def _stand_ins(headers: Headers, written: str) -> Iterator[tuple[str, str]]:
    """An unknown header gets one too, so that a single run finds all that are missing."""
    spelled = set(re.findall(r'#\s*include\s*[<"]([^>"\n]+)', readable(written)))
    tested = set(_TESTED.findall(written))
    found = {include.name: path for include, path in headers.paths.items() if path}
    beside = {name for (name, folder), path in headers.paths.items() if path == f"{folder}/{name}"}
    for name in sorted(spelled):
        library = host_library(name)
        if name in found:
            if not library or library.if_absent or (name in beside and not _is_library(found[name])):
                continue
        elif name in tested and not library:
            continue
        includes = "".join(f"#include <{header}>\n" for header in (library.brings if library else ()))
        yield name, f'#line 1 "{_STAND_IN}"\n#pragma kimectl "{name}"\n{includes}'


def _unescaped(name: str) -> str:
    return os.fsdecode(name.encode("latin-1").decode("unicode_escape").encode("latin-1"))


def _segments(text: str, main: str, stand_ins: set[str]) -> Iterator[Segment]:
    markers, file, is_own = list(_MARKER.finditer(text)), "", False
    for marker, following in zip(markers, [*markers[1:], None], strict=True):
        if marker[2] is not None:
            file = _unescaped(marker[2])
            is_own = file == main or not (file in (PRELUDE, _STAND_IN, *stand_ins) or _is_library(file))
        end = following.start() if following else len(text)
        yield Segment(marker.end(), end, Place(file, int(marker[1])), is_own)


def _without_paths(text: str, job: Job) -> str:
    """Spells the folder in a header's `__FILE__` as `compile_cuda` does."""
    folders = [source_folder(job), *search_path(job)]
    names = {folder: f"include{number}" if number else "source" for number, folder in enumerate(folders)}
    for folder in sorted(names, key=len, reverse=True):
        spelling = re.escape(os.fsencode(f'"{folder}/').decode("latin-1"))
        text = re.sub(rf"^(#line .*)|{spelling}", lambda m: m[1] or f'"{names[folder]}/', text, flags=re.M)  # noqa: B023
    return text


def _absent(text: str, segments: tuple[Segment, ...], files: dict[str, str]) -> dict[str, Place]:
    absent: dict[str, Place] = {}
    for note in _NOTE.finditer(text):
        file = next(
            each.place.file for each in reversed(segments) if each.is_own and each.start < note.start()
        )
        include = re.search(rf'#\s*include\s*[<"]{re.escape(note[1])}', files[file])
        line = files[file].count("\n", 0, include.start() if include else 0) + 1
        absent.setdefault(readable(note[1]), Place(file, line))
    return absent


def preprocess(compiler: Compiler, job: Job) -> Unit:
    """If the preprocessor fails, `log` says why, and `text` holds what it had written by then."""
    job = replace(job, options=replace(job.options, include_dirs=(*job.options.include_dirs, NVCC_HEADERS)))
    headers, source = find_headers(job), job.source.text.encode().decode("latin-1")
    own = {
        path
        for (name, _), path in headers.paths.items()
        if path and not _is_library(path) and (not (library := host_library(name)) or library.if_absent)
    }
    written = "\n".join([source, *map(_read, own)])
    stand_ins, own_integers = dict(_stand_ins(headers, written)), _OWN_INTEGERS.search(written)
    implicit = ["implicit.h", *([] if own_integers else ["cstdint"])]
    served = {name.encode(): text.encode() for name, text in stand_ins.items()}
    opening = "".join(f"#include <{name}>\n" for name in implicit)
    closing = "".join(f"#include <{name}>\n" for name, use in _ON_DEMAND.items() if re.search(use, written))
    if "__NVCC__" in written:
        # libcu++ must first have decided that this is NVRTC.
        closing += "#include <cuda/std/version>\n#define __NVCC__ 1\n"
    try:
        with tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
            output = Path(folder, "preprocessed")
            # The front end's `-E`. NVRTC reports it as a failure with an empty log.
            flags = "-Xcudafe=--preprocess", f"-Xcudafe=--output={output}"
            plain = replace(job, options=replace(job.options, instances=()))
            log = run_program(compiler, plain, headers, *flags, served=served, around=(opening, closing)).log
            text = output.read_bytes().decode("latin-1") if output.exists() else ""
    except OSError as error:
        raise MachineError(f"cannot use a temporary folder: {error}") from None
    # NVRTC will read its built-in header again, and add its own ending.
    start = re.search(rf'^#line \d+ "{PRELUDE}"$', text, re.MULTILINE)
    text = text[start.start() if start else len(text) :].partition("#pragma nv_hdrstop")[0]
    text = re.sub(r"^[ \t]*#[ \t]*pragma[ \t]+once\b.*", "", text, flags=re.MULTILINE)
    if not own_integers:
        text = _LONG_LONG.sub(r"\1", text)
    main = whole_path = os.path.join(source_folder(job), job.source.name)
    if not job.options.keeps_paths:
        text, main = _without_paths(text, job), job.source.name
    segments = tuple(_segments(text, main, set(stand_ins)))
    names = {segment.place.file for segment in segments if segment.is_own}
    files = {name: _read(name) for name in names - {whole_path} if os.path.isabs(name)} | {main: source}
    files = dict.fromkeys(names, "") | files
    absent = _absent(text, segments, files)
    return Unit(_NOTE.sub(lambda note: blank(note[0]), text), segments, main, files, absent, log)
