"""Compiling jobs, through the cache."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import astuple, replace
from pathlib import Path

from kimectl.base.errors import CompileError, MachineError
from kimectl.base.libraries import find_library
from kimectl.nvrtc import cuda as nvrtc
from kimectl.nvrtc import link
from kimectl.nvrtc.cache import open_cache
from kimectl.nvrtc.diagnostics import could_be_host_code
from kimectl.nvrtc.flags import changes_compiler, check_ptx_options, is_cacheable
from kimectl.nvrtc.headers import Headers, find_headers, possible_names, search_path, source_folder
from kimectl.nvrtc.isolated import Compiler
from kimectl.nvrtc.model import Binary, Function, Job, Skipped
from kimectl.nvrtc.resources import read_functions

# Raise it when the same job would give another entry: a new flag, field or layout.
_ENTRY_FORMAT = 7
_MOST_COMPILERS = 32  # each takes some 30 MB


def _key(job: Job, digest: str, headers: Headers) -> str:
    source, options = job.source, job.options
    libraries = [] if source.is_ptx else ["nvrtc"]
    if source.is_ptx or options.link_time_optimization:
        libraries.append("nvJitLink")
    parts = (
        (_ENTRY_FORMAT, [find_library(name).version for name in libraries], job.target.name),
        (source.text, source.name, digest, vars(options) | {"include_dirs": None}),
        [source_folder(job), *search_path(job), *headers.paths.values()] if options.keeps_paths else None,
    )
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _pack(binary: Binary, macro_names: tuple[str, ...], digest: str) -> bytes:
    head = json.dumps(
        [macro_names, digest, binary.log, [*map(astuple, binary.functions)], astuple(binary.skipped)]
    )
    return b"\0".join((head.encode(), binary.ptx.encode(), binary.cubin))


def _unpack(job: Job, entry: bytes) -> Binary | None:
    """None if a header that only a macro names, and that the key therefore misses, has changed."""
    head, ptx, cubin = entry.split(b"\0", 2)
    macro_names, digest, log, rows, (headers, host_code, in_headers, templates) = json.loads(head)
    if macro_names and find_headers(job, macro_names).digest != digest:
        return None
    functions = (Function(*row) for row in rows)
    return Binary(
        cubin,
        ptx.decode(),
        log,
        tuple(replace(function, parameter_bytes=tuple(function.parameter_bytes)) for function in functions),
        Skipped(tuple(headers), tuple(host_code), in_headers, tuple(templates)),
    )


def _check_source(job: Job) -> None:
    text = job.source.text
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise CompileError(
            f"{job.source.name}:{line}: a NUL character; is the file binary, or saved as UTF-16?"
        )
    if job.source.is_ptx:
        check_ptx_options(job)


def _build(compiler: Compiler, job: Job, headers: Headers) -> tuple[Binary, bytes | None]:
    """The binary, and its cache entry unless it is unknown what went into it."""
    if job.source.is_ptx:
        cubin, log = link.assemble(compiler, job, job.source.text)
        binary = Binary(cubin, job.source.text, log, read_functions(job.source.text, log, job.target, {}))
        return binary, _pack(binary, (), headers.digest)
    read = nvrtc.list_headers_read(compiler, job, headers) if headers.by_macro else []
    macro_names = possible_names(job, read, headers) if read else ()
    expanded = find_headers(job, macro_names) if macro_names else headers
    binary = nvrtc.compile_cuda(compiler, job, expanded)
    # A header may have been saved during the compile.
    before = {(): headers.digest, macro_names: expanded.digest}
    steady = all(find_headers(job, names).digest == digest for names, digest in before.items())
    return binary, _pack(binary, macro_names, expanded.digest) if steady and read is not None else None


def _cached(job: Job, key: str, build: Callable[[], tuple[Binary, bytes | None]]) -> Binary:
    cache = open_cache()
    if (entry := cache.read(key)) and (binary := _unpack(job, entry)):
        return binary
    binary, entry = build()
    if entry and binary.functions and is_cacheable(job.options):
        cache.write(key, entry)
    return binary


def _splitter_digest() -> str:
    """Of the code and the grammar that decide what a device half holds."""
    from importlib.metadata import version

    modules = sorted(Path(__file__).with_name("mixed").glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, modules))).hexdigest() + version("tree-sitter-cuda")


def _device_half(compiler: Compiler, job: Job, headers: Headers) -> Binary:
    """It is keyed on the preprocessor's output, which is made afresh each time."""
    from kimectl.nvrtc.mixed.unit import preprocess

    def build() -> tuple[Binary, bytes]:
        from kimectl.nvrtc.mixed.device_half import compile_device_half

        binary = compile_device_half(compiler, job, unit)
        return binary, _pack(binary, (), "")

    try:
        unit = preprocess(compiler, job)
        return _cached(job, _key(job, unit.fingerprint + _splitter_digest(), headers), build)
    finally:
        compiler.stop()


def _whole_or_half(compiler: Compiler, job: Job) -> Binary:
    """A source that NVRTC takes as it is needs no parser."""
    headers, may_mix = find_headers(job), job.source.from_user and not job.source.is_ptx
    try:
        binary = _cached(job, _key(job, headers.digest, headers), lambda: _build(compiler, job, headers))
        if binary.functions or not may_mix:
            return binary
    except CompileError as error:
        if not may_mix or not could_be_host_code(str(error)):
            raise
    if changes_compiler(job.options):
        compiler.stop()
    return _device_half(compiler, job, headers)


def _compile(compiler: Compiler, job: Job) -> Binary:
    _check_source(job)
    try:
        binary = _whole_or_half(compiler, job)
    except MachineError as error:
        compiler.stop()
        raise MachineError(f"cannot compile {job.source.name}: {error}") from None
    finally:
        if changes_compiler(job.options):
            compiler.stop()
    if not binary.functions:
        advice = (
            "define a __global__ function, or name a template's instance, as in --instance 'scale<float>'"
        )
        if binary.skipped.templates:
            advice += f". These need their arguments: {', '.join(binary.skipped.templates)}"
        raise CompileError(
            f"{job.source.name} has no kernel: {'declare a .entry' if job.source.is_ptx else advice}"
        )
    return binary


def compile_source(job: Job) -> Binary:
    with Compiler() as compiler:
        return _compile(compiler, job)


def compile_many(jobs: Iterable[Job], done: Callable[[], None] | None = None) -> list[Binary | CompileError]:
    """Results in the order of `jobs`. `done` is called once for each, in the caller's thread.

    A fault of the machine is no job's result: it ends them all.
    """
    ordered = list(jobs)
    counts = Counter(ordered)
    results: dict[Job, Binary | CompileError] = {}
    compilers = [Compiler() for _ in range(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS))]
    idle = compilers.copy()

    def work(job: Job) -> Binary | CompileError:
        compiler = idle.pop()
        try:
            return _compile(compiler, job)
        except CompileError as error:
            return error
        finally:
            idle.append(compiler)

    pool = ThreadPoolExecutor(len(compilers), "kimectl-compile")
    try:
        try:
            futures = {pool.submit(work, job): job for job in counts}
        except RuntimeError as error:  # no thread could be started
            raise MachineError(f"cannot start the compiler: {error}") from None
        for future in as_completed(futures):
            results[futures[future]] = future.result()
            if done:
                for _ in range(counts[futures[future]]):
                    done()
    finally:
        for compiler in compilers:
            compiler.cancel()
        pool.shutdown(cancel_futures=True)
        for compiler in compilers:
            compiler.stop()
    return [results[job] for job in ordered]
