"""CUDA C++ to PTX and cubin through NVRTC, which reads the source and a prelude from memory."""

import codecs
import json
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kimectl.base.errors import CompileError, MachineError
from kimectl.base.libraries import find_library
from kimectl.nvrtc import link, native
from kimectl.nvrtc.diagnostics import check_machine, compile_error, is_assembler_error, text_of
from kimectl.nvrtc.flags import names_files, nvrtc_flags
from kimectl.nvrtc.headers import Headers, search_path, source_folder
from kimectl.nvrtc.isolated import Compiler
from kimectl.nvrtc.model import Binary, Job
from kimectl.nvrtc.resources import read_functions

PRELUDE = "kimectl-options.h"

# The statuses that say nothing of the source or the flags.
_FAULTS = {1: "is out of memory", 7: "cannot use its builtins", 11: "had an internal error"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def source_text(job: Job) -> bytes:
    """NVRTC gets the source's whole path, to find includes by. `#line` keeps it out of the cubin."""
    renaming = "" if job.options.keeps_paths else f"#line 1 {_quoted(job.source.name)}\n"
    return os.fsencode(renaming) + job.source.text.encode(errors="surrogateescape")


def _prelude(job: Job, headers: Headers) -> bytes:
    # With -D, a macro such as T or N would also rewrite NVRTC's built-in header.
    lines = [f"#define {name} {value}" for name, value in dict(job.options.defines).items()]
    # The built-in assert would put a header's whole path in the cubin.
    file = "__FILE__" if job.options.keeps_paths else _quoted(f"{job.source.name} or a header")
    check = f"((e) ? (void)0 : __assertfail(#e, {file}, __LINE__, __PRETTY_FUNCTION__, 1))"
    lines += ["#undef assert", "#ifdef NDEBUG", "#define assert(e) ((void)0)", "#else"]
    lines += [f"#define assert(e) {check}", "#endif"]
    if headers.includes("cutlass/gemm/collective/", "cutlass/epilogue/collective/"):
        lines.append("#include <cutlass_std.h>")
    return os.fsencode("\n".join(lines) + "\n")


def memory_headers(job: Job, headers: Headers, spell: Callable[[str], str]) -> dict[bytes, bytes]:
    """The prelude, and copies of headers without their BOM, by the names that includes spell."""
    served = {PRELUDE.encode(): _prelude(job, headers)}
    for include, path in headers.paths.items():
        if path in headers.with_bom:
            meanings = {other for spelled, other in headers.paths.items() if spelled.name == include.name}
            if len(meanings) == 1:
                # Every spelling leads to one copy, which keeps `#pragma once` and its own folder.
                copy = os.fsencode(spell(os.path.normpath(path)))
                served[os.fsencode(include.name)] = b'#include "%s"\n' % copy
                served[copy] = Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
    return served


@dataclass(frozen=True)
class Program:
    compiled: bool
    log: str
    ptx: str
    cubin: bytes
    link_time_ir: bytes
    instances: dict[str, str]  # by symbol


def run_program(
    compiler: Compiler,
    job: Job,
    headers: Headers,
    *extra: str,
    spell: Callable[[str], str] = str,
    served: Mapping[bytes, bytes] | None = None,
    around: tuple[str, str] = ("", ""),
) -> Program:
    """`spell` gives the name by which NVRTC is told of a path.

    `served` holds more headers by name, and `around` the code before and after the prelude's macros.
    """
    in_memory = {**memory_headers(job, headers, spell), **(served or {})}
    in_memory[PRELUDE.encode()] = in_memory[PRELUDE.encode()].join(map(str.encode, around))
    flags = [
        f"--pre-include={PRELUDE}",
        *nvrtc_flags(job),
        *(f"-I{spell(path)}" for path in search_path(job)),
        *extra,
    ]
    # These headers declare functions with no execution space.
    if headers.includes("cutlass/", "cute/", "cuda.h") and "-default-device" not in flags:
        flags.append("-default-device")
    status, outputs, symbols = compiler.call(
        native.compile_program,
        str(find_library("nvrtc").path),
        source_text(job),
        os.fsencode(spell(os.path.join(source_folder(job), job.source.name))),
        in_memory,
        [*map(os.fsencode, flags)],
        [instance.encode() for instance in job.options.instances],
    )
    log = text_of(outputs["ProgramLog"])
    if status in _FAULTS:
        raise MachineError(f"NVRTC {_FAULTS[status]}. {log}".strip())
    if status:
        check_machine(log)
    named = zip(symbols, job.options.instances, strict=True)
    return Program(
        compiled=not status,
        log=log,
        ptx=text_of(outputs["PTX"]),
        cubin=outputs["CUBIN"],
        link_time_ir=outputs["LTOIR"],
        instances={symbol.decode(): name for symbol, name in named if symbol},
    )


def _failure(compiler: Compiler, job: Job, headers: Headers, log: str) -> CompileError:
    if is_assembler_error(log):
        # ptxas names a line of PTX that NVRTC does not hand out, so make it again with the source's lines.
        traced = replace(job, options=replace(job.options, line_info=True))
        program = run_program(compiler, traced, headers, f"-arch={job.target.name.replace('sm', 'compute')}")
        try:
            link.assemble(compiler, job, program.ptx)
        except CompileError as error:
            return CompileError(
                str(error).replace(f"{source_folder(job)}/{job.source.name}", job.source.name)
            )
    return compile_error(job.source.name, log)


def _compile(compiler: Compiler, job: Job, headers: Headers, spell: Callable[[str], str] = str) -> Binary:
    return finish(compiler, job, headers, run_program(compiler, job, headers, spell=spell))


def finish(compiler: Compiler, job: Job, headers: Headers, program: Program) -> Binary:
    """The binary of a program that NVRTC has run on, or its error."""
    if not program.compiled:
        raise _failure(compiler, job, headers, program.log)
    ptx, cubin, log = program.ptx, program.cubin, program.log
    if job.options.link_time_optimization:
        ptx = link.optimize(compiler, job, program.link_time_ir)
        cubin, link_log = link.assemble(compiler, job, ptx)
        log += link_log
    if not cubin:
        raise CompileError(f"{job.source.name}: the flags {' '.join(job.options.flags)} leave no cubin")
    return Binary(cubin, ptx, log, read_functions(ptx, log, job.target, program.instances))


def compile_cuda(compiler: Compiler, job: Job, headers: Headers) -> Binary:
    """A header's `__FILE__` is its path, and cannot be redefined. A cubin that holds one is made again."""
    binary = _compile(compiler, job, headers)
    folders = [source_folder(job), *search_path(job)]
    if job.options.keeps_paths or names_files(job.options):
        return binary
    if not any(os.fsencode(f"{folder}/") in binary.cubin for folder in folders):
        return binary
    links = {f"include{number}" if number else "source": folder for number, folder in enumerate(folders)}

    def spell(path: str) -> str:
        # The innermost folder, since one may lie in another on this machine only.
        within = [name for name, folder in links.items() if Path(path).is_relative_to(folder)]
        name = max(within, key=lambda name: len(links[name]), default=None)
        return str(name / Path(path).relative_to(links[name])) if name else path

    try:
        with tempfile.TemporaryDirectory(prefix="kimectl-") as root:
            for name, folder in links.items():
                os.symlink(folder, os.path.join(root, name))
            compiler.call(native.enter_folder, root)
            return _compile(compiler, job, headers, spell)
    except OSError as error:
        raise MachineError(f"cannot use a temporary folder: {error}") from None
    finally:
        compiler.stop()


def list_headers_read(compiler: Compiler, job: Job, headers: Headers) -> list[str] | None:
    """The files that the preprocessor opens, or None if it does not say."""
    with suppress(OSError), tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
        rules = Path(folder, "rules")
        # The front end's `-M`. It stops after preprocessing, which NVRTC reports as a failure.
        run_program(compiler, job, headers, "-Xcudafe=--dependencies", f"-Xcudafe=--output={rules}")
        escaped = re.findall(r"^.*?: (.*)$", os.fsdecode(rules.read_bytes()), re.MULTILINE)
        paths = [re.sub(r"\\([ #])|\$(\$)", r"\1\2", path) for path in escaped]
        # A pre-included header's path may be relative, and one in memory is no file.
        files = [os.path.join(os.getcwd(), path) for path in paths[1:] if os.path.isfile(path)]
        return files if paths else None
    return None
