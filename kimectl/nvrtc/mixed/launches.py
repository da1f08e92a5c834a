"""The instances of kernel templates that a file's host code names.

Constants, aliases and the arguments of host templates are substituted as text. The compiler then says whether
the result is constant, and whether each `if constexpr` around it holds.
"""

import bisect
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tree_sitter import Node

from kimectl.nvrtc.mixed.declarations import (
    Declaration,
    declarator_chain,
    has_word,
    parse,
    text_of,
    unwrapped,
)
from kimectl.nvrtc.mixed.unit import WORD, Place, Unit

MOST_INSTANCES = 1024
_MOST_CALLS, _LONGEST_ARGUMENT = 16 * MOST_INSTANCES, 4096
SAME_TYPE = "template <class T> using kimectl_type = T;"

_USE = re.compile(rf"'(?:\\.|[^'])*'|(?:::|\.|->)\s*\w+|\b({WORD.pattern})(\s*\.\.\.)?")
_CLASS_INSTANCE = re.compile(r"template\s+(?:class|struct)\s+(?:\w*::)*(\w+)\s*<")
_SCOPES = ("compound_statement", "for_statement", "for_range_loop", "lambda_expression", "if_statement")
_PARAMETERS = ("parameter_declaration", "optional_parameter_declaration", "variadic_parameter_declaration")
_CASTS = (
    r"\(([\w\s:<>,]+\*[\s*]*(?:const\s*)?)\)\s*[\w(&].*",
    r"\(([\w\s:]+)\)\s*[\w.]+",
    r"\w+_cast\s*<([^()]+)>\s*\(.*\)",
)
_TENSOR_DATA = re.compile(
    r".*(?:\.|->)\s*(?:template\s+)?(const_|mutable_)?data(?:_ptr)?\s*<([^<>]+)>\s*\(\s*\)"
)


class Local(NamedTuple):
    """What a name stands for, and its type, where those can be spelt outside its function."""

    value: str | None = None
    type: str | None = None


Scope = ChainMap[str, Local]
Guards = tuple[str | None, ...]


@dataclass(frozen=True)
class Launch:
    """`instance` is None if its arguments are not known. `guards` must hold for nvcc to make it."""

    place: Place
    written: str
    instance: str | None
    guards: tuple[str, ...]
    namespace: tuple[str, ...]


class _Parameter(NamedTuple):
    name: str
    is_type: bool
    type: str | None
    default: str | None
    is_pack: bool


class _Function(NamedTuple):
    """`patterns` are the types of its parameters, and `least` how many have no default."""

    node: Node
    parameters: list[_Parameter]
    patterns: list[str]
    least: int


def _substitute(text: str | None, scope: Scope) -> str | None:
    if text is None or any(use[1] in scope and scope[use[1]].value is None for use in _USE.finditer(text)):
        return None
    result = _USE.sub(lambda use: scope[use[1]].value or "" if use[1] in scope else use[0], text)
    return " ".join(result.split()) if len(result) <= _LONGEST_ARGUMENT else None


def _as_type(text: str | None) -> str | None:
    return text if text is None or re.fullmatch(r"[\w:]+", text) else f"::kimectl_type<{text}>"


def _as_value(text: str | None, kind: str | None) -> str | None:
    return text and (f"(({kind})({text}))" if kind and kind != "auto" else f"({text})")


def _type_of(node: Node, chain: list[Node]) -> str:
    """Of one variable in a declaration. An array counts as a pointer."""
    stars = sum(each.type.endswith(("pointer_declarator", "array_declarator")) for each in chain)
    qualifier = "const " if has_word(node, "const") else ""
    return qualifier + text_of(node.child_by_field_name("type")) + "*" * stars


def _listed(plain: str, start: int) -> tuple[list[tuple[int, int]], int]:
    """The items of the list that `<` or `(` opens at `start`, and its end."""
    items, opened, item = [], [plain[start]], start + 1
    for mark in re.compile(r"->|<<|<=|>=|[<>()\[\]{},;]").finditer(plain, item):
        token = mark[0]
        if token in ")]}":
            while len(opened) > 1 and opened[-1] == "<":
                opened.pop()
        if token in "<([{":
            opened.append(token)
        elif token in ")]}" or (token == ">" and opened[-1] == "<"):
            opened.pop()
        if not opened or (token == "," and len(opened) == 1):
            if plain[item : mark.start()].strip():
                items.append((item, mark.start()))
            item = mark.end()
        if not opened or (token == ";" and "{" not in opened):
            break
    return items, item


def _argument_type(text: str, scope: Scope) -> str | None:
    text = " ".join(text.split())
    if data := _TENSOR_DATA.fullmatch(text):
        return _substitute(f"{'const ' if data[1] == 'const_' else ''}{data[2]}*", scope)
    if cast := next(filter(None, (re.fullmatch(pattern, text) for pattern in _CASTS)), None):
        return _substitute(cast[1], scope)
    variable = re.fullmatch(r"(\w+)( ?\+[^?<>=&|]*)?", text)
    kind = scope[variable[1]].type if variable and variable[1] in scope else None
    return kind if kind and variable and (kind.endswith("*") or not variable[2]) else None


def _deduce(name: str, patterns: list[str], types: list[str | None]) -> str | None:
    """A type parameter, from the arguments for `T`, `T*` or `const T*`, if all of those agree."""
    found = set()
    for pattern, kind in zip(patterns, types, strict=False):
        wanted = re.fullmatch(rf"(const )?{name}(\**)", pattern)
        given = re.fullmatch(r"(const )?([^*&]+?) ?(\bconst ?)?((?:\* ?)*)(?:const)?", (kind or "").strip())
        if wanted and given and given[2] != "auto" and (extra := given[4].count("*") - len(wanted[2])) >= 0:
            is_const = (given[1] or given[3]) and given[4] and (extra or not wanted[1])
            found.add(f"{'const ' if is_const else ''}{given[2]}{'*' * extra}")
    return found.pop() if len(found) == 1 else None


def _template_parameter(node: Node) -> _Parameter:
    default = node.child_by_field_name("default_type") or node.child_by_field_name("default_value")
    is_type, is_pack = node.type not in _PARAMETERS, "variadic" in node.type
    chain = declarator_chain(node.child_by_field_name("declarator"))
    name = WORD.findall(text_of(node).partition("=")[0])[-1:] if is_type else [text_of(n) for n in chain[-1:]]
    kind = text_of(node.child_by_field_name("type")) if len(chain) == 1 else None
    return _Parameter("".join(name), is_type, kind, text_of(default) or None, is_pack)


class _Finder:
    def __init__(self, unit: Unit, plain: str, declarations: list[Declaration]) -> None:
        self.unit, self.plain = unit, plain
        self.launches: dict[Launch, None] = {}
        self.entered: set[Declaration] = set()
        self._calls: set[object] = set()
        self.function = cache(self._function)
        self.templates: dict[str, list[Declaration]] = defaultdict(list)
        self._specialisations: dict[str, list[Declaration]] = defaultdict(list)
        # `extern template` leaves their instances to another file.
        self._external: set[str] = set()
        for each in declarations:
            if each.kind == "function" and each.is_specialisation and not each.is_kernel:
                self._specialisations[min(each.names, default="")].append(each)
            elif each.kind == "function" and each.is_template and each.host_part and not each.owner:
                self.templates[min(each.names, default="")].append(each)
            elif each.kind == "instantiation" and plain[each.start : each.end].split()[0] == "extern":
                self._external.update(re.findall(r"(\w+)\s*[<(]", plain[each.start : each.end])[:1])
        self.kernels = {
            name for name, found in self.templates.items() if any(each.is_kernel for each in found)
        }
        words = {
            each: set(WORD.findall(plain, each.start, each.end))
            for outer in (declarations if self.kernels else ())
            for each in outer.family()
            if (each.kind == "function" and not each.on_device and each.host_part)
            or each.kind == "instantiation"
        }
        self.names = set(self.kernels)
        while more := {
            name
            for name, found in self.templates.items()
            if name not in self.names and any(words.get(each, set()) & self.names for each in found)
        }:
            self.names |= more
        self.launchers = {each for each in words if words[each] & self.names}

    def _function(self, each: Declaration) -> _Function:
        root = parse(self.plain[each.start : each.end])
        node, template = unwrapped(root.named_children[0])
        chain = declarator_chain(node.child_by_field_name("declarator"))
        lists = [found for link in chain if (found := link.child_by_field_name("parameters"))]
        declared = lists[-1].named_children if lists else []
        return _Function(
            root,
            [_template_parameter(child) for child in (template.named_children if template else ())],
            [
                _type_of(child, declarator_chain(child.child_by_field_name("declarator")))
                for child in declared
            ],
            sum(child.type == "parameter_declaration" and text_of(child) != "void" for child in declared),
        )

    def _arguments(
        self, callee: Declaration, given: list[str | None], types: list[str | None]
    ) -> list[str | None]:
        """The template's arguments, up to those that are left to their defaults."""
        function, arguments = self.function(callee), list(given)
        for parameter in function.parameters[len(given) :]:
            deduced = _deduce(parameter.name, function.patterns, types) if parameter.is_type else None
            is_deducible = any(parameter.name in WORD.findall(pattern) for pattern in function.patterns)
            if not deduced and not is_deducible and (parameter.default or parameter.is_pack):
                break
            arguments.append(deduced)
        return arguments

    def _bind(self, callee: Declaration, arguments: list[str | None]) -> dict[str, Local]:
        bound: Scope = ChainMap()
        for index, parameter in enumerate(self.function(callee).parameters):
            value = arguments[index] if index < len(arguments) else _substitute(parameter.default, bound)
            if parameter.is_pack:
                rest = arguments[index:]
                value = ", ".join(filter(None, rest)) if rest and all(rest) else None
            elif parameter.is_type:
                value = _as_type(value)
            else:
                value = _as_value(value, _substitute(parameter.type, bound))
            bound[parameter.name] = Local(value)
        return dict(bound)

    def _unspecialised(self, callee: Declaration, arguments: list[str | None]) -> Iterator[str | None]:
        """For each explicit specialisation, the condition that these are not its arguments."""
        name, function = min(callee.names), self.function(callee)
        for each in self._specialisations[name]:
            if each.arity != callee.arity:
                continue
            opening = re.compile(rf"\b{re.escape(name)}\s*<").search(self.plain, each.start, each.end)
            spans = _listed(self.plain, opening.end() - 1)[0] if opening else []
            if len(spans) != len(arguments) or not all(arguments) or not spans:
                yield None
                continue
            tests = (
                f"::kimectl_math::same<{ours}, {theirs}>::value"
                if parameter.is_type
                else f"({ours}) == ({theirs})"
                for parameter, ours, theirs in zip(
                    function.parameters,
                    arguments,
                    (" ".join(self.unit.code[a:b].split()) for a, b in spans),
                    strict=False,
                )
            )
            yield f"!({' && '.join(tests)})"

    def _follow(
        self,
        name: re.Match[str],
        caller: Declaration,
        scope: Scope,
        guards: Guards,
        path: tuple[Declaration, ...],
    ) -> None:
        """One mention of a kernel template, or of a host template that leads to one."""
        plain, code, end = self.plain, self.unit.code, name.end()
        spans: list[tuple[int, int]] = []
        if opening := re.compile(r"\s*<(?!<)").match(plain, end):
            spans, end = _listed(plain, opening.end() - 1)
        call = re.compile(r"\s*(<<<(?s:.*?)>>>)?\s*\(").match(plain, end)
        if not opening and not call:
            return
        given = [_substitute(code[a:b], scope) for a, b in spans]
        passed = [plain[a:b] for a, b in _listed(plain, call.end() - 1)[0]] if call else []
        if caller.kind == "instantiation":
            types: list[str | None] = [re.sub(r"(?<=[\s*&])\w+$", "", text.strip()) for text in passed]
        else:
            types = [_argument_type(text, scope) for text in passed]
        callees = [each for each in self.templates[name[0]] if each.is_kernel == (name[0] in self.kernels)]
        if len(callees) > 1 and call:
            callees = [
                each
                for each in callees
                if self.function(each).least <= len(passed) <= len(self.function(each).patterns)
            ]
        # The innermost namespace sees the names of both the caller and the callee.
        namespace = max((each.namespace for each in (caller, *path)), key=len)
        if name[0] not in self.kernels:
            if len(callees) == 1 and (caller.kind == "instantiation" or name[0] not in self._external):
                arguments = self._arguments(callees[0], given, types)
                bound = self._bind(callees[0], arguments)
                guards = (*guards, *self._unspecialised(callees[0], arguments))
                self.walk(callees[0], {} if callees[0] in path else bound, guards, path)
        elif caller.kind != "instantiation":
            qualifier = re.search(r"(?:\w+\s*::\s*)*$", plain[max(name.start() - 200, 0) : name.start()])
            arguments = self._arguments(callees[0], given, types) if len(callees) == 1 else given or [None]
            is_known = all(arguments) and all(guards)
            instance = f"{qualifier[0] if qualifier else ''}{name[0]}<{', '.join(filter(None, arguments))}>"
            place, written = self.unit.place(name.start()), " ".join(code[name.start() : end].split())
            known = tuple(filter(None, guards))
            self.launches[Launch(place, written, instance if is_known else None, known, namespace)] = None

    def _declare(self, node: Node, base: int, scope: Scope) -> None:
        def code(part: Node | None) -> str | None:
            return (
                _substitute(self.unit.code[base + part.start_byte : base + part.end_byte], scope)
                if part
                else None
            )

        if node.type == "alias_declaration":
            scope[text_of(node.child_by_field_name("name"))] = Local(
                _as_type(code(node.child_by_field_name("type")))
            )
        elif node.type in ("enumerator", "struct_specifier", "class_specifier", "enum_specifier"):
            if node.type == "enumerator" or node.child_by_field_name("body"):
                scope[text_of(node.child_by_field_name("name"))] = Local()
        elif node.type in ("declaration", "type_definition", "for_range_loop", *_PARAMETERS):
            for chain in map(declarator_chain, node.children_by_field_name("declarator")):
                kind, value = _substitute(_type_of(node, chain), scope), chain[0].child_by_field_name("value")
                if node.type == "type_definition":
                    is_plain = all(link.type == "pointer_declarator" for link in chain[:-1])
                    local = Local(_as_type(kind) if is_plain else None)
                elif value and kind and len(chain) == 2 and has_word(node, "const", "constexpr"):
                    is_list = (
                        value.type in ("initializer_list", "argument_list") and value.named_child_count == 1
                    )
                    spelling = code(value.named_children[0] if is_list else value)
                    local = Local(_as_value(spelling, kind.removeprefix("const ")), kind)
                else:
                    local = Local(None, kind)
                if value and kind and re.fullmatch(r"(const )?auto", kind):
                    local = local._replace(type=_argument_type(text_of(value), scope))
                scope[text_of(chain[-1])] = local

    def walk(
        self,
        each: Declaration,
        bound: dict[str, Local],
        guards: Guards = (),
        path: tuple[Declaration, ...] = (),
    ) -> None:
        """Follows the mentions in one function, given what is known of its template's arguments."""
        if len(self._calls) > _MOST_CALLS:
            bound, guards = {}, (None,)
        call = each, tuple(bound.items()), frozenset(guards)
        if call in self._calls or path.count(each) > 1:
            return
        self._calls.add(call)
        self.entered.add(each)
        start = each.host_part[0] if each.host_part else each.start
        found = {m.start(): m for m in WORD.finditer(self.plain, start, each.end) if m[0] in self.names}
        if each.kind == "instantiation":
            if self.plain[each.start : each.end].split()[0] != "extern":
                self._follow(found[min(found)], each, ChainMap(), (), (each,))
            return
        function, offsets = self.function(each), sorted(found)
        head = re.findall(r"\w+", self.plain[each.start : start]) if each.owner else []
        unknown = dict.fromkeys([*head, *(parameter.name for parameter in function.parameters)], Local())
        pending: list[tuple[Node, Scope, Guards]] = [(function.node, ChainMap({}, bound, unknown), guards)]
        while pending:
            node, scope, guards = pending.pop()
            first, last = each.start + node.start_byte, each.start + node.end_byte
            if node.type in _SCOPES:
                if bisect.bisect_left(offsets, first) == bisect.bisect_left(offsets, last):
                    continue
                scope = scope.new_child()
            if not node.child_count and first in found and found[first][0] not in scope:
                self._follow(found[first], each, scope, guards, (*path, each))
            if not (node.parent and node.parent.type == "template_parameter_list" and first < start):
                self._declare(node, each.start, scope)
            branches = self._branches(node, each.start, scope)
            pending += (
                (child, scope, (*guards, *branches.get(child.id, ()))) for child in reversed(node.children)
            )

    def instantiate_class(self, instantiation: Declaration, declarations: list[Declaration]) -> None:
        """`template class A<...>;` makes all of A's members."""
        named = _CLASS_INSTANCE.match(self.plain, instantiation.start)
        if not named:
            return
        spans, _ = _listed(self.plain, named.end() - 1)
        arguments: list[str | None] = [" ".join(self.unit.code[a:b].split()) for a, b in spans]
        classes = [each for each in declarations if named[1] in each.names and each.members]
        if len(classes) != 1:
            return
        unknown = {name: Local() for member in classes[0].members for name in member.names}
        outside = [each for each in declarations if each.owner == named[1]]
        for each in (*classes[0].members, *outside):
            lists = len(re.findall(r"\btemplate\s*<", self.plain[each.start : (each.host_part or (0, 0))[0]]))
            if each in self.launchers and lists == (each in outside):
                self.walk(each, unknown | self._bind(each if each in outside else classes[0], arguments))

    def _branches(self, node: Node, base: int, scope: Scope) -> dict[int, Guards]:
        """The condition of each branch of an `if constexpr`."""
        condition = node.child_by_field_name("condition") if node.type == "if_statement" else None
        if not condition or not has_word(node, "constexpr"):
            return {}
        holds = _substitute(self.unit.code[base + condition.start_byte : base + condition.end_byte], scope)
        conditions = {"consequence": holds, "alternative": holds and f"!{holds}"}
        branches = ((node.child_by_field_name(name), guard) for name, guard in conditions.items())
        return {branch.id: (guard,) for branch, guard in branches if branch}


def _functions(declarations: list[Declaration], plain: str) -> Iterator[tuple[Declaration, dict[str, Local]]]:
    """Each declaration, with the names that its class gives it, whose values are not followed."""
    for outer in declarations:
        head = plain[outer.start : outer.members[0].start] if outer.members else ""
        names = {
            *WORD.findall(head),
            *(name for each in outer.family() for name in each.names if outer.members),
        }
        yield from ((each, dict.fromkeys(sorted(names), Local())) for each in outer.family())


def find_launches(unit: Unit, plain: str, declarations: list[Declaration]) -> list[Launch]:
    finder = _Finder(unit, plain, declarations)
    launchers = [pair for pair in _functions(declarations, plain) if pair[0] in finder.launchers]
    for each in declarations:
        if each.kind == "instantiation":
            finder.instantiate_class(each, declarations)
    for each, unknown in launchers:
        if not each.is_template and each not in finder.entered:
            finder.walk(each, unknown)
    for each, unknown in launchers:
        if each not in finder.entered and unit.place(each.start).file == unit.main:
            finder.walk(each, unknown)
    return list(finder.launches)
