"""Users' kernels that write more than one new tensor: several outputs, scratch, or an input's own memory.

The passes before these see each output as a value of its own, which changes nothing that the kernel reads.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from kimectl.base.targets import Target
from kimectl.ir.graph import Definition, Graph
from kimectl.ir.node import KernelCall, Node, number, tensor
from kimectl.ir.operand import Operand
from kimectl.spec.model import SCRATCH_DTYPE, Spec

# A new buffer like this node's value, named after a line.
_Allocate = Callable[[str, Node], Operand]


def _allocator(graph: Graph) -> _Allocate:
    taken = set(graph.buffers)

    def allocate(line: str, like: Node) -> Operand:
        names = (f"{line.partition(', ')[0]}.{count}" for count in itertools.count(1))
        taken.add(name := next(name for name in names if name not in taken))
        return Operand(name, like.shape, like.dtype)

    return allocate


def gather_calls(graph: Graph, spec: Spec, target: Target) -> Graph:
    """Makes each call one definition, which writes all its outputs, wanted or not, and its scratch."""
    allocate, definitions = _allocator(graph), list[Definition]()
    current = {each.buffer: each for each in graph.state}
    parts: dict[str, dict[int, Definition]] = {}
    for each in graph.definitions:
        if (call := each.value.call) and call.line:
            parts.setdefault(call.line, {})[call.output] = each
    labels = {
        each.line: ", ".join(p.line for p in own.values()) for own in parts.values() for each in own.values()
    }
    for each in graph.definitions:
        if not (call := each.value.call):
            definitions.append(each)
        elif own := parts.pop(call.line, None) if call.line else {0: each}:
            definitions += _gathered(each, call, own, current, spec, allocate)
        if each.output.updates:
            current[each.output.updates] = each.output
    named = (replace(each, line=labels.get(each.line, each.line)) for each in definitions)
    return replace(graph, definitions=tuple(named))


def _gathered(
    first: Definition,
    call: KernelCall,
    parts: Mapping[int, Definition],
    current: Mapping[str, Operand],
    spec: Spec,
    allocate: _Allocate,
) -> Iterator[Definition]:
    """The launch, after those that zero its scratch, and before those that copy its results to the state."""
    arguments, results = list(first.value.args), list(call.results)
    for scratch in spec.kernels[call.name].scratch:
        result = scratch.result
        if scratch.zeroed:
            zeros = allocate(first.line, replace(first.value, shape=result.shape, dtype=result.dtype))
            yield Definition((zeros,), (number(0.0, SCRATCH_DTYPE),), first.line, first.place)
            result = replace(result, overwrites=len(arguments))
            arguments.append(tensor(zeros))
        results.append(result)
    whole = replace(first.value, args=tuple(arguments), call=replace(call, results=tuple(results)))
    values = tuple(whole.result(index) for index in range(len(results)))
    outputs, copies = [], []
    for index, value in enumerate(values):
        part, old = parts.get(index), value.overwritten
        # A state tensor's memory can take the place of no other value than its present one.
        if part and not (part.output.updates and old and old != current[part.output.updates]):
            outputs.append(part.output)
            continue
        outputs.append(allocate(first.line, value))
        if part:
            copies.append(replace(part, values=(tensor(outputs[-1]),)))
    yield replace(first, outputs=tuple(outputs), values=values)
    yield from copies


def protect_overwritten(graph: Graph, spec: Spec, target: Target) -> Graph:
    """Gives a kernel a copy to overwrite, unless the plan made that value and has no more use for it."""
    allocate, buffers, definitions = _allocator(graph), graph.buffers, list[Definition]()
    last_reader = {name: each for each in graph.definitions for name in each.reads}
    for definition in graph.definitions:
        arguments = list(definition.value.args)
        for output, value in zip(definition.outputs, definition.values, strict=True):
            if not (old := value.overwritten) or output.updates:
                continue
            is_own = old.role in ("line", "scratch") and old.buffer not in graph.outputs
            is_spent = last_reader[old.buffer] is definition
            is_read_once = sum(each.name == old.buffer for each in arguments) == 1
            if not (is_own and is_spent and is_read_once and buffers[old.buffer].layout == "dense"):
                assert value.call
                place = value.call.result.overwrites or 0
                copy = allocate(definition.line, value)
                definitions.append(
                    Definition((copy,), (arguments[place],), definition.line, definition.place)
                )
                arguments[place] = tensor(copy)
        if definition.value.call:
            definition = replace(
                definition, values=tuple(each.with_args(*arguments) for each in definition.values)
            )
        definitions.append(definition)
    return replace(graph, definitions=tuple(definitions))
