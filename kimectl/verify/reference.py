"""A spec's random tensors at one size, and the right value of each of its lines, on the device."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import evaluate, resolve
from kimectl.base.tensors import Tensor, Weight
from kimectl.families.table import ranked_choices
from kimectl.families.task import Dims, Task
from kimectl.ir.graph import Definition, Graph
from kimectl.ir.operand import Operand
from kimectl.planner.kernels import build_all
from kimectl.runtime.arrays import download, upload
from kimectl.runtime.call import check_conditions
from kimectl.runtime.core.resources import DeviceMemory
from kimectl.runtime.core.weights import DeviceValues
from kimectl.spec.model import Spec
from kimectl.tensorio.quantize import dequantize
from kimectl.tensorio.values import ArrayValues, QuantizedValues, Values, quantization_error, row_chunks
from kimectl.verify.device_arrays import DeviceArray
from kimectl.verify.device_ops import DeviceEvaluator
from kimectl.verify.live import LiveLines
from kimectl.verify.samples import Distribution, distributions, random_array, tensor_seed
from kimectl.verify.tolerance import NOISE, Comparison, line_tolerance
from kimectl.verify.tools import DeviceTools

_CHUNK_BYTES = 1 << 20


class DeviceReference:
    """A line is computed when it is wanted. `values` are real weights, to use in place of random ones."""

    def __init__(
        self,
        tools: DeviceTools,
        spec: Spec,
        dims: Dims,
        values: Mapping[str, Values] | None = None,
        seed: int = 0,
    ) -> None:
        check_conditions(spec.name, spec.conditions, dims)
        self.tools, self.spec, self.dims = tools, spec, dims
        self.lines = {line.name: line for line in spec.lines}
        self.tensors: dict[str, Operand] = {}
        self.sizes: dict[str, int] = {}
        self._disturbed: dict[tuple[tuple[str, ...], int], DeviceArray] = {}
        self._scratch = Graph((), (), (), ())
        graph = spec.graph.live()
        self._declare(replace(each, quantization=None) for each in graph.buffers.values())
        given = {
            each.buffer: _allocated(resolve(each.shape, dims), each.dtype)
            for each in (*graph.inputs, *graph.weights)
        }
        self._live = LiveLines(graph, given, partial(_run_lines, tools, dims))

        for name, distribution in distributions(spec).items():
            operand, address = self.tensors[name], self.address(name)
            if not distribution.on_host:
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

        tools.stream.synchronize()

    def add_scratch(self, tasks: Sequence[Task]) -> None:
        """Adds the values that a plan holds inside its lines, so that a launch can run alone.

        These do come from the planner, as `exact_tasks`. No line's value depends on them.
        """
        self._scratch = Graph((), (), tuple(tasks), ())
        self._declare(task.output for task in tasks)

    def address(self, name: str) -> int:
        """Of a tensor's right value, which stays there until `keep` or `advance` lets it go."""
        self.compute([name])
        return self._live.held[name].address

    def compute(self, names: Iterable[str]) -> None:
        """Several at once, so that the lines on their way are evaluated only once."""
        tools, live = self.tools, self._live
        missing = {name for name in names if name not in live.held}
        tasks = [each for each in self._scratch.behind(missing, live.held) if isinstance(each, Task)]
        live.compute(self.lines.keys() & missing.union(*(task.reads for task in tasks)))
        if not tasks:
            return
        target = tools.gpu.target
        jobs = [ranked_choices(task, self.dims, target)[0].kernel(task, target) for task in tasks]
        live.held |= {task.name: _allocated([self.sizes[task.name]], DType.U8) for task in tasks}
        addresses = {name: array.address for name, array in live.held.items()}
        for built in build_all([(job, self.dims) for job in jobs]):
            tools.code.add(built.kernel)
            tools.code.launcher(built.launch, self.dims)(addresses, tools.stream.handle)

    def keep(self, names: Collection[str]) -> None:
        """Frees the other lines, but for the outputs."""
        self._live.keep(names)
        self._disturbed.clear()

    def advance(self, known: Collection[str]) -> None:
        """Frees the lines that nothing after the `known` ones reads."""
        self._live.advance(known)
        self._disturbed.clear()

    def compare(
        self, name: str, address: int, tolerance: float, known: Collection[str] = (), foreign: bool = False
    ) -> Comparison:
        """For a result computed from the inputs, the weights and the right values of `known` lines."""

        def beside(address: int) -> Comparison:
            found = self.tools.compare(address, self.address(name), self.tensors[name], self.dims, tolerance)
            return found if name in self.spec.graph.outputs else found.inner()

        found = beside(address)
        if not found.fault or len(lines := self.spec.graph.behind([name], known)) < 2:
            return found
        return found.allowing_drift(lambda seed: beside(self._disturbed_value(lines, seed).address), foreign)

    def _disturbed_value(self, lines: Sequence[Definition], seed: int) -> DeviceArray:
        """The last of these lines, with noise on each."""
        if (key := (tuple(line.name for line in lines), seed)) not in self._disturbed:
            values = _run_lines(self.tools, self.dims, lines, self._live.before(lines), seed)
            (self._disturbed[key],) = (value for name, value in values if name == lines[-1].name)
        return self._disturbed[key]

    def _declare(self, tensors: Iterable[Operand]) -> None:
        for operand in tensors:
            self.tensors[operand.buffer] = operand
            self.sizes[operand.buffer] = evaluate(operand.bytes, self.dims)

    def _load(self, weight: Weight, values: Values | None) -> Values | DeviceValues:
        """Gives the reference a weight's value, which for a quantised one is the host's dequantised one."""
        address, stream = self.address(weight.name), self.tools.stream.handle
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


def _allocated(shape: Sequence[int], dtype: DType) -> DeviceArray:
    """Not from the stream's pool, since the collector may free it while that stream is being captured."""
    memory = DeviceMemory(max(math.prod(shape), 1) * dtype.bytes, "the reference")
    return DeviceArray.dense(memory.address, dtype, shape, memory)


def _run_lines(
    tools: DeviceTools,
    dims: Dims,
    lines: Sequence[Definition],
    given: Mapping[str, DeviceArray],
    noise_seed: int | None = None,
) -> Iterator[tuple[str, DeviceArray]]:
    on, arrays = tools.math, dict(given)
    evaluator = DeviceEvaluator(on, arrays, dims)
    last_reader = {name: line for line in lines for name in line.reads}

    def stored(line: Definition) -> DeviceArray:
        result = _allocated(resolve(line.output.shape, dims), line.output.dtype)
        value = evaluator.evaluate(line.value)
        if noise_seed is None:
            return on.map("copy", value, out=result)
        factors, spread = on.empty(result.shape), Distribution(1, NOISE * line_tolerance(line))
        seed = tensor_seed(line.name, noise_seed)
        tools.fill(factors.address, factors.dtype, math.prod(result.shape), spread, seed)
        return on.map("mul", value, factors, out=result)

    for line in lines:
        arrays[line.name] = stored(line)
        yield line.name, arrays[line.name]
        for name in line.reads:
            if last_reader[name] is line:
                del arrays[name]


def _quantized(weight: Weight, given: Array) -> Values:
    lazy = QuantizedValues(weight, ArrayValues(replace(weight, quantization=None), lambda: given))
    with ThreadPoolExecutor() as pool:
        small = np.concatenate(
            list(pool.map(lambda chunk: lazy.rows(*chunk), row_chunks(weight, _CHUNK_BYTES)))
        )
    return ArrayValues(weight.held, lambda: small, error=lazy.error)
