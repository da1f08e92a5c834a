"""A launch as data. The runtime turns its arguments into bytes, given buffers' addresses and dims' values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size

# The name of the one kernel that has no code, and stands for the library.
LIBRARY = "cuBLASLt"
# The buffer in scratch that a bucket's library calls share.
WORKSPACE, WORKSPACE_BYTES = "$workspace", 32 << 20
# Two buffers that belong to a call. Either is null where the caller has none.
SIZES = "$sizes"  # an i32 for each of the bucket's dims, in their order: its true size
FAULT = "$fault"  # the record of base/faults.py
OPTIONAL_BUFFERS = (SIZES, FAULT)
# In bytes. Launches count on it of every input and output.
ADDRESS_ALIGNMENT = 16
# Each type of a scalar argument, as `struct` spells it.
SCALAR_FORMATS = {
    "i8": "<b",
    "u8": "<B",
    "i16": "<h",
    "u16": "<H",
    "i32": "<i",
    "u32": "<I",
    "i64": "<q",
    "u64": "<Q",
    "f32": "<f",
    "f64": "<d",
}


@dataclass(frozen=True)
class Pointer:
    """The address of an input, an output, a weight or one of the bucket's buffers."""

    kind: ClassVar = "Pointer"
    buffer: str
    offset: Size = 0  # in bytes


@dataclass(frozen=True)
class Integer:
    kind: ClassVar = "Integer"
    size: Size
    ctype: str = "i32"


@dataclass(frozen=True)
class Real:
    kind: ClassVar = "Real"
    number: float
    ctype: str = "f32"  # f32 or f64


@dataclass(frozen=True)
class Traversal:
    """How an im2col map walks its image, an entry for each spatial axis, innermost first."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True)
class MapArgument:
    """A TMA descriptor. Axes run innermost first; `strides` are in bytes and omit the innermost."""

    kind: ClassVar = "TensorMap"
    over: str
    element_bytes: int
    extents: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[Size, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes
    im2col: Traversal | None = None  # with one, `box` is (channels, pixels)
    tf32: bool = False  # loads round its f32 elements to tf32
    offset: Size = 0  # in bytes, from the start of `over`


Argument = Pointer | Integer | Real | MapArgument


def argument_bytes(argument: Argument) -> int:
    if isinstance(argument, Integer | Real):
        return int(argument.ctype[1:]) // 8
    return 8 if isinstance(argument, Pointer) else 128


@dataclass(frozen=True)
class Matrix:
    """Row-major, as it lies in memory. `pitch` and `stride` count elements between rows and batches."""

    dtype: DType
    rows: Size
    columns: Size
    pitch: Size
    stride: Size = 0
    transposed: bool = False  # the product uses its transpose


@dataclass(frozen=True)
class Product:
    """`y = relu(a b + bias)`, with a bias of y's type along its rows."""

    a: Matrix
    b: Matrix
    y: Matrix
    batch: Size = 1
    tf32: bool = False
    bias: bool = False
    relu: bool = False


@dataclass(frozen=True)
class LibraryCall:
    """A product by cuBLASLt. Its launch's arguments point to a, b, y and any bias."""

    product: Product
    rank: int  # among the algorithms that the library's heuristic offers at the call's own sizes


@dataclass(frozen=True)
class Launch:
    """One kernel launch, or one call of the library in its place. It is skipped when its grid is empty."""

    kernel: str  # the name of one of the program's kernels
    grid: tuple[Size, Size, Size]
    block: tuple[Size, Size, Size]
    arguments: tuple[Argument, ...]
    shared_bytes: Size = 0  # dynamic
    cluster: tuple[Size, Size, Size] = (1, 1, 1)
    overlap: bool = False  # may start before the previous kernel ends, and waits for it by itself
    library: LibraryCall | None = None

    @property
    def buffers(self) -> list[str]:
        """Those that must have addresses."""
        pointers = [each.buffer for each in self.arguments if isinstance(each, Pointer)]
        maps = [each.over for each in self.arguments if isinstance(each, MapArgument)]
        return [name for name in pointers + maps if name not in OPTIONAL_BUFFERS]

    @property
    def reports_faults(self) -> bool:
        return any(isinstance(each, Pointer) and each.buffer == FAULT for each in self.arguments)

    def renamed(self, names: Mapping[str, str]) -> "Launch":
        """The same launch on other buffers. `names` has a new name for each of its `buffers`."""

        def moved(argument: Argument) -> Argument:
            if isinstance(argument, MapArgument):
                return replace(argument, over=names[argument.over])
            if isinstance(argument, Pointer) and argument.buffer not in OPTIONAL_BUFFERS:
                return Pointer(names[argument.buffer], argument.offset)
            return argument

        return replace(self, arguments=tuple(map(moved, self.arguments)))
