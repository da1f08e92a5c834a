"""A bucket's graph for calls that do not repeat: each rewrites what its sizes and addresses change."""

import ctypes
import math
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from kimectl.base.sizes import Size, combine, names_in, product, resolve, round_up, substitute
from kimectl.plan.launch import SCALAR_FORMATS, Argument, Integer, Launch, MapArgument, Pointer, Real
from kimectl.runtime.core.binding import (
    MAP_BYTES,
    NOWHERE,
    UNSAFE_BIT,
    map_modes,
    scalar_bytes,
    unsafe_below,
)
from kimectl.runtime.core.driver import direct, pointer
from kimectl.runtime.core.graphs import EditableGraph
from kimectl.runtime.core.launch import GEOMETRY, NODE_GEOMETRY, KernelNode, ModuleTable
from kimectl.runtime.core.straight import Function

_MAP_ALIGNMENT = 64
# What a change to an argument can come from. Each rewrites what those before it do.
_ADDRESSES, _SIZES, _LANE = range(3)
_Writer = Callable[[Function, int], None]  # adds the lines that one of those needs


def can_rebind(launches: Sequence[Launch]) -> bool:
    return not any(launch.library or any(map(names_in, launch.cluster)) for launch in launches)


class _Cells:
    """Numbers of one C type that the driver reads."""

    def __init__(self, code: str, count: int, address: int = 0) -> None:
        size = struct.calcsize(code) * max(count, 1)
        if not address:
            self._memory = ctypes.create_string_buffer(size + _MAP_ALIGNMENT)
            address = round_up(ctypes.addressof(self._memory), _MAP_ALIGNMENT)
        self.address, self.pointer = address, pointer(address)
        self.values: Any = memoryview((ctypes.c_char * size).from_address(address)).cast("B").cast(code)  # type: ignore[call-overload]


class Rebinder:
    """It serves one thread at a time.

    A call's `words` are the values of `names`: sizes, and at `addresses` those of its tensors. `buffers`
    gives each buffer's address, as a size in those names and in `bases`, whose values a lane has.
    """

    def __init__(
        self,
        code: ModuleTable,
        launches: Sequence[Launch],
        names: Sequence[str],
        addresses: range,
        buffers: Mapping[str, Size],
        bases: Sequence[str],
    ) -> None:
        self._code, self._buffers, self._first, self._last = code, buffers, addresses.start, addresses.stop
        self._levels = dict.fromkeys(names, _SIZES) | dict.fromkeys(bases, _LANE)
        self._levels |= {names[place]: _ADDRESSES for place in addresses}
        variables = {name: f"w{place}" for place, name in enumerate((*bases, *names))}
        self._writers = [Function(", ".join(variables.values()), variables) for _ in range(3)]
        self._kept: list[object] = []
        self._edited: list[list[int]] = [[] for _ in self._writers]  # the nodes that each level changes
        self._nodes = [self._node(index, launch) for index, launch in enumerate(launches)]
        self._rewrite = [each.finish() for each in self._writers]
        del self._writers
        self._graphs: dict[Hashable, EditableGraph] = {}
        self._bound: tuple[object, object, object] = None, None, None

    def bound(self, words: tuple[int, ...], bases: tuple[int, ...], lane: Hashable) -> EditableGraph | None:
        """The lane's graph, ready for this call. Replays of one graph wait for each other, so none is shared.

        None if a launch is empty or impossible at these sizes. They must then be bound one by one.
        """
        sizes = words[: self._first] + words[self._last :]
        (old_sizes, old_bases, old_lane), self._bound = self._bound, (None, None, None)
        level = (
            _LANE
            if lane is not old_lane or bases != old_bases
            else _SIZES
            if sizes != old_sizes
            else _ADDRESSES
        )
        try:
            self._rewrite[level](*bases, *words)
        except (ValueError, ZeroDivisionError):
            return None
        if graph := self._graphs.get(lane):
            edits = graph.edits
            for index in self._edited[level]:
                if edits[index]():
                    return None
        else:
            self._graphs[lane] = graph = EditableGraph(self._nodes)
        self._bound = sizes, bases, lane
        return graph

    def _node(self, index: int, launch: Launch) -> KernelNode:
        module, cluster = self._code.modules[launch.kernel], resolve(launch.cluster, {})
        module.allow(cluster, launch.overlap)
        self._kept.append(places := _Cells("Q", len(launch.arguments)))
        parameters = module.parameters([0] * len(GEOMETRY), places.address)
        geometry = _Cells("I", len(GEOMETRY), parameters.getPtr() + NODE_GEOMETRY)
        steps = [self._stores(geometry, (*launch.grid, *launch.block, launch.shared_bytes))]
        for place, argument in enumerate(launch.arguments):
            places.values[place], step = self._argument(argument)
            steps.append(step)
        for level, function in enumerate(self._writers):
            if self._changes(blocks := self._simplest(product(launch.grid)), level) or level == _LANE:
                function.line(f"if not {function.size(blocks)}: raise ValueError")
            before = function.length
            for step in steps:
                step(function, level)
            if function.length > before:
                self._edited[level].append(index)
        return KernelNode(parameters, cluster, launch.overlap)

    def _argument(self, argument: Argument) -> tuple[int, _Writer]:
        """Where its bytes lie, and what writes them."""
        match argument:
            case Pointer(buffer, offset):
                cells = _Cells("Q", 1)
                return cells.address, self._stores(cells, [combine("+", self._buffers[buffer], offset)])
            case Integer(size, ctype):
                cells = _Cells(SCALAR_FORMATS[ctype][1], 1)
                return cells.address, self._stores(cells, [size])
            case Real(number, ctype):
                self._kept.append(fixed := ctypes.create_string_buffer(scalar_bytes(number, ctype)))
                return ctypes.addressof(fixed), lambda function, level: None
            case MapArgument():
                return self._map(argument)

    def _map(self, argument: MapArgument) -> tuple[int, _Writer]:
        rank, walk, driver = len(argument.extents), argument.im2col, direct()
        encoded, address, box = _Cells("B", MAP_BYTES), _Cells("Q", 1), _Cells("I", rank + 1)
        extents, strides, steps = _Cells("Q", rank), _Cells("Q", rank), _Cells("I", rank)
        place = combine("+", self._buffers[argument.over], argument.offset)
        stores = [
            self._stores(address, [combine("max", place, NOWHERE)]),
            self._stores(extents, argument.extents),
            self._stores(strides, argument.strides),
            self._stores(box, argument.box),
            self._stores(steps, (1, *walk.steps, 1) if walk else (1,) * rank),
        ]
        shape: list[object] = [box.pointer]
        if walk:
            corners = [(ctypes.c_int * len(each))(*each) for each in (walk.lower, walk.upper)]
            shape = [*corners, *(ctypes.c_uint32.from_address(box.address + 4 * side) for side in range(2))]
        element, *modes = map(int, map_modes(argument.element_bytes, argument.tf32, argument.swizzle))
        where = ctypes.c_void_p.from_address(address.address)
        encode = partial(
            driver.cuTensorMapEncodeIm2col if walk else driver.cuTensorMapEncodeTiled,
            *(encoded.pointer, element, rank, where, extents.pointer, strides.pointer),
            *(*shape, steps.pointer, *modes),
        )
        move = partial(driver.cuTensorMapReplaceAddress, encoded.pointer, where)
        self._kept.append(encoded)
        layout = (*argument.extents, *argument.strides, *argument.box)
        is_safe = combine("<=", unsafe_below(), product((argument.element_bytes, *argument.extents)))

        def write(function: Function, level: int) -> None:
            for store in stores:
                store(function, level)
            if level == _LANE or any(self._changes(each, level) for each in layout):
                function.line(f"if {function.constant(encode)}(): raise ValueError")
                if (safe := function.size(self._simplest(is_safe))) != "(1)":
                    byte, mask = UNSAFE_BIT
                    function.line(f"if not {safe}: {function.constant(encoded.values)}[{byte}] &= ~{mask}")
            elif self._changes(place, level):
                function.line(f"if {function.constant(move)}(): raise ValueError")

        return encoded.address, write

    def _stores(self, cells: _Cells, sizes: Sequence[Size]) -> _Writer:
        self._kept.append(cells)
        simplest = list(map(self._simplest, sizes))

        def write(function: Function, level: int) -> None:
            for index, size in enumerate(simplest):
                if level == _LANE or self._changes(size, level):
                    function.line(f"{function.constant(cells.values)}[{index}] = {function.size(size)}")

        return write

    def _changes(self, size: Size, level: int) -> bool:
        return any(self._levels.get(name, math.inf) <= level for name in names_in(size))

    def _simplest(self, size: Size) -> Size:
        if not isinstance(size, tuple):
            return substitute(size, self._code.sizes)
        symbol, left, right = size[0], self._simplest(size[1]), self._simplest(size[2])
        if right == 0 and symbol in ("+", "*"):
            return left if symbol == "+" else 0
        return combine(symbol, left, right)
