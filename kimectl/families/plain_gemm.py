"""Products on the ordinary cores: the reference, and the last resort where there is no faster family."""

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, combine, product
from kimectl.base.targets import Target
from kimectl.families.codegen.epilogue import add_epilogue
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.task import KernelJob, Task, fixed_family
from kimectl.ir import ops
from kimectl.ir.operand import TILE_BYTES, Operand
from kimectl.plan.launch import Pointer

_TILE, _THREADS = 128, 256


def _sizes(
    operand: Operand, batched: bool, transposed: bool, axes: int
) -> tuple[Size, Size, Size, Size, Size]:
    """The pitch, block, next, rows and depth of a Matrix. Its last `axes` axes are its columns."""
    outer, columns = operand.shape[:-axes], product(operand.shape[-axes:])
    rows = outer[-1] if batched else product(outer)
    run: Size = operand.tile_columns
    pitch, block = columns if operand.layout == "dense" else operand.pitch, run
    if operand.is_packed:
        pitch, block = run, combine("*", operand.rows, run)
    step = combine("*", rows, pitch) if batched and len(outer) > 1 else 0
    return (pitch, block, step, columns, rows) if transposed else (pitch, block, step, rows, columns)


def _kernel(task: Task, target: Target) -> KernelJob:
    x, ws = task.factors
    extras = [Pointer(node.name) for node in task.anchors[0].args[2:]]
    is_matmul, scaled = task.op is ops.MATMUL, task.op is ops.SCALED_LINEAR
    groups = (
        ws[0].shape[0] if task.op is ops.GROUPED_LINEAR else len(ws) if task.op is ops.RAGGED_LINEAR else 0
    )
    width = _TILE // len(task.anchors)
    code = KernelSource(
        "plain",
        "portable/plain_gemm.cuh",
        Sum=task.real if x.dtype.is_float else DType.F64,
        HEIGHT=_TILE,
        WIDTH=width,
        PRODUCTS=len(task.anchors),
        GROUPED=bool(groups),
        TILE_BYTES=TILE_BYTES,
        SCALE_BLOCK=ops.SCALE_BLOCK,
    )

    def matrix(operand: Operand, is_w: bool) -> str:
        # A matmul's second operand has its summed axis first, unless it is transposed.
        transposed = is_matmul and task.transposed[is_w] != is_w
        batched = is_matmul or (is_w and task.op is ops.GROUPED_LINEAR)
        # The w of a linear may be a filter, whose row is all its axes but the first.
        axes = len(operand.shape) - 1 if is_w and not batched else 1
        sizes = _sizes(operand, batched, transposed, axes)
        members = (
            code.parameter(f"const {operand.dtype}*", pointer(operand)),
            *map(code.integer, sizes, ("i64", "i64", "i64", "i32", "i32")),
            code.parameter("const f32*", extras[is_w]) if scaled else "nullptr",
        )
        side, scaled_rows = (width, ops.SCALE_BLOCK) if is_w else (_TILE, 1)
        kind = f"Matrix<{operand.dtype}, {side}, {int(transposed)}, {scaled_rows * scaled}>"
        return f"{kind}{{{', '.join(members)}}}"

    batch, rows = (task.output.shape[:-2], task.output.shape[-2]) if is_matmul else ((), x.rows)
    tiles = combine("cdiv", rows, _TILE)
    if groups:
        tiles = combine("min", rows, combine("+", tiles, groups))
    arguments = (
        matrix(x, False),
        f"{{{', '.join(matrix(w, True) for w in ws)}}}",
        code.parameter("const i32*", extras[-1]) if groups else "nullptr",
        code.integer(groups),
        code.integer(tiles, "u32"),
        code.result(task),
        add_epilogue(code, task),
    )
    blocks = product((*batch, tiles, combine("cdiv", task.output.columns, width)))
    return code.finish(f"plain_gemm({', '.join(arguments)})", target, blocks, _THREADS)


PLAIN_GEMM = fixed_family("plain", lambda task: isinstance(task.op, ops.MatrixProduct), _kernel)
