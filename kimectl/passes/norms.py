"""Folding a norm into the launch of the product before it, at the buckets where that is quicker.

Every line keeps its rounding. The product's tiles must then cover whole rows, which suits many short rows.
With few rows it would leave most of the GPU idle.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from kimectl.base.sizes import evaluate
from kimectl.base.targets import Target
from kimectl.families.sm90.gemm import STREAM, TILE
from kimectl.families.sm90.norm import TILE_NORM
from kimectl.families.table import best_scored
from kimectl.families.task import Dims, Family, Task
from kimectl.ir import ops
from kimectl.ir.node import tensor
from kimectl.passes.fuse import joined
from kimectl.passes.partition import lookups
from kimectl.passes.pipeline import Lowered

# What a norm's own launch adds to a chain on an H100: microseconds, and bytes a microsecond.
_NORM_START, _NORM_RATE = 0.9, 7.5e6


def bucket_tasks(lowered: Lowered, buckets: Sequence[Dims], target: Target) -> list[list[Task]]:
    """Each bucket's launches. Norms are folded only with `device_sizes`, which is for whole models."""
    tasks = lowered.tasks
    readers = Counter([*lowered.graph.outputs, *(name for task in tasks for name in task.reads)])
    pairs = {
        index: joined(product, norm)
        for index, (product, norm) in enumerate(itertools.pairwise(tasks))
        if _can_fold(product, norm) and readers[product.name] == 1
    }
    chains = []
    for dims in buckets:
        folded = {
            index: whole
            for index, whole in pairs.items()
            if _gains(tasks[index], tasks[index + 1], whole, dims, target)
        }
        chains.append(
            [folded.get(index, task) for index, task in enumerate(tasks) if index - 1 not in folded]
        )
    return chains


def _can_fold(product: Task, norm: Task) -> bool:
    if not (norm.device_dims and product.op is ops.LINEAR and isinstance(norm.op, ops.Norm)):
        return False
    x, *vectors = norm.anchors[0].args
    alone = len(product.outputs) == len(norm.outputs) == 1 and x == tensor(product.output)
    # Its kernel holds the row only until it has normalised it.
    reads = sum(node.name == product.name for node in norm.value.walk())
    plain = not any(map(lookups, (norm.value, *vectors))) and not any(
        each.quantization for each in product.operands
    )
    return alone and reads == 1 and plain


def _gains(product: Task, norm: Task, whole: Task, dims: Dims, target: Target) -> bool:
    def least(task: Task, *families: Family) -> float:
        scored = (each for family in families for each in best_scored(family, task, dims, target, 1))
        return min((cost for cost, _ in scored), default=math.inf)

    together = least(whole, TILE_NORM)
    own = _NORM_START + evaluate(norm.bytes, dims) / _NORM_RATE
    return together < math.inf and together < least(product, TILE, STREAM) + own
