"""Drafts with the cost models' choices."""

from kimectl.base.targets import DEFAULT_TARGET
from kimectl.planner.lower import lower
from kimectl.planner.selection import Selection


def drafted(spec, lowering=lower, target=DEFAULT_TARGET):
    selection = Selection(spec, lowering(spec, target), target)
    selection.choose_by_model()
    return selection
