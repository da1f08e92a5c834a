"""nvdisasm's text as instructions, and those beside their source lines."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kimectl.base.errors import InputError, MachineError
from kimectl.base.files import file_error, read_file
from kimectl.nvrtc.model import MAX_SOURCE_BYTES
from kimectl.nvrtc.toolkit import PROGRAM_COMMANDS, find_program

_SECONDS = 120
_TARGET = re.compile(r"^\s*\.target\s+(sm_\w+)", re.MULTILINE)
_SECTION = re.compile(r"\s*\.section\s+\.text\.([^,]+),")
_PLACE = re.compile(r'\s*//## File "(.*?)", line (\d+)(?: inlined at "(.*)", line (\d+))?$')
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]{4,})\*/\s+(.*?)\s*(\(\*.*\*\))?\s*;")
_LABEL = re.compile(r"(\S+):$")
_OPERATION = re.compile(r"(?:@!?\w+\s+)?([\w.]*)")


@dataclass(frozen=True)
class Place:
    file: str
    line: int

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


@dataclass(frozen=True)
class Instruction:
    offset: int
    text: str
    labels: tuple[str, ...]
    places: tuple[Place, ...]  # its own line, and then each call that it was inlined through
    spills: bool  # it stores a register on the stack, or loads it back

    @property
    def operation(self) -> str:
        """Such as `LDG.E.128`."""
        found = _OPERATION.match(self.text)
        return found[1] if found else ""

    @property
    def opcode(self) -> str:
        """Such as `LDG`."""
        return self.operation.partition(".")[0]


@dataclass(frozen=True)
class Disassembly:
    arch: str
    functions: Mapping[str, tuple[Instruction, ...]]  # by symbol

    def reached_from(self, symbol: str) -> tuple[Instruction, ...]:
        """A kernel's instructions, and then those of the functions that it calls."""
        symbols = [symbol]
        for caller in symbols:
            named = re.findall(r"[`@]\(+([^\s()]+)", "\n".join(each.text for each in self.functions[caller]))
            symbols += [
                name for name in dict.fromkeys(named) if name in self.functions and name not in symbols
            ]
        return tuple(each for name in symbols for each in self.functions[name])


@cache
def read_sass(cubin: bytes, origin: str) -> Disassembly:
    """`origin` names the cubin in errors."""
    text = _run_nvdisasm(cubin, origin)
    if not (target := _TARGET.search(text)):
        raise InputError(f"{origin}: nvdisasm finds no architecture in this cubin")
    functions: dict[str, list[Instruction]] = {}
    current: list[Instruction] = []
    labels: list[str] = []
    places: list[Place] = []
    last: tuple[Place, ...] = ()
    for line in text.split("\n"):
        if found := _INSTRUCTION.match(line):
            last = tuple(dict.fromkeys(places)) or last
            spills = "SpillRefill" in (found[3] or "")
            current.append(
                Instruction(int(found[1], 16), " ".join(found[2].split()), (*labels,), last, spills)
            )
            labels, places = [], []
        elif found := _PLACE.match(line):
            places.append(Place(found[1], int(found[2])))
            places += [Place(found[3], int(found[4]))] if found[3] else []
        elif found := _SECTION.match(line):
            current, labels, last = functions.setdefault(found[1], []), [], ()
        elif (found := _LABEL.match(line)) and not found[1].startswith(".text."):
            labels.append(found[1])
            if not found[1].startswith(
                "."
            ):  # a function within the kernel's section, which may have no lines
                last = ()
    return Disassembly(target[1], {symbol: _unpadded(code) for symbol, code in functions.items()})


def _run_nvdisasm(cubin: bytes, origin: str) -> str:
    if not (program := find_program("nvdisasm")):
        raise MachineError(f"reading SASS needs nvdisasm; install it with: {PROGRAM_COMMANDS['nvdisasm']}")
    command = [program, "--print-code", "--print-line-info-inline", "kernel.cubin"]
    try:
        with tempfile.TemporaryDirectory(prefix="kimectl-") as folder:
            Path(folder, "kernel.cubin").write_bytes(cubin)
            done = subprocess.run(
                command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=_SECONDS
            )
    except OSError as error:
        raise file_error("run", program, error) from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{origin}: nvdisasm did not read it in {_SECONDS} s") from None
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0] or f"it ended with status {done.returncode}"
        raise InputError(f"{origin}: nvdisasm cannot read this cubin: {cause}")
    return done.stdout


def _unpadded(code: list[Instruction]) -> tuple[Instruction, ...]:
    """Without the NOPs that fill a section up."""
    while code and code[-1].text == "NOP":
        code.pop()
    return tuple(code)


def spill_bytes(code: Sequence[Instruction]) -> int:
    """Stores and loads together, as ptxas counts them."""
    widths = {"8": 1, "16": 2, "64": 8, "128": 16}
    spills = (each.operation for each in code if each.spills and each.opcode in ("STL", "LDL"))
    return sum(
        widths[found[1]] if (found := re.search(r"\.[US]?(8|16|64|128)\b", each)) else 4 for each in spills
    )


def source_reader(texts: Mapping[str, str]) -> Callable[[Place], str]:
    """It gives the code at a place. `texts` has, by path, the sources that are not read from the disk."""

    @cache
    def lines_of(file: str) -> list[str]:
        if file in texts:
            return texts[file].split("\n")
        if not Path(file).is_file():
            return []
        return read_file(file, MAX_SOURCE_BYTES, "a source").decode("utf-8-sig", "replace").split("\n")

    return lambda place: "".join(lines_of(place.file)[place.line - 1 : place.line]).strip()


def beside_source(code: Sequence[Instruction], texts: Mapping[str, str]) -> Iterator[str]:
    """The instructions, each run of them under the source line that it came from."""
    read = source_reader(texts)
    targets = set(re.findall(r"\.L_\w+", "\n".join(each.text for each in code)))
    shown: tuple[Place, ...] = ()
    for each in code:
        yield from (f"{label}:" for label in each.labels if label in targets or not label.startswith("."))
        if each.places and each.places != shown:
            own, *callers = shown = each.places
            source = read(own)
            yield f"// {own}{' < '.join(['', *map(str, callers)])}{f': {source}' if source else ''}"
        yield f"        /*{each.offset:04x}*/  {each.text} ;{'  // spill' if each.spills else ''}"
