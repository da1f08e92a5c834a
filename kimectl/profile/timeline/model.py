"""A timeline as data. Its times count from the start of its first block."""

from dataclasses import dataclass, field

import numpy as np

from kimectl.base.dtypes import Array

# The span of kernels/common/overlap.cuh, and the names of time that no marker names.
PREVIOUS_LAUNCH, SET_UP, RUNNING, LOST = "previous launch", "set-up", "running", "(records dropped)"

# In nanoseconds. `block` is a block's linear index, and `role` and `name` index the `names` of their Tracks.
BLOCK = np.dtype([(name, np.int64) for name in ("block", "multiprocessor", "start", "end")])
SLICE = np.dtype(BLOCK.descr + [(name, np.int64) for name in ("warp", "role", "name", "waiting")])


@dataclass(frozen=True)
class PhaseTime:
    """Over the warps of one role. A warp's time is its total, where it enters the phase several times."""

    role: str
    phase: str
    warps: int
    begins_us: float  # the median, from the launch's start
    median_us: float
    longest_us: float
    waiting_us: float  # the median of the part that is spent at barriers


@dataclass(frozen=True)
class LaunchTime:
    call: int
    line: str
    kernel: str
    start_us: float
    ready_us: float | None  # when its first wait for the previous launch ended
    end_us: float
    blocks: int
    recorded_blocks: int
    dropped_records: int
    phases: tuple[PhaseTime, ...]


@dataclass(frozen=True, eq=False)
class Tracks:
    """A launch's recorded blocks, and the slices of the warps that stand for their roles."""

    names: tuple[str, ...]
    blocks: Array
    slices: Array

    def warp_label(self, warp: int, role: int) -> str:
        return f"{self.names[role]}, warp {warp}" if role else f"warp {warp}"


@dataclass(frozen=True)
class Timeline:
    apart: bool
    plain_us: float  # a call without markers
    recorded_us: float  # and with them
    resolution_ns: int  # of the clock that the multiprocessors share
    launches: tuple[LaunchTime, ...]
    notes: tuple[str, ...]
    tracks: tuple[Tracks, ...] = field(repr=False)  # one for each launch

    @property
    def cost(self) -> str:
        return (
            f"a call takes {self.recorded_us:.2f} µs with markers and {self.plain_us:.2f} without "
            f"({self.recorded_us / self.plain_us - 1:+.1%}), {'apart' if self.apart else 'back to back'}"
        )
