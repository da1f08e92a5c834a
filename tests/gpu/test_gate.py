import math

from kimectl.gate.calibrate import busy_gpu
from kimectl.gate.delays import delayed
from kimectl.gate.paired_timing import time_pairs
from kimectl.gate.timed import Comparison
from kimectl.verify.once import with_random_weights
from tests.gpu.doubling import doubling_plan


def test_paired_timing_times_the_right_pairs_and_blames_the_side_at_fault(compile_spec, tmp_path, gpu):
    def product(x, w, y):
        return compile_spec(
            name="product",
            dims={"tokens": [16]},
            inputs={x: ["tokens", 768]},
            weights={w: [1024, 768]},
            ops={y: f"linear({x}, {w})"},
        )

    plan, renamed = with_random_weights(product("x", "w", "y")), product("a", "b", "c")
    right, wrong, trap = (doubling_plan(tmp_path, body) for body in ("right", "wrong", "trap"))
    pairs = [
        Comparison("same", {"tokens": 16}, plan, delayed(plan, {"tokens": 16}, 1000)),
        Comparison("faulted", {}, right, trap),
        Comparison("wrong base", {}, wrong, right),
        Comparison("floored", {"tokens": 16}, plan, renamed, floor=1.0),
    ]
    with busy_gpu():
        (same, faulted, wrong_base, floored), conditions = time_pairs(pairs, seed=1)

    assert faulted.failure.startswith("NEW: a kernel faulted") and faulted.new == ()
    assert wrong_base.failure.startswith("BASE: 'y' is wrong") and wrong_base.base == ()
    assert (same.failure, floored.failure, same.cublaslt) == ("", "", ())
    assert len(same.base) == len(same.new) >= 3
    assert len(floored.base) == len(floored.new) == len(floored.cublaslt) >= 3
    blocks = (*same.base, *same.new, *floored.base, *floored.new, *floored.cublaslt)
    assert all(0 < block < math.inf for block in blocks)
    assert conditions.gpu == gpu.name and conditions.sm_mhz > 0 and conditions.memory_mhz > 0
