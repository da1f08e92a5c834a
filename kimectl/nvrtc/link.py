"""PTX to cubin, and link-time IR to PTX, through nvJitLink."""

import os

from kimectl.base.errors import CompileError, MachineError
from kimectl.base.libraries import find_library
from kimectl.nvrtc import native
from kimectl.nvrtc.diagnostics import check_machine, compile_error, quote_ptx, text_of
from kimectl.nvrtc.flags import link_flags, optimizer_flags
from kimectl.nvrtc.isolated import Compiler
from kimectl.nvrtc.model import Job

_PTX, _LINK_TIME_IR = 2, 3  # kinds of input
_INTERNAL_ERROR, _NO_THREADS, _WRONG_KIND = 6, 7, 12  # statuses


def _link(
    compiler: Compiler, job: Job, content: bytes, kind: int, flags: list[str], output: str
) -> tuple[bytes, str]:
    name, path = job.source.name, str(find_library("nvJitLink").path)
    status, linked, said = compiler.call(native.link, path, content, kind, [*map(os.fsencode, flags)], output)
    log = text_of(said)
    if not status:
        return linked, log
    check_machine(log)
    if status == _WRONG_KIND:
        raise CompileError(f"{name} is not PTX: it must open with .version and .target")
    # An undefined symbol is an internal error too, but has a log.
    if status == _NO_THREADS or (status == _INTERNAL_ERROR and not log):
        raise MachineError(f"nvJitLink failed with status {status}")
    if not log:
        given = " ".join(job.options.flags or flags)
        raise CompileError(f"cannot compile {name}: nvJitLink refuses the flags {given} (status {status})")
    raise compile_error(name, quote_ptx(log, text_of(content), name if job.source.is_ptx else None))


def assemble(compiler: Compiler, job: Job, ptx: str) -> tuple[bytes, str]:
    """The cubin and the log."""
    # ptxas rejects all but ASCII, even in comments.
    content = ptx.encode("ascii", errors="replace") + b"\0"
    return _link(compiler, job, content, _PTX, link_flags(job), "LinkedCubin")


def optimize(compiler: Compiler, job: Job, link_time_ir: bytes) -> str:
    ptx, _ = _link(compiler, job, link_time_ir, _LINK_TIME_IR, optimizer_flags(job), "LinkedPtx")
    return text_of(ptx)
