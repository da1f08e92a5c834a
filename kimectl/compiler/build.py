"""Compiling jobs, through the cache."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from collections import Counter
from dataclasses import asdict, replace

from kimectl.compiler.cache import open_cache
from kimectl.compiler.headers import digest_headers
from kimectl.compiler.model import Binary, Function, Job
from kimectl.compiler.toolkit import load_library
from kimectl.errors import CompileError


def _key(job: Job) -> str:
    options = asdict(replace(job.options, include_dirs=()))
    parts = [
        0,
        job.source.text,
        job.source.name,
        job.target.name,
        options,
        digest_headers(job),
        load_library("nvrtc").version,
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def compile_source(job: Job) -> Binary:
    cache, key = open_cache(), _key(job)
    if content := cache.read(key):
        head, ptx, cubin = content.split(b"\0", 2)
        log, functions = json.loads(head)
        return Binary(
            cubin,
            ptx.decode(),
            log,
            tuple(Function(**f | {"parameter_bytes": tuple(f["parameter_bytes"])}) for f in functions),
        )
    from kimectl.compiler.nvrtc import compile_cuda

    binary = compile_cuda(job)
    head = json.dumps([binary.log, [asdict(function) for function in binary.functions]]).encode()
    cache.write(key, b"\0".join((head, binary.ptx.encode(), binary.cubin)))
    return binary


def compile_many(jobs: Iterable[Job], done: Callable[[], None] | None = None) -> list[Binary | CompileError]:
    jobs = list(jobs)
    counts = Counter(jobs)
    results: dict[Job, Binary | CompileError] = {}
    load_library("nvrtc")
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        futures = {pool.submit(compile_source, job): job for job in counts}
        for future in as_completed(futures):
            try:
                results[futures[future]] = future.result()
            except CompileError as error:
                results[futures[future]] = error
            for _ in range(counts[futures[future]] if done else 0):
                done()
    finally:
        pool.shutdown(cancel_futures=True)
    return [results[job] for job in jobs]
