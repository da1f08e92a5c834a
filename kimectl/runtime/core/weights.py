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
from kimectl.runtime.core.spills import SpillTable, clear_count, counted_spills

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


class _Upload(DeviceMemory):
    """Room for one chunk of rows at a time."""

    def send(self, chunk: HostBytes, stream: Any) -> None:
        synchronize(stream)  # the last chunk must outlive its copy
        self._chunk = chunk
        copy_to_device(self.address, chunk.address, chunk.size, stream)


@dataclass(frozen=True)
class Reservation:
    """Values to write, and the memory that doing so takes."""

    sources: Sources
    staging: _Upload | None  # for a chunk of those on the host
    tables: Mapping[str, SpillTable]  # of the lossless ones


class Packer:
    """Runs slots' launches. `addresses` says where each weight lies, and where FLAG is.

    It owns the tables of the lossless weights that it wrote, and so must outlive their readers.
    """

    def __init__(self, code: ModuleTable, slots: Iterable[Slot], folds: Iterable[Fold] = ()) -> None:
        self._folds = [code.launcher(fold.launch, {}) for fold in folds]
        self._code, self._slots = code, {slot.weight: slot for slot in slots}
        self._launchers: dict[tuple[int, ...], AnyLauncher] = {}
        self._tables: dict[str, SpillTable] = {}

    @property
    def table_bytes(self) -> int:
        return sum(table.memory.bytes for table in self._tables.values())

    def load(self, sources: Sources, addresses: Mapping[str, int], stream: Any) -> None:
        """`write` for slots with no values to protect. Only a weight with many spills is read twice."""
        self.write(self.reserve(sources, addresses, stream, count=False), addresses, stream)

    def reserve(
        self, sources: Sources, addresses: Mapping[str, int], stream: Any, count: bool = True
    ) -> Reservation:
        """Changes no weight. To `count` a lossless one's spills, it reads its values and waits for them."""
        sizes = [
            weight.bytes // weight.rows * each.chunks[0][1]
            for weight, each in sources.items()
            if isinstance(each, HostValues)
        ]
        staging, tables = _Upload(max(sizes), "uploading weights") if sizes else None, {}
        for weight in (each for each in sources if self._slots[each.name].is_lossless):
            slot, spills = addresses[weight.name], 0
            if count:
                clear_count(slot, stream)
                self._pack(weight, sources[weight], staging, addresses, stream, check=True)
                spills = counted_spills(slot, stream)
            tables[weight.name] = SpillTable(slot, weight.name, spills)
        return Reservation(sources, staging, tables)

    def write(self, reserved: Reservation, addresses: Mapping[str, int], stream: Any) -> None:
        """Enqueues all the writes. With values on the host, or of lossless weights, it also waits."""
        staging = reserved.staging
        for weight, values in reserved.sources.items():
            if table := reserved.tables.get(weight.name):
                self._pack_lossless(weight, values, table, staging, addresses, stream)
            else:
                self._pack(weight, values, staging, addresses, stream)
        for fold in self._folds:
            fold(addresses, stream)
        # A plan's kernels read weights before the kernel ahead has ended, but never overtake a memset.
        set_bytes(addresses[wire.FLAG], 0, 4, stream)
        if staging or reserved.tables:
            synchronize(stream)
        if staging:
            staging.close()

    def close(self) -> None:
        while self._tables:
            self._tables.popitem()[1].memory.close()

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

    def _pack_lossless(
        self,
        weight: Weight,
        values: HostValues | DeviceValues,
        table: SpillTable,
        staging: _Upload | None,
        addresses: Mapping[str, int],
        stream: Any,
    ) -> None:
        """If `table` proves too small, it packs again with a larger one."""
        name = weight.name
        if (old := self._tables.get(name)) and old.memory.bytes:
            synchronize(stream)  # which follows all the calls that may read it
            old.memory.close()
        self._tables[name] = table
        table.install(stream)
        self._pack(weight, values, staging, addresses, stream)
        if not table.holds(spills := counted_spills(addresses[name], stream)):
            larger = SpillTable(addresses[name], name, spills)
            self._pack_lossless(weight, values, larger, staging, addresses, stream)

    def _pack(
        self,
        weight: Weight,
        values: HostValues | DeviceValues,
        staging: _Upload | None,
        addresses: Mapping[str, int],
        stream: Any,
        check: bool = False,
    ) -> None:
        pack = self._slots[weight.name].pack
        if isinstance(values, DeviceValues):
            self._run(pack, values, 0, weight.rows, addresses, stream, check)
            return
        assert staging
        for start, stop in values.chunks:
            staging.send(values.read(start, stop), stream)
            self._run(pack, _held_rows(weight, staging.address), start, stop, addresses, stream, check)

    def _run(
        self,
        launch: Launch,
        values: DeviceValues,
        start: int,
        stop: int,
        addresses: Mapping[str, int],
        stream: Any,
        check: bool = False,
    ) -> None:
        sizes = {
            wire.FIRST: start,
            wire.COUNT: stop - start,
            wire.DTYPE: wire.SMALL_FORM if values.small else wire.DTYPE_CODES[values.dtype],
            wire.ROW_STRIDE: values.row_stride,
            wire.COLUMN_STRIDE: values.column_stride,
            wire.CHECK: int(check),
        }
        key = (id(launch), *sizes.values())
        if key not in self._launchers:
            if len(self._launchers) >= _MOST_LAUNCHERS:
                self._launchers.clear()
            self._launchers[key] = self._code.launcher(launch, sizes)
        self._launchers[key]({**addresses, wire.LOGICAL: values.address}, stream)
