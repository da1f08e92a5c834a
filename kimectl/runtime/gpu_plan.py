"""A plan on a GPU."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from kimectl.dtypes import Array, DType
from kimectl.errors import InputError
from kimectl.files import StrPath
from kimectl.plan.model import Memory, Plan, Values
from kimectl.runtime.arrays import TORCH, Library, ambient_stream, device_view, library_of, stream_handle
from kimectl.runtime.device import Gpu, context_of
from kimectl.runtime.dlpack import device_of
from kimectl.runtime.driver import check, cuda
from kimectl.runtime.engine import Engine, Work
from kimectl.runtime.loaded import Arrays, LoadedPlan, values_on_host
from kimectl.runtime.programs import program_for
from kimectl.runtime.request import check_placement, find_bucket, resolve_request
from kimectl.runtime.staging import Staging
from kimectl.runtime.view import View
from kimectl.runtime.weights import DeviceValues, device_values
from kimectl.tensors import Weight

_MOST_CALLS = 1024


@dataclass(frozen=True)
class _Call:
    """A call whose arrays passed every check."""

    work: Work
    new: tuple[tuple[str, tuple[int, ...], DType], ...]  # the outputs to allocate
    empty: bool
    waits: bool  # some array's library cannot be ordered after the stream


@dataclass(frozen=True)
class _ReadBack:
    engine: Engine
    weight: Weight

    def rows(self, start: int, stop: int) -> Array:
        with self.engine.context:
            return self.engine.read(self.weight, start, stop)


class GpuPlan(LoadedPlan):
    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        super().__init__(plan, f"cuda:{gpu.ordinal}")
        program, context = program_for(plan, gpu), context_of(gpu)
        with context:
            self._engine = Engine(program, context)
            self._engine.load(
                {each: plan.values[each.name] for each in plan.weights if each.name in plan.values}
            )
        self._ordinal = gpu.ordinal
        self._calls: dict[tuple[Any, ...], _Call] = {}
        self._staging: list[Staging] = []
        self._idle_staging: defaultdict[int, list[Staging]] = defaultdict(list)

    def __call__(
        self, inputs: Arrays | None = None, /, *, out: Any = None, stream: Any = None, **named: Any
    ) -> Any:
        if inputs is not None or type(out) is not dict:
            given, out = self._named_arrays(inputs, named, out)
            named = dict(given)
        # Torch tensors that passed the checks once are known again by these, at a fraction of the cost.
        try:
            key = (
                len(out),
                *[(n, t.data_ptr(), t.shape, t.dtype, t.is_contiguous()) for n, t in (named | out).items()],
            )
        except (AttributeError, RuntimeError):
            key = ()
        if not (call := self._calls.get(key)):
            return self._check_and_run(named, out, stream, key)
        handle = TORCH.stream(self._ordinal) if stream is None else stream_handle(stream)
        return self._run(call, TORCH, named, out, handle)

    def _check_and_run(self, inputs: Arrays, out: Arrays, stream: Any, key: tuple[Any, ...]) -> Any:
        self._check_call(inputs, out)
        arrays = {**inputs, **out}
        if not any(library_of(array) is TORCH or device_of(array) is not None for array in arrays.values()):
            return self._run_on_host(inputs, out)
        for name, array in arrays.items():
            self._check_device(f"'{name}'", array)
        library = library_of(next(iter(arrays.values())))
        handle = library.stream(self._ordinal) if stream is None else stream_handle(stream)
        views = {name: device_view(array, library, handle) for name, array in arrays.items()}
        request = resolve_request(self._plan, views)
        check_placement(views, out)
        work = Work(
            request.bucket,
            tuple(request.dims.items()),
            tuple((name, view.address) for name, view in views.items()),
        )
        new = tuple(
            (each.name, request.shapes[each.name], each.dtype)
            for each in self.outputs
            if each.name not in out
        )
        call = _Call(
            work,
            new,
            all(0 in shape for shape in request.shapes.values()),
            not library.orders(arrays.values()),
        )
        if key:
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            self._calls[key] = call
        return self._run(call, library, inputs, out, handle)

    def _check_device(self, label: str, array: Any) -> None:
        if (device := device_of(array)) != self._ordinal:
            place = "is not on a GPU" if device is None else f"is on cuda:{device}"
            raise InputError(
                f"{label} {place}, but the plan is on {self.device}; "
                "move it to that device, or pass only NumPy arrays"
            )

    def _run(self, call: _Call, library: Library, inputs: Arrays, out: Arrays, stream: int) -> Any:
        work, engine = call.work, self._engine
        if call.new:
            like = next(iter({**inputs, **out}.values()))
            made = {name: library.empty(like, shape, dtype) for name, shape, dtype in call.new}
            addresses = tuple((name, library.address(array, stream)) for name, array in made.items())
            work, out = Work(work.bucket, work.dims, work.addresses + addresses), {**out, **made}
        if not call.empty and (call.waits or not engine.replay(work, stream)):
            with engine.lock, engine.context:
                self._require_open()
                engine.run(work, stream)
            if call.waits:
                self._wait(stream)
        return self._result(out)

    def _wait(self, stream: int) -> None:
        with self._engine.context:
            check(cuda.cuStreamSynchronize(stream))

    def _run_on_host(self, inputs: Arrays, out: Arrays) -> Any:
        request, arrays, outputs = self._host_call(inputs, out)
        if any(array.size for array in outputs.values()):
            with self._engine.context, self._borrow_staging(request.bucket) as staging:
                staging.send(arrays)
                work = Work(request.bucket, tuple(request.dims.items()), staging.addresses)
                with self._engine.lock:
                    self._require_open()
                    self._engine.run(work, int(staging.stream.handle))
                staging.receive(outputs)
        return self._result(outputs | dict(out))

    @contextmanager
    def _borrow_staging(self, bucket: int) -> Iterator[Staging]:
        with self._engine.lock:
            self._require_open()
            idle = self._idle_staging[bucket]
            if not idle:
                idle.append(Staging(self.inputs + self.outputs, self._engine.program.buckets[bucket].dims))
                self._staging.append(idle[0])
            staging = idle.pop()
        try:
            yield staging
        finally:
            idle.append(staging)

    def refit(self, weights: StrPath | Arrays, partial: bool = False, stream: Any = None) -> None:
        values, given = self._new_values(weights, partial)
        on_device = {weight: value for weight, value in given.items() if device_of(value) is not None}
        library = library_of(next(iter(on_device.values()), None))
        current = library.stream if library.knows_streams else ambient_stream
        handle = current(self._ordinal) if stream is None else stream_handle(stream)
        sources: dict[Weight, Values | DeviceValues] = dict(values)
        views: list[View] = []
        for weight, value in given.items():
            if weight in on_device:
                self._check_device(f"the weight '{weight.name}'", value)
                views.append(device_view(value, library, handle))
                sources[weight] = device_values(weight, views[-1])
            else:
                sources[weight] = values_on_host(weight, value)
        with self._engine.lock, self._engine.context:
            self._require_open()
            self._engine.refit(sources, handle)
            self._missing -= {weight.name for weight in sources}
        if not library.orders(on_device.values()):
            self._wait(handle)  # or their library could reuse the memory too soon

    def warm(self, *, host: bool = False, stream: Any = None, **dims: int) -> None:
        buckets = self._engine.program.buckets
        handle = ambient_stream(self._ordinal) if stream is None else stream_handle(stream)
        with self._engine.lock, self._engine.context:
            self._require_open()
            # The largest first, so that scratch is allocated once.
            for index in [find_bucket(buckets, dims)] if dims else reversed(range(len(buckets))):
                if not host:
                    self._engine.prepare(index, handle)
                    continue
                sizes = tuple({**buckets[index].dims, **dims}.items())
                with self._borrow_staging(index) as staging:
                    self._engine.prepare(index, int(staging.stream.handle))
                    self._engine.build_graph(
                        Work(index, sizes, staging.addresses), int(staging.stream.handle)
                    )

    def save(self, path: StrPath) -> None:
        with self._engine.lock:
            self._require_open()
            values = {
                each.name: _ReadBack(self._engine, each)
                for each in self.weights
                if each.name not in self._missing
            }
            replace(self._plan, values=values).save(path)

    @property
    def memory(self) -> Memory:
        with self._engine.lock, self._engine.context:
            if self._closed:
                return Memory(0, 0, 0)
            held = self._engine.memory()
            return replace(held, plans=held.plans + sum(staging.device.bytes for staging in self._staging))

    def close(self) -> None:
        with self._engine.lock, self._engine.context:
            self._closed = True
            self._calls.clear()
            self._engine.close()
            for staging in self._staging:
                staging.device.close()
            self._staging.clear()
            self._idle_staging.clear()
