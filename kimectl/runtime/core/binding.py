"""From a launch's recipe to the bytes of its arguments. Only encoding a tensor map needs a GPU."""

import ctypes
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.sizes import evaluate, resolve
from kimectl.plan.launch import (
    OPTIONAL_BUFFERS,
    SCALAR_FORMATS,
    Integer,
    Launch,
    MapArgument,
    Pointer,
    Real,
    Traversal,
)
from kimectl.plan.model import Bucket, Program
from kimectl.runtime.core.device import driver_release
from kimectl.runtime.core.driver import check, cuda

MAP_BYTES = 128
_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
NOWHERE = 256  # for an empty tensor, which has no address and is never loaded; the driver refuses 0
UNSAFE_BIT = 10, 0x20  # a byte of a map, and its mask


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
class AddressOf:
    """An argument that holds a buffer's address, plainly or in a tensor map."""

    buffer: str
    layout: MapLayout | None = None
    offset: int = 0

    def find(self, addresses: Mapping[str, int]) -> int:
        if self.buffer in OPTIONAL_BUFFERS:
            return addresses.get(self.buffer, 0)
        return addresses[self.buffer] + self.offset


def scalar_bytes(value: float, ctype: str) -> bytes:
    try:
        return struct.pack(SCALAR_FORMATS[ctype], value)
    except (struct.error, OverflowError):
        raise InputError(f"the argument {value} does not fit {ctype}") from None


def bind_arguments(launch: Launch, sizes: Mapping[str, int]) -> list[bytes | AddressOf]:
    """Each argument's bytes, or what they will be made from once addresses are known."""
    bound: list[bytes | AddressOf] = []
    for argument in launch.arguments:
        match argument:
            case Pointer(buffer, offset):
                bound.append(AddressOf(buffer, offset=evaluate(offset, sizes)))
            case Integer(size, ctype):
                bound.append(scalar_bytes(evaluate(size, sizes), ctype))
            case Real(number, ctype):
                bound.append(scalar_bytes(number, ctype))
            case MapArgument(over, element_bytes, extents, strides, box, swizzle, im2col, tf32, offset):
                layout = MapLayout(
                    element_bytes,
                    resolve(extents, sizes),
                    resolve(strides, sizes),
                    resolve(box, sizes),
                    swizzle,
                    im2col,
                    tf32,
                )
                bound.append(AddressOf(over, layout, evaluate(offset, sizes)))
    return bound


def weight_addresses(program: Program, base: int) -> dict[str, int]:
    folds = {fold.name: base + fold.offset for fold in program.folds}
    return {slot.weight: base + slot.offset for slot in program.slots} | folds


def buffer_addresses(bucket: Bucket, arena: int, scratch: int) -> dict[str, int]:
    return {buffer.name: (scratch if buffer.scratch else arena) + buffer.offset for buffer in bucket.buffers}


def fixed_addresses(bucket: Bucket, arena: int) -> dict[str, int]:
    return {buffer.name: arena + buffer.offset for buffer in bucket.fixed}


def map_modes(element_bytes: int, tf32: bool, swizzle: int) -> tuple[Any, ...]:
    """A map's type of element, and then the last four arguments of its encoding."""
    element, swizzled = (
        "TFLOAT32" if tf32 else _MAP_TYPES[element_bytes],
        f"{swizzle}B" if swizzle else "NONE",
    )
    return (
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzled}"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def unsafe_below() -> int:
    """Drivers up to 13.1 set a map's bit 85, which is unsafe for small tensors. CUTLASS clears it too."""
    return 128 << 10 if driver_release() <= 13010 else 0


@lru_cache(maxsize=4096)
def encode_map(layout: MapLayout, address: int) -> bytes:
    element, *modes = map_modes(layout.element_bytes, layout.tf32, layout.swizzle)
    tensor = (
        element,
        len(layout.extents),
        address or NOWHERE,
        [cuda.cuuint64_t(extent) for extent in layout.extents],
        [cuda.cuuint64_t(stride) for stride in layout.strides or (0,)],
    )
    if walk := layout.im2col:
        steps = [cuda.cuuint32_t(step) for step in (1, *walk.steps, 1)]
        encoded = cuda.cuTensorMapEncodeIm2col(
            *tensor, list(walk.lower), list(walk.upper), *layout.box, steps, *modes
        )
    else:
        box = [cuda.cuuint32_t(side) for side in layout.box]
        encoded = cuda.cuTensorMapEncodeTiled(*tensor, box, [cuda.cuuint32_t(1)] * len(box), *modes)
    content = bytearray(ctypes.string_at(check(encoded).getPtr(), MAP_BYTES))
    if math.prod(layout.extents) * layout.element_bytes < unsafe_below():
        content[UNSAFE_BIT[0]] &= ~UNSAFE_BIT[1]
    return bytes(content)
