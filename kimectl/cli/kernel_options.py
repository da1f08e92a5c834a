"""The options with which `compile`, `inspect` and `gate` compile a .cu or .ptx file."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kimectl.base.errors import InputError

if TYPE_CHECKING:
    from kimectl.nvrtc.model import Options

Words = list[str] | None
Defines = Annotated[Words, Option("-D", "--define", metavar="X=V", help="Kernel: define a macro.")]
Includes = Annotated[
    list[Path] | None, Option("-I", "--include", metavar="DIR", help="Kernel: search this for headers.")
]
Instances = Annotated[
    Words, Option("--instance", metavar="NAME", help="Kernel: instantiate a template, as 'scale<float>'.")
]
Standard = Annotated[str | None, Option("--std", help="Kernel: c++11, c++14, c++17 or c++20.")]
Flags = Annotated[Words, Option("--flag", metavar="FLAG", help="Kernel: a raw compiler flag.")]


def kernel_options(
    defines: Words, folders: list[Path] | None, instances: Words, standard: str | None, flags: Words
) -> "Options":
    from kimectl.nvrtc.model import Options

    for folder in folders or ():
        if not os.path.isdir(folder):
            raise InputError(f"-I {folder}: there is no such folder")
    macros = (word.partition("=") for word in defines or ())
    return Options(
        defines=tuple((name, value if equals else "1") for name, equals, value in macros),
        include_dirs=tuple(folders or ()),
        instances=tuple(instances or ()),
        flags=tuple(flags or ()),
        standard=Options.standard if standard is None else "c++" + standard.lower().removeprefix("c++"),
    )
