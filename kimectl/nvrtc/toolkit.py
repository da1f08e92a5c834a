"""NVIDIA's header packages and programs, in wheels or in a system toolkit."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kimectl.base.errors import InputError, MachineError
from kimectl.base.files import file_error
from kimectl.base.libraries import install_command


def _toolkit_folders(*components: str) -> list[Path]:
    from cuda import pathfinder

    try:
        return [Path(found) for found in map(pathfinder.find_nvidia_header_directory, components) if found]
    except RuntimeError:
        return []


def _runtime_folders() -> list[Path]:
    return _toolkit_folders("cudart")


def _crt_folders() -> list[Path]:
    beside_runtime = [folder for folder in _runtime_folders() if (folder / "crt").is_dir()]
    return beside_runtime or _toolkit_folders("nvcc")


def _cccl_folders() -> list[Path]:
    # CUTLASS spells these headers <cccl/cuda/std/...>.
    return [place for folder in _toolkit_folders("cccl") for place in (folder, folder.parent)]


def _cutlass_folders() -> list[Path]:
    # Pathfinder looks only in site-packages, and would miss a copy that was installed with --target.
    package = importlib.util.find_spec("cutlass_library")
    roots = [Path(root, "source") for root in (package and package.submodule_search_locations) or ()]
    folders = (root / part for root in roots for part in ("include", "tools/util/include"))
    return [folder for folder in folders if folder.is_dir()]


@dataclass(frozen=True)
class HeaderPackage:
    """`headers` is a pattern for the names that it serves."""

    name: str
    headers: str
    command: str
    find: Callable[[], list[Path]]


HEADER_PACKAGES = (
    HeaderPackage(
        "CUDA runtime",
        r"cuda\w*\.h|cooperative_groups.*|mma\.h|cuComplex\.h|(vector|device|driver|math)_\w+\.h",
        install_command("cudart"),
        _runtime_folders,
    ),
    HeaderPackage("CCCL", r"(cccl|cuda|cub|thrust|nv)/.*", install_command("cccl"), _cccl_folders),
    HeaderPackage("CUDA crt", r"crt/.*", install_command("crt"), _crt_folders),
    HeaderPackage("CUTLASS", r"(cutlass|cute)/.*", "pip install nvidia-cutlass", _cutlass_folders),
)


@cache
def header_folders() -> tuple[str, ...]:
    """The folders of the packages that are installed."""
    return tuple(dict.fromkeys(str(folder) for package in HEADER_PACKAGES for folder in package.find()))


def missing_package(header: str) -> HeaderPackage | None:
    """The package that would serve `header`, if it is not installed."""
    serving = (package for package in HEADER_PACKAGES if re.fullmatch(package.headers, header))
    return next((package for package in serving if not package.find()), None)


PROGRAM_COMMANDS = {
    "nvdisasm": "pip install nvidia-cuda-nvdisasm",
    "ncu": "conda install -c conda-forge nsight-compute",
    "compute-sanitizer": "pip install nvidia-cuda-sanitizer-api",
}


def find_program(name: str) -> str | None:
    """One of NVIDIA's tools. pathfinder looks in wheels and toolkits, but never on PATH."""
    from cuda import pathfinder

    folders = os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"])
    found = pathfinder.find_nvidia_binary_utility(name) or shutil.which(name, path=folders)
    return os.path.abspath(found) if found else None


def disassemble(cubin: bytes) -> str:
    """The SASS."""
    program = find_program("nvdisasm")
    if not program:
        raise MachineError(f"showing SASS needs nvdisasm; install it with: {PROGRAM_COMMANDS['nvdisasm']}")
    try:
        with tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
            Path(folder, "kernel.cubin").write_bytes(cubin)
            command = [program, "--print-code", "kernel.cubin"]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise file_error("run", program, error) from None
    if result.returncode:
        raise InputError(f"{program} cannot read the cubin: {result.stderr.strip()}")
    return result.stdout
