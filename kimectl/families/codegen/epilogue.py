"""An elementwise expression as a CUDA struct that loads its operands and applies itself.

Tensors are numbered in the source, so no name from a spec ever reaches the compiler.
"""

import math
from collections.abc import Mapping

from kimectl.base.sizes import Shape, Size, product
from kimectl.families.codegen.source import KernelSource
from kimectl.families.stored import Stored
from kimectl.families.task import Task
from kimectl.ops.node import NUMBER, TENSOR, Node
from kimectl.plan.launch import Integer, Pointer

# Along which sides an operand varies, as kernels/common/vector.cuh names them.
BY_ROW, BY_COLUMN, BY_BOTH = "BY_ROW", "BY_COLUMN", "BY_BOTH"

_STRUCT = """\
struct {name} {{
  {members}
  template <int RUN> struct Operands {{ {vectors} }};
  template <int RUN, bool RAGGED, int KINDS = BY_ANY>
  DEVICE Operands<RUN> load(int row, int column, int columns) const {{
    Operands<RUN> operands = {{}};
    {loads}
    return operands;
  }}
  template <int KINDS, class All> DEVICE static All from_lane(const All& all, int lane) {{
    return {{{shuffles}}};
  }}
  template <class All> DEVICE static All merge(const All& by_row, const All& by_column, const All& by_both) {{
    return {{{merged}}};
  }}
  template <int RUN>
  DEVICE static Real apply(const Operands<RUN>& operands, int i,
                           Real first = 0, Real second = 0, Real third = 0) {{
    return {expression};
  }}
}};"""


def variation(stored: Stored) -> str:
    return BY_ROW if stored.columns == 1 else BY_COLUMN if stored.rows == 1 else BY_BOTH


def literal(value: float) -> str:
    if math.isfinite(value):
        return repr(float(value))
    return f"{'-' * (value < 0)}__uint_as_float({'0x7FFFFFFF' if math.isnan(value) else '0x7F800000'})"


def add_formula(entry: KernelSource, name: str, task: Task, value: Node, given: Mapping[Node, str]) -> str:
    """Declares the struct `name` for `value`, and returns an instance of it made of new kernel parameters.

    The kernel computes the nodes in `given` itself, and passes them as `first`, `second` and `third`.
    """
    formula = _Formula(entry, task, given)
    expression = formula.expression(value)
    entry.declarations.append(
        _STRUCT.format(
            name=name,
            members=" ".join(formula.members),
            vectors=" ".join(formula.vectors),
            loads="\n    ".join(formula.loads),
            shuffles=", ".join(f"shuffled<KINDS & {kind}>(all.{each}, lane)" for each, kind in formula.kinds),
            merged=", ".join(f"{kind.lower()}.{each}" for each, kind in formula.kinds),
            expression=expression,
        )
    )
    return f"{name}{{{', '.join(formula.initialisers)}}}"


def add_epilogue(entry: KernelSource, task: Task, fetched: Stored | None = None) -> str:
    """The formula of a task whose anchors, if it has any, its kernel computes whole."""
    given = dict(zip(task.anchors, ("first", "second"), strict=False))
    return add_formula(
        entry, "Epilogue", task, task.value, given | ({fetched.node: "third"} if fetched else {})
    )


def formula_operands(task: Task) -> list[Stored]:
    """The tensors that the epilogue reads."""

    def names(node: Node) -> list[str]:
        if node.op == TENSOR:
            return [node.name]
        return [] if node in task.anchors else [name for argument in node.args for name in names(argument)]

    return [task.operands[name] for name in dict.fromkeys(names(task.value))]


class _Formula:
    def __init__(self, entry: KernelSource, task: Task, given: Mapping[Node, str]) -> None:
        self._entry, self._task, self._known = entry, task, dict(given)
        self.members: list[str] = []
        self.initialisers: list[str] = []
        self.vectors: list[str] = []
        self.loads: list[str] = []
        self.kinds: list[tuple[str, str]] = []

    def expression(self, node: Node) -> str:
        if node in self._known:
            return self._known[node]
        if node.op == NUMBER:
            return f"Real({literal(node.value)})"
        if node.op == TENSOR:
            return self._known.setdefault(node, self._operand(self._task.operands[node.name]))
        function = f"cast<{node.dtype}>" if node.op == "cast" else node.op
        return f"op::{function}({', '.join(map(self.expression, node.args))})"

    def _member(self, ctype: str, argument: Pointer | Integer) -> str:
        self.initialisers.append(self._entry.parameter(ctype, argument))
        self.members.append(f"{ctype} member{len(self.members)};")
        return f"member{len(self.members) - 1}"

    def _size(self, size: Size) -> str:
        return str(size) if isinstance(size, int) else self._member("int", Integer(size))

    def _operand(self, stored: Stored) -> str:
        start = self._member(f"const {stored.dtype}*", Pointer(stored.name))
        if row := self._row(stored.shape[:-1]):
            start += f" + i64({row}) * {self._size(stored.pitch)}"
        vector, repeated = f"vector{len(self.vectors)}", stored.columns == 1
        self.vectors.append(f"Vector<{stored.dtype}, {1 if repeated else 'RUN'}> {vector};")
        load = f"load_run<RUN, {stored.alignment}, RAGGED>({start}, column, columns)"
        load = f"load_run<1, 1, false>({start}, 0, 1)" if repeated else load
        self.loads.append(f"if constexpr (KINDS & {variation(stored)}) operands.{vector} = {load};")
        self.kinds.append((vector, variation(stored)))
        return f"Real(widen(operands.{vector}[{0 if repeated else 'i'}]))"

    def _row(self, leading: Shape) -> str:
        """The operand's row that broadcasts to the output's row `row`; empty where it has only one."""
        whole = self._task.output.shape[:-1]
        leading = (1,) * (len(whole) - len(leading)) + leading
        if product(leading) == 1:
            return ""
        if leading == whole:
            return "row"
        return " + ".join(
            f"u32(row) / {self._size(product(whole[axis + 1 :]))} % {self._size(extent)}"
            f" * {self._size(product(leading[axis + 1 :]))}"
            for axis, extent in enumerate(leading)
            if extent != 1
        )
