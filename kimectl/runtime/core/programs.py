"""Which of a plan's programs runs on a GPU. Nothing here needs one."""

from dataclasses import replace

from kimectl.base.errors import MachineError
from kimectl.base.targets import TARGETS, best_target
from kimectl.plan.model import Kernel, Plan, Program
from kimectl.runtime.core.device import Gpu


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
