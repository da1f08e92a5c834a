"""A spec's random tensors at one size, and the right value of each of its lines, on the device."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import evaluate, resolve
from kimectl.base.tensors import Tensor, Weight
from kimectl.families.table import ranked_choices
from kimectl.families.task import Dims, Task
from kimectl.ir import ops
from kimectl.ir.evaluation import releasing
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
from kimectl.verify.device_ops import DeviceEvaluator, fetched_arguments, on_host
from kimectl.verify.live import LiveLines
from kimectl.verify.paging import sample_state_dims
from kimectl.verify.samples import Distribution, distributions, random_array, tensor_seed
from kimectl.verify.tolerance import NOISE, Comparison, compare_draws, line_tolerance
from kimectl.verify.tools import DeviceTools

_CHUNK_BYTES = 1 << 20

# By name: the reference's array, and what a plan's slot is packed from.
LoadedWeights = Mapping[str, tuple[DeviceArray, Values | DeviceValues]]


class DeviceReference:
    """A line is computed when it is wanted. `values` are real weights, to use in place of random ones.

    The state is random too, and has the size that suits the sample, whatever `dims` says of it.
    `weights` are those of an earlier reference of the same spec, values and seed.
    """

    def __init__(
        self,
        tools: DeviceTools,
        spec: Spec,
        dims: Dims,
        values: Mapping[str, Values] | None = None,
        seed: int = 0,
        weights: LoadedWeights | None = None,
    ) -> None:
        check_conditions(spec.name, spec.conditions, dims)
        spec.require_references()
        self.tools, self.spec = tools, spec
        self.dims = {name: size for name, size in dims.items() if name not in spec.state_dims}
        self.state_dims = sample_state_dims(spec, self.dims)
        self.all_dims = dims = self.dims | self.state_dims
        self.lines = {line.name: line for line in spec.lines}
        self.tensors: dict[str, Operand] = {}
        self.sizes: dict[str, int] = {}
        self._trials: dict[Hashable, dict[str, Comparison]] = {}
        self._scratch = Graph((), (), (), ())
        graph = spec.graph.live()
        self._declare(replace(each, quantization=None) for each in graph.buffers.values())
        kept, spread = weights or {}, distributions(spec)
        given = {
            each.buffer: kept[each.buffer][0]
            if each.buffer in kept
            else self._drawn(each, spread[each.buffer], seed)
            for each in (*graph.inputs, *graph.weights, *graph.state)
        }
        self._live = LiveLines(graph, given, partial(_run_lines, tools, dims))
        # What a plan's slots are packed from.
        self.sources = {
            each: kept[each.name][1] if each.name in kept else self._load(each, (values or {}).get(each.name))
            for each in spec.weights
        }
        # Indices may depend on the sizes.
        self.weights: LoadedWeights = {
            each.name: (given[each.name], source)
            for each, source in self.sources.items()
            if not spread[each.name].on_host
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
        launched = [task for task in tasks if task.value.op is not ops.PYTHON]
        jobs = [ranked_choices(task, self.all_dims, target)[0].kernel(task, target) for task in launched]
        live.held |= {task.name: _allocated([self.sizes[task.name]], DType.U8) for task in tasks}
        addresses = {name: array.address for name, array in live.held.items()}
        builds = iter(build_all([(job, self.all_dims) for job in jobs]))

        def array(each: Operand) -> DeviceArray:
            return DeviceArray.dense(addresses[each.buffer], each.dtype, resolve(each.shape, self.all_dims))

        for task in tasks:
            if task.value.op is ops.PYTHON:
                arguments = [array(each.operand) for each in task.value.args]
                value = on_host(tools.math, ops.at_sizes(task.value, self.all_dims), arguments)
                tools.math.map("copy", value, out=array(task.output))
                continue
            tools.code.add((built := next(builds)).kernel)
            tools.code.launcher(built.launch, self.all_dims)(addresses, tools.stream.handle)

    def keep(self, names: Collection[str]) -> None:
        """Frees the other lines, but for the outputs."""
        self._live.keep(names)

    def advance(self, known: Collection[str]) -> None:
        """Frees the lines that nothing after the `known` ones reads."""
        self._live.advance(known)

    def compare(
        self, name: str, address: int, tolerance: float, known: Collection[str] = (), foreign: bool = False
    ) -> Comparison:
        """For a result computed from the inputs, the weights and the right values of `known` lines."""
        return self.compare_all({name: address}, {name: tolerance}, known, foreign)[name]

    def compare_all(
        self,
        addresses: Mapping[str, int],
        tolerances: Mapping[str, float],
        known: Collection[str] = (),
        foreign: bool = False,
    ) -> dict[str, Comparison]:
        """For the results of one call, which `tolerances` names. They share the trials that measure drift."""
        graph = self.spec.graph
        results = {name: addresses[name] for name in tolerances}
        drawn = {name: each for name in results if (each := self._draws(name, results, known))}
        self.compute(others := [name for name in results if name not in drawn])

        def beside(name: str, address: int) -> Comparison:
            found = self.tools.compare(
                address, self.address(name), self.tensors[name], self.all_dims, tolerances[name]
            )
            return found if name in graph.outputs else found.inner()

        found = {name: beside(name, results[name]) for name in others}
        doubtful = {
            name: tolerances[name]
            for name in others
            if found[name].fault and len(graph.behind([name], known)) > 1
        }

        def trial(name: str, seed: int) -> Comparison:
            lines = graph.behind(doubtful, known)
            if (key := (*doubtful.items(), *(line.name for line in lines), seed)) not in self._trials:
                values = _run_lines(self.tools, self.all_dims, lines, self._live.before(lines), seed)
                self._trials[key] = {
                    each: beside(each, value.address) for each, value in values if each in doubtful
                }
            return self._trials[key][name]

        found |= {name: found[name].allowing_drift(partial(trial, name), foreign) for name in doubtful}
        return {name: drawn.get(name) or found[name] for name in results}

    def _draws(self, name: str, results: Mapping[str, int], known: Collection[str]) -> Comparison | None:
        """Ids from `sample` are judged by the very logits that they were drawn from, if those are at hand."""
        if not (line := self.lines.get(name)) or line.value.op is not ops.SAMPLE:
            return None
        if any(each in self.lines and each not in results and each not in known for each in line.reads):
            return None

        def array(name: str) -> DeviceArray:
            address, stored = results.get(name) or self.address(name), self.tensors[name]
            return DeviceArray.dense(address, stored.dtype, resolve(stored.shape, self.all_dims))

        on = self.tools.math
        evaluator = DeviceEvaluator(on, {each: array(each) for each in line.reads}, self.all_dims)
        arguments = fetched_arguments(on, line.value, [*map(evaluator.evaluate, line.value.args)])
        return compare_draws(line.value, on.fetched(array(name)), arguments)

    def _drawn(self, operand: Operand, distribution: Distribution, seed: int) -> DeviceArray:
        name, array = operand.buffer, _allocated(resolve(operand.shape, self.all_dims), operand.dtype)
        if distribution.on_host:
            values = random_array(
                Tensor(name, operand.shape, operand.dtype), distribution, self.all_dims, seed
            )
            upload(array.address, values, self.tools.stream.handle)
        else:
            self.tools.fill(
                array.address, array.dtype, math.prod(array.shape), distribution, tensor_seed(name, seed)
            )
        return array

    def _declare(self, tensors: Iterable[Operand]) -> None:
        for operand in tensors:
            self.tensors[operand.buffer] = operand
            self.sizes[operand.buffer] = evaluate(operand.bytes, self.all_dims)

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


class References:
    """Makes references. Successive ones of the same spec and values share their weights."""

    def __init__(self, tools: DeviceTools) -> None:
        self._tools = tools
        self._document: object = None
        self._values: object = None
        self._weights: LoadedWeights = {}

    def at(self, spec: Spec, dims: Dims, values: Mapping[str, Values] | None = None) -> DeviceReference:
        if spec.document != self._document or values is not self._values:
            self.clear()
        reference = DeviceReference(self._tools, spec, dims, values, weights=self._weights)
        self._document, self._values, self._weights = spec.document, values, reference.weights
        return reference

    def clear(self) -> None:
        self._weights = {}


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

    def stored(line: Definition) -> DeviceArray:
        result = _allocated(resolve(line.output.shape, dims), line.output.dtype)
        value = evaluator.evaluate(line.value)
        if noise_seed is None or line.value.op is ops.APPEND:
            return on.map("copy", value, out=result)
        factors, spread = on.empty(result.shape), Distribution(1, NOISE * line_tolerance(line))
        seed = tensor_seed(line.name, noise_seed)
        tools.fill(factors.address, factors.dtype, math.prod(result.shape), spread, seed)
        return on.map("mul", value, factors, out=result)

    for line, _ in releasing(lines, arrays):
        arrays[line.name] = stored(line)
        yield line.name, arrays[line.name]


def _quantized(weight: Weight, given: Array) -> Values:
    lazy = QuantizedValues(weight, ArrayValues(replace(weight, quantization=None), lambda: given))
    with ThreadPoolExecutor() as pool:
        small = np.concatenate(
            list(pool.map(lambda chunk: lazy.rows(*chunk), row_chunks(weight, _CHUNK_BYTES)))
        )
    return ArrayValues(weight.held, lambda: small, error=lazy.error)
