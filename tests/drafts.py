"""Drafts with the cost models' choices."""

from kimectl.planner.draft import Draft
from kimectl.planner.lower import lower
from kimectl.targets import DEFAULT_TARGET


def drafted(spec, lowering=lower, target=DEFAULT_TARGET):
    draft = Draft(spec, lowering(spec, target), target)
    draft.choose_by_model()
    return draft
