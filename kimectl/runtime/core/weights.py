"""Moving weights between logical tensors and their layout on the device. Loading and refitting share it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.tensors import Weight
from kimectl.checkpoints.fitting import check_census, check_tensor, stored_shape
from kimectl.plan import transfer
from kimectl.plan.launch import Launch
from kimectl.plan.model import Fold, Slot, Values
from kimectl.runtime.core.census import enqueue_census
from kimectl.runtime.core.device import Context
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.launch import AnyLauncher, ModuleTable
from kimectl.runtime.core.resources import DeviceMemory, download, set_bytes, synchronize, upload
from kimectl.runtime.view import View
from kimectl.tensorio.casts import bands
from kimectl.tensorio.values import row_chunks

_MOST_LAUNCHERS = 4096


@dataclass(frozen=True)
class DeviceValues:
    """A weight's logical values in device memory, as a matrix."""

    address: int
    dtype: DType
    row_stride: int
    column_stride: int = 1
    small: bool = False  # the bytes of a quantised weight's small form


def _held_rows(weight: Weight, address: int) -> DeviceValues:
    """Dense rows, as the host holds them."""
    return DeviceValues(address, weight.held.dtype, weight.held.columns, small=bool(weight.quantization))


def device_values(weight: Weight, view: View) -> DeviceValues:
    check_tensor(weight, view.shape, view.dtype)
    assert isinstance(view.dtype, DType)
    if math.prod(view.shape) == 1 < math.prod(weight.shape):  # one scale for a whole tensor
        return DeviceValues(view.address, view.dtype, 0, 0)
    if len(view.shape) > 2 or view.shape != stored_shape(weight):
        if not view.is_dense:
            raise InputError(f"the weight '{weight.name}' is not contiguous; pass a contiguous copy")
        return DeviceValues(view.address, view.dtype, weight.columns)
    strides = (1, 1, *(view.strides or view.dense_strides))[-2:]
    down, across = strides[::-1] if weight.transpose else strides
    return DeviceValues(view.address, view.dtype, down, across)


def check_on_device(sources: Mapping[Weight, Values | DeviceValues], context: Context, stream: Any) -> None:
    """Applies the host's rules for values to those that are on the device. It waits for them, once."""
    floats = {
        weight: each
        for weight, each in sources.items()
        if isinstance(each, DeviceValues) and each.dtype.is_float
    }
    casts = {weight: bands(each.dtype, weight.dtype) for weight, each in floats.items()}
    if not casts:
        return
    counts = np.empty((len(casts), max(len(cast.bounds) for cast in casts.values())), np.int64)
    # Freeing ordinary memory would wait for every stream.
    totals = int(check(cuda.cuMemAllocAsync(counts.nbytes, stream)))
    try:
        set_bytes(totals, 0, counts.nbytes, stream)
        for index, (weight, cast) in enumerate(casts.items()):
            values, own = floats[weight], totals + index * counts.strides[0]
            axes = (weight.rows, values.row_stride), (weight.columns, values.column_stride)
            enqueue_census(context, values.address, values.dtype, axes, cast.bounds, own, stream)
        download(counts, totals, stream)
    finally:
        cuda.cuMemFreeAsync(totals, stream)
    for (weight, cast), found in zip(casts.items(), counts.tolist(), strict=True):
        check_census(weight, cast.source, cast.census(dict(zip(cast.bounds, found, strict=False))))


class Packer:
    """Runs slots' launches. `addresses` says where each weight lies, and where FLAG is."""

    def __init__(self, code: ModuleTable, slots: Iterable[Slot], folds: Iterable[Fold] = ()) -> None:
        self._folds = [code.launcher(fold.launch, {}) for fold in folds]
        self._code, self._slots = code, {slot.weight: slot for slot in slots}
        self._launchers: dict[tuple[int, ...], AnyLauncher] = {}

    def write(
        self, sources: Mapping[Weight, Values | DeviceValues], addresses: Mapping[str, int], stream: Any
    ) -> None:
        """Enqueues all the writes. With values on the host it also waits for them."""
        chunks = {
            weight: list(row_chunks(weight))
            for weight, each in sources.items()
            if not isinstance(each, DeviceValues)
        }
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
                following = values.rows(start, stop)
                synchronize(stream)  # the last chunk must outlive its copy
                chunk = following
                upload(staging.address, chunk, stream)
                self._run(pack, _held_rows(weight, staging.address), start, stop, addresses, stream)
        for fold in self._folds:
            fold(addresses, stream)
        # A plan's kernels read weights before the kernel ahead has ended, but never overtake a memset.
        set_bytes(addresses[transfer.FLAG], 0, 4, stream)
        if staging:
            synchronize(stream)
            staging.close()

    def read(self, weight: Weight, start: int, stop: int, addresses: Mapping[str, int], stream: Any) -> Array:
        rows = np.empty((stop - start, weight.held.columns), weight.held.dtype.numpy)
        with DeviceMemory(rows.nbytes, "downloading weights") as staging:
            logical = _held_rows(weight, staging.address)
            self._run(self._slots[weight.name].unpack, logical, start, stop, addresses, stream)
            download(rows, staging.address, stream)
        return rows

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
            transfer.FIRST: start,
            transfer.COUNT: stop - start,
            transfer.DTYPE: transfer.SMALL_FORM if values.small else transfer.DTYPE_CODES[values.dtype],
            transfer.ROW_STRIDE: values.row_stride,
            transfer.COLUMN_STRIDE: values.column_stride,
            transfer.CHECK: 0,
        }
        key = (id(launch), *sizes.values())
        if key not in self._launchers:
            if len(self._launchers) >= _MOST_LAUNCHERS:
                self._launchers.clear()
            self._launchers[key] = self._code.launcher(launch, sizes)
        self._launchers[key]({**addresses, transfer.LOGICAL: values.address}, stream)
