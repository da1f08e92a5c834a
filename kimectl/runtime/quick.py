"""Checking a call with torch tensors in a few microseconds, at a size and an address never seen before.

It passes only the plainest calls of a plan with `device_sizes`. For any other it gives None, and call.py then
either passes it or says what is wrong.
"""

import math
import sys
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from kimectl.base.sizes import resolve
from kimectl.base.tensors import Tensor
from kimectl.plan.launch import ADDRESS_ALIGNMENT
from kimectl.plan.model import Plan
from kimectl.runtime.arrays import Arrays
from kimectl.runtime.call import find_bucket


class _Form(NamedTuple):
    dtype: Any
    dim: int  # the place among the dims of its first axis, or -1 if that is not bucketed
    rest: tuple[int, ...]  # its fixed axes
    bytes: int  # of those
    place: int  # of its address in the call


class QuickCheck:
    def __init__(self, plan: Plan, device: str) -> None:
        torch = sys.modules["torch"]
        self._tensor, self._device = torch.Tensor, torch.device(device)
        self._buckets = plan.programs[0].buckets
        self._dims = list(self._buckets[0].dims)
        self._limits = [sorted({bucket.dims[dim] for bucket in self._buckets}) for dim in self._dims]
        self._found: dict[tuple[int, ...], int] = {}  # each bucket, by the limit that each size falls under

        def forms(tensors: Sequence[Tensor], start: int) -> dict[str, _Form]:
            found = {}
            for place, tensor in enumerate(tensors, start):
                rest = tuple(size for size in tensor.shape if isinstance(size, int))
                dim = self._dims.index(str(tensor.shape[0])) if rest != tensor.shape else -1
                dtype = getattr(torch, tensor.dtype.numpy.name)
                found[tensor.name] = _Form(dtype, dim, rest, math.prod(rest) * tensor.dtype.bytes, place)
            return found

        self._inputs = forms(plan.inputs, len(self._dims))
        self._outputs = forms(plan.outputs, len(self._dims) + len(plan.inputs))
        self._blank = [0] * (len(self._dims) + len(plan.inputs) + len(plan.outputs))
        self._strides = {
            each.name: tuple(
                math.prod(resolve(each.shape[axis + 1 :], {})) for axis in range(len(each.shape))
            )
            for each in plan.outputs
        }
        self._empty = partial(torch.empty_strided, device=self._device)
        # What torch.compile's code allocates with, on the current device, in a third of the time.
        self._bare_empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{self._device.type}", None)
        self._current = getattr(torch._C, f"_{self._device.type}_getDevice", lambda: None)

    def __call__(self, inputs: Arrays, out: Arrays) -> tuple[int, list[int], Arrays] | None:
        """The bucket, the sizes and addresses as a FixedGraph takes them, and all the outputs."""
        call = self._blank.copy()
        spans: list[tuple[int, int]] = []
        try:
            if len(inputs) != len(self._inputs) or not self._take(inputs, self._inputs, call, spans):
                return None
            if out and not self._take(out, self._outputs, call, spans):
                return None
        except (LookupError, RuntimeError):  # an unknown name, or a tensor with no axis or no plain memory
            return None
        bucket = self._found.get(place := tuple(map(bisect_left, self._limits, call)))
        if bucket is None:
            if any(index == len(limits) for index, limits in zip(place, self._limits, strict=True)):
                return None
            dims = dict(zip(self._dims, call, strict=False))
            bucket = self._found[place] = find_bucket(self._buckets, dims)
        return bucket, call, out if len(out) == len(self._outputs) else self._completed(call, out)

    def _take(
        self, tensors: Arrays, forms: Mapping[str, _Form], call: list[int], spans: list[tuple[int, int]]
    ) -> bool:
        """Adds their sizes and addresses to the call, if all are as declared, and apart from outputs."""
        plain, device, written = self._tensor, self._device, forms is self._outputs
        for name, tensor in tensors.items():
            if type(tensor) is not plain:
                return False
            dtype, dim, wanted, size, place = forms[name]
            shape = tensor.shape
            if dim >= 0:
                rows = call[dim] = call[dim] or shape[0]
                wanted, size = (rows,) + wanted, rows * size  # noqa: RUF005 (unpacking is slower)
            call[place] = start = tensor.data_ptr()
            if (
                shape != wanted
                or tensor.dtype is not dtype
                or tensor.device != device
                or not (size and start)
                or start % ADDRESS_ALIGNMENT
                or not tensor.is_contiguous()
                or tensor.is_neg()
            ):
                return False
            stop = start + size
            if written:
                for low, high in spans:
                    if start < high and low < stop:
                        return False
            spans.append((start, stop))
        return True

    def _completed(self, call: list[int], out: Arrays) -> Arrays:
        """Allocates the outputs that the caller left out, and puts their addresses in the call."""
        outputs, bare = {**out}, self._current() == self._device.index and self._bare_empty
        for name, (dtype, dim, rest, _, place) in self._outputs.items():
            if name not in out:
                shape, strides = rest if dim < 0 else (call[dim], *rest), self._strides[name]
                made = bare(shape, strides, dtype) if bare else self._empty(shape, strides, dtype=dtype)
                outputs[name], call[place] = made, made.data_ptr()
        return outputs
