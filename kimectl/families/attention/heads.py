"""The norm and the rotation that q and k may get inside the launch that appends to a cache."""

from dataclasses import dataclass, replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import fixed
from kimectl.families.attention.operands import add_strided, head_alignment
from kimectl.families.codegen.reads import turns_table
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.ir import ops
from kimectl.ir.node import Node
from kimectl.ir.operand import ALIGNMENT, Operand


@dataclass(frozen=True)
class _Head:
    x: Operand
    gain: Operand | None = None
    epsilon: float = 0.0
    positions: Operand | None = None
    rotation: ops.Rotation | None = None

    @staticmethod
    def of(node: Node) -> "_Head | None":
        if node.source:
            return _Head(node.source)
        if node.op is not ops.CAST or (step := node.args[0]).op not in (ops.ROPE, ops.RMS_NORM):
            return None
        inner, other = _Head.of(step.args[0]), step.args[1].source
        if (
            not (inner and other)
            or inner.rotation
            or other.layout != "dense"
            or inner.x.dtype is not node.dtype
        ):
            return None
        if step.op is ops.ROPE:
            return (
                replace(inner, positions=other, rotation=step.options)
                if other.shape == node.shape[:1]
                else None
            )
        return None if inner.gain else replace(inner, gain=other, epsilon=float(step.args[2].value))

    @property
    def treatment(self) -> tuple[object, ...]:
        return self.gain and self.gain.dtype, self.epsilon, self.positions, self.rotation


@dataclass(frozen=True)
class Heads:
    """The `Heads` of kernels/attention/heads.cuh."""

    q: _Head
    k: _Head
    v: Operand

    @staticmethod
    def of(q: Node, k: Node, v: Node) -> "Heads | None":
        first, second = _Head.of(q), _Head.of(k)
        if not (first and second and v.source) or first.treatment != second.treatment:
            return None
        tensors = first.x, second.x, v.source
        halves = {each.dtype for each in tensors} in ({DType.F16}, {DType.BF16})
        aligned = all(each.has_whole_rows and head_alignment(each) == ALIGNMENT for each in tensors)
        return Heads(first, second, v.source) if halves and aligned else None

    @staticmethod
    def unchanged(q: Operand) -> "Heads":
        """For a launch that reads only q through them."""
        return Heads(_Head(q), _Head(q), q)

    @property
    def lanes(self) -> int:
        """That share a head."""
        return 1 << (fixed(self.v.shape[-1]) // ALIGNMENT - 1).bit_length()

    def add(self, code: KernelSource) -> str:
        q, rotation = self.q, self.q.rotation or ops.Rotation((0.0,), False)
        code.define(
            HEAD_LANES=self.lanes,
            NORMED=bool(q.gain),
            Gain=q.gain.dtype if q.gain else DType.F32,
            EPSILON=q.epsilon,
            ROTATED=bool(q.rotation),
            Position=q.positions.dtype if q.positions else DType.I32,
            INTERLEAVED=rotation.interleaved,
            ROTATION_SCALE=float(rotation.scale),
        )
        code.declarations.append(f"#define PAIR_TURNS {turns_table(code, rotation)}")
        tensors = ", ".join(add_strided(code, each) for each in (q.x, self.k.x, self.v))
        gains = ", ".join(
            code.parameter("const Gain*", pointer(each.gain)) for each in (q, self.k) if each.gain
        )
        positions = code.parameter("const Position*", pointer(q.positions)) if q.positions else "nullptr"
        return f"Heads{{{{{tensors}}}, {{{gains}}}, {positions}}}"
