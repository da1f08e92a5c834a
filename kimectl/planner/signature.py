"""What makes two tasks the same to a kernel, whatever their tensors are called."""

import hashlib
from dataclasses import fields

from kimectl.families.stored import Stored
from kimectl.families.task import Task
from kimectl.ops.node import TENSOR, Node


def _further(record: Node | Stored | Task, *covered: str) -> str:
    """Its fields that are not `covered` and not at their defaults, so that a new one counts by itself."""
    values = ((each, getattr(record, each.name)) for each in fields(record) if each.name not in covered)
    return "".join(f" {each.name}={value!r}" for each, value in values if value != each.default)


def signature(task: Task) -> str:
    """A hash of all that matters to a task's kernel. Lock files store it."""
    numbers = {name: index for index, name in enumerate(task.operands)}

    def text(node: Node) -> str:
        label: object = numbers[node.name] if node.op == TENSOR else node.name or node.value
        label = node.window or node.axes or label
        rest = _further(node, "op", "args", "shape", "dtype", "name", "value", "reference", "window", "axes")
        return f"{node.op}:{label}:{node.dtype}{rest}({','.join(map(text, node.args))})"

    tensors = [
        (
            stored.shape,
            str(stored.dtype),
            stored.layout + _further(stored, "name", "shape", "dtype", "role", "layout"),
            stored.role if stored.role in ("input", "weight", "fold") else "",
        )
        for stored in (task.output, *task.operands.values())
    ]
    rest = _further(task, "line", "place", "value", "anchors", "output", "operands", "invariant", "kernel")
    return hashlib.sha256(repr((text(task.value) + rest, tensors, task.invariant)).encode()).hexdigest()[:12]
