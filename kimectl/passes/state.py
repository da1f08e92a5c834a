"""Making it safe for all versions of a state tensor to be one memory.

The other passes treat versions as values. This one copies a version that is still needed once its next is
being written. A cache that is sized at load never is: only an append and its attention read it.
"""

from dataclasses import replace

from kimectl.base.targets import Target
from kimectl.families.task import heavy_nodes
from kimectl.ir import ops
from kimectl.ir.graph import Definition, Graph
from kimectl.ir.node import Node, tensor
from kimectl.ir.operand import Operand
from kimectl.passes.fuse import reads_otherwise
from kimectl.spec.model import Spec


def protect_state(graph: Graph, spec: Spec, target: Target) -> Graph:
    current, definitions = {each.buffer: each for each in graph.state}, list(graph.definitions)
    last_reader = {name: index for index, each in enumerate(definitions) for name in each.reads}
    result = []
    for index, update in enumerate(definitions):
        for output, value in zip(update.outputs, update.values, strict=True):
            if not (name := output.updates):
                continue
            old, current[name] = current[name], output
            last = last_reader.get(old.buffer, -1)
            if last > index or (last == index and not _works_in_place(update, value, old)):
                kept = Operand(f"{output.buffer}.0", old.shape, old.dtype)
                result.append(Definition((kept,), (tensor(old),), update.line, update.place))
                definitions[index:] = [_redirected(each, old, kept) for each in definitions[index:]]
        result.append(definitions[index])
    return replace(graph, definitions=tuple(result))


def _works_in_place(update: Definition, value: Node, old: Operand) -> bool:
    if value.call:
        return value.overwritten == old and sum(each.name == old.buffer for each in value.args) == 1
    if update.value.op is ops.APPEND:
        return all(each.name != old.buffer for each in update.value.args[1:])
    return not heavy_nodes(update.value) and not reads_otherwise(update, old)


def _redirected(reader: Definition, old: Operand, kept: Operand) -> Definition:
    def moved(each: Operand) -> Operand:
        is_old = each.buffer == old.buffer
        return replace(each, buffer=kept.buffer, role=kept.role, updates="") if is_old else each

    if old.buffer not in reader.reads:
        return reader
    value, *others = (each.with_operands(moved) for each in reader.values)
    if value.op is ops.APPEND:  # which writes only the new tokens
        value = value.with_args(reader.value.args[0], *value.args[1:])
    for output, own in zip(reader.outputs, reader.values, strict=True):
        if own.call and output.updates == old.memory and own.overwritten == old:
            place = own.call.result.overwrites
            args = [tensor(old) if index == place else each for index, each in enumerate(value.args)]
            value, *others = (each.with_args(*args) for each in (value, *others))
    return replace(reader, values=(value, *others))
