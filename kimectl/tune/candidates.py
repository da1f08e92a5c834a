"""One site's candidates, in a worker that is started again whenever one of them brings it down."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kimectl.base.errors import InputError, RefusedError
from kimectl.base.processes import Worker, WorkerLost
from kimectl.families.table import Choice
from kimectl.planner.kernels import Built
from kimectl.tune.turns import GpuLock
from kimectl.tune.worker import TuningContext, TuningWorker

SETUP_SECONDS = 600.0
# A candidate counts as hung after these seconds and this many times the task's rough length.
_HUNG_SECONDS, _HUNG_LENGTHS = 4.0, 2000


class CandidatePool:
    def __init__(
        self,
        worker: Worker[TuningWorker],
        turns: GpuLock,
        context: TuningContext,
        reject: Callable[[Choice, str], None],
    ) -> None:
        self._worker, self._turns, self._context, self._reject = worker, turns, context, reject
        self._seconds = _HUNG_SECONDS + _HUNG_LENGTHS * context.microseconds / 1e6
        self.entrants: list[tuple[Choice, Built]] = []  # the verified ones, by number
        self._seen: set[str] = set()
        self._admitted: set[int] | None = None  # those that the present worker knows, if it has the setting

    def is_new(self, choice: Choice) -> bool:
        return str(choice) not in self._seen

    def enter(self, choice: Choice, built: Built | InputError) -> int | None:
        """The candidate's number, if it is new and right."""
        if not self.is_new(choice):
            return None
        self._seen.add(str(choice))
        if isinstance(built, InputError):
            self._reject(choice, str(built))
        elif self._admit(len(self.entrants), choice, built):
            self.entrants.append((choice, built))
            return len(self.entrants) - 1
        return None

    def race(self, numbers: Sequence[int], rounds: int, milliseconds: float = 0) -> Mapping[int, list[float]]:
        """Samples of those that are still sound."""
        field = list(numbers)
        while waiting := [number for number in field if number not in (self._admitted or ())]:
            if not self._admit(waiting[0], *self.entrants[waiting[0]]):
                field.remove(waiting[0])
        if not field:
            return {}
        try:
            with self._turns.alone():
                seconds = self._seconds * (1 + len(field))
                return self._worker.call(seconds, TuningWorker.race, field, rounds, milliseconds)
        except WorkerLost as error:
            self._admitted = None
            if len(field) == 1:
                self._reject(self.entrants[field[0]][0], str(error))
                return {}
            # One of them fails only now and then. Alone, each can answer for itself.
            return {
                key: samples
                for number in field
                for key, samples in self.race([number], rounds, milliseconds).items()
            }

    def _admit(self, number: int, choice: Choice, built: Built) -> bool:
        if self._admitted is None:
            with self._turns.shared():
                self._worker.call(SETUP_SECONDS, TuningWorker.open, self._context)
            self._admitted = set()
        try:
            with self._turns.shared():
                kernel = replace(built.kernel, ptx="")
                fault = self._worker.call(self._seconds, TuningWorker.admit, number, kernel, built.launch)
        except WorkerLost as error:
            fault, self._admitted = str(error), None
        except RefusedError as error:
            fault = str(error)
        if fault:
            self._reject(choice, fault)
        elif self._admitted is not None:
            self._admitted.add(number)
        return not fault
