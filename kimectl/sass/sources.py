"""From a compiled kernel back to its source: a text that compiles alone, and each instruction's line."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import replace

from kimectl.base.errors import InputError, KimeError
from kimectl.nvrtc.build import compile_source
from kimectl.nvrtc.headers import source_folder
from kimectl.nvrtc.model import Job, Options
from kimectl.sass.cubin import code_hashes
from kimectl.sass.diff import diff_lines
from kimectl.sass.files import KernelCode
from kimectl.sass.listing import Instruction, read_sass

_DEFAULT_DEVICE = "--device-as-default-execution-space"
_SPELLINGS = {
    "standard": "--std",
    "optimization": "--optimize",
    "fast_math": "--fast-math",
    "flush_to_zero": "--ftz",
    "max_registers": "--max-registers",
    "load_caching": "--load-caching",
    "debug": "--debug",
    "link_time_optimization": "--lto",
}
_FAILS = "its source does not compile here"
_DIFFERS = "its source compiles to other code here, as with other headers or another NVRTC"
_INCLUDE = re.compile(r'^([ \t]*#[ \t]*include[ \t]*)(?:"([^"\n]+)"|<([^>\n]+)>)', re.MULTILINE)


def instructions(kernel: KernelCode) -> tuple[Instruction, ...]:
    return read_sass(kernel.cubin, kernel.function.name).reached_from(kernel.function.symbol)


def traced_instructions(kernel: KernelCode, warn: Callable[[str], None]) -> tuple[Instruction, ...]:
    """With their lines. A second compile supplies those, provided that it gives the same instructions."""
    code = instructions(kernel)
    if any(each.places for each in code):
        return code
    cause = "it was compiled without --line-info"
    if job := kernel.job:
        try:
            binary = compile_source(replace(job, options=replace(job.options, line_info=True)))
            symbol = binary.function(kernel.function.symbol).symbol
        except KimeError as error:
            cause = f"{_FAILS}: {error}"
        else:
            traced = read_sass(binary.cubin, job.source.name).reached_from(symbol)
            if diff_lines(code, traced):
                cause = _DIFFERS
            elif any(each.places for each in traced):
                return traced
    warn(f"{kernel.function.name} is shown without source lines: {cause}")
    return code


def known_texts(kernel: KernelCode) -> dict[str, str]:
    """Its source, under the path that its lines name. A plan's is on no disk."""
    job = kernel.job
    return {os.path.join(source_folder(job), job.source.name): job.source.text} if job else {}


def standalone_source(kernel: KernelCode, warn: Callable[[str], None]) -> str:
    """Its source, with the macros, instances and headers that options supplied written into it."""
    if not (job := kernel.job):
        raise InputError(
            f"a cubin holds no source; `--sass {shlex.quote(kernel.function.name)}` shows its code"
        )
    if doubt := _mismatch(job, kernel.cubin):
        warn(f"this text may not give the code of {kernel.function.name}: {doubt}")
    options, head = job.options, []
    if flags := _option_words(options):
        head.append(f"// For the very same instructions, compile it with {ascii(shlex.join(flags))[1:-1]}.")
    if job.source.is_ptx:
        return "\n".join([*head, job.source.text])
    head += [f"#define {name} {value}" for name, value in options.defines]
    if _DEFAULT_DEVICE in options.flags:
        head.append("#include <cuda.h>  // makes functions with no execution space device functions")
    if head:
        head.append(f"#line 1 {json.dumps(job.source.name, ensure_ascii=False)}")
    tail = [line for line in map(_instance_line, options.instances) if line not in job.source.text]
    return "\n".join([*head, _with_whole_paths(job).rstrip("\n"), *tail])


def _mismatch(job: Job, cubin: bytes) -> str:
    """A plan holds no headers, so those on the disk may be others than it was built with."""
    try:
        again = compile_source(job).cubin
    except KimeError as error:
        return f"{_FAILS}: {error}"
    return "" if code_hashes(again, job.source.name) == code_hashes(cubin, job.source.name) else _DIFFERS


def _instance_line(instance: str) -> str:
    """An explicit instantiation could repeat the source's own, and cannot reach an unnamed namespace."""
    name = f"kimectl_instance_{hashlib.sha256(instance.encode()).hexdigest()[:8]}"
    return f"inline __device__ void {name}() {{ (void)&{instance}; }}"


def _option_words(options: Options) -> list[str]:
    """Those that no line of a source can stand for, as `kimectl compile` spells them."""
    chosen = {name: getattr(options, name) for name in _SPELLINGS}
    words = [
        _SPELLINGS[name] if value is True else f"{_SPELLINGS[name]}={value}"
        for name, value in chosen.items()
        if value != getattr(Options, name)
    ]
    return words + [f"--flag={flag}" for flag in options.flags if flag != _DEFAULT_DEVICE]


def _with_whole_paths(job: Job) -> str:
    """The text will be saved in some other folder than its own headers."""

    def whole(include: re.Match[str]) -> str:
        for folder in filter(None, (job.source.folder if include[2] else None, *job.options.include_dirs)):
            path = os.path.realpath(folder / (include[2] or include[3]))
            if os.path.isfile(path) and path.isprintable() and '"' not in path:
                return f'{include[1]}"{path}"'
        return include[0]

    return _INCLUDE.sub(whole, job.source.text)
