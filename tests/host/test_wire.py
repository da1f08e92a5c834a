"""Files and keys hold the records' field names, order and defaults. A new field needs a default."""

import dataclasses
from typing import get_args, get_type_hints

from kimectl.plan import launch, wire
from kimectl.plan.model import Plan
from kimectl.plan.sharing import SharedProgram

STORED = """
plan: name spec inputs outputs weights programs values assets conditions=()
    dims_as_written=False state=() state_dims versions=None
inputs: name shape dtype
weights: name shape dtype source transpose=False quantization=None ignore=() aliases=() adapted=False
    lossless=False
quantization: scheme group
programs: arch kernels slots buckets folds=() movers=None
kernels: name function registers spill_bytes stack_bytes shared_bytes cubin source ptx
slots: weight layout offset bytes pack unpack
pack: kernel grid block arguments shared_bytes=0 cluster=(1, 1, 1) overlap=False library=None
arguments of kind Pointer: buffer offset=0
arguments of kind Integer: size ctype='i32'
arguments of kind Real: number ctype='f32'
arguments of kind TensorMap: over element_bytes extents strides box swizzle im2col=None tf32=False offset=0
im2col: lower upper steps
library: product rank
product: a b y batch=1 tf32=False bias=False relu=False
a: dtype rows columns pitch stride=0 transposed=False
buckets: dims steps buffers arena_bytes scratch_bytes fixed=()
steps: line choice tuned flops bytes launch stores=()
buffers: name offset bytes scratch
folds: name offset bytes launch
movers: inward outward
conditions: holds text
versions: kimectl nvrtc
"""
SHARED = """
programs: arch kernels launches steps names slots folds buckets movers=None
buckets: dims steps buffers arena_bytes scratch_bytes fixed=()
"""


def stored_records(hint, path):
    """A line for each record under `hint`, named by the first way to it, since files hold no class's name."""
    found = {}

    def visit(hint, path):
        if not dataclasses.is_dataclass(hint):
            for member in get_args(hint):
                visit(member, path)
        elif hint not in found:
            fields = dataclasses.fields(hint)
            words = [
                each.name if each.default is dataclasses.MISSING else f"{each.name}={each.default!r}"
                for each in fields
            ]
            kind = f" of kind {hint.kind}" if hasattr(hint, "kind") else ""
            found[hint] = f"{path}{kind}: {' '.join(words)}"
            hints = get_type_hints(hint, localns={"Size": int})
            for each in fields:
                visit(hints[each.name], each.name)

    visit(hint, path)
    return list(found.values())


def test_the_stored_fields_never_change():
    assert stored_records(Plan, "plan") == STORED.replace("\n    ", " ").strip().splitlines()
    assert set(SHARED.strip().splitlines()) <= set(stored_records(SharedProgram, "programs"))


def test_the_names_that_stored_launches_use_never_change():
    assert (wire.LOGICAL, wire.FLAG, launch.WORKSPACE) == ("$logical", "$flag", "$workspace")
    assert (wire.FIRST, wire.COUNT, wire.DTYPE, wire.CHECK) == ("$first", "$count", "$dtype", "$check")
    assert (wire.ROW_STRIDE, wire.COLUMN_STRIDE) == ("$row_stride", "$column_stride")
    assert (wire.SIZES, wire.FAULT, wire.given("x")) == ("$sizes", "$fault", "$given x")
    assert (wire.SMALL_FORM, launch.LIBRARY) == (100, "cuBLASLt")
