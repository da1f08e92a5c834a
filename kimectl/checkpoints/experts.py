"""transformers saves experts one by one, but holds them as two stacks, as its dicts and adapters do."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kimectl.base.tensors import INDEX, Weight
from kimectl.checkpoints.names import without_tools, without_wrappers
from kimectl.checkpoints.opening import Checkpoint
from kimectl.tensorio.mapped import LazyTensor

# Each matrix's stack, and its half of an expert there.
STACKS = {"gate": (".gate_up_proj", 0), "up": (".gate_up_proj", 1), "down": (".down_proj", None)}


def with_single_experts(checkpoint: Checkpoint, weights: Sequence[Weight]) -> Checkpoint:
    """A dict's stacks also give the experts that `weights` ask for one by one."""
    ending, tensors = f".{INDEX}.gate_proj.weight", checkpoint.tensors
    sources = (weight.source.removesuffix(ending) for weight in weights if weight.source.endswith(ending))
    if not (checkpoint.is_dict and (wanted := set(map(without_wrappers, sources)))):
        return checkpoint
    modules: dict[str, set[str]] = {}
    for key in tensors:
        module, dot, leaf = key.rpartition(".")
        modules.setdefault(module, set()).add(dot + leaf)
    singles = {}
    for module, leaves in modules.items():
        # Any further tensor, such as a scale, would be lost on the way.
        is_plain = leaves == {leaf for leaf, _ in STACKS.values()}
        if is_plain and without_wrappers(without_tools(module)) in wanted:
            for name, (leaf, half) in STACKS.items():
                stack = tensors[module + leaf].load()
                for index, expert in enumerate(stack if stack.ndim == 3 else ()):
                    matrix = expert if half is None else np.array_split(expert, 2)[half]
                    singles[f"{module}.{index}.{name}_proj.weight"] = LazyTensor.of(matrix)
    if not singles.keys().isdisjoint(tensors):
        return checkpoint
    return replace(checkpoint, tensors=ChainMap(singles, tensors))  # type: ignore[arg-type]
