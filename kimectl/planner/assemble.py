"""From finished drafts to a Plan."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from kimectl import __version__
from kimectl.base.libraries import find_library
from kimectl.base.sizes import Size, evaluate, product, round_up, total
from kimectl.base.tensors import Tensor
from kimectl.families.mover import inward_kernel, outward_kernel, record_bytes
from kimectl.families.pack import pack_kernel, unpack_launch
from kimectl.families.sm90.lookahead import look_ahead
from kimectl.families.table import ranked_choices
from kimectl.plan import wire
from kimectl.plan.launch import WORKSPACE, WORKSPACE_BYTES, Launch
from kimectl.plan.model import Bucket, Buffer, Fold, Kernel, Movers, Plan, Program, Slot, Step, Versions
from kimectl.planner.arena import extent, place_buffers, place_in_turn
from kimectl.planner.kernels import build_all
from kimectl.planner.selection import Selection, Site
from kimectl.spec.model import Spec
from kimectl.tensorio.values import Values

_SLOT_ALIGNMENT = 1024


def assemble_plan(spec: Spec, selections: Sequence[Selection], values: Mapping[str, Values]) -> Plan:
    programs = tuple(map(assemble_program, selections))
    tensors = spec.inputs, spec.outputs, spec.weights
    return Plan(
        spec.name,
        spec.document,
        *tensors,
        programs,
        values,
        conditions=spec.conditions,
        dims_as_written=True,
        state=spec.state,
        state_dims=spec.state_dims,
        # A cluster's workers are refused unless they have the same two.
        versions=Versions(__version__, find_library("nvrtc").version),
    )


def assemble_program(selection: Selection, chains: Sequence[Sequence[Site]] = ()) -> Program:
    """With all its buckets, or only those of `chains`."""
    slots, packers = weight_slots(selection, selection.lowered.graph.buffers)
    folds, folders = _folds(selection, max((slot.offset + slot.bytes for slot in slots), default=0))
    movers, moving = _movers(selection)
    # A user's kernel may ask for more shared memory at one bucket than at another.
    kernels = sorted(
        [built.kernel for built in selection.built.values()] + packers + folders + moving,
        key=lambda each: each.shared_bytes,
    )
    named = {kernel.name: kernel for kernel in kernels}
    step = _step_maker(selection)
    buckets = tuple(
        _bucket(selection, chain, _linked(selection, chain, [*map(step, chain)]))
        for chain in chains or selection.chains
    )
    ordered = tuple(named[name] for name in sorted(named))
    return Program(selection.target.name, ordered, slots, buckets, folds, movers)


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


def _movers(selection: Selection) -> tuple[Movers | None, list[Kernel]]:
    spec, target = selection.spec, selection.target
    if not spec.device_sizes:
        return None, []
    inward, outward = build_all(
        [(kernel(spec, target), spec.buckets[-1]) for kernel in (inward_kernel, outward_kernel)]
    )

    def step(line: str, tensors: Sequence[Tensor], launch: Launch) -> Step:
        moved = total(product((2 * each.dtype.bytes, *each.shape)) for each in tensors)
        return Step(line, "mover", False, 0, moved, launch)

    steps = step("(inputs)", spec.inputs, inward.launch), step("(outputs)", spec.outputs, outward.launch)
    return Movers(*steps), [inward.kernel, outward.kernel]


def in_memory(launch: Launch, memories: Mapping[str, str]) -> Launch:
    """With the name of its buffer for each value that shares one, as a state tensor's versions do."""
    names = launch.buffers
    if memories.keys().isdisjoint(names):
        return launch
    return launch.renamed({name: memories.get(name, name) for name in names})


def _step_maker(selection: Selection) -> Callable[[Site], Step]:
    """Buckets that make one choice for a task share its step, and alike tasks their counts of work."""
    memories, shared = selection.lowered.memories, selection.lowered.shared
    steps: dict[tuple[int, str, bool], Step] = {}
    counts: dict[str, tuple[Size, Size]] = {}

    def step(site: Site) -> Step:
        task, choice, tuned = site.task, str(selection.choices[site]), site in selection.tuned
        if site.signature not in counts:
            counts[site.signature] = task.flops, task.bytes
        if (key := (id(task), choice, tuned)) not in steps:
            launch = in_memory(selection.step(site).launch, memories)
            stores = tuple((name, shared[name]) for name in task.writes if name in shared)
            steps[key] = Step(task.line, choice, tuned, *counts[site.signature], launch, stores)
        return steps[key]

    return step


def _linked(selection: Selection, chain: Sequence[Site], steps: Sequence[Step]) -> tuple[Step, ...]:
    chosen = [(site.task, selection.choices[site]) for site in chain]
    pairs = zip(steps, look_ahead(chosen, [step.launch for step in steps]), strict=True)
    return tuple(step if launch is step.launch else replace(step, launch=launch) for step, launch in pairs)


def _bucket(selection: Selection, chain: Sequence[Site], steps: tuple[Step, ...]) -> Bucket:
    spec = selection.spec
    dims = {name: chain[0].dims[name] for name in spec.dims}
    outputs = {output.name for output in spec.outputs}
    buffers = place_buffers(
        [site.task for site in chain], outputs, dims, not spec.device_sizes, selection.lowered.shared
    )
    if spec.device_sizes:
        sizes = {each.name: each.bytes(dims) for each in (*spec.inputs, *spec.outputs)}
        fixed = place_in_turn({wire.SIZES: record_bytes(spec)} | sizes, extent(buffers, scratch=False))
        return Bucket(dims, steps, buffers, extent(fixed, scratch=False), 0, fixed)
    if any(step.launch.library for step in steps):
        buffers += (Buffer(WORKSPACE, extent(buffers, scratch=True), WORKSPACE_BYTES, scratch=True),)
    return Bucket(dims, steps, buffers, extent(buffers, scratch=False), extent(buffers, scratch=True))
