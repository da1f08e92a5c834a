"""When a result counts as right. NaN never does."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.ir import ops
from kimectl.ir.graph import Definition
from kimectl.ir.node import Node, is_integral
from kimectl.spec.model import Spec

# Tensor cores truncate as they add, which costs up to about 1e-4 over the longest sums in use.
_SUMMING_ERROR = 1e-4
# tf32 drops the low bits of both operands. Hopper adds up to 128 FP8 products at a time in about 13 bits.
_TF32_ERROR, _FP8_SUMMING_ERROR = 2**-10, 2**-12
# In tolerances: how far one element may be off, as a share of itself and of the tensor's RMS.
OWN_SLACK, SHARED_SLACK = 2, 4
_PEAK_SLACK = 0.25  # and of its largest element, under an UnevenTolerance
# Floats that are rounded to integers may fall either way. This share of them may, and these few more.
_TIED_SHARE, _TIED_ELEMENTS, _CODE_ERROR = 0.02, 4, 2**-8
# The noise that stands for a line's error, as a share of its tolerance.
NOISE = 0.25
# A whole plan may drift this many times as far as the reference does in the worst of so many trials.
_DRIFT_MARGIN, _DRIFT_TRIALS = 3, 8
# Other programs, such as PyTorch, round after every op where a spec rounds once a line.
_FOREIGN_TOLERANCES, _FOREIGN_DRIFT_MARGIN = 4, 6


class UnevenTolerance(float):
    """For attention. A row that sees few keys is far larger than the rest, and so are its errors."""


def tolerance(value: Node, stored: DType) -> float:
    """The relative error allowed in a value that is computed from the reference's own inputs, and stored.

    The reference rounds where the spec does, so a right result differs from it only where a rounding
    fell the other way: by one step, which is two roundoffs. Such errors add in quadrature.
    """
    nodes = set(value.walk())
    # A comparison of floats that the line computes may fall either way.
    compared = (each for node in nodes if node.op.counts for each in node.args)
    if (
        not stored.is_float
        and is_integral(value)
        and all(is_integral(each) or not each.args for each in compared)
    ):
        return 0.0
    inner = [node for node in nodes if node.op in (ops.CAST, ops.KERNEL) and node is not value]
    roundoffs = [max(stored.roundoff, _SUMMING_ERROR), *map(_cast_error, inner), *map(_product_error, nodes)]
    kind = UnevenTolerance if any(node.op in ops.ATTENTIONS for node in nodes) else float
    return kind(2 * math.hypot(*roundoffs))


def rounding_tolerance(roundoff: float) -> float:
    """That of a line with one rounding."""
    return 2 * max(roundoff, _SUMMING_ERROR)


def line_tolerance(line: Definition) -> float:
    return tolerance(line.value, line.output.dtype)


def foreign_tolerance(spec: Spec, line: Definition, stored: Iterable[DType] = ()) -> float:
    """For another program's result. It may round to any type in use, but to FP8 only where the spec does."""
    if not (own := line_tolerance(line)):
        return 0.0
    dtypes = {*stored, *(node.dtype for each in spec.lines for node in each.value.walk())}
    return type(own)(_FOREIGN_TOLERANCES * max([own, *(each.roundoff for each in dtypes if each.bytes > 1)]))


def _cast_error(node: Node) -> float:
    if node.dtype.bytes == 1 and not node.dtype.is_float and not is_integral(node):
        return _CODE_ERROR
    return max(node.dtype.roundoff, _SUMMING_ERROR)


def _product_error(node: Node) -> float:
    if isinstance(node.op, ops.MatrixProduct) and node.args[0].dtype.is_fp8:
        return _FP8_SUMMING_ERROR
    if node.op in ops.ATTENTIONS:
        return node.args[0].dtype.roundoff  # its probabilities are rounded to the type of v
    return _TF32_ERROR if node.tf32 else 0


@dataclass(frozen=True)
class Comparison:
    """A result beside its reference. The totals are those of `compare` in kernels/bench/tools.cu."""

    tolerance: float
    count: int
    difference_squares: float
    reference_squares: float
    not_finite: float
    poisoned: float
    reference_not_finite: float
    excess: float
    peak: float
    whole_numbers: bool = False
    # What earlier lines' roundings may have added to the error, and to one element's.
    drift: float = 0.0
    drift_excess: float = 0.0

    @staticmethod
    def of(tolerance: float, count: int, totals: Iterable[Any], whole_numbers: bool) -> "Comparison":
        difference, reference, not_finite, poisoned, unknown, excess, peak = map(float, totals)
        return Comparison(
            tolerance,
            count,
            difference,
            reference,
            not_finite,
            poisoned,
            unknown,
            excess,
            peak,
            whole_numbers,
        )

    @property
    def error(self) -> float:
        """||result - reference|| / ||reference||."""
        if not self.reference_squares:
            return math.inf if self.difference_squares else 0.0
        return math.sqrt(self.difference_squares / self.reference_squares)

    @property
    def fault(self) -> str:
        """What is wrong with the result, if anything."""
        if self.reference_not_finite:
            return (
                f"cannot be checked: {self.reference_not_finite:.0f} values of its reference are not finite"
            )
        if self.poisoned:
            return f"has {self.poisoned:.0f} of {self.count} elements left unwritten"
        if self.not_finite:
            return f"has {self.not_finite:.0f} of {self.count} elements that are NaN or infinite"
        rms = math.sqrt(self.reference_squares / max(self.count, 1))
        allowed = max(self.tolerance, self.drift)
        step = 1 if self.whole_numbers and self.tolerance else 0
        tied = step * (_TIED_SHARE * self.count + _TIED_ELEMENTS)
        if not self.difference_squares <= allowed**2 * self.reference_squares + tied:
            return f"is wrong: its relative error is {self.error:.2g}, and {allowed:.2g} is allowed"
        peak = self.peak if isinstance(self.tolerance, UnevenTolerance) else 0
        slack = self.tolerance * max(SHARED_SLACK * rms, _PEAK_SLACK * peak)
        if not self.excess <= max(slack + step, self.drift_excess):
            return f"is wrong: an element is off by more than {self.excess:.2g}, where the RMS is {rms:.2g}"
        return ""

    def inner(self) -> "Comparison":
        """As for a line that is no output. Its reference may hold infinities, as masked scores do."""
        return replace(self, reference_not_finite=0) if self.reference_not_finite < self.count else self

    def allowing_drift(self, disturbed: Callable[[int], "Comparison"], foreign: bool = False) -> "Comparison":
        """As for the output of a whole plan, in which each line's error reaches the later ones.

        How far errors grow is measured: `disturbed` compares the reference with itself after noise of
        NOISE tolerances was added to each line, from a seed. One trial is too few for a small output.
        """
        judged, margin = self, _FOREIGN_DRIFT_MARGIN if foreign else _DRIFT_MARGIN
        for seed in range(_DRIFT_TRIALS):
            if not judged.fault or self.not_finite or self.reference_not_finite:
                break
            trial = disturbed(seed)
            if math.isfinite(trial.error):
                judged = replace(
                    judged,
                    drift=max(judged.drift, margin * trial.error),
                    drift_excess=max(judged.drift_excess, margin * trial.excess),
                )
        return judged


def compare_draws(node: Node, ids: Array, arguments: Sequence[Array]) -> Comparison:
    """For the result of `sample`, given the very arguments that it was drawn from."""
    if np.isnan(arguments[0]).any() or not (arguments[0].max(axis=1) > -np.inf).all():
        return compare_arrays(ids, np.full(ids.shape, np.nan), 0)
    allowed = ops.SAMPLE.allows(ids, *arguments)
    return compare_arrays(
        ids, ids if allowed.all() else np.where(allowed, ids, node.op.reference(node, *arguments)), 0
    )


def compare_arrays(result: Array, reference: Array, allowed: float) -> Comparison:
    with np.errstate(all="ignore"):
        got, wanted = result.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
        known = np.isfinite(wanted)
        sound = known & np.isfinite(got)
        difference, magnitude = np.abs(got - wanted)[sound], np.abs(wanted[sound])
        excess = (difference - OWN_SLACK * allowed * magnitude).max(initial=0)
        totals = (
            difference @ difference,
            magnitude @ magnitude,
            (known & ~sound).sum(),
            0,
            (~known).sum(),
            excess,
            magnitude.max(initial=0),
        )
    return Comparison.of(allowed, wanted.size, totals, whole_numbers=reference.dtype.kind in "iu")
