"""What each `gemv` of a chain brings into L2, for itself and for later launches, while memory would idle.

Memory idles from the end of one launch's loads until the next has its x. A launch's rings cover only a part
of that, so it also asks for weights that a ring will reach much later. The amounts are what whole steps of
Llama models were fastest with on an H100: about what memory delivers in each of those gaps.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kimectl.base.sizes import fixed
from kimectl.families.sm90.gemv import GEMV, PIECE_BYTES, Config, Problem, Range, prefetching
from kimectl.families.table import Choice
from kimectl.families.task import Task
from kimectl.plan.launch import Launch, Pointer

# In pieces. With all its w loaded, before a launch that loads little:
_BEFORE_A_PAUSE = 6800
# While it loads x, and while it also normalises that, for 16-bit weights and for lossless ones:
_LOADING, _NORMALISING = (1300, 2400), (3300, 5000)
# Decoding keeps the last chunks of a lossless w for longer.
_DECODING = 6400
_REACH = 4  # launches of gemv
# Of what a launch streams. The rest must come from memory, which would otherwise idle in its turn.
_MOST_SHARE = 0.5


@dataclass
class _Stream:
    """One launch's weights. They are prefetched from the end of the widest, which its rings reach last."""

    problem: Problem
    is_whole: bool
    buffer: str
    end: int  # in pieces
    room: int

    @staticmethod
    def of(task: Task, choice: Choice) -> "_Stream":
        problem, config = Problem.of(task), Config(**choice.settings)
        w = max(task.factors[1], key=lambda each: fixed(each.rows))
        room = _MOST_SHARE * (1 - config.stages / config.all_chunks(problem)) * problem.w_bytes / PIECE_BYTES
        is_slot = w.role == "weight" and w.layout != "view"
        end = int(fixed(w.rows) * problem.row_bytes / PIECE_BYTES) if is_slot else 0
        return _Stream(problem, config.is_whole(problem), w.buffer, end, min(int(room), end))


def _take(streams: Sequence[_Stream], pieces: int) -> Range | None:
    for stream in streams:
        if 0 < pieces <= stream.room:
            stream.room, stream.end = stream.room - pieces, stream.end - pieces
            return Range(Pointer(stream.buffer, stream.end * PIECE_BYTES), pieces)
    return None


def _wanted(own: _Stream, following: _Stream | None) -> tuple[int, int]:
    """The pieces to ask for once the previous launch has ended, and at its own end."""
    problem = own.problem
    if own.is_whole and following:
        return 0, 0
    first = (_NORMALISING if problem.normalises else _LOADING)[problem.lossless]
    last = _DECODING if problem.lossless and not (following and following.is_whole) else 0
    return _BEFORE_A_PAUSE if own.is_whole else first, last


def look_ahead(chain: Sequence[tuple[Task, Choice]], launches: Sequence[Launch]) -> list[Launch]:
    streams = {index: _Stream.of(*each) for index, each in enumerate(chain) if each[1].family == GEMV.name}
    ordered, found = list(streams.values()), list(launches)
    for place, (index, own) in enumerate(streams.items()):
        near, (first, last) = ordered[place : place + _REACH], _wanted(own, streams.get(index + 1))
        found[index] = prefetching(launches[index], _take(near, first), _take(near[1:], last))
    return found
