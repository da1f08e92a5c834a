"""Exported plans, built with warnings as errors and called through ctypes."""

import ctypes
import subprocess
from collections.abc import Mapping, Sequence
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any, Self

from kimectl.export.project import project_files, write_project
from kimectl.plan.model import Plan

PROGRAMS = Path(__file__).parent / "c"
WARNINGS = ("-Wall", "-Wextra", "-Wpedantic", "-Werror")
PARTIAL, KEEP_STATE, UNCHECKED = 1, 2, 4


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    UNREADABLE_FILE = 2
    DAMAGED_FILE = 3
    FOREIGN_FILE = 4
    NO_WEIGHTS = 5
    NO_GPU = 6
    OUT_OF_MEMORY = 7
    DRIVER_ERROR = 8
    DEVICE_FAULT = 9
    STALE_STATE = 10
    IN_CAPTURE = 11


class Refused(Exception):
    """Its text starts with the name of the status."""


def run(*words: object, **options: Any) -> str:
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return str(done.stdout)


def export(plan: Plan, folder: Path, prefix: str = "kime") -> Path:
    """With the default prefix, its names are those that the programs in `c/` use."""
    write_project(project_files(plan, prefix), folder)
    return folder


def build(project: Path, name: str, sources: Sequence[str], *more: object) -> Path:
    """`sources` are stems in the project's `src`, and `more` are gcc's options and other files."""
    paths = [path for stem in sources for path in sorted(project.glob(f"src/{stem}.c"))]
    folders = (f"-I{project / each}" for each in ("include", "src"))
    run("gcc", "-std=c11", *WARNINGS, *folders, *paths, *more, "-pthread", "-ldl", "-o", project / name)
    return project / name


def build_with_cmake(project: Path) -> Path:
    flags = (f"-DCMAKE_{language}_FLAGS={' '.join(WARNINGS)}" for language in ("C", "CXX"))
    run("cmake", "-S", project, "-B", project / "build", *flags)
    run("cmake", "--build", project / "build", "--parallel", 2)
    return project / "build"


class _Options(ctypes.Structure):
    _fields_ = (("most_sizes", POINTER(c_int64)), ("arena", c_void_p), ("arena_bytes", c_size_t))


class _Values(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", c_void_p), ("bytes", c_size_t), ("on_device", c_int32))


_SIZES = POINTER(c_int64)
_PARAMETERS: dict[str, list[Any]] = {
    "find_tensor": [c_char_p],
    "find_dim": [c_char_p],
    "tensor_shape": [c_int32, _SIZES, _SIZES, POINTER(c_size_t)],
    "check_file": [c_char_p],
    "read_asset": [c_char_p, c_char_p, c_void_p, c_size_t, POINTER(c_size_t)],
    "load": [c_char_p, c_int32, _SIZES, POINTER(c_void_p)],
    "free": [c_void_p],
    "refit": [c_void_p, c_char_p, c_uint32],
    "refit_weights": [c_void_p, POINTER(_Values), c_size_t, c_uint32, c_void_p],
    "arena_bytes": [c_void_p, _SIZES, POINTER(c_size_t)],
    "create_context": [c_void_p, c_void_p, POINTER(_Options), POINTER(c_void_p)],
    "free_context": [c_void_p],
    "set_sizes": [c_void_p, _SIZES, c_int32],
    "bind": [c_void_p, c_int32, c_void_p, c_size_t],
    "enqueue": [c_void_p],
    "synchronize": [c_void_p],
    "reset_state": [c_void_p],
}


def _sizes(sizes: Sequence[int] | None) -> Any:
    return None if sizes is None else (c_int64 * len(sizes))(*sizes)


class Library:
    """A plan's export as a shared library."""

    def __init__(self, plan: Plan, folder: Path, *more: object) -> None:
        self.plan, self.dims = plan, list(plan.programs[0].buckets[0].dims)
        options = ("-shared", "-fPIC", "-fvisibility=hidden", *(more or ["-O1"]))
        self.c = ctypes.CDLL(str(build(export(plan, folder), "libplan.so", ["*"], *options)))
        self.c.kime_last_error.restype = c_char_p
        for name, parameters in _PARAMETERS.items():
            getattr(self.c, f"kime_{name}").argtypes = parameters

    def check(self, status: int) -> None:
        if status:
            raise Refused(f"{Status(status).name}: {self.c.kime_last_error().decode(errors='replace')}")

    def call(self, name: str, *arguments: object) -> None:
        given = (bytes(each) if isinstance(each, Path) else each for each in arguments)
        self.check(getattr(self.c, f"kime_{name}")(*given))

    def find(self, tensor: str) -> int:
        return int(self.c.kime_find_tensor(tensor.encode()))

    def shape(self, tensor: str, sizes: Mapping[str, int]) -> tuple[tuple[int, ...], int]:
        """Its extents, and its bytes."""
        index, size = self.find(tensor), c_size_t()
        shape = _sizes([0] * len((self.plan.inputs + self.plan.outputs)[index].shape))
        self.call("tensor_shape", index, _sizes([sizes[dim] for dim in self.dims]), shape, byref(size))
        return tuple(shape), size.value

    def asset(self, path: Path, name: str) -> bytes:
        size = c_size_t()
        self.call("read_asset", path, name.encode(), None, 0, byref(size))
        content = ctypes.create_string_buffer(size.value)
        self.call("read_asset", path, name.encode(), content, size, byref(size))
        return content.raw

    def load(self, path: Path | None, state: Sequence[int] | None = None, device: int = 0) -> "CPlan":
        handle = c_void_p()
        self.call("load", path, device, _sizes(state), byref(handle))
        return CPlan(self, handle)


class CPlan:
    """Its tensors are torch's. Leaving a `with` block frees it and its contexts."""

    def __init__(self, library: Library, handle: c_void_p) -> None:
        self.library, self.handle = library, handle
        self._contexts: list[CContext] = []

    def refit(self, path: Path, flags: int = 0) -> None:
        self.library.call("refit", self.handle, path, flags)

    def refit_weights(self, tensors: Mapping[str, Any], flags: int = 0) -> None:
        rows = [(name.encode(), each.data_ptr(), each.nbytes, each.is_cuda) for name, each in tensors.items()]
        self.library.call("refit_weights", self.handle, (_Values * len(rows))(*rows), len(rows), flags, None)

    def arena_bytes(self, most: Sequence[int] | None = None) -> int:
        size = c_size_t()
        self.library.call("arena_bytes", self.handle, _sizes(most), byref(size))
        return size.value

    def context(self, stream: int = 0, most: Sequence[int] | None = None, arena: Any = None) -> "CContext":
        memory = (None, 0) if arena is None else (arena.data_ptr(), arena.nbytes)
        handle, options = c_void_p(), _Options(_sizes(most), *memory)
        self.library.call("create_context", self.handle, stream, byref(options), byref(handle))
        self._contexts.append(CContext(self.library, handle))
        return self._contexts[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.library.c.kime_free(self.handle)  # the last context takes it along
        for context in self._contexts:
            self.library.c.kime_free_context(context.handle)


class CContext:
    def __init__(self, library: Library, handle: c_void_p) -> None:
        self.library, self.handle = library, handle

    def set_sizes(self, sizes: Mapping[str, int]) -> None:
        dims = self.library.dims
        self.library.call("set_sizes", self.handle, _sizes([sizes[dim] for dim in dims]), len(dims))

    def bind(self, tensors: Mapping[str, Any]) -> None:
        for name, tensor in tensors.items():
            memory = (None, 0) if tensor is None else (tensor.data_ptr(), tensor.nbytes)
            self.library.call("bind", self.handle, self.library.find(name), *memory)

    def enqueue(
        self, sizes: Mapping[str, int] | None = None, tensors: Mapping[str, Any] | None = None
    ) -> None:
        if sizes is not None:
            self.set_sizes(sizes)
        self.bind(tensors or {})
        self.library.call("enqueue", self.handle)

    def synchronize(self) -> None:
        self.library.call("synchronize", self.handle)

    def reset_state(self) -> None:
        self.library.call("reset_state", self.handle)
