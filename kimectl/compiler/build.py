"""Compiling jobs, through the cache."""

import ctypes
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import astuple, replace
from functools import partial
from typing import TYPE_CHECKING

from kimectl.compiler.cache import open_cache
from kimectl.compiler.flags import check_ptx_options, needs_own_process
from kimectl.compiler.headers import Headers, find_headers, possible_names, search_path, source_folder
from kimectl.compiler.model import Binary, Function, Job
from kimectl.compiler.resources import read_functions
from kimectl.compiler.toolkit import load_library
from kimectl.errors import CompileError

if TYPE_CHECKING:
    from kimectl.compiler.nvrtc import StopFlag

# Raise it when the same job would give another entry: a new flag, field or layout.
_ENTRY_FORMAT = 2


def _key(job: Job, headers: Headers) -> str:
    source, options = job.source, job.options
    libraries = ["nvrtc"] * (not source.is_ptx) + ["nvJitLink"] * (
        source.is_ptx or options.link_time_optimization
    )
    parts = (
        (_ENTRY_FORMAT, [load_library(name).version for name in libraries], job.target.name),
        (source.text, source.name, headers.digest, vars(options) | {"include_dirs": None}),
        os.environ.get("NVRTC_APPEND_FLAGS"),
        [source_folder(job), *search_path(job)] if options.keeps_paths else None,
    )
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _pack(binary: Binary, macro_names: tuple[str, ...], digest: str) -> bytes:
    head = json.dumps([macro_names, digest, binary.log, [*map(astuple, binary.functions)]])
    return b"\0".join((head.encode(), binary.ptx.encode(), binary.cubin))


def _unpack(job: Job, entry: bytes) -> Binary | None:
    """None if a header that only a macro names, and that the key therefore misses, has changed."""
    head, ptx, cubin = entry.split(b"\0", 2)
    macro_names, digest, log, rows = json.loads(head)
    if macro_names and find_headers(job, macro_names).digest != digest:
        return None
    functions = (Function(*row) for row in rows)
    return Binary(
        cubin,
        ptx.decode(),
        log,
        tuple(replace(function, parameter_bytes=tuple(function.parameter_bytes)) for function in functions),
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


def _build(job: Job, headers: Headers, stop: "StopFlag") -> tuple[Binary, bytes | None]:
    """The binary, and its cache entry unless it is unknown what went into it."""
    # The bindings take longer to import than a hundred cache hits.
    from kimectl.compiler import link, nvrtc

    if job.source.is_ptx:
        cubin, log = link.assemble(job, job.source.text)
        binary = Binary(cubin, job.source.text, log, read_functions(job.source.text, log, job.target, {}))
        return binary, _pack(binary, (), headers.digest)
    read = nvrtc.list_headers_read(job, headers, stop) if headers.by_macro else []
    macro_names = possible_names(job, read, headers) if read else ()
    expanded = find_headers(job, macro_names) if macro_names else headers
    binary = nvrtc.compile_cuda(job, expanded, stop)
    # A header may have been saved during the compile.
    before = {(): headers.digest, macro_names: expanded.digest}
    steady = all(find_headers(job, names).digest == digest for names, digest in before.items())
    return binary, _pack(binary, macro_names, expanded.digest) if steady and read is not None else None


def _build_unstopped(job: Job, headers: Headers) -> tuple[Binary, bytes | None]:
    return _build(job, headers, ctypes.create_string_buffer(2))


def _compile(job: Job, stop: "StopFlag") -> Binary:
    _check_source(job)
    cache, headers = open_cache(), find_headers(job)
    key = _key(job, headers)
    if (entry := cache.read(key)) and (binary := _unpack(job, entry)):
        return binary
    if needs_own_process(job.options):
        from kimectl.compiler.isolated import run_isolated

        work = partial(_build_unstopped, job, headers)
        binary, entry = run_isolated(job.source.name, work, lambda: stop.value)
    else:
        binary, entry = _build(job, headers, stop)
    if not binary.functions:
        advice = (
            "define a __global__ function, or name a template's instance, as in --instance 'scale<float>'"
        )
        raise CompileError(
            f"{job.source.name} has no kernel: {'declare a .entry' if job.source.is_ptx else advice}"
        )
    if entry:
        cache.write(key, entry)
    return binary


def compile_source(job: Job) -> Binary:
    return _compile(job, ctypes.create_string_buffer(2))


def compile_many(jobs: Iterable[Job], done: Callable[[], None] | None = None) -> list[Binary | CompileError]:
    """Results in the order of `jobs`. `done` is called once for each, in the caller's thread."""
    from concurrent.futures import ThreadPoolExecutor, as_completed

    ordered = list(jobs)
    counts = Counter(ordered)
    results: dict[Job, Binary | CompileError] = {}
    stop = ctypes.create_string_buffer(2)
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "kimectl-compile")
    try:
        futures = {pool.submit(_compile, job, stop): job for job in counts}
        for future in as_completed(futures):
            job = futures[future]
            try:
                results[job] = future.result()
            except CompileError as error:
                results[job] = error
            if done:
                for _ in range(counts[job]):
                    done()
    finally:
        stop.value = b"1"
        pool.shutdown(wait=False, cancel_futures=True)
    return [results[job] for job in ordered]
