"""`kimectl.compile_kernel`, and the kernel that it returns."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from kimectl.base.errors import InputError, MachineError, suggest
from kimectl.base.files import StrPath
from kimectl.base.parameters import ARCH, BY_NAME, FLAG, PATH, TEXT, WHOLE, Kind, expect
from kimectl.custom.arguments import bind_values
from kimectl.custom.loaded import LoadedKernel
from kimectl.nvrtc.architectures import parse_architecture
from kimectl.nvrtc.build import compile_source
from kimectl.nvrtc.launch_config import LaunchConfig, changed, check_launch
from kimectl.nvrtc.model import Function, Job, Options, Skipped, Source, read_source
from kimectl.nvrtc.resources import Signature, read_signature
from kimectl.runtime.core.device import find_gpu, present_target

_CONFIG = Kind("a kimectl.LaunchConfig", lambda value: isinstance(value, LaunchConfig))
_OPTIONS = {
    "standard": TEXT,
    "optimization": WHOLE,
    "max_registers": WHOLE.or_none(),
    "load_caching": TEXT.or_none(),
    **{each.name: FLAG for each in fields(Options) if isinstance(each.default, bool)},
}


@dataclass(eq=False)
class CompiledKernel:
    """One kernel's code for one architecture. It holds nothing on a GPU. `config` may be set at any time."""

    arch: str
    options: Options
    resources: Function
    signature: Signature = field(repr=False)
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)
    log: str = field(repr=False)
    config: LaunchConfig | None = None
    skipped: Skipped = field(default=Skipped(), repr=False)

    @property
    def name(self) -> str:
        return self.resources.name

    def check(self, *arguments: Any, **changes: Any) -> None:
        """Raises what a launch would of these arguments' types and of the configuration, with no GPU."""
        check_launch(
            self.resources, self.signature, parse_architecture(self.arch), changed(self.config, changes)
        )
        bind_values(self.name, self.signature.parameters, arguments)

    def load(self, device: object = "cuda") -> LoadedKernel:
        """Loads it into the primary context of `cuda` or `cuda:N`, with its present configuration."""
        if str(device) == "cpu":
            raise InputError(f"{self.name} runs only on a GPU; use cuda or cuda:N")
        gpu = find_gpu(str(device))
        if not parse_architecture(self.arch).runs_on(gpu.capability):
            raise MachineError(
                f"{self.name} was compiled for {self.arch}, but the {gpu.name} is {gpu.arch}; "
                f"compile it again with arch='{gpu.target.name}'"
            )
        return LoadedKernel(self.cubin, self.resources, self.signature, gpu, self.config)


def compile_kernel(
    source: StrPath,
    function: str | None = None,
    arch: str | None = None,
    *,
    defines: Mapping[str, object] | None = None,
    include_dirs: StrPath | Sequence[StrPath] = (),
    flags: str | Sequence[str] = (),
    config: LaunchConfig | None = None,
    **options: Any,
) -> CompiledKernel:
    """Compiles CUDA C++ or PTX, given as a path or as text. It needs no GPU.

    `function` names one of several kernels, or a template's instance such as `scale<float>`. `options` are
    `standard`, `optimization`, `fast_math`, `flush_to_zero`, `max_registers`, `load_caching`, `debug`,
    `line_info` and `link_time_optimization`.
    """
    expect(TEXT.or_none(), function=function)
    expect(ARCH.or_none(), arch=arch)
    expect(BY_NAME.or_none(), defines=defines)
    expect(PATH.or_several(), include_dirs=include_dirs)
    expect(TEXT.or_several(), flags=flags)
    expect(_CONFIG.or_none(), config=config)
    for name, value in options.items():
        if name not in _OPTIONS:
            raise InputError(f"the compiler has no option '{name}'{suggest(name, _OPTIONS)}")
        expect(_OPTIONS[name], **{name: value})
    folders = tuple(
        map(Path, [include_dirs] if isinstance(include_dirs, str | os.PathLike) else include_dirs)
    )
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise InputError(f"include_dirs: there is no folder {missing[0]}")
    # True must become 1, which the preprocessor knows.
    macros = {
        name: int(value) if isinstance(value, bool) else value for name, value in (defines or {}).items()
    }
    chosen = Options(
        tuple((name, "1" if value is None else str(value)) for name, value in macros.items()),
        folders,
        (function,) if function and function.rstrip().endswith(">") else (),
        (flags,) if isinstance(flags, str) else tuple(flags),
        **options,
    )
    target = present_target() if arch is None else parse_architecture(str(arch))
    binary = compile_source(Job(_read(source), target, chosen))
    found = binary.function(function)
    signature = read_signature(binary.ptx, found)
    return CompiledKernel(
        target.name, chosen, found, signature, binary.ptx, binary.cubin, binary.log, config, binary.skipped
    )


def _read(source: StrPath) -> Source:
    """A string is code if it has a brace or a line break, unless it names a file."""
    if not isinstance(source, str) or not re.search(r"[{\n]", source) or os.path.isfile(source):
        return read_source(source)
    text = source.removeprefix("\ufeff").replace("\r\n", "\n")
    is_ptx = re.search(r"^[ \t]*\.version\s+\d", text, re.MULTILINE)
    return Source(text, "kernel.ptx" if is_ptx else "kernel.cu", from_user=True)
