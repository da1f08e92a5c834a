"""What a bucket does, as facts that leave out the spec's own names, and how two buckets' facts differ."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

from kimectl.base.sizes import OPERATORS, format_shape
from kimectl.plan.launch import OPTIONAL_BUFFERS, Integer, Launch, MapArgument, Pointer, Real
from kimectl.plan.model import Bucket, Plan, Program


@dataclass(frozen=True)
class Fact:
    text: str
    identity: str = ""  # what is compared in place of the text, where that holds a name which may change

    @property
    def meaning(self) -> str:
        return self.identity or self.text


@dataclass(frozen=True)
class LaunchFacts:
    """A launch of a call, or a fold that one reads."""

    label: str
    choice: str
    facts: Mapping[str, Fact]


@dataclass(frozen=True)
class BucketFacts:
    launches: tuple[LaunchFacts, ...]
    places: tuple[tuple[int, int, bool], ...]  # of the buffers between launches, in the order of first use

    @property
    def sha256(self) -> str:
        meanings = [{name: fact.meaning for name, fact in each.facts.items()} for each in self.launches]
        return hashlib.sha256(repr((meanings, self.places)).encode()).hexdigest()


def renamed_tensors(base: Plan, new: Plan) -> dict[str, str]:
    """BASE's name for each input and output that only NEW has. They pair up in the order of declaration."""
    names: dict[str, str] = {}
    for before, after in ((base.inputs, new.inputs), (base.outputs, new.outputs)):
        kept = {each.name for each in before} & {each.name for each in after}
        old, fresh = ([each.name for each in side if each.name not in kept] for side in (before, after))
        names.update(zip(fresh, old, strict=False))
    return names


def facts_of(plan: Plan, program: Program, bucket: Bucket, renamed: Mapping[str, str]) -> BucketFacts:
    """Values between launches and folds are known by number, and weights by their names in a checkpoint."""
    kernels = {kernel.name: f"{kernel.sha256} {kernel.function}" for kernel in program.kernels}
    roles = {each.name: ("input", each) for each in plan.inputs}
    roles |= {each.name: ("output", each) for each in plan.outputs}
    roles |= {each.name: ("state", each) for each in plan.state}
    weights = {weight.name: weight for weight in plan.weights}
    slots = {slot.weight: slot for slot in program.slots}
    folds = {fold.name: fold for fold in program.folds}
    numbers: dict[str, int] = {}
    launches: list[LaunchFacts] = []

    def tensor_facts(subject: str, name: str) -> Iterator[tuple[str, Fact]]:
        if name in roles:
            role, tensor = roles[name]
            yield subject, Fact(f"{role} {name}", f"{role} {renamed.get(name, name)}")
            yield f"{subject}'s form", Fact(f"{tensor.dtype}{format_shape(tensor.shape)}")
        elif weight := weights.get(name):
            yield subject, Fact(f"weight '{weight.source}'")
            yield f"{subject}'s form", Fact(f"{weight.dtype}{format_shape(weight.shape)}")
            yield f"{subject}'s transpose", Fact(_text(weight.transpose))
            yield f"{subject}'s quantisation", Fact(str(weight.coding or "none"))
            if slot := slots.get(name):
                yield f"{subject}'s layout", Fact(slot.layout)
                yield f"{subject}'s packing", packing(slot.pack, name)
        elif name in OPTIONAL_BUFFERS:
            yield subject, Fact(name)
        else:
            if name not in numbers:
                numbers[name] = len(numbers)
                if name in folds:
                    launches.append(LaunchFacts(f"fold {name}", "", launch_facts(folds[name].launch)))
            yield subject, Fact(name, f"value {numbers[name]}")

    def packing(launch: Launch, weight: str) -> Fact:
        facts = [(name, value) for name, value in _launch_parts(launch) if value != Pointer(weight)]
        return Fact(hashlib.sha256(repr((kernels[launch.kernel], facts)).encode()).hexdigest()[:8])

    def launch_facts(launch: Launch) -> dict[str, Fact]:
        facts = {"kernel": Fact(kernels[launch.kernel][:8], kernels[launch.kernel])}
        for name, value in _launch_parts(launch):
            if isinstance(value, Pointer):
                facts.update(tensor_facts(name, value.buffer))
            else:
                facts[name] = Fact(_text(value))
        return facts

    for step in program.call_steps(bucket):
        launches.append(LaunchFacts(f"line {step.line}", step.choice, launch_facts(step.launch)))
    buffers = sorted(bucket.buffers + bucket.fixed, key=lambda each: numbers.get(each.name, len(numbers)))
    return BucketFacts(tuple(launches), tuple((each.offset, each.bytes, each.scratch) for each in buffers))


def _launch_parts(launch: Launch) -> Iterator[tuple[str, object]]:
    """All but its kernel. A tensor map's tensor is given as a pointer."""
    for number, argument in enumerate(launch.arguments, 1):
        if isinstance(argument, MapArgument):
            yield f"argument {number}", Pointer(argument.over)
            yield from _parts(argument, f"argument {number}'s ", skip=("over", "offset"))
        else:
            yield (
                f"argument {number}",
                Pointer(argument.buffer) if isinstance(argument, Pointer) else argument,
            )
        if isinstance(argument, Pointer | MapArgument) and argument.offset:
            yield f"argument {number}'s offset", argument.offset
    yield from _parts(launch, "", skip=("kernel", "arguments"))


def _parts(record: Any, prefix: str, skip: tuple[str, ...] = ()) -> Iterator[tuple[str, object]]:
    """Every field, so that one which a record gains is compared too."""
    for name in (field.name for field in fields(record) if field.name not in skip):
        if is_dataclass(value := getattr(record, name)):
            yield from _parts(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value


def _text(value: object) -> str:
    if isinstance(value, Integer):
        return f"{value.ctype} {_text(value.size)}"
    if isinstance(value, Real):
        return f"{value.ctype} {value.number!r}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, tuple):
        return str(value)
    if len(value) == 3 and value[0] in OPERATORS:
        symbol, left, right = map(_text, value)
        return f"{symbol}({left}, {right})" if symbol.isalpha() else f"({left} {symbol} {right})"
    return format_shape(map(_text, value))


def list_changes(base: BucketFacts, new: BucketFacts) -> list[str]:
    """In words, launch by launch. It is empty only if the two do the same."""
    if base.sha256 == new.sha256:
        return []
    changes = []
    old, fresh = ([launch.label for launch in side.launches] for side in (base, new))
    matcher = SequenceMatcher(None, old, fresh, autojunk=False)
    for _, start, stop, new_start, new_stop in matcher.get_opcodes():
        for before, after in zip_longest(base.launches[start:stop], new.launches[new_start:new_stop]):
            if before is None:
                changes.append(f"{after.label}: a launch is added")
            elif after is None:
                changes.append(f"{before.label}: a launch is removed")
            else:
                changes += [f"{after.label}: {change}" for change in _compare(before, after)]
    if base.places != new.places:
        changes.append("values lie elsewhere in the arena or in scratch")
    return changes or ["values pass between other launches"]


def _compare(before: LaunchFacts, after: LaunchFacts) -> Iterator[str]:
    changes: dict[str, str] = {}
    absent = Fact("none")
    for name in {**before.facts, **after.facts}:
        was, now = before.facts.get(name, absent), after.facts.get(name, absent)
        # An argument of another kind has other properties, which says no more than that it changed.
        if name.partition("'s ")[0] in changes and absent in (was, now):
            continue
        # An added launch renumbers the values after it, and they keep their names.
        if was.meaning != now.meaning and (was.text != now.text or name == "kernel"):
            changes[name] = f"{name} {was.text} → {now.text}"
    if changes and before.choice != after.choice:
        old, fresh = before.choice.split(), after.choice.split()
        yield f"choice {_only(old, fresh)} → {_only(fresh, old)}"
    yield from changes.values()


def _only(words: list[str], others: list[str]) -> str:
    return " ".join(word for word in words if word not in others) or "none"
