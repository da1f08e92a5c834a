"""What `kimectl doctor` looks for, one row each."""

import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kimectl.base.errors import KimeError, MachineError
from kimectl.base.libraries import find_library, install_command
from kimectl.base.targets import DEFAULT_TARGET, TARGETS, best_target
from kimectl.base.text import format_bytes
from kimectl.cli.outputs import check_output
from kimectl.nvrtc.cache import open_cache
from kimectl.nvrtc.cuda import compile_cuda
from kimectl.nvrtc.headers import find_headers
from kimectl.nvrtc.isolated import Compiler
from kimectl.nvrtc.model import Job, Source
from kimectl.nvrtc.toolkit import HEADER_PACKAGES, PROGRAM_COMMANDS, HeaderPackage, find_program
from kimectl.runtime.core.device import driver_version, list_gpus

COMPILE = "trial compile"
_TOOLS = {"nvdisasm": "showing SASS", "ncu": "profile --ncu", "compute-sanitizer": "run --sanitize"}
_DRIVER_FIX = "install NVIDIA's driver, 580 or later; start a container with --gpus all"


@dataclass(frozen=True)
class Finding:
    name: str
    purpose: str
    ok: bool
    detail: str
    fix: str | None


def _gpus() -> str:
    lines = []
    for gpu in list_gpus():
        target = best_target(gpu.capability, list(TARGETS.values()))
        size = f"{gpu.multiprocessors} multiprocessors, {format_bytes(gpu.memory_bytes)}"
        lines.append(f"cuda:{gpu.ordinal} {gpu.name}, {target.name if target else 'not supported'}, {size}")
    return "\n".join(lines)


def _library(name: str) -> str | None:
    try:
        library = find_library(name)
    except MachineError:
        return None
    return f"{library.version}, {library.path}"


def _headers(package: HeaderPackage) -> str | None:
    return next(map(str, package.find()), None)


def _trial_compile() -> str:
    """Goes round the cache, where a hit would prove nothing."""
    job = Job(Source("#include <stdint.h>\n__global__ void trial(uint32_t* p) { *p = 1; }"), DEFAULT_TARGET)
    with Compiler() as compiler:
        binary = compile_cuda(compiler, job, find_headers(job))
    return f"a cubin of {len(binary.cubin)} bytes for {job.target.name}"


def _cache() -> str:
    folder = open_cache().folder
    check_output(folder / "compiled" / "entry", ())
    return str(folder)


def _distribution(name: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=name)), None)


def _nvml() -> str:
    try:
        import pynvml
    except ImportError:
        raise MachineError("nvidia-ml-py is not installed") from None
    try:
        pynvml.nvmlInit()
        version = pynvml.nvmlSystemGetNVMLVersion()
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise MachineError(f"it comes with the driver: {error}") from None
    return str(version)


def _find(name: str, purpose: str, probe: Callable[[], str | None], fix: str) -> Finding:
    try:
        detail = probe()
    except KimeError as error:
        return Finding(name, purpose, False, str(error), fix)
    return Finding(name, purpose, bool(detail), detail or "not found", None if detail else fix)


def examine() -> list[Finding]:
    headers = [
        (f"{package.name} headers", "sources that include them", partial(_headers, package), package.command)
        for package in HEADER_PACKAGES
    ]
    nvml_fix = _DRIVER_FIX if _distribution("nvidia-ml-py") else "pip install nvidia-ml-py"
    rows: list[tuple[str, str, Callable[[], str | None], str]] = [
        ("driver", "running on a GPU", driver_version, _DRIVER_FIX),
        (
            "GPU",
            "running on a GPU",
            _gpus,
            "check nvidia-smi and CUDA_VISIBLE_DEVICES, or run with --device cpu",
        ),
        ("NVRTC", "compiling", partial(_library, "nvrtc"), install_command("nvrtc")),
        (COMPILE, "compiling", _trial_compile, f"{install_command('nvrtc')} --force-reinstall"),
        ("nvJitLink", "PTX input, --lto", partial(_library, "nvJitLink"), install_command("nvjitlink")),
        *headers,
        ("cache", "fast recompiles", _cache, "export KIMECTL_CACHE=<a writable folder>"),
        ("cuBLASLt", "bench, cublaslt: true", partial(_library, "cublasLt"), install_command("cublas")),
        ("torch", "bench --against torch", partial(_distribution, "torch"), "pip install torch"),
        ("NVML", "clocks and power in reports", _nvml, nvml_fix),
        *((name, use, partial(find_program, name), PROGRAM_COMMANDS[name]) for name, use in _TOOLS.items()),
    ]
    return [_find(*row) for row in rows]
