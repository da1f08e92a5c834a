import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.verify.once import random_inputs, with_random_weights

W = np.arange(24, dtype=np.float16).reshape(3, 8) / 8
X = np.arange(40, dtype=np.float16).reshape(5, 8) % 7
Y = X @ W.T + 1


@pytest.fixture
def path(write_spec):
    weights = {"w": [3, 8], "b": []}
    ops = {"y": "linear(x, w) + b"}
    return write_spec(dtype="f16", dims={"t": [2, 8]}, inputs={"x": ["t", 8]}, weights=weights, ops=ops)


@pytest.fixture
def stripped(path):
    return kimectl.compile(path, arch="sm_90a")


@pytest.fixture
def plan(stripped):
    with kimectl.load(stripped, "cpu") as plan:
        plan.refit({"w": W, "b": np.ones((), np.float16)})
        yield plan


def test_any_size_and_layout_of_array_runs(plan):
    for rows in (0, 1, 5):
        np.testing.assert_array_equal(plan(x=X[:rows]), Y[:rows], strict=True)
    np.testing.assert_array_equal(plan(np.asfortranarray(X)), Y)
    np.testing.assert_array_equal(plan({"x": X[:4].reshape(2, 2, 8)}), Y[:4].reshape(2, 2, 3))


def test_out_is_filled_and_returned(plan):
    y = np.zeros_like(Y)
    assert plan(x=X, out={"y": y}) is y
    np.testing.assert_array_equal(y, Y)


def test_torch_in_gives_torch_out(plan):
    torch = pytest.importorskip("torch")
    assert torch.equal(plan(x=torch.from_numpy(X).requires_grad_()), torch.from_numpy(Y))


def test_a_refit_copies_and_is_all_or_nothing(plan, tmp_path):
    zeros = np.zeros_like(W)
    plan.refit({"w": zeros}, partial=True)
    zeros += 1
    with pytest.raises(InputError, match="'b'"):
        plan.refit({"w": W, "b": np.ones(2, np.float16)})
    plan.save(tmp_path / "saved.kime")
    for each in (plan, kimectl.load(tmp_path / "saved.kime", "cpu")):
        np.testing.assert_array_equal(each(x=X), np.ones_like(Y))


class OnDevice:
    def __dlpack_device__(self):
        return 2, 1

    def __dlpack__(self, **options):
        raise BufferError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X.astype(np.float32)}, "is f32, but must be f16"),
        ({"x": X.astype(">f2")}, "big-endian"),
        ({"x": X.tolist()}, "is a list, not an array"),
        ({"x": OnDevice()}, "is on cuda:1"),
        ({"x": np.tile(X, (2, 1))}, "t=10 is outside"),
        ({"x": X, "out": np.broadcast_to(Y, Y.shape)}, "cannot be written to"),
    ],
)
def test_a_wrong_call_is_refused(plan, arguments, message):
    with pytest.raises(InputError, match=message):
        plan(**arguments)


def test_a_stripped_or_closed_plan_does_not_run(stripped, plan):
    with pytest.raises(InputError, match="no values for w, b"):
        kimectl.load(stripped, "cpu")(x=X)
    plan.close()
    with pytest.raises(InputError, match="closed"):
        plan(x=X)


def test_random_weights_and_inputs_are_seeded(stripped):
    first, second = (
        kimectl.load(with_random_weights(stripped), "cpu")(random_inputs(stripped, {"t": 7}))
        for _ in range(2)
    )
    assert first.shape == (7, 3)
    assert first.any()
    np.testing.assert_array_equal(first, second)
    assert random_inputs(stripped, {})["x"].shape == (2, 8)
