"""An FX graph of ATen ops, node by node. Each node needs its example value, in `meta["val"]`.

For a graph that is no exported program, as a `torch.compile` backend is given:

- `decompositions()` is the table to trace it with, which keeps whole every op that has a translation;
- `refusals(module)` says which nodes a spec cannot do, and why;
- a `Reader` translates a graph that has none of those into a `Traced`, for `write_spec`.
"""

import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePath
from typing import Any

import torch

from kimectl.base.dtypes import DType
from kimectl.base.sizes import evaluate, format_shape, format_size, names_in
from kimectl.importers.exported import aten_images, aten_maths, aten_views
from kimectl.importers.exported.table import HANDLERS, Call
from kimectl.importers.exported.tensors import Symbols, dtype_of, host_array
from kimectl.importers.traced import integers, maths, views
from kimectl.importers.traced.graph import Traced, Unsupported, Value
from kimectl.importers.traced.lines import Lines

__all__ = ["Reader", "aten_images", "aten_maths", "decompositions", "op_name", "place_of", "refusals"]

_ALIASING = (*aten_views.SAME.split(), *aten_views.DROPOUTS.split())
# Where a refused op only stays in PyTorch, a product with any factor from 2^16 up is taken for a hash's.
_LARGEST_ID = 2.0**37
# Python's arithmetic on sizes, where it gives a float.
_ON_FLOATS = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
    operator.pow: "pow",
    operator.neg: "neg",
    math.sqrt: "sqrt",
    torch.sym_sqrt: "sqrt",
}


class _Lost(Exception):
    """An argument was refused, and nothing is known of it."""


def _schema(node: Any) -> Any:
    return getattr(node.target, "_schema", None) if node.op == "call_function" else None


def _table_name(target: Any) -> str:
    """`add` for `aten::add_.Tensor`. Empty for what is not ATen's."""
    space, _, name = str(getattr(getattr(target, "_schema", None), "name", "")).partition("::")
    return (name if name.endswith("__") else name.removesuffix("_")) if space == "aten" else ""


def op_name(node: Any) -> str:
    if schema := _schema(node):
        return str(schema.name).replace("::", ".")
    return str(getattr(node.target, "__name__", node.target))


def _module_path(node: Any) -> str:
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    # Dynamo spells a path as Python would reach it: L['self']._modules['layers'][0].
    path = re.sub(r"^[LG]\['(args'\]\[\d+|.*?')\]", "", str(stack[-1][0])) if stack else ""
    return ".".join(part for part in re.findall(r"[\w-]+", path) if part != "_modules")


def place_of(node: Any) -> str:
    """Its line in the model's source, and its module."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [(file, line) for file, line in frames if "torch" not in PurePath(file).parts] or frames
    path = _module_path(node)
    if not own:
        return f"the module {path}" if path else "an unknown line"
    return f"{PurePath(own[-1][0]).name}:{own[-1][1]}" + (f" ({path})" if path else "")


def _place(node: Any) -> str:
    """No other node of its graph has the same."""
    return f"{node.name} in {place_of(node)}"


def _written(node: Any) -> list[Any]:
    """The nodes whose tensors it overwrites."""
    if not (schema := _schema(node)):
        return []
    given = dict(zip((each.name for each in schema.arguments), node.args, strict=False)) | node.kwargs
    names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    return [given[name] for name in names if isinstance(given.get(name), torch.fx.Node)]


def shared_writes(graph: Any) -> list[Any]:
    """The in-place ops whose effect reaches past their own result: to a view, an input or a buffer."""
    place = {node: index for index, node in enumerate(graph.nodes)}
    owner: dict[Any, Any] = {}  # the node that made each one's memory
    last_read: dict[Any, int] = {}  # of any tensor so far in that memory
    found = []
    for node in graph.nodes:
        for memory in (owner[each] for each in _written(node)):
            if memory.op != "call_function" or not _schema(memory) or last_read[memory] > place[node]:
                found.append(node)
        schema, first = _schema(node), next(iter(node.all_input_nodes), None)
        is_view = schema and (any(each.alias_info for each in schema.returns) or _is_same(node))
        owner[node] = owner[first] if first and (is_view or node.target is operator.getitem) else node
        reads = (
            place[user] for user in node.users if not op_name(user).startswith(("aten._assert", "aten.sym_"))
        )
        last_read[owner[node]] = max([last_read.get(owner[node], 0), *reads])
    return found


def _is_same(node: Any) -> bool:
    """Whether it may return its argument, though its schema does not say so."""
    name = _table_name(node.target)
    return name in _ALIASING and not name.endswith(("clone", "_copy"))


def _needed(graph: Any) -> set[Any]:
    needed: set[Any] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or node in needed:
            needed.add(node)
            if not isinstance(node.meta.get("val"), torch.SymInt | int):  # which says all by itself
                needed.update(node.all_input_nodes)
    return needed


class Reader:
    """Translates graphs into `traced`. `results` has what each node gave, and `refused` why not."""

    def __init__(self, traced: Traced) -> None:
        self.traced, self.symbols = traced, Symbols(traced)
        self.results: dict[Any, Any] = {}
        self.refused: dict[Any, str] = {}

    def input(self, name: str, example: Any, ranges: Any = None) -> Any:
        """For a placeholder. Only a tensor becomes an input."""
        if not isinstance(example, torch.Tensor):
            return _Lost if isinstance(example, torch.SymFloat | torch.SymBool) else example
        for axis, size in enumerate(example.shape):
            self.symbols.declare(size, name, axis, ranges)
        with self.traced.at("input", name):
            shape = self.symbols.shape(example)
            for size in shape:
                if isinstance(size, tuple):
                    raise Unsupported(
                        f"an axis of an input is one dim, not {format_size(size)}; give "
                        f"{' and '.join(sorted(names_in(size)))} one size, with dims= or --set"
                    )
            if 0 in shape:
                return self.traced.full(shape, 0, dtype_of(example.dtype))
            return self.traced.input(name, shape, dtype_of(example.dtype))
        return self._unknown(example)

    def weight(self, name: str, tensor: Any) -> Any:
        """A dtype that kimectl lacks is refused only where the tensor is read."""
        load = cache(partial(host_array, tensor, name))  # a tensor on a GPU is copied once, if it is wanted
        try:
            return self.traced.weight(name, tuple(tensor.shape), dtype_of(tensor.dtype), load)
        except Unsupported as error:
            return error

    def constant(self, name: str, tensor: Any) -> Any:
        outer = self.traced.origin
        self.traced.origin = replace(outer, name=name.rpartition(".")[2])
        try:
            return self.traced.constant(host_array(tensor, name).copy())
        except Unsupported as error:
            return error
        finally:
            self.traced.origin = outer

    def run(self, module: Any, arguments: Sequence[Any]) -> list[Any]:
        """The graph's outputs, given what each placeholder is. One that was refused is None."""
        graph, given = module.graph, iter(arguments)
        needed, hazards = _needed(graph), shared_writes(graph)
        for node in graph.nodes:
            if node.op == "placeholder":
                self.results[node] = next(given)
            elif node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                self.results[node] = self.constant(node.target, held) if torch.is_tensor(held) else held
            elif node.op != "output" and (node in needed or node in hazards):
                self._translate(node, node in hazards)
        (returned,) = next(iter(reversed(graph.nodes))).args
        return [
            self._returned(each) for each in (returned if isinstance(returned, list | tuple) else [returned])
        ]

    def _returned(self, node: Any) -> Any:
        with self.traced.at("output", str(node)):
            try:
                return self._argument(node)
            except _Lost:
                if not self.traced.refusals:
                    raise Unsupported("it is a number that is known only in a call") from None
        return None

    def _translate(self, node: Any, is_hazard: bool) -> None:
        example, before = node.meta.get("val"), len(self.traced.refusals)
        self.results[node] = _Lost
        with self.traced.at(op_name(node), _place(node), _module_path(node) or _table_name(node.target)):
            if is_hazard:
                raise Unsupported("it overwrites an input, a buffer, or memory that another tensor shares")
            try:
                self.results[node] = self._result(node, example)
            except _Lost:
                if not self.traced.refusals:
                    raise Unsupported("it reads a number that is known only in a call") from None
                self.refused[node] = "an argument was refused"
        if len(self.traced.refusals) > before:
            self.refused[node] = self.traced.refusals[before].why
        if self.results[node] is _Lost:
            self.results[node] = self._unknown(example)

    def _unknown(self, example: Any) -> Any:
        if isinstance(example, list | tuple):
            return [self._unknown(each) for each in example]
        try:
            if isinstance(example, torch.Tensor):
                return self.traced.unknown(self.symbols.shape(example), dtype_of(example.dtype))
        except Unsupported:
            pass
        return _Lost

    def _argument(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [self._argument(each) for each in given]
        found = self.results[given] if isinstance(given, torch.fx.Node) else given
        if found is _Lost:
            raise _Lost
        if isinstance(found, Unsupported):
            raise Unsupported(str(found))
        if isinstance(found, complex):
            raise Unsupported("kimectl has no complex numbers")
        return self.symbols.size(found) if isinstance(found, torch.SymInt) else found

    def _result(self, node: Any, example: Any) -> Any:
        if isinstance(example, bool | float):
            return example
        if isinstance(example, torch.SymInt | int):
            return self.symbols.size(example)
        args = self._argument(node.args)
        if node.target is operator.getitem:
            if args[1] >= len(args[0]) or args[0][args[1]] is None:
                raise Unsupported(f"a spec does not compute result {args[1]} of {op_name(node.args[0])}")
            return self._argument(args[0][args[1]])
        if isinstance(example, torch.SymFloat):
            return self._float(node.target, args)
        match op_name(node):
            case "wrap_with_set_grad_enabled":
                return self.run(args[1], args[2:])
            case "wrap_with_autocast" if not args[2]:
                return self.run(args[4], args[5:])
            case "cond":
                return self._either(args[0], self.run(args[1], args[3]), self.run(args[2], args[3]))
        if (name := _table_name(node.target)) not in HANDLERS:
            raise Unsupported("a spec has no such op")
        if example is None:
            raise Unsupported("its node has no example of its result")
        keywords = {key: self._argument(each) for key, each in node.kwargs.items()}
        call = Call(
            self.traced,
            _schema(node).overload_name,
            dict(_bound(node, args, keywords)),
            example,
            self.symbols,
        )
        result = HANDLERS[name](call)
        if isinstance(result, Value) and not isinstance(example, list | tuple):
            return self._fitted(result, example)
        results = [result] if isinstance(result, Value) else result
        return [each and self._fitted(each, like) for each, like in zip(results, example, strict=False)]

    def _float(self, target: Any, args: list[Any]) -> Value:
        numbers = [each if isinstance(each, Value) else self.traced.number(each, DType.F32) for each in args]
        if target is torch.sym_float:
            return numbers[0]
        if target not in _ON_FLOATS:
            raise Unsupported("it gives a number that is known only in a call")
        return maths.elementwise(_ON_FLOATS[target], *numbers)

    def _either(self, condition: Any, first: list[Any], second: list[Any]) -> list[Value]:
        """Both sides of a `torch.cond` run."""
        if None in (*first, *second):
            raise _Lost
        pairs = list(zip(first, second, strict=True))
        is_tensors = all(isinstance(each, Value) for each in (condition, *first, *second))
        if not is_tensors or any(a.shape != b.shape for a, b in pairs):
            raise Unsupported("its condition must be a tensor, and its sides must give tensors of one shape")
        return [maths.where(views.reshape(condition, []), a, b) for a, b in pairs]

    def _fitted(self, result: Value, example: Any) -> Value:
        """In PyTorch's dtype, and checked against its shape, which may be spelt in another way."""
        shape, dims = self.symbols.shape(example), self.traced.dims
        if not shape and set(result.shape) == {1}:
            result = views.reshape(result, [])
        if result.shape != shape and any(
            [evaluate(size, sizes) for size in result.shape] != [evaluate(size, sizes) for size in shape]
            for sizes in (dims.largest, {name: max(most - 1, 1) for name, most in dims.largest.items()})
        ):
            raise Unsupported(f"it gives {format_shape(shape)}, but {format_shape(result.shape)} in a spec")
        return maths.cast(result, dtype_of(example.dtype))


def _bound(node: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for index, parameter in enumerate(node.target._schema.arguments):
        if parameter.is_out:
            raise Unsupported("a spec has no out=")
        given = args[index] if index < len(args) else keywords.get(parameter.name, parameter.default_value)
        yield parameter.name, given


def decompositions() -> dict[Any, Any]:
    """PyTorch's usual table, less the ops that have a translation."""
    table = torch.export.default_decompositions()
    for op in [op for op in table.keys() if _table_name(op) in HANDLERS]:  # noqa: SIM118
        table.pop(op)
    return dict(table.materialize())


def refusals(module: Any, dims: Mapping[str, object] | None = None) -> dict[Any, str]:
    """The nodes that a spec cannot do, each with the reason. Nodes that no output needs are not judged.

    An op with several results is refused together with all that pick from it.
    """
    reader = Reader(traced := Traced("graph", given=dims))
    given = [node for node in module.graph.nodes if node.op == "placeholder"]
    reader.run(module, [reader.input(node.name, node.meta.get("val")) for node in given])
    results = {
        f"line_{index}": each for index, each in enumerate(reader.results.values()) if isinstance(each, Value)
    }
    inputs = {f"input_{index}": each for index, each in enumerate(traced.inputs.values())}
    Lines(traced, inputs, {name: each for name, each in results.items() if 0 not in each.shape}, None)
    by_place = {each.place: each.why for each in traced.refusals}
    found = {
        node: by_place[_place(node)] for node in reader.results if _place(node) in by_place
    } | reader.refused
    huge = integers.huge_values(list(results.values()), _LARGEST_ID)
    found = {
        node: integers.TOO_LARGE
        for node, each in reader.results.items()
        if isinstance(each, Value) and each in huge
    } | found
    for node in [node for node in found if node.target is operator.getitem]:
        found.setdefault(node.args[0], found[node])
    picks = {
        user: why for node, why in found.items() for user in node.users if user.target is operator.getitem
    }
    return {node: why for node, why in (picks | found).items() if node.graph is module.graph}
