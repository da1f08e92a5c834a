"""The launch that writes new keys and values into a paged cache."""

import math

from kimectl.base.sizes import combine, divisor, fixed
from kimectl.base.targets import Target
from kimectl.families.attention.operands import add_pages
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.task import KernelJob, Task, fixed_family
from kimectl.ir import ops
from kimectl.ir.operand import ALIGNMENT, Operand

_THREADS = 128


def _kernel(task: Task, target: Target) -> KernelJob:
    cache, k, v, ends, lengths, table = (each.operand for each in task.value.args)
    page, heads, size = map(fixed, cache.shape[2:])
    starts = (start for each in (k, v) for start in (each.offset, *each.element_strides[:2]))
    run = math.gcd(divisor(size, *starts), ALIGNMENT)
    code = KernelSource(
        "append", "attention/append.cuh", Element=cache.dtype, PAGE=page, KV_HEADS=heads, SIZE=size, RUN=run
    )

    def strided(rows: Operand) -> str:
        strides = (code.integer(each, "i64") for each in rows.element_strides[:2])
        return f"Heads{{{code.parameter('const Element*', pointer(rows))}, {', '.join(strides)}}}"

    arguments = (
        code.parameter("Element*", pointer(task.output)),
        *map(strided, (k, v)),
        *(code.live(task, each.shape[0]) for each in (k, ends)),
        *(code.parameter("const i32*", pointer(each)) for each in (ends, lengths)),
        add_pages(code, cache, table),
        code.faults(),
    )
    blocks = combine("cdiv", combine("*", k.shape[0], heads * size // run), _THREADS)
    return code.finish(f"append({', '.join(arguments)})", target, blocks, _THREADS)


APPEND = fixed_family("append", lambda task: task.value.op is ops.APPEND, _kernel)
