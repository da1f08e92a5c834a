"""cuBLASLt as a peer: a spec's products back to back, each by the best of the heuristic's algorithms."""

import math
from collections.abc import Sequence
from ctypes import c_int, c_void_p
from dataclasses import dataclass
from functools import partial

from kimectl.bench.accuracy import line_tolerance
from kimectl.bench.oracle import Oracle
from kimectl.bench.peers.cublaslt_products import Call, bare_products, spec_of, whole_call
from kimectl.bench.peers.patterns import needs_torch
from kimectl.bench.peers.side import Side, fastest
from kimectl.bench.rig import Addresses, Enqueue, Rig
from kimectl.bench.station import Station
from kimectl.bench.timing import graph_replay, rough_microseconds
from kimectl.errors import MachineError
from kimectl.runtime import cublaslt
from kimectl.runtime.resources import DeviceMemory
from kimectl.sizes import resolve

_WORKSPACE_BYTES = 64 << 20
# Attributes of a description, for our a and b, which are the library's B and A.
_SCALE_POINTERS, _SCALE_MODES = (18, 17), (32, 31)
_OUTER_VECTORS = 3


@dataclass(frozen=True)
class _Best:
    rig: Rig
    enqueue: Enqueue
    error: float
    microseconds: float  # roughly


class CublasLtPeer:
    """With `bare` it does only the products, even where it could apply a spec's scales."""

    def __init__(self, station: Station, bare: bool = False) -> None:
        self._station, self._bare, self.version = station, bare, cublaslt.version()
        self._workspace = DeviceMemory(_WORKSPACE_BYTES, "cuBLASLt's workspace")

    def side(self, oracle: Oracle, rotation_bytes: int, apart: bool = False) -> Side | None:
        if needs_torch(oracle.spec):
            return None  # a part of its products would be no peer for the whole
        if not self._bare and (call := whole_call(oracle.spec, oracle.dims)):
            try:
                return self._in_turn([self._best(call, oracle, rotation_bytes, apart)], "")
            except MachineError:
                if not call.scales:  # which not every version and GPU can apply
                    raise
        products = bare_products(oracle.spec, oracle.dims)
        best = {
            product: self._best(
                Call(product), Oracle(self._station, spec_of(product), {}), rotation_bytes, apart
            )
            for product in dict.fromkeys(products)
        }
        return self._in_turn([best[product] for product in products], "products only") if products else None

    def _in_turn(self, chosen: Sequence[_Best], note: str) -> Side:
        microseconds = sum(each.microseconds for each in chosen)
        calls = max(len(each.rig.calls(microseconds)) for each in chosen)

        def enqueue_all() -> None:
            turns = dict.fromkeys(chosen, 0)
            for _ in range(calls):
                for each in chosen:
                    each.enqueue(each.rig.rotation[turns[each] % len(each.rig.rotation)])
                    turns[each] += 1
                chosen[-1].rig.end_call()

        replay = graph_replay(self._station, enqueue_all, calls, keep=chosen)
        return Side(replay, math.hypot(*(each.error for each in chosen)), note)

    def _best(self, call: Call, oracle: Oracle, rotation_bytes: int, apart: bool) -> _Best:
        a, b, y = call.product.a, call.product.b, call.product.y
        if lacking := {a.dtype, b.dtype} - cublaslt.TYPES.keys():
            raise MachineError(f"it has no {lacking.pop()} products")
        rig = Rig(oracle, dict.fromkeys((call.a, call.b, *call.scales, call.y)), rotation_bytes, apart=apart)
        # The heuristic looks at the scales' addresses. Fast accumulation is off unless it is asked for.
        attributes = _scales(call, rig.rotation[0])
        attributes |= dict.fromkeys(_SCALE_MODES if call.vectors else (), c_int(_OUTER_VECTORS))
        matmul = cublaslt.Matmul(call.product, _WORKSPACE_BYTES, attributes, exact=False)

        def launch(rank: int, addresses: Addresses) -> None:
            for attribute, value in _scales(call, addresses).items():
                matmul.set(attribute, value)
            operands = (addresses[call.a], addresses[call.b], addresses[call.y])
            matmul(rank, *operands, self._workspace.address, self._station.stream.handle)

        flops = 2 * math.prod(resolve((call.product.batch, a.rows, a.columns, y.columns), {}))
        microseconds = rough_microseconds(flops, sum(oracle.sizes[name] for name in (call.a, call.b, call.y)))
        tolerances, right, fault = {call.y: line_tolerance(oracle.lines[call.y])}, [], "it offers none"
        for enqueue in (partial(launch, rank) for rank in range(len(matmul.algorithms))):
            try:
                verdict = rig.verify(enqueue, tolerances)
            except MachineError as error:
                fault = str(error)
                continue
            if not (fault := verdict.fault):
                right.append(_Best(rig, enqueue, verdict.error, microseconds))
        if not right:
            raise MachineError(f"no algorithm does a {a.dtype} product of {y.rows} by {y.columns}: {fault}")
        return right[fastest(self._station, [rig.replay(each.enqueue, microseconds) for each in right])]


def _scales(call: Call, addresses: Addresses) -> dict[int, object]:
    return {key: c_void_p(addresses[name]) for key, name in zip(_SCALE_POINTERS, call.scales, strict=False)}
