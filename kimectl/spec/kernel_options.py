"""How a user's kernel is compiled: its type macros, and the options of `kimectl compile`."""

import re
from collections.abc import Collection
from pathlib import Path

from kimectl.base.dtypes import DType, find_dtype
from kimectl.base.errors import suggest
from kimectl.base.sizes import names_in
from kimectl.spec import limits
from kimectl.spec.arithmetic import Names, read_integer, read_size
from kimectl.spec.entry import Entry
from kimectl.spec.model import KernelOptions

_SWITCHES = ("fast_math", "flush_to_zero", "debug", "line_info", "link_time_optimization")
OPTION_KEYS = (
    "standard",
    "optimization",
    "max_registers",
    "load_caching",
    *_SWITCHES,
    "defines",
    "include_dirs",
    "flags",
)
_FOR_ASSEMBLER = ("-Xptxas", "--ptxas-options", "-ptxas-options")
_ASSEMBLER_SETTING = re.compile(
    r"--?(O\d?|opt-level|v|verbose|[df][ls]cm|(def|force)-(load|store)-cache|maxrregcount|fmad|Werror"
    r"|regUsageLevel|register-usage-level|allow-expensive-optimizations|warn(ing)?-[a-z-]+)(=\w+)?"
)
_MAY_WRITE = re.compile(r"-X|--?((create-|use-)?pch|time|fdevice-time-trace)")


def read_types(section: Entry, tensors: Collection[str], macros: Collection[str]) -> dict[str, str | DType]:
    """Each name, with the dtype that it stands for or with the tensor that has that dtype."""
    types: dict[str, str | DType] = {}
    for name, entry in section.named().items():
        if name in macros:
            raise entry.error(f"'{name}' is already a macro")
        word = entry.label("a tensor's name or a dtype")
        if not (found := word if word in tensors else find_dtype(word)):
            known = [*tensors, *map(str, DType)]
            raise entry.error(f"{word[:60]!r} is no tensor of the kernel and no dtype{suggest(word, known)}")
        types[name] = found
    return types


def read_options(
    section: Entry, names: Names, tuned: Collection[str], macros: Collection[str], folder: Path
) -> KernelOptions:
    """Only their types are checked here. The compiler's own rules are applied when a plan is built."""
    fields = section.fields(OPTION_KEYS, required=())
    given = {key: entry for key, entry in fields.items() if entry.value is not None}
    plain: dict[str, str | int | bool] = {key: True for key in _SWITCHES if fields[key].boolean()}
    if "standard" in given:
        plain["standard"] = "c++" + given["standard"].label("a standard").lower().removeprefix("c++")
    if "load_caching" in given:
        plain["load_caching"] = given["load_caching"].label("a word such as cg")
    if "optimization" in given:
        plain["optimization"] = read_integer(given["optimization"], names, 0, 3)
    registers = read_size(given["max_registers"], names) if "max_registers" in given else None
    if registers is not None and not names_in(registers) <= set(tuned):
        raise given["max_registers"].error("max_registers may use tuned macros, but no bucketed dim")
    defines = {}
    for name, entry in fields["defines"].named().items():
        if name in macros:
            raise entry.error(f"'{name}' is already a macro")
        kind = "a macro's text"
        defines[name] = "1" if entry.value is None else entry.text(kind) and entry.label(kind)
    for key in ("include_dirs", "flags"):
        fields[key].check_count(len(fields[key].items()), limits.NAMES)
    return KernelOptions(
        plain,
        registers,
        defines,
        tuple(folder / item.label("a folder") for item in fields["include_dirs"].items()),
        _flags(fields["flags"]),
        section.place,
    )


def _flags(section: Entry) -> tuple[str, ...]:
    """A spec is data, and a plan carries it. Building or inspecting either must not write where it says."""
    flags = tuple(item.label("a flag") for item in section.items())
    words = map(str.strip, flags)
    for flag in words:
        option, equals, value = flag.partition("=")
        if option in _FOR_ASSEMBLER:
            is_safe = bool(_ASSEMBLER_SETTING.fullmatch(value if equals else next(words, "")))
        else:
            is_safe = not _MAY_WRITE.match(flag)
        if not is_safe:
            raise section.error(
                f"the flag {flag[:60]!r} could write files, so a spec cannot have it; "
                "of the inner tools' flags, it takes ptxas's settings, such as -Xptxas=-O1"
            )
    return flags
