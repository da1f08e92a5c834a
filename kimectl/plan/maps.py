"""TMA's limits on a tiled tensor map, of which the driver says only "invalid value"."""

import math
from collections.abc import Sequence

from kimectl.base.errors import InputError
from kimectl.base.sizes import format_shape

MAP_ALIGNMENT = 16
_BOX_BYTES = 227 << 10


def check_box(subject: str, axes: int, element_bytes: int, box: Sequence[int], swizzle: int) -> None:
    """For a tensor of this many axes. `box` is in their order."""
    if not 1 <= axes <= 5:
        raise InputError(f"{subject} cannot have {axes} axes; TMA takes 1 to 5")
    if len(box) != axes:
        raise InputError(f"{subject} needs a box of {axes} sides, not {format_shape(box)}")
    row, whole = box[-1] * element_bytes, math.prod(box) * element_bytes
    faults = (
        (element_bytes not in (1, 2, 4, 8), f"elements of {element_bytes} bytes; TMA takes 1, 2, 4 or 8"),
        (not all(1 <= side <= 256 for side in box), f"a box of {format_shape(box)}; sides are 1 to 256"),
        (row % MAP_ALIGNMENT, f"box rows of {row} bytes; they must be a multiple of {MAP_ALIGNMENT}"),
        (whole > _BOX_BYTES, f"a box of {whole} bytes; shared memory holds {_BOX_BYTES}"),
        (swizzle not in (0, 32, 64, 128), f"a swizzle of {swizzle!r}; it is 0, 32, 64 or 128 bytes"),
        (swizzle in (32, 64, 128) and row > swizzle, f"box rows of {row} bytes; its swizzle spans {swizzle}"),
    )
    for broken, cause in faults:
        if broken:
            raise InputError(f"{subject} cannot have {cause}")
