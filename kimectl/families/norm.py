"""`rms_norm` and `layer_norm`, with the elementwise work before and after them."""

from dataclasses import replace

from kimectl.base.sizes import ceil_div, combine, evaluate
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_formula
from kimectl.families.codegen.source import KernelSource
from kimectl.families.stored import ALIGNMENT
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task

_ROW_THREADS = (32, 64, 128, 256, 512)
_LEAST_THREADS = 128
_MOST_HELD_RUNS = 4


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    if task.op not in ("rms_norm", "layer_norm"):
        return []
    runs = ceil_div(evaluate(task.output.columns, dims), ALIGNMENT)
    fitting = [threads for threads in _ROW_THREADS if runs / _MOST_HELD_RUNS <= threads < max(2 * runs, 64)]
    # With few rows, latency counts and a thread should have one run. With many, barriers count.
    busy = task.invariant or evaluate(task.output.rows, dims) > 4 * target.multiprocessors
    wanted = 3 if busy else 1
    ranked = sorted(fitting or _ROW_THREADS[-1:], key=lambda threads: abs(ceil_div(runs, threads) - wanted))
    # The threads of a row fix the order of its sum.
    return [
        (rank, {"row_threads": threads})
        for rank, threads in enumerate(ranked[: 1 if task.invariant else None])
    ]


def _recipe(task: Task, settings: Settings, target: Target) -> KernelJob:
    (anchor,), row_threads = task.anchors, settings["row_threads"]
    x, gamma, *beta, epsilon = anchor.args
    columns, threads = evaluate(task.output.columns, {}), max(row_threads, _LEAST_THREADS)
    entry = KernelSource(
        "norm",
        "portable/norm.cuh",
        COLUMNS=columns,
        RUN=ALIGNMENT,
        ROW_THREADS=row_threads,
        HELD=columns <= _MOST_HELD_RUNS * ALIGNMENT * row_threads,
        CENTRED=bool(beta),
        EPSILON=float(epsilon.value),
    )
    normalised = replace(anchor, op="normalised", args=())
    scaled = replace(anchor, op="mul", args=(normalised, gamma))
    affine = replace(anchor, op="add", args=(scaled, *beta)) if beta else scaled
    result, prologue = entry.result(task), add_formula(entry, "Prologue", task, x, {})
    epilogue = add_formula(
        entry, "Epilogue", task, task.value.substitute({anchor: affine}), {normalised: "first"}
    )
    blocks = combine("cdiv", task.output.rows, threads // row_threads)
    return entry.finish(f"norm({result}, {prologue}, {epilogue})", target, blocks, threads)


NORM = Family("norm", _candidates, _recipe)
