"""Matching cases, the static gate and budgets."""

from dataclasses import replace

import pytest

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.gate.budgets import read_budgets
from kimectl.gate.static import judge_static
from kimectl.gate.timed import StoppingRule, judge_timed
from kimectl.gate.verdicts import Verdict
from tests.host.synthetic_pairs import Samples, Seen, measuring, plan, steady


@pytest.fixture
def budgets(tmp_path):
    def read(text):
        (tmp_path / "budgets.yaml").write_bytes(text.encode())
        return read_budgets(tmp_path / "budgets.yaml")

    return read


def static(base, new, budgets=()):
    return judge_static({"mlp": base}, {"mlp": new}, budgets)


def timed(base, new, budgets=(), draw=lambda *_: steady(), **seen):
    return judge_timed(
        {"mlp": base}, {"mlp": new}, budgets, StoppingRule(0.03), measuring(draw, Seen(**seen))
    )


def test_changes_that_are_no_worse_are_listed_and_pass():
    assert static(plan(), plan()).checks[0].reason == "same code"
    judgement = static(plan(cubin=b"old", registers=64, launches=2, arena_bytes=512), plan())
    assert judgement.verdict is Verdict.PASS
    assert judgement.checks[0].reason.startswith("code ")
    assert judgement.checks[0].reason.endswith("launches 2 → 1, registers 64 → 40, arena_bytes 512 → 256")


def with_steps(source, **changes):
    (program,) = source.programs
    buckets = tuple(
        replace(bucket, steps=tuple(replace(step, **changes) for step in bucket.steps))
        for bucket in program.buckets
    )
    return replace(source, programs=(replace(program, buckets=buckets),))


@pytest.mark.parametrize(
    ("worse", "fault"),
    [
        (plan(launches=5), "5 launches, up from 1"),
        (plan(arena_bytes=257), "257 bytes of arena, up from 256"),
        (plan(cubin=b"new", stack_bytes=1024), "line y has 1024 bytes of stack, up from 0"),
        (
            plan(cubin=b"new", registers=64),
            "line y has an occupancy of 50%, down from 75%, for its registers",
        ),
        (plan(shared_bytes=100 << 10), "occupancy of 12%, down from 75%, for its shared memory"),
        (with_steps(plan(), tuned=False), "no longer tuned: line y"),
        (with_steps(plan(), tuned=False, line="z"), "no longer tuned: line z"),
    ],
)
def test_new_may_be_no_worse_than_base(worse, fault):
    judgement = static(plan(), worse)
    assert judgement.counts == {Verdict.REGRESSION: 2} and fault in judgement.checks[0].reason
    assert static(worse, worse).verdict is Verdict.PASS
    assert static(worse, plan()).verdict is Verdict.PASS


def test_registers_and_shared_memory_are_free_until_they_cost_occupancy_and_a_new_choice_may_trade_them():
    assert (
        static(plan(registers=33), plan(cubin=b"new", registers=40, shared_bytes=8192)).verdict
        is Verdict.PASS
    )
    assert static(plan(), with_steps(plan(registers=200), choice="tile [64x64]")).verdict is Verdict.PASS


def test_a_renamed_line_is_held_to_its_old_occupancy():
    renamed = with_steps(plan(shared_bytes=100 << 10), line="z")
    assert "line z has an occupancy of 12%" in static(plan(), renamed).checks[0].reason


def test_only_a_budget_holds_a_new_case_to_its_spills_and_stack(budgets):
    base, new = plan(sizes=(1,), spill_bytes=8, stack_bytes=16), plan(spill_bytes=8, stack_bytes=16)
    assert static(base, new, budgets("max_stack_bytes: 16")).verdict is Verdict.PASS
    assert static(base, new, budgets("max_stack_bytes: 15")).counts[Verdict.REGRESSION] == 2


@pytest.mark.parametrize(
    ("was", "now", "passes"), [(0, 8, False), (8, 16, False), (8, 8, True), (8, 0, True)]
)
def test_only_a_new_or_larger_spill_fails(was, now, passes):
    verdict = static(plan(spill_bytes=was), plan(spill_bytes=now, cubin=b"new")).verdict
    assert verdict is (Verdict.PASS if passes else Verdict.REGRESSION)


def test_a_spill_that_moves_to_another_line_fails_unless_the_line_was_only_renamed():
    def renamed(source):
        program = source.programs[0]
        buckets = tuple(replace(each, steps=(replace(each.steps[0], line="z"),)) for each in program.buckets)
        return replace(source, programs=(replace(program, buckets=buckets),))

    base = plan(spill_bytes=64)
    assert static(base, renamed(base)).verdict is Verdict.PASS
    assert (
        "line z spills 8 bytes" in static(base, renamed(plan(spill_bytes=8, cubin=b"new"))).checks[0].reason
    )


@pytest.mark.parametrize("judge", [static, timed])
def test_a_vanished_case_fails_and_an_added_one_passes(judge):
    assert judge(plan(), plan(sizes=(1,))).counts == {Verdict.VANISHED: 1, Verdict.PASS: 1}
    assert judge(plan(sizes=(1,)), plan()).counts == {Verdict.PASS: 2}
    with pytest.raises(
        InputError, match="no case in common: BASE has mlp tokens=1, and NEW has mlp tokens=2"
    ):
        judge(plan(sizes=(1,)), plan(sizes=(2,)))


def test_an_added_case_is_verified():
    def draw(comparison, _):
        return steady() if comparison.base else Samples(failure="wrong")

    assert timed(plan(sizes=(1,)), plan(), draw=draw).counts == {Verdict.WRONG: 1, Verdict.PASS: 1}


def test_architectures():
    assert static(plan(archs=("sm_80", "sm_90a")), plan()).counts == {Verdict.VANISHED: 2, Verdict.PASS: 2}
    with pytest.raises(InputError, match="no architecture in common"):
        static(plan(archs=("sm_80",)), plan())


@pytest.mark.parametrize("role", ["inputs", "outputs", "weights"])
@pytest.mark.parametrize("change", [{"dtype": DType.F16}, {"shape": (2, 2)}])
def test_other_tensors_are_not_comparable(role, change):
    first, *rest = getattr(plan(), role)
    other = replace(plan(), **{role: (replace(first, **change), *rest)})
    with pytest.raises(InputError, match=f"the {role} differ: BASE has {first.name}: "):
        static(plan(), other)
    judgement = judge_static({"a": plan(), "b": plan()}, {"a": plan(), "b": other}, ())
    assert (judgement.verdict, judgement.verdict.exit_status) == (Verdict.INCOMPARABLE, 1)


def test_a_renamed_output_is_comparable():
    assert (
        static(plan(), replace(plan(), outputs=(replace(plan().outputs[0], name="z"),))).verdict
        is Verdict.PASS
    )


@pytest.mark.parametrize("judge", [static, timed])
@pytest.mark.parametrize(
    ("text", "failures"),
    [
        ("- {max_registers: 40, max_launches: 1, max_spill_bytes: 0, max_shared_bytes: 1 KiB}", 0),
        ("\ufeff- plan: m*\r\n  max_registers: 39\r\n", 2),
        ("- {plan: mlp, dims: {tokens: 32}, max_arena_bytes: 255}", 1),
        ("max_shared_bytes: 0.5KiB", 2),
    ],
)
def test_budgets_hold_new_to_their_limits(budgets, judge, text, failures):
    assert judge(plan(), plan(), budgets(text)).counts.get(Verdict.REGRESSION, 0) == failures


def test_the_highest_floor_holds_and_the_static_gate_says_that_it_cannot_check_it(budgets):
    floors = budgets("- min_cublaslt_ratio: 0.5\n- {dims: {tokens: 1}, min_cublaslt_ratio: 1.5}")
    found = [check.verdict for check in timed(plan(), plan(), floors).checks if check.kind == "floor"]
    assert found == [Verdict.REGRESSION, Verdict.PASS]
    assert "not checked" in static(plan(), plan(), floors).notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ": expected a list of budgets"),
        ("- 3", ":1: a budget: expected a mapping"),
        ("- [", ":.: invalid YAML"),
        ("- plan: mlp", ":1: this budget sets no limit"),
        ("- plan: mlp\n  max_register: 1", ":2: unknown key .* 'max_registers'"),
        ("- max_launches: 1\n  max_launches: 2", ":2: duplicate key"),
        ("- max_launches:", ":1: max_launches: expected a whole number"),
        ("- max_launches: -1", ":1: max_launches: expected a whole number"),
        ("- max_arena_bytes: 1 MB", ":1: max_arena_bytes: expected bytes"),
        ("- min_cublaslt_ratio: 0.0", ":1: min_cublaslt_ratio: expected a ratio"),
        ("- min_cublaslt_ratio: .nan", ":1: min_cublaslt_ratio: expected a ratio"),
        ("- {plan: mpl, max_launches: 1}", ":1: this budget covers no case.*'mlp'"),
        ("- {dims: {tokens: 2}, max_launches: 1}", ":1: this budget covers no case: no bucket"),
        pytest.param("#" * 300_000, ": a budgets file may hold at most 256 KiB", id="large"),
    ],
)
def test_a_bad_budget_is_refused_with_its_place(budgets, text, message):
    with pytest.raises(InputError, match=f"budgets.yaml{message}"):
        static(plan(), plan(), budgets(text))


def test_the_state_of_the_gpu_is_reported():
    assert timed(plan(), plan(), throttle_reasons=("power cap",), other_processes=2).notes == (
        "Synthetic GPU, 6 processes, SM clock 1000 MHz.",
        "The clocks were held back by: power cap.",
        "Other processes used the GPU, up to 2 at once; that adds noise.",
    )
