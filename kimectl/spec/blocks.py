"""Repeated blocks, unrolled. In round 3 of the block `layer`, the line or weight `q` becomes `layer.3.q`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from kimectl.spec import limits
from kimectl.spec.arithmetic import read_integer
from kimectl.spec.declarations import Dims, check_usable
from kimectl.spec.entry import Entry

BLOCK_KEYS = ("repeat", "weights", "state", "ops")


@dataclass(frozen=True)
class LineResult:
    name: str  # whole, and empty for an output that the line drops
    updates: str = ""  # the whole name of the state tensor that it gives a new value


@dataclass(frozen=True)
class Placed:
    """A line, a weight or a state tensor, in one round of its blocks. Its entry's key is its whole name."""

    entry: Entry
    dims: Dims
    names: Mapping[str, str]  # the whole names that its short ones now stand for
    results: tuple[LineResult, ...] = ()  # of a line

    @property
    def is_repeated(self) -> bool:
        return "." in self.entry.key


@dataclass
class Unrolled:
    weights: list[Placed] = field(default_factory=list)
    state: dict[str, Placed] = field(default_factory=dict)
    lines: list[Placed] = field(default_factory=list)
    carried: dict[str, str] = field(default_factory=dict)  # the spec's own names that a block has replaced
    named: set[str] = field(default_factory=set)  # the lines' whole names
    rounds: int = 0


def is_block(entry: Entry) -> bool:
    return isinstance(entry.value, dict)


def line_names(entry: Entry) -> list[str]:
    """A line such as `y, _: my_kernel(x)` has several, and an empty one for each `_`."""
    if is_block(entry) or "," not in entry.key:
        return [check_usable(entry, entry.key)]
    words = [word.strip() for word in entry.key.split(",", limits.KERNEL_OUTPUTS)]
    if len(words) > limits.KERNEL_OUTPUTS:
        raise entry.error(f"the line passes the limit of {limits.KERNEL_OUTPUTS} names")
    names = ["" if word == "_" else check_usable(entry, word) for word in words]
    if not any(names) or any(name and names.count(name) > 1 for name in names):
        raise entry.error("a line's names must differ, and cannot all be _")
    return names


def unroll(fields: Mapping[str, Entry], dims: Dims) -> Unrolled:
    found = Unrolled([Placed(entry, dims, {}) for entry in fields["weights"].mapping().values()])
    found.state = {name: Placed(entry, dims, {}) for name, entry in fields["state"].mapping().items()}
    fixed = {*fields["weights"].mapping(), *fields["constants"].mapping()}
    names = {name: name for name in (*fields["inputs"].mapping(), *found.state)}
    names = _add_lines(found, fields["ops"], "", dims, names, fixed)
    found.carried = {name: whole for name, whole in names.items() if name != whole}
    return found


def _add_lines(
    found: Unrolled, section: Entry, prefix: str, dims: Dims, names: dict[str, str], fixed: Collection[str]
) -> dict[str, str]:
    """`names` as they are after these lines. `fixed` are those of weights and constants."""
    for entry in section.mapping().values():
        if is_block(entry):
            names = _add_block(found, entry, prefix, dims, names, fixed)
            continue
        keys = line_names(entry)
        for key in filter(None, keys):
            if key in fixed:
                raise entry.error(f"the name '{key}' is already that of a weight or a constant")
            if prefix + key in found.named:
                raise entry.error(f"the name '{key}' is already that of a line of this block")
        results = tuple(
            LineResult(key and prefix + key, names[key] if names.get(key) in found.state else "")
            for key in keys
        )
        found.named.update(each.name for each in results if each.name)
        whole = ", ".join(each.name for each in results if each.name)
        found.lines.append(Placed(replace(entry, key=whole), dims, names, results))
        section.check_count(len(found.named), limits.LINES)
        names = names | {
            key: each.updates or each.name for key, each in zip(keys, results, strict=True) if key
        }
    return names


def _add_block(
    found: Unrolled, block: Entry, prefix: str, dims: Dims, names: dict[str, str], fixed: Collection[str]
) -> dict[str, str]:
    index, fields = check_usable(block, block.key), block.fields(BLOCK_KEYS, ("repeat", "ops"))
    if index in dims.names or index in names or index in fixed:
        raise block.error(f"a block's name stands for its round, but '{index}' is already a dim or a tensor")
    for number in range(read_integer(fields["repeat"], dims.names, 0, limits.LINES)):
        found.rounds += 1
        if found.rounds > limits.LINES:
            raise block.error(f"the blocks pass the limit of {limits.LINES} rounds")
        own, start = dims.with_fixed(index, number), f"{prefix}{index}.{number}."
        weights = {}
        for key, entry in fields["weights"].mapping().items():
            if check_usable(entry, key) in names or key in fixed:
                raise entry.error(f"the name '{key}' is already used outside this block")
            given = dict(entry.value) if isinstance(entry.value, dict) else None
            if given and "if" in given and not read_integer(given.pop("if"), own.names, -(2**63), 2**63):
                continue
            found.weights.append(Placed(Entry(given or entry.value, start + key, entry.place), own, {}))
            fields["weights"].check_count(len(found.weights), limits.WEIGHTS)
            weights[key] = start + key
        state = {key: start + key for key in fields["state"].mapping()}
        for key, entry in fields["state"].mapping().items():
            if check_usable(entry, key) in names or key in fixed or key in fields["weights"].mapping():
                raise entry.error(f"the name '{key}' is already that of another tensor")
            found.state[start + key] = Placed(replace(entry, key=start + key), own, {})
            fields["state"].check_count(len(found.state), limits.LINES)
        after = _add_lines(found, fields["ops"], start, own, names | weights | state, {*fixed, *weights})
        names = {name: after[name] for name in names}
    return names
