"""The declared tensors that specs and plans share."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape, ceil_div, resolve


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    dtype: DType

    def bytes(self, dims: Mapping[str, int]) -> int:
        return math.prod(resolve(self.shape, dims)) * self.dtype.bytes


# A scheme's bits a code, and its largest code.
SCHEMES = {
    "int4": (4, 7),
    "uint4": (4, 15),
    "fp4": (4, 6),
    "int8": (8, 127),
    "uint8": (8, 255),
    "fp8": (8, 448),
}
GROUP_MULTIPLE = 32


@dataclass(frozen=True)
class Quantization:
    """A weight's small form. docs/quantization.md defines it to the bit."""

    scheme: str  # one of SCHEMES
    group: int  # the elements of a row that share a scale: a multiple of GROUP_MULTIPLE that divides the row

    @property
    def bits(self) -> int:
        return SCHEMES[self.scheme][0]

    @property
    def largest(self) -> int:
        return SCHEMES[self.scheme][1]

    @property
    def has_zeros(self) -> bool:
        """Whether each group has a zero point, which is held in the type of its scale."""
        return self.scheme.startswith("u")

    def scale_dtype(self, dtype: DType) -> DType:
        """Four-bit codes are scaled by packed multiplications. Checkpoints of bytes have f32 scales."""
        return dtype if self.bits == 4 else DType.F32

    def group_bytes(self, dtype: DType) -> int:
        """Those beside its codes."""
        return self.scale_dtype(dtype).bytes * (2 if self.has_zeros else 1)

    def row_bytes(self, columns: int, dtype: DType) -> int:
        return columns * self.bits // 8 + columns // self.group * self.group_bytes(dtype)

    def ceiling(self, dtype: DType) -> float:
        """The most that a scale is chosen to reach, so that no rounding can make a value overflow."""
        return dtype.largest * (7 / 8 if self.has_zeros else 63 / 64)

    def __str__(self) -> str:
        return f"{self.scheme} in groups of {self.group}"


# How the device holds a lossless weight. It is no small form: plans and references hold the plain values.
LOSSLESS = Quantization("lossless", 128)
# Its slot starts with a table of cells for spilled groups. Stored plans depend on both sizes.
CELL_BYTES, SLOT_TABLE_BYTES = 64, 16384
FORMS = (*SCHEMES, LOSSLESS.scheme)  # what `quantize` takes
_MOST_LOSSLESS_GROUPS = 2**24 - 1  # all may spill, and a trailer has 24 bits for a cell's number

# In a `from:` name, these stand for a fixed dim's size, and for each index of a stack's first axis.
PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
INDEX = "*"


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    dtype: DType
    source: str  # its name in a checkpoint
    transpose: bool = False  # checkpoints hold it with its two axes swapped
    quantization: Quantization | None = None  # with one, `shape` and `dtype` are of the dequantised value
    ignore: tuple[str, ...] = ()  # globs for the tensors of its layer that the spec means to leave unused
    aliases: tuple[str, ...] = ()  # the spec's other names for it
    adapted: bool = False  # its values hold a merged LoRA adapter
    lossless: bool = False  # the device holds its values in the code of kernels/common/lossless.cuh

    @property
    def coding(self) -> Quantization | None:
        """What kernels must decode."""
        return LOSSLESS if self.lossless else self.quantization

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape that checkpoints and dicts must give."""
        return self.shape[::-1] if self.transpose else self.shape

    @property
    def rows(self) -> int:
        """Weights are moved as matrices, some rows at a time: all axes but the last count as rows."""
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return math.prod(self.shape[-1:])

    @property
    def held(self) -> "Weight":
        """The tensor that a plan holds. A quantised row is bytes: its codes, scales and zero points."""
        if not (small := self.quantization):
            return self
        shape = (*self.shape[:-1], small.row_bytes(self.columns, self.dtype))
        return replace(self, shape=shape, dtype=DType.U8, transpose=False, quantization=None)

    @property
    def bytes(self) -> int:
        """As a plan holds it."""
        held = self.held
        return math.prod(held.shape) * held.dtype.bytes

    @property
    def quantization_fault(self) -> str | None:
        """Why it cannot be quantised as it asks, if it cannot."""
        if not (small := self.coding):
            return None
        if self.quantization and (self.lossless or small.scheme not in SCHEMES):
            return f"a small form is one of {', '.join(SCHEMES)}, not '{small.scheme}'"
        if self.lossless and self.dtype is not DType.BF16:
            return f"only bf16 weights can be lossless, and this one is {self.dtype}"
        if self.dtype not in (DType.F16, DType.BF16):
            return f"only f16 and bf16 weights can be quantised, and this one is {self.dtype}"
        if len(self.shape) not in (2, 3):
            return f"only a matrix or a stack of matrices can be quantised, not {len(self.shape)} axes"
        if self.lossless:
            groups, most = self.rows * ceil_div(self.columns, small.group), _MOST_LOSSLESS_GROUPS
            excess = (
                f"a lossless weight has at most {most:,} groups of {small.group}, and this has {groups:,}"
            )
            return excess if groups > most else None
        if self.columns % GROUP_MULTIPLE:
            return f"quantised rows must be a multiple of {GROUP_MULTIPLE} long, and these are {self.columns}"
        if small.group < 1 or small.group % GROUP_MULTIPLE or self.columns % small.group:
            return (
                f"`group` must be a multiple of {GROUP_MULTIPLE} that divides the rows' length "
                f"{self.columns}, not {small.group}"
            )
        return None


def default_group(scheme: str, columns: int) -> int:
    """A whole row of bytes, or the most of 128, 64 and 32 four-bit codes that divides the row."""
    return columns if SCHEMES[scheme][0] == 8 else math.gcd(columns, 128)
