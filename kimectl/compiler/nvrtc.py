"""CUDA C++ to PTX and cubin, through NVRTC."""

import ctypes
import os
import re
import signal
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from kimectl.compiler import link
from kimectl.compiler.diagnostics import compile_error, is_assembler_error
from kimectl.compiler.flags import nvrtc_flags
from kimectl.compiler.headers import Headers, search_path, source_folder
from kimectl.compiler.model import Binary, Job
from kimectl.compiler.prelude import PRELUDE, memory_headers, source_text
from kimectl.compiler.resources import read_functions
from kimectl.errors import CompileError

# NVRTC polls a callback and stops once it returns 1. `strlen` of a one-letter flag does so, with no GIL.
_POLL = ctypes.cast(ctypes.CDLL(None).strlen, ctypes.c_void_p).value
StopFlag = ctypes.Array[ctypes.c_char]


_starting = threading.Lock()


@cache
def _start() -> None:
    """NVRTC's first compile borrows the signal handlers and returns them with SA_RESTART set.

    Ctrl-C would then no longer end a wait for a lock or a pipe, anywhere in the process.
    """
    _, program = nvrtc.nvrtcCreateProgram(b"", b"start.cu", 0, [], [])
    nvrtc.nvrtcCompileProgram(program, 1, [b"--no-cache"])
    nvrtc.nvrtcDestroyProgram(program)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.siginterrupt(number, True)


def _fetch(program: Any, what: str) -> bytes:
    buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
    if buffer:
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return bytes(buffer)


def _text(program: Any, what: str) -> str:
    return _fetch(program, what).rstrip(b"\0").decode(errors="replace")


@contextmanager
def _compiled(job: Job, headers: Headers, stop: StopFlag, *extra: str) -> Iterator[tuple[Any, bool]]:
    """The program, and whether it compiled."""
    with _starting:
        _start()
    flags = [
        f"--pre-include={PRELUDE}",
        *nvrtc_flags(job),
        *(f"-I{path}" for path in search_path(job)),
        *extra,
    ]
    # These headers declare functions with no execution space.
    if headers.includes("cutlass/", "cute/", "cuda.h") and "-default-device" not in flags:
        flags.append("-default-device")
    path, served = (
        os.fsencode(os.path.join(source_folder(job), job.source.name)),
        memory_headers(job, headers),
    )
    _, program = nvrtc.nvrtcCreateProgram(source_text(job), path, len(served), [*served.values()], [*served])
    try:
        nvrtc.nvrtcSetFlowCallback(program, _POLL, ctypes.addressof(stop))
        for instance in job.options.instances:
            nvrtc.nvrtcAddNameExpression(program, instance.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [*map(os.fsencode, flags)])
        if stop.value:
            raise CancelledError
        yield program, status == nvrtc.nvrtcResult.NVRTC_SUCCESS
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _failure(job: Job, headers: Headers, stop: StopFlag, log: str) -> CompileError:
    if is_assembler_error(log):
        # ptxas names a line of PTX that NVRTC does not hand out, so make it again with the source's lines.
        traced = replace(job, options=replace(job.options, line_info=True))
        with _compiled(traced, headers, stop, f"-arch={job.target.name.replace('sm', 'compute')}") as (
            program,
            _,
        ):
            try:
                link.assemble(job, _text(program, "PTX"))
            except CompileError as error:
                return CompileError(
                    str(error).replace(f"{source_folder(job)}/{job.source.name}", job.source.name)
                )
    return compile_error(job.source.name, log)


def compile_cuda(job: Job, headers: Headers, stop: StopFlag) -> Binary:
    with _compiled(job, headers, stop) as (program, compiled):
        log = _text(program, "ProgramLog")
        if not compiled:
            raise _failure(job, headers, stop, log)
        lowered = (nvrtc.nvrtcGetLoweredName(program, name.encode())[1] for name in job.options.instances)
        instances = {
            symbol.decode(): name for symbol, name in zip(lowered, job.options.instances, strict=True)
        }
        if job.options.link_time_optimization:
            ptx = link.optimize(job, _fetch(program, "LTOIR"))
            cubin, link_log = link.assemble(job, ptx)
            log += link_log
        else:
            ptx, cubin = _text(program, "PTX"), _fetch(program, "CUBIN")
    if not cubin:
        raise CompileError(f"{job.source.name}: the flags {' '.join(job.options.flags)} leave no cubin")
    return Binary(cubin, ptx, log, read_functions(ptx, log, job.target, instances))


def list_headers_read(job: Job, headers: Headers, stop: StopFlag) -> list[str] | None:
    """The files that the preprocessor opens, or None if it does not say."""
    with suppress(OSError), tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
        rules = Path(folder, "rules")
        # The front end's `-M`. It stops after preprocessing, which NVRTC reports as a failure.
        with _compiled(job, headers, stop, "-Xcudafe=--dependencies", f"-Xcudafe=--output={rules}"):
            paths = re.findall(r"^.*?: (/.*)$", os.fsdecode(rules.read_bytes()), re.MULTILINE)
        return [re.sub(r"\\([ #])|\$(\$)", r"\1\2", path) for path in paths[1:]] if paths else None
    return None
