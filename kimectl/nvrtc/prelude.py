"""The text that NVRTC reads from memory: the source, a prelude before it, and mended headers."""

import codecs
import json
import os
from collections.abc import Callable
from pathlib import Path

from kimectl.nvrtc.headers import Headers
from kimectl.nvrtc.model import Job

PRELUDE = "kimectl-options.h"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def source_text(job: Job) -> bytes:
    """NVRTC gets the source's whole path, to find includes by. `#line` keeps it out of the cubin."""
    renaming = "" if job.options.keeps_paths else f"#line 1 {_quoted(job.source.name)}\n"
    return os.fsencode(renaming) + job.source.text.encode()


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
