"""Lock files: the tuned choices of one spec, a line each, in JSON."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

from kimectl.base.errors import InputError
from kimectl.base.files import StrPath, read_file, write_file
from kimectl.base.records import from_data, to_data
from kimectl.families.table import Choice, choices_like
from kimectl.planner.kernels import Built
from kimectl.planner.selection import Selection, Site

FORMAT = 1
_LARGEST_FILE = 16 << 20


@dataclass(frozen=True)
class Locked:
    arch: str
    line: str
    bucket: str
    task: str  # its signature
    gpu: str  # where it was tuned
    choice: str
    cubin: str  # the start of its SHA-256
    # A tuning run began and did not reach this entry. The next one does only these and the missing ones.
    pending: bool = False


@dataclass(frozen=True)
class _File:
    format: int
    choices: tuple[Locked, ...]


def _place(entry: Locked) -> tuple[str, str, str]:
    return entry.arch, entry.task, entry.bucket


def _place_of(selection: Selection, site: Site) -> tuple[str, str, str]:
    return selection.target.name, site.signature, site.bucket


def _fingerprint(built: Built) -> str:
    return built.kernel.sha256[:12]


class Lock:
    def __init__(self, path: StrPath, must_exist: bool) -> None:
        self.path = path
        if must_exist and not os.path.exists(path):
            raise InputError(f"cannot read {path}: there is no such file; --tune writes it")
        entries = read_entries(path) if os.path.exists(path) else ()
        self._entries: dict[tuple[str, str, str], Locked] = {}
        for entry in entries:
            if self._entries.setdefault(_place(entry), entry).choice != entry.choice:
                raise InputError(
                    f"{path} has two {entry.arch} choices for line '{entry.line}' at {entry.bucket}; "
                    "delete one"
                )

    def count(self, selection: Selection) -> int:
        """Of the sites that have an entry."""
        return sum(_place_of(selection, site) in self._entries for site in selection.sites)

    def apply(self, selection: Selection, warn: Callable[[str], None]) -> None:
        """Makes the recorded choices, and reports each entry that is stale or missing."""
        sites = {_place_of(selection, site): site for site in selection.sites}
        usable: list[tuple[Site, Choice]] = []
        for place, entry in self._entries.items():
            if entry.arch != selection.target.name:
                continue
            site = sites.get(place)
            if site and (choice := _offered(selection, site, entry.choice)):
                usable.append((site, choice))
            else:
                cause = (
                    "its choice is no longer a candidate" if site else "the spec has no such work any more"
                )
                warn(f"{self.path}: the entry for line '{entry.line}' at {entry.bucket} is stale: {cause}")
        for (site, choice), built in zip(usable, selection.build(usable), strict=True):
            if isinstance(built, InputError):
                raise type(built)(
                    f"{self.path}: the choice for {site}, `{choice}`, cannot be built; mend the kernel, or "
                    f"delete that entry and tune again: {built}"
                )
            selection.choose(site, choice, built, tuned=True)
            if _fingerprint(built) != self._entries[_place_of(selection, site)].cubin:
                warn(f"{self.path}: the entry for {site} is stale: its code has changed since it was tuned")

    def begin(self, selection: Selection) -> list[Site]:
        """The sites to tune: all, or those that an interrupted run left. Entries for no site are dropped."""
        places = {_place_of(selection, site): site for site in selection.sites}
        own = {place: entry for place, entry in self._entries.items() if entry.arch == selection.target.name}
        kept = {
            place: entry
            for place, entry in own.items()
            if place in places and places[place] in selection.tuned
        }
        finished = len(kept) == len(places) and not any(entry.pending for entry in kept.values())
        self._entries = {place: entry for place, entry in self._entries.items() if place not in own}
        self._entries |= {
            place: replace(entry, pending=entry.pending or finished) for place, entry in kept.items()
        }
        return [site for place, site in places.items() if place not in kept or self._entries[place].pending]

    def record(self, selection: Selection, site: Site, gpu: str) -> None:
        """Writes the file anew with this site's choice, so that no finished work is ever lost."""
        choice, cubin = str(selection.choices[site]), _fingerprint(selection.built[site])
        entry = Locked(selection.target.name, site.task.line, site.bucket, site.signature, gpu, choice, cubin)
        self._entries[_place(entry)] = entry
        order = {_place_of(selection, each): index for index, each in enumerate(selection.sites)}
        entries = sorted(self._entries.values(), key=lambda each: (each.arch, order.get(_place(each), 0)))
        lines = ",\n".join(f"  {json.dumps(to_data(each, terse=True))}" for each in entries)
        write_file(self.path, f'{{"format": {FORMAT}, "choices": [\n{lines}\n]}}\n')


def _offered(selection: Selection, site: Site, text: str) -> Choice | None:
    """Only a choice that tuning could have made is taken, since any other might not be sound."""
    near = choices_like(site.task, site.dims, selection.target, text)
    return _reached(near, site, text) or _reached(selection.ranked(site), site, text)


def _reached(candidates: list[Choice], site: Site, text: str) -> Choice | None:
    words = set(text.split())

    def likeness(choice: Choice) -> int:
        return len(words.intersection(str(choice).split()))

    # Each tuning run may vary the last one's winner, so a choice can be several variants from its candidate.
    for choice in sorted(candidates, key=likeness, reverse=True):
        while (nearer := max((choice, *choice.variants(site.task, site.dims)), key=likeness)) is not choice:
            choice = nearer
        if str(choice := choice.with_hints(text)) == text:
            return choice
    return None


def read_entries(path: StrPath) -> tuple[Locked, ...]:
    content = read_file(path, _LARGEST_FILE, "a lock file")
    try:
        data = json.loads(content)
        if isinstance(data, dict) and data.get("format", FORMAT) != FORMAT:
            raise InputError(
                f"it has format {data['format']!r}, and this kimectl reads {FORMAT}; upgrade kimectl"
            )
        return from_data(_File, data).choices
    except (ValueError, RecursionError, InputError) as error:
        raise InputError(f"{path} is not a usable lock file: {error}") from None
