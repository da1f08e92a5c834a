"""From a spec's lines to tasks, one a launch: those that a plan runs, and those of its reference."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from kimectl.base.dtypes import DType
from kimectl.base.targets import DEFAULT_TARGET, Target
from kimectl.families.quantized import DEQUANTIZE
from kimectl.families.stored import Stored
from kimectl.families.task import Task
from kimectl.planner import products
from kimectl.planner.fusion import Fusion
from kimectl.planner.layouts import weight_layouts
from kimectl.spec.model import Spec


@dataclass(frozen=True)
class Lowered:
    tasks: tuple[Task, ...]
    tensors: dict[str, Stored]  # inputs, weights and all that the tasks write
    folds: tuple[Task, ...]  # tasks on weights alone, which run when those change


def lower(spec: Spec, target: Target = DEFAULT_TARGET) -> Lowered:
    """Targets differ in which quantised weights they must expand, and which tf32 operands transpose."""
    lines = spec.lines_behind(output.name for output in spec.outputs)
    values = [products.canonical(line.value, target) for line in lines]
    layouts = weight_layouts(spec, target, values)
    tensors = [Stored(each.name, each.shape, each.dtype, "input") for each in spec.inputs]
    tensors += [
        Stored(each.name, each.shape, each.dtype, "weight", layouts[each.name], (), each.quantization)
        for each in spec.weights
    ]
    fusion = Fusion(spec, target, {stored.name: stored for stored in tensors})
    for line, value in zip(lines, values, strict=True):
        fusion.line, fusion.place = line.tensor.name, line.place
        fusion.is_i32 = line.tensor.dtype is DType.I32
        output = Stored(line.tensor.name, line.tensor.shape, line.tensor.dtype, "line")
        fusion.compute(fusion.rewrite(value), output)
    folds = tuple(task for task in fusion.tasks if task.output.role == "fold")
    return Lowered(tuple(task for task in fusion.tasks if task.output.role != "fold"), fusion.tensors, folds)


def lower_exactly(spec: Spec, target: Target = DEFAULT_TARGET) -> Lowered:
    """Tasks that write all that `lower`'s do, in f64, from dense weights and with no user's kernel."""
    lowered = lower(spec, target)
    tensors = _with_dense_weights(lowered.tensors)
    fusion = Fusion(spec, target, tensors)
    for task in lowered.tasks:
        if task.value.reference:
            fusion.line, fusion.place = task.line, task.place
            fusion.compute(task.value.reference, task.output)
        else:
            fusion.tasks.append(task)
    tasks, folds = (tuple(map(_exactly, each)) for each in (fusion.tasks, lowered.folds))
    return Lowered(tasks, tensors, folds)


def _exactly(task: Task) -> Task:
    if task.op == DEQUANTIZE:
        task = replace(task, value=task.value.args[0], anchors=())
    return replace(task, operands=_with_dense_weights(task.operands), exact=True)


def _with_dense_weights(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    return {
        name: replace(stored, layout="dense", quantization=None) if stored.role == "weight" else stored
        for name, stored in tensors.items()
    }
