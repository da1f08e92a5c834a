"""Products on the ordinary cores: the reference, and the last resort where there is no faster family."""

from kimectl.families.entry import Entry
from kimectl.families.formula import add_epilogue
from kimectl.families.task import TILE_COLUMNS, Dims, Family, Recipe, Settings, Stored, Task
from kimectl.plan.recipes import Pointer
from kimectl.sizes import combine, product
from kimectl.targets import Target

_TILE, _THREADS = 64, 256


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    return [(0.0, {})] if task.op == "linear" else []


def _matrix(entry: Entry, stored: Stored, is_w: bool) -> str:
    tiled = stored.layout == "tiled"
    # A dense w may be a filter, whose row is all its axes but the first.
    dense_pitch = product(stored.shape[1:]) if is_w and stored.layout == "dense" else stored.pitch
    pitch = TILE_COLUMNS if tiled else dense_pitch
    block = combine("*", stored.rows, TILE_COLUMNS) if tiled else TILE_COLUMNS
    data = entry.parameter("const Element*", Pointer(stored.name))
    return f"Matrix{{{data}, {entry.integer(pitch, 'i64')}, {entry.integer(block, 'i64')}}}"


def _recipe(task: Task, settings: Settings, target: Target) -> Recipe:
    x, ws = task.factors
    entry = Entry("plain", "portable/plain_gemm.cuh", Element=x.dtype, TILE=_TILE, PRODUCTS=len(ws))
    w_matrices = ", ".join(_matrix(entry, w, True) for w in ws)
    operands = f"{_matrix(entry, x, False)}, {{{w_matrices}}}, {entry.integer(x.columns)}"
    call = f"plain_gemm({operands}, {entry.result(task)}, {add_epilogue(entry, task)})"
    blocks = combine("*", combine("cdiv", x.rows, _TILE), combine("cdiv", task.output.columns, _TILE))
    return entry.finish(call, target, blocks, _THREADS)


PLAIN_GEMM = Family("plain", _candidates, _recipe)
