"""Workers that take turns on one GPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Concatenate

from kimectl.base.processes import Arguments, Result, Served, Worker, WorkerLost
from kimectl.tune.turns import GpuLock
from kimectl.tune.worker import TuningWorker
from tests.perf.worker import FiguresWorker

_UNTIMED = (
    TuningWorker.open,
    TuningWorker.admit,
    FiguresWorker.admit,
    FiguresWorker.set_untuned,
    FiguresWorker.rehearse,
    FiguresWorker.environment,
)


class SharingWorker(Worker[Served]):
    """Each call waits for its turn.

    Before the caller does, `on_result` hears of each answer, and `on_loss` of a fault or a hang.
    """

    def __init__(self, turns: GpuLock, factory: Callable[..., Served], *arguments: object) -> None:
        super().__init__(factory, *arguments)
        self._turns = turns
        self.on_result: Callable[[object, Sequence[Any], Any], None] = lambda method, arguments, result: None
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
            with nullcontext() if method == FiguresWorker.load else turn:
                result = super().call(seconds, method, *arguments, **keywords)
        except WorkerLost as error:
            self.on_loss(error)
            raise
        self.on_result(method, arguments, result)
        return result
