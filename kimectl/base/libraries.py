"""Finds the files of NVIDIA's libraries. What the process has already opened has no say."""

import mmap
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kimectl.base.errors import MachineError

_RELEASE = "13.0"
# Each library's component of the toolkit, and its wheel.
_PACKAGES = {
    "nvrtc": ("nvrtc", "nvidia_cuda_nvrtc"),
    "nvJitLink": ("nvjitlink", "nvidia_nvjitlink"),
    "cublasLt": ("cublas", "nvidia_cublas"),
}


def install_command(component: str) -> str:
    return f"pip install 'cuda-toolkit[{component}]=={_RELEASE}.*'"


@dataclass(frozen=True)
class Library:
    name: str
    path: Path

    @property
    def version(self) -> str:
        """That of the file as it is now, since pip may replace it under a running program."""
        try:
            status = self.path.stat()
            return _version(self, status.st_ino, status.st_mtime_ns)
        except OSError as error:
            raise MachineError(f"cannot read {self.path}: {error.strerror}") from None


@cache
def _version(library: Library, *stamp: int) -> str:
    """The libraries report no patch number, but a wheel's or a toolkit's file names have it."""
    path, (_, wheel) = library.path, _PACKAGES[library.name]
    records = (found for folder in path.parents[3:4] for found in folder.glob(f"{wheel}-*.dist-info"))
    if named := re.search(r"\d+(\.\d+){2,}", next(records, path.resolve()).name):
        return named[0]
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        banner = re.search(rb"tools, release [\d.]+, V([\d.]+)", content)
        return banner[1].decode() if banner else f"of {len(content)} bytes"


def _toolkit_folders() -> Iterator[str]:
    environment = os.environ
    yield os.path.join(environment.get("CONDA_PREFIX", sys.prefix), "lib")
    yield from filter(None, environment.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    for root in filter(None, (environment.get("CUDA_PATH"), environment.get("CUDA_HOME"), "/usr/local/cuda")):
        yield from (os.path.join(root, "lib64"), os.path.join(root, "lib"))
    yield from (f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}", "/usr/lib64")


@cache
def find_library(name: str) -> Library:
    """nvrtc, nvJitLink or cublasLt of CUDA 13: a wheel's, of our release if one is, or else a toolkit's."""

    def found_in(folders: Iterator[str]) -> Iterator[Library]:
        paths = (Path(folder, f"lib{name}.so.13").absolute() for folder in folders)
        return (Library(name, path) for path in paths if os.path.isfile(path) and path.stat().st_size)

    wheels = list(found_in(os.path.join(folder, "nvidia/cu13/lib") for folder in sys.path))
    # cuBLAS has version numbers of its own.
    ours = [each for each in wheels if name != "cublasLt" and each.version.startswith(f"{_RELEASE}.")]
    if library := next(iter(ours or wheels or found_in(_toolkit_folders())), None):
        return library
    component, _ = _PACKAGES[name]
    raise MachineError(f"cannot find the library {name}; install it with: {install_command(component)}")
