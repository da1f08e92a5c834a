"""Each kernel's name, signature and resources, read from its PTX and from ptxas's log."""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Mapping

from kimectl.compiler.model import Function

_COMMENT_OR_STRING = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?((?:\.pragma\s*;|[^{;])*)\{")
_INTEGER = r"0[xX][0-9a-fA-F]+|\d+"


def _demangle(symbol: str) -> str:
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


def read_functions(ptx: str, log: str, instances: Mapping[str, str]) -> tuple[Function, ...]:
    """`instances` gives, by symbol, the names of template instances as they were asked for."""
    entries = _ENTRY.findall(_COMMENT_OR_STRING.sub(" ", ptx))
    signatures = {symbol: _demangle(symbol) for symbol, _, _ in entries}
    uses = Counter(map(_without_parameters, signatures.values()))
    # A kernel's report runs up to the next kernel's, and takes in the functions that it calls.
    reports = dict(part.split("'", 1) for part in log.split("Compiling entry function '")[1:])
    functions = []
    for symbol, parameters, directives in entries:
        name, report = _without_parameters(signatures[symbol]), reports[symbol]
        bounds = re.search(r"\.(?:maxntid|reqntid)([^.]*)", directives)
        stacks = re.findall(r"(\d+) bytes (?:stack frame|cumulative stack size)", report)
        functions.append(
            Function(
                name=instances.get(symbol, name if uses[name] == 1 else signatures[symbol]),
                symbol=symbol,
                registers=_count(r"Used (\d+) registers", report),
                spill_bytes=_count(r"(\d+) bytes spill", report),
                stack_bytes=max(map(int, stacks), default=0),
                shared_bytes=_count(r"(\d+) bytes smem", report),
                parameter_bytes=tuple(
                    _parameter_bytes(part) for part in parameters.split(",") if part.strip()
                ),
                max_threads=math.prod(_integers(bounds[1])) if bounds else None,
            )
        )
    return tuple(functions)
