"""The tables of lossless weights' spilled groups, whose sizes depend on the values.

Kernels find a table through the header of the weight's slot, so no launch changes when it moves.
"""

import ctypes
from typing import Any

from kimectl.base.tensors import CELL_BYTES, SLOT_TABLE_BYTES
from kimectl.runtime.core.resources import DeviceMemory, copy_to_device, copy_to_host, set_bytes, synchronize


class _Header(ctypes.Structure):
    """The start of a slot, as docs/plan-format.md gives it."""

    _fields_ = (("table", ctypes.c_uint64), ("cells", ctypes.c_uint32), ("spills", ctypes.c_uint32))


class SpillTable:
    """Room for so many spilled groups of the weight whose slot is at `slot`. A few fit the slot itself."""

    def __init__(self, slot: int, name: str, spills: int = 0) -> None:
        size = max((spills + 1) * CELL_BYTES, SLOT_TABLE_BYTES)  # no group has the first cell
        self.memory = DeviceMemory(size if size > SLOT_TABLE_BYTES else 0, f"the outliers of '{name}'")
        self._slot, self._header = slot, _Header(self.memory.address or slot, size // CELL_BYTES, 0)

    def holds(self, spills: int) -> bool:
        return bool(spills < self._header.cells)

    def install(self, stream: Any) -> None:
        """Makes it the slot's table, with no spills counted."""
        copy_to_device(self._slot, ctypes.addressof(self._header), ctypes.sizeof(_Header), stream)


def clear_count(slot: int, stream: Any) -> None:
    """Only packing uses the count, so calls may go on meanwhile."""
    set_bytes(slot + _Header.spills.offset, 0, _Header.spills.size, stream)


def counted_spills(slot: int, stream: Any) -> int:
    """It waits for the stream."""
    header = _Header()
    copy_to_host(ctypes.addressof(header), slot, ctypes.sizeof(header), stream)
    synchronize(stream)
    return int(header.spills)
