"""Strided arrays on the device, and the operations of kernels/bench/reference.cuh on them."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import ceil_div
from kimectl.base.targets import Target
from kimectl.families.codegen.source import OPTIONS
from kimectl.ir import ops
from kimectl.ir.ops.sequences import LARGEST_HEAD
from kimectl.nvrtc.build import compile_source
from kimectl.nvrtc.model import Job, Source
from kimectl.plan.wire import DTYPE_CODES
from kimectl.runtime.arrays import download, upload
from kimectl.runtime.core.device import Gpu
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.launch import Module, configure
from kimectl.runtime.core.resources import Resource, Stream, set_bytes
from kimectl.spec import limits

_AXES = limits.AXES + 1  # one axis may be split in two
_TILE, _STEP = 64, 16
_THREADS = _STEP * _STEP
# Each elementwise function's spelling in CUDA, and how many arguments it takes.
_FUNCTIONS = {
    op.name: (f"op::{op.name}", len(op.operands) + len(op.options))
    for op in ops.OPS.values()
    if isinstance(op, ops.Elementwise) and op is not ops.CAST
} | {"copy": ("f64", 1)}
_OPERANDS = max(count for _, count in _FUNCTIONS.values())


def reference_job(target: Target) -> Job:
    cases = [
        f"    case {number}: return {function}({', '.join(f'x[{index}]' for index in range(count))});"
        for number, (function, count) in enumerate(_FUNCTIONS.values())
    ]
    lines = [
        f"constexpr int AXES = {_AXES}, OPERANDS = {_OPERANDS}, TILE = {_TILE}, STEP = {_STEP};",
        f"constexpr int HEAD = {LARGEST_HEAD};",
        '#include "bench/reference.cuh"',
        "DEVICE f64 apply(int number, const f64 (&x)[OPERANDS]) {",
        "  switch (number) {",
        *cases,
        "  }",
        "  __builtin_unreachable();",
        "}\n",
    ]
    return Job(Source("\n".join(lines), "reference.cu"), target, OPTIONS)


@dataclass(frozen=True)
class DeviceArray:
    """Its methods give other views of the same memory. With no address, every element is `number`."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    number: float = 0.0
    owner: object = None  # keeps the memory alive

    @staticmethod
    def dense(address: int, dtype: DType, shape: Sequence[int], owner: object = None) -> DeviceArray:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return DeviceArray(address, dtype, tuple(shape), strides, owner=owner)

    @staticmethod
    def constant(number: float) -> DeviceArray:
        return DeviceArray(0, DType.F64, (), (), number)

    def __getitem__(self, region: tuple[int | slice, ...]) -> DeviceArray:
        """As in NumPy, but `...` is implied at the end alone."""
        shape, strides, offset = [], [], 0
        for axis, (extent, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            taken = range(extent)[region[axis] if axis < len(region) else slice(None)]
            if isinstance(taken, range):
                shape.append(len(taken))
                strides.append(stride * taken.step)
            offset += stride * (taken.start if isinstance(taken, range) else taken)
        address = self.address + offset * self.dtype.bytes
        return replace(self, address=address, shape=tuple(shape), strides=tuple(strides))

    def moved(self, source: int, destination: int) -> DeviceArray:
        """`np.moveaxis`."""
        order = list(range(len(self.shape)))
        order.insert(destination % len(order), order.pop(source))
        return self.permuted(order)

    def permuted(self, order: Sequence[int]) -> DeviceArray:
        shape, strides = (tuple(sizes[axis] for axis in order) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def split(self, axis: int, parts: int) -> DeviceArray:
        """With `axis` as two, of which the outer has `parts` entries."""
        axis %= len(self.shape)
        inner, stride = self.shape[axis] // parts, self.strides[axis]
        return replace(
            self,
            shape=(*self.shape[:axis], parts, inner, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], inner * stride, stride, *self.strides[axis + 1 :]),
        )

    def broadcast(self, shape: Sequence[int]) -> DeviceArray:
        own = [0 if extent == 1 else stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=tuple(shape), strides=(*[0] * (len(shape) - len(own)), *own))


def _walk(array: DeviceArray, axes: Sequence[int]) -> bytes:
    """A Walk over these axes, outermost first. Neighbours that lie evenly in memory become one."""
    extents: list[int] = []
    strides: list[int] = []
    for axis in reversed([axis for axis in axes if array.shape[axis] > 1]):
        if extents and array.strides[axis] == extents[-1] * strides[-1]:
            extents[-1] *= array.shape[axis]
        else:
            extents.append(array.shape[axis])
            strides.append(array.strides[axis])
    unused = [0] * (_AXES - len(extents))
    return np.array([max(len(extents), 1), *extents, *unused, *strides, *unused], np.int64).tobytes()


def _operand(
    array: DeviceArray, rows: Sequence[int], columns: Sequence[int] = (), batch: Sequence[int] = ()
) -> bytes:
    head = struct.pack("<Qqd", array.address, DTYPE_CODES[array.dtype], array.number)
    return head + b"".join(_walk(array, axes) for axes in (batch, rows, columns))


class DeviceMath:
    """Each result is a new, dense f64 array, unless it is given. All work goes in `stream`."""

    def __init__(self, gpu: Gpu, stream: Stream) -> None:
        self.stream, self._most_blocks = stream, 8 * gpu.multiprocessors
        binary = compile_source(reference_job(gpu.target))
        self._kernels = {each.name: Module(binary.cubin, each.symbol, 0) for each in binary.functions}

    def empty(self, shape: Sequence[int], dtype: DType = DType.F64) -> DeviceArray:
        stream = self.stream
        address = int(check(cuda.cuMemAllocAsync(max(math.prod(shape), 1) * dtype.bytes, stream.handle)))
        owner = Resource(address, lambda handle: cuda.cuMemFreeAsync(handle, stream.handle))
        return DeviceArray.dense(address, dtype, shape, owner)

    def zeros(self, shape: Sequence[int]) -> DeviceArray:
        result = self.empty(shape)
        set_bytes(result.address, 0, 8 * math.prod(shape), self.stream.handle)
        return result

    def sent(self, values: Array, dtype: DType = DType.F64) -> DeviceArray:
        result = self.empty(values.shape, dtype)
        if values.size:
            upload(result.address, np.ascontiguousarray(values, dtype.numpy), self.stream.handle)
        return result

    def fetched(self, array: DeviceArray) -> Array:
        dense, values = self.map("copy", array), np.empty(array.shape)
        if values.size:
            download(values, dense.address, self.stream.handle)
        return values

    def reshaped(self, array: DeviceArray, shape: Sequence[int]) -> DeviceArray:
        if array.strides != DeviceArray.dense(0, array.dtype, array.shape).strides:
            array = self.map("copy", array)
        return DeviceArray.dense(array.address, array.dtype, shape, array)

    def gather(self, ids: DeviceArray, table: DeviceArray) -> DeviceArray:
        (rows, columns), axes = table.shape, range(len(ids.shape))
        out, count = self.empty((*ids.shape, columns)), math.prod(ids.shape)
        operands = [_operand(out, axes), _operand(ids, axes), _operand(table, [0], [1])]
        self._launch("gather", ceil_div(count * columns, _THREADS), 1, (0, 1, count, columns, rows), operands)
        return out

    def scatter(self, places: DeviceArray, x: DeviceArray, out: DeviceArray) -> None:
        """`out[places] = x` for two matrices, but for the rows whose place is negative."""
        rows, columns = x.shape
        operands = [_operand(out, [0], [1]), _operand(places, [0]), _operand(x, [0], [1])]
        self._launch("scatter", ceil_div(rows * columns, _THREADS), 1, (0, 1, rows, columns, 0), operands)

    def attend(
        self,
        qkv: Sequence[DeviceArray],
        options: ops.AttentionOptions,
        sights: Array,
        bias: DeviceArray,
        mask: DeviceArray,
        swallowing: float = math.inf,
    ) -> DeviceArray:
        """`sights` has reference.cuh's Sight for each query. `bias` and `mask` have the scores' axes."""
        q, k, v = (self.map("copy", each) for each in qkv)
        out, sent, (heads, size) = self.empty(q.shape), self.sent(sights, DType.I64), q.shape[-2:]
        k, v = replace(k, number=options.softcap or 0), replace(v, number=swallowing)
        dense = (out, replace(q, number=options.scale), k, v, sent)
        operands = [_operand(each, ()) for each in dense] + [
            _operand(each, (1, 2), (3,), (0,)) for each in (bias, mask)
        ]
        sizes = (k.shape[-2], heads, len(sights), bias.shape[2], size)
        self._launch("attend", ceil_div(32 * len(sights) * heads, _THREADS), 1, sizes, operands)
        return out

    def map(self, function: str, *given: DeviceArray | float, out: DeviceArray | None = None) -> DeviceArray:
        """An elementwise op or `copy`, with broadcasting. It rounds to the type of `out`."""
        arrays = [each if isinstance(each, DeviceArray) else DeviceArray.constant(each) for each in given]
        out = out or self.empty(np.broadcast_shapes(*(each.shape for each in arrays)))
        axes, count = range(len(out.shape)), math.prod(out.shape)
        operands = [_operand(each.broadcast(out.shape), axes) for each in (out, *arrays)]
        sizes = (list(_FUNCTIONS).index(function), 1, count, 1, len(arrays))
        self._launch("map", ceil_div(count, _THREADS), 1, sizes, operands)
        return out

    def reduce(self, x: DeviceArray, axes: Sequence[int], maximum: bool = False) -> DeviceArray:
        """The sum or the maximum over these axes, which stay, as 1."""
        axes = [axis % len(x.shape) for axis in axes]
        kept = [axis for axis in range(len(x.shape)) if axis not in axes]
        out = self.empty([1 if axis in axes else extent for axis, extent in enumerate(x.shape)])
        rows, columns = (math.prod(x.shape[axis] for axis in group) for group in (kept, axes))
        operands = [_operand(out, kept), _operand(x, kept, axes)]
        self._launch("reduce", ceil_div(32 * rows, _THREADS), 1, (maximum, 1, rows, columns, 0), operands)
        return out

    def add_product(self, subscripts: str, a: DeviceArray, b: DeviceArray, out: DeviceArray) -> None:
        """`out += np.einsum(subscripts, a, b)`, where `subscripts` is like "ik,jk->ij", with no dots."""
        left, right, result = subscripts.replace("->", ",").split(",")
        extents = dict(zip(left + right, a.shape + b.shape, strict=True))
        batch = [letter for letter in result if letter in left and letter in right]
        rows = [letter for letter in result if letter not in right]
        columns = [letter for letter in result if letter not in left]
        depth = [letter for letter in left if letter not in result]

        def operand(array: DeviceArray, letters: str, down: list[str], across: list[str]) -> bytes:
            return _operand(array, *([*map(letters.index, group)] for group in (down, across, batch)))

        sizes = [math.prod(extents[letter] for letter in group) for group in (batch, rows, columns, depth)]
        tiles = sizes[0] * ceil_div(sizes[1], _TILE) * ceil_div(sizes[2], _TILE)
        parts = max(1, min(self._most_blocks // max(tiles, 1), sizes[3] // (4 * _STEP)))
        operands = [operand(out, result, rows, columns), operand(a, left, rows, depth)]
        self._launch("contract", tiles, parts, (0, *sizes), [*operands, operand(b, right, columns, depth)])

    def _launch(
        self, kernel: str, blocks: int, parts: int, sizes: Sequence[int], operands: Sequence[bytes]
    ) -> None:
        if not blocks:
            return
        content = b"".join(operands).ljust(len(operands[0]) * (1 + _OPERANDS), b"\0")
        work = np.frombuffer(struct.pack("<5q", *sizes) + content, np.int64)
        arguments = np.array([work.ctypes.data], np.uint64)
        config = configure((min(blocks, self._most_blocks), parts, 1), (_THREADS, 1, 1), (1, 1, 1), 0)
        config.hStream = self.stream.handle
        check(cuda.cuLaunchKernelEx(config, self._kernels[kernel].function, arguments.ctypes.data, 0))
