"""From finished drafts to a Plan."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kimectl.base.sizes import evaluate, round_up
from kimectl.families.pack import pack_kernel, unpack_launch
from kimectl.families.table import ranked_choices
from kimectl.plan import wire
from kimectl.plan.launch import WORKSPACE, WORKSPACE_BYTES
from kimectl.plan.model import Bucket, Buffer, Fold, Kernel, Plan, Program, Slot, Step
from kimectl.planner.arena import extent, place_buffers
from kimectl.planner.kernels import build_all
from kimectl.planner.selection import Selection, Site
from kimectl.spec.model import Spec
from kimectl.tensorio.values import Values

_SLOT_ALIGNMENT = 1024


def assemble_plan(spec: Spec, selections: Sequence[Selection], values: Mapping[str, Values]) -> Plan:
    programs = tuple(map(assemble_program, selections))
    return Plan(spec.name, spec.document, spec.inputs, spec.outputs, spec.weights, programs, values)


def assemble_program(selection: Selection) -> Program:
    slots, packers = weight_slots(selection, selection.lowered.graph.buffers)
    folds, folders = _folds(selection, max((slot.offset + slot.bytes for slot in slots), default=0))
    # A user's kernel may ask for more shared memory at one bucket than at another.
    kernels = sorted(
        [built.kernel for built in selection.built.values()] + packers + folders,
        key=lambda each: each.shared_bytes,
    )
    named = {kernel.name: kernel for kernel in kernels}
    buckets = tuple(_bucket(selection, chain) for chain in selection.chains)
    return Program(selection.target.name, tuple(named[name] for name in sorted(named)), slots, buckets, folds)


def weight_slots(selection: Selection, names: Collection[str]) -> tuple[tuple[Slot, ...], list[Kernel]]:
    """Slots for the weights among `names`, and the kernels that pack them."""
    weights = [weight for weight in selection.lowered.graph.weights if weight.buffer in names]
    packs = build_all([(pack_kernel(weight, selection.target), {wire.COUNT: 1}) for weight in weights])
    slots, offset = [], 0
    for weight, pack in zip(weights, packs, strict=True):
        size = evaluate(weight.bytes, {})
        slots.append(
            Slot(weight.buffer, weight.layout, offset, size, pack.launch, unpack_launch(pack.launch))
        )
        offset = round_up(offset + size, _SLOT_ALIGNMENT)
    return tuple(slots), [pack.kernel for pack in packs]


def _folds(selection: Selection, start: int) -> tuple[tuple[Fold, ...], list[Kernel]]:
    tasks, target, folds = selection.lowered.folds, selection.target, []
    builds = build_all(
        [(ranked_choices(task, {}, target, count=1)[0].kernel(task, target), {}) for task in tasks]
    )
    for task, built in zip(tasks, builds, strict=True):
        offset, size = round_up(start, _SLOT_ALIGNMENT), evaluate(task.output.bytes, {})
        # A kernel that overlaps may read weights early, and the one before a fold is still writing them.
        folds.append(Fold(task.name, offset, size, replace(built.launch, overlap=False)))
        start = offset + size
    return tuple(folds), [built.kernel for built in builds]


def _bucket(selection: Selection, chain: Sequence[Site]) -> Bucket:
    steps = tuple(
        Step(
            site.task.line,
            str(selection.choices[site]),
            site in selection.tuned,
            site.task.flops,
            site.task.bytes,
            selection.step(site).launch,
        )
        for site in chain
    )
    dims = chain[0].dims
    buffers = place_buffers(selection.lowered.tasks, {output.name for output in selection.spec.outputs}, dims)
    if any(step.launch.library for step in steps):
        buffers += (Buffer(WORKSPACE, extent(buffers, scratch=True), WORKSPACE_BYTES, scratch=True),)
    return Bucket(dims, steps, buffers, extent(buffers, scratch=False), extent(buffers, scratch=True))
