"""Seeded random inputs and weights that keep a spec's values finite and near 1."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import evaluate, resolve
from kimectl.base.tensors import Tensor, Weight
from kimectl.ops.node import CHANNELS_LAST, GROUPED, TENSOR, TRANSPOSE, Node
from kimectl.ops.rounding import round_to
from kimectl.ops.table import CONVOLUTIONS, OPS
from kimectl.spec.model import Spec

# The argument of each op that must be positive, or at least far from zero.
_POSITIVE = {"sqrt": 0, "div": 1, "batch_norm": 2}
_NEVER_NEGATIVE = ("abs", "exp", "sigmoid", "softmax")


@dataclass(frozen=True)
class Distribution:
    """`shift + scale * z` for normal z, or with `folded` for its magnitude.

    With `routed`, the ends of groups instead, to which that many rows are sent uniformly at random.
    """

    shift: float = 0.0
    scale: float = 1.0
    folded: bool = False
    routed: int | str | None = None


_NEAR_ONE = Distribution(0.5, 0.5, folded=True)
# A batch norm's mean, gamma and beta, by position. With gamma below 1, residual blocks stay level.
_NORM = {1: Distribution(scale=0.25), 3: Distribution(0.8, 0.1), 4: Distribution(scale=0.25)}


def _fan_in(node: Node, largest: Mapping[str, int]) -> float:
    """How many products one result sums; for a weight gradient, how many each image adds."""
    first, second = (argument.shape for argument in node.args[:2])
    if node.window is None:
        return evaluate(first[-1], largest)
    if node.op.endswith("_wgrad"):
        return math.prod(resolve(second[1:-1], {}))
    if node.op.endswith("_dgrad"):
        taps = math.prod(node.window.taps) / math.prod(node.window.stride)
        return int(second[0]) // node.window.groups * max(1, taps)
    return math.prod(resolve(second[1:], {}))


def _source(node: Node) -> str:
    """The name of the tensor whose values `node` has, if there is one."""
    return _source(node.args[0]) if node.op in ("cast", CHANNELS_LAST, TRANSPOSE) else node.name


def _signed_names(node: Node) -> set[str]:
    """The tensors whose signs can reach `node`."""
    if node.op == TENSOR:
        return {node.name}
    return set() if node.op in _NEVER_NEGATIVE else set().union(*map(_signed_names, node.args))


def _is_product(node: Node) -> bool:
    return node.op in CONVOLUTIONS or (node.op in OPS and OPS[node.op].kind == "product")


def _product(
    node: Node, beside: list[Node], types: Mapping[str, DType], depth: float
) -> dict[str, Distribution]:
    """For the given tensors among a product's factors, and among the scales that multiply it."""
    x, *ws = map(_source, node.args[:-1] if node.op == "ragged_linear" else node.args[:2])
    beside = [*beside, *node.args[2:]] if node.op == "scaled_linear" else beside
    scales = [name for name in map(_source, beside) if name in types and types[name].is_float]
    if node.args[0].dtype.bytes > 1 or not scales:
        shrunk = [w for w in ws if w in types] or [x] * (node.op == "matmul")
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


def distributions(spec: Spec) -> dict[str, Distribution]:
    given: tuple[Tensor | Weight, ...] = (*spec.inputs, *spec.weights)
    types = {tensor.name: tensor.dtype for tensor in given}
    largest = {name: sizes[-1] for name, sizes in spec.dims.items()}
    nodes = [node for line in spec.lines for node in _nodes(line.value)]
    # A lone factor near zero, such as alpha, would hide the errors of what it multiplies.
    found = {each.name: _NEAR_ONE if set(each.shape) <= {1} else Distribution() for each in given}
    beside: dict[Node, list[Node]] = {}
    for node in nodes:
        for position, distribution in _NORM.items() if node.op == "batch_norm" else ():
            found[_source(node.args[position])] = distribution
        for product in filter(_is_product, chain := node.multiplicands()):
            beside.setdefault(product, chain)  # parents come first, so this is the longest chain
    for node in nodes:
        if node.op in _POSITIVE:
            found |= dict.fromkeys(_signed_names(node.args[_POSITIVE[node.op]]), _NEAR_ONE)
    for name, dtype in types.items():
        if not dtype.is_float:
            found[name] = Distribution(scale=8, folded=dtype is DType.U8)
    for node, chain in beside.items():
        for name, distribution in _product(node, chain, types, _fan_in(node, largest)).items():
            # A factor of something that must be positive stays so.
            keeps_sign = found[name] == _NEAR_ONE and not distribution.folded
            found[name] = Distribution(0, distribution.scale, True) if keeps_sign else distribution
        if node.op in GROUPED:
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
    if distribution.routed is not None:
        counts = random.multinomial(evaluate(distribution.routed, dims), np.full(shape, 1 / shape[0]))
        return round_to(counts.cumsum(), tensor.dtype)
    normal = random.standard_normal(shape, np.float32)
    return round_to(
        distribution.shift + distribution.scale * (np.abs(normal) if distribution.folded else normal),
        tensor.dtype,
    )
