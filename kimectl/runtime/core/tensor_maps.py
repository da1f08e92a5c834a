"""Encoding TMA descriptors."""

import ctypes
import math
from functools import lru_cache

from kimectl.runtime.core.binding import MapLayout
from kimectl.runtime.core.device import driver_release
from kimectl.runtime.core.driver import check, cuda

MAP_BYTES = 128
_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_NOWHERE = 256  # for an empty tensor, which has no address and is never loaded; the driver refuses 0


@lru_cache(maxsize=4096)
def encode_map(layout: MapLayout, address: int) -> bytes:
    element = "TFLOAT32" if layout.tf32 else _MAP_TYPES[layout.element_bytes]
    tensor = (
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        len(layout.extents),
        address or _NOWHERE,
        [cuda.cuuint64_t(extent) for extent in layout.extents],
        [cuda.cuuint64_t(stride) for stride in layout.strides or (0,)],
    )
    swizzle = f"{layout.swizzle}B" if layout.swizzle else "NONE"
    modes = (
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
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
    # Drivers up to 13.1 set bit 85, which is unsafe for tensors under 128 KiB. CUTLASS clears it too.
    if driver_release() <= 13010 and math.prod(layout.extents) * layout.element_bytes < 128 << 10:
        content[10] &= ~0x20
    return bytes(content)
