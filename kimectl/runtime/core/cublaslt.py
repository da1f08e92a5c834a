"""cuBLASLt's matmul through ctypes, and a plan's calls of it. The library is opened on first use."""

import ctypes
import weakref
from collections.abc import Mapping
from ctypes import byref, c_double, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.base.errors import MachineError, RefusedError
from kimectl.base.libraries import find_library
from kimectl.base.sizes import evaluate, format_dims, resolve
from kimectl.plan.launch import ADDRESS_ALIGNMENT, WORKSPACE, WORKSPACE_BYTES, Launch, Matrix, Product
from kimectl.runtime.core.driver import beside_capture, check, cuda

TYPES = {
    DType.F32: 0,
    DType.F64: 1,
    DType.F16: 2,
    DType.I8: 3,
    DType.I32: 10,
    DType.BF16: 14,
    DType.E4M3: 28,
    DType.E5M2: 29,
}
# For each type of sum: its compute type, and the C type of alpha and beta.
_SUMS: Mapping[DType, tuple[int, Any]] = {
    DType.F32: (68, c_float),
    DType.F64: (70, c_double),
    DType.I32: (72, c_int),
}
_COMPUTE_TF32 = 77
_TRANSPOSE_A, _TRANSPOSE_B, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8  # attributes of a description
_BATCH_COUNT, _BATCH_STRIDE = 5, 6  # of a layout
_MOST_WORKSPACE, _REDUCTIONS, _ALIGNMENTS = 1, 3, (5, 6, 7, 8)  # of a preference
_PLAIN, _RELU, _BIAS = 1, 2, 4
_REDUCE_IN_COMPUTE_TYPE = 2
MOST_ALGORITHMS = 16
_REFUSALS = (7, 15)  # statuses: an invalid value, and not supported


class _Suggestion(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("status", c_int),
        ("unused", c_int * 5),
    )


@cache
def _library() -> ctypes.CDLL:
    """By its path: its name alone could give the one that other code has opened, such as CUDA 12's."""
    try:
        return ctypes.CDLL(str(find_library("cublasLt").path))
    except MachineError:
        raise MachineError("cuBLASLt is not installed; run: pip install 'kimectl[cublas]'") from None
    except OSError as error:
        raise MachineError(f"cannot open cuBLASLt: {error}") from None


def version() -> str:
    number = _library().cublasLtGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        kind = RefusedError if status in _REFUSALS else MachineError
        raise kind(f"cublasLt{name} failed with status {status}")


@cache
def _handle(device: int) -> c_void_p:
    handle = c_void_p()
    with beside_capture():
        _call("Create", byref(handle))
    return handle


def current_handle() -> c_void_p:
    """The library's handle for the current context's GPU. It lasts as long as the process."""
    return _handle(int(check(cuda.cuCtxGetDevice())))


class _Descriptor:
    def __init__(self, kind: str, *arguments: object) -> None:
        self._kind, self._as_parameter_ = kind, c_void_p()
        _call(f"{kind}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, _call, f"{kind}Destroy", self._as_parameter_).atexit = False

    def set(self, attribute: int, value: Any) -> None:
        _call(f"{self._kind}SetAttribute", self, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _layout(matrix: Matrix, batch: int, sizes: Mapping[str, int]) -> _Descriptor:
    rows, columns, pitch, stride = resolve((matrix.rows, matrix.columns, matrix.pitch, matrix.stride), sizes)
    sides = c_uint64(columns), c_uint64(rows), c_int64(pitch)
    layout = _Descriptor("MatrixLayout", TYPES[matrix.dtype], *sides)
    if batch > 1:
        layout.set(_BATCH_COUNT, c_int(batch))
        layout.set(_BATCH_STRIDE, c_int64(stride))
    return layout


class Matmul:
    """A product and the heuristic's `algorithms` for it, best first. One thread uses it at a time.

    The library is column-major, so it computes y^T = b^T a^T: its A is our b. `attributes` are further ones
    of its description, as ctypes values. `alignment` divides every address. Unless `exact` is off, partial
    sums are never rounded to y's type. `sizes` gives the dims that the product names.
    """

    def __init__(
        self,
        product: Product,
        workspace_bytes: int,
        attributes: Mapping[int, Any] | None = None,
        alignment: int = 256,
        exact: bool = True,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        self._handle, self._room = current_handle(), c_size_t(workspace_bytes)
        sums = {DType.F64: DType.F64, DType.I8: DType.I32}.get(product.a.dtype, DType.F32)
        compute, scalar = _SUMS[sums]
        self._one, self._zero = byref(scalar(1)), byref(scalar(0))
        self._description = _Descriptor("MatmulDesc", _COMPUTE_TF32 if product.tf32 else compute, TYPES[sums])
        settings: dict[int, Any] = {
            _TRANSPOSE_A: c_int(product.b.transposed),
            _TRANSPOSE_B: c_int(product.a.transposed),
            _EPILOGUE: c_int(_RELU * product.relu | _BIAS * product.bias or _PLAIN),
        }
        if product.bias:  # the heuristic reads only this address's alignment
            settings[_BIAS_POINTER] = c_void_p(alignment)
        for attribute, value in {**settings, **(attributes or {})}.items():
            self._description.set(attribute, value)
        batch = evaluate(product.batch, sizes or {})
        self._a, self._b, self._y = (
            _layout(each, batch, sizes or {}) for each in (product.a, product.b, product.y)
        )

        preference = _Descriptor("MatmulPreference")
        preference.set(_MOST_WORKSPACE, self._room)
        for attribute in _ALIGNMENTS:
            preference.set(attribute, c_int(alignment))
        if exact:
            preference.set(_REDUCTIONS, c_int(_REDUCE_IN_COMPUTE_TYPE))
        found, count = (_Suggestion * MOST_ALGORITHMS)(), c_int()
        problem = (self._handle, self._description, self._b, self._a, self._y, self._y, preference)
        with beside_capture():
            failed = _library().cublasLtMatmulAlgoGetHeuristic(*problem, len(found), found, byref(count))
        self.algorithms = [] if failed else [each for each in found[: count.value] if not each.status]

    def set(self, attribute: int, value: Any) -> None:
        """Changes an attribute of the description that no algorithm depends on, such as an address."""
        self._description.set(attribute, value)

    def __call__(self, rank: int, a: int, b: int, y: int, workspace: int, stream: Any, bias: int = 0) -> None:
        if bias:
            self.set(_BIAS_POINTER, c_void_p(bias))
        factors = (self._one, c_void_p(b), self._b, c_void_p(a), self._a)
        result = (self._zero, c_void_p(y), self._y, c_void_p(y), self._y)
        means = (byref(self.algorithms[rank]), c_void_p(workspace), self._room, c_void_p(int(stream)))
        with beside_capture():  # an algorithm's first use loads its code
            _call("Matmul", self._handle, self._description, *factors, *result, *means)


class LibraryLauncher:
    """A call at fixed sizes. Algorithms belong to one version of the library, so a plan holds only a rank."""

    def __init__(self, launch: Launch, sizes: Mapping[str, int]) -> None:
        assert launch.library
        self._buffers, self._matmul = launch.buffers, None
        if not evaluate(launch.grid[0], sizes):
            return
        product = launch.library.product
        self._matmul = Matmul(product, WORKSPACE_BYTES, alignment=ADDRESS_ALIGNMENT, sizes=sizes)
        if not self._matmul.algorithms:
            shape = dict(zip("mn", resolve((product.y.rows, product.y.columns), sizes), strict=True))
            raise RefusedError(
                f"cuBLASLt {version()} has no algorithm for a {product.a.dtype} product at "
                f"{format_dims(shape)}; compile the plan without `cublaslt: true`"
            )
        self._rank = min(launch.library.rank, len(self._matmul.algorithms) - 1)

    def __call__(self, addresses: Mapping[str, int], stream: Any) -> None:
        if self._matmul:
            a, b, y, *bias = (addresses[name] for name in self._buffers)
            self._matmul(self._rank, a, b, y, addresses[WORKSPACE], stream, *bias)
