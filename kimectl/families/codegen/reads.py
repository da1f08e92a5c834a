"""The code by which a formula reads a run of a tensor, a view or a lookup.

It is written inside `load(row, column, columns)` of the formula's struct, whose members it adds.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape, Size, canonical, combine, divisor, names_in, product
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.task import Task
from kimectl.ir import ops
from kimectl.ir.node import Node
from kimectl.ir.operand import Operand, even_runs
from kimectl.plan.launch import Integer

_LOOKUPS, _REMAPS = "common/lookups.cuh", "common/remaps.cuh"
_TURN = Fraction(math.tau) + Fraction(2.4492935982947064e-16)  # 2π, to twice a double's precision


def as_operand(node: Node) -> Operand:
    """A tensor's operand, or for a lookup one of its shape and dtype."""
    return node.source or Operand("", node.shape, node.dtype)


def literal(value: float) -> str:
    if math.isfinite(value):
        return repr(float(value))
    return f"{'-' if value < 0 else ''}__uint_as_float({'0x7FFFFFFF' if math.isnan(value) else '0x7F800000'})"


def turns_table(code: KernelSource, rotation: ops.Rotation) -> str:
    """Declares each pair's turns for one position, in units of 2^-64, and returns the array's name."""
    turns = [round(Fraction(each) / _TURN * 2**64) % 2**64 for each in rotation.frequencies]
    return _table(code, np.array(turns, np.uint64).tobytes())


def _table(code: KernelSource, content: bytes) -> str:
    """Declares an array of u64 with these bytes."""
    words, name = (
        np.frombuffer(content + bytes(-len(content) % 8), np.uint64),
        f"TABLE{len(code.declarations)}",
    )
    listed = ", ".join(f"{word:#x}" for word in words.tolist())
    code.declarations.append(f"__device__ __align__(16) const u64 {name}[] = {{{listed}}};")
    return name


class Reader:
    def __init__(self, code: KernelSource, task: Task | None) -> None:
        self._code, self._task = code, task
        self.members: list[str] = []
        self.initialisers: list[str] = []

    def load(self, node: Node, shape: Shape, vector: str) -> str:
        """A statement that sets `vector` to the run of `node` that broadcasts to a row of `shape`."""
        # A value for each row is loaded as a run of one.
        count, place = ("1", "0, 1") if as_operand(node).columns == 1 else ("RUN", "column, columns")
        if node.source:
            statement = (
                f"{vector} = {self._run(node.source, self._start(node.source, shape[:-1]), count, place)};"
            )
        else:
            self._code.require(_LOOKUPS)
            statement = self._lookup(node, shape[:-1], vector, count, place)
        if node.dtype is not DType.I64:
            return statement
        self._code.require(_LOOKUPS)
        return f"{{ {statement} check_exact({vector}, {self._faults()}); }}"

    def _lookup(self, node: Node, rows: Shape, vector: str, count: str, place: str) -> str:
        if node.op is ops.ARANGE and node.options:
            self._code.require(_REMAPS)
            ((first, step),) = node.options
            return f"{vector} = count_by<{count}>({place.partition(',')[0]}, {self._size(first)}, {step});"
        if node.op is ops.GATHER:
            return f"{vector} = {self._gather(node, rows, count, place)};"
        if isinstance(node.op, ops.Remap):
            return self._remap(node, rows, vector, count, place)
        if node.op is ops.ARANGE:
            return f"{vector} = count_from<{count}>({place.partition(',')[0]});"
        if node.op is ops.CONCAT:
            return self._concat(node, rows, vector, count, place)
        if node.op is ops.CONSTANT:
            values = node.op.reference(node)
            own = as_operand(node)
            start = f"reinterpret_cast<const {node.dtype}*>({_table(self._code, values.tobytes())})"
            return f"{vector} = {self._run(own, start + self._row_offset(own, rows), count, place)};"
        if node.op is ops.EMBEDDING:
            return f"{vector} = {self._embedding(node, rows, count, place)};"
        (x, positions), rotation = (each.operand for each in node.args), node.options
        form = f"{node.dtype}, {count}, {x.alignment}, {str(rotation.interleaved).lower()}"
        frequencies = turns_table(self._code, rotation)
        given = f"{self._start(x, rows)}, {frequencies}, {self._element(positions, rows, spare=1)}, {place}"
        scale = f", {rotation.scale!r}" if rotation.scale != 1 else ""
        return f"{vector} = rotate<{form}>({given}{scale});"

    def _embedding(self, node: Node, rows: Shape, count: str, place: str, ragged: str = "RAGGED") -> str:
        ids, table = node.args[0], node.args[1].operand
        address = self._address(table)
        given = f"{self._true_size(table.rows)}, {self._id(ids, rows)}, {place}, {self._faults()}"
        if table.layout == "tiled":
            return f"look_up_tiled<{count}, {table.tile_columns}>({address}, {given})"
        pitch = self._size(table.element_strides[0])
        return f"look_up<{count}, {table.alignment}, {ragged}>({address}, {pitch}, {given})"

    def _id(self, node: Node, rows: Shape) -> str:
        """The i64 that an `ops.is_index` has for this row."""
        if node.source:
            return f"i64({self._element(node.source, rows)})"
        if node.op is ops.NUMBER:
            return f"{int(np.clip(node.value, -DType.I64.largest, DType.I64.largest))}ll"
        if node.op is ops.EMBEDDING:
            return f"i64({self._embedding(node, rows, '1', '0, 1', 'false')}[0])"
        given = ", ".join(self._id(argument, rows) for argument in node.args)
        return given if node.op is ops.CAST else f"op::{node.op.name}({given})"

    def _along(self, node: Node, x: Operand, rows: Shape) -> str:
        """The address of x's row for the row `row`, with 0 for each of the node's `axes`."""
        strides = [0 if axis in node.axes else stride for axis, stride in enumerate(x.element_strides)]
        return self._address(x) + self._strided(x.shape[:-1], strides[:-1], rows)

    def _gather(self, node: Node, rows: Shape, count: str, place: str) -> str:
        (x, ids), (axis,) = (each.operand for each in node.args), node.axes
        start, own_ids, is_last = self._along(node, x, rows), self._start(ids, rows), axis == len(x.shape) - 1
        along = f"{self._size(x.element_strides[axis], 'i64')}, {self._size(x.shape[axis])}"
        if ids.columns == 1 and not is_last:
            given = f"{start}, {along}, *({own_ids}), {place}, {self._faults()}"
            return f"look_up<{count}, {x.alignment}, RAGGED>({given})"
        self._code.require(_REMAPS)
        given = (
            f"{start}, {int(not is_last)}, {along}, {own_ids}, {self._size(ids.element_strides[-1], 'i64')}"
        )
        return f"gather_run<{count}>({given}, {place}, {self._faults()})"

    def _remap(self, node: Node, rows: Shape, vector: str, count: str, place: str) -> str:
        assert isinstance(node.op, ops.Remap)
        self._code.require(_REMAPS)
        x, last = node.args[0].operand, len(node.shape) - 1
        start, statements, inside = self._along(node, x, rows), [], ["true"]
        for axis in (axis for axis in node.axes if axis != last):
            index = f"int({self._index(rows, len(rows) - last + axis)})" if node.shape[axis] != 1 else "0"
            statements.append(f"const int at{axis} = {self._source(node, axis, index)};")
            start += f" + i64(at{axis}) * {self._size(x.element_strides[axis], 'i64')}"
            inside += [f"at{axis} >= 0"] if node.op is ops.PAD and node.options.mode == "constant" else []
        filler = f"narrow<{x.dtype}>(f64({literal(node.op.filler(node))}))"
        if last in node.axes:
            source = f"[&](int at) {{ return {self._source(node, last, 'at')}; }}"
            run = f"remap_run<{count}>({start}, {filler}, {place}, {source})"
        else:
            run = self._run(x, start, count, place)
        statements.append(f"{vector} = {' && '.join(inside)} ? {run} : repeated<{count}>({filler});")
        return f"{{ {' '.join(statements)} }}"

    def _source(self, node: Node, axis: int, index: str) -> str:
        """The place along x's axis that a remap reads for this one of its own."""
        extent = self._size(node.args[0].shape[axis])
        if node.op is ops.FLIP:
            return f"{extent} - 1 - {index}"
        if node.op is ops.PAD:
            return f"pad_{node.options.mode}({index} - {node.options.widths[axis][0]}, {extent})"
        return f"nearest({index}, {node.options.centred / 2}, {node.options.steps[axis - 1]!r}, {extent})"

    def _concat(self, node: Node, rows: Shape, vector: str, count: str, place: str) -> str:
        (axis,), parts = node.axes, [each.operand for each in node.args]
        from_end, statements, before = axis - len(node.shape), [], canonical(0)
        alignment = math.gcd(*(part.alignment for part in parts), divisor(*(part.columns for part in parts)))
        for part in parts:
            extent, first = self._size(part.shape[axis]), self._size(before)
            before = canonical(combine("+", before, part.shape[axis]))
            if from_end == -1:
                column = place.partition(",")[0]
                start = self._start(part, rows)
                statements.append(f"splice<{alignment}>({vector}, {start}, {column} - {first}, {extent});")
                continue
            strides = [
                0 if each == 1 else stride
                for each, stride in zip(part.shape, part.element_strides, strict=True)
            ]
            along = self._index(rows, len(rows) + from_end + 1) if node.shape[axis] != 1 else "0u"
            index = f"({along} - {first})"
            start = f"{self._address(part)} + i64{index} * {self._size(strides[axis], 'i64')}"
            strides[axis] = 0
            start += self._strided(part.shape[:-1], strides[:-1], rows)
            run = (
                self._run(part, start, count, place)
                if part.columns != 1
                else f"repeated<{count}>(*({start}))"
            )
            statements.append(f"if ({index} < {extent}) {vector} = {run};")
        return f"{{ {' '.join(statements)} }}"

    def _run(self, operand: Operand, start: str, count: str, place: str) -> str:
        if count == "1":
            return f"load_run<1, 1, false>({start}, {place})"
        if operand.has_whole_rows:
            return f"load_run<RUN, {operand.alignment}, RAGGED>({start}, {place})"
        self._code.require(_LOOKUPS)
        return f"load_strided<RUN>({start}, {self._size(operand.strides[-1], 'i64')}, {place})"

    def _member(self, ctype: str, initialiser: str) -> str:
        self.initialisers.append(initialiser)
        self.members.append(f"{ctype} member{len(self.members)};")
        return f"member{len(self.members) - 1}"

    def _size(self, size: Size, ctype: str = "int") -> str:
        if isinstance(size, int):
            return str(size)
        return self._member(
            ctype, self._code.parameter(ctype, Integer(size, "i32" if ctype == "int" else ctype))
        )

    def _true_size(self, size: Size) -> str:
        if self._task and not names_in(size).isdisjoint(self._task.device_dims):
            return self._member("int", self._code.live(self._task, size))
        return self._size(size)

    def _faults(self) -> str:
        return self._member("Faults", self._code.faults())

    def _address(self, operand: Operand) -> str:
        ctype = f"const {operand.dtype}*"
        return self._member(ctype, self._code.parameter(ctype, pointer(operand)))

    def _start(self, operand: Operand, rows: Shape) -> str:
        """The address of the operand's row that broadcasts to the row `row` of `rows`."""
        return self._address(operand) + self._row_offset(operand, rows)

    def _row_offset(self, operand: Operand, rows: Shape) -> str:
        if operand.layout == "view":
            return self._strided(operand.shape[:-1], operand.strides[:-1], rows)
        row = self._row(operand.shape[:-1], rows)
        return f" + i64({row}) * {self._size(operand.pitch)}" if row else ""

    def _element(self, operand: Operand, rows: Shape, spare: int = 0) -> str:
        """Of an operand that has one element for each row, but lacks the last `spare` axes of `rows`."""
        shape, strides = (*operand.shape, *[1] * spare), (*operand.element_strides, *[0] * spare)
        return f"*({self._address(operand)}{self._strided(shape, strides, rows)})"

    def _index(self, rows: Shape, axis: int) -> str:
        return f"u32(row) / {self._size(product(rows[axis + 1 :]))} % {self._size(rows[axis])}"

    def _strided(self, shape: Shape, strides: Sequence[Size], rows: Shape) -> str:
        """What to add to an address, for axes that broadcast to `rows`."""
        own = [0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True)]
        runs = even_runs(rows, [*[0] * (len(rows) - len(own)), *own])
        extents = tuple(extent for extent, _ in runs)
        return "".join(
            f" + i64({self._index(extents, axis) if len(runs) > 1 else 'row'}) * {self._size(stride, 'i64')}"
            for axis, (_, stride) in enumerate(runs)
            if stride != 0
        )

    def _row(self, leading: Shape, whole: Shape) -> str:
        """A dense operand's row that broadcasts to the output's row `row`; empty where it has only one."""
        leading = (1,) * (len(whole) - len(leading)) + leading
        if product(leading) == 1:
            return ""
        if leading == whole:
            return "row"
        return " + ".join(
            f"{self._index(whole, axis)} * {self._size(product(leading[axis + 1 :]))}"
            for axis, extent in enumerate(leading)
            if extent != 1
        )
