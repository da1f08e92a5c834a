"""The work of each product op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kimectl.base.sizes import Size, combine, fixed, product
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.sm90.config import Config
from kimectl.families.sm90.mapping import GemmMapping, Wiring, each_w, matrix_map, tail_rows
from kimectl.families.task import Task
from kimectl.ir import ops
from kimectl.ir.node import Op
from kimectl.ir.operand import Operand

_KEPT_BYTES = 2 << 20


def _steps(depth: Size, x: Operand) -> Size:
    return combine("cdiv", depth, x.tile_columns)


def _rows(code: KernelSource, x: Operand, config: Config, rows: Size, batched: bool = False) -> str:
    maps = (code.tensor_map(matrix_map(x, box, rows=rows)) for box in tail_rows(rows, config))
    return f"Rows{{{{{', '.join(maps)}}}, {int(batched)}}}"


def matrix_argument(code: KernelSource, operand: Operand, box_rows: int, own_rows: Size | None = None) -> str:
    """With `own_rows`, each group has so many rows of it."""
    tensor_map = code.tensor_map(matrix_map(operand, box_rows, rows=own_rows))
    stride = "0" if own_rows is None else code.integer(own_rows) if operand.is_packed else "1"
    return f"{{&{tensor_map}, {str(operand.is_packed).lower()}, {stride}}}"


def _boxes(is_w: bool, matrices: Sequence[Sequence[str]], *more: str) -> str:
    lists = ", ".join(f"{{{', '.join(choices)}}}" for choices in matrices)
    return f"Boxes<{str(is_w).lower()}, {len(matrices[0])}>{{{', '.join([f'{{{lists}}}', *more])}}}"


def group_rows(code: KernelSource, x: Operand, matrices: Sequence[str]) -> str:
    """A large x would push the output out of L2. A small one is better kept, since groups' boxes overlap."""
    return _boxes(False, [matrices], f"{code.integer(combine('<', _KEPT_BYTES, x.bytes))} != 0")


def weights(code: KernelSource, ws: Sequence[Operand], config: Config, own_rows: Size | None = None) -> str:
    return _boxes(True, [[matrix_argument(code, w, config.tile_n // config.cluster_m, own_rows)] for w in ws])


def squares(code: KernelSource, operand: Operand, is_w: bool, batched: bool = False) -> str:
    tensor_map = code.tensor_map(
        matrix_map(operand, operand.tile_columns, rows=operand.shape[-2] if batched else None)
    )
    return f"Squares<{str(is_w).lower()}>{{{tensor_map}, {int(batched)}}}"


def _linear(task: Task) -> GemmMapping:
    x, ws = task.factors
    steps = _steps(ws[0].columns, x)

    def wire(code: KernelSource, config: Config) -> Wiring:
        operands = _rows(code, x, config, x.rows), each_w(task, lambda own: weights(code, own, config))
        return Wiring(*operands, f"Single{{{code.integer(steps)}}}")

    return GemmMapping(x.rows, steps, wire)


def _matmul(task: Task) -> GemmMapping | None:
    (a, (b, *_)), (a_turned, b_turned) = task.factors, task.transposed
    a_batched, b_batched = len(a.shape) > 2, len(b.shape) > 2
    # With one b, a batch of a is one tall matrix.
    series = b_batched or (a_batched and a_turned)
    if series and len(task.outputs) > 1:
        return None
    rows, count = (
        (task.output.shape[-2], product(task.output.shape[:-2])) if series else (task.output.rows, 1)
    )
    depth = task.anchors[0].args[0].shape[-1]
    steps = _steps(depth, a)

    def wire(code: KernelSource, config: Config) -> Wiring:
        own = a_batched and series
        x = squares(code, a, False, own) if a_turned else _rows(code, a, config, rows, own)
        own_rows = b.shape[-2] if b_batched else None
        if b_turned:
            w = each_w(task, lambda ws: weights(code, ws, config, own_rows))
        else:
            w = each_w(task, lambda ws: squares(code, ws[0], True, b_batched))
        sizes = ", ".join(map(code.integer, (steps, count) if series else (steps,)))
        return Wiring(x, w, f"{'Batch' if series else 'Single'}{{{sizes}}}")

    return GemmMapping(
        rows,
        steps,
        wire,
        count,
        shares_w=series and not b_batched,
        may_idle=not isinstance(depth, int),
        x_transposed=a_turned,
        w_transposed=not b_turned,
    )


def groups_schedule(
    code: KernelSource, task: Task, config: Config, count: int, sizes: Sequence[tuple[Size, Size]]
) -> str:
    ends = code.parameter("const i32*", pointer(task.anchors[0].args[-1].operand))
    across = combine("cdiv", task.output.columns, config.tile_n * config.cluster_n)
    listed = ", ".join(f"{{{code.integer(steps)}, {code.integer(columns)}}}" for steps, columns in sizes)
    members = f"{ends}, {code.integer(task.output.rows)}, {code.integer(across)}, {{{listed}}}"
    return f"Groups<{count}, {len(sizes)}>{{{members}}}"


def _grouped_linear(task: Task) -> GemmMapping:
    x, ws = task.factors
    count, columns, steps = fixed(ws[0].shape[0]), ws[0].shape[1], _steps(x.columns, x)

    def wire(code: KernelSource, config: Config) -> Wiring:
        rows = group_rows(code, x, [matrix_argument(code, x, config.tile_m // config.cluster_n)])
        schedule = groups_schedule(code, task, config, count, [(steps, 2**31 - 1)])
        return Wiring(rows, weights(code, ws, config, columns), schedule)

    return GemmMapping(x.rows, steps, wire, groups=count, may_idle=True)


def _ragged_linear(task: Task) -> GemmMapping:
    x, ws = task.factors
    sizes = [(_steps(w.columns, x), w.rows) for w in ws]

    def wire(code: KernelSource, config: Config) -> Wiring:
        # Each group sees x through a map that ends at its own K, so what lies beyond reads as zeros.
        whole = matrix_map(x, config.tile_m // config.cluster_n)
        maps = [code.tensor_map(replace(whole, extents=(w.columns, *whole.extents[1:]))) for w in ws]
        rows = group_rows(code, x, [f"{{&{each}, false, 0}}" for each in maps])
        matrices = _boxes(True, [[matrix_argument(code, w, config.tile_n) for w in ws]])
        return Wiring(rows, matrices, groups_schedule(code, task, config, len(ws), sizes))

    return GemmMapping(x.rows, _steps(x.columns, x), wire, groups=len(ws), may_idle=True)


_OPS: Mapping[Op | None, Callable[[Task], GemmMapping | None]] = {
    ops.LINEAR: _linear,
    ops.SCALED_LINEAR: _linear,
    ops.MATMUL: _matmul,
    ops.GROUPED_LINEAR: _grouped_linear,
    ops.RAGGED_LINEAR: _ragged_linear,
}


def product_mapping(task: Task) -> GemmMapping | None:
    x, ws = task.factors
    if x.dtype.bytes > 2 and not task.anchors[0].tf32:
        return None
    return _OPS[task.op](task) if all(operand.is_aligned for operand in (x, *ws)) else None
