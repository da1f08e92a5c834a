"""When a result counts as right. NaN never does."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from kimectl.dtypes import Array, DType
from kimectl.families.task import PRODUCTS
from kimectl.ops.node import KERNEL, Node
from kimectl.spec.model import Spec

# Tensor cores truncate as they add, which costs up to about 1e-4 over the longest sums in use.
_SUMMING_ERROR = 1e-4
# tf32 drops the low bits of both operands. Hopper adds up to 128 FP8 products at a time in about 13 bits.
_TF32_ERROR, _FP8_SUMMING_ERROR = 2**-10, 2**-12
# In tolerances: how far one element may be off, as a share of itself and of the tensor's RMS.
OWN_SLACK, SHARED_SLACK = 2, 4


def tolerance(values: Iterable[tuple[Node, DType]]) -> float:
    """The relative error allowed after a chain of lines, each a value and the type that stores it.

    The reference rounds where the spec does, so a right result differs from it only where a rounding
    fell the other way: by one step, which is two roundoffs. Such errors add in quadrature.
    """
    roundoffs: list[float] = []
    for value, stored in values:
        if not stored.is_float and not any(node.dtype.is_float for node in value.walk()):
            continue  # integers are exact
        roundoffs += map(_product_error, set(value.walk()))
        inner = [node.dtype for node in value.walk() if node.op in ("cast", KERNEL) and node is not value]
        roundoffs += [max(dtype.roundoff, _SUMMING_ERROR) for dtype in (stored, *inner)]
    return 2 * math.hypot(*roundoffs)


def _product_error(node: Node) -> float:
    if node.op in PRODUCTS and node.args[0].dtype.is_fp8:
        return _FP8_SUMMING_ERROR
    return _TF32_ERROR if node.tf32 else 0


def output_tolerance(spec: Spec, output: str) -> float:
    return tolerance((line.value, line.tensor.dtype) for line in spec.lines_behind([output]))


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

    @property
    def error(self) -> float:
        """||result - reference|| / ||reference||."""
        if not self.reference_squares:
            return math.inf if self.difference_squares else 0.0
        return math.sqrt(self.difference_squares / self.reference_squares)

    @property
    def fault(self) -> str:
        """What is wrong with the result, if anything."""
        rms = math.sqrt(self.reference_squares / max(self.count, 1))
        if self.reference_not_finite:
            return (
                f"cannot be checked: {self.reference_not_finite:.0f} values of its reference are not finite"
            )
        if self.poisoned:
            return f"has {self.poisoned:.0f} of {self.count} elements left unwritten"
        if self.not_finite:
            return f"has {self.not_finite:.0f} of {self.count} elements that are NaN or infinite"
        if not self.error <= self.tolerance:
            return f"is wrong: its relative error is {self.error:.2g}, and {self.tolerance:.2g} is allowed"
        if not self.excess <= SHARED_SLACK * self.tolerance * rms:
            return f"is wrong: an element is off by more than {self.excess:.2g}, where the RMS is {rms:.2g}"
        return ""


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
        )
    return Comparison(allowed, wanted.size, *map(float, totals))
