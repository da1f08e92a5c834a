"""Moving weights between rows of bytes and their layout on the device. Loading and refitting share it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kimectl.base.dtypes import DType
from kimectl.base.tensors import Weight
from kimectl.plan import wire
from kimectl.plan.launch import Launch
from kimectl.plan.model import Fold, Slot
from kimectl.runtime.core.launch import AnyLauncher, ModuleTable
from kimectl.runtime.core.resources import DeviceMemory, copy_to_device, copy_to_host, set_bytes, synchronize

_MOST_LAUNCHERS = 4096


@dataclass(frozen=True)
class DeviceValues:
    """A weight's logical values in device memory, as a matrix."""

    address: int
    dtype: DType
    row_stride: int
    column_stride: int = 1
    small: bool = False  # the bytes of a quantised weight's small form


class HostBytes(NamedTuple):
    address: int
    size: int
    owner: object  # keeps the memory alive


@dataclass(frozen=True)
class HostValues:
    """A weight's values on the host, as dense rows of the tensor that a plan holds."""

    chunks: Sequence[tuple[int, int]]  # ranges of rows that cover the weight, of which none exceeds the first
    read: Callable[[int, int], HostBytes]


Sources = Mapping[Weight, HostValues | DeviceValues]


def _held_rows(weight: Weight, address: int) -> DeviceValues:
    """Dense rows, as the host holds them."""
    return DeviceValues(address, weight.held.dtype, weight.held.columns, small=bool(weight.quantization))


class Packer:
    """Runs slots' launches. `addresses` says where each weight lies, and where FLAG is."""

    def __init__(self, code: ModuleTable, slots: Iterable[Slot], folds: Iterable[Fold] = ()) -> None:
        self._folds = [code.launcher(fold.launch, {}) for fold in folds]
        self._code, self._slots = code, {slot.weight: slot for slot in slots}
        self._launchers: dict[tuple[int, ...], AnyLauncher] = {}

    def write(self, sources: Sources, addresses: Mapping[str, int], stream: Any) -> None:
        """Enqueues all the writes. With values on the host it also waits for them."""
        chunks = {weight: each.chunks for weight, each in sources.items() if isinstance(each, HostValues)}
        largest = max(
            (weight.bytes // weight.rows * rows[0][1] for weight, rows in chunks.items()), default=0
        )
        staging = DeviceMemory(largest, "uploading weights") if chunks else None
        for weight, values in sources.items():
            pack = self._slots[weight.name].pack
            if isinstance(values, DeviceValues):
                self._run(pack, values, 0, weight.rows, addresses, stream)
                continue
            assert staging
            for start, stop in chunks[weight]:
                following = values.read(start, stop)
                synchronize(stream)  # the last chunk must outlive its copy
                chunk = following
                copy_to_device(staging.address, chunk.address, chunk.size, stream)
                self._run(pack, _held_rows(weight, staging.address), start, stop, addresses, stream)
        for fold in self._folds:
            fold(addresses, stream)
        # A plan's kernels read weights before the kernel ahead has ended, but never overtake a memset.
        set_bytes(addresses[wire.FLAG], 0, 4, stream)
        if staging:
            synchronize(stream)
            staging.close()

    def read(
        self,
        weight: Weight,
        start: int,
        stop: int,
        rows: HostBytes,
        addresses: Mapping[str, int],
        stream: Any,
    ) -> None:
        """Fills `rows`, and waits for them."""
        with DeviceMemory(rows.size, "downloading weights") as staging:
            logical = _held_rows(weight, staging.address)
            self._run(self._slots[weight.name].unpack, logical, start, stop, addresses, stream)
            copy_to_host(rows.address, staging.address, rows.size, stream)
            synchronize(stream)

    def _run(
        self,
        launch: Launch,
        values: DeviceValues,
        start: int,
        stop: int,
        addresses: Mapping[str, int],
        stream: Any,
    ) -> None:
        sizes = {
            wire.FIRST: start,
            wire.COUNT: stop - start,
            wire.DTYPE: wire.SMALL_FORM if values.small else wire.DTYPE_CODES[values.dtype],
            wire.ROW_STRIDE: values.row_stride,
            wire.COLUMN_STRIDE: values.column_stride,
            wire.CHECK: 0,
        }
        key = (id(launch), *sizes.values())
        if key not in self._launchers:
            if len(self._launchers) >= _MOST_LAUNCHERS:
                self._launchers.clear()
            self._launchers[key] = self._code.launcher(launch, sizes)
        self._launchers[key]({**addresses, wire.LOGICAL: values.address}, stream)
