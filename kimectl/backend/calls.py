"""Calling a run's plan with PyTorch's tensors."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from operator import or_
from typing import Any, NamedTuple, TypeAlias

import torch

from kimectl.backend.building import Built, Run, memory_order
from kimectl.backend.frozen import Loaded
from kimectl.backend.nodes import dense_order, dense_strides, expression, symbol_of, symbols_in
from kimectl.backend.report import failure
from kimectl.base.errors import InputError
from kimectl.base.sizes import resolve
from kimectl.plan.launch import ADDRESS_ALIGNMENT
from kimectl.runtime.arrays import TORCH
from kimectl.runtime.gpu_plan import GpuPlan
from kimectl.runtime.loaded import LoadedPlan

# From a run's inputs to its outputs.
Call: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


class _Sized(NamedTuple):
    dims: dict[str, int]
    watched: list[tuple[int, _Layout]]
    outputs: list[_Layout]


class Caller:
    """The first call goes through the plan's own checks, and on a GPU the others pass only addresses.

    A whole model has hundreds of parameters, which Dynamo has just checked. To check each again would take
    longer than the kernels do. `note` is told why a call runs in PyTorch.
    """

    def __init__(self, run: Run, built: Built, note: Callable[[str], None]) -> None:
        self.built, self._run, self._note = built, run, note
        self._loaded = Loaded(built, run.device)
        self._places = [built.inputs[each.name] for each in built.plan.inputs]
        self._numbers = [index for index, place in enumerate(self._places) if place in run.numbers]
        self._examples = [*(run.inputs[place] for place in self._places), *run.outputs]
        self._orders = list(map(memory_order, self._examples))
        self._watched = [
            index
            for index, (place, example) in enumerate(zip(self._places, self._examples, strict=False))
            if place not in run.guarded or symbols_in(example.stride()) or dense_order(example) is None
        ]
        self._is_checked = False

    def at(self, arguments: Sequence[Any]) -> Call:
        """For all calls with the sizes of this one."""
        sizes = dict(zip(map(symbol_of, self._run.sizes), arguments, strict=False))

        @cache
        def value(formula: Any) -> int:
            return formula if isinstance(formula, int) else int(formula.xreplace(sizes))

        def layout(index: int) -> _Layout:
            example = self._examples[index]
            shape = [value(expression(size)) for size in example.shape]
            strides = dense_strides(shape, self._orders[index])
            # PyTorch tells whether a tensor is channels-last from the strides of its axes of size 1 too.
            for axis, stride in enumerate(example.stride()):
                if shape[axis] == 1 and symbols_in(stride) <= sizes.keys():
                    strides[axis] = value(expression(stride))
            return _Layout(tuple(shape), tuple(strides), example.dtype)

        dims = {name: arguments[place] for name, place in self.built.dims.items()}
        watched = [(index, layout(index)) for index in self._watched]
        outputs = [layout(index) for index in range(len(self._places), len(self._examples))]
        if any(0 in each.shape for each in (*outputs, *dict(watched).values())):
            return self._run.in_pytorch
        return partial(self._call, _Sized(dims, watched, outputs))

    def _call(self, sized: _Sized, arguments: Sequence[Any]) -> Sequence[Any]:
        try:
            plan, inputs = self._loaded.current(arguments), self._inputs(sized, arguments)
        except InputError as error:
            return self._refused(error, arguments)
        tensors = inputs + list(map(self._empty, sized.outputs))
        if self._is_checked and isinstance(plan, GpuPlan):
            stream = TORCH.stream(self._run.device.index)
            addresses = _aligned_addresses(tensors)
            plan.enqueue(0, (*sized.dims.values(), *addresses), stream)
        else:
            try:
                self._call_checked(plan, sized, tensors)
            except InputError as error:
                if isinstance(plan, GpuPlan):  # an earlier call's fault, which nothing else would report
                    raise
                return self._refused(error, arguments)
        return tensors[len(inputs) :]

    def _refused(self, error: InputError, arguments: Sequence[Any]) -> Sequence[Any]:
        self._note(failure("a call of its plan", error))
        return self._run.in_pytorch(arguments)

    def _empty(self, layout: _Layout) -> Any:
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=self._run.device)

    def _inputs(self, sized: _Sized, arguments: Sequence[Any]) -> list[Any]:
        """Each is dense, with its axes in the plan's order."""
        inputs = [arguments[place] for place in self._places]
        for index in self._numbers:
            inputs[index] = self._empty(_Layout((), (), inputs[index].dtype)).fill_(inputs[index].item())
        for index, layout in sized.watched:
            tensor = inputs[index]
            if tensor.shape != layout.shape or tensor.dtype is not layout.dtype:
                raise InputError("an op of PyTorch's gave another shape or dtype than it did in the trace")
            if tensor.stride() != layout.strides and not tensor.permute(self._orders[index]).is_contiguous():
                inputs[index] = self._empty(layout).copy_(tensor)
        return inputs

    def _call_checked(self, plan: LoadedPlan, sized: _Sized, tensors: Sequence[Any]) -> None:
        declared = *plan.inputs, *plan.outputs
        # `view` fails unless the tensor is as dense as later calls will take it to be.
        views = {
            each.name: tensor.detach().permute(order).view(-1).view(resolve(each.shape, sized.dims))
            for each, tensor, order in zip(declared, tensors, self._orders, strict=True)
        }
        out = {each.name: views.pop(each.name) for each in plan.outputs}
        plan(views, out=out)
        self._is_checked = True


def _aligned_addresses(tensors: list[Any]) -> list[int]:
    """A dense tensor that is not aligned is replaced, in the list, by a copy."""
    addresses = [each.data_ptr() for each in tensors]
    if reduce(or_, addresses) % ADDRESS_ALIGNMENT:
        tensors[:] = [each.clone() if each.data_ptr() % ADDRESS_ALIGNMENT else each for each in tensors]
        return [each.data_ptr() for each in tensors]
    return addresses
