"""One GPU among several workers: any number may verify at once, but one that times has it alone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Concatenate

from kimectl.base.worker import Arguments, Result, Served, Worker, WorkerLost
from kimectl.bench.runner import Runner
from kimectl.tune.worker import TuningWorker

_UNTIMED = (TuningWorker.open, TuningWorker.admit, Runner.admit, Runner.rehearse, Runner.environment)


class GpuLock:
    """A lock for readers and writers. One that waits to be alone lets nobody new in."""

    def __init__(self) -> None:
        self._door, self._changed, self._inside = threading.Lock(), threading.Condition(), 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._door, self._changed:
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        with self._door:
            with self._changed:
                self._changed.wait_for(lambda: not self._inside)
            yield


class SharingWorker(Worker[Served]):
    """Each call waits for its turn. `on_loss` hears of a fault or a hang before the caller does."""

    def __init__(self, turns: GpuLock, factory: Callable[..., Served], *arguments: object) -> None:
        super().__init__(factory, *arguments)
        self._turns = turns
        self.on_loss: Callable[[WorkerLost], None] = lambda error: None

    def call(
        self,
        seconds: float,
        method: Callable[Concatenate[Served, Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        turn: AbstractContextManager[None] = (
            self._turns.shared() if method in _UNTIMED else self._turns.alone()
        )
        try:
            # Importing a library takes many seconds, and no kernel runs meanwhile.
            with nullcontext() if method == Runner.load else turn:
                return super().call(seconds, method, *arguments, **keywords)
        except WorkerLost as error:
            self.on_loss(error)
            raise
