"""Plans and timings of made-up numbers, for the gate's pure steps."""

from dataclasses import dataclass, replace

import numpy as np

from tests.host.sample_plans import sample_plan


@dataclass(frozen=True)
class Samples:
    base: tuple[float, ...] = ()
    new: tuple[float, ...] = ()
    cublaslt: tuple[float, ...] = ()
    failure: str = ""


@dataclass(frozen=True)
class Seen:
    gpu: str = "Synthetic GPU"
    sm_mhz: int | None = 1000
    memory_mhz: int | None = None
    throttle_reasons: tuple[str, ...] = ()
    other_processes: int | None = 0


def steady(base=100.0, new=100.0, cublaslt=100.0):
    return Samples((base,) * 3, (new,) * 3, (cublaslt,) * 3)


def measuring(draw, seen=Seen()):
    """A `measure` whose samples are `draw(comparison, seed)`."""
    return lambda comparisons, seed: ([draw(comparison, seed) for comparison in comparisons], seen)


def noisy(seed, spread, slowdown=0.0, modes=lambda random: (0, 0)):
    """`spread` is that of a process's log ratio. `modes` says which sides land 13% slower in a process."""
    random = np.random.default_rng(seed)

    def draw(comparison, process):
        base, new = 100 * 1.13 ** np.array(modes(random))
        # The sides swap places with the seed's parity, and one place is 0.3% faster.
        new *= (1 + slowdown) * np.exp(random.normal(0.003 * (-1) ** process, spread))
        return Samples(*(tuple((side * random.normal(1, 0.003, 5)).tolist()) for side in (base, new)))

    return measuring(draw)


def plan(sizes=(1, 32), archs=("sm_90a",), launches=1, arena_bytes=256, **kernel_fields):
    """The sample plan, with these buckets and with its product's kernel changed."""
    sample = sample_plan(stripped=True)
    program = sample.programs[0]
    bucket = replace(program.buckets[0], steps=program.buckets[0].steps * launches, arena_bytes=arena_bytes)
    program = replace(
        program,
        kernels=(replace(program.kernels[0], **kernel_fields), *program.kernels[1:]),
        buckets=tuple(replace(bucket, dims={"tokens": size}) for size in sizes),
    )
    return replace(sample, programs=tuple(replace(program, arch=arch) for arch in archs))
