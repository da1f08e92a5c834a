"""The compiler's process: NVRTC and nvJitLink through ctypes, each opened by its path.

It runs as a script and imports only a little of the standard library, so that it starts in milliseconds.
"""

import ctypes
import marshal
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

_PR_SET_PDEATHSIG, _SIGKILL = 1, 9


def _array(words: list[bytes]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(words))(*words)


def _fetch(library: ctypes.CDLL, getter: str, handle: c_void_p) -> bytes:
    """Empty if there is no such output."""
    size = c_size_t()
    if library[f"{getter}Size"](handle, byref(size)) or not size.value:
        return b""
    buffer = ctypes.create_string_buffer(size.value)
    if status := library[getter](handle, buffer):
        raise OSError(f"{getter} failed with status {status}")
    return buffer.raw


def _open_nvrtc(path: str) -> ctypes.CDLL:
    """NVRTC asks for its builtins by name alone, which finds its own folder's only if that is open."""
    nvrtc, major, minor = ctypes.CDLL(path), c_int(), c_int()
    nvrtc.nvrtcVersion(byref(major), byref(minor))
    folder = os.path.dirname(os.path.realpath(path))
    ctypes.CDLL(os.path.join(folder, f"libnvrtc-builtins.so.{major.value}.{minor.value}"))
    return nvrtc


def compile_program(
    path: str,
    source: bytes,
    name: bytes,
    headers: dict[bytes, bytes],
    flags: list[bytes],
    instances: list[bytes],
) -> tuple[int, dict[str, bytes], list[bytes | None]]:
    """NVRTC's status, its outputs by name, and each instance's symbol."""
    nvrtc, program = _open_nvrtc(path), c_void_p()
    served = len(headers), _array([*headers.values()]), _array([*headers])
    if status := nvrtc.nvrtcCreateProgram(byref(program), source, name, *served):
        raise OSError(f"nvrtcCreateProgram failed with status {status}")
    for instance in instances:
        nvrtc.nvrtcAddNameExpression(program, instance)
    status = nvrtc.nvrtcCompileProgram(program, len(flags), _array(flags))
    kinds = ("ProgramLog", "PTX", "CUBIN", "LTOIR")
    outputs = {kind: _fetch(nvrtc, f"nvrtcGet{kind}", program) for kind in kinds}
    symbols = []
    for instance in instances:
        nvrtc.nvrtcGetLoweredName(program, instance, byref(symbol := c_char_p()))
        symbols.append(symbol.value)
    nvrtc.nvrtcDestroyProgram(byref(program))
    return status, outputs, symbols


def link(path: str, content: bytes, kind: int, flags: list[bytes], output: str) -> tuple[int, bytes, bytes]:
    """nvJitLink's status, its `output`, and its logs."""
    library, linker = ctypes.CDLL(path), c_void_p()
    if status := library.nvJitLinkCreate(byref(linker), len(flags), _array(flags)):
        return status, b"", b""
    status = library.nvJitLinkAddData(linker, kind, content, c_size_t(len(content)), b"input")
    status = status or library.nvJitLinkComplete(linker)
    logs = ("ErrorLog",) if status else ("ErrorLog", "InfoLog")
    log = b"".join(_fetch(library, f"nvJitLinkGet{each}", linker).rstrip(b"\0") for each in logs)
    linked = b"" if status else _fetch(library, f"nvJitLinkGet{output}", linker)
    library.nvJitLinkDestroy(byref(linker))
    return status, linked, log


def enter_folder(path: str) -> None:
    os.chdir(path)


def _serve() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    with open(os.dup(1), "wb") as answers:
        # Some flags make NVRTC print. That is read only once this process has ended, so it must not block.
        os.dup2(2, 1)
        os.set_blocking(2, False)
        while size := int.from_bytes(sys.stdin.buffer.read(8)):
            function, arguments = marshal.loads(sys.stdin.buffer.read(size))
            try:
                answer = marshal.dumps(globals()[function](*arguments))
            except OSError as error:
                sys.exit(str(error))
            answers.write(len(answer).to_bytes(8) + answer)
            answers.flush()


if __name__ == "__main__":
    _serve()
