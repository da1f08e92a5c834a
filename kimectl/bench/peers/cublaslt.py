"""cuBLASLt as a peer: a spec's products back to back, each by the best of the heuristic's algorithms."""

import math
from collections.abc import Sequence
from ctypes import c_int, c_void_p
from dataclasses import dataclass
from functools import partial

from kimectl.base.errors import MachineError
from kimectl.base.sizes import resolve
from kimectl.bench.peers.cublaslt_products import NamedProduct, bare_products, spec_of, whole_call
from kimectl.bench.peers.patterns import needs_torch
from kimectl.bench.peers.side import Implementation, fastest
from kimectl.measure.timing import calls_replay, graph_replay, rotating_calls, rough_microseconds
from kimectl.runtime.core import cublaslt
from kimectl.runtime.core.resources import DeviceMemory
from kimectl.verify.buffers import Addresses, Enqueue, GuardedBuffers
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tolerance import line_tolerance
from kimectl.verify.tools import DeviceTools

_WORKSPACE_BYTES = 64 << 20
# Attributes of a description, for our a and b, which are the library's B and A.
_SCALE_POINTERS, _SCALE_MODES = (18, 17), (32, 31)
_OUTER_VECTORS = 3


@dataclass(frozen=True)
class _Best:
    guarded: GuardedBuffers
    enqueue: Enqueue
    error: float
    microseconds: float  # roughly


class CublasLtPeer:
    def __init__(self, tools: DeviceTools) -> None:
        self._tools, self.version = tools, cublaslt.version()
        self._workspace = DeviceMemory(_WORKSPACE_BYTES, "cuBLASLt's workspace")

    def side(
        self, reference: DeviceReference, rotation_bytes: int, apart: bool = False
    ) -> Implementation | None:
        if needs_torch(reference.spec):
            return None  # a part of its products would be no peer for the whole
        if call := not reference.spec.state and whole_call(reference.spec, reference.dims):
            try:
                return self._in_turn([self._best(call, reference, rotation_bytes, apart)], "")
            except MachineError:
                if not call.scales:  # which not every version and GPU can apply
                    raise
        products = bare_products(reference.spec, reference.dims)
        best = {
            product: self._best(
                NamedProduct(product),
                DeviceReference(self._tools, spec_of(product), {}),
                rotation_bytes,
                apart,
            )
            for product in dict.fromkeys(products)
        }
        return self._in_turn([best[product] for product in products], "products only") if products else None

    def _in_turn(self, chosen: Sequence[_Best], note: str) -> Implementation:
        microseconds = sum(each.microseconds for each in chosen)
        calls = max(len(rotating_calls(each.guarded, microseconds)) for each in chosen)

        def enqueue_all() -> None:
            turns = dict.fromkeys(chosen, 0)
            for _ in range(calls):
                for each in chosen:
                    each.enqueue(each.guarded.rotation[turns[each] % len(each.guarded.rotation)])
                    turns[each] += 1
                chosen[-1].guarded.end_call()

        replay = graph_replay(self._tools, enqueue_all, calls, keep=chosen)
        return Implementation(replay, math.hypot(*(each.error for each in chosen)), note)

    def _best(
        self, call: NamedProduct, reference: DeviceReference, rotation_bytes: int, apart: bool
    ) -> _Best:
        a, b, y = call.product.a, call.product.b, call.product.y
        if lacking := {a.dtype, b.dtype} - cublaslt.TYPES.keys():
            raise MachineError(f"it has no {lacking.pop()} products")
        guarded = GuardedBuffers(
            reference, dict.fromkeys((call.a, call.b, *call.scales, call.y)), rotation_bytes, apart=apart
        )
        # The heuristic looks at the scales' addresses. Fast accumulation is off unless it is asked for.
        attributes = _scales(call, guarded.rotation[0])
        attributes |= dict.fromkeys(_SCALE_MODES if call.vectors else (), c_int(_OUTER_VECTORS))
        matmul = cublaslt.Matmul(call.product, _WORKSPACE_BYTES, attributes, exact=False)

        def launch(rank: int, addresses: Addresses) -> None:
            for attribute, value in _scales(call, addresses).items():
                matmul.set(attribute, value)
            operands = (addresses[call.a], addresses[call.b], addresses[call.y])
            matmul(rank, *operands, self._workspace.address, self._tools.stream.handle)

        flops = 2 * math.prod(resolve((call.product.batch, a.rows, a.columns, y.columns), {}))
        microseconds = rough_microseconds(
            flops, sum(reference.sizes[name] for name in (call.a, call.b, call.y))
        )
        tolerances, right, fault = {call.y: line_tolerance(reference.lines[call.y])}, [], "it offers none"
        for enqueue in (partial(launch, rank) for rank in range(len(matmul.algorithms))):
            try:
                verdict = guarded.verify(enqueue, tolerances)
            except MachineError as error:
                fault = str(error)
                continue
            if not (fault := verdict.fault):
                right.append(_Best(guarded, enqueue, verdict.error, microseconds))
        if not right:
            raise MachineError(f"no algorithm does a {a.dtype} product of {y.rows} by {y.columns}: {fault}")
        return right[
            fastest(self._tools, [calls_replay(guarded, each.enqueue, microseconds) for each in right])
        ]


def _scales(call: NamedProduct, addresses: Addresses) -> dict[int, object]:
    return {key: c_void_p(addresses[name]) for key, name in zip(_SCALE_POINTERS, call.scales, strict=False)}
