"""Lines with no product and no norm, and copies into another type or layout."""

from kimectl.families.entry import Entry
from kimectl.families.formula import add_epilogue
from kimectl.families.task import ALIGNMENT, Dims, Family, Recipe, Settings, Task
from kimectl.sizes import combine
from kimectl.targets import Target

_THREADS = 256


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    return [] if task.anchors else [(0.0, {})]


def _recipe(task: Task, settings: Settings, target: Target) -> Recipe:
    run = 1 if task.output.columns == 1 else ALIGNMENT
    entry = Entry("pointwise", "portable/pointwise.cuh", RUN=run)
    call = f"pointwise({entry.result(task)}, {add_epilogue(entry, task)})"
    runs = combine("*", task.output.rows, combine("cdiv", task.output.columns, run))
    return entry.finish(call, target, combine("cdiv", runs, _THREADS), _THREADS)


POINTWISE = Family("pointwise", _candidates, _recipe)
