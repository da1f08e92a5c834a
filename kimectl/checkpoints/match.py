"""Whether a checkpoint can fill a plan, and with which tensors. Every compile and refit asks here."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from kimectl.base.errors import InputError
from kimectl.base.tensors import INDEX, Weight
from kimectl.checkpoints.compressed import keys_of
from kimectl.checkpoints.fitting import label
from kimectl.checkpoints.lookup import Hit, Lookup
from kimectl.checkpoints.names import listing, neighbourhood, respelling, without_numbers, without_tools
from kimectl.checkpoints.opening import Checkpoint
from kimectl.checkpoints.unused import Place, ignores, judge_unused, rotation_faults

_MOST_EXPLAINED = 8


@dataclass(frozen=True)
class Part:
    """What one tensor gives: a whole weight, or one expert of a stack."""

    weight: Weight
    key: str
    keys: Sequence[str]  # `key` alone, or the codes and scales whose names start with it


class Match:
    """The tensors under `prefix` that give `weights`. A layer that would be misread is refused at once."""

    def __init__(self, weights: Sequence[Weight], checkpoint: Checkpoint, prefix: str = "") -> None:
        self.checkpoint, self._weights = checkpoint, weights
        self._lookup = lookup = Lookup(weights, checkpoint, prefix)
        self.absent = [weight for weight in weights if weight not in lookup.hits]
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

    def _places(self, weight: Weight) -> Iterator[Place]:
        lookup, hit = self._lookup, self._lookup.hits.get(weight)
        name = hit.name if hit and not hit.own else lookup.wanted(weight)
        source = without_tools(weight.source)
        yield Place(weight, name, found=bool(hit), bare="." not in source and source != "weight")
        if not hit or hit.own:
            yield Place(weight, weight.name, found=bool(hit), bare=True)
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
