"""What the rules for one kind of op may ask of the lowering that calls them."""

from typing import Protocol

from kimectl.base.sizes import Shape, Size
from kimectl.base.targets import Target
from kimectl.families.stored import Stored
from kimectl.ops.node import Node
from kimectl.spec.model import Spec


class Store(Protocol):
    spec: Spec
    target: Target
    tensors: dict[str, Stored]

    def stored(self, node: Node, layout: str = "dense", role: str = "scratch") -> Node:
        """A tensor that holds `node`'s value, unrounded unless the node is a cast."""

    def factor(self, node: Node, role: str = "scratch") -> Node:
        """The same for an operand of a product, with longer rows if its own do not start on 16 bytes."""

    def view(self, node: Node, shape: Shape, layout: str, strides: tuple[Size, ...] = ()) -> Node:
        """The memory of the tensor `node`, read in another way. A task reads a tensor in only one way."""
