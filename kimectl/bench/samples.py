"""Seeded random inputs and weights that keep a spec's values finite and near 1."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from kimectl.dtypes import Array, DType
from kimectl.ops.node import CHANNELS_LAST, TENSOR, Node
from kimectl.ops.rounding import round_to
from kimectl.ops.table import CONVOLUTIONS
from kimectl.sizes import resolve
from kimectl.spec.model import Spec
from kimectl.tensors import Tensor, Weight

# The argument of each op that must be positive, or at least far from zero.
_POSITIVE = {"sqrt": 0, "div": 1, "batch_norm": 2}


@dataclass(frozen=True)
class Distribution:
    """`shift + scale * z` for normal z, or with `folded` for its magnitude."""

    shift: float = 0.0
    scale: float = 1.0
    folded: bool = False


# A batch norm's mean, gamma and beta, by position. With gamma below 1, residual blocks stay level.
_NORM = {1: Distribution(scale=0.25), 3: Distribution(0.8, 0.1), 4: Distribution(scale=0.25)}


def _fan_in(node: Node) -> float:
    """How many products one result sums; for a weight gradient, how many each image adds."""
    second = node.args[1].shape
    if node.window is None:
        return int(second[-1])
    if node.op.endswith("_wgrad"):
        return math.prod(resolve(second[1:-1], {}))
    if node.op.endswith("_dgrad"):
        taps = math.prod(node.window.taps) / math.prod(node.window.stride)
        return int(second[0]) // node.window.groups * max(1, taps)
    return math.prod(resolve(second[1:], {}))


def _source(node: Node) -> str:
    """The name of the tensor whose values `node` has, if there is one."""
    return _source(node.args[0]) if node.op in ("cast", CHANNELS_LAST) else node.name


def _nodes(node: Node) -> Iterator[Node]:
    for each in node.walk():
        yield each
        if each.reference:
            yield from _nodes(each.reference)


def distributions(spec: Spec) -> dict[str, Distribution]:
    given: tuple[Tensor | Weight, ...] = (*spec.inputs, *spec.weights)
    found = {tensor.name: Distribution() for tensor in given}
    nodes = [node for line in spec.lines for node in _nodes(line.value)]
    for node in nodes:
        for position, distribution in _NORM.items() if node.op == "batch_norm" else ():
            if (name := _source(node.args[position])) in found:
                found[name] = distribution
    for node in nodes:
        if node.op == "linear" or node.op in CONVOLUTIONS:
            if (name := _source(node.args[1])) in found:
                found[name] = Distribution(scale=_fan_in(node) ** -0.5)
        elif node.op in _POSITIVE:
            names = {each.name for each in node.args[_POSITIVE[node.op]].walk() if each.op == TENSOR}
            found |= dict.fromkeys(names & found.keys(), Distribution(0.5, 0.5, folded=True))
    return found | {
        each.name: Distribution(scale=8, folded=each.dtype is DType.U8)
        for each in given
        if not each.dtype.is_float
    }


def tensor_seed(name: str, seed: int) -> int:
    return zlib.crc32(name.encode()) << 32 | seed & 0xFFFFFFFF


def random_array(
    tensor: Tensor | Weight, distribution: Distribution, dims: Mapping[str, int], seed: int = 0
) -> Array:
    normal = np.random.default_rng(tensor_seed(tensor.name, seed)).standard_normal(
        resolve(tensor.shape, dims), np.float32
    )
    return round_to(
        distribution.shift + distribution.scale * (np.abs(normal) if distribution.folded else normal),
        tensor.dtype,
    )
