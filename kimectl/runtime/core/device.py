"""The GPUs of this machine, their contexts, and which of a plan's programs runs on one."""

import os
import re
import threading
from dataclasses import dataclass, replace
from functools import cache

from kimectl.base.errors import InputError, MachineError
from kimectl.base.processes import WorkerLost, call_in_child
from kimectl.base.targets import DEFAULT_TARGET, TARGETS, Target, best_target
from kimectl.plan.model import Kernel, Plan, Program
from kimectl.runtime.core.driver import check, cuda, fork_error, relax

_ASKING_SECONDS = 300.0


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
    try:
        return call_in_child(_ASKING_SECONDS, _present_gpu)
    except (WorkerLost, MachineError) as error:
        raise MachineError(
            f"cannot ask the driver which GPU is present ({error}); name one with --arch"
        ) from None


class Context:
    """A GPU's primary context, which torch, CuPy and JAX share.

    `with` makes it current for a while, in which this thread's driver calls break no other's capture.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.handle = check(cuda.cuDevicePrimaryCtxRetain(check(cuda.cuDeviceGet(gpu.ordinal))))
        self._process = os.getpid()
        self._threads = threading.local()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that it belongs to."""
        return os.getpid() != self._process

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


def program_for(plan: Plan, gpu: Gpu) -> Program:
    """The newest whose cubins run there, or else the newest whose PTX the driver can compile for it."""

    def is_native(program: Program) -> bool:
        return TARGETS[program.arch].runs_on(gpu.capability)

    def is_portable(program: Program) -> bool:
        return not program.arch.endswith("a") and TARGETS[program.arch].capability <= gpu.capability

    usable = sorted(
        (program for program in plan.programs if is_native(program) or is_portable(program)),
        key=lambda program: (is_native(program), TARGETS[program.arch].capability, program.arch),
        reverse=True,
    )
    for program in usable:
        if _shared_bytes(program) <= gpu.block_shared_bytes:
            return program if is_native(program) else _from_ptx(program)
    cause = ""
    if usable:
        cause = (
            f", whose blocks have {gpu.block_shared_bytes:,} bytes of shared memory where the "
            f"{usable[0].arch} code needs {_shared_bytes(usable[0]):,}"
        )
    raise MachineError(
        f"{plan.name} was compiled for {', '.join(program.arch for program in plan.programs)}, but the "
        f"{gpu.name} is {gpu.arch}{cause}; {_advice(gpu)}"
    )


def _advice(gpu: Gpu) -> str:
    if target := best_target(gpu.capability, list(TARGETS.values())):
        return f"compile it again with --arch {target.name}"
    oldest = min(TARGETS.values(), key=lambda each: each.capability)
    if gpu.capability < oldest.capability:
        return f"kimectl needs {oldest.name} or later"
    return "add an older --arch, such as sm_86, whose PTX it can run"


def _shared_bytes(program: Program) -> int:
    return max((kernel.shared_bytes for kernel in program.kernels), default=0)


def _from_ptx(program: Program) -> Program:
    """With PTX in place of each cubin, since the driver loads either through the same call.

    Its launches stay as they are. Code for a target without dependent launch has no wait, and no overlap.
    """

    def as_ptx(kernel: Kernel) -> Kernel:
        image = kernel.ptx.encode("ascii", errors="replace") + b"\0"
        return kernel if kernel.is_library else replace(kernel, cubin=image)

    return replace(program, kernels=tuple(map(as_ptx, program.kernels)))
