"""cuBLASLt as a peer: a spec's products back to back, each by the best of the heuristic's algorithms."""

import math
from dataclasses import dataclass
from functools import partial

from kimectl.bench.accuracy import output_tolerance
from kimectl.bench.oracle import Oracle
from kimectl.bench.peers.cublaslt_api import TYPES, CublasLt, Matmul
from kimectl.bench.peers.side import Side, fastest
from kimectl.bench.rig import Addresses, Enqueue, Rig
from kimectl.bench.station import Station
from kimectl.bench.timing import graph_replay, rough_microseconds
from kimectl.dtypes import DType
from kimectl.planner.lower import lower_exactly
from kimectl.sizes import resolve
from kimectl.spec.product import product_spec


@dataclass(frozen=True)
class _Product:
    m: int
    n: int
    k: int
    operands: DType
    output: DType

    @property
    def microseconds(self) -> float:
        return rough_microseconds(
            2 * self.m * self.n * self.k, self.k * (self.m + self.n) * self.operands.bytes
        )


def _products(oracle: Oracle) -> list[_Product]:
    """Two products of one x count as one that is twice as wide, which is how people run them."""
    found = []
    for task in lower_exactly(oracle.spec).tasks:
        if any(node.window for node in task.anchors) or (
            task.op == "linear" and len(task.factors[1][0].shape) > 2
        ):
            return []  # a part of a convolutional spec would be no peer for the whole
        if task.op == "linear":
            x, ws = task.factors
            m, n, k = resolve((x.rows, ws[0].rows, x.columns), oracle.dims)
            output = DType.F32 if task.output.dtype is DType.F32 else x.dtype
            found.append(_Product(m, n * len(ws), k, x.dtype, output))
    return found


def _on(matmul: Matmul, addresses: Addresses) -> None:
    matmul(addresses["x"], addresses["w"], addresses["y"])


class CublasLtPeer:
    def __init__(self, station: Station) -> None:
        self._station, self._library = station, CublasLt(station.stream)
        self.version = self._library.version

    def side(self, oracle: Oracle, rotation_bytes: int) -> Side | None:
        """None where the spec has no product, or one that cuBLASLt cannot do."""
        products = _products(oracle)
        if not products or any(each.operands not in TYPES for each in products):
            return None
        best = {product: self._best(product, rotation_bytes) for product in dict.fromkeys(products)}
        chosen = [found for product in products if (found := best[product])]
        if len(chosen) < len(products):
            return None
        microseconds = sum(product.microseconds for product in products)
        calls = max(len(rig.calls(microseconds)) for rig, _, _ in chosen)

        def enqueue_all() -> None:
            turns = dict.fromkeys(products, 0)
            for _ in range(calls):
                for product, (rig, enqueue, _) in zip(products, chosen, strict=True):
                    enqueue(rig.rotation[turns[product] % len(rig.rotation)])
                    turns[product] += 1

        lines = oracle.spec.lines
        plain = (
            len(lines) == 1
            and lines[0].value.op == "linear"
            and not any(each.args for each in lines[0].value.args)
        )
        replay = graph_replay(self._station, enqueue_all, calls, keep=chosen)
        return Side(replay, math.hypot(*(error for _, _, error in chosen)), "" if plain else "products only")

    def _best(self, product: _Product, rotation_bytes: int) -> tuple[Rig, Enqueue, float] | None:
        shape = (product.m, product.n, product.k, product.operands, product.output)
        spec = product_spec(*shape)
        rig = Rig(Oracle(self._station, spec, {}), ("x", "w", "y"), rotation_bytes)
        tolerances = {"y": output_tolerance(spec, "y")}
        algorithms = [partial(_on, matmul) for matmul in self._library.algorithms(*shape)]
        verdicts = [(enqueue, rig.verify(enqueue, tolerances)) for enqueue in algorithms]
        right = [(enqueue, verdict.error) for enqueue, verdict in verdicts if not verdict.fault]
        if not right:
            return None
        return rig, *right[
            fastest(self._station, [rig.replay(enqueue, product.microseconds) for enqueue, _ in right])
        ]
