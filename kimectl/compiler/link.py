"""PTX to cubin, and link-time IR to PTX, through nvJitLink."""

from typing import Any

from cuda.bindings import nvjitlink

from kimectl.compiler.diagnostics import compile_error, quote_ptx
from kimectl.compiler.flags import link_flags, optimizer_flags
from kimectl.compiler.model import Job
from kimectl.compiler.toolkit import load_library
from kimectl.errors import CompileError


def _fetch(linker: int, what: str) -> bytes:
    buffer = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
    getattr(nvjitlink, f"get_{what}")(linker, buffer)
    return bytes(buffer)


def _text(content: bytes) -> str:
    return content.rstrip(b"\0").decode(errors="replace")


def _link(job: Job, content: bytes, kind: Any, flags: list[str], output: str) -> tuple[bytes, str]:
    load_library("nvJitLink")
    name = job.source.name
    try:
        linker = nvjitlink.create(len(flags), flags)
    except nvjitlink.nvJitLinkError as error:
        given = " ".join(job.options.flags or flags)
        raise CompileError(f"cannot compile {name}: nvJitLink refuses the flags {given} ({error})") from None
    try:
        nvjitlink.add_data(linker, kind, content, len(content), "input")
        nvjitlink.complete(linker)
        return _fetch(linker, output), _text(_fetch(linker, "error_log")) + _text(_fetch(linker, "info_log"))
    except nvjitlink.nvJitLinkError as error:
        if error.status == nvjitlink.Result.ERROR_INCORRECT_INPUT_TYPE:
            raise CompileError(f"{name} is not PTX: it must open with .version and .target") from None
        log = _text(_fetch(linker, "error_log")) or str(error)
        raise compile_error(
            name, quote_ptx(log, _text(content), name if job.source.is_ptx else None)
        ) from None
    finally:
        nvjitlink.destroy(linker)


def assemble(job: Job, ptx: str) -> tuple[bytes, str]:
    """The cubin and the log."""
    # ptxas rejects all but ASCII, even in comments.
    content = ptx.encode("ascii", errors="replace") + b"\0"
    return _link(job, content, nvjitlink.InputType.PTX, link_flags(job), "linked_cubin")


def optimize(job: Job, link_time_ir: bytes) -> str:
    ptx, _ = _link(job, link_time_ir, nvjitlink.InputType.LTOIR, optimizer_flags(job), "linked_ptx")
    return _text(ptx)
