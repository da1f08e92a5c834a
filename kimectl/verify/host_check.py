"""Judging one call's outputs with the NumPy reference."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from kimectl.base.dtypes import Array, find_dtype
from kimectl.base.sizes import resolve
from kimectl.plan.model import Plan
from kimectl.runtime.arrays import download, host_view, upload
from kimectl.runtime.call import resolve_request
from kimectl.runtime.core.device import Gpu, context_of
from kimectl.spec.check import check_spec
from kimectl.spec.model import Line
from kimectl.spec.reference import reference_lines, run_reference
from kimectl.tensorio.values import whole
from kimectl.verify.by_lines import Allocations, BoundBucket, bind_bucket
from kimectl.verify.samples import tensor_seed
from kimectl.verify.tolerance import NOISE, Comparison, compare_arrays, foreign_tolerance, line_tolerance

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Findings:
    outputs: Mapping[str, Comparison]
    wrong_line: str = ""

    @property
    def fault(self) -> str:
        faults = [f"'{name}' {each.fault}" for name, each in self.outputs.items() if each.fault]
        return self.wrong_line or "; ".join(faults)


class HostCheck:
    """For a plan that has its weights, on inputs that it accepts."""

    def __init__(self, plan: Plan, inputs: Arrays) -> None:
        self._plan, self._spec = plan, check_spec(plan.spec, plan.name)
        self._lines = {line.tensor.name: line for line in self._spec.lines}
        self._dims = resolve_request(plan, {name: host_view(array) for name, array in inputs.items()}).dims
        self._inputs = {
            each.name: np.asarray(inputs[each.name], order="C").reshape(resolve(each.shape, self._dims))
            for each in plan.inputs
        }
        self._tensors = self._inputs | {
            each.name: whole(each, plan.values[each.name]) for each in plan.weights
        }
        self._runs: dict[int | None, Arrays] = {}  # the reference's outputs, by the seed of their noise

    def verify(self, outputs: Arrays, gpu: Gpu) -> Findings:
        """The outputs that the plan gave on this GPU, and each of its lines on the reference's inputs."""
        wrong, memory, reference = "", Allocations(), {}
        with context_of(gpu):
            bound = bind_bucket(self._plan, self._inputs, self._dims, gpu, memory)
            for line, right in reference_lines(self._spec, self._tensors):
                if line.tensor.name in outputs:
                    reference[line.tensor.name] = right
                if not wrong and (fault := _check_line(bound, line, right)):
                    wrong = f"line '{line.tensor.name}' {fault}"
            bound.stream.synchronize()
        self._runs[None] = reference
        return Findings(
            {name: self._compare(name, array, reference[name]) for name, array in outputs.items()}, wrong
        )

    def expect(self, outputs: Arrays, expected: Arrays) -> Findings:
        """The outputs beside those of another program, which rounds in other places."""
        found = {}
        for name, array in expected.items():
            stored = find_dtype(array.dtype.name)
            allowed = foreign_tolerance(self._spec, self._lines[name], [stored] if stored else [])
            found[name] = self._compare(name, outputs[name], array, allowed)
        return Findings(found)

    def _compare(self, name: str, result: Array, wanted: Array, foreign: float | None = None) -> Comparison:
        allowed = line_tolerance(self._lines[name]) if foreign is None else foreign
        found = compare_arrays(result, wanted, allowed)
        if len(self._spec.lines_behind([name])) == 1:
            return found
        return found.allowing_drift(
            lambda seed: compare_arrays(self._run(seed)[name], self._run(None)[name], allowed),
            foreign=foreign is not None,
        )

    def _run(self, seed: int | None) -> Arrays:
        if seed not in self._runs:
            disturb = None if seed is None else partial(_disturb, seed)
            self._runs[seed] = run_reference(self._spec, self._tensors, disturb)
        return self._runs[seed]


def _disturb(seed: int, line: Line, value: Array) -> Array:
    random = np.random.default_rng(tensor_seed(line.tensor.name, seed))
    return np.asarray(value * random.normal(1, NOISE * line_tolerance(line), value.shape))


def _check_line(bound: BoundBucket, line: Line, right: Array) -> str:
    if (fault := bound.run_line(line.tensor)) or not right.size:
        return fault
    result, address = np.empty(right.shape, right.dtype), bound.addresses[line.tensor.name]
    download(result, address, bound.stream.handle)
    upload(address, right, bound.stream.handle)
    return compare_arrays(result, right, line_tolerance(line)).inner().fault
