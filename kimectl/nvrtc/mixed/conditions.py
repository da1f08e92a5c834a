"""Finds the places where a skipped header could have changed what the preprocessor makes of device code."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kimectl.nvrtc.mixed.libraries import host_library
from kimectl.nvrtc.mixed.selection import Selection
from kimectl.nvrtc.mixed.unit import LITERAL, NVCC_HEADERS, WORD, Place, Unit, blank
from kimectl.nvrtc.model import Options

_COMMENT = re.compile(rf"{LITERAL}|(?P<comment>//.*|/\*(?s:.*?)\*/)")
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w+)((?:.*\\\n)*.*)", re.MULTILINE)
_DEVICE = re.compile(r"__(?:global|device|constant)__|#\s*pragma\s+pack")


class _Group(NamedTuple):
    """From an `#if` to its `#endif`. `tested` holds the names in all its conditions."""

    first: Place
    last_line: int
    tested: set[str]
    text: str


def _read(unit: Unit) -> tuple[list[_Group], dict[str, set[str]]]:
    """The conditional groups, and for each of the user's macros the names in its definitions."""
    groups: list[_Group] = []
    macros: dict[str, set[str]] = {}
    for file, written in sorted(unit.files.items()):
        text = _COMMENT.sub(lambda found: blank(found[0]) if found["comment"] else found[0], written)
        opened: list[tuple[int, int, set[str]]] = []
        line, position = 1, 0
        for directive in _DIRECTIVE.finditer(text):
            line, position = line + text.count("\n", position, directive.start()), directive.start()
            words = WORD.findall(directive[2])
            if directive[1].startswith("if"):
                is_guard = re.compile(rf"\s*#\s*define\s+{''.join(words[-1:])}[ \t]*\n").match(
                    text, directive.end()
                )
                is_guard = is_guard and re.search(r"_(?:CU)?H(?:PP)?_*$", directive[2].strip(" )"))
                opened.append((line, directive.end(), set() if is_guard else set(words)))
            elif directive[1].startswith("elif") and opened:
                opened[-1][2].update(words)
            elif directive[1] == "endif" and opened:
                first, start, tested = opened.pop()
                groups.append(_Group(Place(file, first), line, tested, text[start:position]))
            elif directive[1] == "define" and words:
                macros.setdefault(words[0], set()).update(words[1:])
    return groups, macros


def _expanded(words: set[str], macros: dict[str, set[str]]) -> set[str]:
    found, pending = set(words), list(words)
    while pending:
        fresh = macros.get(pending.pop(), set()) - found
        found |= fresh
        pending += fresh
    return found


def _doubtful_groups(selection: Selection, stated: set[str]) -> Iterator[str]:
    unit = selection.unit
    groups, macros = _read(unit)
    doubts = [
        (group, name)
        for group in groups
        for name in sorted(_expanded(group.tested, macros) - stated)
        if name.upper()[:2] == name[:2] or name[0] == "_"
        if unit.library_of(name)
    ]
    if not doubts:
        return
    compiled, skipped = [], []
    for each in selection.declarations:
        if each in selection.kept and not each.is_host_function and not each.is_host_variable:
            compiled.append(selection.lines(each))
        else:
            skipped.append(selection.lines(each))
    written = (word for first, last in compiled for word in WORD.findall(unit.written(first, last)))
    conditions = (
        word
        for group in groups
        if any(_overlaps(group, *lines) for lines in compiled)
        for word in group.tested
    )
    used = _expanded({*written, *conditions}, macros)
    # A macro also matters if it decides the definition of one that does.
    while (
        more := {
            word for group in groups if _defines(group) & used for word in _expanded(group.tested, macros)
        }
        - used
    ):
        used |= more
    declared = {name for each in selection.kept if not each.is_host_function for name in each.names}
    for group, name in doubts:
        includes = re.findall(r'#\s*include\s*[<"]?([^>"\s]+)', group.text)
        code = _DIRECTIVE.sub("", group.text)
        in_host_code = any(
            first.file == group.first.file and first.line < group.first.line and group.last_line < last
            for first, last in skipped
        )
        changes_code = not in_host_code and (
            any(_overlaps(group, *lines) for lines in compiled)
            or _DEVICE.search(group.text)
            or _expanded(set(WORD.findall(code)), macros) & {*declared, "__global__", "__device__"}
        )
        if changes_code or _defines(group) & used or not all(map(host_library, includes)):
            library = unit.library_of(name)
            assert library
            yield (
                f"{group.first}: error: device code depends on {name}, which the skipped headers of "
                f"{library.title} may define. Give its value with -D {name}=VALUE, "
                f"or say that it has none with --flag=-U{name}\n"
                f"  {unit.written(group.first).strip()}\n"
            )


def _defines(group: _Group) -> set[str]:
    return set(re.findall(r"#\s*(?:define|undef)\s+(\w+)", group.text))


def _overlaps(group: _Group, first: Place, last_line: int) -> bool:
    return first.file == group.first.file and first.line <= group.last_line and group.first.line <= last_line


def _late_settings(unit: Unit, stated: set[str]) -> Iterator[str]:
    """Unlike the host's library, libcu++ includes <cuda_fp16.h>, perhaps before a macro that sets it."""
    files = [segment.place.file for segment in unit.segments]
    first = next((index for index, file in enumerate(files) if file.endswith("/cuda_fp16.h")), 0)
    before = next((each for each in reversed(unit.segments[:first]) if each.is_own), None)
    start = unit.segments.index(before) if before else 0
    if not any(file.startswith(str(NVCC_HEADERS)) and not file.endswith(".h") for file in files[start:first]):
        return
    read = {each.place.file: unit.place(each.end - 1).line for each in unit.segments[:first] if each.is_own}
    for file, text in sorted(unit.files.items()):
        for setting in re.finditer(r"^[ \t]*#\s*define\s+(__CUDA_NO_(?:HALF|BFLOAT)\w+)", text, re.MULTILINE):
            place = Place(file, text.count("\n", 0, setting.start()) + 1)
            if setting[1] not in stated and place.line > read.get(file, 0):
                yield (
                    f"{place}: error: {setting[1]} comes too late, since the C++ library has already "
                    f"included <cuda_fp16.h>. Give it with -D {setting[1]}=\n"
                )


def doubts(selection: Selection, options: Options) -> list[str]:
    """An error for each. A macro that the options define or undefine is not in doubt."""
    flags = (re.match(r"\s*(?:-[DU]|--(?:un)?define-macro)[= ]?(\w+)", flag) for flag in options.flags)
    stated = {name.partition("(")[0] for name, _ in options.defines} | {flag[1] for flag in flags if flag}
    return [*_doubtful_groups(selection, stated), *_late_settings(selection.unit, stated)]
