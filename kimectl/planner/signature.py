"""What makes two tasks the same to a kernel, whatever their tensors are called.

Lock files store the hash, so the text under it is a format. Every word is spelled out here, or is an op's
name, a dtype, a role or a layout. Something new must add nothing to the text of a task that lacks it.
"""

import hashlib

from kimectl.families.task import Task
from kimectl.ir.node import Node
from kimectl.ir.operand import Operand


def signature(task: Task) -> str:
    numbers = {name: index for index, name in enumerate(task.reads)}

    def text(node: Node) -> str:
        label = numbers[node.name] if node.source else _attributes(node)
        precision = " tf32=True" if node.tf32 else ""
        return f"{node.op.name}:{label}:{node.dtype}{precision}({','.join(map(text, node.args))})"

    operands = ", ".join(map(_operand, (*task.outputs, *task.operands)))
    whole = f"({';'.join(map(text, task.values))!r}, [{operands}], {task.invariant})"
    return hashlib.sha256(whole.encode()).hexdigest()[:12]


def _attributes(node: Node) -> str:
    if window := node.window:
        return (
            f"Window(taps={window.taps}, stride={window.stride}, padding={window.padding}, "
            f"dilation={window.dilation}, groups={window.groups})"
        )
    return str(node.axes or node.name or node.value)


def _operand(operand: Operand) -> str:
    layout: str = operand.layout
    if operand.strides:
        layout += f" strides={operand.strides}"
    if small := operand.quantization:
        layout += f" quantization=Quantization(scheme='{small.scheme}', group={small.group})"
    role = "" if operand.role in ("line", "scratch") else operand.role
    return f"({operand.shape}, '{operand.dtype}', {layout!r}, '{role}')"
