"""A plan on a GPU."""

import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.files import StrPath
from kimectl.base.tensors import Weight
from kimectl.plan.model import Memory, Plan
from kimectl.runtime.arrays import TORCH, ArrayLibrary, Arrays, View, device_of, device_view, library_of
from kimectl.runtime.call import (
    Call,
    check_conditions,
    check_device,
    checked_call,
    find_bucket,
    leading_axes,
    receive_outputs,
    send_inputs,
)
from kimectl.runtime.core.arenas import pool_of
from kimectl.runtime.core.device import Context, Gpu, context_of, find_gpu, program_for
from kimectl.runtime.core.engine import Engine
from kimectl.runtime.core.resources import is_capturing
from kimectl.runtime.loaded import LoadedPlan
from kimectl.runtime.quick import MOST_TENSORS, QuickCheck, quick_check
from kimectl.runtime.refit import ReadBack, as_sources, check_on_device, checked_refit
from kimectl.runtime.streams import Loans, ambient_stream, stream_handle
from kimectl.tensorio.values import Values, check_unchanged, quantization_error

_MOST_CALLS, _MOST_FORMS = 1024, 4
_NO_OUTPUTS: Arrays = {}


class GpuPlan(LoadedPlan):
    def __init__(self, plan: Plan, gpu: Gpu, state_dims: Mapping[str, int]) -> None:
        super().__init__(plan, f"cuda:{gpu.ordinal}", state_dims)
        program, context = program_for(plan, gpu), context_of(gpu)
        values = {each: plan.values[each.name] for each in plan.weights if each.name in plan.values}
        self._engine = Engine(program, self.inputs + self.outputs, plan.state, state_dims, context)
        self._engine.load(as_sources(values))
        check_unchanged(values.values())
        self.context, self._ordinal = context, gpu.ordinal
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._quick: tuple[
            QuickCheck, ...
        ] = ()  # one for each of the `_forms` that torch tensors have come in
        self._forms: set[tuple[int, ...]] = set()
        self._torch_stream: Callable[[], int] = int
        self._tensor_type: type = type(None)
        self._loans = Loans(context)
        self._errors = {name: quantization_error(values) for name, values in plan.values.items()}
        self._finalizer = weakref.finalize(self, _close, context, self._engine, self._loans)
        self._finalizer.atexit = False
        _plans.add(self)

    def __call__(
        self, inputs: Arrays | None = None, /, *, out: Any = None, stream: Any = None, **named: Any
    ) -> Any:
        if out is None:
            out = _NO_OUTPUTS
        if inputs is not None or type(out) is not dict:
            named, out = self._by_name(inputs, named, out)
        if stream is None:
            for quick in self._quick:
                if passed := quick(named, out):
                    if self._loans.pending:
                        self._loans.settle()
                    self._engine.call(passed[0], passed[1], self._torch_stream(), self._require_ready)
                    return passed[2]
        # Torch tensors that passed the checks once are known again by all that the checks look at.
        try:
            key = (
                len(out),
                *[
                    (n, type(t), t.data_ptr(), t.shape, t.dtype, t.stride(), t.is_neg())
                    for n, t in (*named.items(), *out.items())
                ],
            )
            call = self._calls.get(key)
        except (AttributeError, RuntimeError, TypeError):
            key, call = (), None
        if not call:
            return self._check_and_run(named, out, stream, key)
        return self._run(call, TORCH, named, out, stream)

    def enqueue(self, bucket: int, call: Sequence[int], stream: int) -> None:
        """An unchecked call: its dims, and the addresses of its inputs and outputs, all dense and aligned.

        With movers, an output whose address is 0 is not copied.
        """
        self._engine.call(bucket, tuple(call), stream, self._require_ready)

    def take_fault(self, stream: int) -> str:
        """What the calls in this stream have reported so far. It waits only if there is something."""
        return self._engine.take_fault(stream)

    def _by_name(self, inputs: Any, named: dict[str, Any], out: Any) -> tuple[dict[str, Any], Arrays]:
        """`_named_arrays`, without its cost in the commonest cases."""
        if not named and self._quick:
            tensor = self._tensor_type
            if type(inputs) is tensor and len(self.inputs) == 1:
                inputs = {self.inputs[0].name: inputs}
            if type(out) is tensor and len(self.outputs) == 1:
                out = {self.outputs[0].name: out}
            if type(inputs) is dict and type(out) is dict:
                return inputs, out
        given, out = self._named_arrays(inputs, named, out)
        return dict(given), out

    def _learn_form(self, views: Mapping[str, View]) -> None:
        """Writes the quick check for torch tensors that have as many axes as these."""
        form = tuple(len(views[each.name].shape) for each in self.inputs)
        if form in self._forms or len(self._forms) >= _MOST_FORMS:
            return
        self._forms.add(form)
        leading = leading_axes(self._plan, views)
        if leading is not None and len(self.inputs + self.outputs) <= MOST_TENSORS:
            torch = sys.modules["torch"]
            self._torch_stream = partial(torch._C._cuda_getCurrentRawStream, self._ordinal)
            self._tensor_type = torch.Tensor
            self._quick += (quick_check(self._plan, self.device, leading),)

    def _check_and_run(self, inputs: Arrays, out: Arrays, stream: Any, key: tuple[Any, ...]) -> Any:
        self._check_call(inputs, out)
        arrays = {**inputs, **out}
        if not any(library_of(array) is TORCH or device_of(array) is not None for array in arrays.values()):
            return self._run_on_host(inputs, out)
        for name, array in arrays.items():
            check_device(f"'{name}'", array, self._ordinal)
        library = library_of(next(iter(arrays.values())))
        handle = library.stream(self._ordinal) if stream is None else stream_handle(stream)
        # A view may own its memory, as a DLPack capsule can. Those last until the call has waited.
        views = {name: device_view(array, library, handle, f"'{name}'") for name, array in arrays.items()}
        call = checked_call(self._plan, arrays, views, out, library, self._engine.routes)
        if library is TORCH:
            self._learn_form(views)
        if key and library is TORCH and not call.waits:
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            self._calls[key] = call
        return self._run(call, library, inputs, out, stream)

    def _run(self, call: Call, library: ArrayLibrary, inputs: Arrays, out: Arrays, stream: Any) -> Any:
        self._loans.settle()
        home = library.stream(self._ordinal)
        if stream is None or (handle := stream_handle(stream)) == home:
            return self._result(self._launch(call, library, inputs, out, home))
        arrays = [*inputs.values()]
        with (
            self._loans.lend(home if library.knows_streams else handle, handle, arrays),
            library.working_in(stream if call.new else None),
        ):
            out = self._launch(call, library, inputs, out, handle)
            arrays += out.values()
        return self._result(out)

    def _launch(self, call: Call, library: ArrayLibrary, inputs: Arrays, out: Arrays, stream: int) -> Arrays:
        """Gives all the outputs."""
        work, engine = call.work, self._engine
        if call.new:
            like, words, out = next(iter({**inputs, **out}.values())), list(work.words), dict(out)
            for name, shape, dtype, place in call.new:
                out[name] = library.empty(like, shape, dtype)
                words[place] = library.address(out[name], stream)
            work = work._replace(words=tuple(words))
        if call.empty:
            return out
        if call.waits or work.copies:
            (engine.run_and_wait if call.waits else engine.run)(work, stream, self._require_ready)
        else:
            engine.call(work.bucket, work.words, stream, self._require_ready)
        return out

    def _run_on_host(self, inputs: Arrays, out: Arrays) -> Any:
        request, arrays, outputs = self._host_call(inputs, out)
        if self._plan.state or any(array.size for array in outputs.values()):
            send, receive = partial(send_inputs, arrays), partial(receive_outputs, outputs)
            dims = tuple(request.dims.values())
            self._engine.run_staged(request.bucket, dims, send, receive, self._require_ready)
        return self._result(outputs | dict(out))

    def _write(
        self, values: Mapping[Weight, Values], given: Mapping[Weight, Any], stream: Any, check: bool
    ) -> None:
        engine, refit = self._engine, checked_refit(values, given, self._ordinal, stream)
        names = {weight.name for weight in refit.sources}
        with self._loans.lend(refit.home, refit.stream, refit.views):
            if is_capturing(refit.stream):
                raise InputError(
                    "a plan cannot be refitted while its stream is being captured; refit between replays"
                )
            if check:
                check_on_device(refit.sources, self.context, refit.stream)
            with engine.refitting() as prepare:
                self._require_open()
                write = prepare(as_sources(refit.sources), refit.stream)
                check_unchanged(values.values())
                self._begin_write()
                try:
                    write()
                    check_unchanged(values.values())
                except BaseException:
                    # They are neither old nor new now, so no call may use them.
                    self._missing |= names
                    self._calls.clear()
                    raise
                self._missing -= names
                self._errors |= {
                    weight.name: quantization_error(each) for weight, each in refit.sources.items()
                }
        if refit.waits:
            engine.wait(refit.stream)
        self._loans.settle()

    def reset(self, stream: Any = None) -> None:
        handle = ambient_stream(self._ordinal) if stream is None else stream_handle(stream)
        with self._engine.resetting(handle, self._require_open):
            self._note_reset()
            self._state_used = self._is_captured()  # replays use it unseen

    def _is_captured(self) -> bool:
        return self._engine.is_captured()

    def warm(self, *, host: bool = False, stream: Any = None, **dims: int) -> None:
        buckets = self._engine.program.buckets
        handle = ambient_stream(self._ordinal) if stream is None else stream_handle(stream)
        self._require_open()
        indices = [find_bucket(buckets, dims)] if dims else range(len(buckets))
        if host:
            sizes = {name: int(size) for name, size in dims.items()}
            check_conditions(self.name, self._plan.conditions, {**buckets[indices[-1]].dims, **sizes})
            self._engine.warm_staged(indices, sizes, self._require_open)
        else:
            self._engine.warm(indices, handle, self._require_open)

    def check(self, stream: Any = None) -> None:
        self._require_open()
        handle = ambient_stream(self._ordinal) if stream is None else stream_handle(stream)
        self._engine.check(handle, self._require_open)

    def save(self, path: StrPath) -> None:
        with self._engine.reading() as read:
            self._require_open()
            values = {
                each.name: ReadBack(read, each, self._errors[each.name])
                for each in self.weights
                if each.name not in self._missing
            }
            replace(self._plan, values=values).save(path)

    @property
    def memory(self) -> Memory:
        self._loans.settle()
        return self._engine.memory()

    def close(self) -> None:
        self._closed, self._quick = True, ()
        self._calls.clear()
        self._finalizer()


def device_memory(device: object = "cuda") -> Memory:
    """The bytes that all loaded plans hold on a GPU. What they share counts once, under `plans`."""
    context = context_of(find_gpu(str(device)))
    plans = [plan for plan in list(_plans) if plan.context is context]
    own = [plan.memory for plan in plans]
    with context:
        shared = pool_of(context).bytes + sum(plan._engine.staging_bytes for plan in plans)
    return Memory(sum(each.weights for each in own), shared, 0, sum(each.state for each in own))


def _close(context: Context, engine: Engine, loans: Loans) -> None:
    if not context.is_inherited:
        engine.close()
        loans.settle(wait=True)


def _forget_calls() -> None:
    """In a forked child, every call then takes the way on which it is told why it cannot run."""
    for plan in _plans:
        plan._calls.clear()
        plan._quick = ()


_plans = weakref.WeakSet[GpuPlan]()
os.register_at_fork(after_in_child=_forget_calls)
