"""The terms that the families' cost models share."""


def smooth_max(sharpness: float, *times: float) -> float:
    """The time of things that overlap: their sum at a `sharpness` of 1, and towards the longest above it."""
    return float(sum(time**sharpness for time in times) ** (1 / sharpness))


def late_share(blocks: int, slots: int) -> float:
    """The share of the next launch's blocks that must wait for these to end."""
    return min(1, max(0, 2 - slots / max(blocks, 1)))
