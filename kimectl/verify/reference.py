"""A spec's random tensors at one size, and the right value of each of its lines, on the device."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.sizes import evaluate, resolve, round_up
from kimectl.base.targets import Target
from kimectl.base.tensors import Tensor, Weight
from kimectl.families.table import ranked_choices
from kimectl.families.task import Dims
from kimectl.ir.graph import Definition
from kimectl.ir.operand import Operand
from kimectl.passes.pipeline import exact_tasks
from kimectl.planner.kernels import build_all
from kimectl.runtime.arrays import download, upload
from kimectl.runtime.core.resources import DeviceMemory
from kimectl.runtime.core.weights import DeviceValues
from kimectl.spec.model import Spec
from kimectl.tensorio.quantize import dequantize
from kimectl.tensorio.values import ArrayValues, QuantizedValues, Values, quantization_error, row_chunks
from kimectl.verify.device_arrays import DeviceArray
from kimectl.verify.device_ops import DeviceEvaluator
from kimectl.verify.samples import Distribution, distributions, random_array, tensor_seed
from kimectl.verify.tolerance import NOISE, Comparison, line_tolerance
from kimectl.verify.tools import DeviceTools

_CHUNK_BYTES = 1 << 20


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
        self.lines = {line.name: line for line in spec.lines}
        self.tensors: dict[str, Operand] = {}
        self.sizes: dict[str, int] = {}
        self.addresses: dict[str, int] = {}
        self._memory: list[DeviceMemory] = []
        self._disturbed: dict[tuple[tuple[str, ...], int], DeviceArray] = {}
        graph = spec.graph.live()
        self._allocate(
            list(graph.with_operands(lambda each: replace(each, quantization=None)).buffers.values())
        )

        for name, distribution in distributions(spec).items():
            operand, address = self.tensors[name], self.addresses[name]
            if distribution.routed is None:
                count = self.sizes[name] // operand.dtype.bytes
                tools.fill(address, operand.dtype, count, distribution, tensor_seed(name, seed))
            else:
                ends = random_array(Tensor(name, operand.shape, operand.dtype), distribution, dims, seed)
                upload(address, ends, tools.stream.handle)
        # What a plan's slots are packed from.
        self.sources = {
            weight: self._load(weight, (values or {}).get(weight.name)) for weight in spec.weights
        }
        errors = [error for error in map(quantization_error, self.sources.values()) if error is not None]
        self.quantization_error = max(errors, default=None)

        self._arrays = {
            name: DeviceArray.dense(self.addresses[name], operand.dtype, resolve(operand.shape, dims))
            for name, operand in self.tensors.items()
        }
        evaluator = DeviceEvaluator(tools.math, self._arrays, dims)
        for name, line in self.lines.items():
            tools.math.map("copy", evaluator.evaluate(line.value), out=self._arrays[name])
        tools.stream.synchronize()

    def add_scratch(self, planned: Target) -> None:
        """Adds the values that this target's plan holds inside its lines, so that a launch can run alone.

        These do come from the planner, through its plain kernels in f64. No line's value depends on them.
        """
        tools, tasks = self.tools, exact_tasks(self.spec, planned, skipped=self.lines)
        self._allocate([task.output for task in tasks])
        target = tools.gpu.target
        jobs = [ranked_choices(task, self.dims, target)[0].kernel(task, target) for task in tasks]
        for built in build_all([(job, self.dims) for job in jobs]):
            tools.code.add(built.kernel)
            tools.code.launcher(built.launch, self.dims)(self.addresses, tools.stream.handle)
        tools.stream.synchronize()

    def compare(
        self, name: str, address: int, tolerance: float, known: Collection[str] = (), foreign: bool = False
    ) -> Comparison:
        """For a result computed from the inputs, the weights and the right values of `known` lines."""

        def beside(address: int) -> Comparison:
            found = self.tools.compare(
                address, self.addresses[name], self.tensors[name], self.dims, tolerance
            )
            return found if name in self.spec.graph.outputs else found.inner()

        found = beside(address)
        if not found.fault or len(lines := self.spec.graph.behind([name], known)) < 2:
            return found
        return found.allowing_drift(lambda seed: beside(self._disturbed_value(lines, seed).address), foreign)

    def _disturbed_value(self, lines: Sequence[Definition], seed: int) -> DeviceArray:
        """The last of these lines, with noise on each."""
        if (key := (tuple(line.name for line in lines), seed)) not in self._disturbed:
            arrays = dict(self._arrays)
            evaluator = DeviceEvaluator(self.tools.math, arrays, self.dims)
            for line in lines:
                arrays[line.name] = self._disturb(line, evaluator.evaluate(line.value), seed)
            self._disturbed[key] = arrays[lines[-1].name]
        return self._disturbed[key]

    def _disturb(self, line: Definition, value: DeviceArray, seed: int) -> DeviceArray:
        name, math = line.name, self.tools.math
        factors, spread = math.empty(self._arrays[name].shape), Distribution(1, NOISE * line_tolerance(line))
        count = self.sizes[name] // line.output.dtype.bytes
        self.tools.fill(factors.address, factors.dtype, count, spread, tensor_seed(name, seed))
        return math.map("mul", value, factors, out=math.empty(factors.shape, line.output.dtype))

    def _allocate(self, tensors: list[Operand]) -> None:
        sizes = {operand.buffer: evaluate(operand.bytes, self.dims) for operand in tensors}
        self._memory.append(
            DeviceMemory(sum(round_up(size, 256) for size in sizes.values()), "the reference")
        )
        address = self._memory[-1].address
        for operand in tensors:
            self.tensors[operand.buffer], self.addresses[operand.buffer] = operand, address
            address += round_up(sizes[operand.buffer], 256)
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
