"""What `bench` measured, as the data that its tables, pages and the gate read."""

from collections.abc import Mapping
from dataclasses import dataclass

OURS = "kimectl"


@dataclass(frozen=True)
class Environment:
    gpu: str
    arch: str
    multiprocessors: int
    versions: Mapping[str, str]  # of the driver, kimectl and each peer's library
    date: str


@dataclass(frozen=True)
class Method:
    """How samples were taken. Reports compare only where this is equal."""

    cache: str = "cold"  # cold: operands rotate through `rotation_bytes`; warm: one set is reused
    rounds: int = 9
    sample_ms: float = 10.0
    rotation_bytes: int = 200_000_000


@dataclass(frozen=True)
class Ceilings:
    """The best rates measured on this GPU in the same run."""

    tflops: float
    terabytes_per_second: float


@dataclass(frozen=True)
class Timing:
    """One side's samples for one case, in microseconds a call."""

    side: str  # OURS, or the name of a peer
    samples: tuple[float, ...]  # back to back, one a round
    error: float  # ||result - reference|| / ||reference||
    latency: tuple[float, ...] = ()  # one isolated call at a time
    joules: float | None = None  # a call
    note: str = ""  # such as "products only"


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


@dataclass(frozen=True)
class Report:
    environment: Environment
    method: Method
    ceilings: Ceilings
    cases: tuple[Case, ...]
