"""Continuous batching. It has no thread of its own: the first caller that waits runs everybody's steps.

A request starts, in the order of arrival, once there are pages for all that it may come to, so it never runs
out of them. The started requests are therefore the front of the queue.
"""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError, KimeError
from kimectl.models.sampling import GREEDY, Sampling
from kimectl.models.steps import STALE, CachedSequence, Feed, Flight, Stepper, anew

# While the host reads one step and fills the next, the device runs the one between.
_AHEAD = 2

Inbox = SimpleQueue["Request | None"]  # None wakes a caller to take over the steps


@dataclass(eq=False, slots=True)
class Request:
    index: int  # among its caller's
    prompt: Array
    most: int = 1  # new ids
    sampling: Sampling = GREEDY
    stop: frozenset[int] = frozenset()
    streams: bool = False  # its caller hears of each id, and not only of the end
    positions: Array | None = None
    logits: Array | None = None  # takes those of each token of the prompt
    new: list[int] = field(default_factory=list)
    ended: bool = False
    error: KimeError | None = None
    inbox: Inbox = field(init=False)
    # Once it has started:
    sequence: CachedSequence | None = None
    known: Array = field(init=False)  # the ids that it had then
    decoding: Feed = field(init=False)
    unfed: int = field(init=False)
    epoch: tuple[int, int] | None = None  # of its first step

    def cancel(self) -> None:
        """Its caller needs no lock for this. The next step frees its pages."""
        self.ended = True
        self.inbox.put(self)


class Scheduler:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        # Any thread adds to the ends of these two without the lock.
        self._queue: list[Request] = []
        self._callers: list[Inbox] = []
        self._flying = deque[tuple[Flight, list[tuple[Request, int]]]]()  # with the row of each new id
        self._suspects: list[Request] = []  # they ran beside a failure, so each takes its next id alone
        self._interrupted = False

    def run(self, requests: Sequence[Request]) -> Generator[Request, None, None]:
        """Gives a request whenever it has news. Those still running when this is closed are cancelled."""
        inbox, left = Inbox(), set(requests)
        try:
            for request in requests:
                request.inbox = inbox
            self._queue.extend(requests)
            while left:
                if (request := self._next(inbox)) not in left:
                    continue
                if request.ended:
                    if request.error:
                        raise anew(request.error, f"prompt {request.index}: ")
                    left.remove(request)
                yield request
        finally:
            # The garbage collector may come here in the middle of a step, so this only leaves word.
            for request in left:
                request.ended = True
            self._leave(inbox)  # again, in case that was interrupted

    def tidy(self) -> None:
        """Under the lock, drops the requests that have ended, and frees the pages of cancelled ones."""
        count, running = 0, []
        for request in self._queue:
            if request.ended:
                _end(request, request.error)  # again, in case that was interrupted
            elif request.sequence:
                running.append(request)
            else:
                break
            count += 1
        self._queue[:count] = running

    def _next(self, inbox: Inbox) -> Request:
        callers = self._callers
        try:
            callers.append(inbox)
            while True:
                while inbox.empty() and callers[0] is inbox:
                    with self._stepper.lock:
                        self._advance()
                if request := inbox.get():
                    return request
        finally:
            self._leave(inbox)

    def _leave(self, inbox: Inbox) -> None:
        if inbox in self._callers:
            self._callers.remove(inbox)
        for first in self._callers[:1]:
            first.put(None)

    def _advance(self) -> None:
        """Launches steps until enough are in flight, and reads the oldest."""
        if self._interrupted:
            self._restart()
        self._interrupted = True
        while self._suspects and self._suspects[0].ended:
            _rewind(self._suspects.pop(0))
        alone = self._suspects[:1]
        try:
            self._stepper.renew()
            self.tidy()
            while len(self._flying) < (1 if alone else _AHEAD) and self._launch(alone or self._queue):
                pass
            if self._flying and self._collect() and alone:
                _rewind(self._suspects.pop(0))
        except KimeError as error:
            if alone:
                _end(alone[0], anew(error))
            else:
                self._suspects = [each for each in self._queue if each.sequence] or self._queue[:1]
            self._restart()
        self._interrupted = False

    def _restart(self) -> None:
        """Trusts nothing but each request's ids, from which its cache will be filled again."""
        self._flying.clear()
        self._stepper.settle()
        for request in self._queue:
            _rewind(request)
            if request.new and (request.new[-1] in request.stop or len(request.new) == request.most):
                request.ended = True
            if request.ended or request.new:
                request.inbox.put(request)

    def _launch(self, requests: Iterable[Request]) -> bool:
        stepper = self._stepper
        tokens, rows, most_rows = stepper.limits.tokens, 0, stepper.limits.rows
        feeds, takers, scored, last = list[Feed](), [], [], []
        for request in requests:
            if request.ended:
                _rewind(request)
                continue
            if request.sequence and not request.unfed:
                continue
            if not tokens or rows == most_rows:
                break
            if request.epoch is not stepper.epoch and request.epoch:
                _end(request, InputError(f"{stepper.plan.name} {STALE}"))
                continue
            if not (sequence := request.sequence or self._start(request)):
                if feeds:
                    break
                _end(request, stepper.full(f"{len(request.prompt) + request.most - 1} more"))
                continue
            if (waiting := len(request.known) - (at := sequence._length)) <= 0:
                feed, count = request.decoding, 1
            else:
                count = (
                    min(waiting, tokens) if request.logits is None else min(waiting, tokens, most_rows - rows)
                )
                part = slice(at, at + count)
                positions = None if request.positions is None else request.positions[part]
                feed = Feed(sequence, request.known[part], 1 if request.logits is None else count, positions)
                if request.logits is not None:
                    scored.append((request.logits[part], rows))
                last.append(request)
            feeds.append(feed)
            tokens, rows = tokens - count, rows + feed.rows
            request.unfed -= count
            if count >= waiting:
                takers.append((request, rows - 1))
            if not request.unfed:
                last.append(request)
        if not feeds:
            return False
        self._flying.append((stepper.launch(feeds, bool(scored)), takers))
        for logits, row in scored:
            logits[:] = stepper.ring.logits[row : row + len(logits)]
        for request in last:
            request.epoch = stepper.epoch
            if request.sequence and not request.unfed:  # steps run in order, so the next can have its pages
                request.sequence.close()
        return True

    def _start(self, request: Request) -> CachedSequence | None:
        request.sequence = sequence = CachedSequence(self._stepper, request.sampling)
        length = len(request.prompt) + request.most - 1  # the last id is never fed
        if not self._stepper.reserve({sequence: length}):
            request.sequence = None
            return None
        request.known = np.append(request.prompt, request.new) if request.new else request.prompt
        request.decoding, request.unfed = Feed(sequence), length
        return sequence

    def _collect(self) -> bool:
        """Gives whether the step chose any request's id."""
        flight, takers = self._flying.popleft()
        ids = self._stepper.read(flight)
        for request, row in takers:
            if request.ended:
                continue
            request.new.append(chosen := ids[row])
            if chosen in request.stop or len(request.new) == request.most:
                _end(request)
            elif request.streams:
                request.inbox.put(request)
        return bool(takers)


def _end(request: Request, error: KimeError | None = None) -> None:
    request.error, request.logits = error, None
    request.ended = True
    _rewind(request)
    request.inbox.put(request)


def _rewind(request: Request) -> None:
    if request.sequence:
        request.sequence.close()
        request.sequence = None
