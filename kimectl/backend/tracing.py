"""From Dynamo's graph to one of ATen ops that writes to no tensor.

AOTAutograd does that, and its wrapper then updates the inputs that the model overwrites, and rebuilds the
outputs that are views. Autocast has become plain casts by then.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from kimectl.backend.attention import plain_attention, restore_attention
from kimectl.backend.nodes import is_random
from kimectl.importers.exported.graphs import decompositions

aten = torch.ops.aten
# Their pieces would stay in PyTorch too, and be slower there than the op is.
_KEPT_WHOLE = ("aten::index_", "aten::col2im", "aten::max_unpool", "aten::isin", "aten::nll_loss")


def trace(module: Any, examples: Sequence[Any], rewrite: Callable[[Any], Any]) -> Any:
    """`rewrite` is given the module of ATen ops, and gives what is to run in its place.

    It is not called if PyTorch finds that the graph needs gradients.
    """

    def compiler(convert: Callable[[Any], Any], traced: Any, _: object) -> Any:
        _respell(traced)
        run = convert(traced).forward

        def boxed(arguments: list[Any]) -> Any:
            return run(*arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    backend = aot_autograd(
        fw_compiler=partial(compiler, lambda traced: traced),
        inference_compiler=partial(compiler, rewrite),
        decompositions=dict(_decompositions()),
    )
    with plain_attention(module):
        return backend(module, examples)


@cache
def _decompositions() -> dict[Any, Any]:
    """A random op's pieces would draw other numbers from the same seed."""
    table = decompositions().items()
    return {op: rule for op, rule in table if not is_random(op) and not op.name().startswith(_KEPT_WHOLE)}


def _respell(module: Any) -> None:
    for node in module.graph.nodes:
        restore_attention(node)
        if node.target in (aten.view.default, aten._unsafe_view.default):
            # A kernel of PyTorch's may give other strides than its trace did, and then a view could fail.
            node.target = aten.reshape.default
    module.recompile()
