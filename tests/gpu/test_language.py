"""Views, lookups and packed poolings on the GPU, where the random specs do not reach."""

import numpy as np
import pytest

import kimectl
from kimectl.verify.once import with_random_weights
from tests.gpu.checks import assert_right

INDICES = {"ids": {"shape": ["n"], "dtype": "i64"}, "ends": {"shape": ["s"], "dtype": "i32"}}
PACKED = {
    "dims": {"n": [700], "s": [9]},
    "inputs": INDICES | {"x": ["n", 136]},
    "weights": {"table": [50, 136]},
}
POOLED = {
    name: f"{name}(x + embedding(ids, table), ends=ends)" for name in ("sum", "mean", "amax", "first", "last")
}


@pytest.mark.parametrize("device_sizes", [False, True])
def test_packed_rows_are_pooled(compile_spec, device_sizes):
    plan = compile_spec(dtype="f16", **PACKED, ops=POOLED, outputs=list(POOLED), device_sizes=device_sizes)
    assert_right(plan, {"n": 700, "s": 9}, {"n": 650, "s": 1}, {"n": 3, "s": 4}, {"n": 0, "s": 2})


def test_bad_ids_and_ends_are_reported_and_spoil_no_later_call(compile_spec):
    plan = with_random_weights(compile_spec(dtype="f16", **PACKED, ops={"y": POOLED["mean"]}))
    good = {"ids": np.arange(6), "ends": np.array([2, 6], np.int32), "x": np.ones((6, 136), np.float16)}
    with kimectl.load(plan) as loaded:
        wanted = loaded(good)
        for name, value, cause in [
            *(
                ("ids", value, f"the id {value} is outside its table, which has 50 rows")
                for value in (50, -1, 2**40)
            ),
            *(("ends", value, f"a sequence ends at {value}") for value in (7, -5, 1, 2**31 - 1)),
        ]:
            spoilt = good[name].copy()
            spoilt[-1] = value
            with pytest.raises(kimectl.InputError, match=cause):
                loaded(good | {name: spoilt})
            assert loaded(good).tobytes() == wanted.tobytes()


def test_integers_are_exact_up_to_their_limit(compile_spec):
    plan = compile_spec(
        dtype="bf16",
        dims={"n": [8]},
        inputs={"ids": INDICES["ids"]},
        ops={"y": "where(ids > 4, ids - 1, ids)"},
    )
    with kimectl.load(plan) as loaded:
        assert loaded(np.array([4, 2**53, -(2**40) - 1])).tolist() == [4, 2**53 - 1, -(2**40) - 1]
        with pytest.raises(kimectl.InputError, match=r"past 2\^53"):
            loaded(np.array([2**53 + 1]))


@pytest.mark.parametrize("columns", [1, 40, 50257])
def test_argmax_takes_the_first_of_equals_and_the_first_nan(compile_spec, columns):
    x = np.random.default_rng(0).integers(-9, 9, (6, columns)).astype(np.float16)
    x[1], x[2, columns // 2 :], x[3, -1] = -np.inf, np.nan, np.inf
    with kimectl.load(
        compile_spec(dtype="f16", inputs={"x": [6, columns]}, ops={"y": "argmax(x)"})
    ) as loaded:
        assert loaded(x).tolist() == x.argmax(-1).tolist()


def test_rope_keeps_its_accuracy_at_far_positions(compile_spec):
    inputs = {"ids": INDICES["ids"], "x": ["n", 2, 64]}
    plan = compile_spec(dtype="f32", dims={"n": [4]}, inputs=inputs, ops={"y": "rope(x, ids, theta=500000)"})
    given = {"ids": np.array([0, 131071, 10**7, -3]), "x": np.ones((4, 2, 64), np.float32)}
    with kimectl.load(plan) as loaded:
        np.testing.assert_allclose(loaded(given), kimectl.load(plan, "cpu")(given), atol=3e-6)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_90"])
def test_products_read_views_where_they_lie(write_spec, arch):
    lines = {
        "q": "linear(x[..., 64:192], w[:96]) + x[..., 8:104]",
        "g": "gelu(linear(x[..., 64:192], w[96:160])) * linear(x[..., 64:192], w[160:])",
        "c": "linear(x[:, -1, 128:], w) + w[:, 3]",
    }
    tensors = {"inputs": {"x": ["b", "t", 256]}, "weights": {"w": [224, 128]}}
    path = write_spec(dtype="bf16", dims={"b": [3], "t": [150]}, **tensors, ops=lines, outputs=list(lines))
    plan = kimectl.compile(path, arch=arch)
    assert len(plan.programs[0].buckets[0].steps) == 3
    assert_right(plan, {"b": 3, "t": 150}, {"b": 2, "t": 7})
