"""From a launch's recipe to the bytes of its arguments. Nothing here needs a GPU."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass

from kimectl.base.errors import InputError
from kimectl.base.sizes import evaluate, resolve
from kimectl.plan.launch import Integer, Launch, Pointer, Real, TensorMap, Traversal
from kimectl.plan.model import Bucket, Program

_FORMATS = {"i32": "<i", "u32": "<I", "i64": "<q", "u64": "<Q", "f32": "<f", "f64": "<d"}


@dataclass(frozen=True)
class MapLayout:
    """A tensor map, but for its address."""

    element_bytes: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int
    im2col: Traversal | None = None
    tf32: bool = False


@dataclass(frozen=True)
class Reference:
    """An argument that holds a buffer's address, plainly or in a tensor map."""

    buffer: str
    layout: MapLayout | None = None


def scalar_bytes(value: float, ctype: str) -> bytes:
    try:
        return struct.pack(_FORMATS[ctype], value)
    except (struct.error, OverflowError):
        raise InputError(f"the argument {value} does not fit {ctype}") from None


def bind_arguments(launch: Launch, sizes: Mapping[str, int]) -> list[bytes | Reference]:
    """Each argument's bytes, or what they will be made from once addresses are known."""
    bound: list[bytes | Reference] = []
    for argument in launch.arguments:
        match argument:
            case Pointer(buffer):
                bound.append(Reference(buffer))
            case Integer(size, ctype):
                bound.append(scalar_bytes(evaluate(size, sizes), ctype))
            case Real(number, ctype):
                bound.append(scalar_bytes(number, ctype))
            case TensorMap(over, element_bytes, extents, strides, box, swizzle, im2col, tf32):
                layout = MapLayout(
                    element_bytes,
                    resolve(extents, sizes),
                    resolve(strides, sizes),
                    resolve(box, sizes),
                    swizzle,
                    im2col,
                    tf32,
                )
                bound.append(Reference(over, layout))
    return bound


def weight_addresses(program: Program, base: int) -> dict[str, int]:
    folds = {fold.name: base + fold.offset for fold in program.folds}
    return {slot.weight: base + slot.offset for slot in program.slots} | folds


def buffer_addresses(bucket: Bucket, arena: int, scratch: int) -> dict[str, int]:
    return {buffer.name: (scratch if buffer.scratch else arena) + buffer.offset for buffer in bucket.buffers}
