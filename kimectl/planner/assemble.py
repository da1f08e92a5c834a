"""From finished drafts to a Plan."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from kimectl.families.pack import pack_recipe, unpack_launch
from kimectl.families.table import ranked_choices
from kimectl.plan import transfer
from kimectl.plan.model import Bucket, Buffer, Fold, Kernel, Plan, Program, Slot, Step, Values
from kimectl.plan.recipes import WORKSPACE, WORKSPACE_BYTES
from kimectl.planner.arena import extent, place_buffers
from kimectl.planner.draft import Draft, Site
from kimectl.planner.kernels import build_all
from kimectl.sizes import evaluate, round_up
from kimectl.spec.model import Spec

_SLOT_ALIGNMENT = 1024


def assemble_plan(spec: Spec, drafts: Sequence[Draft], values: Mapping[str, Values]) -> Plan:
    programs = tuple(map(assemble_program, drafts))
    return Plan(spec.name, spec.document, spec.inputs, spec.outputs, spec.weights, programs, values)


def assemble_program(draft: Draft) -> Program:
    slots, packers = weight_slots(draft, draft.lowered.tensors)
    folds, folders = _folds(draft, max((slot.offset + slot.bytes for slot in slots), default=0))
    # A user's kernel may ask for more shared memory at one bucket than at another.
    kernels = sorted(
        [built.kernel for built in draft.built.values()] + packers + folders,
        key=lambda each: each.shared_bytes,
    )
    named = {kernel.name: kernel for kernel in kernels}
    buckets = tuple(_bucket(draft, chain) for chain in draft.chains)
    return Program(draft.target.name, tuple(named[name] for name in sorted(named)), slots, buckets, folds)


def weight_slots(draft: Draft, names: Collection[str]) -> tuple[tuple[Slot, ...], list[Kernel]]:
    """Slots for the weights among `names`, and the kernels that pack them."""
    weights = [draft.lowered.tensors[weight.name] for weight in draft.spec.weights if weight.name in names]
    packs = build_all([(pack_recipe(stored, draft.target), {transfer.COUNT: 1}) for stored in weights])
    slots, offset = [], 0
    for stored, pack in zip(weights, packs, strict=True):
        size = evaluate(stored.bytes, {})
        slots.append(Slot(stored.name, stored.layout, offset, size, pack.launch, unpack_launch(pack.launch)))
        offset = round_up(offset + size, _SLOT_ALIGNMENT)
    return tuple(slots), [pack.kernel for pack in packs]


def _folds(draft: Draft, start: int) -> tuple[tuple[Fold, ...], list[Kernel]]:
    tasks, target, folds = draft.lowered.folds, draft.target, []
    builds = build_all([(ranked_choices(task, {}, target)[0].recipe(task, target), {}) for task in tasks])
    for task, built in zip(tasks, builds, strict=True):
        offset, size = round_up(start, _SLOT_ALIGNMENT), evaluate(task.output.bytes, {})
        # A kernel that overlaps may read weights early, and the one before a fold is still writing them.
        folds.append(Fold(task.output.name, offset, size, replace(built.launch, overlap=False)))
        start = offset + size
    return tuple(folds), [built.kernel for built in builds]


def _bucket(draft: Draft, chain: Sequence[Site]) -> Bucket:
    steps = tuple(
        Step(
            site.task.line,
            str(draft.choices[site]),
            site in draft.tuned,
            site.task.flops,
            site.task.bytes,
            draft.step(site).launch,
        )
        for site in chain
    )
    dims = chain[0].dims
    buffers = place_buffers(draft.lowered.tasks, {output.name for output in draft.spec.outputs}, dims)
    if any(step.launch.library for step in steps):
        buffers += (Buffer(WORKSPACE, extent(buffers, scratch=True), WORKSPACE_BYTES, scratch=True),)
    return Bucket(dims, steps, buffers, extent(buffers, scratch=False), extent(buffers, scratch=True))
