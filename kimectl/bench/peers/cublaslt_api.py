"""cuBLASLt's matmul, through ctypes."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from functools import partial

from cuda import pathfinder

from kimectl.dtypes import DType
from kimectl.errors import MachineError
from kimectl.runtime.resources import DeviceMemory, Stream

# Launches y = x w^T, given the addresses of x, w and y.
Matmul = Callable[[int, int, int], None]

TYPES = {DType.F32: 0, DType.F16: 2, DType.BF16: 14}
_COMPUTE_F32 = 68
_TRANSPOSE_A, _MOST_WORKSPACE = 3, 1  # attributes of a description and of a preference
_WORKSPACE_BYTES = 64 << 20
_MOST_ALGORITHMS = 16


class _Suggestion(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_uint64 * 8),
        ("workspace", c_size_t),
        ("status", c_int),
        ("unused", c_int * 5),
    )


def find_library() -> str:
    try:
        return str(pathfinder.load_nvidia_dynamic_lib("cublasLt").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise MachineError(
            "cuBLASLt is not installed; run: pip install 'cuda-toolkit[cublas]==13.0.*'"
        ) from None


class CublasLt:
    def __init__(self, stream: Stream) -> None:
        self._library = ctypes.CDLL(find_library())
        self._stream = c_void_p(int(stream.handle))
        self._workspace = DeviceMemory(_WORKSPACE_BYTES, "cuBLASLt's workspace")
        self._handle = self._create("Create")
        version = self._library.cublasLtGetVersion()
        self.version = f"{version // 10000}.{version // 100 % 100}.{version % 100}"

    def algorithms(self, m: int, n: int, k: int, operands: DType, output: DType) -> list[Matmul]:
        """The heuristic's suggestions. The library is column-major, so it computes y^T = w x^T."""
        description = self._create("MatmulDescCreate", _COMPUTE_F32, TYPES[DType.F32])
        self._call("MatmulDescSetAttribute", description, _TRANSPOSE_A, byref(c_int(1)), c_size_t(4))
        preference, room = self._create("MatmulPreferenceCreate"), c_size_t(_WORKSPACE_BYTES)
        self._call("MatmulPreferenceSetAttribute", preference, _MOST_WORKSPACE, byref(room), c_size_t(8))
        w_layout, x_layout, y_layout = (
            self._create("MatrixLayoutCreate", TYPES[dtype], c_uint64(rows), c_uint64(columns), c_int64(rows))
            for dtype, rows, columns in ((operands, k, n), (operands, k, m), (output, n, m))
        )
        suggestions, count = (_Suggestion * _MOST_ALGORITHMS)(), c_int()
        problem = (self._handle, description, w_layout, x_layout, y_layout, y_layout)
        if self._library.cublasLtMatmulAlgoGetHeuristic(
            *problem, preference, _MOST_ALGORITHMS, suggestions, byref(count)
        ):
            return []

        def matmul(suggestion: _Suggestion, x: int, w: int, y: int) -> None:
            product = (byref(c_float(1)), c_void_p(w), w_layout, c_void_p(x), x_layout)
            result = (byref(c_float(0)), c_void_p(y), y_layout, c_void_p(y), y_layout)
            means = (byref(suggestion), c_void_p(self._workspace.address), room, self._stream)
            self._call("Matmul", self._handle, description, *product, *result, *means)

        return [partial(matmul, suggestion) for suggestion in suggestions[: count.value]]

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cublasLt{name}")(*arguments):
            raise MachineError(f"cublasLt{name} failed with status {status}")

    def _create(self, name: str, *arguments: object) -> c_void_p:
        handle = c_void_p()
        self._call(name, byref(handle), *arguments)
        return handle
