"""One run of ops as a plan, for given sizes."""

import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kimectl.backend.nodes import dense_order, factor_symbols, symbol_of
from kimectl.backend.options import Options
from kimectl.backend.report import Build
from kimectl.base.errors import InputError, MachineError
from kimectl.base.sizes import Size, format_size
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.build.builder import Builder, LockFile
from kimectl.importers.exported.graphs import Reader
from kimectl.importers.exported.tensors import dtype_of
from kimectl.importers.traced import views
from kimectl.importers.traced.graph import Traced, Value
from kimectl.importers.traced.writer import Imported, write_spec
from kimectl.plan.model import Bucket, Plan, Program
from kimectl.runtime.core.device import find_gpu

# With more inputs than this, copying each into a fixed buffer costs more than binding it.
_MOST_MOVED = 8


@dataclass(frozen=True)
class Run:
    """Its inputs are the sizes of its symbols, then Python's other numbers, then tensors."""

    module: Any
    device: Any
    inputs: Sequence[Any]  # examples, as are the outputs
    outputs: Sequence[Any]
    size_count: int
    scalar_count: int  # the sizes included
    numbers: Sequence[int]  # the inputs that are tensors of no axes, on the host
    guarded: Collection[int]  # those whose dtypes and strides Dynamo checks before each call

    @property
    def sizes(self) -> Sequence[Any]:
        return self.inputs[: self.size_count]

    def first_axes(self) -> dict[int, int]:
        """For each size that is an axis of an input, or a factor of one, the lowest such axis."""
        places = {symbol_of(size): index for index, size in enumerate(self.sizes)}
        found: dict[int, int] = {}
        axes = [pair for tensor in self.inputs[self.scalar_count :] for pair in enumerate(tensor.shape)]
        for axis, size in sorted(axes, key=lambda pair: (symbol_of(pair[1]) is None, pair[0])):
            for symbol in factor_symbols(size):
                found.setdefault(places[symbol], axis)
        return found

    def in_pytorch(self, arguments: Sequence[Any]) -> Sequence[Any]:
        results: Sequence[Any] = self.module.forward(*arguments)
        return results


@dataclass(frozen=True)
class Request:
    """Each part is by the places of a run's inputs."""

    buckets: Mapping[int, int]
    twins: Mapping[int, int]  # sizes that must equal an earlier one, and share its dim
    fixed: Mapping[int, Any]  # the other sizes, and the numbers that become constants
    frozen: Collection[int]


@dataclass(frozen=True)
class Built:
    request: Request
    plan: Plan  # it lacks the frozen weights
    dims: Mapping[str, int]  # the place of each among the run's inputs, as for the next two
    inputs: Mapping[str, int]
    weights: Mapping[str, int]  # by their `from:` names
    report: Build


def memory_order(tensor: Any) -> tuple[int, ...]:
    """A plan takes and gives a tensor with its axes in this order, so a channels-last one is not copied."""
    return dense_order(tensor) or tuple(range(tensor.dim()))


def build(run: Run, request: Request, arguments: Sequence[Any], options: Options) -> Built:
    names = _dim_names(run, request)
    imported = _imported(run, request, arguments, names)
    places = {f"input_{index}": index for index in range(len(run.inputs))}
    inputs = {own: places[name] for name, own in imported.inputs.items()}
    weights = {each.source: places[each.source] for each in imported.spec.weights if each.source in places}
    warnings: list[str] = []
    plan = _plan(imported, weights, run.device, options, warnings)
    program = plan.programs[0]
    launches = len(program.call_steps(program.buckets[0])) if program.kernels else None
    report = Build(_sizes_text(run, request, names), imported.text, launches, tuple(warnings))
    dims = {name: names.index(name) for name in program.buckets[0].dims}
    return Built(request, plan, dims, inputs, weights, report)


def _sizes_text(run: Run, request: Request, names: Sequence[str]) -> str:
    axes, parts = run.first_axes(), []
    for index, name in enumerate(names):
        if name.startswith("size"):
            name = f"axis {axes[index]}" if index in axes else "an integer"
        if index in request.buckets:
            parts.append(f"{name} up to {request.buckets[index]}")
        elif index in request.fixed:
            parts.append(f"{name} = {request.fixed[index]}")
    return ", ".join(parts)


def _declare_sizes(reader: Reader, run: Run, request: Request) -> None:
    """Past the second axis, a dim is named after its owner, so sizes with one owner are one dim."""
    axes, joined = run.first_axes(), {*request.twins, *request.twins.values()}
    for index, size in enumerate(run.sizes):
        axis = 2 if index in joined else axes.get(index, 2)
        reader.symbols.declare(size, f"size{request.twins.get(index, index)}", axis)


def _dim_names(run: Run, request: Request) -> list[str]:
    _declare_sizes(reader := Reader(Traced("sizes")), run, request)
    return [str(reader.symbols.size(size)) for size in run.sizes]


def _imported(run: Run, request: Request, arguments: Sequence[Any], names: Sequence[str]) -> Imported:
    dims = {
        name: [request.buckets[index]] if index in request.buckets else request.fixed[index]
        for index, name in enumerate(names)
        if index not in request.twins
    }
    reader = Reader(traced := Traced("graph", given=dims))
    _declare_sizes(reader, run, request)
    given = []
    for index, example in enumerate(run.inputs):
        if index in request.frozen:
            given.append(reader.weight(f"input_{index}", arguments[index]))
        elif index < run.scalar_count:
            given.append(example if isinstance(example, torch.SymInt) else arguments[index])
        elif index in request.fixed:
            given.append(traced.number(request.fixed[index], dtype_of(example.dtype)))
        else:
            given.append(_input(reader, f"input_{index}", example))
    results = reader.run(run.module, given)
    traced.check()
    for index, (result, example) in enumerate(zip(results, run.outputs, strict=True)):
        traced.output(f"output_{index}", views.permute(result, memory_order(example)))
    may_move = bool(request.frozen) and len(traced.inputs) <= _MOST_MOVED
    return write_spec(traced, device_sizes=None if may_move else False)


def _input(reader: Reader, name: str, example: Any) -> Value:
    shape, dtype, order = reader.symbols.shape(example), dtype_of(example.dtype), memory_order(example)
    if 0 in shape:
        return reader.traced.full(shape, 0, dtype)
    stored = [shape[axis] for axis in order]
    given = reader.traced.input(name, [factor for size in stored for factor in _factors(size)], dtype)
    return views.permute(views.reshape(given, stored), views.inverse(order))


def _factors(size: Size) -> list[Size]:
    """An axis of a plan's input is a number or one dim, so a product becomes several axes."""
    if not isinstance(size, tuple):
        return [size]
    if size[0] != "*":
        raise InputError(f"an axis of an input is {format_size(size)}")
    return _factors(size[1]) + _factors(size[2])


def _plan(
    imported: Imported, frozen: Collection[str], device: Any, options: Options, warnings: list[str]
) -> Plan:
    spec, is_gpu = imported.spec, device.type == "cuda"
    values = imported.values([each for each in spec.weights if each.source not in frozen])
    if not is_gpu and options.arch is None:  # the reference needs no kernels
        program = Program(
            DEFAULT_TARGET.name, (), (), tuple(Bucket(dims, (), (), 0, 0) for dims in spec.buckets)
        )
        tensors = spec.inputs, spec.outputs, spec.weights
        return Plan(spec.name, spec.document, *tensors, (program,), values, conditions=spec.conditions)
    tunes, arch = options.tune and is_gpu, options.arch or find_gpu(str(device)).target.name
    lock = _lock(options.lock, imported.text, tunes, warnings) if options.lock is not None else None
    with Builder(warnings.append, arch=arch, tune=tunes, device=str(device)) as builder:
        return builder.build(spec, values, lock)


def _lock(folder: Any, text: str, tunes: bool, warnings: list[str]) -> LockFile | None:
    path = Path(folder, f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.lock")
    if tunes:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise MachineError(f"cannot make the folder {folder} for locks: {error.strerror}") from None
    elif not path.exists():
        warnings.append(f"it is not tuned, since there is no {path}; the option tune writes it")
        return None
    return LockFile(path, named=True)
