"""CUDA C++ to PTX and cubin."""

from cuda.bindings import nvrtc

from kimectl.compiler.headers import search_path
from kimectl.compiler.model import Binary, Job
from kimectl.compiler.resources import read_functions
from kimectl.errors import CompileError


def _fetch(program: object, what: str) -> bytes:
    buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
    getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
    return bytes(buffer)


def compile_cuda(job: Job) -> Binary:
    flags = [
        f"-arch={job.target.name}",
        f"-std={job.options.standard}",
        "--no-cache",
        "-Xptxas=-v",
        "--frandom-seed=0",
    ]
    flags += [f"-I{folder}" for folder in search_path(job)]
    flags += [f"-D{name}={value}" for name, value in job.options.defines] + list(job.options.flags)
    _, program = nvrtc.nvrtcCreateProgram(job.source.text.encode(), job.source.name.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(log)
        ptx = _fetch(program, "PTX").rstrip(b"\0").decode()
        return Binary(_fetch(program, "CUBIN"), ptx, log, read_functions(ptx, log, {}))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
