"""What `torch.export.export` gives, as a traced model."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kimectl.base.dtypes import DType
from kimectl.importers.exported.graphs import Reader, decompositions
from kimectl.importers.traced.graph import Traced, Value

_MUTATED = {"BUFFER_MUTATION": "buffer", "PARAMETER_MUTATION": "parameter", "USER_INPUT_MUTATION": "input"}


def read_program(program: Any, dims: Mapping[str, object] | None = None) -> Traced:
    """PyTorch's decompositions take seconds, so they run only if the graph as it is has something refused."""
    traced = _read(program, program, dims)
    if not traced.refusals:
        return traced
    try:
        with warnings.catch_warnings(action="ignore"):
            plainer = program.run_decompositions(decompositions())
    except Exception:  # PyTorch raises many kinds, and the refusals so far say more to the user
        return traced
    return _read(plainer, program, dims)


def _read(program: Any, original: Any, dims: Mapping[str, object] | None) -> Traced:
    name = _model_name(program)
    reader = Reader(traced := Traced(name, f"{name}, from torch.export", dims))
    signature, examples = program.graph_signature, _examples(program)
    names = dict(zip(_user_inputs(program), _input_names(original), strict=False))
    for node, example in _examples(original).items():  # whose tracer still knows the dims' names
        for axis, size in enumerate(example.shape if torch.is_tensor(example) else ()):
            reader.symbols.declare(size, names.get(node, node), axis, original.range_constraints)
    traced.checkpoint += program.state_dict
    # Tied weights go by their first name, which is the one that a checkpoint keeps.
    firsts = {_identity(tensor): key for key, tensor in reversed(program.state_dict.items())}
    arguments = []
    for spec in signature.input_specs:
        node = spec.arg.name
        if spec.kind.name == "USER_INPUT":
            example = examples.get(node)
            arguments.append(reader.input(names.get(node, node), example, program.range_constraints))
        elif spec.target in program.state_dict:
            tensor = program.state_dict[spec.target]
            arguments.append(reader.weight(firsts[_identity(tensor)], tensor))
        else:
            held = program.constants.get(spec.target)
            arguments.append(reader.constant(spec.target, held) if torch.is_tensor(held) else held)
    results = reader.run(program.graph_module, arguments)
    outputs = _leaf_names(original.call_spec.out_spec, "")
    for spec, result in zip(signature.output_specs, results, strict=True):
        if kind := _MUTATED.get(spec.kind.name):
            why = "a plan changes neither its inputs nor its weights; return the new value instead"
            traced.unsupported(f"a write to the {kind} '{spec.target}'", str(spec.arg.name), why)
        elif spec.kind.name == "USER_OUTPUT":
            output = next(outputs)
            if result is not None and not isinstance(getattr(spec.arg, "value", None), str):
                traced.output(output, _as_tensor(traced, result))
    return traced


def _as_tensor(traced: Traced, result: Any) -> Value:
    if isinstance(result, Value):
        return result
    return traced.number(result, {bool: DType.BOOL, float: DType.F32}.get(type(result), DType.I64))


def _identity(tensor: Any) -> object:
    if tensor.is_meta or tensor.layout != torch.strided or type(tensor.data) is not torch.Tensor:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def _examples(program: Any) -> dict[str, Any]:
    placeholders = (node for node in program.graph.nodes if node.op == "placeholder")
    return {node.name: node.meta.get("val") for node in placeholders}


def _user_inputs(program: Any) -> list[str]:
    return [each.arg.name for each in program.graph_signature.input_specs if each.kind.name == "USER_INPUT"]


def _model_name(program: Any) -> str:
    stacks = (node.meta.get("nn_module_stack") for node in program.graph.nodes)
    path, kind = next(iter(next(filter(None, stacks), {"": ("", "model")}).values()))
    return "model" if path else str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def _input_names(program: Any) -> Iterator[str]:
    """Those of forward's parameters. A node's own name may have lost its case, or have gained a number."""
    positional, named = _children(program.call_spec.in_spec)
    signature = program.module_call_graph[0].signature if program.module_call_graph else None
    parameters = list(getattr(signature, "forward_arg_names", None) or ())
    if len(parameters) < positional.num_children:
        return
    for name, part in zip(parameters, _children(positional), strict=False):
        yield from _leaf_names(part, name)
    for name, part in zip(named.context, _children(named), strict=True):
        yield from _leaf_names(part, name)


def _children(tree: Any) -> list[Any]:
    return list(tree.children() if hasattr(tree, "children") else tree.children_specs)


def _leaf_names(tree: Any, stem: str) -> Iterator[str]:
    """A part of a dict, a named tuple or a dataclass goes by its key, and one of a list by its number."""
    if tree.is_leaf():
        yield stem or "output"
        return
    parts, context = _children(tree), tree.context
    if isinstance(context, list) and len(context) == 2 and isinstance(context[0], list):
        context = context[0]  # a dataclass's fields, without those that are None
    keys = getattr(context, "_fields", context)
    if not isinstance(keys, list | tuple) or len(keys) != len(parts):
        keys, stem = range(len(parts)), stem or "output"
    for key, part in zip(keys, parts, strict=True):
        yield from _leaf_names(part, f"{stem}_{key}" if stem else str(key))
