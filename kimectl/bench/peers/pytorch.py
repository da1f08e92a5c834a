"""PyTorch as a peer on the whole spec, in a CUDA graph: eager, or under torch.compile with max-autotune."""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from kimectl.base.errors import MachineError
from kimectl.base.sizes import evaluate, resolve
from kimectl.bench.peers.patterns import beyond_torch, nodes, peer_lines, stackable
from kimectl.bench.peers.side import Implementation, fastest, first_line
from kimectl.bench.peers.torch_model import Model, Tensors, prepared, spellings, torch_model
from kimectl.bench.peers.torch_products import torch_dtype
from kimectl.measure.timing import Replay, rotating_calls, rough_microseconds
from kimectl.passes.pipeline import lower
from kimectl.verify.buffers import Addresses, GuardedBuffers
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tolerance import foreign_tolerance
from kimectl.verify.tools import DeviceTools


class TorchPeer:
    def __init__(self, tools: DeviceTools, compiled: bool) -> None:
        if not torch.cuda.is_available():
            raise MachineError(
                f"this PyTorch ({torch.__version__}) cannot use the GPU; install a CUDA 13 build"
            )
        torch.cuda.set_device(tools.gpu.ordinal)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.benchmark_limit = 0  # every engine, not the first ten
        # cuDNN would otherwise run an f32 convolution at a lower precision than the spec asks for.
        torch.backends.cudnn.allow_tf32 = False
        self._tools, self._compiles, self.version = tools, compiled, str(torch.__version__)
        self._compiled: tuple[object, Model] | None = None  # the last case, and its model
        self._stream = torch.cuda.ExternalStream(int(tools.stream.handle))

    def side(self, reference: DeviceReference, rotation_bytes: int, apart: bool = False) -> Implementation:
        """The fastest way to write the spec that gives a right result."""
        if cause := beyond_torch(spec := reference.spec):
            raise MachineError(cause)
        given = [each.name for each in spec.inputs] + [each.name for each in spec.weights]
        guarded = GuardedBuffers(reference, given, rotation_bytes, apart=apart)
        tasks = lower(spec, self._tools.gpu.target).tasks
        flops = sum(evaluate(task.flops, reference.dims) for task in tasks)
        calls = rotating_calls(
            guarded, rough_microseconds(flops, sum(evaluate(task.bytes, reference.dims) for task in tasks))
        )
        torch.backends.cuda.matmul.allow_tf32 = any(node.tf32 for node in nodes(spec.lines))
        torch.cuda.empty_cache()
        sides, failures = [], []
        with torch.cuda.stream(self._stream), torch.no_grad():
            rotation = [_tensors(reference, addresses) for addresses in guarded.rotation]
            for model in self._models(reference):
                # The libraries lack a fused call for some sizes and types. The other spellings still race.
                try:
                    error = self._error(reference, model(rotation[0]))
                    sides.append(Implementation(self._replay(model, rotation, len(calls), guarded), error))
                except (RuntimeError, MachineError) as failure:
                    failures.append(first_line(failure))
        if not sides:
            raise MachineError(failures[0])
        best = sides[fastest(self._tools, [side.replay for side in sides])]
        return replace(best, failures=tuple(dict.fromkeys(failures)))

    def _models(self, reference: DeviceReference) -> list[Model]:
        if not self._compiles:
            return [torch_model(reference.spec, *spelling) for spelling in spellings(reference.spec)]
        case = reference.spec.document, reference.dims
        if not self._compiled or self._compiled[0] != case:
            torch.compiler.reset()
            # Inductor turns products of one row into sums, and can fuse an unstacked pair into one kernel.
            stacks = stackable(peer_lines(reference.spec))
            stack = any(math.prod(resolve(first.shape[:-1], reference.dims)) > 1 for first, *_ in stacks)
            model = torch_model(reference.spec, stack, fuse=False)
            self._compiled = case, torch.compile(model, mode="max-autotune-no-cudagraphs", dynamic=False)
        return [self._compiled[1]]

    def _error(self, reference: DeviceReference, results: Tensors) -> float:
        errors = []
        for name, result in results.items():
            dense = result.contiguous()
            allowed = foreign_tolerance(reference.spec, reference.lines[name])
            found = reference.compare(name, dense.data_ptr(), allowed, foreign=True)
            if found.fault:
                raise MachineError(f"its '{name}' {found.fault}")
            errors.append(found.error)
        return max(errors)

    def _replay(
        self, model: Model, rotation: list[dict[str, Any]], calls: int, guarded: GuardedBuffers
    ) -> Replay:
        graph = torch.cuda.CUDAGraph()
        self._stream.synchronize()
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            for call in range(calls):
                model(rotation[call % len(rotation)])
                guarded.end_call()
        finally:
            graph.capture_end()

        def launch() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        return Replay(launch, calls, keep=(guarded, rotation))


def _tensors(reference: DeviceReference, addresses: Addresses) -> dict[str, Any]:
    names = addresses.keys() & reference.tensors.keys()
    return prepared(reference.spec, {name: tensor_at(reference, name, addresses[name]) for name in names})


def tensor_at(reference: DeviceReference, name: str, address: int) -> Any:
    """The memory at this address, in the shape and type of one of the reference's tensors."""
    stored = reference.tensors[name]
    interface = {"shape": (reference.sizes[name],), "typestr": "|u1", "data": (address, False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
    return raw.view(torch_dtype(stored.dtype)).view(resolve(stored.shape, reference.dims))
