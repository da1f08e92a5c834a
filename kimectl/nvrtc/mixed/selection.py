"""Which declarations are compiled, and the text that is left.

Device code keeps everything that it could name. A host function among those stays as a prototype, so that
overloads resolve as they do under nvcc, and a call to it is an error. A declaration that cannot be kept is
replaced by one that makes any use of its name an error, so that nothing else can answer to it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kimectl.nvrtc.mixed.declarations import Declaration
from kimectl.nvrtc.mixed.unit import WORD, Place, Unit, blank

_MENTION = re.compile(rf"(?:(?<!\.)\.|->(?=\s*\w+\s*\())\s*{WORD.pattern}|\b({WORD.pattern})")
# The language itself calls these.
_IMPLICIT = frozenset(("operator", "begin", "end", "get"))
_LASTING = re.compile(r"^(#line .*|[ \t]*#[ \t]*pragma[ \t]+pack\b.*)|.+", re.MULTILINE)
_HOST = re.compile(r"__attribute__\(\(host\)\)")
_NO_TEMPLATE = re.compile(r"is not a (?:class )?template$|must be a class or namespace name")


class Edit(NamedTuple):
    start: int
    end: int
    text: str = ""


def _unusable(names: Iterable[str], linkage: str = "") -> str:
    return "".join(f"{linkage}template <int******> void {name}();" for name in sorted(names))


class Selection:
    """`failed` holds the compiler's complaint of each declaration that had to be given up."""

    def __init__(self, unit: Unit, plain: str, declarations: list[Declaration]) -> None:
        self.unit, self.plain, self.declarations = unit, plain, declarations
        self.failed: dict[Declaration, str] = {}
        self.kept: set[Declaration] = set()
        self.words: set[str] = set()
        self._named: dict[str, list[Declaration]] = defaultdict(list)
        for each in declarations:
            for name in each.names | ({each.owner} if each.owner else set()):
                self._named[name].append(each)
        self._roots = {each for each in declarations if self._is_root(each)}

    def _is_root(self, each: Declaration) -> bool:
        if each.kind in ("unknown", "directive", "assertion"):
            return not self._is_host_macro(each)
        if each.kind == "instantiation":
            name = re.search(r"(\w+)\s*[<(]", self.plain[each.start : each.end])
            return each.is_kernel or any(other.is_kernel for other in self._named[name[1] if name else ""])
        if each.on_device and (each.kind != "function" or (each.is_kernel and each.host_part)):
            return not each.is_template or self.in_main(each)
        if self.in_main(each) and any(member.on_device for member in each.family()):
            return True
        if each.kind == "function" and not each.owner:
            return bool(
                each.names & _IMPLICIT or (each.names & self.unit.library_words and not each.is_host_function)
            )
        return "operator" in each.names or (each.is_specialisation and not self._has_primary(each))

    def _has_primary(self, each: Declaration) -> bool:
        return any(
            other.is_template and not other.is_specialisation
            for name in each.names
            for other in self._named[name]
        )

    def _is_host_macro(self, each: Declaration) -> bool:
        """Such as `TORCH_LIBRARY_FRAGMENT(...);`, which a skipped header would have defined."""
        head = self.plain[each.start : each.end].partition("(")[0]
        macros = (word for word in WORD.findall(head) if word.isupper())
        return each.kind == "unknown" and not each.on_device and any(map(self.unit.library_of, macros))

    def in_main(self, each: Declaration) -> bool:
        return self.unit.place(each.start).file == self.unit.main

    def lines(self, each: Declaration) -> tuple[Place, int]:
        """Its first place and its last line."""
        return self.unit.place(each.start), self.unit.place(each.end - 1).line

    def _is_lost(self, each: Declaration) -> bool:
        """Whether it failed, or is a specialisation, a member or a forward declaration of what did."""
        if each in self.failed:
            return True
        names = {each.owner} if each.owner else each.names if each.kind == "name" else set()
        return any(
            other in self.failed
            and other.kind == "name"
            and other.namespace == each.namespace
            and not other.is_specialisation
            and name in other.names
            for name in names
            for other in self._named[name]
        )

    def _constant_of(self, each: Declaration, outer: Declaration | None) -> Declaration | None:
        """The definition, with a value, of a variable or a static member that `each` only declares."""
        owners = outer.names if outer else {None}
        defined = (other for name in each.names for other in self._named[name] if other.owner in owners)
        constants = (other for other in defined if other.kind == "name" and other.namespace == each.namespace)
        return next(constants, None)

    def _edits(self, each: Declaration, outer: Declaration | None = None) -> Iterator[Edit]:
        """What becomes of a declaration that device code could name."""
        linkage, whole = "" if outer else 'extern "C++" ', Edit(each.start, each.end)
        is_lost = each in self.failed if outer else self._is_lost(each)
        if each.owner and not outer and (is_lost or each.is_host_function or each.is_host_variable):
            yield whole
        elif each.is_host_variable:
            constant = self._constant_of(each, outer)
            if not constant or (outer and (is_lost or constant in self.failed)):
                yield whole._replace(text=_unusable(each.names, linkage))
            elif not outer:
                yield whole
        elif is_lost and each.kind == "name" and not each.is_specialisation:
            yield whole._replace(text=_unusable(each.names, linkage))
        elif is_lost and outer and each.names == outer.names:
            # A class with no constructor would be initialised, and laid out, by other rules.
            yield whole._replace(text=f"{min(each.names)}(int****** (&)[{each.start}]);")
        elif is_lost:
            yield whole
        else:
            if each.is_host_function:
                head = each.host_part[0] if each.host_part else each.end
                yield from (Edit(*mark.span()) for mark in _HOST.finditer(self.unit.code, each.start, head))
            for member in each.members:
                yield from self._edits(member, each)
            if each.host_part and (each.is_host_function or each.kind == "name"):
                yield Edit(*each.host_part, ";")

    def _mentions(self, each: Declaration) -> set[str]:
        edges = [each.start, *(edge for edit in self._edits(each) for edge in edit[:2]), each.end]
        left = (self.plain[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
        words = set(_MENTION.findall(" ".join(left)))
        # Attributes such as __launch_bounds__ name constants too.
        for attribute in re.finditer(
            r"(?:__attribute__|alignas|_Pragma)\s*\(", self.unit.code[each.start : each.end]
        ):
            start = each.start + attribute.start()
            extent = re.compile(r"\s*").match(self.plain, start)
            words.update(WORD.findall(self.unit.code, start, extent.end() if extent else start))
        for pragma in re.findall(
            r"^\s*#\s*pragma\b(.*)", self.unit.text[each.start : each.end], re.MULTILINE
        ):
            words.update(WORD.findall(pragma))
        return words - {"", "operator"}

    def text(self, wanted: str) -> str:
        """The unit with only what its device code, and the code in `wanted`, could name."""
        self.kept, self.words = set(), set()
        pending, fresh = list(self._roots), set(WORD.findall(wanted))
        while pending or fresh:
            self.words |= fresh
            pending += (each for word in fresh for each in self._named.get(word, ()))
            fresh = set()
            if pending and (each := pending.pop()) not in self.kept:
                self.kept.add(each)
                fresh = self._mentions(each) - self.words
        pieces, position, text = [], 0, self.unit.text
        for each in self.declarations:
            for start, end, new in self._edits(each) if each in self.kept else [Edit(each.start, each.end)]:
                emptied = _LASTING.sub(lambda line: line[1] or blank(line[0]), text[start:end])
                pieces += [text[position:start], new, emptied]
                position = end
        return "".join([*pieces, text[position:]])

    def _can_give_up(self, each: Declaration, outer: Declaration, message: str) -> bool:
        if each.is_host_function:
            return not each.is_virtual and "referenced but not defined" not in message
        if each is not outer:
            return each.is_host_variable
        if each.kind == "directive":
            return "namespace name" in message
        if each.kind == "assertion":
            return "static assertion failed" not in message
        if each.is_specialisation:
            # Nothing can use a specialisation of a template that does not exist.
            return bool(_NO_TEMPLATE.search(message)) and not self._has_primary(each)
        return each.kind == "name" and each not in self._roots

    def give_up(self, errors: Iterable[tuple[Place, str, str]]) -> bool:
        """Drops any host code that these errors lie in. Each has a place, a message and its whole text."""
        by_file = defaultdict(list)
        for outer in self.kept:
            for each in outer.family():
                first, last = self.lines(each)
                by_file[first.file].append((first.line, last, each, outer))
        blamed: dict[Declaration, str] = {}
        for place, message, text in errors:
            found = [
                each
                for first, last, each, outer in by_file[place.file]
                if first <= place.line <= last
                and each not in self.failed
                and self._can_give_up(each, outer, message)
            ]
            # A class is spared if the fault is in one of its host functions or variables.
            for each in [each for each in found if each.is_host_function or each.is_host_variable] or found:
                blamed[each] = f"{blamed.get(each, '')}{text}"
        self.failed |= blamed
        return bool(blamed)

    def reached(self) -> Iterator[Declaration]:
        """Those that device code could name, and their members, in order."""
        return (each for outer in self.declarations if outer in self.kept for each in outer.family())

    def skipped(self) -> list[Declaration]:
        """The host functions and variables, and whatever else had to be given up."""
        return [
            each
            for each in self.declarations
            if each.is_host_variable or (each.is_host_function and each.host_part) or each in self.failed
        ]
