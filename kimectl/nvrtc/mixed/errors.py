"""NVRTC's complaints of a device half, in terms of the files that the user wrote."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kimectl.base.errors import CompileError, KimeError, MachineError
from kimectl.nvrtc.diagnostics import compile_error
from kimectl.nvrtc.mixed.declarations import PARENTHESES, plain_code
from kimectl.nvrtc.mixed.libraries import STANDARD, host_library, is_skipped, package_command
from kimectl.nvrtc.mixed.selection import Selection
from kimectl.nvrtc.mixed.unit import WORD, Place, Unit, readable
from kimectl.nvrtc.model import Job
from kimectl.nvrtc.toolkit import missing_package

_BLOCK = re.compile(r"^(\S.*?)\((\d+)\): ([\w #-]+): (.*)\n?(?:(?: .*)?\n)*", re.MULTILINE)
_QUOTE = re.compile(r"^  (.*)\n *\^\n", re.MULTILINE)
_CONTEXT = re.compile(r"at line (\d+)(?: of (.+))?$", re.MULTILINE)
_UNDEFINED = re.compile(r"is undefined|must be a class or namespace name|has no member|is not a template")
_UNRESOLVED = re.compile(
    r"""Unresolved extern function '(\w+)'|function "([^"(]+).*referenced but not defined"""
)
_DEVICE_RUNTIME = re.compile(r"Unresolved extern function '_*cuda[A-Z]|requires separate compilation")
_UNEVALUATED = re.compile(
    rf"\b(?:decltype|sizeof|noexcept)\s*{PARENTHESES}"
    rf"|\brequires\s*(?:{PARENTHESES})?\s*\{{(?s:.*?);\s*\}}"
    r"|&\s*\w+\s*::\s*\w+"
)
_FOLDERS_UP = 4


class Complaint(NamedTuple):
    """`context` holds the places whose instantiations led to it."""

    place: Place
    message: str
    text: str
    context: tuple[Place, ...]


def requoted(log: str, unit: Unit) -> str:
    """With each line as it was written, and not as the preprocessor left it."""

    def requote(block: re.Match[str]) -> str:
        line = readable(unit.written(Place(block[1], int(block[2])))).strip()
        return _QUOTE.sub(
            lambda quote: quote[0] if line in ("", quote[1].strip()) else f"  {line}\n", block[0], 1
        )

    return _BLOCK.sub(requote, log)


def own_warnings(unit: Unit) -> str:
    return "".join(block[0] for block in _BLOCK.finditer(unit.log) if block[1] in unit.files)


def without_unused(log: str) -> str:
    """Without the warnings of unused functions and constants, whose users may have been skipped."""
    unused = r"warning #177-D: function|warning #(?:177|550)-D: variable.*\n  (?:static |const|__attribute__)"
    return _BLOCK.sub(lambda block: "" if re.search(unused, block[0]) else block[0], log)


def complaints(log: str) -> list[Complaint]:
    return [
        Complaint(
            Place(block[1], int(block[2])),
            block[4],
            block[0],
            tuple(Place(file or block[1], int(line)) for line, file in _CONTEXT.findall(block[0])),
        )
        for block in _BLOCK.finditer(log)
        if "error" in block[3]
    ]


def _nearby(header: str, job: Job) -> Path | None:
    """A folder of the same project that has it."""
    if not (folder := job.source.folder):
        return None
    for root in [folder, *Path(os.path.abspath(folder)).parents[:-1][:_FOLDERS_UP]]:
        for place in (root, *sorted(root.glob("*/"))):
            if os.path.isfile(place / header):
                return place
    return None


def missing_headers(unit: Unit, job: Job) -> list[str]:
    errors = []
    for header, place in unit.absent.items():
        if host_library(header):
            continue
        if command := _install_command(header):
            advice = f"Install it with: {command}"
        elif folder := _nearby(header, job):
            shortest = min(os.path.relpath(folder), str(folder), key=len)
            advice = f"There is one nearby: name that folder with -I {shortest}"
        else:
            advice = "Device code may depend on it. If it is in another folder, name that folder with -I."
        errors.append(
            f"{place}: error: cannot find {header}. {advice}\n  {readable(unit.written(place)).strip()}\n"
        )
    return errors


def _install_command(header: str) -> str | None:
    return package.command if (package := missing_package(header)) else package_command(header)


def _causes(selection: Selection, complaint: Complaint, seen: set[str]) -> Iterator[str]:
    """If it is about a name that was made unusable, why that was; and otherwise the complaint itself."""
    unit, quoted = selection.unit, set(WORD.findall(complaint.text))
    culprits = [
        (each, name)
        for each in selection.reached()
        if each.is_host_variable or (each in selection.failed and each.kind == "name")
        for name in sorted(each.names & quoted)
    ]
    named = [(each, name) for each, name in culprits if re.search(rf'"(\w+::)*{name}"', complaint.message)]
    is_other = _UNDEFINED.search(complaint.message) and not named
    if is_other or not culprits:
        yield complaint.text
    for each, name in [] if is_other else named or culprits:
        line, place = readable(unit.written(complaint.place)).strip(), unit.place(each.start)
        if each.is_host_variable:
            advice = f"is a host variable ({place}); mark it __device__, __constant__ or constexpr"
            yield f'{complaint.place}: error: "{name}" {advice}\n  {line}\n'
        elif name not in seen:
            seen.add(name)
            for cause in complaints(selection.failed[each]):
                yield from _causes(selection, cause, seen)
            need = f'device code needs "{name}" ({place}), which does not compile'
            yield f"{complaint.place}: error: {need}\n  {line}\n"


def unsure_traits(selection: Selection, text: str) -> Iterator[str]:
    """A template may ask whether a function exists, and would be told no of one that had to be dropped."""
    dropped = {each: cause for each, cause in selection.failed.items() if each.is_host_function}
    if not dropped:
        return
    classes = {name for each in selection.reached() if each.members for name in each.names}
    asked = {
        name
        for operand in _UNEVALUATED.findall(plain_code(text))
        for name in re.findall(r"\w+(?=\s*[(<]|$)|(?<=::)\w+", operand)
    }
    for each, cause in dropped.items():
        for name in (each.names & asked) - classes:
            need = f'device code may test whether "{name}" exists, but it does not compile'
            yield f"{cause}{selection.unit.place(each.start)}: error: {need}\n"


def _hints(selection: Selection, text: str) -> Iterator[str]:
    unit = selection.unit
    undefined = [each for each in complaints(text) if _UNDEFINED.search(each.message)]
    words = dict.fromkeys(word for each in undefined for word in WORD.findall(unit.expanded(each.place)))
    needed = dict.fromkeys(library for word in words if (library := unit.library_of(word)))
    for library in needed:
        headers = ", ".join(name for name in unit.absent if host_library(name) == library)
        if library is not STANDARD and library.if_absent:
            yield f"Device code needs {headers}, which was not found. Name its folder with -I."
        elif library is not STANDARD:
            yield (
                f"Device code needs {library.title} ({headers}), which NVRTC cannot compile. "
                "Use plain pointers and CUDA's own types and functions in the kernels."
            )
    if members := dict.fromkeys(re.findall(r'namespace "std" has no member "(\w+)"', text)):
        names = ", ".join(f"std::{name}" for name in members)
        yield f"Device code has no {names}. Include its header, or use cuda::std from <cuda/std/...>."
    elif undefined and not needed and (skipped := list(filter(is_skipped, unit.absent))):
        yield f"These headers are for host code, and were skipped: {', '.join(skipped)}."
    if _DEVICE_RUNTIME.search(text):
        yield "Device code that launches kernels or calls the CUDA runtime needs nvcc's separate compilation."
    for symbol, spelling in _UNRESOLVED.findall(text):
        for each in selection.reached():
            name, place = min(each.names, default=""), unit.place(each.start)
            is_meant = name in (symbol, spelling.split("::")[-1]) or f"{len(name)}{name}" in symbol
            if each.is_host_function and is_meant:
                yield f"Device code calls {name} ({place}), a host function. Mark it __device__."


def failure(job: Job, selection: Selection, found: list[str], log: str) -> KimeError:
    """One error for those `found` before compiling, and for all in the compiler's `log`."""
    seen: set[str] = set()
    causes = [cause for complaint in complaints(log) for cause in _causes(selection, complaint, seen)]
    text = "".join(dict.fromkeys([*found, *causes])) + ("" if causes else log)
    error = compile_error(job.source.name, text, "\n".join(dict.fromkeys(_hints(selection, text))))
    lacks_package = any(_install_command(name) for name in selection.unit.absent if not host_library(name))
    return MachineError(str(error).partition("\n")[2]) if lacks_package else error


def with_hints(error: CompileError, selection: Selection) -> CompileError:
    return CompileError("\n".join([str(error), *dict.fromkeys(_hints(selection, str(error)))]))
