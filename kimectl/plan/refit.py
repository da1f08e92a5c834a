"""Replacing a plan's weights with no GPU and no compiler."""

from dataclasses import replace

from kimectl.files import StrPath
from kimectl.plan.model import Plan
from kimectl.plan.weights import load_values


def refit(plan: Plan, path: StrPath, partial: bool = False) -> Plan:
    """`plan` with the checkpoint's values. If `partial`, weights that it lacks stay as they are."""
    return replace(plan, values={**plan.values, **load_values(plan.weights, path, partial)})
