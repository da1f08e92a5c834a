"""A plan on a GPU."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kimectl.files import StrPath
from kimectl.plan.model import Memory, Plan, Values
from kimectl.plan.values import quantization_error
from kimectl.runtime.arrays import TORCH, Library, library_of
from kimectl.runtime.calls import Call, check_device, checked_call
from kimectl.runtime.device import Gpu, context_of
from kimectl.runtime.dlpack import device_of
from kimectl.runtime.driver import check, cuda
from kimectl.runtime.engine import Engine, Work
from kimectl.runtime.host_calls import HostCalls
from kimectl.runtime.loaded import Arrays, LoadedPlan
from kimectl.runtime.programs import program_for
from kimectl.runtime.refitting import ReadBack, checked_refit
from kimectl.runtime.request import find_bucket
from kimectl.runtime.streams import ambient_stream, stream_handle
from kimectl.tensors import Weight

_MOST_CALLS = 1024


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
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._host = HostCalls(self._engine, self.inputs + self.outputs)
        self._errors = {name: quantization_error(values) for name, values in plan.values.items()}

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
        except (AttributeError, RuntimeError, TypeError):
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
            check_device(f"'{name}'", array, self._ordinal)
        library = library_of(next(iter(arrays.values())))
        handle = library.stream(self._ordinal) if stream is None else stream_handle(stream)
        call = checked_call(self._plan, inputs, out, library, handle)
        if key:
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            self._calls[key] = call
        return self._run(call, library, inputs, out, handle)

    def _run(self, call: Call, library: Library, inputs: Arrays, out: Arrays, stream: int) -> Any:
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
            self._host.run(request, arrays, outputs, self._require_open)
        return self._result(outputs | dict(out))

    def _write(self, values: Mapping[Weight, Values], given: Mapping[Weight, Any], stream: Any) -> None:
        refit = checked_refit(values, given, self._ordinal, stream)
        with self._engine.lock, self._engine.context:
            self._require_open()
            self._engine.refit(refit.sources, refit.stream)
            self._missing -= {weight.name for weight in refit.sources}
            self._errors |= {weight.name: quantization_error(each) for weight, each in refit.sources.items()}
        if refit.waits:
            self._wait(refit.stream)

    def warm(self, *, host: bool = False, stream: Any = None, **dims: int) -> None:
        buckets = self._engine.program.buckets
        handle = ambient_stream(self._ordinal) if stream is None else stream_handle(stream)
        with self._engine.lock, self._engine.context:
            self._require_open()
            # The largest first, so that scratch is allocated once.
            for index in [find_bucket(buckets, dims)] if dims else reversed(range(len(buckets))):
                if host:
                    self._host.warm(
                        index, {name: int(size) for name, size in dims.items()}, self._require_open
                    )
                else:
                    self._engine.prepare(index, handle)

    def save(self, path: StrPath) -> None:
        with self._engine.lock:
            self._require_open()
            values = {
                each.name: ReadBack(self._engine, each, self._errors[each.name])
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
            return replace(held, plans=held.plans + self._host.device_bytes)

    def close(self) -> None:
        with self._engine.lock, self._engine.context:
            self._closed = True
            self._calls.clear()
            self._engine.close()
            self._host.close()
