"""Reading a device array through `__cuda_array_interface__`, as Numba and PyCUDA offer it."""

from typing import Any

import numpy as np

from kimectl.base.dtypes import find_dtype
from kimectl.runtime.core.device import context_of, find_gpu
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.resources import synchronize
from kimectl.runtime.view import View


def interface_device(array: Any) -> int:
    """The interface does not name the GPU, so the driver is asked. An empty array has no address."""
    address, current = array.__cuda_array_interface__["data"][0], find_gpu().ordinal
    ordinal = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(cuda.cuPointerGetAttribute(ordinal, address))) if address else current


def interface_view(array: Any) -> View:
    """It waits for the stream in which the array is still being written, if one is named."""
    interface, device = array.__cuda_array_interface__, interface_device(array)
    dtype, (address, read_only) = np.dtype(interface["typestr"]), interface["data"]
    strides = interface.get("strides")
    if interface.get("mask") is not None:
        raise ValueError("it has a mask")
    if strides and any(stride % dtype.itemsize for stride in strides):
        raise ValueError("its strides are not whole elements")
    if stream := interface.get("stream"):
        with context_of(find_gpu(device)):
            synchronize(stream)
    return View(
        address,
        tuple(interface["shape"]),
        (find_dtype(dtype.name) if dtype.isnative else None) or interface["typestr"],
        tuple(stride // dtype.itemsize for stride in strides) if strides else None,
        device,
        owner=array,
        writable=not read_only,
    )
