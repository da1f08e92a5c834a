"""What makes two tasks the same to a kernel, whatever their tensors are called.

Lock files store the hash, so the text under it is a format. Every word is spelled out here, or is an op's
name, a dtype, a role or a layout. Something new must add nothing to the text of a task that lacks it.
"""

import hashlib

from kimectl.families.task import Task
from kimectl.ir import ops
from kimectl.ir.node import Node
from kimectl.ir.operand import Operand


def signature(task: Task) -> str:
    numbers = {name: index for index, name in enumerate(task.reads)}

    def number(operand: Operand) -> str:
        earlier = task.operands[: task.operands.index(operand)]
        return str(numbers[operand.buffer]) + "'" * sum(each.buffer == operand.buffer for each in earlier)

    def text(node: Node) -> str:
        label = number(node.source) if node.source else _attributes(node)
        precision = " tf32=True" if node.tf32 else ""
        return f"{node.op.name}:{label}:{node.dtype}{precision}({','.join(map(text, node.args))})"

    operands = ", ".join(map(_operand, (*task.outputs, *task.operands)))
    whole = f"({';'.join(map(text, task.values))!r}, [{operands}], {task.invariant})"
    if task.whole_model:  # sizes that go to the device by default change no candidate, so locks still hold
        whole += f" device_dims={task.device_dims}"
    return hashlib.sha256(whole.encode()).hexdigest()[:12]


def _attributes(node: Node) -> str:
    if window := node.window:
        return (
            f"Window(taps={window.taps}, stride={window.stride}, padding={window.padding}, "
            f"dilation={window.dilation}, groups={window.groups})"
        )
    if isinstance(node.op, ops.Lookup) or node.options:
        return f"{node.shape} {node.axes} {node.options!r}"
    return str(node.axes or node.name or node.value)


def _operand(operand: Operand) -> str:
    layout: str = operand.layout
    if operand.strides:
        layout += f" strides={operand.strides}"
    if operand.offset:
        layout += f" offset={operand.offset}"
    if small := operand.quantization:
        layout += f" quantization=Quantization(scheme='{small.scheme}', group={small.group})"
    role = "" if operand.role in ("line", "scratch") else operand.role
    return f"({operand.shape}, '{operand.dtype}', {layout!r}, '{role}')"
