"""Which of a plan's weights an adapter changes, and their merged values, checked before any is written."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath
from kimectl.base.records import section
from kimectl.base.sizes import format_shape
from kimectl.base.tensors import INDEX, Weight
from kimectl.checkpoints.adapter import HEAD, MERGE_ELSEWHERE, Adapter, Update
from kimectl.checkpoints.codes import EXPANDED
from kimectl.checkpoints.experts import STACKS
from kimectl.checkpoints.fitting import check_census, check_tensor, fitted_values, label
from kimectl.checkpoints.loading import part_values
from kimectl.checkpoints.match import Match, Part
from kimectl.checkpoints.names import listing, natural_order, without_tools, without_wrappers
from kimectl.checkpoints.opening import Checkpoint, PlanTensor
from kimectl.checkpoints.unused import ignores
from kimectl.ir import ops
from kimectl.plan.model import Plan
from kimectl.spec.check import check_spec
from kimectl.tensorio.casts import bands, largest_magnitude
from kimectl.tensorio.lowrank import LowRankValues
from kimectl.tensorio.mapped import LazyTensor
from kimectl.tensorio.values import (
    ArrayValues,
    CheckpointValues,
    QuantizedValues,
    StackedValues,
    Values,
    row_chunks,
)

Item = TypeVar("Item")

_HEAD = f"{HEAD}.weight"
_COUNTERS = (".num_batches_tracked", ".position_ids")
_EXPERT = re.compile(r"(?P<stack>.+)\.(?P<index>\d+)(?:\.(?P<leaf>gate|up|down)_proj\.weight)?")


@dataclass(frozen=True)
class _Change:
    """What the adapter does to one of the model's tensors."""

    replacement: str | None = None
    bias: tuple[str, float] | None = None
    update: Update | None = None
    expert: int = 0
    half: int | None = None  # of a stack in which each expert's gate lies above its up

    @property
    def keys(self) -> list[str]:
        keys = [*(self.update.keys if self.update else ()), self.replacement, self.bias and self.bias[0]]
        return [key for key in keys if key]


@dataclass(frozen=True)
class _Target:
    """A weight, or one expert of it. A tied weight stands for two of the model's tensors."""

    part: Part
    changes: Sequence[_Change]
    place: tuple[int, int] | None = None  # if the base's tensor is a whole stack: an index, and their count


class Merge:
    """`match` is the base's, and `values` replace its own for the weights that the adapter changes."""

    def __init__(self, plan: Plan, base: Checkpoint, lora: StrPath, prefix: str, allow_absent: bool) -> None:
        self._adapter = adapter = Adapter(lora)
        self._base, self._prefix, self._entries = base, prefix, section(plan.spec, "weights")
        self._updates, self._biases = self._renamed(adapter.updates), self._renamed(adapter.bias_updates)
        self._replacements = self._renamed(adapter.replacements)
        self._looked_up, self._computed_with = _uses(plan)
        self._tables = {weight.source for weight in plan.weights if weight.name in self._looked_up}

        match = Match(plan.weights, base, prefix)
        # A base has no classifier, say, and the adapter brings its own.
        brought = [each for each in match.absent if self._name(prefix + each.source) in self._replacements]
        if brought:
            match = Match([weight for weight in plan.weights if weight not in brought], base, prefix)
        match.require(allow_absent)
        self.match, self._base = match, match.checkpoint
        parts = {**match.parts, **{weight: [Part(weight, prefix + weight.source, [])] for weight in brought}}
        targets = {weight: list(self._targets(weight, each)) for weight, each in parts.items()}
        self._check_reached([target for each in targets.values() for target in each])
        changed = {weight: each for weight, each in targets.items() if any(map(_keys, each))}
        self._orientations = self._known_orientations([each for some in changed.values() for each in some])
        self.values: dict[Weight, Values] = {}
        for weight, each in changed.items():
            layers = [self._values(target) for target in each]
            values = layers[0] if each[0].part.weight == weight else StackedValues(weight, layers)
            self.values[weight] = CheckpointValues(values, (adapter.file,))

    def _name(self, name: str) -> str:
        return without_wrappers(without_tools(name), self._base.config.model_type)

    def _renamed(self, by_name: Mapping[str, Item]) -> dict[str, Item]:
        """A second tensor of one name is left out, and so is refused as reaching no weight."""
        return {self._name(name): item for name, item in by_name.items()}

    def _names(self, part: Part) -> list[str]:
        """The model may call it what the base does, unless the base has it under an unrelated name."""
        source = part.weight.source
        is_related = source.split(".")[-2:] == part.key.split(".")[-2:] or source.endswith(f".{part.key}")
        is_related |= part.key.endswith(f".{source}")
        names = [part.key] if is_related else []
        return [self._name(name) for name in (*names, self._prefix + source)]

    def _targets(self, weight: Weight, parts: Sequence[Part]) -> Iterator[_Target]:
        for part in parts:
            names = self._names(part)
            stacks = [
                name for name in names if (found := self._updates.get(name)) and found.kind == "experts"
            ]
            if len(part.weight.shape) == 3 and (stacks or INDEX in part.weight.source):
                expert = replace(part, weight=replace(weight, shape=weight.shape[1:]))
                for index in range(weight.shape[0]):
                    own = [f"{name}.{index}" for name in stacks]
                    own += [name.replace(INDEX, str(index)) for name in names if INDEX in name]
                    yield _Target(expert, [self._change(own)], (index, weight.shape[0]))
                continue
            changes = [self._change([name for name in names if name != _HEAD])]
            is_embedded = changes[0].update and changes[0].update.kind == "embedding"
            if is_embedded or weight.source in self._tables or _HEAD in names:
                # Whatever its `from:` says, a table that is multiplied is the model's head.
                uses = ((self._looked_up, changes[0]), (self._computed_with, self._change([_HEAD])))
                changes = [change for users, change in uses if weight.name in users] or changes
            # `same_as` may join tensors that the model keeps apart.
            first, *others = (
                section(self._entries, name).get("from") for name in (weight.name, *weight.aliases)
            )
            changes += [self._change([self._name(each)]) for each in others if each and each != first]
            yield _Target(part, changes)

    def _change(self, names: Sequence[str]) -> _Change:
        for name in names:
            change = _Change(self._replacements.get(name), self._biases.get(name), self._updates.get(name))
            if not change.update and (found := _EXPERT.fullmatch(name)):
                leaf, half = STACKS.get(found["leaf"], ("", None))
                update = self._updates.get(found["stack"] + leaf)
                if update and update.kind == "experts":
                    change = replace(change, update=update, expert=int(found["index"]), half=half)
            if change.keys:
                return change
        return _Change()

    def _check_reached(self, targets: Sequence[_Target]) -> None:
        adapter, reached = self._adapter, {key for target in targets for key in _keys(target)}
        layers = {
            name.rpartition(".")[0]: target.part.weight
            for target in targets
            for name in self._names(target.part)
        }

        def matters(key: str) -> bool:
            name = self._name(key).replace(".base_layer.", ".").replace(".lora_B.bias", ".bias")
            layer, _, leaf = name.rpartition(".")
            is_ignored = name.endswith(_COUNTERS) or (layer in layers and ignores(layers[layer], leaf))
            return name.startswith(self._name(self._prefix)) and not is_ignored

        left = [key for key in adapter.tensors if key not in reached and (matters(key) or not reached)]
        if not left:
            return
        for weight in self.match.absent:
            if any(map(_keys, self._targets(weight, [Part(weight, self._prefix + weight.source, [])]))):
                raise adapter.error(
                    f"it changes {label(weight)}, which {self._base.title} lacks; "
                    "an adapter is added to the base's values, never to those that the plan holds"
                )
        raise adapter.error(
            f"{len(left)} of its {len(adapter.tensors)} tensors reach no weight of the plan: "
            f"{listing(sorted(left, key=natural_order))}; is it this model's adapter? "
            "For a plan of one layer, give that layer's prefix"
        )

    def _values(self, target: _Target) -> Values:
        weight, first, *others = target.part.weight, *target.changes
        if not _keys(target) and not target.place:
            return self._unchanged(target.part)
        if not (others or target.place or first.update or first.bias):
            return self._checked(target, first)[0]
        values = self._merged(target, first)
        for other in (self._merged(target, change) for change in others):
            chunks = row_chunks(weight)
            if not all(values.rows(*chunk).tobytes() == other.rows(*chunk).tobytes() for chunk in chunks):
                raise self._adapter.error(
                    f"{listing(_keys(target))} would make tied tensors differ, but the plan holds them as "
                    f"one, {label(weight)}; compile a spec with a weight for each, such as a head that is "
                    f"`from: {_HEAD}`, or train with `ensure_weight_tying`"
                )
        return QuantizedValues(weight, values) if weight.quantization else values

    def _unchanged(self, part: Part) -> Values:
        try:
            return part_values(part, self._base)
        except InputError as error:
            raise InputError(self._base.blame(str(error))) from None

    def _checked(self, target: _Target, change: _Change) -> tuple[Values, LazyTensor]:
        """The values before any sum, and the tensor that gives them."""
        stored = self._adapter.tensors[change.replacement] if change.replacement else self._stored(target)
        try:
            return fitted_values(target.part.weight, stored), stored
        except InputError as error:
            if change.replacement:
                raise self._adapter.error(f"{change.replacement!r}: {error}") from None
            raise InputError(self._base.blame(str(error))) from None

    def _merged(self, target: _Target, change: _Change) -> Values:
        """Not yet quantised."""
        adapter, weight = self._adapter, replace(target.part.weight, quantization=None)
        part = replace(target.part, weight=weight)
        blocks: Iterator[Array]
        if EXPANDED in weight.ignore and part.keys[1:] and not (change.replacement or target.place):
            values = base = self._unchanged(part)
            blocks, dtype = (base.rows(*chunk) for chunk in row_chunks(weight)), weight.dtype
        else:
            _, stored = self._checked(target, change)
            assert isinstance(stored.dtype, DType)
            values = ArrayValues(weight, stored.load, weight.transpose and not stored.logical)
            base = replace(values, weight=replace(weight, dtype=stored.dtype))
            blocks, dtype = base.blocks(), stored.dtype
        if not (change.update or change.bias):
            return values
        if not weight.dtype.is_float or weight.dtype.bytes == 1:
            raise adapter.error(f"it changes {label(weight)}, which is {weight.dtype}; {MERGE_ELSEWHERE}")
        merged = (
            self._with_update(weight, base, change)
            if change.update
            else self._with_bias(weight, base, change)
        )
        # Nearly always, a bound shows that nothing overflows, and the sums need not be made twice.
        if not merged.bound(largest_magnitude(blocks, dtype)) <= weight.dtype.largest:
            try:
                census = bands(DType.F64, weight.dtype).count(merged.blocks())
                check_census(target.part.weight, DType.F64, census)
            except InputError as error:
                raise adapter.error(f"once it is merged, {error}") from None
        return merged

    def _stored(self, target: _Target) -> LazyTensor:
        part = target.part
        stored = self._base.tensors[part.key] if part.keys == [part.key] else None
        if not stored or (isinstance(stored, PlanTensor) and stored.weight.quantization):
            form = "only quantised, and quantising it again would lose much of the change"
            advice = "give the unquantised model as the base"
            if stored is None and not target.place:
                advice += f", or compile a spec whose weight has `ignore: [{EXPANDED}]`, for more bits"
            raise self._adapter.error(
                f"it changes {label(part.weight)}, which {self._base.title} "
                + (f"holds {form}; {advice}" if part.keys else "lacks")
            )
        if not target.place:
            return stored
        index, count = target.place
        check_tensor(replace(part.weight, shape=(count, *part.weight.shape)), stored.shape, stored.dtype)
        return LazyTensor(stored.shape[1:], stored.dtype, lambda: stored.load()[index], stored.logical)

    def _with_bias(self, weight: Weight, base: Values, change: _Change) -> LowRankValues:
        assert change.bias
        key, scale = change.bias
        if self._adapter.tensors[key].shape != weight.shape:
            raise self._adapter.error(f"{self._adapter.described(key)} does not fit {_shaped(weight)}")
        added = self._adapter.read(key).astype(np.float64).reshape(1, -1)
        return LowRankValues(weight, base, lambda: (np.array([[scale]]), added))

    def _with_update(self, weight: Weight, base: Values, change: _Change) -> LowRankValues:
        adapter, update = self._adapter, change.update
        assert update
        flipped, lengths = self._is_flipped(weight, change), None
        if update.magnitude:
            lengths = adapter.read(update.magnitude).astype(np.float64).reshape(-1, 1)
            if len(lengths) != adapter.tensors[update.b].shape[0]:
                raise adapter.error(f"{adapter.described(update.magnitude)} does not fit {_shaped(weight)}")
            lengths = lengths.T if flipped != weight.transpose else lengths
        return LowRankValues(weight, base, partial(_factors, adapter, weight, change, flipped), lengths)

    def _fitting(self, weight: Weight, change: _Change) -> set[bool]:
        """False if B @ A has the shape of the model's tensor, and True if its transpose has."""
        update, shape = change.update, weight.stored_shape
        assert update
        a, b = (self._adapter.tensors[key].shape for key in (update.a, update.b))
        shape = shape if change.half is None else (2 * shape[0], *shape[1:])
        product = (b[0], *a[1:])
        options = {False: product, True: product[::-1] if len(product) == 2 else None}
        allowed = [True] if update.kind == "embedding" else [False, True]
        fitting = {flipped for flipped in allowed if options[flipped] == shape}
        if not fitting or change.expert >= a[0] // update.rank:
            raise self._adapter.error(
                f"{self._adapter.described(update.a)} and {self._adapter.described(update.b)} do not fit "
                f"{_shaped(weight)}; is it this model's adapter?"
            )
        return fitting

    def _known_orientations(self, targets: Sequence[_Target]) -> dict[tuple[str, bool], set[bool]]:
        """Those that shapes settle, for each kind of layer and each `transpose` that the adapter reaches."""
        known: dict[tuple[str, bool], set[bool]] = defaultdict(set)
        for target in targets:
            for change in target.changes:
                if change.update:
                    fitting = self._fitting(target.part.weight, change)
                    known[change.update.kind, target.part.weight.transpose] |= (
                        fitting if len(fitting) == 1 else set()
                    )
        return dict(known)

    def _is_flipped(self, weight: Weight, change: _Change) -> bool:
        """PEFT sets `fan_in_fan_out` anew for each layer, so the saved one tells only of the last."""
        update, stated = change.update, self._adapter.fan_in_fan_out
        assert update
        options = self._fitting(weight, change)
        if len(options) > 1:
            options = self._orientations[update.kind, weight.transpose]
        is_uniform = ("linear", not weight.transpose) not in self._orientations
        if not options and update.kind == "linear" and (is_uniform or stated == weight.transpose):
            return stated
        if len(options) != 1:
            raise self._adapter.error(
                f"{_shaped(weight)} fits the product of {update.b!r} and {update.a!r} either way round, and "
                f"the adapter does not show which is meant; {MERGE_ELSEWHERE}"
            )
        return min(options)


def _keys(target: _Target) -> list[str]:
    return [key for change in target.changes for key in change.keys]


def _shaped(weight: Weight) -> str:
    return f"{label(weight)} of shape {format_shape(weight.stored_shape)}"


def _uses(plan: Plan) -> tuple[Collection[str], Collection[str]]:
    """The tensors that `embedding` looks into, and those that anything else reads."""
    looked_up: set[str] = set()
    others: set[str] = set()
    for definition in check_spec(plan.spec, plan.name).graph.definitions:
        for node in (node for value in definition.values for node in value.walk()):
            users = looked_up if node.op is ops.EMBEDDING else others
            users.update(argument.name for argument in node.args if argument.source)
    return looked_up, others


def _factors(adapter: Adapter, weight: Weight, change: _Change, flipped: bool) -> tuple[Array, Array]:
    """Two matrices whose product is added to the weight, as the spec declares it."""
    update = change.update
    assert update
    a, b, rank = adapter.read(update.a), adapter.read(update.b), update.rank
    # A has one expert's rows after another's, and B has their columns interleaved.
    left = b.reshape(len(b), rank, -1)[:, :, change.expert]
    right = a.reshape(-1, rank, math.prod(a.shape[1:]))[change.expert]
    if flipped:
        left, right = right.T, left.T
    if change.half is not None:
        left = np.split(left, 2)[change.half]
    if weight.transpose:
        left, right = right.T, left.T
    return left.astype(np.float64, order="C") * update.scale, right.astype(np.float64, order="C")
