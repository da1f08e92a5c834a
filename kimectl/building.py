"""From a spec to a plan, with tuning if it is asked for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Self

from kimectl.errors import MachineError
from kimectl.families.table import LAST_RESORTS
from kimectl.files import StrPath
from kimectl.plan.model import Plan, Values
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.draft import Draft
from kimectl.planner.kernels import Progress
from kimectl.planner.lock import Lock
from kimectl.planner.lower import lower
from kimectl.runtime.device import find_gpu, present_target
from kimectl.spec.model import Spec
from kimectl.targets import best_target, parse_target


class Builder:
    """Builds any number of plans with the same options, and one tuning worker."""

    def __init__(
        self,
        warn: Callable[[str], None],
        progress: Progress | None = None,
        arch: str | Sequence[str] | None = None,
        tune: bool = False,
        device: str = "cuda",
    ) -> None:
        self._warn, self._progress, self._cleanup = warn, progress, ExitStack()
        self.tunes = tune
        names = arch.split(",") if isinstance(arch, str) else arch
        self._gpu = find_gpu(device) if tune else None
        self._targets = list(dict.fromkeys(map(parse_target, names or ()))) or [
            self._gpu.target if self._gpu else present_target()
        ]
        self._tuned_target = self._gpu and best_target(self._gpu.capability, self._targets)
        if self._gpu:
            from kimectl.bench.tuning.trials import Trials
            from kimectl.bench.tuning.tuner import Tuner
            from kimectl.bench.worker import Worker

            if not self._tuned_target:
                raise MachineError(
                    f"tuning runs on the {self._gpu.name}, which needs --arch {self._gpu.target.name}"
                )
            worker = self._cleanup.enter_context(Worker(Trials, f"cuda:{self._gpu.ordinal}"))
            self._tuner = Tuner(worker, warn, progress)

    def build(
        self, spec: Spec, values: Mapping[str, Values] | None = None, lock: StrPath | None = None
    ) -> Plan:
        record = None if lock is None else Lock(lock, must_exist=not self._gpu)
        lowered = lower(spec)
        drafts = [Draft(spec, lowered, target) for target in self._targets]
        for draft in drafts:
            if record:
                record.apply(draft, self._warn)
            draft.choose_by_model(self._progress)
            if self._gpu and draft.target == self._tuned_target:
                for site in self._tuner.tune(draft, record.begin(draft) if record else draft.sites):
                    if record:
                        record.record(draft, site, self._gpu.name)
            elif record and (absent := [site for site in draft.sites if site not in draft.tuned]):
                self._warn(
                    f"{lock} has no {draft.target.name} choice for {absent[0]} ({len(absent)} such); "
                    "add --tune"
                )
            if slow := [site for site in draft.sites if draft.choices[site].family in LAST_RESORTS]:
                self._warn(
                    f"{slow[0].task.place}: there is no tensor-core kernel for this "
                    f"{slow[0].task.factors[0].dtype} {slow[0].task.op} on {draft.target.name}; "
                    "the plain one is right, but slow"
                )
        return assemble_plan(spec, drafts, values or {})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()
