"""The spec's own checker, asked about one op. It has the shape rules, and says what a spec cannot do."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.importers.traced.graph import Traced, Unsupported, Value
from kimectl.importers.traced.spelling import Text, spell
from kimectl.ir.node import Node, tensor
from kimectl.ir.operand import Operand
from kimectl.spec.expression import check_line
from kimectl.spec.scope import Scope
from kimectl.spec.syntax import parse_expression


def argument_name(index: int) -> str:
    return f"operand{index}"


def reason(error: InputError, graph: Traced) -> str:
    """The checker's message, without its quotation of a line that the user never wrote."""
    why = re.sub(r"operand\d+ ", "", re.sub(r"^in `[^`]*`: ", "", str(error)))
    named = [name for name in graph.dims.buckets if re.search(rf"\b{name}\b", why)]
    named = [name for name in named if name not in graph.dims.batches] or named
    if named and re.search("fixed|bucketed", why):
        why += f"; give {' and '.join(named)} one size, with dims= or --set"
    return why


def checked(graph: Traced, text: str, args: Sequence[Value], dtype: DType) -> Node:
    """`text` calls its arguments by `argument_name`."""
    key = "checked", text, tuple((each.shape, each.dtype) for each in args), dtype
    if key not in graph.memo:
        names = map(argument_name, range(len(args)))
        tensors = {n: tensor(Operand(n, each.shape, each.dtype)) for n, each in zip(names, args, strict=True)}
        scope = Scope(tensors, {}, buckets=(graph.dims.largest,))
        try:
            graph.memo[key] = check_line(parse_expression(text), scope, dtype, counting=True)[0]
        except InputError as error:
            raise Unsupported(reason(error, graph)) from None
    node: Node = graph.memo[key]
    return node


def checked_call(
    op: str, args: Sequence[Value], dtype: DType, options: Mapping[str, Any], keywords: Sequence[str]
) -> Node:
    """Of any op but a view, whose spelling needs its shape."""
    texts = [Text(argument_name(index)) for index in range(len(args))]
    text = spell(op, texts, [each.shape for each in args], (), dtype, options, keywords).text
    return checked(args[0].graph, text, args, dtype)
