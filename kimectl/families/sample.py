"""`sample`. Where the GPU has clusters, several blocks share a row."""

import math
from dataclasses import replace

from kimectl.base.sizes import ceil_div, combine, evaluate, fixed
from kimectl.base.targets import Target
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.ir import ops
from kimectl.ir.operand import ACCESS_BYTES

# Two such blocks fit a multiprocessor, so they can start while the product before them still runs.
_THREADS = 512
# Microseconds to join a cluster's results, and the bytes that one block reads in one.
_JOINING, _BLOCK_RATE = 0.4, 6e4


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    if task.value.op is not ops.SAMPLE:
        return []
    logits = task.value.args[0].operand
    rows, row_bytes = evaluate(logits.rows, dims), fixed(logits.columns) * logits.dtype.bytes

    def microseconds(blocks: int) -> float:
        rounds = ceil_div(rows * blocks, target.multiprocessors)
        return rounds * (row_bytes / blocks / _BLOCK_RATE + _JOINING * (blocks > 1))

    sizes = (1, 2, 4, 8) if target.capability >= (9, 0) else (1,)
    return [(microseconds(blocks), {"blocks": blocks}) for blocks in sizes]


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    given, blocks = [each.operand for each in task.value.args], settings["blocks"]
    logits, vocabulary = given[0], fixed(given[0].columns)
    run = math.gcd(vocabulary, ACCESS_BYTES // logits.dtype.bytes)
    code = KernelSource(
        "sample", "portable/sample.cuh", Element=logits.dtype, VOCABULARY=vocabulary, RUN=run, BLOCKS=blocks
    )
    arguments = (
        code.parameter("i64*", pointer(task.output)),
        code.live(task, logits.rows),
        *(code.parameter(f"const {each.dtype}*", pointer(each)) for each in given),
        code.faults(),
    )
    call = f"sample({', '.join(arguments)})"
    job = code.finish(call, target, combine("*", logits.rows, blocks), _THREADS, resident=2)
    return replace(job, launch=replace(job.launch, cluster=(blocks, 1, 1)))


SAMPLE = Family("sample", _candidates, _kernel)
