"""Each kernel's name, parameters, launch bounds and resources, read from its PTX and from ptxas's log."""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kimectl.base.targets import Target
from kimectl.nvrtc.limits import RESERVED_SHARED_BYTES
from kimectl.nvrtc.model import Function

_COMMENT_OR_STRING = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?((?:\.pragma\s*;|[^{;])*)\{")
_INTEGER = r"0[xX][0-9a-fA-F]+|\d+"

Kind = Literal["integer", "float", "pointer", "untyped"]
Triple = tuple[int, int, int]


def bare_code(ptx: str) -> str:
    """Without its comments and strings."""
    return _COMMENT_OR_STRING.sub(" ", ptx)


def demangled(symbol: str) -> str:
    """The signature, such as `void scale<float>(float*)`. An `extern "C"` symbol is its own."""
    if not symbol.startswith("_Z"):
        return symbol
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    address = demangle(symbol.encode(), None, None, None)
    if not address:
        return symbol
    signature = ctypes.string_at(address).decode()
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return signature.replace("(anonymous namespace)::", "").removeprefix("void ")


def _without_parameters(signature: str) -> str:
    depth = 0
    for position in reversed(range(len(signature))):
        depth += {")": 1, "(": -1}.get(signature[position], 0)
        if depth == 0:
            return signature[:position] if signature.endswith(")") else signature
    return signature


def parameter_types(symbol: str) -> list[str]:
    """Such as `float const*`. A symbol that is not mangled has none."""
    signature = demangled(symbol)
    types, depth = [""], 0
    for letter in signature[len(_without_parameters(signature)) + 1 : -1]:
        depth += (letter in "<([") - (letter in ">)]")
        if letter == "," and not depth:
            types.append("")
        else:
            types[-1] += letter
    return [each.strip() for each in types if each]


def _integers(text: str) -> list[int]:
    return [
        int(word, 16 if "x" in word.lower() else 8 if word[0] == "0" else 10)
        for word in re.findall(_INTEGER, text)
    ]


def _parameter_bytes(declaration: str) -> int:
    scalar = re.search(r"\.[busf](\d+)\b", declaration)
    # Texture, sampler and surface references have no width, and are passed as 64-bit handles.
    width = int(scalar[1]) // 8 if scalar else 8
    return width * math.prod(_integers(declaration.partition("[")[2]))


def _count(pattern: str, text: str) -> int:
    return sum(map(int, re.findall(pattern, text)))


def _with_callees(ptx: str, log: str) -> tuple[dict[str, int], dict[str, int]]:
    """By function, what it and all that it calls spill; and if it recurses, one frame of each of those."""
    reports = re.findall(r"Function properties for (\S+)\n(.*)", log)
    spills, frames = (
        {symbol: _count(rf"(\d+) bytes {kind}", line) for symbol, line in reports}
        for kind in ("spill", "stack frame")
    )
    if not any((*spills.values(), *frames.values())):
        return {}, {}
    bodies = (re.findall(r"[\w$%]+", body) for body in re.split(r"\.(?:entry|func)\b", ptx)[1:])
    mentions = ([word for word in words if word in spills] for words in bodies)
    calls: dict[str, set[str]] = {symbol: set() for symbol in spills}
    for caller, *callees in filter(None, mentions):
        calls[caller].update(callees)
    for callee in spills:
        for reached in calls.values():
            if callee in reached:
                reached |= calls[callee]
    recursive = [symbol for symbol, reached in calls.items() if any(each in calls[each] for each in reached)]
    return (
        {symbol: sum(spills[each] for each in {symbol, *reached}) for symbol, reached in calls.items()},
        {symbol: sum(frames[each] for each in {symbol, *calls[symbol]}) for symbol in recursive},
    )


def _usage(symbol: str, log: str, target: Target) -> tuple[int, int, int]:
    """Registers, stack and shared memory. The linker's figures, where it ran, take in called functions."""
    linked = re.search(rf"Function properties for '{re.escape(symbol)}':\n(.*)", log)
    if linked:
        report, stack = linked[1], _count(r"(\d+) stack", linked[1])
    else:
        report = log.partition(f"Compiling entry function '{symbol}'")[2].partition("Compile time")[0]
        stack = max(map(int, re.findall(r"(\d+) bytes (?:stack frame|cumulative)", report)), default=0)
    # On sm_90 alone, the linker counts the driver's own part of shared memory.
    reserved = RESERVED_SHARED_BYTES if linked and target.capability == (9, 0) else 0
    shared = max(_count(r"(\d+) bytes smem", report) - reserved, 0)
    return _count(r"[Uu]sed (\d+) registers", report), stack, shared


def read_functions(ptx: str, log: str, target: Target, instances: Mapping[str, str]) -> tuple[Function, ...]:
    """`instances` gives, by symbol, the names of template instances as they were asked for."""
    code = bare_code(ptx)
    entries = _ENTRY.findall(code)
    spills, frames = _with_callees(code, log)
    signatures = {symbol: demangled(symbol) for symbol, _, _ in entries}
    uses = Counter(map(_without_parameters, signatures.values()))
    functions = []
    for symbol, parameters, directives in entries:
        name = _without_parameters(signatures[symbol])
        registers, stack, shared = _usage(symbol, log, target)
        bounds = re.search(r"\.(?:maxntid|reqntid)([^.]*)", directives)
        functions.append(
            Function(
                name=instances.get(symbol, name if uses[name] == 1 else signatures[symbol]),
                symbol=symbol,
                registers=registers,
                spill_bytes=spills.get(symbol, 0),
                stack_bytes=max(stack, frames.get(symbol, 0)),  # ptxas gives no total where calls recurse
                shared_bytes=shared,
                parameter_bytes=tuple(
                    _parameter_bytes(part) for part in parameters.split(",") if part.strip()
                ),
                max_threads=math.prod(_integers(bounds[1])) if bounds else None,
            )
        )
    return tuple(functions)


@dataclass(frozen=True)
class Parameter:
    """PTX keeps no sign, and often shows a pointer as a 64-bit integer. Structs and halves are untyped."""

    kind: Kind
    bytes: int

    def __str__(self) -> str:
        if self.kind == "untyped":
            return f"{self.bytes} untyped bytes"
        return "a pointer" if self.kind == "pointer" else f"a {8 * self.bytes}-bit {self.kind}"

    def takes(self, kind: Kind) -> bool:
        """Whether a value of this kind and of the right size means the same to kernel and caller."""
        return "untyped" in (kind, self.kind) or (kind == "float") == (self.kind == "float")


@dataclass(frozen=True)
class Signature:
    """`block` and `cluster` are those that the kernel insists on, if any."""

    parameters: tuple[Parameter, ...]
    block: Triple | None
    cluster: Triple | None


def read_signature(ptx: str, function: Function) -> Signature:
    head = rf"\.entry\s+{re.escape(function.symbol)}(?![\w$])\s*(?:\(([^)]*)\))?((?:\.pragma\s*;|[^{{;])*)\{{"
    entry = re.search(head, bare_code(ptx))
    assert entry
    declarations = [part for part in (entry[1] or "").split(",") if part.strip()]
    return Signature(
        tuple(map(Parameter, map(_kind, declarations), function.parameter_bytes)),
        _directive("reqntid", entry[2]),
        _directive("reqnctapercluster", entry[2]),
    )


def _kind(declaration: str) -> Kind:
    if "[" in declaration or not (scalar := re.search(r"\.(ptr|[usf](?=\d))(?!.*\.ptr\b)", declaration)):
        return "untyped"
    return "pointer" if scalar[1] == "ptr" else "float" if scalar[1] == "f" else "integer"


def _directive(name: str, directives: str) -> Triple | None:
    if not (found := re.search(rf"\.{name}\b([^.]*)", directives)):
        return None
    words = re.findall(r"\w+", found[1])
    x, y, z, *_ = *(int(word.rstrip("U"), 8 if re.match(r"0\d", word) else 0) for word in words), 1, 1
    return x, y, z
