"""The dims that the dynamic axes of an ONNX model's inputs become."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from kimectl.base.sizes import Size, combine
from kimectl.importers.traced.dims import Dims
from kimectl.importers.traced.names import identifier

# What exporters call an axis that the model's author did not name.
_ANONYMOUS = re.compile(r"|\?|None|-1|unk__\d+|.*_dynamic_axes_\d+|.*DynamicDimension\.\d+", re.DOTALL)
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}
_MOST_CHARACTERS = 200

Place = tuple[ir.Value, int]  # an input, and one of its axes


def axis_names(inputs: Sequence[ir.Value], given: Collection[str]) -> dict[Place, str]:
    """Anonymous axes in the same place are one dim, but for those that the user has chosen by their input."""
    names, chosen = {}, {identifier(name) for name in given}
    for value in inputs:
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, int) and size >= 0:
                continue
            name = "" if isinstance(size, int) else str(size.value or "")
            if _ANONYMOUS.fullmatch(name) and identifier(name) not in chosen:
                own = identifier(f"{value.name}_{axis}")
                name = own if own in chosen else f"axis{axis}" if axis else "batch"
            names[value, axis] = name
    return names


def joined_by_place(names: Mapping[Place, str], given: Collection[str]) -> dict[Place, str]:
    """With one name for the axes in each place. Some exporters name apart those that must be equal."""
    firsts, chosen = dict[int, str](), {identifier(name) for name in given}
    for (_, axis), name in sorted(names.items(), key=lambda item: identifier(item[1]) not in chosen):
        firsts.setdefault(axis, name)
    return {
        place: name if identifier(name) in chosen or is_formula(name) else firsts[place[1]]
        for place, name in names.items()
    }


def is_formula(name: str) -> bool:
    return bool(re.search(r"[+*]| - |//", name))


def declare_axes(names: Mapping[Place, str], dims: Dims) -> dict[str, Size]:
    """An axis such as `past + 1` is a dim of its own, unless all the dims in it are fixed."""
    sizes: dict[str, Size] = {}
    for (_, axis), name in sorted(names.items(), key=lambda item: is_formula(item[1])):
        size = worked_out(name, sizes)
        sizes[name] = size if isinstance(size, int) and size > 0 else dims.declare(name, axis)
    return sizes


def worked_out(name: str, sizes: Mapping[str, Size]) -> Size | None:
    """The size of an axis whose name is that of a dim, or is arithmetic on such."""

    def size(node: ast.expr) -> Size:
        if isinstance(node, ast.Constant) and type(node.value) is int:
            return node.value
        if isinstance(node, ast.BinOp):
            left, right = size(node.left), size(node.right)
            if right != 0:
                return combine(_OPERATORS[type(node.op)], left, right)
        if isinstance(node, ast.Name):
            return sizes[node.id]
        raise ValueError

    if name in sizes or not re.fullmatch(rf"[\w +*/()-]{{1,{_MOST_CHARACTERS}}}", name, re.ASCII):
        return sizes.get(name)
    try:
        return size(ast.parse(name.strip(), mode="eval").body)
    except (SyntaxError, ValueError, KeyError):
        return None
