"""What a peer brings to a race."""

from collections.abc import Sequence
from dataclasses import dataclass

from kimectl.measure.timing import Replay, Timer, ranking
from kimectl.verify.tools import DeviceTools

_FINALISTS = 3


@dataclass(frozen=True)
class Implementation:
    """A verified way to do a case's work."""

    replay: Replay
    error: float
    note: str = ""
    failures: tuple[str, ...] = ()  # of other ways, which might have been faster


def first_line(error: Exception) -> str:
    """A library's message can run to pages."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def fastest(tools: DeviceTools, replays: Sequence[Replay]) -> int:
    """The index of a peer's best alternative: a short race of all, then a longer one of the leaders."""
    timer, field = Timer(tools), dict(enumerate(replays))
    for keep, rounds, milliseconds in ((_FINALISTS, 2, 0), (1, 4, 4)):
        if len(field) > keep:
            field = {index: field[index] for index in ranking(timer.race(field, rounds, milliseconds))[:keep]}
    return next(iter(field))
