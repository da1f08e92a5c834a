"""Finding the convolutions that a library runs as one call with their bias, norm, residual and ReLU."""

from collections.abc import Iterator
from dataclasses import dataclass

from kimectl.bench.peers.patterns import is_weight
from kimectl.ir import ops
from kimectl.ir.node import Node


@dataclass(frozen=True)
class Layer:
    """`relu(batch_norm(convolution + bias) + residual)`, or any part of it, whose filter is a weight."""

    convolution: Node
    bias: tuple[str, ...]  # its weight, if any
    norm: tuple[str, ...]  # mean, var, gamma and beta, if any
    eps: float
    residual: tuple[Node, ...]
    relu: bool

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.convolution.args[0], *self.residual)

    @property
    def names(self) -> tuple[str, str]:
        """Of its prepared filter and bias. No spec can take them."""
        name = f"{self.convolution.args[1].name} {self.bias} {self.norm} {self.eps}"
        return f"{name} filter", f"{name} bias"


def match_layer(node: Node) -> Layer | None:
    """A data gradient is a layer too, with nothing around it."""

    def are_weights(*nodes: Node) -> bool:
        return all(map(is_weight, nodes))

    def is_bias(each: Node) -> bool:
        return are_weights(each) and each.shape == node.shape[-1:]

    relu = node.op is ops.RELU
    inner = node.args[0] if relu else node
    splits: list[tuple[Node, ...]] = [(inner,)]
    if inner.op is ops.ADD and inner.args[0].shape == inner.args[1].shape:
        splits = [inner.args, inner.args[::-1]]
    for core, *residual in splits:
        norm: tuple[str, ...] = ()
        bias: tuple[str, ...] = ()
        eps = 0.0
        if core.op is ops.BATCH_NORM and are_weights(*core.args[1:5]):
            core, norm, eps = core.args[0], tuple(each.name for each in core.args[1:5]), core.args[5].value
        if core.op is ops.ADD and any(map(is_bias, core.args)):
            core, vector = sorted(core.args, key=is_bias)
            bias = (vector.name,)
        allowed = isinstance(core.op, ops.Forward) or (core is node and isinstance(core.op, ops.DataGradient))
        if allowed and are_weights(core.args[1]) and core.shape == node.shape:
            return Layer(core, bias, norm, eps, tuple(residual), relu)
    return None


def layers(node: Node) -> Iterator[Layer]:
    if layer := match_layer(node):
        yield layer
    for child in layer.operands if layer else (node.reference,) if node.reference else node.args:
        yield from layers(child)
