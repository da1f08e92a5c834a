"""The quick check passes a call only if the full one does, and finds the same in it."""

import pytest
import yaml

from kimectl.runtime.quick import quick_check
from kimectl.spec.check import check_spec
from tests.host.sample_plans import plan_of
from tests.sized_specs import ENCODER

torch = pytest.importorskip("torch")


@pytest.fixture
def quick():
    return quick_check(plan_of(check_spec(yaml.safe_load(ENCODER), "encoder")), "cpu", {})


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def inputs(tokens=8, sequences=3):
    return {
        "ends": torch.zeros(sequences, dtype=torch.int32),
        "ids": torch.zeros(tokens, dtype=torch.int64),
        "keep": torch.zeros(tokens, 1, dtype=torch.bool),
        "skip": half(tokens, 128),
    }


@pytest.mark.parametrize(("tokens", "sequences", "bucket"), [(1, 1, 0), (32, 5, 1), (33, 4, 2), (512, 16, 3)])
@pytest.mark.parametrize("named", [(), ("pooled",), ("pooled", "states")])
def test_it_finds_the_bucket_the_sizes_and_the_addresses(quick, tokens, sequences, bucket, named):
    given, wanted = inputs(tokens, sequences), {"states": half(tokens, 128), "pooled": half(sequences, 128)}
    found, call, outputs = quick(given, {name: wanted[name] for name in named})
    arrays = [*(given[name] for name in ("ids", "keep", "skip", "ends")), *map(outputs.get, wanted)]
    assert (found, call) == (bucket, (tokens, sequences, *(array.data_ptr() for array in arrays)))
    for name, array in wanted.items():
        assert (outputs[name].shape, outputs[name].dtype) == (array.shape, array.dtype)
        assert outputs[name].stride() == array.stride()
        assert (outputs[name] is array) == (name in named)


ODD = {
    "dtype": lambda: torch.zeros(8, 128),
    "rows": lambda: half(9, 128),
    "columns": lambda: half(8, 127),
    "axes": lambda: half(2, 4, 128),
    "scalar": half,
    "strided": lambda: half(8, 256)[:, :128],
    "misaligned": lambda: half(1025)[1:].view(8, 128),
    "negated": lambda: torch._neg_view(half(8, 128)),
    "meta": lambda: half(8, 128).to("meta"),
    "sparse": lambda: half(8, 128).to_sparse(),
    "no memory": lambda: torch._efficientzerotensor((8, 128), dtype=torch.float16),
    "numpy": lambda: half(8, 128).numpy(),
    "none": lambda: None,
}


@pytest.mark.parametrize("kind", ODD)
def test_it_passes_no_odd_tensor(quick, kind):
    assert quick(inputs() | {"skip": ODD[kind]()}, {}) is None
    assert quick(inputs(), {"states": ODD[kind]()}) is None


def repeated(quick):
    given, out = inputs(), {"states": half(8, 128), "pooled": half(3, 128)}
    first, _, third = (quick(given, out) for _ in range(3))
    assert first[:2] == third[:2] and all(third[2][name] is out[name] for name in out)
    assert quick(given, out)[1] is third[1]  # so it was known again, and not checked anew
    return given, out


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.view(torch.bfloat16),
        lambda x: x[:7],
        lambda x: x.as_strided((8, 128), (1, 8)),
        lambda x: x.view(2, 4, 128),
        torch._neg_view,
        lambda x: x.resize_(4, 256),
        lambda x: x.numpy(),
    ],
)
@pytest.mark.parametrize("name", ["skip", "states"])
def test_another_tensor_at_a_repeated_calls_address_is_not_taken_for_it(quick, change, name):
    given, out = repeated(quick)
    arrays = given if name in given else out
    arrays[name] = change(arrays[name])
    assert quick(given, out) is None


def test_a_repeated_call_follows_a_tensor_whose_memory_was_replaced(quick):
    given, out = repeated(quick)
    given["skip"].set_(half(8, 128))
    assert given["skip"].data_ptr() in quick(given, out)[1]
    given, out = repeated(quick)
    out["states"].set_(given["skip"])
    assert quick(given, out) is None


def test_it_passes_no_wrong_name_size_or_overlap(quick):
    given, room = inputs(), half(11, 128)
    assert quick(given, {"states": room[:8], "pooled": room[8:]})
    assert quick(given, {"states": room[:8], "pooled": room[7:10]}) is None
    assert quick(given, {"pooled": given["skip"][5:]}) is None
    assert quick(given, {"skip": half(8, 128)}) is None
    assert quick(given | {"more": half(1)}, {}) is None
    assert quick({name.replace("skip", "more"): each for name, each in given.items()}, {}) is None
    assert [quick(inputs(*sizes), {}) for sizes in [(513, 3), (8, 17), (0, 3), (8, 0)]] == [None] * 4


def quick_for(inputs, line, leading):
    document = {"dtype": "f16", "dims": {"t": [4, 32]}, "inputs": inputs, "ops": {"y": line}}
    return quick_check(plan_of(check_spec(document, "spec")), "cpu", leading)


def test_several_axes_may_stand_for_a_dim():
    quick = quick_for({"x": ["t", 8], "r": ["t", 8]}, "x + r", {"t": 2})
    bucket, call, y = quick({"x": half(2, 5, 8), "r": half(2, 5, 8)}, {})
    assert (bucket, call[0], y.shape, y.stride()) == (1, 10, (2, 5, 8), (40, 8, 1))
    assert quick({"x": half(2, 5, 8), "r": half(5, 2, 8)}, {}) is None
    assert quick({"x": half(2, 5, 8), "r": half(2, 5, 8)}, {"y": half(5, 2, 8)}) is None
    assert quick({"x": half(7, 5, 8), "r": half(7, 5, 8)}, {}) is None


def test_an_outputs_shape_may_be_arithmetic_and_a_dim_any_axis():
    quick = quick_for({"x": [8, "t"]}, "reshape(x[:, 1:], [-1]) * 2", {})
    assert quick({"x": half(8, 3)}, {})[2].shape == (16,)
    assert quick({"x": half(8, 3)}, {"y": half(24)}) is None
    assert quick({"x": half(8, 1)}, {}) is None
