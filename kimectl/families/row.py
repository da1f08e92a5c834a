"""`softmax` and the reductions along the last axis, with the elementwise work around them."""

import math

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, ceil_div, combine, evaluate, product, round_up
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import Formula, add_epilogue, add_formula
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.ir import ops
from kimectl.ir.operand import ALIGNMENT, Operand

_ROW_THREADS = tuple(1 << power for power in range(11))
_LEAST_THREADS = 128
# The elements that a thread takes at once from a row too long to be held.
_CHUNK_ELEMENTS = 16
# Fewer neighbouring elements than this in one access of a row's threads waste most of a cache line.
_COALESCED = 32
_VARIANTS = (ops.PROD, ops.LOG_SOFTMAX, ops.LOGSUMEXP)


class _Aligned(Operand):
    """A tensor with a bucketed last axis, at the sizes that are multiples of ALIGNMENT."""

    @property
    def alignment(self) -> int:
        return ALIGNMENT if self.layout != "view" and not isinstance(self.columns, int) else super().alignment


def _run(columns: Size) -> int:
    return math.gcd(columns, ALIGNMENT) if isinstance(columns, int) else ALIGNMENT


def _settings(row_threads: int, elements: int, held: bool) -> Settings:
    return {"row_threads": row_threads, "elements": elements, "held": int(held)}


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    if task.op not in (ops.SOFTMAX, ops.LOG_SOFTMAX) and not isinstance(task.op, ops.Reduction):
        return []
    *leading, last = task.anchors[0].args[0].shape
    if task.invariant and not isinstance(last, int):
        return [(0.0, _settings(_LEAST_THREADS, ALIGNMENT, False))]  # the settings fix the order of the sum
    columns, run = evaluate(last, dims), _run(last)
    # With few rows, latency counts and a thread should have little to do. With many, barriers count.
    busy = task.invariant or evaluate(product(leading), dims) > 4 * target.multiprocessors
    # Elements that are loaded one at a time take a register each, and then some for their addresses.
    wanted = 8 if not busy else 24 if isinstance(last, int) and run == ALIGNMENT else 16
    most = 16 if task.real is DType.F64 else 32
    scored = []
    for threads in _ROW_THREADS:
        elements = round_up(ceil_div(columns, threads), run)
        cost = abs(math.log2(elements / wanted)) + 2 * (threads * run < min(columns, _COALESCED))
        if elements <= most and threads * run < 2 * round_up(columns, run):
            scored.append((cost + elements * threads / columns, _settings(threads, elements, True)))
        elif elements > most and threads >= _LEAST_THREADS:
            cost = 8 + abs(math.log2(threads / (512 if busy else 1024)))
            scored.append((cost, _settings(threads, _CHUNK_ELEMENTS, False)))
    return sorted(scored, key=lambda each: each[0])[: 1 if task.invariant else None]


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    if task.op is ops.ARGMAX:
        return _argmax_kernel(task, settings, target)
    (anchor,), row_threads, elements = task.anchors, settings["row_threads"], settings["elements"]
    (x,), threads = anchor.args, max(row_threads, _LEAST_THREADS)
    rows, columns = product(x.shape[:-1]), x.shape[-1]
    code = KernelSource(
        anchor.op.name,
        "portable/row.cuh",
        ROW_THREADS=row_threads,
        ELEMENTS=elements,
        HELD=bool(settings["held"]),
        RAGGED=not isinstance(columns, int) or columns % (elements * row_threads) != 0,
        EACH=task.output.shape == x.shape,
        SOFTMAX=anchor.op in (ops.SOFTMAX, ops.LOG_SOFTMAX, ops.LOGSUMEXP),
        MAXIMUM=anchor.op is ops.AMAX,
        MEAN=anchor.op is ops.ROW_MEAN,
    )
    length = columns if isinstance(columns, int) else code.integer(columns)
    sizes = f"{code.result(task)}, {code.live(task, rows)}, {length}"

    def in_runs(run: int, task: Task) -> str:
        (own,) = task.anchors
        prologue = add_formula(code, f"Prologue{run}", Formula(own.args[0], x.shape), task=task)
        epilogue = add_formula(
            code, f"Epilogue{run}", Formula(task.value, task.output.shape, {own: "first"}), task=task
        )
        variant = f", Variant::{own.op.name.upper()}" if own.op in _VARIANTS else ""
        return f"along_row<{run}{variant}>({sizes}, {prologue}, {epilogue})"

    if isinstance(columns, int):
        call = in_runs(_run(columns), task)
    elif any(isinstance(node.op, ops.Lookup) for node in task.value.walk()):
        call = in_runs(1, task)  # the length of the row says nothing of where a lookup's runs start
    else:
        wide = in_runs(ALIGNMENT, task.with_operands(lambda operand: _Aligned(**vars(operand))))
        call = f"{length} % {ALIGNMENT} ? {in_runs(1, task)} : {wide}"
    blocks = combine(
        "*", combine("cdiv", rows, threads // row_threads), combine("min", task.output.columns, 1)
    )
    return code.finish(code.if_live(task, rows, threads // row_threads, call), target, blocks, threads)


def _argmax_kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    (anchor,), row_threads = task.anchors, settings["row_threads"]
    (x,), threads = anchor.args, max(row_threads, _LEAST_THREADS)
    rows, columns = product(x.shape[:-1]), x.shape[-1]
    run = _run(columns) if isinstance(columns, int) else 1
    code = KernelSource("argmax", "portable/argmax.cuh", ROW_THREADS=row_threads, RUN=run)
    sizes = f"{code.result(task)}, {code.live(task, rows)}, {code.integer(columns)}"
    prologue = add_formula(code, "Prologue", Formula(x, x.shape), task=task)
    call = f"argmax({sizes}, {prologue}, {add_epilogue(code, task)})"
    return code.finish(call, target, combine("cdiv", rows, threads // row_threads), threads)


ROW = Family("row", _candidates, _kernel)
