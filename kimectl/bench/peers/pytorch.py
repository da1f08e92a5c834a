"""PyTorch as a peer on the whole spec, in a CUDA graph: eager, or under torch.compile with max-autotune."""

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from kimectl.bench.accuracy import output_tolerance
from kimectl.bench.oracle import Oracle
from kimectl.bench.peers.side import Side, fastest
from kimectl.bench.peers.torch_model import Tensors, prepared, stacked_pairs, torch_dtype, torch_model
from kimectl.bench.rig import Addresses, Rig
from kimectl.bench.station import Station
from kimectl.bench.timing import Replay, rough_microseconds
from kimectl.errors import MachineError
from kimectl.planner.lower import lower
from kimectl.sizes import evaluate, resolve

# PyTorch rounds after every op, and to its operands' type, where a spec rounds once a line.
_LENIENCE = 4
_NO_ENGINE = re.compile("cudnn|unable to find an engine", re.IGNORECASE)


class TorchPeer:
    def __init__(self, station: Station, compiled: bool) -> None:
        if not torch.cuda.is_available():
            raise MachineError(
                f"this PyTorch ({torch.__version__}) cannot use the GPU; install a CUDA 13 build"
            )
        torch.cuda.set_device(station.gpu.ordinal)
        torch.backends.cudnn.benchmark = True
        # cuDNN would otherwise run an f32 convolution at a lower precision than the spec asks for.
        torch.backends.cudnn.allow_tf32 = False
        self._station, self._compiled, self.version = station, compiled, str(torch.__version__)
        self._stream = torch.cuda.ExternalStream(int(station.stream.handle))

    def side(self, oracle: Oracle, rotation_bytes: int) -> Side | None:
        """The fastest way to write the spec that gives a right result."""
        spec = oracle.spec
        rig = Rig(
            oracle, [each.name for each in spec.inputs] + [each.name for each in spec.weights], rotation_bytes
        )
        tasks = lower(spec).tasks
        flops = sum(evaluate(task.flops, oracle.dims) for task in tasks)
        calls = rig.calls(rough_microseconds(flops, sum(evaluate(task.bytes, oracle.dims) for task in tasks)))
        stacking = (True, False) if stacked_pairs(spec) else (False,)
        models = [torch_model(spec, stack, fuse) for stack in stacking for fuse in (False, True)]
        if self._compiled:
            torch.compiler.reset()
            models = [
                torch.compile(model, mode="max-autotune-no-cudagraphs", dynamic=False) for model in models[:1]
            ]
        torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream), torch.no_grad():
            rotation = [_tensors(oracle, addresses) for addresses in rig.rotation]
            sides = []
            for model in models:
                try:
                    results = model(rotation[0])
                except RuntimeError as failure:
                    # cuDNN has no fused engine for some geometries and dtypes. The plain model still races.
                    if model is models[0] or not _NO_ENGINE.search(str(failure)):
                        raise
                    continue
                if (error := self._error(oracle, results)) is not None:
                    sides.append(Side(self._replay(model, rotation, len(calls), rig), error))
        return sides[fastest(self._station, [side.replay for side in sides])] if sides else None

    def _error(self, oracle: Oracle, results: Tensors) -> float | None:
        errors = []
        narrowest = max(stored.dtype.roundoff for stored in oracle.tensors.values())
        for name, result in results.items():
            dense = result.contiguous()
            allowed = _LENIENCE * max(output_tolerance(oracle.spec, name), narrowest)
            found = self._station.compare(
                dense.data_ptr(), oracle.addresses[name], oracle.tensors[name], oracle.dims, allowed
            )
            if found.fault:
                return None
            errors.append(found.error)
        return max(errors)

    def _replay(
        self, model: Callable[[Tensors], Any], rotation: list[dict[str, Any]], calls: int, rig: Rig
    ) -> Replay:
        graph = torch.cuda.CUDAGraph()
        self._stream.synchronize()
        graph.capture_begin(capture_error_mode="relaxed")
        for call in range(calls):
            model(rotation[call % len(rotation)])
        graph.capture_end()

        def launch() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        return Replay(launch, calls, keep=(rig, rotation))


def _tensors(oracle: Oracle, addresses: Addresses) -> dict[str, Any]:
    tensors = {}
    for name in addresses.keys() & oracle.tensors.keys():
        stored = oracle.tensors[name]
        interface = {
            "shape": (oracle.sizes[name],),
            "typestr": "|u1",
            "data": (addresses[name], False),
            "version": 2,
        }
        raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
        tensors[name] = raw.view(torch_dtype(stored.dtype)).view(resolve(stored.shape, oracle.dims))
    return prepared(oracle.spec, tensors)
