"""How times are sampled, and the rates that they are held against. Nothing here needs a GPU."""

from dataclasses import dataclass

_STREAMING_INTENSITY = 300  # FLOPs a byte, below which memory bounds a call


@dataclass(frozen=True)
class Method:
    """How samples were taken. Reports compare only where this is equal."""

    cache: str = "cold"  # cold: operands rotate through `rotation_bytes`; warm: one set is reused
    rounds: int = 9
    sample_ms: float = 10.0
    rotation_bytes: int = 200_000_000
    # Weights that are read once leave L2 first, but the few megabytes prefetched of each copy do not. With
    # few copies those would all survive a rotation, and a product bound by memory would gain up to 5%.
    streaming_rotation_bytes: int = 1_000_000_000
    apart_rotation_bytes: int = 800_000_000  # the least for calls that are timed apart

    def rotation_for(self, flops: int, moved: int, *, apart: bool = False) -> int:
        if self.cache != "cold":
            return 0
        usual = self.streaming_rotation_bytes if flops < _STREAMING_INTENSITY * moved else self.rotation_bytes
        return max(usual, self.apart_rotation_bytes) if apart else usual


@dataclass(frozen=True)
class Ceilings:
    """The best rates measured on this GPU in the same run."""

    tflops: float
    terabytes_per_second: float
