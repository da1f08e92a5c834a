"""A plan's key: what plans share when they differ only in their weights."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kimectl.base.records import to_data
from kimectl.checkpoints.config import section
from kimectl.plan.model import Plan


def plan_key(plan: Plan) -> str:
    weights = tuple(replace(weight, source="", ignore=()) for weight in plan.weights)
    # Terse, so that a field added to the records with a default changes no key.
    fields = to_data(replace(plan, spec=_neutral(plan.spec), weights=weights, values={}), terse=True)
    for program in fields["programs"]:
        for kernel in program["kernels"]:
            kernel.update(cubin=hashlib.sha256(kernel["cubin"]).hexdigest(), source="", ptx="")
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def _neutral(document: Mapping[str, Any]) -> dict[str, Any]:
    """The spec without what picks tensors from a checkpoint. Shapes already reflect the fixed dims."""
    dims = {
        name: sizes for name, sizes in section(document, "dims").items() if isinstance(sizes, list | tuple)
    }
    weights = {
        name: {key: entry[key] for key in sorted(entry) if key not in ("from", "ignore")}
        if isinstance(entry, Mapping)
        else {"shape": entry}
        for name, entry in section(document, "weights").items()
    }
    return dict(sorted({**document, "dims": dims, "weights": weights}.items()))
