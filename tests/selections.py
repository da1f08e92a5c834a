"""Selections with the cost models' choices."""

from dataclasses import replace

from kimectl.base.targets import DEFAULT_TARGET
from kimectl.passes.pipeline import Lowered, exact_tasks, lower
from kimectl.planner.selection import Selection


def selected(spec, lowering=lower, target=DEFAULT_TARGET):
    selection = Selection(spec, lowering(spec, target), target)
    selection.choose_by_model()
    return selection


def lower_exactly(spec, target=DEFAULT_TARGET):
    """The whole spec by the plain kernels in f64."""
    tasks, graph = exact_tasks(spec, target), lower(spec, target).graph
    weights = tuple(replace(each, layout="dense", quantization=None) for each in graph.weights)
    folds = tuple(task for task in tasks if task.output.role == "fold")
    graph = replace(graph, weights=weights, definitions=tuple(task.definition for task in tasks))
    return Lowered(graph, tuple(task for task in tasks if task not in folds), folds)
