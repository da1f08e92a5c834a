"""Which tensor gives which weight. Every compile and refit asks here, be its source a file or a dict."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from kimectl.errors import InputError
from kimectl.plan.checkpoint import Checkpoint
from kimectl.plan.compressed import PACKED, keys_of
from kimectl.plan.fitting import label
from kimectl.plan.names import (
    listing,
    natural_order,
    neighbourhood,
    other_spelling,
    respelling,
    tied_name,
    without_tools,
    without_wrappers,
    wraps_model,
)
from kimectl.plan.unused import Place, ignores, judge_unused, rotation_faults
from kimectl.tensors import INDEX, Weight

_MOST_EXPLAINED = 8
_LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]+(?![^.])")
# A name that starts with one of these means that part of a model, and no other.
_PART = re.compile(
    "encoder|decoder|vis|image|text|language|audio|speech|teacher|student|ema|draft|head|generator|discriminator"
)


@dataclass(frozen=True)
class Part:
    """What one tensor gives: a whole weight, or one expert of a stack."""

    weight: Weight
    key: str
    keys: Sequence[str]  # `key` alone, or the codes and scales whose names start with it


@dataclass(frozen=True)
class _Shift:
    """One prefix by which the checkpoint's names differ from the `from:` names."""

    added: str = ""
    dropped: str = ""

    def apply(self, name: str) -> str:
        return self.added + name.removeprefix(self.dropped)


@dataclass(frozen=True)
class _Hit:
    name: str  # as it was looked for, after the caller's prefix
    key: str  # the checkpoint's own. For a stack that comes apart, its first expert's.
    apart: bool = False
    own: bool = False  # by the weight's own name, in place of its `from:`


class Match:
    """The tensors under `prefix` that give `weights`. A layer that would be misread is refused at once."""

    def __init__(self, weights: Sequence[Weight], checkpoint: Checkpoint, prefix: str = "") -> None:
        self.checkpoint, self._weights = checkpoint, weights
        keys = {without_tools(key): key for key in checkpoint.tensors}
        # Where two keys differ only by a tool's prefix, it is what tells them apart.
        spell = without_tools if len(keys) == len(checkpoint.tensors) else str
        if spell is str:
            keys = {key: key for key in checkpoint.tensors}
        self._prefix = prefix = spell(prefix)
        self._keys = {name[len(prefix) :]: key for name, key in keys.items() if name.startswith(prefix)}
        self._sources = {weight.name: spell(weight.source) for weight in weights}
        self._sharers: dict[str, int] = {}
        for source in self._sources.values():
            self._sharers[source] = self._sharers.get(source, 0) + 1

        self._shift, self._doubt = _Shift(), ""
        self._hits = self._look_up(self._shift)
        if len(self._hits) < len(weights):
            self._shift = self._choose_shift()
            self._hits = self._look_up(self._shift)
        self.absent = [weight for weight in weights if weight.name not in self._hits]
        self.parts = {weight: self._parts(weight) for weight in weights if weight.name in self._hits}
        self.strays = self._judge_unused()  # the keys under the prefix that belong to no layer that is read

    def require(self, partial: bool) -> None:
        """Refuses absent weights, unless `partial` and some are there, and a dict's misspelt keys."""
        if self.checkpoint.is_dict and (self.strays or self.absent):
            self._check_keys(partial)
        if self.absent and not (partial and self.parts):
            raise self._lacking({weight: self._wanted(weight) for weight in self.absent}, not partial)

    def missing_keys(self) -> list[str]:
        return [self._prefix + self._wanted(weight) for weight in self.absent]

    def _wanted(self, weight: Weight) -> str:
        return self._shift.apply(self._sources[weight.name])

    # Finding the weights

    def _look_up(self, shift: _Shift) -> dict[str, _Hit]:
        return {weight.name: hit for weight in self._weights if (hit := self._hit(weight, shift))}

    def _hit(self, weight: Weight, shift: _Shift) -> _Hit | None:
        source = self._sources[weight.name]
        own = None if weight.name in self._sharers else self._key(weight, weight.name)
        if own and self._sharers[source] > 1:  # only their own names can give such weights different values
            return _Hit(weight.name, own, own=True)
        for name in map(shift.apply, self._spellings(source)):
            if key := self._key(weight, name):
                return _Hit(name, key)
            if (
                INDEX in name
                and len(weight.shape) > 1
                and (key := self._key(weight, name.replace(INDEX, "0")))
            ):
                return _Hit(name, key, apart=True)
        if own:
            return _Hit(weight.name, own, own=True)
        name = shift.apply(source)
        key = tied_name(self._prefix + name, self.checkpoint.tensors, self.checkpoint.config)
        return _Hit(name, key) if key else None

    def _spellings(self, source: str) -> Iterator[str]:
        yield source
        if "." in self._prefix + source and (other := other_spelling(source)) and other not in self._sharers:
            yield other

    def _key(self, weight: Weight, name: str) -> str | None:
        if weight.quantization and name + PACKED in self._keys:
            return self._keys[name + PACKED].removesuffix(PACKED)
        return self._keys.get(name)

    def _parts(self, weight: Weight) -> list[Part]:
        hit, tensors = self._hits[weight.name], self.checkpoint.tensors
        if not hit.apart:
            return [Part(weight, hit.key, keys_of(weight, hit.key, tensors))]
        parts = []
        for index in map(str, range(weight.shape[0])):
            expert = replace(weight, shape=weight.shape[1:], source=weight.source.replace(INDEX, index))
            name = hit.name.replace(INDEX, index)
            if not (key := self._key(weight, name)):  # even a partial refit takes a stack whole
                raise self._lacking({expert: name}, advise_partial=False)
            parts.append(Part(expert, key, keys_of(expert, key, tensors)))
        return parts

    # Prefixes

    def _choose_shift(self) -> _Shift:
        """The one prefix that finds the most weights, if it cannot lead to another layer or sub-model."""
        drops = [_Shift(dropped=prefix) for prefix in self._droppable()]
        counts = {shift: self._found_by(shift) for shift in drops}
        # Dropping less leaves more of each name to be compared, so that is no rival to dropping more.
        shifts = [max(drops, key=counts.__getitem__)] if drops else []
        shifts += [_Shift(added=prefix) for prefix in self._addable()]
        counts = {shift: self._found_by(shift) for shift in shifts}
        most = max(counts.values(), default=0)
        if most <= len(self._hits):
            aligned = (shift for shift in drops if self._lines_up(shift.dropped) and not self._hits)
            return next(aligned, _Shift())  # so that messages name what was meant
        best = [shift for shift in shifts if counts[shift] == most]
        if len(best) == 1 and (best[0].dropped or self._may_add(best[0].added, most)):
            return best[0]
        prefixes = sorted((self._prefix + shift.added for shift in best if shift.added), key=natural_order)
        ways = f"under {listing(prefixes)}" + "".join(
            f", and without {s.dropped!r}" for s in best if s.dropped
        )
        cause = "; only one can be meant" if len(best) > 1 else ", which may be another layer or sub-model"
        self._doubt = (
            f"\nthere are such names {ways}{cause}; "
            "give the prefix that you mean in `from:`, or as prefix= in Python"
        )
        return _Shift()

    def _found_by(self, shift: _Shift) -> int:
        """How many weights it finds; none, if it would take one from the tensor of its exact name."""
        hits = self._look_up(shift)
        for name, exact in self._hits.items():
            if name not in hits or (hits[name].key != exact.key and not exact.own):
                return 0
        return len(hits)

    def _addable(self) -> list[str]:
        absent = (source for name, source in self._sources.items() if name not in self._hits)
        names = {each for source in absent for each in self._spellings(source)}
        names |= {name.replace(INDEX, "0") for name in names}
        names |= {name + PACKED for name in names}
        return list(
            dict.fromkeys(head for key in self._keys for head in _heads(key) if key[len(head) :] in names)
        )

    def _may_add(self, prefix: str, found: int) -> bool:
        if wraps_model(prefix, self.checkpoint.config):
            return True
        on_all = found == len(self._weights) and all(name.startswith(prefix) for name in self._keys)
        return on_all and not self._is_numbered(prefix)

    def _droppable(self) -> list[str]:
        heads = {head for source in self._sources.values() for head in _heads(source) if INDEX not in head}
        return [head for head in sorted(heads, key=lambda head: (len(head), head)) if self._may_drop(head)]

    def _may_drop(self, prefix: str) -> bool:
        dotted = [source for source in self._sources.values() if "." in source]
        on_all = all(source.startswith(prefix) for source in dotted)
        if on_all and self._lines_up(prefix):
            return True
        if prefix.partition(".")[0] in self._first_words:  # then its absence below is real
            return False
        if wraps_model(prefix, self.checkpoint.config):
            return True
        if not on_all:
            return False
        rests = [source.removeprefix(prefix) for source in dotted]
        # A dict may be one module's own state_dict(), which says nothing of where the module lies.
        if self.checkpoint.is_dict and self._holds_only(rests):
            return True
        if self._is_numbered(prefix) or _PART.search(prefix):
            return False
        return self._holds_only(rests) or any(re.search(r"\.[0-9*]+\.", rest) for rest in rests)

    def _lines_up(self, prefix: str) -> bool:
        """Whether the caller's prefix ends where this one of the `from:` names does, and so replaces it."""
        ends = {
            _LAYER_NUMBER.sub("0", each).removesuffix(".").rpartition(".")[2]
            for each in (prefix, self._prefix)
        }
        return bool(self._prefix) and len(ends) == 1

    def _is_numbered(self, prefix: str) -> bool:
        return any(map(str.isdigit, without_wrappers(prefix, self.checkpoint.config.model_type)))

    def _holds_only(self, names: Sequence[str]) -> bool:
        """Whether every tensor lies in the layer of one of these names."""
        layers = tuple(name[: name.rfind(".") + 1].partition(INDEX)[0] for name in names if "." in name)
        flat = len(layers) < len(names)
        return all(name.startswith(layers) or (flat and "." not in name) for name in self._keys)

    @cached_property
    def _first_words(self) -> set[str]:
        return {name.partition(".")[0] for name in self._keys if "." in name}

    # What is left over

    @cached_property
    def _unused(self) -> dict[str, str]:
        """The checkpoint's keys that no weight takes, by their names after the prefix."""
        used = {key for parts in self.parts.values() for part in parts for key in part.keys}
        return {name: key for name, key in self._keys.items() if key not in used}

    def _judge_unused(self) -> list[str]:
        faults, settled = rotation_faults(self.parts, self.checkpoint), set[str]()
        if self._unused:
            # A `from:` tensor gives way to the own names of all who share it, and is then no oversight.
            taken = {self._wanted(weight) for weight in self.parts if self._hits[weight.name].own}
            unused = {name: key for name, key in self._unused.items() if name not in taken}
            places = [place for weight in self._weights for place in self._places(weight)]
            more, settled = judge_unused(places, unused, self.checkpoint)
            faults += more
        if faults:
            more = [f"and {len(faults) - _MOST_EXPLAINED} more"] if faults[_MOST_EXPLAINED:] else []
            raise InputError("\n".join([*map(self.checkpoint.blame, faults[:_MOST_EXPLAINED]), *more]))
        return [key for key in self._unused.values() if key not in settled]

    def _places(self, weight: Weight) -> Iterator[Place]:
        hit, source = self._hits.get(weight.name), self._sources[weight.name]
        name = hit.name if hit and not hit.own else self._wanted(weight)
        yield Place(weight, name, found=bool(hit), bare="." not in source and source != "weight")
        if not hit or hit.own:
            yield Place(weight, weight.name, found=bool(hit), bare=True)
        elif not hit.apart and self._key(weight, name) is None:
            yield Place(
                weight, without_tools(hit.key)[len(self._prefix) :], found=True, bare=False, tied=True
            )

    def _check_keys(self, partial: bool) -> None:
        """A dict may be a whole model's, or hold a few keys that someone typed."""
        for weight in self.absent:
            if weight.name in self._keys and weight.name in self._sharers:
                raise InputError(
                    f"'{weight.name}' is both a weight's name and another weight's source; "
                    f"give that weight as '{weight.source}'"
                )
        strays = set(self.strays)
        names = [name for name, key in self._unused.items() if key in strays]
        known = [*self._sources, *map(self._wanted, self._weights)]
        if not any("." in name for name in names):
            for weight in self._weights:
                if {weight.name, self._wanted(weight)}.intersection(names):
                    raise InputError(f"the weight '{weight.name}' is given twice: also as '{weight.source}'")
            by_layers = self._hits and not self.absent and all("." in hit.name for hit in self._hits.values())
            unknown = [name for name in names if not any(ignores(weight, name) for weight in self._weights)]
            if unknown and not by_layers:
                raise self._unknown(unknown, known)
        if partial and self.parts and (misspelt := self._misspelt(strays)):
            raise self._unknown(misspelt, [self._prefix + name for name in known])

    def _misspelt(self, strays: set[str]) -> list[str]:
        """Where few keys are left over, those that resemble the name of a weight that would be skipped."""
        inside = set(self._keys.values())
        keys = [key for key in self.checkpoint.tensors if key in strays or key not in inside]
        if len(keys) > len(self._weights):
            return []
        wanted = [*self.missing_keys(), *(self._prefix + weight.name for weight in self.absent)]
        given = {_LAYER_NUMBER.sub("0", key) for key in inside - strays}
        return [
            key
            for key in keys
            if _LAYER_NUMBER.sub("0", key) not in given and difflib.get_close_matches(key, wanted, cutoff=0.8)
        ]

    def _unknown(self, keys: Sequence[str], known: Sequence[str]) -> InputError:
        others = f" (nor {listing(keys[1:])})" if keys[1:] else ""
        hint = respelling(keys[0], known) or f"; its weights are {listing(self._sources) or 'none'}"
        return InputError(f"the plan has no weight {keys[0]!r}{others}{hint}")

    def _lacking(self, wanted: Mapping[Weight, str], advise_partial: bool) -> InputError:
        sources = {self._wanted(weight) for weight in self._weights}
        spare = [name for name in self._keys if name not in sources]
        lines = [f"{self.checkpoint.title} lacks {len(wanted)} of {len(self._weights)} weights:"]
        for index, (weight, name) in enumerate(wanted.items()):
            line = f"  {label(replace(weight, source=self._prefix + name))}"
            if index < _MOST_EXPLAINED:
                typos = respelling(self._prefix + name, (self._prefix + each for each in spare))
                line += typos or neighbourhood(name, self._keys, self._prefix)
            lines.append(line)
        if advise_partial and self._hits and self.checkpoint.is_dict:
            lines.append("pass partial=True to keep their values")
        return InputError("\n".join(lines) + self._doubt)


def _heads(name: str) -> Iterator[str]:
    """Each start of the name that ends in a dot."""
    end = 0
    while end := name.find(".", end) + 1:
        yield name[:end]
