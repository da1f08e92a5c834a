"""What stored plans depend on: the names and codes that their launches use, and their key.

None of it may change. Nor may the field names and `kind`s of the records in model.py and launch.py, which
files and keys hold as they are spelled. A test pins them.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.base.records import section, to_data
from kimectl.plan import launch
from kimectl.plan.model import Plan

# The runtime drives a slot's `pack` and `unpack` launches through these names.
# Buffers: rows of the logical tensor on the device, and an i32 that CHECK sets if a value overflows.
LOGICAL = "$logical"
FLAG = "$flag"

SIZES, FAULT = launch.SIZES, launch.FAULT

# Sizes. LOGICAL holds COUNT rows, from the weight's row FIRST; its strides count elements.
FIRST = "$first"
COUNT = "$count"
ROW_STRIDE = "$row_stride"
COLUMN_STRIDE = "$column_stride"
DTYPE = "$dtype"
CHECK = "$check"  # 0 to write; 1 only looks for overflow, or counts a lossless weight's spills

# Stored cubins hold these, as kernels/common/any_type.cuh spells them. A new dtype takes a new code.
DTYPE_CODES = {
    DType.F64: 0,
    DType.F32: 1,
    DType.F16: 2,
    DType.BF16: 3,
    DType.E4M3: 4,
    DType.E5M2: 5,
    DType.I8: 6,
    DType.U8: 7,
    DType.I32: 8,
    DType.I64: 9,
    DType.BOOL: 10,
}
# As DTYPE: LOGICAL holds rows of a quantised weight's small form, and its strides count bytes.
SMALL_FORM = 100


def given(tensor: str) -> str:
    """The caller's array of an input or an output, where the tensor's own name is a fixed buffer's."""
    return f"$given {tensor}"


def plan_key(plan: Plan) -> str:
    """What plans share when they differ only in their weights, assets, versions and default size of state."""
    weights = tuple(replace(weight, source="", ignore=(), adapted=False) for weight in plan.weights)
    # Terse, so that a field added to the records with a default changes no key.
    neutral = replace(plan, spec=_neutral(plan.spec), weights=weights, values={}, dims_as_written=False)
    fields = to_data(replace(neutral, versions=None), terse=True)
    del fields["assets"], fields["state_dims"]
    for program in fields["programs"]:
        for kernel in program["kernels"]:
            kernel.update(cubin=hashlib.sha256(kernel["cubin"]).hexdigest(), source="", ptx="")
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def _neutral(document: Mapping[str, Any]) -> dict[str, Any]:
    """The spec without what picks tensors from a checkpoint. Shapes already reflect the fixed dims."""
    dims = {
        name: sizes for name, sizes in section(document, "dims").items() if isinstance(sizes, list | tuple)
    }
    return _without_sources({**document, "dims": dims})


def _without_sources(block: Mapping[str, Any]) -> dict[str, Any]:
    """A spec, or a repeated block of one."""
    weights = {
        name: {key: entry[key] for key in sorted(entry) if key not in ("from", "ignore")}
        if isinstance(entry, Mapping)
        else {"shape": entry}
        for name, entry in section(block, "weights").items()
    }
    lines = {
        name: _without_sources(line) if isinstance(line, Mapping) else line
        for name, line in section(block, "ops").items()
    }
    return dict(sorted({**block, "weights": weights, "ops": lines}.items()))
