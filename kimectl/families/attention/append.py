"""The launches that write new keys and values into a paged cache."""

import math

from kimectl.base.dtypes import DType
from kimectl.base.sizes import ceil_div, combine, fixed
from kimectl.base.targets import Target
from kimectl.families.attention.heads import Heads
from kimectl.families.attention.operands import add_pages, add_strided, head_alignment
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task, fixed_family
from kimectl.ir import ops

_THREADS = 128
_MOST_PASSES = 6


def _source(family: str, task: Task) -> tuple[KernelSource, str]:
    """With the `NewTokens` of kernels/attention/pages.cuh."""
    cache, k, _, ends, lengths, table = (each.operands[0] for each in task.value.args)
    page, heads, size = map(fixed, cache.shape[2:])
    code = KernelSource(
        family, f"attention/{family}.cuh", Element=cache.dtype, PAGE=page, KV_HEADS=heads, SIZE=size
    )
    members = (
        *(code.live(task, each.shape[0]) for each in (k, ends)),
        *(code.parameter("const i32*", pointer(each)) for each in (ends, lengths)),
        add_pages(code, cache, table),
        code.faults(),
    )
    return code, f"NewTokens{{{', '.join(members)}}}"


def _append_kernel(task: Task, target: Target) -> KernelJob:
    (code, tokens), k, v = _source("append", task), *(each.operand for each in task.value.args[1:3])
    run = math.gcd(head_alignment(k), head_alignment(v))
    code.define(RUN=run)
    cache = code.parameter("Element*", pointer(task.output))
    blocks = combine("cdiv", combine("*", k.shape[0], fixed(k.shape[1]) * fixed(k.shape[2]) // run), _THREADS)
    call = f"append({cache}, {add_strided(code, k)}, {add_strided(code, v)}, {tokens})"
    return code.finish(call, target, blocks, _THREADS)


def _heads(task: Task) -> Heads | None:
    """Of a task whose outputs are the cache and q."""
    if task.value.op is not ops.APPEND or len(task.outputs) != 2 or task.real is not DType.F32:
        return None
    return Heads.of(task.values[1], *task.value.args[1:3]) if task.outputs[1].layout == "dense" else None


def _prepare_candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    return [(0.0, {})] if _heads(task) else []


def _prepare_kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    (code, tokens), heads, (cache, q) = _source("prepare", task), _heads(task), task.outputs
    assert heads
    passes = ceil_div(fixed(q.shape[1]) + 2 * fixed(cache.shape[3]), _THREADS // heads.lanes)
    shares = ceil_div(passes, _MOST_PASSES)
    code.define(HEADS=fixed(q.shape[1]), PASSES=ceil_div(passes, shares))
    outputs = ", ".join(code.parameter("Element*", pointer(each)) for each in (q, cache))
    call = f"prepare({heads.add(code)}, {outputs}, {tokens})"
    return code.finish(call, target, combine("*", q.shape[0], shares), _THREADS)


APPEND = fixed_family("append", lambda task: task.value.op is ops.APPEND, _append_kernel)
PREPARE = Family("prepare", _prepare_candidates, _prepare_kernel)
