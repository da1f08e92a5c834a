"""From a launch's Python arguments to the bytes of the kernel's parameters. Nothing here needs a GPU."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kimectl.base.errors import InputError
from kimectl.custom.maps import TensorMap
from kimectl.nvrtc.resources import Kind, Parameter
from kimectl.runtime.arrays import View, device_of
from kimectl.runtime.core.binding import MapLayout, scalar_bytes

_MAP = Parameter("untyped", 128)


@dataclass(frozen=True, eq=False)
class OnDevice:
    """An argument that holds a tensor's address, plainly or in a tensor map."""

    label: str
    tensor: Any
    layout: MapLayout | None = None


def bind_values(
    kernel: str, parameters: Sequence[Parameter], values: Sequence[Any]
) -> list[bytes | OnDevice]:
    if len(values) != len(parameters):
        wanted = ", ".join(map(str, parameters)) or "none"
        raise InputError(f"{kernel} is given {len(values)} arguments, but takes {len(parameters)}: {wanted}")
    return [
        _bind(f"argument {number} of {kernel}", parameter, value)
        for number, (parameter, value) in enumerate(zip(parameters, values, strict=True), 1)
    ]


def _bind(label: str, parameter: Parameter, value: Any) -> bytes | OnDevice:
    def require(given: str, kind: Kind, size: int) -> None:
        if size != parameter.bytes or not parameter.takes(kind):
            raise InputError(f"{label} is {given}, but the kernel takes {parameter}")

    # NumPy's scalars go first, because its float64 is also a Python float.
    if exact := _exact(value):
        kind, content = exact
        require(f"a {type(value).__name__} of {len(content)} bytes", kind, len(content))
        return content
    if isinstance(value, int | float):
        return _number(label, parameter, value)
    if isinstance(value, TensorMap):
        require(f"a tensor map of {_MAP.bytes} bytes", _MAP.kind, _MAP.bytes)
        return OnDevice(label, value.tensor, value.layout)
    if value is None:
        require("None, a null pointer", "pointer", 8)
        return bytes(8)
    if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        require("a tensor", "pointer", 8)
        return OnDevice(label, value)
    raise InputError(f"{label} is a {type(value).__name__}; pass a tensor, a tensor map or a scalar")


def _exact(value: Any) -> tuple[Kind, bytes] | None:
    """The kind and bytes of a value that carries its own C type."""
    if isinstance(value, np.generic):
        kind: Kind = "integer" if value.dtype.kind in "iub" else "untyped" if value.dtype.names else "float"
        return kind, np.asarray(value).tobytes()
    if isinstance(value, ctypes._SimpleCData):
        return "float" if isinstance(value.value, float) else "integer", bytes(value)
    if isinstance(value, ctypes.Structure | ctypes.Union | ctypes.Array | bytes):
        return "untyped", bytes(value)
    return None


def _number(label: str, parameter: Parameter, value: float) -> bytes:
    bits = 8 * parameter.bytes
    if parameter.kind == "float" and bits >= 32:
        try:
            return scalar_bytes(value, f"f{bits}")
        except InputError:
            raise InputError(f"{label} is {value}, which does not fit {parameter}") from None
    if parameter.kind in ("float", "untyped"):
        raise InputError(
            f"{label} is {value}, but the kernel takes {parameter}; give it a NumPy or ctypes type"
        )
    if not isinstance(value, int):
        raise InputError(f"{label} is the float {value}, but the kernel takes {parameter}")
    if not -(1 << bits - 1) <= value < 1 << bits:
        raise InputError(f"{label} is {value}, which does not fit {parameter}")
    if value >= 1 << bits - 1:
        raise InputError(
            f"{label} is {value}, which fits {parameter} only if that is unsigned, and PTX does not say; "
            f"if it is, pass numpy.uint{bits}({value})"
        )
    return value.to_bytes(parameter.bytes, "little", signed=True)


def check_device(argument: OnDevice, ordinal: int) -> None:
    if (device := device_of(argument.tensor)) != ordinal:
        place = "is not on a GPU" if device is None else f"is on cuda:{device}"
        raise InputError(f"{argument.label} {place}, but the kernel is on cuda:{ordinal}")


def pointer_bytes(argument: OnDevice, view: View) -> bytes:
    if not view.is_dense:
        raise InputError(
            f"{argument.label} is not contiguous (its strides are {view.strides}); pass a contiguous copy, "
            f"or its address as an integer if the kernel follows the strides"
        )
    return view.address.to_bytes(8, "little")
