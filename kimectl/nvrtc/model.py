"""What goes into the compiler, and what comes out."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from kimectl.base.errors import InputError, suggest
from kimectl.base.files import StrPath, read_file
from kimectl.base.targets import Target

MAX_SOURCE_BYTES = 64 << 20
STANDARDS = ("c++11", "c++14", "c++17", "c++20")
LOAD_CACHING = ("ca", "cg", "cs", "lu", "cv")
_PATH_FLAGS = ("-G", "--device-debug", "-lineinfo", "--generate-line-info")
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_COMMENT_OR_STRING = re.compile(
    r"""//.*|/\*(?s:.*?)\*/|R"([^\s(]*)\((?s:.*?)\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
)


@dataclass(frozen=True)
class Source:
    """CUDA C++, or PTX if `name` ends in .ptx. `folder` serves its quoted includes.

    A user's source may hold host code, which is then skipped. A generated one is compiled as it is.
    """

    text: str
    name: str = "kernel.cu"
    folder: Path | None = None
    from_user: bool = False

    @property
    def is_ptx(self) -> bool:
        return self.name.lower().endswith(".ptx")


def _without_stray_bytes(found: re.Match[str]) -> str:
    """A comment in another encoding means nothing, and a string keeps its bytes as escapes."""
    if found[0].startswith("R"):
        return found[0]
    is_comment = found[0].startswith("/")
    return _STRAY_BYTE.sub(lambda byte: "?" if is_comment else f"\\{ord(byte[0]) & 0xFF:o}", found[0])


def read_source(path: StrPath) -> Source:
    content, file = read_file(path, MAX_SOURCE_BYTES, "a source"), Path(path)
    text = content.decode("utf-8-sig", errors="surrogateescape").replace("\r\n", "\n")
    if _STRAY_BYTE.search(text):
        text = _COMMENT_OR_STRING.sub(_without_stray_bytes, text)
    if stray := _STRAY_BYTE.search(text):
        line = text.count("\n", 0, stray.start()) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8")
    return Source(text, file.name, file.absolute().parent, from_user=True)


@dataclass(frozen=True)
class Options:
    """`instances` names template kernels, such as `scale<float, 4>`. `flags` reach the compiler as given."""

    defines: tuple[tuple[str, str], ...] = ()
    include_dirs: tuple[Path, ...] = ()
    instances: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    standard: str = "c++17"
    optimization: int = 3
    fast_math: bool = False
    flush_to_zero: bool = False
    max_registers: int | None = None
    load_caching: str | None = None
    debug: bool = False
    line_info: bool = False
    link_time_optimization: bool = False

    @property
    def keeps_paths(self) -> bool:
        """Whether the cubin names the source's and headers' folders, for debuggers and profilers."""
        return self.debug or self.line_info or any(flag.strip() in _PATH_FLAGS for flag in self.flags)

    def __post_init__(self) -> None:
        for flag in map(str.strip, self.flags):  # as NVRTC does
            if "\0" in flag:
                raise InputError(f"the flag {flag!r} holds a NUL character")
            if flag.startswith(("-I", "--include-path")):
                raise InputError(
                    f"the flag {flag} would hide headers from the cache; give the folder with -I"
                )
            if flag.startswith(("-arch", "--gpu-architecture")):
                raise InputError(f"the flag {flag} would replace the target; choose that with --arch")
        if self.debug and self.link_time_optimization:
            raise InputError("debug info and link-time optimisation exclude each other")
        for name, value in self.defines:
            if not re.fullmatch(r"[A-Za-z_]\w*(\([\w, .]*\))?", name, re.ASCII):
                raise InputError(f"cannot define {name!r}: it is not a macro's name")
            if re.search(r"[\n\r\0]|/\*|\\\s*$", value):
                raise InputError(f"cannot define {name}: its value must be one line, with no comment")
        if self.standard not in STANDARDS:
            raise InputError(f"unknown C++ standard '{self.standard}'; choose from {', '.join(STANDARDS)}")
        if self.optimization not in range(4):
            raise InputError(f"the optimisation level is 0, 1, 2 or 3, not {self.optimization}")
        if self.max_registers is not None and not 16 <= self.max_registers <= 255:
            raise InputError(f"the register cap is from 16 to 255, not {self.max_registers}")
        if self.load_caching not in (None, *LOAD_CACHING):
            choices = ", ".join(LOAD_CACHING)
            raise InputError(f"unknown load caching '{self.load_caching}'; choose from {choices}")


@dataclass(frozen=True)
class Job:
    source: Source
    target: Target
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class Function:
    """A kernel. `name` is as the source spells it, and `symbol` as the driver knows it.

    `spill_bytes` adds spill stores and loads, `shared_bytes` is static shared memory, and
    `max_threads` comes from `__launch_bounds__`, `.maxntid` or `.reqntid`.
    """

    name: str
    symbol: str
    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int
    parameter_bytes: tuple[int, ...]
    max_threads: int | None


@dataclass(frozen=True)
class Skipped:
    """What was left out of a file that was written for nvcc. Code is given as `name (file:line)`.

    `in_headers` counts the host code in the file's own headers. `templates` lists the launches whose template
    arguments are not known, and the kernel templates that have no instance.
    """

    headers: tuple[str, ...] = ()
    host_code: tuple[str, ...] = ()
    in_headers: int = 0
    templates: tuple[str, ...] = ()


@dataclass(frozen=True)
class Binary:
    cubin: bytes = field(repr=False)
    ptx: str = field(repr=False)
    log: str = field(repr=False)
    functions: tuple[Function, ...]
    skipped: Skipped = Skipped()

    @property
    def serialises_wgmma(self) -> bool:
        return "Performance Loss" in self.log

    def function(self, name: str | None = None) -> Function:
        """The kernel with this name or symbol, or with no name the only one."""
        names = [function.name for function in self.functions]
        if name is None:
            if len(names) == 1:
                return self.functions[0]
            raise InputError(f"the source has {len(names)} kernels, so name one: {', '.join(names)}")
        for function in self.functions:
            if "".join(name.split()) in ("".join(function.name.split()), function.symbol):
                return function
        if overloads := [known for known in names if known.startswith(f"{name}(")]:
            raise InputError(f"the kernel '{name}' is overloaded, so name one: {'; '.join(overloads)}")
        if instances := [known for known in names if known.startswith(f"{name}<")]:
            raise InputError(
                f"the kernel '{name}' is a template, so name an instance: {'; '.join(instances)}"
            )
        raise InputError(f"the source has no kernel '{name}'{suggest(name, names)}")
