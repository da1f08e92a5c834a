"""What a kernel's PTX declares of its parameters and of its launch."""

import re
from dataclasses import dataclass
from typing import Literal

from kimectl.nvrtc.model import Function
from kimectl.nvrtc.resources import bare_code

Kind = Literal["integer", "float", "pointer", "untyped"]
Triple = tuple[int, int, int]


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
