"""Llama-3-8B's projections with lossless weights, beside the same in bf16. It needs a GPU.

python -m tests.perf.lossless [SHAPE ...] [--tune] [--locks FOLDER] [--choices]

Both sides are kimectl's, with the same weights, which have a trained model's exponents. They are verified,
and then timed in one race by `bench`'s method: back to back, and apart.
"""

import argparse
import statistics
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kimectl
from kimectl.base.errors import CheckError
from kimectl.base.text import figure, markdown_lines
from kimectl.measure.method import Method
from kimectl.measure.timing import Timer, plan_replay
from kimectl.plan.model import Plan
from kimectl.spec.check import check_spec
from kimectl.tensorio.values import ArrayValues, Values
from kimectl.verify.buffers import CheckResult
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference, References
from kimectl.verify.tools import DeviceTools
from tests.perf.exponents import trained
from tests.perf.running import starting_with

# The tokens for each N and K.
SHAPES = {"6144x4096": [1, 16], "4096x4096": [1, 16], "28672x4096": [1, 16], "4096x14336": [1, 16, 64, 1024]}
SIDES = ("bf16", "lossless")
_COLUMNS = ("w", ">tokens", ">bf16 µs", ">lossless µs", ">ratio", ">TB/s")
_COLUMNS_APART = (">bf16 µs apart", ">lossless µs apart", ">ratio apart")


def _sizes(shape: str) -> tuple[int, ...]:
    return tuple(map(int, shape.split("x")))


def build(shape: str, side: str, tune: bool = False, locks: Path | None = None) -> Plan:
    form = {"quantize": side} if side == "lossless" else {}
    document = {
        "name": f"{shape}-{side}",
        "dtype": "bf16",
        "dims": {"tokens": SHAPES[shape]},
        "inputs": {"x": ["tokens", _sizes(shape)[1]]},
        "weights": {"w": {"shape": list(_sizes(shape)), **form}},
        "ops": {"y": "linear(x, w)"},
    }
    lock = locks / f"{shape}-{side}.lock" if locks else None
    return kimectl.compile(document, tune=tune, lock=lock if lock and (tune or lock.exists()) else None)


def _require(side: str, verdict: CheckResult) -> None:
    if verdict.fault:
        raise CheckError(f"{side}: {verdict.fault}")


def _race(plans: Mapping[str, Plan], reference: DeviceReference, timer: Timer, apart: bool) -> list[str]:
    """Each side's time and their ratio and, back to back, the rate at which the lossless one moves bytes."""
    method, tested = Method(), {}
    for side, plan in plans.items():
        bucket = next(each for each in plan.programs[0].buckets if each.dims == reference.dims)
        rotation_bytes = method.rotation_for(*bucket.work(reference.dims), apart=apart)
        tested[side] = PlanUnderTest(plan, reference, rotation_bytes, apart=apart)
        _require(side, tested[side].verify())
    replays = {side: plan_replay(each) for side, each in tested.items()}
    samples = (timer.race_apart if apart else timer.race)(replays, method.rounds, method.sample_ms)
    for side, each in tested.items():
        _require(f"{side}, after the race", each.judge_again())
    plain, lossless = (statistics.median(samples[side]) for side in SIDES)
    rate = [] if apart else [f"{tested['lossless'].bytes / lossless / 1e6:.2f}"]
    return [figure(plain), figure(lossless), f"{plain / lossless:.3f}", *rate]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="*", help=f"of {', '.join(SHAPES)}; by default all")
    parser.add_argument("--tune", action="store_true", help="tune both sides first")
    parser.add_argument("--locks", type=Path, help="the folder whose locks are read, and written by --tune")
    parser.add_argument("--choices", action="store_true", help="print each side's configuration too")
    given = parser.parse_args()
    shapes = starting_with(given.shapes or [""], list(SHAPES), parser.error)
    if given.locks:
        given.locks.mkdir(parents=True, exist_ok=True)
    # The tuner needs the GPU to itself.
    with ThreadPoolExecutor() as drawing, ThreadPoolExecutor(1 if given.tune else 8) as building:
        weights = {shape: drawing.submit(trained, _sizes(shape)) for shape in shapes}
        built = {
            shape: {side: building.submit(build, shape, side, given.tune, given.locks) for side in SIDES}
            for shape in shapes
        }
    tools, rows, failed = DeviceTools(), [], False
    references, timer = References(tools), Timer(tools)
    for shape in shapes:
        plans = {side: each.result() for side, each in built[shape].items()}
        spec = check_spec(plans["bf16"].spec, shape)
        values: dict[str, Values] = {"w": ArrayValues(spec.weights[0], weights[shape].result)}
        for index, tokens in enumerate(SHAPES[shape]):
            for side, plan in plans.items() if given.choices else ():
                print(f"{shape} at {tokens}, {side}: {plan.programs[0].buckets[index].steps[0].choice}")
            reference = references.at(spec, {"tokens": tokens}, values)
            try:
                cells = [cell for apart in (False, True) for cell in _race(plans, reference, timer, apart)]
                rows.append([shape, str(tokens), *cells])
            except CheckError as error:  # the other cases go on
                print(f"{shape} at {tokens}: FAILED: {error}", flush=True)
                failed = True
    print(f"on the {tools.gpu.name}, {'tuned' if given.tune or given.locks else 'untuned'}")
    print("\n".join(markdown_lines([*_COLUMNS, *_COLUMNS_APART], rows)))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
