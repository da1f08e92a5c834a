"""Where a checkpoint has each weight: under its `from:` name, or under a spelling that leaves no doubt."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kimectl.base.tensors import INDEX, Weight
from kimectl.checkpoints.compressed import PACKED
from kimectl.checkpoints.names import (
    listing,
    natural_order,
    other_spelling,
    tied_name,
    without_numbers,
    without_tools,
    without_wrappers,
    wraps_model,
)
from kimectl.checkpoints.opening import Checkpoint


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
        spelt = ((spell(key), key) for key in checkpoint.tensors)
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
        if weight.quantization and name + PACKED in self.keys:
            return self.keys[name + PACKED].removesuffix(PACKED)
        return self.keys.get(name)

    def _hits(self, shift: _Shift) -> dict[Weight, Hit]:
        return {weight: hit for weight in self._weights if (hit := self._hit(weight, shift))}

    def _hit(self, weight: Weight, shift: _Shift) -> Hit | None:
        source = self._sources[weight]
        own = None if weight.name in self.sharers else self.key(weight, weight.name)
        if own and self.sharers[source] > 1:  # only their own names can give such weights different values
            return Hit(weight.name, own, own=True)
        for name in map(shift.apply, self._spellings(source)):
            if key := self.key(weight, name):
                return Hit(name, key)
            if len(weight.shape) > 1 and (key := self.key(weight, name.replace(INDEX, "0"))):
                return Hit(name, key, apart=True)
        if own:
            return Hit(weight.name, own, own=True)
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
        names |= {name + PACKED for name in names}
        return {head for name in self.keys for head in _heads(name) if name[len(head) :] in names}

    def _may_add(self, prefix: str, found: int) -> bool:
        if wraps_model(prefix, self._checkpoint.config):
            return True
        on_all = found == len(self._weights) and all(name.startswith(prefix) for name in self.keys)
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
