"""The declarations in a user's preprocessed code, read with tree-sitter's CUDA grammar.

Each is parsed alone and with its braces emptied, so code that the grammar misreads cannot affect its
neighbours.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

from kimectl.nvrtc.mixed.unit import LITERAL, WORD, blank

Kind = Literal["function", "variable", "name", "directive", "assertion", "instantiation", "unknown"]
Span = tuple[int, int]

_CUDA = Language(tree_sitter_cuda.language())
_DEPTH = 12
PARENTHESES = r"\((?:[^()]|" * _DEPTH + "(?!)" + r")*\)" * _DEPTH
_DECORATION = re.compile(
    rf"\b(?:__attribute__|__declspec|alignas|_Pragma)\s*{PARENTHESES}|\[\[[^\[\]]*\]\]"
    r"|\b(?:__inline__|__restrict__|__restrict)\b|\b(?:public|protected|private)\s*:(?!:)"
)
_SPACED_LAUNCH = re.compile(r"<<\s*<([^;]*?)>>\s*>(?=\s*\()")
_SPACE = re.compile(r"__attribute__\(\((global|device|host|constant|shared|managed)\)\)")
_SCOPE = re.compile(r'\s*(?:((?:inline\s+)?namespace\b[\w\s:]*)|extern\s*"[^"]*"\s*)')
_CLASS_HEAD = re.compile(r"\b(?:struct|class|union|enum)\b[^()]*$")
_NEXT = re.compile(r"\s*(catch\b|::|.|$)", re.DOTALL)
_CLASSES = ("struct_specifier", "class_specifier", "union_specifier")
_WRAPPERS = ("template_declaration", "linkage_specification", "friend_declaration")
_NAMES = ("identifier", "field_identifier", "type_identifier", "namespace_identifier", "primitive_type")


@dataclass(eq=False)
class Declaration:
    """`name` covers types, aliases and constants, and `variable` the rest of the data.

    `namespace` holds the heads of the enclosing ones. `owner` is the `A` of `A::f`. `host_part` is a
    function's body with its initialisers, or the variables that follow a type's definition.
    """

    start: int
    end: int
    namespace: tuple[str, ...]
    spaces: set[str]
    kind: Kind = "unknown"
    names: set[str] = field(default_factory=set)
    owner: str | None = None
    is_template: bool = False
    is_specialisation: bool = False
    is_constexpr: bool = False
    is_data: bool = False
    is_virtual: bool = False
    arity: int = 0
    host_part: Span | None = None
    members: list["Declaration"] = field(default_factory=list)

    @property
    def on_device(self) -> bool:
        return bool(self.spaces - {"host"})

    @property
    def is_kernel(self) -> bool:
        return "global" in self.spaces

    @property
    def is_host_function(self) -> bool:
        return self.kind == "function" and not self.on_device and not self.is_constexpr

    @property
    def is_host_variable(self) -> bool:
        return self.kind == "variable" and not self.on_device

    def family(self) -> Iterator["Declaration"]:
        """It, and its members at any depth."""
        yield self
        for member in self.members:
            yield from member.family()


def parse(text: str) -> Node:
    return Parser(_CUDA).parse(text.encode("latin-1")).root_node


def text_of(node: Node | None) -> str:
    return node.text.decode("latin-1") if node and node.text else ""


def plain_code(code: str) -> str:
    """At the same offsets, without attributes and the insides of literals."""

    def emptied(literal: re.Match[str]) -> str:
        text = literal[0]
        if text[0].isdigit():
            return text.replace("'", "0")
        return "0".ljust(len(text)) if text[0] == "'" else '""'.ljust(len(text))

    code = _DECORATION.sub(lambda found: blank(found[0]), re.sub(LITERAL, emptied, code))
    return _SPACED_LAUNCH.sub(_joined_launch, code)


def _joined_launch(launch: re.Match[str]) -> str:
    opening = "<<<".ljust(launch.start(1) - launch.start())
    return f"{opening}{launch[1]}>>>".ljust(len(launch[0]))


def declarator_chain(node: Node | None) -> list[Node]:
    """From a declarator in to the name that it declares."""
    chain = []
    while node:
        chain.append(node)
        if node.type in ("reference_declarator", "parenthesized_declarator", "variadic_declarator"):
            node = node.named_children[-1] if node.named_children else None
        else:
            node = None if node.type == "operator_cast" else node.child_by_field_name("declarator")
    return chain


def unwrapped(node: Node) -> tuple[Node, Node | None]:
    """What a template, a friend or an `extern "C"` declares, and the innermost template's parameters."""
    parameters = None
    while node.type in _WRAPPERS and node.named_children:
        parameters = node.child_by_field_name("parameters") or parameters
        node = node.named_children[-1]
    return node, parameters


def has_word(node: Node, *words: str) -> bool:
    return any(text_of(child) in words for child in node.children if child.child_count <= 1)


def _add_name(declaration: Declaration, node: Node | None) -> None:
    while node and node.type not in _NAMES:
        if node.type.startswith("operator"):
            declaration.names.add("operator")
            return
        if node.type == "qualified_identifier":
            scope = WORD.search(text_of(node.child_by_field_name("scope")))
            declaration.owner = scope[0] if scope else None
        declaration.is_specialisation |= node.type.startswith("template_")
        node = node.child_by_field_name("name") or next(reversed(node.named_children), None)
    if node and (name := text_of(node)):
        declaration.names.add(name)


def _derivation(chain: list[Node]) -> Node | None:
    """What the declared thing is first of all, ignoring arrays: a function, a pointer or a reference."""
    kinds = ("function_declarator", "pointer_declarator", "reference_declarator")
    return next((node for node in reversed(chain) if node.type in kinds), None)


def _is_constant(node: Node, chain: list[Node]) -> bool:
    has_value = chain[0].type == "init_declarator" or node.child_by_field_name("default_value")
    derived = _derivation(chain)
    qualified = derived if derived and derived.type == "pointer_declarator" else node
    return has_word(node, "constexpr") or bool(has_value and has_word(qualified, "const"))


def _is_garbled(found: Declaration, node: Node) -> bool:
    """Whether its type and name do not parse, as after a misspelt `__global__` or an undefined macro."""
    if not node.child_by_field_name("type"):
        return not found.owner and not found.is_constexpr
    stray = [child for child in node.children if child.is_error]
    names = [declarator_chain(each)[-1] for each in node.children_by_field_name("declarator")]
    return bool(stray) or any(name.has_error and "<" not in text_of(name) for name in names)


class _Reader:
    def __init__(self, code: str, plain: str) -> None:
        self.code, self.plain = code, plain
        self.closing: dict[int, int] = {}
        opened = []
        for brace in re.finditer(r"[{}]", plain):
            if brace[0] == "{":
                opened.append(brace.start())
            elif opened:
                self.closing[opened.pop()] = brace.start()

    def read(
        self, start: int, end: int, namespace: tuple[str, ...], within: str = ""
    ) -> Iterator[Declaration]:
        """`within` names the class whose body this is."""
        while opening := re.compile(r"[^\s;]").search(self.code, start, end):
            start = opening.start()
            if skipped := re.compile(rf"_Pragma\s*{PARENTHESES}|(?:public|protected|private)\s*:").match(
                self.code, start
            ):
                start = skipped.end()
                continue
            scope = _SCOPE.match(self.plain, start, end)
            if scope and (closing := self.closing.get(scope.end())):
                inner = (*namespace, " ".join(scope[1].split())) if scope[1] else namespace
                yield from self.read(scope.end() + 1, closing, inner)
                start = closing + 1
                continue
            stop, braces = self._extent(start, end)
            yield self._describe(start, stop, braces, namespace, within)
            start = stop

    def _extent(self, start: int, end: int) -> tuple[int, list[Span]]:
        """Where a declaration ends, and the insides of its outermost braces."""
        braces: list[Span] = []
        position, depth, head = start, 0, start
        while mark := re.compile(r"[;{()]").search(self.plain, position, end):
            position = mark.end()
            depth += {"(": 1, ")": -1}.get(mark[0], 0)
            if mark[0] == ";":
                return position, braces
            if mark[0] == "{":
                if (closing := self.closing.get(mark.start())) is None:
                    break
                braces.append((position, closing))
                following = _NEXT.match(self.plain, closing + 1, end)
                assert following
                goes_on = following[1] == "catch" or not re.fullmatch(r"[\w~]?|::", following[1])
                if not (depth or goes_on or _CLASS_HEAD.search(self.plain, head, mark.start())):
                    return closing + 1, braces
                position = head = closing + 1
        return end, braces

    def _hollow(self, text: str, start: int, end: int, braces: list[Span]) -> str:
        edges = [start, *(edge for span in braces for edge in span), end]
        pieces = pairwise(edges)
        return "".join(" " * (b - a) if index % 2 else text[a:b] for index, (a, b) in enumerate(pieces))

    def _describe(
        self, start: int, end: int, braces: list[Span], namespace: tuple[str, ...], within: str
    ) -> Declaration:
        spaces = set(_SPACE.findall(self._hollow(self.code, start, end, braces)))
        found, text = Declaration(start, end, namespace, spaces), self._hollow(self.plain, start, end, braces)
        if re.match(r"\s*(?:extern\s+)?template\b\s*[^\s<]", text):
            found.kind = "instantiation"
            return found
        prefix = "struct S{" if within else ""
        root = parse(f"{prefix}{text}}};" if within else text)
        nodes = root.named_children
        if within and nodes and (body := nodes[0].child_by_field_name("body")):
            nodes = body.named_children
        if nodes:
            node, parameters = unwrapped(nodes[0])
            found.is_template = bool(parameters and parameters.named_children)
            found.is_specialisation = bool(parameters) and not found.is_template
            self._classify(found, node, start - len(prefix), within)
            if not within and found.kind in ("function", "variable") and _is_garbled(found, node):
                found.kind = "unknown"
                return found
        if found.kind == "unknown" and braces and (call := re.search(r"(\w+)\s*\([^{]*\{\s*\}\s*$", text)):
            # The grammar lacks a few forms of a function's head.
            found.kind, found.names = "function", {call[1]}
            found.is_constexpr, found.host_part = "constexpr" in text, (braces[-1][0] - 1, end)
        if found.kind == "function" and not found.host_part and re.search(r"\{\s*\}\s*;$", text):
            # Before a semicolon, the grammar takes an empty body for an initialiser.
            found.host_part = braces[-1][0] - 1, end
        if found.kind == "function" and not found.is_host_function and not found.is_kernel and root.has_error:
            # An overload must not be lost because its name was misread.
            found.names.update(re.findall(r"\boperator\b|\w+(?=\s*[(<])", text))
        return found

    def _classify(self, found: Declaration, node: Node, base: int, within: str) -> None:
        """`base` is the offset of the parsed text."""
        chains = [declarator_chain(each) for each in node.children_by_field_name("declarator")]
        chains = [chain for chain in chains if not chain[-1].is_missing]
        derived = _derivation(chains[0]) if chains else None
        if node.type == "static_assert_declaration":
            found.kind = "assertion"
        elif node.type == "using_declaration" and has_word(node, "namespace"):
            found.kind = "directive"
        elif node.type == "using_declaration":
            found.kind = "name"
            _add_name(found, node.named_children[-1])
            found.owner = None
        elif node.type in ("alias_declaration", "namespace_alias_definition", "concept_definition"):
            found.kind = "name"
            _add_name(found, node.child_by_field_name("name"))
        elif node.type in (*_CLASSES, "enum_specifier"):
            self._add_type(found, node, base)
        elif node.type == "type_definition":
            self._add_type(found, node.child_by_field_name("type"), base, declares=False)
            for chain in chains:
                _add_name(found, chain[-1])
        elif chains and (
            node.type == "function_definition"
            or (derived and derived.type == "function_declarator")
            or chains[0][-1].type == "operator_cast"
        ):
            self._add_function(found, node, chains, base)
        elif node.type in ("declaration", "field_declaration"):
            self._add_data(found, node, chains, base, within)

    def _add_type(self, found: Declaration, node: Node | None, base: int, *, declares: bool = True) -> None:
        found.kind = "name"
        body = node.child_by_field_name("body") if node else None
        if node and (body or declares):
            _add_name(found, node.child_by_field_name("name"))
        if node and body:
            start, end = base + body.start_byte + 1, base + body.end_byte - 1
            if node.type in _CLASSES:
                found.members = list(self.read(start, end, found.namespace, min(found.names, default="S")))
            elif not has_word(node, "class", "struct"):
                found.names.update(re.findall(r"(?:^|,)\s*(\w+)\s*(?=[=,]|$)", self.plain[start:end]))

    def _add_function(self, found: Declaration, node: Node, chains: list[list[Node]], base: int) -> None:
        found.kind = "function"
        for chain in chains:
            _add_name(found, chain[-1])
        parts = {child.type: child for child in node.children}
        is_implicit = bool(re.search(r"=\s*(?:default|delete)\s*;\s*$", text_of(node)))
        is_guide = not node.child_by_field_name("type") and "->" in text_of(chains[0][0])
        found.is_constexpr = is_implicit or is_guide or has_word(node, "constexpr", "consteval")
        found.is_virtual = has_word(node, "virtual")
        derived = _derivation(chains[0])
        parameters = derived.child_by_field_name("parameters") if derived else None
        found.arity = len(parameters.named_children) if parameters else 0
        for name in ("try_statement", "field_initializer_list", "compound_statement"):
            if name in parts:
                found.host_part = base + parts[name].start_byte, found.end
                break

    def _add_data(
        self, found: Declaration, node: Node, chains: list[list[Node]], base: int, within: str
    ) -> None:
        kind = node.child_by_field_name("type")
        is_field = within and not has_word(node, "static")
        is_variable = not is_field and not all(_is_constant(node, chain) for chain in chains)
        self._add_type(found, kind, base, declares=not chains)
        if is_variable and not found.on_device and kind and found.names:
            found.host_part = base + kind.end_byte, found.end
            return
        found.kind, found.is_data = "variable" if is_variable else "name", bool(chains)
        for chain in chains:
            _add_name(found, chain[-1])


def read_declarations(code: str, plain: str) -> list[Declaration]:
    """Those at namespace scope, in order. `plain` is the `plain_code` of `code`."""
    declarations = list(_Reader(code, plain).read(0, len(code), ()))
    # A definition need not repeat the execution space of its prototype.
    spaces = {
        (
            frozenset(each.names),
            each.arity,
            None if each is outer else min(outer.names, default=""),
        ): each.spaces
        for outer in declarations
        for each in outer.family()
        if each.kind == "function" and each.on_device and not each.host_part
    }
    data = {name for each in declarations if each.is_data for name in each.names}
    for each in declarations:
        if each.is_host_function and not each.host_part and not each.is_template:
            # `int a(b);` is a prototype only if b is a type.
            first = re.compile(r"[^(]*\(\s*(\w+)\s*[,)*]").match(plain, each.start, each.end)
            each.kind = "variable" if first and first[1] in data else each.kind
        if each.kind == "function" and each.owner and not each.spaces:
            each.spaces = spaces.get((frozenset(each.names), each.arity, each.owner), set())
    return declarations
