"""The type in which each value is stored, if it is stored. Inside a line, everything is f32 anyway.

A value has the source model's type, or the one that the user asked for in its place. It stays in f32 where 16
bits could overflow or lose what matters, unless all its readers would round it anyway.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.base.sizes import evaluate, product
from kimectl.importers.traced import maths
from kimectl.importers.traced.graph import Reads, Stored, Value
from kimectl.importers.traced.views import VIEWS

MOVES = (*VIEWS, "flip")
_GROWING = ("pow", "exp", "expm1", "sinh", "cosh", "sum", "prod", "cumsum")
_PASSING = (
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "relu",
    "where",
    "maximum",
    "minimum",
    "clamp",
    "cast",
    "concat",
)
_HUGE = DType.F16.largest / 8


def rounded_operands(value: Value) -> tuple[Value, ...]:
    """Those that a product, a convolution or attention reads in one type."""
    if value.op in ("linear", "matmul") or value.op.startswith(("conv1", "conv2", "conv3", "conv_")):
        return value.args[:2]
    return value.args[:3] if value.op == "attention" else ()


def moved(value: Value) -> Value | None:
    """The argument whose elements it only moves, and whose type it keeps."""
    if value.op == "embedding":
        return value.args[1]
    return value.args[0] if value.op in (*MOVES, "index_select", "gather") else None


def own_type(values: Sequence[Value]) -> DType:
    """The float type of most of a model's weights, or else of its inputs."""
    for op in ("weight", "input"):
        counts = Counter[DType]()
        for each in values:
            if each.op == op and each.dtype.is_float and not each.dtype.is_fp8:
                counts[each.dtype] += evaluate(product(each.shape), each.graph.dims.largest)
        if counts:
            return counts.most_common(1)[0][0]
    return DType.F32


def _of_any_scale(values: Sequence[Value]) -> set[Value]:
    """What reaches a logarithm or a divisor, where nothing keeps it inside f16's range and 0 is fatal."""
    found: set[Value] = set()
    for value in reversed(values):
        passes = maths.is_elementwise(value) or value.op in (*MOVES, *maths.REDUCTIONS, "concat")
        is_inverse = value.op == "pow" and (maths.number_of(value.args[1]) or 0) < 0
        if value.op in ("log", "log2", "log10", "rsqrt") or is_inverse or (value in found and passes):
            found.update(value.args)
        elif value.op == "div":
            found.add(value.args[1])
    return found


class Precision:
    """`values` are in order, and `wanted` replaces the model's own type."""

    def __init__(self, values: Sequence[Value], outputs: Sequence[Value], wanted: DType | None) -> None:
        self._own = own_type(values)
        self.dtype = wanted or self._own
        self._readers: defaultdict[Value, list[Value]] = defaultdict(list)
        for value in values:
            for each in value.args:
                self._readers[each].append(value)
        self._outputs = set(outputs)
        self._exact = self._behind(values, ("sin", "cos", "tan"))  # angles
        self._exact |= {each for each in self._behind(values, ["trunc"]) if each.dtype is DType.F32}
        self._large = {each for each in self._behind(values, maths.SCANS[:2]) if each.op == "matmul"}
        is_narrowed = self.dtype is DType.F16 and self._own is not DType.F16
        self._unscaled = _of_any_scale(values) if is_narrowed else set()
        self._statistics: set[Value] = set()
        self._held: dict[Value, DType] = {}
        for value in values:
            self._classify(value)
            self._held[value] = self._choose(value)

    def nominal(self, value: Value) -> DType:
        """The type that it has as an input or an output."""
        return self.dtype if value.dtype is self._own else value.dtype

    def held(self, value: Value) -> DType:
        return self._held.get(value, value.dtype)

    def operands(self, value: Value) -> DType:
        """The one type of a product's operands, or of the parts of a `concat`."""
        if value.op == "concat":
            return self._held[value]
        first, *others = rounded_operands(value)
        if all(each in self._exact for each in (first, *others)):
            return self._widened(first)
        return self.nominal(first)

    def is_free_cast(self, value: Value) -> bool:
        """Whether it is a cast between floats that rounds nothing."""
        if value.op != "cast" or not (value.dtype.is_float and value.args[0].dtype.is_float):
            return False
        if DType.F64 in (self.nominal(value), self.nominal(value.args[0])):
            return self.nominal(value) is self.nominal(value.args[0])
        return maths.holds(self.nominal(value), self.nominal(value.args[0]))

    def _widened(self, value: Value) -> DType:
        dtype = self.nominal(value)
        return DType.F32 if dtype.is_float and dtype.bytes == 2 else dtype

    @staticmethod
    def _behind(values: Sequence[Value], ops: Sequence[str]) -> set[Value]:
        """What reaches one of these ops through nothing but elementwise work and views."""
        found: set[Value] = set()
        for value in reversed(values):
            passes = maths.is_elementwise(value) or value.op in (*MOVES, "concat")
            if value.op in ops or (value in found and passes):
                found.update(value.args)
        return found

    def _classify(self, value: Value) -> None:
        floats = [each for each in value.args if each.dtype.is_float]
        if value.op not in ("input", "weight") and all(each in self._exact for each in floats):
            self._exact.add(value)  # positions and masks, which come from integers and constants
        is_square = value.op == "mul" and value.args[0] is value.args[1]
        if value.op in ("maximum", "minimum"):  # a bound for the whole tensor adds nothing to it
            floats = [each for each in floats if each.shape == value.shape]
        if value.op in (*_PASSING, *MOVES, *maths.REDUCTIONS):
            inherits = any(each in self._large for each in floats)
        else:
            inherits = value.op == "div" and value.args[0] in self._large
        if value.op in _GROWING or is_square or inherits or self._is_huge(value):
            self._large.add(value)
        follows = maths.is_elementwise(value) or value.op in MOVES
        sized = [each for each in floats if each.shape == value.shape or value.op in MOVES]
        if value.op in maths.REDUCTIONS or (follows and any(each in self._statistics for each in sized)):
            self._statistics.add(value)

    def _is_huge(self, value: Value) -> bool:
        if value.op == "number":
            return abs(maths.number_of(value) or 0) > _HUGE
        leaf = value.graph.leaves.get(value)
        if leaf is None or not value.dtype.is_float or self.dtype is self._own or self._is_rounded(value):
            return False
        array = leaf.load() if isinstance(leaf, Stored) else leaf
        return bool(array.dtype != object and array.size and np.abs(array).max() > _HUGE)

    def _final_readers(self, value: Value) -> Iterator[tuple[Value, Value | None]]:
        """Each reader with the view through which it reads. None stands for the caller."""
        if value in self._outputs:
            yield value, None
        for reader in self._readers[value]:
            if reader.op in MOVES or self.is_free_cast(reader):
                yield from self._final_readers(reader)
            else:
                yield value, reader

    def _is_rounded(self, value: Value) -> bool:
        """Whether every reader wants it in its nominal type."""
        for view, reader in self._final_readers(value):
            operands = rounded_operands(reader) if reader else ()
            if reader and value.op == "weight" and (reader.op == "concat" or moved(reader) is view):
                continue
            if reader and (view not in operands or all(each in self._exact for each in operands)):
                return False
        return True

    def _choose(self, value: Value) -> DType:
        nominal = self.nominal(value)
        if (source := moved(value)) is not None:
            return self._held[source]
        if self.is_free_cast(value):
            return self._held[value.args[0]]
        if value.op in ("constant", "number"):
            return value.dtype if self._widened(value) is DType.F32 else nominal
        if value.op == "input" or self._widened(value) is nominal:
            return nominal
        if value.op == "weight" and value.dtype.bytes == 2:
            return nominal
        # A choice between 16-bit values is one too.
        sides = (self._held[each] for each in value.args[1:])
        only_chooses = value.op == "where" and value.dtype is nominal and set(sides) == {nominal}
        if only_chooses or self._is_rounded(value):
            return nominal
        is_vector = Reads.INPUTS not in value.reads and sum(size != 1 for size in value.shape) <= 1
        is_delicate = any(
            value in each for each in (self._exact, self._large, self._statistics, self._unscaled)
        )
        return DType.F32 if is_vector or is_delicate or self._is_unbounded_stream(value) else nominal

    def _is_unbounded_stream(self, value: Value) -> bool:
        """A residual sum that only RMS norms read has no scale to keep, and outgrows f16 in T5."""
        if self.dtype is not DType.F16 or self._own is DType.F16:
            return False
        ops = {reader.op if reader else "" for _, reader in self._final_readers(value)}
        return value.op == "add" and "rms_norm" in ops and ops <= {"rms_norm", "add", ""}
