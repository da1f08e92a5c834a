"""Convolutions and their gradients on the ordinary cores: the reference, and the last resort."""

from kimectl.families.entry import Entry
from kimectl.families.pointwise import pointwise_recipe
from kimectl.families.task import Dims, Family, Recipe, Settings, Task
from kimectl.families.window import geometry
from kimectl.plan.recipes import Pointer
from kimectl.targets import Target

_ANCHORS = {"": "Forward", "dgrad": "DataGradient", "wgrad": "WeightGradient"}


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    return [(0.0, {})] if task.op.startswith("conv") else []


def _recipe(task: Task, settings: Settings, target: Target) -> Recipe:
    first, (second,) = task.factors
    shape, direction = geometry(task.anchors[0]), task.op.partition("_")[2]
    entry = Entry(
        "direct",
        "portable/direct.cuh",
        Element=first.dtype,
        CHANNELS=shape.channels,
        FILTERS=shape.filters,
        GROUPS=shape.window.groups,
        TILED=second.layout == "filter",
    )
    entry.declarations.append(shape.declaration)
    members = [entry.parameter("const Element*", Pointer(stored.name)) for stored in (first, second)]
    if direction == "wgrad":
        members.append(entry.integer(second.rows))
    return pointwise_recipe(entry, task, target, 1, f"{_ANCHORS[direction]}{{{', '.join(members)}}}")


DIRECT = Family("direct", _candidates, _recipe)
