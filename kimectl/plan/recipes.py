"""A launch as data. The runtime turns its arguments into bytes, given buffers' addresses and dims' values."""

from dataclasses import dataclass

from kimectl.sizes import Size


@dataclass(frozen=True)
class Pointer:
    """The address of an input, an output, a weight or one of the bucket's buffers."""

    buffer: str


@dataclass(frozen=True)
class Integer:
    size: Size
    ctype: str = "i32"  # i32, u32, i64 or u64


@dataclass(frozen=True)
class Real:
    number: float
    ctype: str = "f32"  # f32 or f64


@dataclass(frozen=True)
class Traversal:
    """How an im2col map walks its image, an entry for each spatial axis, innermost first."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Axes run innermost first; `strides` are in bytes and omit the innermost."""

    over: str
    element_bytes: int
    extents: tuple[Size, ...]
    strides: tuple[Size, ...]
    box: tuple[Size, ...]
    swizzle: int  # 0, 32, 64 or 128 bytes
    im2col: Traversal | None = None  # with one, `box` is (channels, pixels)


Argument = Pointer | Integer | Real | TensorMap


def argument_bytes(argument: Argument) -> int:
    if isinstance(argument, Integer | Real):
        return int(argument.ctype[1:]) // 8
    return 8 if isinstance(argument, Pointer) else 128


@dataclass(frozen=True)
class Launch:
    """One kernel launch. It is skipped when its grid is empty."""

    kernel: str  # the name of one of the program's kernels
    grid: tuple[Size, Size, Size]
    block: tuple[Size, Size, Size]
    arguments: tuple[Argument, ...]
    shared_bytes: Size = 0  # dynamic
    cluster: tuple[Size, Size, Size] = (1, 1, 1)
    overlap: bool = False  # may start before the previous kernel ends, and waits for it by itself

    @property
    def buffers(self) -> list[str]:
        pointers = [argument.buffer for argument in self.arguments if isinstance(argument, Pointer)]
        return pointers + [argument.over for argument in self.arguments if isinstance(argument, TensorMap)]
