"""What `bench` measured, as the data that its tables, pages and the gate read."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from kimectl.base.errors import InputError
from kimectl.base.files import StrPath, read_file, write_file
from kimectl.base.records import from_data, to_data
from kimectl.base.sizes import format_dims
from kimectl.measure.method import Ceilings, Method
from kimectl.measure.statistics import median_interval

FORMAT = 1
OURS = "kimectl"
CUBLASLT = "cuBLASLt"
LARGEST_FILE = 64 << 20


@dataclass(frozen=True)
class Environment:
    gpu: str
    arch: str
    multiprocessors: int
    versions: Mapping[str, str]  # of the driver, kimectl and each peer's library
    date: str


@dataclass(frozen=True)
class Timing:
    """One side's samples for one case, in microseconds a call."""

    side: str  # OURS, or the name of a peer
    samples: tuple[float, ...]  # back to back, one a round
    error: float  # ||result - reference|| / ||reference||
    latency: tuple[float, ...] = ()  # one isolated call at a time
    joules: float | None = None  # a call
    note: str = ""  # on a peer that does part of the work, such as "products only"
    apart: tuple[float, ...] = ()  # with an ordinary kernel between calls, whose own time is taken off

    @property
    def median(self) -> float:
        return median(self.samples)

    @property
    def median_apart(self) -> float | None:
        return median(self.apart) if self.apart else None


@dataclass(frozen=True)
class Case:
    """One plan at one size: the whole of it, or one of its lines."""

    plan: str
    dims: Mapping[str, int]
    flops: int
    bytes: int
    choices: tuple[str, ...]
    spill_bytes: int
    timings: tuple[Timing, ...]  # ours first; none if the result was wrong
    line: str = ""  # empty for the whole plan
    failure: str = ""  # why it was not timed
    notes: tuple[str, ...] = ()  # such as why a peer is missing
    # ||dequantised - given|| / ||given|| of its worst weight. A timing's error is against dequantised ones.
    quantization_error: float | None = None
    untuned: Timing | None = None  # in some stored reports: of the cost model's choices, in the same race
    code: str = ""  # of a whole plan: a hash of all that its launches do. Older reports have none.

    @property
    def label(self) -> str:
        return case_label(self.plan, self.dims) + (f" / {self.line}" if self.line else "")

    @property
    def tflops(self) -> float:
        return self.flops / self.timings[0].median / 1e6

    @property
    def terabytes_per_second(self) -> float:
        return self.bytes / self.timings[0].median / 1e6

    @property
    def uses_library(self) -> bool:
        """Whether cuBLASLt does some of our side's work. Such a case is timed, but has no ratio."""
        return any(choice.startswith("cublaslt ") for choice in self.choices)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours, back to back."""
        return self._ratio([timing.median for timing in self._compared])

    @property
    def ratio_apart(self) -> float | None:
        return self._ratio([timing.median_apart for timing in self._compared])

    @property
    def _compared(self) -> list[Timing]:
        """Ours and its peers. One that does part of the work counts if no other ran."""
        whole = [timing for timing in self.timings[1:] if not timing.note]
        return [*self.timings[:1], *(whole or self.timings[1:])]

    def _ratio(self, times: Sequence[float | None]) -> float | None:
        known = [time for time in times if time]
        if self.uses_library or len(known) < max(len(times), 2):
            return None
        return min(known[1:]) / known[0]

    def roofline_share(self, ceilings: Ceilings) -> float:
        """The least time that arithmetic or memory would need at its ceiling, over our time."""
        return max(self.tflops / ceilings.tflops, self.terabytes_per_second / ceilings.terabytes_per_second)


@dataclass(frozen=True)
class Report:
    environment: Environment
    method: Method
    ceilings: Ceilings
    cases: tuple[Case, ...]

    def to_json(self) -> str:
        """What `bench --json` writes, and the gate reads."""
        document = {"format": FORMAT, **to_data(self)}
        for case, entry in zip(self.cases, document["cases"], strict=True):
            entry.update(derived_fields(case, self.ceilings))
            for timing, side in zip(case.timings, entry["timings"], strict=True):
                side.update(median_us=timing.median, interval_us=median_interval(timing.samples))
                side.update(apart_us=timing.median_apart)
        return json.dumps(document, indent=1) + "\n"


def case_label(plan: str, dims: Mapping[str, int]) -> str:
    return f"{plan} {format_dims(dims)}" if dims else plan


def derived_fields(case: Case, ceilings: Ceilings) -> dict[str, float | None]:
    """What files hold beside a case's own fields, so that scripts need not compute it."""
    if not case.timings:
        return dict.fromkeys(("tflops", "terabytes_per_second", "roofline_share", "ratio", "ratio_apart"))
    return {
        "tflops": case.tflops,
        "terabytes_per_second": case.terabytes_per_second,
        "roofline_share": case.roofline_share(ceilings),
        "ratio": case.ratio,
        "ratio_apart": case.ratio_apart,
    }


def write_report(report: Report, path: StrPath) -> None:
    write_file(path, report.to_json())


def read_report(path: StrPath) -> Report:
    content = read_file(path, LARGEST_FILE, "a bench report")
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a bench report: {error}") from None
    if not isinstance(document, dict) or not {"format", "environment"} <= document.keys():
        raise InputError(f"{path} is not a bench report; `kimectl bench --json` writes one")
    if document["format"] != FORMAT:
        raise InputError(f"{path} has report format {document['format']!r}; this kimectl reads {FORMAT}")
    try:
        report = from_data(Report, document)
        _check(report)
    except InputError as error:
        raise InputError(f"{path} is a damaged bench report: {error}") from None
    return report


def _check(report: Report) -> None:
    if not all(
        0 < rate < math.inf for rate in (report.ceilings.tflops, report.ceilings.terabytes_per_second)
    ):
        raise InputError("its ceilings must be positive")
    for case in report.cases:
        if not (0 <= case.flops < 2**80 and 0 <= case.bytes < 2**80):
            raise InputError(f"the flops or bytes of {case.label} are out of range")
        if not case.failure and not (case.timings and case.timings[0].side == OURS):
            raise InputError(f"{case.label} has neither a failure nor a first timing of {OURS}")
        for timing in filter(None, (*case.timings, case.untuned)):
            if not timing.samples or not all(
                0 < sample < math.inf for sample in timing.samples + timing.apart
            ):
                raise InputError(f"the samples of {timing.side} in {case.label} must be positive times")
