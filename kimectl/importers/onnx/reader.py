"""Walks an ONNX graph, translating each node that the outputs need, and noting each that it cannot."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import onnx_ir as ir

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath
from kimectl.base.sizes import Shape, Size
from kimectl.base.text import printable
from kimectl.checkpoints.onnx.record import OnnxWeights
from kimectl.checkpoints.onnx.uses import Use, aliases_of, scope_of
from kimectl.importers.onnx import axes, reference
from kimectl.importers.onnx.call import Call, Lacking, Result, Tensors
from kimectl.importers.onnx.ops import TRANSLATIONS
from kimectl.importers.traced import views
from kimectl.importers.traced.graph import Traced, Unsupported, UnsupportedModel, Value
from kimectl.importers.traced.known import folded
from kimectl.importers.traced.names import identifier
from kimectl.importers.traced.writer import Imported, import_model
from kimectl.spec.model import Spec
from kimectl.tensorio.mapped import fetch
from kimectl.tensorio.onnx_file import dtype_of

OPSETS = range(1, 30)
MALFORMED = "its inputs or attributes do not fit the op"
_SKIPPED = "Nodes that need more of these results than is known were checked only for their op."


@dataclass(eq=False)
class _Graph(Traced):
    notes: list[str] = field(default_factory=list)  # they follow the list of refusals, if there is one

    def check(self) -> None:
        try:
            super().check()
        except UnsupportedModel as error:
            raise UnsupportedModel("\n".join([str(error), *dict.fromkeys(self.notes)])) from None


def read_onnx(
    model: StrPath,
    dims: Mapping[str, object] | None = None,
    warn: Callable[[str], None] = lambda message: None,
) -> Traced:
    """Refusals are left in the result for `write_spec` to raise with its own."""
    opened = OnnxWeights.open(model)
    names = axes.axis_names(opened.walk.inputs, dims or ())
    reader = _Reader(opened, dims, names)
    if reader.graph.refusals and (joined := axes.joined_by_place(names, dims or ())) != names:
        second = _Reader(opened, dims, joined)
        if not second.graph.refusals:
            pairs = {
                f"'{name}' equal to '{joined[at]}'": 0 for at, name in names.items() if name != joined[at]
            }
            warn(printable(f"{opened.file.path} needs {', '.join(pairs)}, so the plan has one dim for both"))
            return second.graph
    return reader.graph


def read_with_axes(model: OnnxWeights, dims: Mapping[str, object], names: Mapping[axes.Place, str]) -> Traced:
    """With these names for the dynamic axes, in place of the file's own."""
    return _Reader(model, dims, names).graph


def import_like(path: StrPath, spec: Spec) -> Imported:
    """With the dtype and the sizes of a spec that was written for this model."""
    model, shapes = OnnxWeights.open(path), {each.name: each.shape for each in spec.inputs}
    dims: dict[str, object] = {}
    for (value, axis), name in axes.axis_names(model.walk.inputs, spec.dims).items():
        shape = shapes.get(str(value.name)) or shapes.get(identifier(str(value.name)), ())
        for size in shape[axis : axis + 1]:
            dims[name] = spec.dims[size] if isinstance(size, str) else size
    return import_model(partial(read_onnx, model), dims, spec.dtype)


class _Reader:
    def __init__(
        self, model: OnnxWeights, dims: Mapping[str, object] | None, names: Mapping[axes.Place, str]
    ) -> None:
        self._model, self._file, graph = model, model.file, model.file.model.graph
        self.graph = _Graph(self._file.path.stem, str(self._file.path), dims)
        self._opset = graph.opset_imports.get("", graph.opset_imports.get("ai.onnx", OPSETS[-1]))
        if self._opset not in OPSETS:
            raise InputError(
                f"{self._file.path} has opset {self._opset}, and kimectl reads {OPSETS[0]} to {OPSETS[-1]}; "
                "export it again, or convert it with onnx.version_converter"
            )
        self._uses = {(use.node, use.index): use for use in model.walk.uses if use.node}
        self._returned = {use.aliases[0]: use for use in model.walk.uses if not use.node}
        self._results: dict[ir.Value, Result | None] = {}
        self._constants: dict[ir.Value, Value] = {}
        self._sizes = axes.declare_axes(names, self.graph.dims)
        self._note_formulas()
        for value in model.walk.inputs:
            self._results[value] = None
            with self.graph.at("input", f"'{value.name}'"):
                self._results[value] = self._input(value, names)
        self._read(graph)
        for value in graph.outputs:
            with suppress(Lacking), self.graph.at("output", f"'{value.name}'"):
                if not isinstance(result := self._result(value, self._returned.get(value)), Value):
                    raise Unsupported("a plan has no sequences")
                if 0 in result.shape:
                    raise Unsupported("a plan has no empty tensors")
                self.graph.output(str(value.name), result)

    def _note_formulas(self) -> None:
        for name, size in self._sizes.items():
            dims = [word for word in re.findall(r"\w+", name) if isinstance(self._sizes.get(word), str)]
            if dims and axes.is_formula(name) and isinstance(size, str):
                self.graph.notes.append(
                    f"An input's axis cannot be arithmetic, so '{printable(name)}' is a dim of its own; "
                    f"give {' and '.join(dims)} one size, with dims= or --set."
                )

    def _input(self, value: ir.Value, names: Mapping[axes.Place, str]) -> Value:
        if not isinstance(value.type, ir.TensorType):
            raise Unsupported("a plan's input is a tensor, and no sequence, map or optional")
        if isinstance(dtype := dtype_of(value.type.dtype), str):
            raise Unsupported(f"kimectl has no {dtype}")
        if value.shape is None:
            raise Unsupported("the model does not say how many axes it has")
        shape = [
            size if isinstance(size, int) and size >= 0 else self._sizes[names[value, axis]]
            for axis, size in enumerate(value.shape)
        ]
        if 0 in shape:
            raise Unsupported("a plan has no empty tensors")
        return self.graph.input(str(value.name), shape, dtype)

    def _result(self, value: ir.Value, use: Use | None) -> Result:
        if use:
            return self._stored(use)
        if (source := aliases_of(value)[-1]) not in self._results:
            raise Unsupported(f"it reads '{source.name}', which is no input, dense tensor or node's output")
        if (result := self._results[source]) is None:
            raise Lacking
        return result

    def _argument(self, node: ir.Node, index: int) -> Result:
        value = node.inputs[index]
        assert value is not None
        return self._result(value, self._uses.get((node, index)))

    def _stored(self, use: Use) -> Value:
        if isinstance(dtype := use.tensor.dtype, str):
            raise Unsupported(f"kimectl has no {dtype}")
        if name := self._model.names.get(use):
            tensor = name.tensor(use)
            weight = self.graph.weight(name.text, tensor.shape, dtype, tensor.load)
            return views.transpose(weight) if name.transposed else weight
        if use.source not in self._constants:
            self._constants[use.source] = self.graph.constant(fetch(use.tensor.load()), dtype)
        return self._constants[use.source]

    def _read(self, graph: ir.Graph) -> None:
        for index, node in enumerate(graph):
            if node not in self._model.walk.nodes:
                continue
            op, scope = ".".join(filter(None, map(str, (node.domain, node.op_type)))), scope_of(node)
            place = (
                f"node '{node.name}'" if node.name else f"node {index}, which gives '{node.outputs[0].name}'"
            )
            place += f" in {scope}" if scope and not str(node.name).startswith("/") else ""
            results: Sequence[Result | None] = ()
            try:
                with self.graph.at(op, place, scope or str(node.outputs[0].name)):
                    results = self._translated(node)
            except Lacking:
                self.graph.notes.append(_SKIPPED)
            results = results or self._stand_ins(node)
            self._results |= dict.fromkeys(node.outputs) | dict(zip(node.outputs, results, strict=False))

    def _translated(self, node: ir.Node) -> Sequence[Result | None]:
        call = Call(node, self._opset, self.graph, self._file, partial(self._argument, node))
        key = node.domain, node.op_type
        translation = self._branch if key == ("", "If") else TRANSLATIONS.get(key)
        if not translation:
            return self._folded(node)
        try:
            found = translation(call)
        except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise Unsupported(f"{MALFORMED} ({error})") from None
        call.check_all_read()
        results = [found] if isinstance(found, Value | Tensors) else list(found)
        for index in filter(call.wants, range(len(node.outputs))):
            if index >= len(results) or results[index] is None:
                raise Unsupported(f"its output {index} is not supported")
        return [folded(each) if isinstance(each, Value) else each for each in results]

    def _branch(self, call: Call) -> list[Result]:
        (condition,) = call.numbers(0, "its condition")
        call.ignore("then_branch", "else_branch")
        self._read(taken := call.subgraph("then_branch" if condition else "else_branch"))
        return [self._result(value, self._returned.get(value)) for value in taken.outputs]

    def _tensors(self, node: ir.Node) -> list[Value | None] | None:
        """Its inputs, if all are known."""
        try:
            found = [
                None if each is None else self._argument(node, at) for at, each in enumerate(node.inputs)
            ]
        except (Lacking, Unsupported):
            return None
        tensors = [each for each in found if not isinstance(each, Tensors)]
        return tensors if len(tensors) == len(found) else None

    def _folded(self, node: ir.Node) -> list[Value]:
        if node.op_type == "Constant":
            raise Unsupported("its value is text, or is sparse")
        arguments = self._tensors(node)
        if arguments is None or (arrays := reference.folded(node, self._opset, arguments)) is None:
            is_folded = not node.domain and node.op_type in reference.FOLDED
            raise Unsupported(
                "kimectl has this op only for small constants" if is_folded else "kimectl has no such op"
            )
        return [self.graph.constant(each) for each in arrays]

    def _stand_ins(self, node: ir.Node) -> list[Value | None]:
        """For a refused node's outputs, so that the nodes after it can be judged in full."""
        arguments = self._tensors(node)
        inferred = {} if arguments is None else reference.inferred(node, self._opset, arguments)
        types = (inferred.get(index) or self._declared(value) for index, value in enumerate(node.outputs))
        return [self.graph.unknown(*each) if each else None for each in types]

    def _declared(self, value: ir.Value) -> tuple[Shape, DType] | None:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            return None
        shape: list[Size] = []
        for size in value.shape:
            found = size if isinstance(size, int) else axes.worked_out(str(size.value), self._sizes)
            if found is None or (isinstance(found, int) and found < 1):
                return None
            shape.append(found)
        dtype = dtype_of(value.type.dtype)
        return None if isinstance(dtype, str) else (tuple(shape), dtype)
