"""The NumPy reference: a graph's values in float64, rounded only where the graph says."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType, round_to_odd
from kimectl.base.errors import InputError
from kimectl.base.faults import Fault
from kimectl.base.sizes import resolve
from kimectl.ir import ops
from kimectl.ir.geometry import filter_places
from kimectl.ir.graph import Definition, Graph
from kimectl.ir.node import Node
from kimectl.ir.operand import Operand

Arrays = Mapping[str, Array]
# Changes a definition's value before it is rounded.
Disturb = Callable[[Definition, Array], Array]

_BLOCK_ELEMENTS = 1 << 22


def run_graph(graph: Graph, tensors: Arrays) -> dict[str, Array]:
    """The outputs in their own dtypes, for the inputs, weights and state in `tensors`.

    The state's arrays are updated in place. A call that fails has written nothing but new tokens to caches.
    """
    dims = {
        axis: extent
        for each in graph.inputs
        if each.buffer in tensors
        for axis, extent in zip(each.shape, tensors[each.buffer].shape, strict=False)
        if isinstance(axis, str)
    }
    results = run_definitions(graph.behind(graph.results), tensors, dims, in_place=True)
    last = graph.last_versions
    kept = {*graph.outputs, *last.values()}
    found = {name: value for name, value in results if name in kept}
    for state, version in last.items():
        if found[version] is not tensors[state]:
            np.copyto(tensors[state], found[version])
    return {name: found[name] for name in graph.outputs}


def run_definitions(
    definitions: Iterable[Definition],
    tensors: Arrays,
    dims: Mapping[str, int] | None,
    disturb: Disturb | None = None,
    in_place: bool = False,
) -> Iterator[tuple[str, Array]]:
    """Each buffer that they write, with its value. Only live values are kept, so memory stays level.

    An append copies its cache, so that no array changes. With `in_place` it writes into the cache's own.
    """
    values = dict(tensors)
    for definition, spent in releasing(definitions, values):
        for output, node in zip(definition.outputs, definition.values, strict=True):
            if node.op is ops.APPEND:
                cache, *others = (_stored(argument, values, dims) for argument in node.args)
                is_free = in_place and node.args[0].name in spent
                values[output.buffer] = node.op.reference(node, cache if is_free else cache.copy(), *others)
                yield output.buffer, values[output.buffer]
                continue
            value = evaluate(node, values, dims)
            if dims is not None:  # a matmul's operand may be stored once for each matrix of the batch
                value = np.broadcast_to(value, resolve(output.shape, dims))
            values[output.buffer] = round_to(disturb(definition, value) if disturb else value, output.dtype)
            yield output.buffer, values[output.buffer]


def releasing(
    definitions: Iterable[Definition], values: dict[str, Any]
) -> Iterator[tuple[Definition, list[str]]]:
    """Each definition, with the values that it is the last to read. Those leave `values` after its turn."""
    definitions = list(definitions)
    last_reader = {name: definition for definition in definitions for name in definition.reads}
    for definition in definitions:
        spent = [name for name in definition.reads if last_reader[name] is definition]
        yield definition, spent
        for name in spent:
            del values[name]


def evaluate(node: Node, tensors: Arrays, dims: Mapping[str, int] | None = None) -> Array:
    """`node` in float64. Only casts and the outputs of users' kernels are rounded. Only views need `dims`."""
    return np.asarray(_check_exact(_stored(node, tensors, dims)), np.float64)


def _stored(node: Node, tensors: Arrays, dims: Mapping[str, int] | None) -> Array:
    """In its stored type where it has one, so that a product can widen it piece by piece."""

    def stored(node: Node) -> Array:
        if node.op is ops.TENSOR:
            if node.name not in tensors:
                raise InputError(f"the tensor '{node.name}' has no value")
            return _view(node.operand, np.asarray(tensors[node.name]), dims)
        if node.op is ops.NUMBER:
            return np.asarray(node.value)
        if node.call or node.op is ops.CAST:
            return round_to(_check_exact(stored(node.reference or node.args[0])), node.dtype)
        arguments = [stored(argument) for argument in node.args]
        if isinstance(node.op, ops.Function | ops.Pooling):
            for argument in arguments[: len(node.op.values(node))]:
                _check_exact(argument)
        if isinstance(node.op, ops.FreeView) or node.op in (ops.ARANGE, ops.PYTHON):
            node = ops.at_sizes(node, dims or {})
        return node.op.reference(node, *arguments)

    with np.errstate(all="ignore"):
        return stored(node)


def _check_exact(values: Array) -> Array:
    most = int(DType.I64.largest)
    if values.dtype == np.int64 and (large := values[(values > most) | (values < -most)]).size:
        raise InputError(Fault.INEXACT_INTEGER.message(int(large.flat[0]), most))
    return values


def _view(operand: Operand, buffer: Array, dims: Mapping[str, int] | None) -> Array:
    """A weight is given as it was declared, and any other buffer as its definition wrote it."""
    if dims is None or (operand.role == "state" and not all(isinstance(each, int) for each in operand.shape)):
        return buffer
    shape = resolve(operand.shape, dims)
    if operand.layout in ("strips", "view"):
        offset, *steps = resolve((operand.offset, *operand.strides, 1), dims)
        start = np.ascontiguousarray(buffer).reshape(-1)[offset:]
        strides = [step * buffer.itemsize for step in steps[: len(shape)]]
        return np.lib.stride_tricks.as_strided(start, shape, strides, writeable=False)
    if operand.layout == "filter" and operand.role != "weight":
        rows = buffer.swapaxes(0, 1).reshape(shape[0], -1)
        return np.asarray(rows[:, filter_places(shape, None, rows.shape[1])])
    return buffer.reshape(shape)


def round_to(values: Array, dtype: DType) -> Array:
    """Rounded once, to nearest even. FP8 and integers saturate, and NaN becomes the integer 0."""
    flat = values.reshape(-1)
    result = np.empty(flat.shape, dtype.numpy)
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _BLOCK_ELEMENTS):
            block = slice(start, start + _BLOCK_ELEMENTS)
            result[block] = _prepare(flat[block].astype(np.float64), dtype)
    return result.reshape(values.shape)


def _prepare(values: Array, dtype: DType) -> Array:
    """Values that NumPy's own conversion to `dtype` takes to the right result."""
    if dtype is DType.BOOL:
        return np.asarray(values != 0)
    if not dtype.is_float:
        least = -dtype.largest if dtype is DType.I64 else np.iinfo(dtype.numpy).min
        return np.asarray(np.rint(np.nan_to_num(values).clip(least, dtype.largest)))
    if dtype.is_fp8:
        return round_to_odd(values.clip(-dtype.largest, dtype.largest))
    return round_to_odd(values) if dtype is DType.BF16 else values
