"""Options in the spellings of NVRTC and of nvJitLink."""

import re
from collections.abc import Mapping
from dataclasses import replace

from kimectl.base.errors import InputError
from kimectl.nvrtc.model import Job, Options

_PTX_FIELDS = ("flags", "optimization", "max_registers", "load_caching", "debug", "line_info")
_HARMLESS_FLAGS = {"--fmad=false", "--device-as-default-execution-space", "-default-device"}
_PRE_INCLUDE = ("--pre-include", "-include")
_PREPROCESSING = (*_PRE_INCLUDE, "-D", "--define-macro", "-U", "--undefine-macro")
# Flags for the inner tools, which have options files, and those that name files or move the search.
_OPAQUE = re.compile(r"-X|--?(ptxas-options|(create-|use-)?pch|time|fdevice-time-trace|no-source-include)")


def _chosen(flags: Mapping[str, object]) -> list[str]:
    return [flag for flag, wanted in flags.items() if wanted]


def _assembler_flags(options: Options) -> list[str]:
    return _chosen(
        {
            "-Xptxas=-v": True,
            f"-Xptxas=-O{options.optimization}": options.optimization != 3 and not options.debug,
            f"-Xptxas=-dlcm={options.load_caching}": options.load_caching,
            f"-maxrregcount={options.max_registers}": options.max_registers,
            "-lineinfo": options.line_info and not options.debug,
        }
    )


def nvrtc_flags(job: Job) -> list[str]:
    options = job.options
    # A hit in NVRTC's own cache drops ptxas's log. With no seed, internal names hold the path and process id.
    always = [f"-arch={job.target.name}", f"-std={options.standard}", "--no-cache", "--frandom-seed=0"]
    switches = {
        "-use_fast_math": options.fast_math,
        "-ftz=true": options.flush_to_zero and not options.fast_math,
        "-G": options.debug,
        "-dlto": options.link_time_optimization,
    }
    return [*always, *_assembler_flags(options), *_chosen(switches), *options.flags]


def link_flags(job: Job) -> list[str]:
    options = job.options
    flags = [f"-arch={job.target.name}", "-no-cache", "-verbose", *_assembler_flags(options)]
    if options.debug:
        flags.append("-g")
    if not job.source.is_ptx:
        return [*flags, *(flag for flag in options.flags if flag.startswith("-Xptxas="))]
    return [*flags, *options.flags]


def optimizer_flags(job: Job) -> list[str]:
    """For nvJitLink's step from link-time IR to PTX, where the floating-point modes take effect."""
    options = job.options
    switches = {
        "-ftz=1": options.flush_to_zero or options.fast_math,
        "-prec-div=0": options.fast_math,
        "-prec-sqrt=0": options.fast_math,
    }
    return [*link_flags(job), "-lto", "-ptx", *_chosen(switches)]


def pre_included(options: Options) -> list[str]:
    """The headers that flags name, after `=` or in the next flag."""
    names = []
    for flag, following in zip(options.flags, (*options.flags[1:], ""), strict=False):
        option, equals, name = flag.strip().partition("=")
        if option in _PRE_INCLUDE:
            names.append(name if equals else following.strip())
    return names


def without_preprocessing(options: Options) -> Options:
    """For a source that has been preprocessed, whose macros and headers must not apply twice."""
    flags, is_value = [], False
    for flag in options.flags:
        if not is_value and not flag.strip().startswith(_PREPROCESSING):
            flags.append(flag)
        is_value = flag.strip() in _PREPROCESSING
    return replace(options, defines=(), flags=tuple(flags))


def is_cacheable(options: Options) -> bool:
    """Whether the header scan sees every file that the compile reads, and the compile writes none."""
    return not any(_OPAQUE.match(flag.strip()) for flag in options.flags)


def names_files(options: Options) -> bool:
    """Whether a flag may hold a path, which would be relative to the current folder."""
    return bool(pre_included(options)) or not is_cacheable(options)


def changes_compiler(options: Options) -> bool:
    """After -G or -Ofc, NVRTC gives other code for later jobs in its process. Any untried flag may do so."""
    return options.debug or not _HARMLESS_FLAGS.issuperset(options.flags)


def check_ptx_options(job: Job) -> None:
    """Refuses options that only C++ has. Include folders are harmless, as PTX includes nothing."""
    defaults = vars(Options(include_dirs=job.options.include_dirs))
    for name, value in vars(job.options).items():
        if name not in _PTX_FIELDS and value != defaults[name]:
            raise InputError(
                f"{job.source.name} is PTX, so the option '{name.replace('_', ' ')}' does not apply"
            )
