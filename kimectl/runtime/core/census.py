"""Counting a device tensor's values by magnitude, which shows NaN and what a cast would spoil.

The runtime has no compiler, so the kernel is PTX, which the driver assembles once and keeps in its cache.
"""

import ctypes
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from kimectl.base.dtypes import DType
from kimectl.base.sizes import ceil_div
from kimectl.plan.launch import Integer, Launch
from kimectl.runtime.core.device import Context
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.launch import Launcher, Module
from kimectl.runtime.core.resources import copy_to_host, set_bytes, synchronize

_THREADS, _BATCH = 256, 8  # a thread has a batch of loads in flight

# Blocks divide a matrix's columns along x, and its rows along y. Each warp adds its counts to `totals`.
_KERNEL = """\
.version 7.0
.target sm_80
.address_size 64
.visible .entry census(.param .u64 p0, .param .u64 p1, .param .u64 p2, .param .u64 p3, .param .u64 p4,
                       .param .u64 p5) {{
  .reg .pred p;
  .reg .u32 threads, special, n<{bounds}>;
  .reg .u{register} v<{batch}>;
  .reg .u64 data, rows, columns, row_bytes, column_bytes, totals;
  .reg .u64 row, row_step, first, column, column_step, step_bytes, address, sum;
  ld.param.u64 data, [p0];       ld.param.u64 rows, [p1];          ld.param.u64 columns, [p2];
  ld.param.u64 row_bytes, [p3];  ld.param.u64 column_bytes, [p4];  ld.param.u64 totals, [p5];
  mov.u32 threads, %ntid.x;
  mov.u32 special, %tid.x;       cvt.u64.u32 first, special;
  mov.u32 special, %ctaid.x;     mad.wide.u32 first, special, threads, first;
  mov.u32 special, %nctaid.x;    mul.wide.u32 column_step, special, threads;
  mov.u32 special, %ctaid.y;     cvt.u64.u32 row, special;
  mov.u32 special, %nctaid.y;    cvt.u64.u32 row_step, special;
  mul.lo.u64 step_bytes, column_step, column_bytes;
  {clear}
next_row:
  mov.u64 column, first;
  mad.lo.u64 address, row, row_bytes, data;
  mad.lo.u64 address, first, column_bytes, address;
next_batch:
  {load}
  {count}
  setp.lt.u64 p, column, columns;
  @p bra next_batch;
  add.u64 row, row, row_step;
  setp.lt.u64 p, row, rows;
  @p bra next_row;
  mov.u32 special, %laneid;
  {report}
  ret;
}}
"""
_LOAD = """\
mov.u{register} v{item}, 0;
  setp.lt.u64 p, column, columns;
  @p ld.u{bits} v{item}, [address];
  add.u64 column, column, column_step;
  add.u64 address, address, step_bytes;"""
_COUNT = "setp.ge.u{register} p, v{item}, {bound}U; @p add.u32 n{index}, n{index}, 1;"
_REPORT = """\
redux.sync.add.u32 n{index}, n{index}, 0xffffffff;
  cvt.u64.u32 sum, n{index};
  setp.eq.u32 p, special, 0;
  setp.ne.and.u32 p, n{index}, 0, p;
  @p red.add.u64 [totals + {offset}], sum;"""


def census_ptx(dtype: DType, bounds: Sequence[int]) -> str:
    """A kernel that counts the elements whose magnitude, read as bits, is at least each positive bound."""
    bits = 8 * dtype.bytes
    register, counts = max(bits, 32), []
    for item in range(_BATCH):
        counts.append(f"and.b{register} v{item}, v{item}, {(1 << bits - 1) - 1}U;")
        counts += [
            _COUNT.format(register=register, item=item, bound=bound, index=index)
            for index, bound in enumerate(bounds)
        ]
    parts = {
        "clear": [f"mov.u32 n{index}, 0;" for index in range(len(bounds))],
        "load": [_LOAD.format(register=register, bits=bits, item=item) for item in range(_BATCH)],
        "count": counts,
        "report": [_REPORT.format(index=index, offset=8 * index) for index in range(len(bounds))],
    }
    lines = {name: "\n  ".join(part) for name, part in parts.items()}
    return _KERNEL.format(bounds=len(bounds), batch=_BATCH, register=register, **lines)


@cache
def _module(context: Context, dtype: DType, bounds: tuple[int, ...]) -> Module:
    return Module(census_ptx(dtype, bounds).encode() + b"\0", "census", 0)


class Scan(NamedTuple):
    """A matrix on the device, and the magnitudes by which to count its values."""

    address: int
    dtype: DType
    axes: Sequence[tuple[int, int]]  # its two extents, each with its stride
    bounds: tuple[int, ...]


def count_magnitudes(context: Context, scans: Sequence[Scan], stream: Any) -> list[dict[int, int]]:
    """For each scan, the number of values that reach each bound. It waits for `stream`, once."""
    row = ctypes.c_int64 * max(len(scan.bounds) for scan in scans)
    counts = (row * len(scans))()
    size = ctypes.sizeof(counts)
    with context:
        # Freeing ordinary memory would wait for every stream.
        totals = int(check(cuda.cuMemAllocAsync(size, stream)))
        try:
            set_bytes(totals, 0, size, stream)
            for index, scan in enumerate(scans):
                _enqueue(context, scan, totals + index * ctypes.sizeof(row), stream)
            copy_to_host(ctypes.addressof(counts), totals, size, stream)
            synchronize(stream)
        finally:
            cuda.cuMemFreeAsync(totals, stream)
    return [dict(zip(scan.bounds, found, strict=False)) for scan, found in zip(scans, counts, strict=True)]


def _enqueue(context: Context, scan: Scan, totals: int, stream: Any) -> None:
    """Adds a u64 for each bound to `totals`."""
    address, dtype, axes, bounds = scan
    (columns, across), (rows, down) = sorted(axes, key=lambda axis: abs(axis[1]) if axis[0] > 1 else math.inf)
    if down == columns * across:
        rows, columns = 1, rows * columns
    most = 8 * context.gpu.multiprocessors
    blocks = min(ceil_div(columns, _THREADS * _BATCH), most)
    numbers = (address, rows, columns, down * dtype.bytes, across * dtype.bytes, totals)
    grid, arguments = (blocks, min(rows, most // blocks), 1), tuple(Integer(each, "i64") for each in numbers)
    launch = Launch("census", grid, (_THREADS, 1, 1), arguments)
    Launcher(_module(context, dtype, bounds), launch, {})({}, stream)
