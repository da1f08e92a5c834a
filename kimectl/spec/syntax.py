"""Expressions in Python's syntax. They are parsed, and never run."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from kimectl.base.errors import InputError, suggest
from kimectl.spec import limits

# As in `cast(x, "f16")`, where the quotes change nothing.
_QUOTED_WORD = re.compile(r"""(["'])([\w.]+)\1""")
# No expression needs these, and in them Python would find strings, comments and look-alike letters.
_FOREIGN = re.compile(r"""[^ -~]|["'\\#]""")
# Python cannot print an integer of thousands of digits, so no message could quote it.
_LONG_WORD = re.compile(rf"\w{{{limits.NAME_CHARACTERS + 1}}}")
# PyTorch's names of parameters, and those that they can stand for.
_ALIASES = {
    "input": ("x", "a", "ids"),
    "other": ("b",),
    "weight": ("w", "gamma", "table"),
    "is_causal": ("causal",),
    "dims": ("axes", "axis"),
    "index": ("ids",),
    "end": ("stop",),
    "exponent": ("b",),
    "bias": ("beta",),
    "running_mean": ("mean",),
    "running_var": ("var",),
    "dim": ("axis",),
    "keepdim": ("keepdims",),
    "kernel_size": ("kernel",),
    "output_size": ("size",),
    "num_groups": ("groups",),
    "offs": ("ends",),
}


def parse_expression(text: str) -> ast.expr:
    text = " ".join(_QUOTED_WORD.sub(r" \2 ", text).split())
    if foreign := _FOREIGN.search(text):
        raise InputError(f"cannot read {quote(text)}: an expression cannot hold {foreign[0]!r}")
    if _LONG_WORD.search(text):
        raise InputError(f"a name or number passes the limit of {limits.NAME_CHARACTERS} characters")
    try:
        # Python would warn on stderr of text such as `1if`, which is refused anyway.
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval").body
    except SyntaxError as error:
        cause = "write numbers without leading zeros" if "leading zeros" in error.msg else error.msg
        raise InputError(f"cannot read {quote(text)}: {cause}") from None
    except (RecursionError, MemoryError):
        raise too_deep() from None
    pending: list[tuple[ast.AST, int]] = [(tree, 1)]
    while pending:
        node, depth = pending.pop()
        children = [
            child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr | ast.keyword)
        ]
        if depth > limits.EXPRESSION_DEPTH:
            raise too_deep()
        # `min(a, b, c)` and `a and b and c` become chains, so breadth counts as depth.
        pending += [(child, depth + max(1, len(children) - 2)) for child in children]
    return tree


def too_deep() -> InputError:
    return InputError(f"the expression passes the limit of {limits.EXPRESSION_DEPTH} levels; split it")


def quote(expression: str | ast.AST) -> str:
    text = expression if isinstance(expression, str) else ast.unparse(expression)
    return f"`{text if len(text) <= 60 else text[:57] + '...'}`"


@contextmanager
def blaming(tree: ast.expr) -> Iterator[None]:
    """Quotes this part of a line in the errors of code that knows only its operands."""
    try:
        yield
    except InputError as error:
        if str(error).startswith("in `"):  # a smaller part is quoted already
            raise
        raise InputError(f"in {quote(tree)}: {error}") from None


def choose(bound: Mapping[str, ast.expr], option: str, words: Sequence[str]) -> str:
    """An option that is one of `words`, in any case. The first is its default."""
    word = ast.unparse(bound[option]).lower() if option in bound else words[0]
    if word not in words:
        raise InputError(f"{option} must be {' or '.join(words)}, but it is {quote(bound[option])}")
    return word


def is_none(tree: ast.expr) -> bool:
    return isinstance(tree, ast.Constant) and tree.value is None


def bind(call: ast.Call, name: str, required: Sequence[str], optional: Sequence[str]) -> dict[str, ast.expr]:
    """The call's arguments by the names of their parameters. An option that is None is left out."""
    parameters = [*required, *optional]
    signature = f"{name}({', '.join([*required, *(f'{option}=' for option in optional)])})"
    if len(call.args) > len(parameters):
        raise InputError(f"{signature} is given {len(call.args)} arguments")
    bound = dict(zip(parameters, call.args, strict=False))
    for keyword in call.keywords:
        word = keyword.arg or "**"
        word = next((each for each in (word, *_ALIASES.get(word, ())) if each in parameters), word)
        if word not in parameters:
            raise InputError(f"{signature} has no parameter '{word}'{suggest(word, parameters)}")
        if word in bound:
            raise InputError(f"{signature} is given '{word}' twice")
        bound[word] = keyword.value
    if missing := [parameter for parameter in required if parameter not in bound]:
        raise InputError(f"{signature} is missing {', '.join(missing)}")
    return {word: tree for word, tree in bound.items() if word in required or not is_none(tree)}
