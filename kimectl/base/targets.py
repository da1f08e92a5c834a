"""The GPU architectures that kimectl compiles for, one row each."""

from collections.abc import Mapping
from dataclasses import dataclass

from kimectl.base.errors import InputError


@dataclass(frozen=True)
class Target:
    """An architecture's limits, and the size of its flagship GPU, which the cost models plan for."""

    name: str
    capability: tuple[int, int]
    block_shared_bytes: int
    multiprocessor_shared_bytes: int
    multiprocessor_threads: int
    multiprocessor_blocks: int
    multiprocessors: int

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= (9, 0)

    @property
    def has_fp8(self) -> bool:
        """Whether it can round to FP8, and multiply it on its tensor cores."""
        return self.capability >= (8, 9)

    @property
    def has_f64_tensor_cores(self) -> bool:
        """The others accept the instruction, and are no faster with it."""
        return self.capability in ((8, 0), (9, 0), (10, 0))

    def runs_on(self, capability: tuple[int, int]) -> bool:
        if self.name.endswith("a"):
            return capability == self.capability
        return capability[0] == self.capability[0] and capability >= self.capability


TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", (8, 0), 163 << 10, 164 << 10, 2048, 32, 108),
        Target("sm_86", (8, 6), 99 << 10, 100 << 10, 1536, 16, 84),
        Target("sm_89", (8, 9), 99 << 10, 100 << 10, 1536, 24, 128),
        Target("sm_90a", (9, 0), 227 << 10, 228 << 10, 2048, 32, 132),
        Target("sm_90", (9, 0), 227 << 10, 228 << 10, 2048, 32, 132),
        Target("sm_100", (10, 0), 227 << 10, 228 << 10, 2048, 32, 148),
        Target("sm_120", (12, 0), 99 << 10, 100 << 10, 1536, 24, 170),
    )
}
DEFAULT_TARGET = TARGETS["sm_90a"]


def parse_target(name: str, among: Mapping[str, Target] = TARGETS) -> Target:
    spelling = name.strip().lower().removeprefix("sm").removeprefix("_")
    if target := among.get(f"sm_{spelling}"):
        return target
    raise InputError(f"unknown architecture '{name}'; choose from {', '.join(among)}")


def best_target(capability: tuple[int, int], among: list[Target]) -> Target | None:
    """The most specific target whose code runs on a GPU of this compute capability."""
    fitting = [target for target in among if target.runs_on(capability)]
    return max(fitting, key=lambda target: (target.capability, target.name), default=None)
