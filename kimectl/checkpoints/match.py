"""Whether a checkpoint can fill a plan, and with which tensors. Every compile and refit asks here."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kimectl.base.errors import InputError
from kimectl.base.tensors import INDEX, Weight
from kimectl.checkpoints.compressed import keys_of, packed_names, plain_name, takes_codes
from kimectl.checkpoints.experts import with_single_experts
from kimectl.checkpoints.fitting import label
from kimectl.checkpoints.inferred import inference_fault
from kimectl.checkpoints.names import (
    is_constant,
    listing,
    natural_order,
    neighbourhood,
    other_spelling,
    respelling,
    tied_name,
    without_numbers,
    without_tools,
    without_wrappers,
    wraps_model,
)
from kimectl.checkpoints.opening import Checkpoint
from kimectl.checkpoints.unused import Place, ignores, judge_unused, rotation_faults
from kimectl.tensorio.mapped import LazyTensor, fetch

_MOST_EXPLAINED = 8


@dataclass(frozen=True)
class Hit:
    name: str  # as it was looked for
    key: str  # the checkpoint's own. For a stack that comes apart, its first expert's.
    apart: bool = False
    own: bool = False  # by the weight's own name, in place of its `from:`


@dataclass(frozen=True)
class _Shift:
    """One prefix by which the checkpoint's names differ from the `from:` names."""

    added: str = ""
    dropped: str = ""

    def apply(self, name: str) -> str:
        return self.added + name.removeprefix(self.dropped)


class Lookup:
    """A "key" is spelt as in the checkpoint. A "name" is what is left of it after the caller's prefix."""

    def __init__(self, weights: Sequence[Weight], checkpoint: Checkpoint, prefix: str) -> None:
        self._weights, self._checkpoint = weights, checkpoint
        # Where two keys differ only by a tool's prefix, it is what tells them apart.
        distinct = len(set(map(without_tools, checkpoint.tensors))) == len(checkpoint.tensors)
        spell = without_tools if distinct else str
        self.prefix = prefix = spell(prefix)
        spelt = [(spell(name), key) for name, key in checkpoint.synonyms.items()]
        spelt += [(spell(key), key) for key in checkpoint.tensors]
        self.keys = {name.removeprefix(prefix): key for name, key in spelt if name.startswith(prefix)}
        self._sources = {weight: spell(weight.source) for weight in weights}
        self.sharers = Counter(self._sources.values())  # how many weights have each `from:` name
        self.doubt = ""  # the tail of a message about the prefixes that were not taken

        self._shift = _Shift()
        self.hits = self._hits(self._shift)
        if len(self.hits) < len(weights):
            self._shift = self._choose_shift()
            self.hits = self._hits(self._shift)

    def wanted(self, weight: Weight) -> str:
        """The name that should give the weight."""
        return self._shift.apply(self._sources[weight])

    def key(self, weight: Weight, name: str) -> str | None:
        for packed in packed_names(name) if takes_codes(weight) else ():
            if packed in self.keys:
                return plain_name(self.keys[packed])
        return self.keys.get(name)

    def by_own_names(self, weight: Weight) -> list[Hit]:
        names = (name for name in (weight.name, *weight.aliases) if name not in self.sharers)
        return [Hit(name, key, own=True) for name in names if (key := self.key(weight, name))]

    def _hits(self, shift: _Shift) -> dict[Weight, Hit]:
        return {weight: hit for weight in self._weights if (hit := self._hit(weight, shift))}

    def _hit(self, weight: Weight, shift: _Shift) -> Hit | None:
        source = self._sources[weight]
        own = next(iter(self.by_own_names(weight)), None)
        if own and self.sharers[source] > 1:  # only their own names can give such weights different values
            return own
        for name in map(shift.apply, self._spellings(source)):
            if key := self.key(weight, name):
                return Hit(name, key)
            if len(weight.shape) > 1 and (key := self.key(weight, name.replace(INDEX, "0"))):
                return Hit(name, key, apart=True)
        if own:
            return own
        name = shift.apply(source)
        key = tied_name(self.prefix + name, self._checkpoint.tensors, self._checkpoint.config)
        return Hit(name, key) if key else None

    def _spellings(self, source: str) -> Iterator[str]:
        yield source
        if "." in self.prefix + source and (other := other_spelling(source)) and other not in self.sharers:
            yield other

    def _choose_shift(self) -> _Shift:
        """The one prefix that finds the most weights, if it cannot lead to another layer or sub-model."""
        drops = [_Shift(dropped=prefix) for prefix in self._droppable()]
        # Dropping less leaves more of each name to be compared, so dropping more is no rival to it.
        shifts = [max(drops, key=self._found_by)] if drops else []
        shifts += [_Shift(added=prefix) for prefix in self._addable()]
        counts = {shift: self._found_by(shift) for shift in shifts}
        most = max(counts.values(), default=0)
        if most <= len(self.hits):
            aligned = (shift for shift in drops if self._lines_up(shift.dropped) and not self.hits)
            return next(aligned, _Shift())  # so that messages name what was meant
        best = [shift for shift in shifts if counts[shift] == most]
        if len(best) == 1 and (best[0].dropped or self._may_add(best[0].added, most)):
            return best[0]
        added = sorted((self.prefix + shift.added for shift in best if shift.added), key=natural_order)
        dropped = "".join(f", and without {shift.dropped!r}" for shift in best if shift.dropped)
        cause = "; only one can be meant" if len(best) > 1 else ", which may be another layer or sub-model"
        self.doubt = (
            f"\nthere are such names under {listing(added)}{dropped}{cause}; "
            "give the one that you mean in `from:`, or as the prefix of a refit"
        )
        return _Shift()

    def _found_by(self, shift: _Shift) -> int:
        """How many weights it finds; none, if it would take one from the tensor of its exact name."""
        hits = self._hits(shift)
        for weight, exact in self.hits.items():
            if weight not in hits or (hits[weight].key != exact.key and not exact.own):
                return 0
        return len(hits)

    def _addable(self) -> set[str]:
        absent = (source for weight, source in self._sources.items() if weight not in self.hits)
        names = {each for source in absent for each in self._spellings(source)}
        names |= {name.replace(INDEX, "0") for name in names}
        names |= {packed for name in names for packed in packed_names(name)}
        return {head for name in self.keys for head in _heads(name) if name[len(head) :] in names}

    def _may_add(self, prefix: str, found: int) -> bool:
        if wraps_model(prefix, self._checkpoint.config):
            return True
        needed = sum(not is_constant(weight.source) for weight in self._weights)
        on_all = found >= needed and all(name.startswith(prefix) for name in self.keys)
        return on_all and not self._is_numbered(prefix)

    def _droppable(self) -> list[str]:
        """The shortest first."""
        dotted = [source for source in self.sharers if "." in source]
        first_words = {name.partition(".")[0] for name in self.keys if "." in name}

        def may_drop(prefix: str) -> bool:
            on_all = all(source.startswith(prefix) for source in dotted)
            if on_all and self._lines_up(prefix):
                return True
            if prefix.partition(".")[0] in first_words:  # then its absence below is real
                return False
            if wraps_model(prefix, self._checkpoint.config):
                return True
            # A dict may be one module's own state_dict(), which says nothing of where the module lies.
            if not on_all or (self._is_numbered(prefix) and not self._checkpoint.is_dict):
                return False
            return self._holds_only([source.removeprefix(prefix) for source in dotted])

        heads = {head for source in dotted for head in _heads(source) if INDEX not in head}
        return sorted(filter(may_drop, heads), key=lambda head: (len(head), head))

    def _lines_up(self, prefix: str) -> bool:
        """Whether the caller's prefix ends where this one of the `from:` names does, and so replaces it."""
        ends = {without_numbers(each).removesuffix(".").rpartition(".")[2] for each in (prefix, self.prefix)}
        return bool(self.prefix) and len(ends) == 1

    def _is_numbered(self, prefix: str) -> bool:
        return any(map(str.isdigit, without_wrappers(prefix, self._checkpoint.config.model_type)))

    def _holds_only(self, names: Sequence[str]) -> bool:
        """Whether every tensor lies in the layer of one of these names."""
        layers = tuple(name[: name.rfind(".") + 1].partition(INDEX)[0] for name in names if "." in name)
        flat = len(layers) < len(names)
        return all(name.startswith(layers) or (flat and "." not in name) for name in self.keys)


def _heads(name: str) -> Iterator[str]:
    """Each start of the name that ends in a dot."""
    end = 0
    while end := name.find(".", end) + 1:
        yield name[:end]


def _are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    return first.dtype == second.dtype and np.array_equal(fetch(first.load()), fetch(second.load()))


@dataclass(frozen=True)
class Part:
    """What one tensor gives: a whole weight, or one expert of a stack."""

    weight: Weight
    key: str
    keys: Sequence[str]  # `key` alone, or the codes and scales whose names start with it


class Match:
    """The tensors under `prefix` that give `weights`. A layer that would be misread is refused at once."""

    def __init__(self, weights: Sequence[Weight], checkpoint: Checkpoint, prefix: str = "") -> None:
        self.checkpoint, self._weights = with_single_experts(checkpoint, weights), weights
        self._lookup = lookup = Lookup(weights, self.checkpoint, prefix)
        self.absent = [
            weight for weight in weights if weight not in lookup.hits and not is_constant(weight.source)
        ]
        if fault := inference_fault(map(lookup.wanted, self.absent), lookup.keys):
            raise InputError(f"{checkpoint.title} {fault}")
        self.parts = {weight: self._parts(weight, hit) for weight, hit in lookup.hits.items()}
        # The keys under the prefix that belong to no layer that is read, by their names after it.
        self.strays = self._judge_unused()

    def require(self, partial: bool) -> None:
        """Refuses absent weights, unless `partial` and some are there, and a dict's misspelt keys."""
        if self.checkpoint.is_dict:
            self._check_keys(partial)
        if self.absent and not (partial and self.parts):
            raise self._lacking({weight: self._lookup.wanted(weight) for weight in self.absent}, not partial)

    def missing_keys(self) -> list[str]:
        return [self._lookup.prefix + self._lookup.wanted(weight) for weight in self.absent]

    def _parts(self, weight: Weight, hit: Hit) -> list[Part]:
        tensors = self.checkpoint.tensors
        if not hit.apart:
            return [Part(weight, hit.key, keys_of(weight, hit.key, tensors))]
        parts = []
        for index in map(str, range(weight.shape[0])):
            expert = replace(weight, shape=weight.shape[1:], source=weight.source.replace(INDEX, index))
            name = hit.name.replace(INDEX, index)
            if not (key := self._lookup.key(weight, name)):  # even a partial refit takes a stack whole
                raise self._lacking({expert: name}, advise_partial=False)
            parts.append(Part(expert, key, keys_of(expert, key, tensors)))
        return parts

    def _judge_unused(self) -> dict[str, str]:
        lookup = self._lookup
        used = {key for parts in self.parts.values() for part in parts for key in part.keys}
        used |= {key for weight in self.parts if weight.aliases for key in self._repeats(weight)}
        unused = {name: key for name, key in lookup.keys.items() if key not in used}
        # A `from:` tensor gives way to the own names of all who share it, and is then no oversight.
        owners = {weight: lookup.wanted(weight) for weight, hit in lookup.hits.items() if hit.own}
        judged = {name: unused[name] for name in unused.keys() - owners.values()}
        any_left = len(used) < len(self.checkpoint.tensors)
        places = [place for weight in self._weights for place in self._places(weight)] if any_left else []
        faults, settled = judge_unused(places, judged, self.checkpoint, lookup.prefix)
        faults += rotation_faults(self.parts, self.checkpoint)
        # Among a model's tensors, one that is called `bias` or `scale` is the model's and not the spec's.
        if others := sorted(key for name, key in judged.items() if "." in name and key not in settled):
            faults += [
                f"{label(weight)} does not take {lookup.hits[weight].key!r}, which beside tensors such as "
                f"{others[0]!r} may be something else; give it under its `from:` name alone"
                for weight in owners
            ]
        if faults:
            more = [f"and {len(faults) - _MOST_EXPLAINED} more"] if faults[_MOST_EXPLAINED:] else []
            raise InputError("\n".join([*map(self.checkpoint.blame, faults[:_MOST_EXPLAINED]), *more]))
        return {name: key for name, key in unused.items() if key not in settled}

    def _repeats(self, weight: Weight) -> Iterator[str]:
        """The keys that give a tied weight again, under its other names."""
        tensors, hit = self.checkpoint.tensors, self._lookup.hits[weight]
        if not hit.own and hit.name not in (weight.name, *weight.aliases):
            return
        for other in self._lookup.by_own_names(weight):
            keys, again = (keys_of(weight, each.key, tensors) for each in (hit, other))
            pairs = zip(keys, again, strict=False)
            if len(keys) != len(again) or not all(
                a == b or _are_equal(tensors[a], tensors[b]) for a, b in pairs
            ):
                raise InputError(
                    self.checkpoint.blame(
                        f"{hit.key!r} and {other.key!r} differ, but the plan holds them as one weight, since "
                        "they have one source; give one of them, or compile with a `from:` for each"
                    )
                )
            yield from again

    def _places(self, weight: Weight) -> Iterator[Place]:
        lookup, hit = self._lookup, self._lookup.hits.get(weight)
        name = hit.name if hit and not hit.own else lookup.wanted(weight)
        source = without_tools(weight.source)
        yield Place(weight, name, found=bool(hit), bare="." not in source and source != "weight")
        if not hit or hit.own:
            yield Place(weight, hit.name if hit else weight.name, found=bool(hit), bare=True)
        elif not hit.apart and lookup.key(weight, name) is None:  # tied to another layer's tensor
            yield Place(weight, without_tools(hit.key).removeprefix(lookup.prefix), found=True, bare=True)

    def _check_keys(self, partial: bool) -> None:
        """A dict may be a whole model's, or hold a few keys that someone typed."""
        lookup = self._lookup
        for weight in self.absent:
            if weight.name in lookup.keys and weight.name in lookup.sharers:
                raise InputError(
                    f"'{weight.name}' is both a weight's name and another weight's source; "
                    f"give that weight as '{weight.source}'"
                )
        if self.strays and not any("." in name for name in self.strays):
            for weight in self._weights:
                if self.strays.keys() & {weight.name, lookup.wanted(weight)}:
                    raise InputError(f"the weight '{weight.name}' is given twice: also as '{weight.source}'")
            by_layers = (
                self.parts and not self.absent and all("." in hit.name for hit in lookup.hits.values())
            )
            unknown = [
                key for name, key in self.strays.items() if not any(ignores(w, name) for w in self._weights)
            ]
            if unknown and not by_layers:
                raise self._unknown(unknown)
        if partial and self.parts and self.absent and (misspelt := self._misspelt()):
            raise self._unknown(misspelt)

    def _misspelt(self) -> list[str]:
        """Where few keys are left over, those that resemble the name of a weight that would be skipped."""
        taken = {key for name, key in self._lookup.keys.items() if name not in self.strays}
        left = [key for key in self.checkpoint.tensors if key not in taken]
        if len(left) > len(self._weights):
            return []
        wanted = [*self.missing_keys(), *(self._lookup.prefix + weight.name for weight in self.absent)]
        in_other_layers = set(map(without_numbers, taken))
        return [
            key
            for key in left
            if without_numbers(key) not in in_other_layers and difflib.get_close_matches(key, wanted, 1, 0.8)
        ]

    def _unknown(self, keys: Sequence[str]) -> InputError:
        names = [weight.name for weight in self._weights]
        known = (self._lookup.prefix + name for name in (*names, *map(self._lookup.wanted, self._weights)))
        others = f" (nor {listing(keys[1:])})" if keys[1:] else ""
        hint = respelling(keys[0], known) or f"; its weights are {listing(names) or 'none'}"
        return InputError(f"the plan has no weight {keys[0]!r}{others}{hint}")

    def _lacking(self, wanted: Mapping[Weight, str], advise_partial: bool) -> InputError:
        lookup, prefix = self._lookup, self._lookup.prefix
        sources = set(map(lookup.wanted, self._weights))
        spare = [prefix + name for name in lookup.keys if name not in sources]
        lines = [f"{self.checkpoint.title} lacks {len(wanted)} of {len(self._weights)} weights:"]
        for index, (weight, name) in enumerate(wanted.items()):
            line = f"  {label(replace(weight, source=prefix + name))}"
            if index < _MOST_EXPLAINED:
                line += respelling(prefix + name, spare) or neighbourhood(name, lookup.keys, prefix)
            lines.append(line)
        if advise_partial and lookup.hits and self.checkpoint.is_dict:
            lines.append("pass partial=True to keep their values")
        return InputError("\n".join(lines) + lookup.doubt)
