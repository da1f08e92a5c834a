"""The GPUs of this machine, and their contexts."""

import os
import re
import sys
import threading
from dataclasses import dataclass
from functools import cache

from kimectl.base.errors import InputError, MachineError
from kimectl.base.processes import child_environment
from kimectl.base.targets import DEFAULT_TARGET, TARGETS, Target, best_target
from kimectl.runtime.core.driver import check, cuda, fork_error, relax


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    memory_bytes: int
    bus_id: str
    block_shared_bytes: int = 227 << 10

    @property
    def arch(self) -> str:
        return f"sm_{self.capability[0]}{self.capability[1]}"

    @property
    def target(self) -> Target:
        if target := best_target(self.capability, list(TARGETS.values())):
            return target
        raise MachineError(f"the {self.name} is {self.arch}, and kimectl supports {', '.join(TARGETS)}")


@cache
def list_gpus() -> list[Gpu]:
    try:
        (status,) = cuda.cuInit(0)
    except RuntimeError:
        raise MachineError("no GPU: the NVIDIA driver (libcuda.so.1) is not installed") from None
    if status == cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise fork_error()
    if status:
        raise MachineError(f"no GPU: the NVIDIA driver reported {status.name}")
    return [_describe(ordinal) for ordinal in range(check(cuda.cuDeviceGetCount()))]


def _describe(ordinal: int) -> Gpu:
    device = check(cuda.cuDeviceGet(ordinal))

    def attribute(name: str) -> int:
        return int(
            check(
                cuda.cuDeviceGetAttribute(
                    getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device
                )
            )
        )

    def text(padded: bytes) -> str:
        return padded.partition(b"\0")[0].decode()

    return Gpu(
        ordinal,
        text(check(cuda.cuDeviceGetName(256, device))),
        (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
        attribute("MULTIPROCESSOR_COUNT"),
        check(cuda.cuDeviceTotalMem(device)),
        text(check(cuda.cuDeviceGetPCIBusId(32, device))),
        attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )


@cache
def driver_release() -> int:
    """The newest CUDA that the driver supports, as 1000 * major + 10 * minor."""
    list_gpus()
    return int(check(cuda.cuDriverGetVersion()))


def driver_version() -> str:
    return f"{driver_release() // 1000}.{driver_release() % 1000 // 10}"


def find_gpu(device: str | int = "cuda") -> Gpu:
    """The GPU that `cuda:N` or N names. Plain `cuda` is this thread's current one, or else the first."""
    if not (match := re.fullmatch(r"cuda|(?:cuda:)?([0-9]{1,4})", str(device))):
        raise InputError(f"unknown device '{device}'; use cpu, cuda or cuda:N")
    gpus = list_gpus()
    if match[1] is None:
        status, current = cuda.cuCtxGetDevice()
        return gpus[0 if status else int(current)]
    if int(match[1]) >= len(gpus):
        raise MachineError(f"there is no GPU cuda:{match[1]}; this machine has {len(gpus)}")
    return gpus[int(match[1])]


def present_target() -> Target:
    """The target of the GPU present, or the default where there is none. It never starts CUDA."""
    try:
        status, _ = cuda.cuDeviceGetCount()
    except RuntimeError:
        return DEFAULT_TARGET
    gpu = _first_gpu_elsewhere(os.environ.get("CUDA_VISIBLE_DEVICES")) if status else _present_gpu()
    return gpu.target if gpu else DEFAULT_TARGET


def _present_gpu() -> Gpu | None:
    try:
        return find_gpu()
    except MachineError:
        return None


@cache
def _first_gpu_elsewhere(visible: str | None) -> Gpu | None:
    """Asks another process, since one that has started CUDA cannot fork workers that use it."""
    import pickle
    import subprocess

    script = f"import pickle, sys, {__name__} as it; pickle.dump(it._present_gpu(), sys.stdout.buffer)"
    done = subprocess.run([sys.executable, "-P", "-c", script], env=child_environment(), capture_output=True)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MachineError(f"cannot ask the driver which GPU is present ({cause}); name one with --arch")
    found: Gpu | None = pickle.loads(done.stdout)
    return found


class Context:
    """A GPU's primary context, which torch, CuPy and JAX share.

    `with` makes it current for a while, in which this thread's driver calls break no other's capture.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.handle = check(cuda.cuDevicePrimaryCtxRetain(check(cuda.cuDeviceGet(gpu.ordinal))))
        self._address, self._process = int(self.handle), os.getpid()
        self._threads = threading.local()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that it belongs to."""
        return os.getpid() != self._process

    def is_current(self) -> bool:
        status, current = cuda.cuCtxGetCurrent()
        return not status and int(current) == self._address

    def __enter__(self) -> None:
        if self.is_inherited:
            raise fork_error()
        check(cuda.cuCtxPushCurrent(self.handle))
        vars(self._threads).setdefault("modes", []).append(relax())

    def __exit__(self, *exception: object) -> None:
        cuda.cuThreadExchangeStreamCaptureMode(self._threads.modes.pop())
        cuda.cuCtxPopCurrent()


@cache
def context_of(gpu: Gpu) -> Context:
    return Context(gpu)
