"""What the gate asks of one side's process, which holds a case that it has found right."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from kimectl.callables.worker import CaseWorker
from kimectl.gate.verdicts import Verdict, some
from kimectl.measure.method import Method
from kimectl.measure.sensors import Conditions, Sensors

_TURN_MILLISECONDS = 1.0
# Each side may be a tolerance away from the truth.
_TOLERANCES_APART = 2

Tensors = Mapping[str, Any]


def save_results(worker: CaseWorker, path: Path) -> None:
    import torch

    tested = worker.admitted.tested
    results = tested.results_on({})
    inputs, copies = (
        {name: each.detach().cpu() for name, each in part.items()} for part in (tested.inputs, results)
    )
    torch.save((inputs, copies, worker.admitted.expected.tolerances(results)), path)


def compare_results(worker: CaseWorker, path: Path) -> tuple[Verdict, str] | None:
    import torch

    tested = worker.admitted.tested
    inputs, results, tolerances = torch.load(path)
    return against_base(inputs, results, tolerances, tested.inputs, tested.results_on)


def against_base(
    old_inputs: Tensors,
    old_results: Tensors,
    tolerances: Mapping[str, float],
    inputs: Tensors,
    results_on: Callable[[Tensors], Tensors],
) -> tuple[Verdict, str] | None:
    """NEW runs on BASE's very inputs, and is held to BASE's tolerances, which the change cannot loosen."""
    from kimectl.callables.operands import counterparts, form, judge

    def incomparable(role: str, old: Tensors, new: Tensors) -> tuple[Verdict, str]:
        was, now = (
            some([f"{name}: {form(each)}" for name, each in side.items()], ", ") for side in (old, new)
        )
        return (
            Verdict.INCOMPARABLE,
            f"the {role} differ: BASE has {was or 'none'}, and NEW has {now or 'none'}",
        )

    if (pairs := counterparts(inputs, old_inputs)) is None:
        return incomparable("inputs", old_inputs, inputs)
    results = results_on({name: old_inputs[old] for name, old in pairs.items()})
    if (pairs := counterparts(results, old_results)) is None:
        return incomparable("results", old_results, results)
    found = judge(
        results,
        {name: old_results[old] for name, old in pairs.items()},
        {name: _TOLERANCES_APART * tolerances[old] for name, old in pairs.items()},
    )
    return (
        (Verdict.CHANGED, f"against BASE's results, on BASE's inputs, {found.fault}") if found.fault else None
    )


def rotation(worker: CaseWorker) -> tuple[int, float]:
    """The copies of its inputs that it needs, and a call's rough time."""
    found = worker.admitted
    return found.tested.copies_for(
        Method().rotation_bytes, found.bytes, found.microseconds
    ), found.microseconds


def prepare(worker: CaseWorker, copies: int, microseconds: float) -> None:
    tested = worker.admitted.tested
    calls = tested.successive(copies, microseconds)
    tested.rewind()
    worker.turn = calls, worker.runner.timer.repeats(tested.replay(calls), _TURN_MILLISECONDS)


def take_turn(worker: CaseWorker) -> float:
    """Microseconds a call. An untimed replay comes first, and bears the switch from the other process."""
    assert worker.turn
    tested, (calls, repeats) = worker.admitted.tested, worker.turn
    if tested.call.updates:
        tested.rewind()
    return worker.runner.timer.sample(tested.replay(calls), repeats)


def conditions(worker: CaseWorker) -> Conditions:
    """While the GPU is at work."""
    assert worker.turn
    (calls, repeats), sensors, seen = worker.turn, Sensors(worker.runner.tools.gpu), list[Conditions]()
    turn = worker.admitted.tested.replay(calls), 4 * repeats
    worker.runner.timer.series([turn], lambda: seen.append(sensors.conditions()))
    return seen[0]


def judge_again(worker: CaseWorker) -> str:
    assert worker.turn
    return worker.admitted.tested.judge_again(worker.turn[0])
