"""Judging one call's outputs with the NumPy reference."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from kimectl.base.dtypes import Array, find_dtype
from kimectl.base.sizes import resolve
from kimectl.base.tensors import Tensor
from kimectl.ir import ops
from kimectl.ir.evaluation import evaluate, run_definitions
from kimectl.ir.graph import Definition
from kimectl.plan.model import Plan
from kimectl.runtime.arrays import host_view, upload
from kimectl.runtime.call import resolve_request
from kimectl.runtime.core.device import Gpu, context_of
from kimectl.spec.check import check_spec
from kimectl.tensorio.values import whole
from kimectl.verify.by_lines import Allocations, bind_bucket, first_wrong_line
from kimectl.verify.live import LiveLines
from kimectl.verify.samples import tensor_seed
from kimectl.verify.tolerance import (
    NOISE,
    Comparison,
    compare_arrays,
    compare_draws,
    foreign_tolerance,
    line_tolerance,
)

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Findings:
    outputs: Mapping[str, Comparison]
    wrong_line: str = ""

    @property
    def fault(self) -> str:
        faults = [f"'{name}' {each.fault}" for name, each in self.outputs.items() if each.fault]
        return self.wrong_line or "; ".join(faults)


class HostCall:
    """A plan that has its weights, and inputs that it accepts, as the reference reads them.

    `state` is as the call finds it. It is otherwise as a load leaves it: zeros, at the default sizes.
    """

    def __init__(self, plan: Plan, inputs: Arrays, state: Arrays | None = None) -> None:
        self.plan, self.spec = plan, check_spec(plan.spec, plan.name)
        self._views = {name: host_view(array) for name, array in inputs.items()}
        zeros = {
            each.name: np.zeros(resolve(each.shape, plan.state_dims), each.dtype.numpy) for each in plan.state
        }
        self.state = zeros | dict(state or {})
        self.dims = resolve_request(plan, self._views).dims | {
            str(each.shape[0]): len(self.state[each.name])
            for each in plan.state
            if plan.state_dims.keys() & each.shape
        }
        self.inputs = {
            each.name: np.asarray(inputs[each.name], order="C").reshape(resolve(each.shape, self.dims))
            for each in plan.inputs
        }

    @cached_property
    def tensors(self) -> dict[str, Array]:
        """The inputs, the state and the weights."""
        return (
            self.inputs
            | self.state
            | {each.name: whole(each, self.plan.values[each.name]) for each in self.plan.weights}
        )

    def shapes(self, names: Collection[str]) -> dict[str, tuple[int, ...]]:
        """Those that these lines would have as outputs, in the spec's order."""
        lines = (line.output for line in self.spec.graph.definitions if line.name in names)
        outputs = tuple(Tensor(line.buffer, line.shape, line.dtype) for line in lines)
        versions = self.spec.graph.versions
        sized = tuple(
            replace(each, shape=resolve(each.shape, self.dims)) if each.name in versions else each
            for each in outputs
        )
        return resolve_request(replace(self.plan, outputs=sized), self._views).shapes


class HostCheck(HostCall):
    """It judges the lines that the outputs and the state need, and any that `lines` names."""

    def __init__(
        self, plan: Plan, inputs: Arrays, lines: Collection[str] = (), state: Arrays | None = None
    ) -> None:
        super().__init__(plan, inputs, state)
        graph = self.spec.graph
        self._lines = {line.name: line for line in graph.behind([*graph.results, *lines])}
        self._disturbed: dict[tuple[tuple[str, ...], int], Array] = {}

    @cached_property
    def _right(self) -> LiveLines[Array]:
        return LiveLines(self.spec.graph, self.tensors, partial(run_definitions, dims=self.dims))

    def verify(self, outputs: Arrays, gpu: Gpu) -> Findings:
        """The outputs that the plan gave on this GPU, and each of its launches on the reference's inputs."""
        with context_of(gpu):
            memory = Allocations()
            bound = bind_bucket(self.plan, self.inputs | self.state, self.dims, gpu, memory, in_arena=True)

            def check(name: str, known: Collection[str]) -> str:
                self._right.advance(known)
                self._disturbed.clear()
                if not (right := self._right[name]).size:
                    return ""
                result = bound.download(line := self._lines[name].output)
                upload(bound.address(line), np.asarray(right, order="C"), bound.stream.handle)
                return self.compare(name, result, known).fault

            wrong = first_wrong_line(bound, self.spec.graph, check)
            bound.stream.synchronize()
        return Findings(self._compare_outputs(outputs), wrong)

    def _compare_outputs(self, outputs: Arrays) -> dict[str, Comparison]:
        return {
            name: self.compare_draws(name, array, outputs) or self.compare(name, array)
            for name, array in outputs.items()
        }

    def expect(self, outputs: Arrays, expected: Arrays) -> Findings:
        """Outputs and inner lines beside those of another program, which rounds in other places."""
        found = {}
        for name, array in expected.items():
            stored = find_dtype(array.dtype.name)
            allowed = foreign_tolerance(self.spec, self._lines[name], [stored] if stored else [])
            compared = self.compare_within(name, outputs[name], array, allowed)
            found[name] = self._allowing_drift(name, compared, foreign=True)
        return Findings(found)

    def compare(self, name: str, result: Array, known: Collection[str] = ()) -> Comparison:
        """For a result computed from the inputs, the weights and the right values of `known` lines."""
        line = self._lines[name]
        if line.value.op is ops.SAMPLE:
            settled = {each: self._right[each] for each in line.reads if each in known}
            if found := self.compare_draws(name, result, settled):
                return found
        found = self.compare_within(name, result, self._right[name], line_tolerance(line))
        return self._allowing_drift(name, found, known)

    def compare_draws(self, name: str, ids: Array, lines: Arrays) -> Comparison | None:
        """For a line that is a `sample`, if `lines` has the very values that it read."""
        line, tensors = self._lines[name], self.tensors | dict(lines)
        if line.value.op is not ops.SAMPLE or not tensors.keys() >= set(line.reads):
            return None
        arguments = [
            np.asarray(
                tensors[each.name] if each.source else evaluate(each, tensors, self.dims), each.dtype.numpy
            ).reshape(resolve(each.shape, self.dims))
            for each in line.value.args
        ]
        return compare_draws(line.value, ids.reshape(-1), arguments)

    def compare_within(self, name: str, result: Array, wanted: Array, allowed: float) -> Comparison:
        found = compare_arrays(result, wanted, allowed)
        return found if name in self.spec.graph.outputs else found.inner()

    def _allowing_drift(
        self, name: str, found: Comparison, known: Collection[str] = (), foreign: bool = False
    ) -> Comparison:
        if not found.fault or len(lines := self.spec.graph.behind([name], known)) < 2:
            return found

        def trial(seed: int) -> Comparison:
            if (key := (tuple(line.name for line in lines), seed)) not in self._disturbed:
                values = run_definitions(lines, self._right.before(lines), self.dims, partial(_disturb, seed))
                (self._disturbed[key],) = (value for each, value in values if each == name)
            return compare_arrays(self._disturbed[key], self._right[name], found.tolerance)

        return found.allowing_drift(trial, foreign)


def _disturb(seed: int, line: Definition, value: Array) -> Array:
    random = np.random.default_rng(tensor_seed(line.name, seed))
    return np.asarray(value * random.normal(1, NOISE * line_tolerance(line), value.shape))
