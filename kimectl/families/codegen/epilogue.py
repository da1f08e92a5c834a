"""An elementwise expression as a CUDA struct that loads its operands and applies itself.

Tensors are numbered in the source, so no name from a spec ever reaches the compiler.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape
from kimectl.families.codegen.reads import Reader, as_operand, literal
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import Task
from kimectl.ir import ops
from kimectl.ir.node import Node, tensor
from kimectl.ir.operand import Operand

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
  DEVICE {static}Real apply(const Operands<RUN>& operands, int i,
                           Real first = 0, Real second = 0, Real third = 0){const} {{
    return {expression};
  }}
}};"""


def variation(operand: Operand) -> str:
    return BY_ROW if operand.columns == 1 else BY_COLUMN if operand.rows == 1 else BY_BOTH


@dataclass(frozen=True)
class Formula:
    """`value` for each element of `shape`.

    The kernel computes the nodes in `given` itself, and passes them as `first`, `second` and `third`.
    """

    value: Node
    shape: Shape
    given: Mapping[Node, str] = field(default_factory=dict)


def add_formula(code: KernelSource, name: str, *formulas: Formula, task: Task | None = None) -> str:
    """Declares the struct `name`, and returns an instance of it made of new kernel parameters.

    With several formulas, its member `part` chooses one, and their operands share registers. With a
    `task`, a lookup keeps to the true rows of a bucketed table.
    """
    struct, several = _Struct(code, task), len(formulas) > 1
    expressions = [
        struct.add(formula, f"if (part == {part}) " if several else "")
        for part, formula in enumerate(formulas)
    ]
    *choices, last = expressions
    branches = "".join(f"part == {part} ? {each} : " for part, each in enumerate(choices) if each != last)
    vectors = [(f"vector{index}", slot) for index, slot in enumerate(struct.slots)]
    code.declarations.append(
        _STRUCT.format(
            name=name,
            members=" ".join([*struct.members, "int part;"] if several else struct.members),
            vectors=" ".join(f"Vector<{slot.dtype}, {slot.length}> {each};" for each, slot in vectors),
            loads="\n    ".join(struct.loads),
            shuffles=", ".join(f"shuffled<KINDS & {slot.kind}>(all.{each}, lane)" for each, slot in vectors),
            merged=", ".join(f"{slot.kind.lower()}.{each}" for each, slot in vectors),
            static="" if several else "static ",
            const=" const" if several else "",
            expression=branches + last,
        )
    )
    return f"{name}{{{', '.join(struct.initialisers)}}}"


def add_epilogue(code: KernelSource, task: Task, fetched: Operand | None = None) -> str:
    """The formulas of a task whose anchors, if it has any, its kernel computes whole."""
    third = {tensor(fetched): "third"} if fetched else {}
    formulas = (
        Formula(
            part.value, part.output.shape, dict(zip(part.anchors, ("first", "second"), strict=False)) | third
        )
        for part in task.parts
    )
    return add_formula(code, "Epilogue", *formulas, task=task)


def epilogue_operands(task: Task) -> list[Operand]:
    """The tensors that its epilogues read."""

    def read(node: Node) -> list[Operand]:
        if node.source:
            return [node.source]
        return [] if node in task.anchors else [each for argument in node.args for each in read(argument)]

    return list(dict.fromkeys(each for value in task.values for each in read(value)))


def held_operands(task: Task) -> list[Operand]:
    """One of those for each run of registers that they take."""
    held: dict[_Slot, Operand] = {}
    for part in task.parts:
        operands = epilogue_operands(part)
        held |= dict(zip(_slots(operands), operands, strict=True))
    return list(held.values())


class _Slot(NamedTuple):
    """Registers for a run of an operand."""

    dtype: DType
    kind: str
    number: int  # among a formula's operands of that dtype and kind

    @property
    def length(self) -> str:
        return "1" if self.kind == BY_ROW else "RUN"


def _slots(operands: Sequence[Operand]) -> list[_Slot]:
    kinds = [(operand.dtype, variation(operand)) for operand in operands]
    return [_Slot(*kind, kinds[:index].count(kind)) for index, kind in enumerate(kinds)]


class _Struct(Reader):
    def __init__(self, code: KernelSource, task: Task | None) -> None:
        super().__init__(code, task)
        self.slots: list[_Slot] = []
        self.loads: list[str] = []

    def add(self, formula: Formula, condition: str) -> str:
        """Its expression. Its operands are loaded if `condition` holds."""
        known, operands = dict(formula.given), list[Operand]()
        steps = any(isinstance(node.op, ops.Elementwise) and node.op.steps for node in formula.value.walk())

        def expression(node: Node) -> str:
            if (node.source or isinstance(node.op, ops.Lookup)) and node not in known:
                operands.append(as_operand(node))
                known[node] = self._held(node, _slots(operands)[-1], formula.shape, condition)
            if node in known:
                return known[node]
            if node.op is ops.NUMBER:
                return f"Real({literal(node.value)})"
            function = f"cast<{node.dtype}>" if node.op is ops.CAST else node.op.name
            if steps and node.op in (ops.DIV, ops.SQRT):
                function = f"exact_{function}"
            return f"op::{function}({', '.join(map(expression, node.args))})"

        return expression(formula.value)

    def _held(self, node: Node, slot: _Slot, shape: Shape, condition: str) -> str:
        if slot not in self.slots:
            self.slots.append(slot)
        vector = f"operands.vector{self.slots.index(slot)}"
        self.loads.append(f"if constexpr (KINDS & {slot.kind}) {condition}{self.load(node, shape, vector)}")
        return f"Real(widen({vector}[{0 if slot.kind == BY_ROW else 'i'}]))"
