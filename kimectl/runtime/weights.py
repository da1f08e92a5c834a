"""Moving weights between logical tensors and their layout on the device. Loading and refitting share it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kimectl.dtypes import Array, DType
from kimectl.errors import InputError
from kimectl.plan import transfer
from kimectl.plan.casts import may_overflow
from kimectl.plan.fitting import check_tensor, label, overflow_error, stored_shape
from kimectl.plan.model import Fold, Slot, Values
from kimectl.plan.recipes import Launch
from kimectl.plan.values import row_chunks
from kimectl.runtime.launch import AnyLauncher, Code
from kimectl.runtime.resources import DeviceMemory, download, set_bytes, upload
from kimectl.runtime.view import View
from kimectl.tensors import Weight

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


class Packer:
    """Runs slots' launches. `addresses` says where each weight lies, and where FLAG is."""

    def __init__(self, code: Code, slots: Iterable[Slot], folds: Iterable[Fold] = ()) -> None:
        self._folds = [code.launcher(fold.launch, {}) for fold in folds]
        self._code, self._slots = code, {slot.weight: slot for slot in slots}
        self._launchers: dict[tuple[int, ...], AnyLauncher] = {}

    def check_range(
        self, weight: Weight, values: DeviceValues, addresses: Mapping[str, int], stream: Any
    ) -> None:
        """Refuses values that overflow the weight's type or cannot be quantised. Only these checks wait."""
        if weight.quantization or may_overflow(values.dtype, weight.dtype):
            flag = np.zeros(1, np.int32)
            set_bytes(addresses[transfer.FLAG], 0, flag.nbytes, stream)
            self._run(self._slots[weight.name].pack, values, 0, weight.rows, addresses, stream, check=1)
            download(flag, addresses[transfer.FLAG], stream)
            if flag[0] and weight.quantization:
                raise InputError(
                    f"{label(weight)} has values that are NaN or infinite as {weight.dtype}, "
                    "which cannot be quantised"
                )
            if flag[0]:
                raise overflow_error(weight, values.dtype)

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
                upload(staging.address, values.rows(start, stop), stream)
                self._run(pack, _held_rows(weight, staging.address), start, stop, addresses, stream)
        for fold in self._folds:
            fold(addresses, stream)
        # A plan's kernels read weights before the kernel ahead has ended, but never overtake a memset.
        set_bytes(addresses[transfer.FLAG], 0, 4, stream)
        if staging:
            download(np.zeros(1, np.int32), addresses[transfer.FLAG], stream)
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
        check: int = 0,
    ) -> None:
        sizes = {
            transfer.FIRST: start,
            transfer.COUNT: stop - start,
            transfer.DTYPE: transfer.SMALL_FORM if values.small else transfer.DTYPE_CODES[values.dtype],
            transfer.ROW_STRIDE: values.row_stride,
            transfer.COLUMN_STRIDE: values.column_stride,
            transfer.CHECK: check,
        }
        key = (id(launch), *sizes.values())
        if key not in self._launchers:
            if len(self._launchers) >= _MOST_LAUNCHERS:
                self._launchers.clear()
            self._launchers[key] = self._code.launcher(launch, sizes)
        self._launchers[key]({**addresses, transfer.LOGICAL: values.address}, stream)
