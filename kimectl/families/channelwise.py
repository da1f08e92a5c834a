"""Forward convolutions with one filter for each channel, in tiles whose size suits the work."""

import itertools
import math
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.sizes import MULTIPROCESSORS, ceil_div, combine, evaluate, fixed, round_up
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_epilogue
from kimectl.families.codegen.source import KernelSource
from kimectl.families.costs import smooth_max
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.families.window import Geometry, geometry
from kimectl.ir import ops
from kimectl.ir.operand import ACCESS_BYTES
from kimectl.plan.launch import Pointer

_RUNS, _ROWS, _PIXELS = (1, 2, 4, 8), (1, 2, 4, 7), (1, 2, 4, 7)
_SLICE = 64  # channels of a block
_MOST_TAPS = 81  # so that a slice's filters fit in static shared memory
_MOST_SUMS, _MOST_SPAN, _MOST_STEPS = 64, 64, 3200  # of a tile, which is all unrolled
_LOAD_REGISTERS, _OTHER_REGISTERS, _MOST_REGISTERS = 48, 40, 168
_SHARED_BYTES = 96 << 10  # of a multiprocessor, whose other memory must cache the image

# The cost model's, fitted to EfficientNet's and ConvNeXt's shapes on an H100.
_SUM_INSTRUCTIONS, _LOAD_INSTRUCTIONS, _TILE_INSTRUCTIONS = 21, 3.8, 34
_BYTES_A_CYCLE, _WAIT_CYCLES, _FILTER_CYCLES, _CYCLES_A_MICROSECOND = 20, 890, 0.05, 1700


@dataclass(frozen=True)
class _Tile:
    """A thread's work, and the constants of kernels/portable/channelwise.cuh that follow from it."""

    shape: Geometry
    element: DType
    run: int
    rows: int
    pixels: int

    @property
    def taps(self) -> int:
        return math.prod(self.shape.window.taps)

    @property
    def sums(self) -> int:
        return self.run * self.rows * self.pixels

    @property
    def spans(self) -> tuple[int, int]:
        """The lines under it, and the pixels of each."""
        strides, reach = (1, *self.shape.window.stride)[-2:], (0, *self.shape.reach)[-2:]
        return (self.rows - 1) * strides[0] + reach[0] + 1, (self.pixels - 1) * strides[1] + reach[1] + 1

    @property
    def count(self) -> int:
        """In an image."""
        height, width = (1, *self.shape.outputs)[-2:]
        return ceil_div(height, self.rows) * ceil_div(width, self.pixels)

    @property
    def slices(self) -> int:
        return ceil_div(self.shape.channels // self.run, min(_SLICE // self.run, 32))

    @property
    def lanes(self) -> int:
        return ceil_div(self.shape.channels // self.run, self.slices)

    @property
    def threads(self) -> int:
        return min((128, 96, 160, 192), key=lambda threads: threads % self.lanes / threads)

    @property
    def line_registers(self) -> int:
        return self.spans[1] * ceil_div(self.run * self.element.bytes, 4)

    @property
    def ahead(self) -> int:
        return max(1, min(self.spans[0], _LOAD_REGISTERS // self.line_registers) - 1)

    @property
    def registers(self) -> int:
        loads = min(self.ahead + 1, self.spans[0]) * self.line_registers
        down, across = (1, *self.shape.window.taps)[-2:]
        filters = (min(self.rows, down) - 1) * across * self.run // 4  # ptxas keeps some for the next rows
        return round_up(self.sums + loads + filters + self.pixels * self.run + _OTHER_REGISTERS, 8)

    @property
    def resident(self) -> int:
        # Each of a multiprocessor's four schedulers has registers of its own.
        by_registers = 4 * (512 // self.registers) * 32 // self.threads
        shared = self.lanes * self.run * self.taps * (4 + self.element.bytes)
        return min(by_registers, _SHARED_BYTES // shared)

    @property
    def fits(self) -> bool:
        height, width = (1, *self.shape.outputs)[-2:]
        return (
            self.rows <= height
            and self.pixels <= width
            and self.sums <= _MOST_SUMS
            and max(self.spans) <= _MOST_SPAN
            and self.sums * self.taps <= _MOST_STEPS
            and self.registers <= _MOST_REGISTERS
        )

    def microseconds(self, images: int, target: Target) -> float:
        instructions = (
            self.sums * (self.taps + _SUM_INSTRUCTIONS)
            + math.prod(self.spans) * (self.run + _LOAD_INSTRUCTIONS)
            + self.rows * self.taps * ceil_div(self.run, 4)
            + _TILE_INSTRUCTIONS
        )
        blocks = self.slices * ceil_div(images * self.count, self.threads // self.lanes)
        each = ceil_div(blocks, target.multiprocessors)  # of the busiest multiprocessor
        # A block's tiles lie side by side, so L1 saves their common columns, but not their common lines.
        moved = self.spans[0] * self.pixels * self.shape.window.stride[-1] * self.run + self.sums
        working = smooth_max(
            2,
            each * self.threads / 128 * instructions,
            each * self.threads * moved * self.element.bytes / _BYTES_A_CYCLE,
            ceil_div(each, self.resident) * ceil_div(self.spans[0], self.ahead + 1) * _WAIT_CYCLES,
        )
        filters = min(each, self.resident) * self.lanes * self.run * self.taps * _FILTER_CYCLES
        return (working + filters) / _CYCLES_A_MICROSECOND


def _tile(task: Task, settings: Settings) -> _Tile:
    return _Tile(geometry(task.anchors[0]), task.factors[0].dtype, **settings)


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    if not isinstance(task.op, ops.Forward) or len(task.outputs) > 1 or task.real is not DType.F32:
        return []
    shape, element = geometry(task.anchors[0]), task.factors[0].dtype
    if not 1 < shape.window.groups == shape.channels == shape.filters or len(shape.sizes) > 2:
        return []
    if element.bytes < 2 or math.prod(shape.window.taps) > _MOST_TAPS:
        return []
    widest = math.gcd(shape.channels, ACCESS_BYTES // element.bytes, task.output.alignment)
    runs = [run for run in _RUNS if min(widest, 4 // element.bytes) <= run <= widest]
    images = evaluate(task.output.shape[0], dims)
    options = (
        {"run": run, "rows": rows, "pixels": pixels}
        for run, rows, pixels in itertools.product(runs, _ROWS, _PIXELS)
    )
    return [(tile.microseconds(images, target), each) for each in options if (tile := _tile(task, each)).fits]


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    tile, (x, (w,)) = _tile(task, settings), task.factors
    code = KernelSource(
        "channelwise",
        "portable/channelwise.cuh",
        Element=x.dtype,
        CHANNELS=tile.shape.channels,
        PITCH=fixed(task.output.pitch),
        RUN=tile.run,
        ROWS=tile.rows,
        PIXELS=tile.pixels,
        LANES=tile.lanes,
        AHEAD=tile.ahead,
        W_CONSTANT=w.is_constant,
    )
    code.declarations.append(tile.shape.declaration)
    operands = ", ".join(code.parameter("const Element*", Pointer(each.buffer)) for each in (x, w))
    call = f"channelwise({operands}, {code.result(task)}, {add_epilogue(code, task)})"
    # A block stays for several tiles, since it has first to load its filters.
    wanted = combine("cdiv", combine("*", task.output.shape[0], tile.count), tile.threads // tile.lanes)
    room = combine("max", combine("//", combine("*", MULTIPROCESSORS, tile.resident), tile.slices), 1)
    blocks = combine("*", combine("min", wanted, room), tile.slices)
    return code.finish(call, target, blocks, tile.threads, tile.resident)


CHANNELWISE = Family("channelwise", _candidates, _kernel)
