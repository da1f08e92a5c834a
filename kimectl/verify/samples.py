"""Seeded random inputs, weights and state that keep a spec's values finite and near 1."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import Size, combine, evaluate, resolve
from kimectl.base.tensors import Tensor, Weight
from kimectl.ir import ops
from kimectl.ir.evaluation import round_to
from kimectl.ir.node import Node
from kimectl.ir.node import tensor as leaf
from kimectl.ir.ops.sequences import typical_sequences
from kimectl.spec import limits
from kimectl.spec.model import Spec
from kimectl.verify.paging import PARTS, Paging, Part


@dataclass(frozen=True)
class Distribution:
    """`shift + scale * z` for normal z, or with `folded` for its magnitude.

    The others are of settings, and of integers that must fit what they index. They are drawn on the host.
    """

    shift: float = 0.0
    scale: float = 1.0
    folded: bool = False
    routed: Size | None = None  # the ends of groups, to which that many rows are sent uniformly at random
    packed: Size | None = None  # the ends of sequences of unequal lengths, which fill that many rows
    below: Size | None = None  # uniform from 0; with `packed`, a bound on the lengths
    absent: bool = False  # with `below`, half are -1
    paged: tuple[Paging, Part] | None = None
    listed: tuple[float, ...] = ()  # the first entries; the rest are as the very first

    @property
    def on_host(self) -> bool:
        return (self.routed, self.packed, self.below, self.paged, self.listed) != (None, None, None, None, ())


_POSITIONS = 4096
_NEAR_ONE = Distribution(0.5, 0.5, folded=True)
# The temperature, top_k, top_p and seed of `sample`. Only a few rows draw, since the reference sorts them.
_SAMPLING = (
    Distribution(listed=(0, 0.7, 1, 0.6, 1.3, 1)),
    Distribution(listed=(0, 50, 0, 0, 5, 1)),
    Distribution(listed=(1, 0.9, 1, 0.95, 1, 0.5)),
    Distribution(below=100),
)


def _source(node: Node) -> str:
    """The name of the tensor whose values `node` has, if there is one."""
    return _source(node.args[0]) if node.op is ops.CAST or isinstance(node.op, ops.View) else node.name


def _signed_names(node: Node) -> set[str]:
    """The tensors whose signs can reach `node`."""
    if node.op is ops.TENSOR:
        return {node.name}
    return set() if node.op.never_negative else set().union(*map(_signed_names, node.args))


def _product(
    node: Node, beside: list[Node], types: Mapping[str, DType], depth: float
) -> dict[str, Distribution]:
    """For the given tensors among a product's factors, and among the scales that multiply it."""
    x, *ws = map(_source, ops.factors(node))
    beside = [*beside, *node.args[2:]] if node.op is ops.SCALED_LINEAR else beside
    scales = [name for name in map(_source, beside) if name in types and types[name].is_float]
    if node.args[0].dtype.bytes > 1 or not scales:
        shrunk = [w for w in ws if w in types] or ([x] if node.op is ops.MATMUL else [])
        return {
            name: Distribution(scale=depth**-0.5) for name in shrunk if name in types and types[name].is_float
        }
    # Factors of one byte fill much of their range, and the scales bring the result back.
    found = {
        name: Distribution(scale=min(64, types[name].largest / 4), folded=types[name] is DType.U8)
        for name in (x, *ws)
        if name in types and types[name].bytes == 1
    }
    first, second = (found.get(name, Distribution()) for name in (x, ws[0]))
    gain = first.scale * second.scale * (depth if first.folded and second.folded else depth**0.5)
    each = gain ** (-1 / len(scales))
    return found | dict.fromkeys(scales, Distribution(0.6 * each, 0.5 * each, folded=True))


def _nodes(node: Node) -> Iterator[Node]:
    for each in node.walk():
        yield each
        if each.reference:
            yield from _nodes(each.reference)


def _through_views(spec: Spec) -> Iterator[Node]:
    """Each line's value, reading through the lines that only rename or view another tensor."""
    views: dict[Node, Node] = {}
    for line in spec.graph.definitions:
        yield (value := line.value.substitute(views))
        if _source(value) and value.depth < 8:
            views[leaf(line.output)] = value


def _ids(node: Node) -> tuple[Node, Size]:
    """A lookup's ids or positions, and what they must stay below."""
    if node.op is ops.EMBEDDING:
        return node.args[0], node.args[1].shape[0]
    return node.args[1], node.args[0].shape[node.axes[0]] if node.op is ops.GATHER else _POSITIONS


def _indices(spec: Spec, nodes: list[Node], types: Mapping[str, DType]) -> dict[str, Distribution]:
    """For the given integers that are ids, positions or the ends of sequences."""
    lines, found = {line.name: line.value for line in spec.graph.definitions}, dict[str, Distribution]()

    def given(node: Node) -> set[str]:
        pending, seen = [node], set[Node]()
        while pending:
            if (each := pending.pop()) not in seen and not each.op.counts:
                seen.add(each)
                pending += [lines[each.name]] if each.name in lines else each.op.values(each)
        return {each.name for each in seen if each.name in types and not each.dtype.is_float}

    def bound(name: str, most: Size, packed: Size | None = None) -> None:
        most = combine("min", most, found.get(name, Distribution()).below or int(types[name].largest) + 1)
        found[name] = Distribution(packed=packed, below=most)

    for node in nodes:
        if node.call:
            for place, below in node.call.bounds:
                for name in given(node.args[place]):
                    bound(name, below)
        elif node.op in (ops.EMBEDDING, ops.GATHER, ops.ROPE):
            ids, most = _ids(node)
            for name in given(ids):
                # Arithmetic on ids, such as an offset, is left room.
                bound(name, most if _source(ids) == name else combine("cdiv", most, 2))
        elif isinstance(node.op, ops.Pooling) and (name := _source(node.args[1])) in types:
            bound(name, limits.SIZE, node.args[0].shape[0])
        elif node.op is ops.ATTENTION:
            operands = ops.attention_operands(node)
            longest = operands["bias"].shape[-1] if "bias" in operands and "ends" in operands else limits.SIZE
            for ends, rows in ("ends", "q"), ("key_ends", "k"):
                if ends in operands and (name := _source(operands[ends])) in types:
                    bound(name, longest, operands[rows].shape[0])
    unguarded = {_source(_ids(node)[0]) for node in nodes if node.op in (ops.EMBEDDING, ops.GATHER)}
    for node in nodes:
        if node.op is ops.LESS and node.args[1].op is ops.NUMBER and node.args[1].value == 0:
            if (name := _source(node.args[0])) in found.keys() - unguarded:
                found[name] = replace(found[name], absent=True)
        elif node.op is ops.SAMPLE:
            for setting, distribution in zip(node.args[1:], _SAMPLING, strict=True):
                found |= {each.buffer: distribution for each in setting.operands if len(each.shape) < 2}
    return found | _paged(nodes)


def _paged(nodes: list[Node]) -> dict[str, Distribution]:
    appends = [(_source(node.args[-3]), node) for node in nodes if node.op is ops.APPEND]
    steps: dict[str, Paging] = {}
    for ends, node in appends:
        steps[ends] = Paging.of(node).beside(steps.get(ends) or Paging.of(node))
    return {
        _source(argument): Distribution(paged=(steps[ends], part))
        for ends, node in appends
        for argument, part in zip(node.args[-3:], PARTS, strict=True)
    }


def distributions(spec: Spec) -> dict[str, Distribution]:
    given: tuple[Tensor | Weight, ...] = (*spec.inputs, *spec.weights, *spec.state)
    types = {tensor.name: tensor.dtype for tensor in given}
    largest = {name: sizes[-1] for name, sizes in spec.dims.items()}
    nodes = [node for value in _through_views(spec) for node in _nodes(value)]
    # A lone factor near zero, such as alpha, would hide the errors of what it multiplies.
    found = {each.name: _NEAR_ONE if set(each.shape) <= {1} else Distribution() for each in given}
    beside: dict[Node, list[Node]] = {}
    for node in nodes:
        for position, usual in node.op.usual.items() if isinstance(node.op, ops.Elementwise) else ():
            found[_source(node.args[position])] = Distribution(*usual)
        for factor in (chain := ops.multiplicands(node)):
            if isinstance(factor.op, ops.Product):
                beside.setdefault(factor, chain)  # parents come first, so this is the longest chain
    for node in nodes:
        if isinstance(node.op, ops.Elementwise) and node.op.positive is not None:
            found |= dict.fromkeys(_signed_names(node.args[node.op.positive]), _NEAR_ONE)
        if node.op in (ops.PROD, ops.ACROSS[ops.PROD]):  # many factors must neither vanish nor overflow
            found[_source(node.args[0])] = Distribution(1, 1 / 64)
    for name, dtype in types.items():
        if not dtype.is_float:
            found[name] = Distribution(scale=8, folded=dtype is DType.U8)
        if dtype is DType.BOOL:
            found[name] = Distribution(below=4)  # mostly true, as a mask is
    found |= _indices(spec, nodes, types)
    for node, chain in beside.items():
        assert isinstance(node.op, ops.Product)
        for name, distribution in _product(node, chain, types, node.op.fan_in(node, largest)).items():
            # A factor of something that must be positive stays so.
            keeps_sign = found[name] == _NEAR_ONE and not distribution.folded
            found[name] = Distribution(0, distribution.scale, True) if keeps_sign else distribution
        if isinstance(node.op, ops.Grouped):
            ends, rows = _source(node.args[-1]), node.shape[0]
            fixed = any(weight.name == ends for weight in spec.weights)
            found[ends] = Distribution(routed=evaluate(rows, largest) if fixed else rows)
    return {name: found[name] for name in types}


def tensor_seed(name: str, seed: int) -> int:
    return zlib.crc32(name.encode()) << 32 | seed & 0xFFFFFFFF


def random_array(
    tensor: Tensor | Weight, distribution: Distribution, dims: Mapping[str, int], seed: int = 0
) -> Array:
    random, shape = np.random.default_rng(tensor_seed(tensor.name, seed)), resolve(tensor.shape, dims)
    if distribution.paged:
        paging, part = distribution.paged
        return round_to(paging.array(part, shape, dims, tensor_seed(tensor.name, seed)), tensor.dtype)
    if listed := distribution.listed:
        entries = (listed + listed[:1] * math.prod(shape))[: math.prod(shape)]
        return round_to(np.reshape(entries, shape), tensor.dtype)
    if distribution.routed is not None:
        counts = random.multinomial(evaluate(distribution.routed, dims), np.full(shape, 1 / shape[0]))
        return round_to(counts.cumsum(), tensor.dtype)
    if distribution.below is not None:
        below = evaluate(distribution.below, dims)
        if distribution.packed is None:
            drawn = random.integers(max(below, 1), size=shape)
            absent = distribution.absent and random.random(shape) < 0.5
            return round_to(np.where(absent, -1, drawn), tensor.dtype)
        rows, places = evaluate(distribution.packed, dims), math.prod(shape)
        shares = random.uniform(0.5, 1.5, places) * (
            np.arange(places) < evaluate(typical_sequences(rows, places), {})
        )
        lengths = np.diff(np.rint(rows * shares.cumsum() / (shares.sum() or 1)), prepend=0)
        return round_to(lengths.clip(0, below).cumsum().reshape(shape), tensor.dtype)
    normal = random.standard_normal(shape, np.float32)
    return round_to(
        distribution.shift + distribution.scale * (np.abs(normal) if distribution.folded else normal),
        tensor.dtype,
    )
