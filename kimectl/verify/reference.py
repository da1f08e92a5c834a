"""A spec's random tensors at one size, and the right value of each of its lines, on the device."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.sizes import evaluate, resolve, round_up
from kimectl.base.targets import Target
from kimectl.base.tensors import Tensor, Weight
from kimectl.families.stored import Stored
from kimectl.families.table import Choice, ranked_choices
from kimectl.families.task import Dims, Task
from kimectl.planner.kernels import build_all
from kimectl.planner.lower import Lowered, lower_exactly
from kimectl.runtime.arrays import download, upload
from kimectl.runtime.core.resources import DeviceMemory
from kimectl.runtime.core.weights import DeviceValues
from kimectl.spec.model import Line, Spec
from kimectl.tensorio.quantize import dequantize
from kimectl.tensorio.values import ArrayValues, QuantizedValues, Values, quantization_error, row_chunks
from kimectl.verify.device_arrays import DeviceArray
from kimectl.verify.device_ops import DeviceEvaluator
from kimectl.verify.samples import Distribution, distributions, random_array, tensor_seed
from kimectl.verify.tolerance import NOISE, Comparison, line_tolerance
from kimectl.verify.tools import DeviceTools

_CHUNK_BYTES = 1 << 20


def scratch_choices(lowered: Lowered, dims: Dims, target: Target) -> list[tuple[Task, Choice]]:
    tasks = [task for task in lowered.folds + lowered.tasks if task.output.role != "line"]
    return [(task, ranked_choices(task, dims, target)[0]) for task in tasks]


class DeviceReference:
    """`values` are real weights, to use in place of random ones."""

    def __init__(
        self,
        tools: DeviceTools,
        spec: Spec,
        dims: Dims,
        values: Mapping[str, Values] | None = None,
        seed: int = 0,
    ) -> None:
        self.tools, self.spec, self.dims = tools, spec, dims
        self.lines = {
            line.tensor.name: line for line in spec.lines_behind(each.name for each in spec.outputs)
        }
        self.tensors: dict[str, Stored] = {}
        self.sizes: dict[str, int] = {}
        self.addresses: dict[str, int] = {}
        self._memory: list[DeviceMemory] = []
        self._disturbed: dict[int, dict[str, DeviceArray]] = {}
        roles: dict[str, Iterable[Tensor | Weight]] = {"input": spec.inputs, "weight": spec.weights}
        roles["line"] = [line.tensor for line in self.lines.values()]
        self._allocate(
            [Stored(each.name, each.shape, each.dtype, role) for role in roles for each in roles[role]]
        )

        for name, distribution in distributions(spec).items():
            stored, address = self.tensors[name], self.addresses[name]
            if distribution.routed is None:
                count = self.sizes[name] // stored.dtype.bytes
                tools.fill(address, stored.dtype, count, distribution, tensor_seed(name, seed))
            else:
                ends = random_array(Tensor(name, stored.shape, stored.dtype), distribution, dims, seed)
                upload(address, ends, tools.stream.handle)
        # What a plan's slots are packed from.
        self.sources = {
            weight: self._load(weight, (values or {}).get(weight.name)) for weight in spec.weights
        }
        errors = [error for error in map(quantization_error, self.sources.values()) if error is not None]
        self.quantization_error = max(errors, default=None)

        self._arrays = {
            name: DeviceArray.dense(self.addresses[name], stored.dtype, resolve(stored.shape, dims))
            for name, stored in self.tensors.items()
        }
        reference = DeviceEvaluator(tools.math, self._arrays, dims)
        for name, line in self.lines.items():
            tools.math.map("copy", reference.evaluate(line.value), out=self._arrays[name])
        tools.stream.synchronize()

    def add_scratch(self, planned: Target) -> None:
        """Adds the values that this target's plan holds inside its lines, so that a launch can run alone.

        These do come from the planner, through its plain kernels in f64. No line's value depends on them.
        """
        tools, lowered = self.tools, lower_exactly(self.spec, planned)
        self._allocate([stored for name, stored in lowered.tensors.items() if name not in self.tensors])
        choices = scratch_choices(lowered, self.dims, tools.gpu.target)
        recipes = [choice.recipe(task, tools.gpu.target) for task, choice in choices]
        for built in build_all([(recipe, self.dims) for recipe in recipes]):
            tools.code.add(built.kernel)
            tools.code.launcher(built.launch, self.dims)(self.addresses, tools.stream.handle)
        tools.stream.synchronize()

    def compare(self, name: str, address: int, tolerance: float) -> Comparison:
        """For a result that was computed from the reference's own values of all that it reads."""
        found = self.tools.compare(address, self.addresses[name], self.tensors[name], self.dims, tolerance)
        return found if any(output.name == name for output in self.spec.outputs) else found.inner()

    def compare_output(self, name: str, address: int, tolerance: float, foreign: bool = False) -> Comparison:
        """For a result that was computed from the inputs and weights."""
        found = self.compare(name, address, tolerance)
        if len(self.spec.lines_behind([name])) == 1:
            return found
        return found.allowing_drift(
            lambda seed: self.compare(name, self._disturbed_outputs(seed)[name].address, tolerance), foreign
        )

    def _disturbed_outputs(self, seed: int) -> dict[str, DeviceArray]:
        if seed not in self._disturbed:
            arrays = dict(self._arrays)
            reference = DeviceEvaluator(self.tools.math, arrays, self.dims)
            for name, line in self.lines.items():
                arrays[name] = self._disturb(line, reference.evaluate(line.value), seed)
            self._disturbed[seed] = {each.name: arrays[each.name] for each in self.spec.outputs}
        return self._disturbed[seed]

    def _disturb(self, line: Line, value: DeviceArray, seed: int) -> DeviceArray:
        name, math = line.tensor.name, self.tools.math
        factors, spread = math.empty(self._arrays[name].shape), Distribution(1, NOISE * line_tolerance(line))
        count = self.sizes[name] // line.tensor.dtype.bytes
        self.tools.fill(factors.address, factors.dtype, count, spread, tensor_seed(name, seed))
        return math.map("mul", value, factors, out=math.empty(factors.shape, line.tensor.dtype))

    def _allocate(self, tensors: list[Stored]) -> None:
        sizes = {stored.name: evaluate(stored.bytes, self.dims) for stored in tensors}
        self._memory.append(
            DeviceMemory(sum(round_up(size, 256) for size in sizes.values()), "the reference")
        )
        address = self._memory[-1].address
        for stored in tensors:
            self.tensors[stored.name], self.addresses[stored.name] = stored, address
            address += round_up(sizes[stored.name], 256)
        self.sizes |= sizes

    def _load(self, weight: Weight, values: Values | None) -> Values | DeviceValues:
        """Gives the reference a weight's value, which for a quantised one is the host's dequantised one."""
        address, stream = self.addresses[weight.name], self.tools.stream.handle
        if weight.quantization and not values:
            random = np.empty((weight.rows, weight.columns), weight.dtype.numpy)
            download(random, address, stream)
            values = _quantized(weight, random)
        if values:
            chunks = list(row_chunks(weight, _CHUNK_BYTES))
            parts: Iterator[Array] = (values.rows(*chunk) for chunk in chunks)
            with ThreadPoolExecutor() as pool:
                parts = pool.map(partial(dequantize, weight), parts) if weight.quantization else parts
                for (start, _), rows in zip(chunks, parts, strict=True):
                    upload(address + start * weight.columns * weight.dtype.bytes, rows, stream)
        return (
            values if values and weight.quantization else DeviceValues(address, weight.dtype, weight.columns)
        )


def _quantized(weight: Weight, given: Array) -> Values:
    lazy = QuantizedValues(weight, ArrayValues(replace(weight, quantization=None), lambda: given))
    with ThreadPoolExecutor() as pool:
        small = np.concatenate(
            list(pool.map(lambda chunk: lazy.rows(*chunk), row_chunks(weight, _CHUNK_BYTES)))
        )
    return ArrayValues(weight.held, lambda: small, error=lazy.error)
