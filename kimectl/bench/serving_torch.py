"""Calls and refits as a torch server makes them, each verified and then timed beside a baseline."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kimectl.base.errors import CheckError, InputError, MachineError
from kimectl.base.sizes import evaluate, resolve
from kimectl.base.tensors import Tensor, Weight
from kimectl.bench.serving_c import Call, ExportedPlan
from kimectl.checkpoints.loading import load_values
from kimectl.plan.model import Plan
from kimectl.runtime.arrays import host_array, upload
from kimectl.runtime.core.device import Gpu, context_of, find_gpu
from kimectl.runtime.loaded import LoadedPlan
from kimectl.runtime.loading import load
from kimectl.spec.check import check_spec
from kimectl.tensorio.safetensors import read_tensors, write_tensors
from kimectl.verify.host_check import HostCheck
from kimectl.verify.samples import Distribution, distributions, random_array

Tensors = dict[str, torch.Tensor]
Row = tuple[str, float, str, float | None]

# A burst is far shorter than the launch queue, so the host never waits for the GPU within one.
_BURST, _CALL_ROUNDS = 16, 15
_MOST_FRESH_BYTES = 2 << 30


def time_calls_and_refits(plan: Plan, gpu: Gpu, folder: Path, warn: Callable[[str], None]) -> list[Row]:
    """Each cost's name and microseconds, and its baseline's. `folder` is for files of its own."""
    if not torch.cuda.is_available():
        raise MachineError(f"torch {torch.__version__} cannot use the GPU; install a CUDA build of it")
    with torch.cuda.device(gpu.ordinal), context_of(gpu), load(plan, gpu.ordinal) as loaded:
        server = _Server(plan, loaded, folder / "weights.safetensors")
        rows = server.calls() + server.enqueues(folder / "export", gpu, warn)
        return rows + (server.refits() if plan.weights else [])


def _random(
    tensor: Tensor | Weight, dims: Mapping[str, int], spread: Distribution, seed: int
) -> torch.Tensor:
    if spread.on_host:
        return torch.tensor(random_array(tensor, spread, dims, seed), device="cuda")
    shape = tensor.stored_shape if isinstance(tensor, Weight) else resolve(tensor.shape, dims)
    normal = torch.randn(shape, device="cuda", generator=torch.Generator("cuda").manual_seed(seed))
    values = (normal.abs_() if spread.folded else normal).mul_(spread.scale).add_(spread.shift)
    return values.to(_dtype(tensor))


def _dtype(tensor: Tensor | Weight) -> Any:
    return getattr(torch, tensor.dtype.numpy.name)


def _on_host(tensors: Tensors) -> dict[str, Any]:
    return {name: host_array(tensor.cpu(), name) for name, tensor in tensors.items()}


def _medians(
    runs: Mapping[str, Callable[[], object]], rounds: int, count: int, wait: bool
) -> dict[str, float]:
    """Microseconds for one of a run's `count` steps: the host's or, with `wait`, until the GPU is done."""
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            run()
            if wait:
                torch.cuda.synchronize()
            samples[name].append(1e6 * (time.perf_counter() - start) / count)
    torch.cuda.synchronize()
    return {name: statistics.median(times) for name, times in samples.items()}


class _Server:
    """A loaded plan with random weights and inputs, whose result at the smallest bucket is verified."""

    def __init__(self, plan: Plan, loaded: LoadedPlan, checkpoint: Path) -> None:
        self._plan, self._checkpoint = loaded, checkpoint
        spec, dims = check_spec(plan.spec, plan.name), loaded.buckets[0] | dict(plan.state_dims)
        self._spread = spread = distributions(spec)
        self._dims, self._inputs = dims, self._draw(dims)
        self._weights = {
            each.source: _random(each, dims, spread[each.name], seed)
            for seed, each in enumerate(plan.weights, len(plan.inputs))
        }
        write_tensors(checkpoint, _on_host(self._weights))
        if plan.weights:
            plan = replace(plan, values=load_values(plan.weights, checkpoint))
            loaded.refit(self._weights)
        self._reference = plan
        self._verified = self._verify(self._inputs, loaded(self._inputs))
        self._sized = self._sized_bursts()
        loaded.warm()

    def calls(self) -> list[Row]:
        plan, inputs, side = self._plan, self._inputs, torch.cuda.Stream()
        out = self._named(plan(inputs))
        size = sum(tensor.nbytes for tensor in (inputs | out).values())
        rounds = max(1, min(_CALL_ROUNDS, _MOST_FRESH_BYTES // (size * _BURST) - 1))
        fresh = [
            Call(
                self._dims,
                {name: x.clone() for name, x in inputs.items()},
                {name: torch.zeros_like(y) for name, y in out.items()},
            )
            for _ in range((rounds + 1) * _BURST)
        ]
        unseen, known = iter(fresh), [Call(self._dims, inputs, out)] * _BURST
        x, w = (torch.ones(rows, 4096, dtype=torch.bfloat16, device="cuda") for rows in (1, 4096))

        def burst(calls: list[Call]) -> Any:
            for _, given, written in calls:
                result = plan(**given, out=written)
            return result

        def allocating() -> Any:
            for _ in range(_BURST):
                result = plan(**inputs)
            return result

        def linear() -> None:
            for _ in range(_BURST):
                torch.nn.functional.linear(x, w)

        runs = {
            "call with out=": lambda: burst(known),
            "call without out=": allocating,
            "call with out=, new buffers": lambda: burst([next(unseen) for _ in known]),
        }

        def measure(runs: Mapping[str, Callable[[], Any]], suffix: str = "") -> list[Row]:
            linear()
            for name, run in runs.items():
                for tensor in out.values():
                    tensor.zero_()
                self._require_verified(run(), f"a {name}{suffix}")
            us = _medians({**runs, "linear": linear}, rounds, _BURST, wait=False)
            return [(name + suffix, us[name], "F.linear", us["linear"]) for name in runs]

        rows = measure(runs)
        if bursts := self._sized:
            self._verify(bursts[0][-1].inputs, burst(bursts[0]))
            later = iter(bursts[1:])
            us = _medians(
                {"sized": lambda: burst(next(later)), "linear": linear}, len(bursts) - 1, _BURST, False
            )
            rows.append(("call with out=, new buffers and size", us["sized"], "F.linear", us["linear"]))
        with torch.cuda.stream(side):
            return rows + measure({"call with out=": runs["call with out="]}, ", side stream")

    def enqueues(self, folder: Path, gpu: Gpu, warn: Callable[[str], None]) -> list[Row]:
        """Every call that is timed must give the bits that it gives in Python."""
        try:
            exported = ExportedPlan(self._reference, folder)
        except InputError as error:
            warn(f"an enqueue from C was not timed: {error}")
            return []
        same = Call(self._dims, self._inputs, self._named(self._plan(self._inputs)))
        bursts = [[same] * _BURST] * (_CALL_ROUNDS + 1) + self._sized
        calls = [same, *(call for burst in self._sized for call in burst)]
        for tensor in (tensor for call in calls for tensor in call.out.values()):
            tensor.zero_()
        torch.cuda.synchronize()
        times = exported.time(gpu.ordinal, bursts)
        for call in calls:
            self._require_bits(call.out, _on_host(self._named(self._plan(call.inputs))), "an enqueue from C")
        kinds = {"": times[1 : _CALL_ROUNDS + 1], ", new buffers and size": times[_CALL_ROUNDS + 2 :]}
        return [
            (f"enqueue from C{kind}", statistics.median(us), "", None) for kind, us in kinds.items() if us
        ]

    def refits(self) -> list[Row]:
        plan, weights, checkpoint, repeats = self._plan, self._weights, self._checkpoint, 4
        zeros = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
        for source, label in ((weights, "device tensors"), (checkpoint, "a file")):
            plan.refit(zeros)
            plan.refit(source)
            plan.reset()
            self._require_verified(plan(self._inputs), f"a call after a refit from {label}")
        size = sum(weight.bytes for weight in plan.weights)
        origin, target = (torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(2))

        def refit(check: bool = True) -> None:
            for _ in range(repeats):
                plan.refit(weights, check=check)

        def copy() -> None:
            for _ in range(repeats):
                target.copy_(origin)

        def read_and_upload() -> None:
            for name, array in read_tensors(checkpoint).items():
                upload(zeros[name].data_ptr(), array, 0)

        runs = {"refit": refit, "unchecked": lambda: refit(check=False), "copy": copy}
        us = _medians(runs, 9, repeats, wait=True)
        us |= _medians({"file": lambda: plan.refit(checkpoint), "upload": read_and_upload}, 3, 1, wait=True)
        return [
            ("refit from device tensors", us["refit"], "device copy", us["copy"]),
            ("refit from device tensors, check=False", us["unchecked"], "device copy", us["copy"]),
            ("refit from a cached file", us["file"], "map and upload", us["upload"]),
        ]

    def _sized_bursts(self) -> list[list[Call]]:
        """Calls at sizes that no other has had, along the longest dim. Empty if it has too few."""
        largest, calls, held = self._plan.buckets[-1], [], 0
        if not largest or self._plan.state:
            return []
        dim = max(largest, key=largest.__getitem__)
        for size in range(self._dims[dim] + 1, largest[dim] + 1)[: (_CALL_ROUNDS + 1) * _BURST]:
            dims = self._dims | {dim: size}
            if not all(evaluate(each.holds, dims) for each in self._reference.conditions):
                continue
            held += sum(each.bytes(dims) for each in (*self._plan.inputs, *self._plan.outputs))
            if held > _MOST_FRESH_BYTES:
                break
            out = {
                each.name: torch.zeros(resolve(each.shape, dims), dtype=_dtype(each), device="cuda")
                for each in self._plan.outputs
            }
            calls.append(Call(dims, self._draw(dims), out))
        bursts = [calls[end - _BURST : end] for end in range(_BURST, len(calls) + 1, _BURST)]
        return bursts if len(bursts) > 1 else []

    def _draw(self, dims: Mapping[str, int]) -> Tensors:
        inputs = enumerate(self._plan.inputs)
        return {each.name: _random(each, dims, self._spread[each.name], seed) for seed, each in inputs}

    def _verify(self, inputs: Tensors, result: Any) -> dict[str, Any]:
        found, check = _on_host(self._named(result)), HostCheck(self._reference, _on_host(inputs))
        if fault := check.verify(found, find_gpu(self._plan.device)).fault:
            raise CheckError(f"{self._plan.name}: {fault}")
        return found

    def _named(self, result: Any) -> Tensors:
        return result if isinstance(result, dict) else {self._plan.outputs[0].name: result}

    def _require_verified(self, result: Any, what: str) -> None:
        self._require_bits(result, self._verified, what)

    def _require_bits(self, result: Any, wanted: Mapping[str, Any], what: str) -> None:
        for name, array in _on_host(self._named(result)).items():
            if array.tobytes() != wanted[name].tobytes():
                raise CheckError(f"{self._plan.name}: {what} changed the bits of '{name}'")
