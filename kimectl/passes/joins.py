"""Joining launches at the buckets where that is quicker. Every line keeps its rounding.

- With many short rows, a norm joins the product before it, whose tiles must then cover whole rows.
- With a few rows, a norm joins the product after it, and each block of that computes it again.
- The norms and rotations of q and k join the append to a cache. With a few tokens, all join the attention.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from kimectl.base.sizes import evaluate
from kimectl.base.targets import Target
from kimectl.families.sm90.gemm import STREAM, TILE
from kimectl.families.sm90.norm import TILE_NORM
from kimectl.families.table import best_scored, ranked_choices
from kimectl.families.task import Dims, Family, Task
from kimectl.ir import ops
from kimectl.ir.graph import rounded
from kimectl.ir.node import Node, Op, tensor
from kimectl.passes.fuse import joined
from kimectl.passes.partition import lookups
from kimectl.passes.pipeline import Lowered

# What a norm's own launch adds to a chain on an H100: microseconds, and bytes a microsecond.
_NORM_START, _NORM_RATE = 0.9, 7.5e6


@dataclass(frozen=True)
class _Join:
    members: frozenset[int]  # places among the tasks; the whole takes that of the last
    whole: Task
    gains: Callable[[Dims], bool] = lambda dims: True  # where a family can do it


def bucket_tasks(lowered: Lowered, buckets: Sequence[Dims], target: Target) -> list[list[Task]]:
    """Each bucket's launches."""
    tasks, finder = lowered.tasks, _Finder(lowered, target)
    found = (*finder.caches(), *finder.norms_before(), *finder.norms_after())
    joins = [join for join in found if _can_sink(join, tasks)]
    chains = []
    for dims in buckets:
        chain, taken = dict(enumerate(tasks)), set[int]()
        for join in joins:
            if (
                taken.isdisjoint(join.members)
                and join.gains(dims)
                and ranked_choices(join.whole, dims, target, 1)
            ):
                taken |= join.members
                *earlier, last = sorted(join.members)
                chain[last] = join.whole
                for index in earlier:
                    del chain[index]
        chains.append(list(chain.values()))
    return chains


def _can_sink(join: _Join, tasks: Sequence[Task]) -> bool:
    """Whether the tasks that its members pass leave alone the state and the values that it uses."""

    def state(task: Task) -> set[str]:
        return {each.memory for each in (*task.outputs, *task.operands) if each.role == "state"}

    passed = set(range(min(join.members), max(join.members))) - join.members
    if any(name in join.whole.reads for index in passed for name in tasks[index].overwrites.values()):
        return False
    return all(state(tasks[index]).isdisjoint(state(join.whole)) for index in passed)


class _Finder:
    """The joins that a graph allows, the better of two rivals first."""

    def __init__(self, lowered: Lowered, target: Target) -> None:
        self._tasks, self._target = lowered.tasks, target
        self._readers = Counter(
            [*lowered.graph.outputs, *(name for task in self._tasks for name in task.reads)]
        )
        self._writers = {
            tensor(task.output): index for index, task in enumerate(self._tasks) if len(task.outputs) == 1
        }

    def _private_writer(self, node: Node, *wanted: Op) -> int | None:
        """The place of the task that writes this tensor, if it is of one of these ops and has one reader."""
        index = self._writers.get(node)
        if index is None or self._readers[node.name] > 1 or node.operand.role == "state":
            return None
        task = self._tasks[index]
        return index if (task.op or task.value.op) in wanted else None

    def norms_after(self) -> Iterator[_Join]:
        for index, (product, norm) in enumerate(itertools.pairwise(self._tasks)):
            if norm.whole_model and isinstance(norm.op, ops.Norm) and len(norm.outputs) == 1:
                x, *vectors = norm.anchors[0].args
                # Its kernel holds the row only until it has normalised it.
                once = sum(node.name == product.name for node in norm.value.walk()) == 1
                plain = not any(map(lookups, (norm.value, *vectors)))
                plain = plain and not any(each.quantization for each in product.operands)
                if self._private_writer(x, ops.LINEAR) == index and once and plain:
                    whole = joined(product, norm)
                    yield _Join(
                        frozenset((index, index + 1)), whole, partial(self._gains, product, norm, whole)
                    )

    def _gains(self, product: Task, norm: Task, whole: Task, dims: Dims) -> bool:
        def least(task: Task, *families: Family) -> float:
            scored = (
                each for family in families for each in best_scored(family, task, dims, self._target, 1)
            )
            return min((cost for cost, _ in scored), default=math.inf)

        together = least(whole, TILE_NORM)
        own = _NORM_START + evaluate(norm.bytes, dims) / _NORM_RATE
        return together < math.inf and together < least(product, TILE, STREAM) + own

    def norms_before(self) -> Iterator[_Join]:
        for index, product in enumerate(self._tasks):
            if not (product.whole_model and product.op is ops.LINEAR):
                continue
            x = product.anchors[0].args[0]
            uses = sum(node.name == x.name for value in product.values for node in value.walk())
            place = self._private_writer(x, ops.RMS_NORM, ops.LAYER_NORM)
            if place is not None and uses == len(product.anchors):
                norm = self._tasks[place]
                inside = {x: rounded(norm.value, norm.output)}
                values = tuple(value.substitute(inside) for value in product.values)
                whole = replace(product, values=values, fused=(*_lines(norm), *product.fused))
                yield _Join(frozenset((place, index)), whole)

    def caches(self) -> Iterator[_Join]:
        for index, attention in enumerate(self._tasks):
            if attention.value.op is not ops.CACHED_ATTENTION:
                continue
            q, cache, *paging = attention.value.args
            append = self._tasks[place := self._writers[cache]]
            old, k, *rest = append.value.args
            (q_value, q_places), (k_value, k_places) = self._computed(q), self._computed(k)
            appended, members = append.value.with_args(old, k_value, *rest), {place, *q_places, *k_places}
            fused = tuple(name for each in sorted(q_places + k_places) for name in _lines(self._tasks[each]))
            values = attention.value.with_args(q_value, appended, *paging), appended
            whole = replace(attention, outputs=(attention.output, append.output), values=values, fused=fused)
            yield _Join(frozenset((*members, index)), whole)
            if q_places:
                fused = tuple(name for name in fused if name != q.name)
                outputs, values = (append.output, q.operand), (appended, q_value)
                yield _Join(frozenset(members), replace(append, outputs=outputs, values=values, fused=fused))

    def _computed(self, node: Node) -> tuple[Node, list[int]]:
        """A tensor with the rotation and the norm that make it written out, and the places of their tasks."""
        if (place := self._private_writer(node, ops.ROPE, ops.RMS_NORM)) is None:
            return node, []
        task = self._tasks[place]
        x, *others = task.value.args
        inner, places = self._computed(x) if task.value.op is ops.ROPE else (x, [])
        return rounded(task.value.with_args(inner, *others), task.output), [*places, place]


def _lines(task: Task) -> tuple[str, ...]:
    """The spec's lines that it computes."""
    return (*task.fused, task.name) if task.name == task.line else task.fused
