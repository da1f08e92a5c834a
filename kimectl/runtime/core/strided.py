"""Callers' arrays that are not dense and aligned: TMA reads them in place, or a kernel copies them.

The runtime has no compiler, so that kernel is PTX, which the driver assembles once and keeps in its cache.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from kimectl.base.sizes import Size, ceil_div, combine, divisor, quotient
from kimectl.plan.launch import ADDRESS_ALIGNMENT, Argument, Integer, Launch, MapArgument, Pointer
from kimectl.runtime.core.device import Context
from kimectl.runtime.core.launch import Launcher, Module

_THREADS, _RESIDENT = 256, 8
_UNITS = {
    1: ("u8", "h"),
    2: ("u16", "h"),
    4: ("u32", "r0"),
    8: ("u64", "d"),
    16: ("v4.u32", "{r0, r1, r2, r3}"),
}

_KERNEL = """\
.version 7.0
.target sm_80
.address_size 64
.visible .entry strided_copy({parameters}) {{
  .reg .pred p;
  .reg .u16 h;
  .reg .u32 threads, special, r<4>;
  .reg .u64 d, count, index, step, rest, above, extent, stride, dense, strided;
  ld.param.u64 count, [p2];
  mov.u32 threads, %ntid.x;
  mov.u32 special, %tid.x;     cvt.u64.u32 index, special;
  mov.u32 special, %ctaid.x;   mad.wide.u32 index, special, threads, index;
  mov.u32 special, %nctaid.x;  mul.wide.u32 step, special, threads;
next:
  setp.ge.u64 p, index, count;
  @p ret;
  ld.param.u64 dense, [p0];    ld.param.u64 strided, [p1];
  mad.lo.u64 dense, index, {unit}, dense;
  mov.u64 rest, index;
  {axes}
  ld.{kind} {value}, [{source}];
  st.{kind} [{target}], {value};
  add.u64 index, index, step;
  bra next;
}}
"""
_AXIS = """\
ld.param.u64 extent, [p{extent}];  ld.param.u64 stride, [p{stride}];
  div.u64 above, rest, extent;
  mul.lo.u64 extent, above, extent;
  sub.u64 rest, rest, extent;
  mad.lo.u64 strided, rest, stride, strided;
  mov.u64 rest, above;"""


class Copy(NamedTuple):
    """Between a caller's array and a dense one in the arena, which takes its `place` among a call's words."""

    place: int
    axes: tuple[tuple[int, int], ...]  # of its bytes, innermost first: each an extent and a stride
    is_output: bool

    @property
    def bytes(self) -> int:
        return math.prod(extent for extent, _ in self.axes)


def byte_axes(shape: Sequence[int], strides: Sequence[int], element: int) -> tuple[tuple[int, int], ...]:
    """As few as describe the array, whose strides count elements. The first is a run of bytes."""
    axes = [(element, 1)]
    for extent, stride in zip(shape[::-1], strides[::-1], strict=True):
        if stride * element == math.prod(axes[-1]):
            axes[-1] = axes[-1][0] * extent, axes[-1][1]
        elif extent != 1:
            axes.append((extent, stride * element))
    return tuple(axes)


def copy_ptx(rank: int, unit: int, outward: bool) -> str:
    kind, value = _UNITS[unit]
    return _KERNEL.format(
        parameters=", ".join(f".param .u64 p{index}" for index in range(3 + 2 * rank)),
        axes="\n  ".join(_AXIS.format(extent=3 + 2 * axis, stride=4 + 2 * axis) for axis in range(rank)),
        source="dense" if outward else "strided",
        target="strided" if outward else "dense",
        unit=unit,
        kind=kind,
        value=value,
    )


@cache
def _module(context: Context, rank: int, unit: int, outward: bool) -> Module:
    return Module(copy_ptx(rank, unit, outward).encode() + b"\0", "strided_copy", 0)


def enqueue_copy(context: Context, copy: Copy, address: int, dense: int, stream: int) -> None:
    (run, _), *outer = copy.axes
    unit = math.gcd(ADDRESS_ALIGNMENT, address, run, *(stride for _, stride in outer))
    count, axes = copy.bytes // unit, [(run // unit, unit), *outer]
    numbers = (dense, address, count, *(number for axis in axes for number in axis))
    blocks = min(ceil_div(count, _THREADS), _RESIDENT * context.gpu.multiprocessors)
    arguments = tuple(Integer(each, "i64") for each in numbers)
    launch = Launch("strided_copy", (blocks, 1, 1), (_THREADS, 1, 1), arguments)
    Launcher(_module(context, len(axes), unit, copy.is_output), launch, {})({}, stream)


def pitch_name(tensor: str) -> str:
    return f"$pitch {tensor}"


def pitched(launches: Sequence[Launch], tensor: str, row: int) -> list[Launch] | None:
    """The launches for a tensor whose runs of `row` bytes lie `pitch_name(tensor)` apart.

    None unless only TMA reads it, and never across the end of a run.
    """
    changed = []
    for launch in launches:
        arguments = [_pitched(each, tensor, row) for each in launch.arguments]
        if None in arguments:
            return None
        changed.append(replace(launch, arguments=tuple(filter(None, arguments))))
    return changed


def _pitched(argument: Argument, tensor: str, row: int) -> Argument | None:
    if not (isinstance(argument, MapArgument) and argument.over == tensor):
        return None if isinstance(argument, Pointer) and argument.buffer == tensor else argument

    def spread(size: Size) -> Size | None:
        rows = None if divisor(size) % row else quotient(size, row)
        return None if rows is None else combine("*", rows, pitch_name(tensor))

    within = argument.offset % row if isinstance(argument.offset, int) else 0
    start = spread(combine("-", argument.offset, within))
    reach, strides = within + argument.element_bytes, []
    for axis, (extent, stride) in enumerate(
        zip(argument.extents, (argument.element_bytes, *argument.strides), strict=True)
    ):
        if axis and (across := spread(stride)) is not None:
            strides.append(across)
        elif isinstance(extent, int) and isinstance(stride, int):
            reach += (extent - 1) * stride
            strides.append(stride)
        else:
            return None
    if start is None or reach > row:
        return None
    return replace(argument, strides=tuple(strides[1:]), offset=combine("+", start, within))
