"""Einstein sums, as matrix products."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kimectl.base.sizes import Size
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.dims import times
from kimectl.importers.traced.graph import Unsupported, Value

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"


@dataclass(frozen=True)
class _Factor:
    """A tensor with a label for each axis. An ellipsis's axes are numbered from its end."""

    value: Value
    labels: list[str]

    def size(self, *labels: str) -> Size:
        return times(*(self.value.shape[self.labels.index(label)] for label in labels))

    def ordered(self, labels: list[str]) -> Value:
        return views.permute(self.value, [self.labels.index(label) for label in labels])

    def only(self, kept: Collection[str]) -> "_Factor":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return _Factor(maths.reduce("sum", self.value, axes), [each for each in self.labels if each in kept])


def _labels(term: str, rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    count = rank - len(before + after)
    if count < 0 or (count and not dots):
        raise Unsupported(f"the term {term} does not fit {rank} axes")
    return [*before, *map(str, reversed(range(count))), *after]


def _factor(value: Value, term: str) -> _Factor:
    """A label that is repeated takes the diagonal."""
    labels = _labels(term, value.rank)
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second, size = labels.index(repeated[0], first + 1), value.shape[first]
        others = [axis for axis in range(value.rank) if axis not in (first, second)]
        if not isinstance(size, int) or value.shape[second] != size:
            raise Unsupported("a diagonal needs two fixed axes of one size")
        square = views.flatten(views.permute(value, [*others, first, second]), -2)
        value, labels = (
            views.narrow(square, -1, 0, size, size + 1),
            [*(labels[at] for at in others), repeated[0]],
        )
    return _Factor(value, labels)


def _contracted(a: _Factor, b: _Factor, kept: Collection[str]) -> _Factor:
    a, b = a.only({*kept, *b.labels}), b.only({*kept, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [each for each in shared if each in kept], [each for each in shared if each not in kept]
    rows, columns = ([label for label in each.labels if label not in shared] for each in (a, b))
    depth = views.broadcast(*(list(map(each.size, inner)) for each in (a, b)))

    def matrices(factor: _Factor, free: list[str]) -> Value:
        x = views.expand(factor.ordered([*batch, *free, *inner]), depth)
        return views.reshape(x, [*map(factor.size, batch), factor.size(*free), times(*depth)])

    product = maths.matmul(matrices(a, rows), views.transpose(matrices(b, columns)))
    shape = [*product.shape[:-2], *map(a.size, rows), *map(b.size, columns)]
    return _Factor(views.reshape(product, shape), [*batch, *rows, *columns])


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    equation = equation.replace(" ", "")
    given, arrow, result = equation.partition("->")
    if len(equation) > 256 or not all(re.fullmatch(_TERM, term) for term in (*given.split(","), result)):
        raise Unsupported("its equation is malformed")
    factors = [_factor(value, term) for value, term in zip(operands, given.split(","), strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(each for each in given if each.isalpha() and given.count(each) == 1))
    dotted = len({label for each in factors for label in each.labels if label.isdigit()})
    wanted = _labels(result, len(result.replace("...", "")) + (dotted if "..." in result else 0))
    product, *waiting = factors
    while waiting:
        factor = waiting.pop(0)
        product = _contracted(
            product, factor, {*wanted, *(label for each in waiting for label in each.labels)}
        )
    return product.only(wanted).ordered(wanted)
