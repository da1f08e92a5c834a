"""The tuner's races between Hopper products, recorded so that the cost model can be fitted with no GPU.

The file is gzipped JSON, with a line for each site. `configs` has a row of values for each configuration,
under the names in `settings`. A race is a list of [the number of a row, microseconds].
"""

import gzip
import json
import statistics
import threading
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kimectl.base.errors import InputError
from kimectl.base.files import read_file, write_file
from kimectl.families.sm90.config import CHOSEN, Config, Traits
from kimectl.families.sm90.gemm import STREAM, TILE, mapping_of, problem_of
from kimectl.families.sm90.space import Problem
from kimectl.families.table import Choice
from kimectl.plan.launch import Launch
from kimectl.planner.selection import Site
from kimectl.tune.worker import TuningWorker

RACES = "races.jsonl.gz"

_LARGEST_FILE = 16 << 20
_SETTINGS = ("swapped", *CHOSEN)


@dataclass(frozen=True)
class SiteRaces:
    name: str
    problem: Problem
    alone: bool  # no neighbour's time is in the samples
    races: Sequence[Mapping[Config, float]]  # median microseconds


def _problem_at(site: Site) -> Problem | None:
    mapping = mapping_of(site.task)
    return problem_of(site.task, mapping, site.dims) if mapping else None


def _config_of(problem: Problem, choice: Choice) -> Config:
    return Config(problem.traits, choice.family == STREAM.name, *(choice.settings[name] for name in CHOSEN))


def _to_line(site: SiteRaces) -> str:
    rows = {config: row for row, config in enumerate(dict.fromkeys(c for race in site.races for c in race))}
    record = {
        "name": site.name,
        "problem": asdict(site.problem),
        "alone": site.alone,
        "settings": _SETTINGS,
        "configs": [[int(getattr(config, name)) for name in _SETTINGS] for config in rows],
        "races": [
            [[rows[config], float(f"{time:.4g}")] for config, time in race.items()] for race in site.races
        ],
    }
    return json.dumps(record, separators=(",", ":")) + "\n"


def _from_line(line: str) -> SiteRaces:
    record = json.loads(line)
    traits = Traits(**record["problem"].pop("traits"))
    siblings = tuple(record["problem"].pop("siblings"))
    configs = [Config(traits, **dict(zip(record["settings"], row, strict=True))) for row in record["configs"]]
    races = [{configs[row]: time for row, time in race} for race in record["races"]]
    return SiteRaces(
        record["name"], Problem(traits, siblings=siblings, **record["problem"]), record["alone"], races
    )


def read_races(path: Path) -> list[SiteRaces]:
    content = read_file(path, _LARGEST_FILE, "a file of races")
    try:
        return [_from_line(line) for line in gzip.decompress(content).decode().splitlines()]
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is not a file of races for this cost model: {error}") from None


class RaceFile:
    """It keeps what earlier runs recorded. Each addition replaces the whole file, so a kill cannot cut it."""

    def __init__(self, path: Path) -> None:
        self._path, self._writing = path, threading.Lock()
        self._lines = {site.name: _to_line(site) for site in read_races(path)} if path.exists() else {}

    def add(self, site: SiteRaces) -> None:
        with self._writing:
            self._lines[site.name] = _to_line(site)
            text = "".join(line for _, line in sorted(self._lines.items()))
            write_file(self._path, gzip.compress(text.encode(), compresslevel=6, mtime=0))


class RaceRecorder:
    """Listens to a tuner's calls of its worker. `choices` names the launches that go by."""

    def __init__(self, spec_name: str, choices: Mapping[tuple[Site, Launch], Choice]) -> None:
        self._spec_name, self._choices = spec_name, choices
        self._alone = True
        self._launches: dict[int, Launch] = {}
        self._races: list[Mapping[int, Sequence[float]]] = []

    def hear(self, method: object, arguments: Sequence[Any], result: Any) -> None:
        if method == TuningWorker.open:
            (context,) = arguments
            self._alone = not (context.before or context.after)
        elif method == TuningWorker.admit and not result:
            number, _, launch = arguments
            self._launches[number] = launch
        elif method == TuningWorker.race:
            self._races.append(result)

    def finish(self, site: Site) -> SiteRaces | None:
        """What was heard since the last site, unless the cost model is not of this site's kernels."""
        launches, heard = self._launches, self._races
        self._launches, self._races = {}, []
        choices = {
            number: choice
            for number, launch in sorted(launches.items())
            if (choice := self._choices.get((site, launch))) and choice.family in (STREAM.name, TILE.name)
        }
        if not choices or not (problem := _problem_at(site)):
            return None
        # A later entrant of the same configuration differs in a setting that the model does not see.
        numbers: dict[Config, int] = {}
        for number, choice in choices.items():
            numbers.setdefault(_config_of(problem, choice), number)
        races = [
            {config: statistics.median(race[number]) for config, number in numbers.items() if number in race}
            for race in heard
        ]
        races = [race for race in races if len(race) > 1]
        name = f"{self._spec_name}, {site}, {site.signature}"
        return SiteRaces(name, problem, self._alone, races) if races else None
