"""Matrix products, and Einstein sums as such."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from kimectl.base.sizes import Size
from kimectl.importers.onnx.call import Call, translates
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.dims import times
from kimectl.importers.traced.graph import Unsupported, Value

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"


@translates("MatMul")
def _matmul(call: Call) -> Value:
    return maths.matmul(call[0], call[1])


def transposed_if(x: Value, condition: bool) -> Value:
    return views.transpose(x) if condition and x.rank > 1 else x


@translates("Gemm")
def _gemm(call: Call) -> Value:
    a, b = transposed_if(call[0], call.flag("transA")), transposed_if(call[1], call.flag("transB"))
    alpha, beta, c = call.number("alpha", 1.0), call.number("beta", 1.0), call.optional(2)
    y = maths.matmul(a, b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        y += c if beta == 1 else c * beta
    return maths.cast(y, a.dtype)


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
    # An axis of 1 beside a longer one only broadcasts.
    a = a.only([each for each in a.labels if each not in b.labels or a.size(each) != 1])
    b = b.only([each for each in b.labels if each not in a.labels or b.size(each) != 1])
    a, b = a.only({*kept, *b.labels}), b.only({*kept, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [each for each in shared if each in kept], [each for each in shared if each not in kept]
    rows, columns = ([label for label in each.labels if label not in shared] for each in (a, b))
    outer = [a.size(label) for label in batch]
    left = views.reshape(a.ordered([*batch, *rows, *inner]), [*outer, a.size(*rows), a.size(*inner)])
    right = views.reshape(b.ordered([*batch, *inner, *columns]), [*outer, b.size(*inner), b.size(*columns)])
    shape = [*outer, *map(a.size, rows), *map(b.size, columns)]
    return _Factor(views.reshape(maths.matmul(left, right), shape), [*batch, *rows, *columns])


@translates("Einsum")
def _einsum(call: Call) -> Value:
    equation = call.text("equation").replace(" ", "")
    given, arrow, result = equation.partition("->")
    if len(equation) > 256 or not all(re.fullmatch(_TERM, term) for term in (*given.split(","), result)):
        raise Unsupported("its equation is malformed")
    factors = [_factor(value, term) for value, term in zip(call.operands(), given.split(","), strict=True)]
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
