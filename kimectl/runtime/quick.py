"""Checking a call with torch tensors in a few microseconds, at a size and an address never seen before.

It passes only the plainest calls of a plan with `device_sizes`. For any other it gives None, and call.py then
either passes it or says what is wrong.
"""

import math
import sys
from bisect import bisect_left
from typing import Any, NamedTuple

from kimectl.base.tensors import Tensor
from kimectl.plan.launch import ADDRESS_ALIGNMENT
from kimectl.plan.model import Plan
from kimectl.runtime.arrays import Arrays
from kimectl.runtime.call import find_bucket


class _Form(NamedTuple):
    name: str
    dtype: Any
    dim: int | None  # the place among the dims of its first axis, if that is bucketed
    rest: tuple[int, ...]  # its fixed axes
    bytes: int  # of those


class QuickCheck:
    def __init__(self, plan: Plan, device: str) -> None:
        torch = sys.modules["torch"]
        self._tensor, self._empty, self._device = torch.Tensor, torch.empty, torch.device(device)
        self._buckets = plan.programs[0].buckets
        self._dims = list(self._buckets[0].dims)
        self._limits = [sorted({bucket.dims[dim] for bucket in self._buckets}) for dim in self._dims]
        self._found: dict[tuple[int, ...], int] = {}  # each bucket, by the limit that each size falls under

        def form(tensor: Tensor) -> _Form:
            rest = tuple(size for size in tensor.shape if isinstance(size, int))
            dim = self._dims.index(str(tensor.shape[0])) if rest != tensor.shape else None
            dtype = getattr(torch, tensor.dtype.numpy.name)
            return _Form(tensor.name, dtype, dim, rest, math.prod(rest) * tensor.dtype.bytes)

        self._inputs, self._outputs = list(map(form, plan.inputs)), list(map(form, plan.outputs))
        self._names = {tensor.name for tensor in plan.outputs}
        self._every = [(False, *each) for each in self._inputs] + [(True, *each) for each in self._outputs]

    def __call__(self, inputs: Arrays, out: Arrays) -> tuple[int, list[int], Arrays] | None:
        """The bucket, the sizes and addresses as a FixedGraph takes them, and all the outputs."""
        if len(inputs) != len(self._inputs) or not out.keys() <= self._names:
            return None
        plain, device = self._tensor, self._device
        call = [0] * len(self._dims)
        spans: list[tuple[int, int]] = []
        try:
            for written, name, dtype, dim, rest, size in self._every:
                tensor: Any = (out if written else inputs).get(name)
                if type(tensor) is not plain:
                    if not written or name in out:
                        return None
                    call.append(0)
                    continue
                shape, start = tensor.shape, tensor.data_ptr()
                if dim is not None:
                    rows = call[dim] = call[dim] or shape[0]
                    rest, size = (rows, *rest), rows * size
                if (
                    shape != rest
                    or tensor.dtype is not dtype
                    or tensor.device != device
                    or not (size and start)
                    or start % ADDRESS_ALIGNMENT
                    or not tensor.is_contiguous()
                    or tensor.is_neg()
                ):
                    return None
                stop = start + size
                if written:
                    for low, high in spans:
                        if start < high and low < stop:
                            return None
                spans.append((start, stop))
                call.append(start)
        except (IndexError, RuntimeError):  # it has no axis, or no plain memory
            return None
        bucket = self._found.get(place := tuple(map(bisect_left, self._limits, call)))
        if bucket is None:
            if any(index == len(limits) for index, limits in zip(place, self._limits, strict=True)):
                return None
            bucket = self._found[place] = find_bucket(
                self._buckets, dict(zip(self._dims, call, strict=False))
            )
        return bucket, call, out if len(out) == len(self._outputs) else self._completed(call, out)

    def _completed(self, call: list[int], out: Arrays) -> Arrays:
        """Allocates the outputs that the caller left out, and puts their addresses in the call."""
        outputs = dict(out)
        for place, (name, dtype, dim, rest, _) in enumerate(self._outputs, -len(self._outputs)):
            if name not in out:
                shape = rest if dim is None else (call[dim], *rest)
                outputs[name] = tensor = self._empty(shape, dtype=dtype, device=self._device)
                call[place] = tensor.data_ptr()
        return outputs
