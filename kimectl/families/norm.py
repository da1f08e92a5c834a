"""`rms_norm` and `layer_norm`, with the elementwise work before and after them."""

from dataclasses import replace

from kimectl.base.sizes import ceil_div, combine, evaluate
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import Formula, add_formula
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task, heavy_nodes
from kimectl.ir import ops
from kimectl.ir.node import Node
from kimectl.ir.operand import ALIGNMENT
from kimectl.plan.launch import Pointer

_ROW_THREADS = (32, 64, 128, 256, 512)
_LEAST_THREADS = 128
_MOST_HELD_RUNS = 4


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    if not isinstance(task.op, ops.Norm) or heavy_nodes(task.anchors[0].args[0]):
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


def after_normalising(task: Task) -> tuple[Node, Node]:
    """Its value with gamma and beta as arithmetic, and the node there that stands for the row before them."""
    (anchor,) = task.anchors
    (_, gamma, *beta, _), normalised = anchor.args, anchor.with_args()
    affine = replace(anchor, op=ops.MUL, args=(normalised, gamma))
    if beta and beta[0].op is not ops.NUMBER:
        affine = replace(anchor, op=ops.ADD, args=(affine, *beta))
    return task.value.substitute({anchor: affine}), normalised


def has_constant_vectors(task: Task) -> bool:
    """Whether all that it reads after normalising is weights that are the same for every row."""
    value, _ = after_normalising(task)
    looks_up = any(isinstance(node.op, ops.Lookup) for node in value.walk())
    return not looks_up and all(each.is_constant and each.rows == 1 for each in value.operands)


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    (anchor,), row_threads = task.anchors, settings["row_threads"]
    x, *_, epsilon = anchor.args
    columns, threads = evaluate(task.output.columns, {}), max(row_threads, _LEAST_THREADS)
    held = columns <= _MOST_HELD_RUNS * ALIGNMENT * row_threads
    code = KernelSource(
        "norm",
        "portable/norm.cuh",
        COLUMNS=columns,
        RUN=ALIGNMENT,
        ROW_THREADS=row_threads,
        HELD=held,
        CENTRED=anchor.op is ops.LAYER_NORM,
        EPSILON=float(epsilon.value),
    )
    (value, normalised), shape = after_normalising(task), task.output.shape
    arguments = [
        code.result(task, live=True),
        add_formula(code, "Prologue", Formula(x, shape), task=task),
        add_formula(code, "Epilogue", Formula(value, shape, {normalised: "first"}), task=task),
    ]
    for saved in task.outputs[1:]:
        data = code.parameter(f"{saved.dtype}*", Pointer(saved.buffer))
        arguments.append(f"Saved<{saved.dtype}, {saved.alignment}>{{{data}}}")
    blocks = combine("cdiv", task.output.rows, threads // row_threads)
    # In a whole model, the vectors have left L2 since the last call.
    early = "<true>" if task.device_dims and held and has_constant_vectors(task) else ""
    call = f"norm{early}({', '.join(arguments)})"
    return code.finish(
        code.if_live(task, task.output.rows, threads // row_threads, call), target, blocks, threads
    )


NORM = Family("norm", _candidates, _kernel)
