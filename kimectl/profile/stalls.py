"""The source lines at which a kernel's warps stall most, from the CSV of Nsight Compute's source page."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from kimectl.nvrtc.toolkit import header_folders
from kimectl.profile.breakdown import Stall
from kimectl.sass.files import KernelCode
from kimectl.sass.listing import Place, source_reader
from kimectl.sass.sources import known_texts, traced_instructions

MOST_LINES = 5
_REASON = re.compile(r"stall_(\w+)")
_ISSUING = "selected"  # a warp that was sampled as it issued had not stalled
_INLINE_PTX = re.compile(r"\basm\b")
_WORDS = {
    "long_sb": "long scoreboard",
    "short_sb": "short scoreboard",
    "no_inst": "no instruction",
    "imc": "constant miss",
    "wait": "fixed latency",
    **{unit: f"{unit} throttle" for unit in ("lg", "math", "mio", "tex")},
}


@dataclass(frozen=True)
class Sampled:
    """An instruction, and how often a warp was found stalled at it, by reason."""

    address: int
    text: str
    stalls: Counter[str]


# A place in words, and the code there.
Line = tuple[str, str]
Locate = Callable[[Sampled, int], Line | None]  # also given the instruction's offset in its kernel


def _rows(text: str) -> Iterator[list[str]]:
    # Line by line, since ncu does not escape the quotes in a line of source.
    return (next(csv.reader(io.StringIO(line))) for line in text.split("\n") if line.startswith('"'))


def read_samples(text: str) -> list[list[Sampled]]:
    """Each launch's instructions, from `--print-source sass`."""
    launches: list[list[Sampled]] = []
    reasons: dict[int, str] = {}
    for row in _rows(text):
        if row[0] == "Kernel Name":
            launches.append([])
        elif row[0] == "Address":
            reasons = {at: found[1] for at, name in enumerate(row) if (found := _REASON.fullmatch(name))}
        elif launches and row[0].startswith("0x"):
            counts = {name: row[at].replace(",", "") for at, name in reasons.items() if name != _ISSUING}
            stalls = Counter({name: int(count) for name, count in counts.items() if count.isdigit()})
            launches[-1].append(Sampled(int(row[0], 16), " ".join(row[1].split()), +stalls))
    return launches


def by_line_info(text: str) -> Locate:
    """By the lines that the running code carried, from `--print-source cuda,sass`."""
    lines: dict[tuple[int, str], Line] = {}
    file, line, read = "", None, source_reader({})
    for row in _rows(text):
        if row[0] == "File Path":
            file, line = row[1], None
        elif row[0].isdigit():
            place = Place(file, int(row[0]))
            line = str(place), read(place) or row[1].strip()
        elif line and len(row) > 3 and row[2].startswith("0x"):
            lines.setdefault((int(row[2], 16), " ".join(row[3].split())), line)
    return lambda sampled, _: lines.get((sampled.address, sampled.text))


def by_compiling(kernel: KernelCode, warn: Callable[[str], None]) -> Locate:
    """For a plan's kernel, which runs without line info. A line is given with the one that calls it."""
    code, read = traced_instructions(kernel, warn), source_reader(known_texts(kernel))
    places = {each.offset: each.places for each in reversed(code)}  # the kernel's own come first

    def locate(_: Sampled, offset: int) -> Line | None:
        chain = places.get(offset, ())
        # All waits would otherwise share the one line that wraps their instruction.
        own = [each for each in chain if not each.file.startswith(header_folders())] or list(chain)
        if len(own) > 1 and _INLINE_PTX.search(read(own[0])):
            del own[0]
        return (" < ".join(map(str, own[:2])), read(own[0])) if own else None

    return locate


def worst_lines(launch: Sequence[Sampled], locate: Locate) -> tuple[Stall, ...]:
    """An instruction that has no line stands for itself."""
    totals: Mapping[Line, Counter[str]] = defaultdict(Counter)
    for each in launch:
        if each.stalls:
            offset = each.address - launch[0].address
            totals[locate(each, offset) or (f"/*{offset:04x}*/", each.text)].update(each.stalls)
    whole = sum(stalls.total() for stalls in totals.values())
    worst = sorted(totals.items(), key=lambda entry: -entry[1].total())[:MOST_LINES]
    return tuple(
        Stall(
            *line,
            samples=stalls.total(),
            share=stalls.total() / whole,
            reasons={_WORDS.get(name, name.replace("_", " ")): count for name, count in stalls.most_common()},
        )
        for line, stalls in worst
    )
