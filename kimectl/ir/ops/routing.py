"""The parts of a mixture of experts that are not products.

Each token chooses experts, its row is copied for each choice, and the copies are sorted by expert, in the
tokens' order. `grouped_linear` works on those rows, and COMBINE gives each token their weighted sum.
"""

from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.ir.node import Node, Op, Standalone


@dataclass(frozen=True)
class Mixture:
    experts: int
    top_k: int
    normalize: bool  # a token's weights are scaled to a sum of 1


class Routing(Standalone):
    """Its options are a Mixture. Those with the same first argument can share a launch."""


class Choosing(Routing):
    """From the scores, [tokens, top_k]. The best is first; so is the first of equals, and NaN before all."""

    def chosen(self, node: Node, scores: Array) -> Array:
        order = np.lexsort((-scores, ~np.isnan(scores)))
        return np.asarray(order[:, : node.options.top_k])


class _TopExperts(Choosing):
    def reference(self, node: Node, *arguments: Array) -> Array:
        return self.chosen(node, arguments[0].astype(np.float64))


class _TopWeights(Choosing):
    def reference(self, node: Node, *arguments: Array) -> Array:
        scores = arguments[0].astype(np.float64)
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        own = np.take_along_axis(powers, self.chosen(node, scores), axis=1)
        return np.asarray(own / (own if node.options.normalize else powers).sum(axis=1, keepdims=True))


class Sorting(Routing):
    """Its first argument is TOP_EXPERTS' result."""

    def values(self, node: Node) -> tuple[Node, ...]:
        return node.args[1:]


def _order(chosen: Array) -> Array:
    return np.argsort(chosen.reshape(-1), kind="stable")


class _ExpertEnds(Sorting):
    def reference(self, node: Node, *arguments: Array) -> Array:
        return np.bincount(arguments[0].reshape(-1), minlength=node.options.experts).cumsum()


class _SortedPlaces(Sorting):
    def reference(self, node: Node, *arguments: Array) -> Array:
        return np.argsort(_order(arguments[0])).reshape(arguments[0].shape)


class _SortedRows(Sorting):
    def reference(self, node: Node, *arguments: Array) -> Array:
        chosen, x = arguments
        return np.asarray(x[_order(chosen) // node.options.top_k])


class _Combine(Op):
    """Its kernel does the elementwise work after it."""

    def values(self, node: Node) -> tuple[Node, ...]:
        return node.args[:2]

    def reference(self, node: Node, *arguments: Array) -> Array:
        rows, weights, places = arguments
        return np.asarray((rows[places].astype(np.float64) * weights[..., None]).sum(axis=1))


TOP_EXPERTS = _TopExperts("top_experts", ("scores",), internal=True, counts=True)
TOP_WEIGHTS = _TopWeights("top_weights", ("scores",), internal=True, never_negative=True)
EXPERT_ENDS = _ExpertEnds("expert_ends", ("chosen",), internal=True, counts=True)
SORTED_PLACES = _SortedPlaces("sorted_places", ("chosen",), internal=True, counts=True)
SORTED_ROWS = _SortedRows("sorted_rows", ("chosen", "x"), internal=True)
COMBINE = _Combine("combine", ("rows", "weights", "places"), internal=True)
