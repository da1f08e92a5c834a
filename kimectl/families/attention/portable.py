"""Attention for any GPU: on tensor cores where the operands suit them, and else in plain arithmetic."""

from dataclasses import replace

from kimectl.base.sizes import MULTIPROCESSORS, Size, combine
from kimectl.base.targets import Target
from kimectl.families.attention.operands import Attention
from kimectl.families.task import KernelJob, Task, fixed_family
from kimectl.ir import ops

_THREADS, _WARPS = 128, 4
_TILE_ROWS, _WARP_ROWS = 64, 4
# Each block of packed sequences reads `ends` from the start, so there are few, and each takes many tiles.
_PACKED_BLOCKS = combine("*", MULTIPROCESSORS, 12)


def _blocks(attention: Attention, wanted: Size) -> Size:
    return combine("min", wanted, _PACKED_BLOCKS) if attention.packed else wanted


def _tile_keys(attention: Attention) -> int:
    return 64 if attention.padded_size <= 128 and attention.page % 64 == 0 else 32


def _portable_kernel(task: Task, target: Target) -> KernelJob:
    attention = Attention.of(task)
    keys, group = _tile_keys(attention), attention.heads // attention.kv_heads
    code = attention.source("portable_attention", "attention/portable.cuh", _TILE_ROWS, keys, group)
    call = attention.call(code, [attention.strided(code, name) for name in "qkv"])
    job = code.finish(call, target, _blocks(attention, attention.tiles(_TILE_ROWS)), _THREADS, resident=2)
    shared_bytes = (_TILE_ROWS + 2 * keys) * attention.padded_size * attention.element.bytes
    return replace(job, launch=replace(job.launch, shared_bytes=shared_bytes))


def _plain_kernel(task: Task, target: Target) -> KernelJob:
    attention = Attention.of(task)
    code = attention.source("plain_attention", "attention/plain.cuh", _WARP_ROWS, 32, band=1)
    code.define(RUN=attention.alignment("qk"))
    call = attention.call(code, [attention.strided(code, name) for name in "qkv"])
    blocks = _blocks(attention, combine("cdiv", attention.tiles(_WARP_ROWS), _WARPS))
    return code.finish(call, target, blocks, _THREADS)


def _suits_portable(task: Task) -> bool:
    if task.value.op not in ops.ATTENTIONS:
        return False
    attention = Attention.of(task)
    return attention.suits_tensor_cores and attention.page % _tile_keys(attention) == 0


PORTABLE_ATTENTION = fixed_family("portable_attention", _suits_portable, _portable_kernel)
PLAIN_ATTENTION = fixed_family("plain_attention", lambda task: task.value.op in ops.ATTENTIONS, _plain_kernel)
