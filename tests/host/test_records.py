import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import pytest

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.records import from_data, to_data
from kimectl.base.sizes import Size
from kimectl.plan.launch import Integer, Launch, MapArgument, Pointer, Real

ROWS = ("cdiv", ("*", ("+", "tokens", 1), 2), 128)
ARGUMENTS = (
    Pointer("x"),
    Integer(ROWS, "i64"),
    Real(0.5),
    MapArgument("w", 2, (64, "tokens"), (128,), (8, 8), 0),
)
LAUNCH = Launch("gemm", (ROWS, 1, 1), (128, 1, 1), ARGUMENTS, overlap=True)


@dataclass(frozen=True)
class Sample:
    dtype: DType
    launch: Launch | None = None
    times: Mapping[str, tuple[float, ...]] = field(default_factory=dict)
    value: Size | float = 0


@pytest.mark.parametrize("terse", [False, True])
@pytest.mark.parametrize("sample", [Sample(DType.I8), Sample(DType.BF16, LAUNCH, {"a": (1.5,)}, ROWS)])
def test_round_trip_through_json(sample, terse):
    assert from_data(Sample, json.loads(json.dumps(to_data(sample, terse=terse))), strict=True) == sample


def test_terse_data_leaves_out_defaults():
    assert to_data(Integer(3), terse=True) == {"size": 3}
    assert to_data(Integer(3)) == {"size": 3, "ctype": "i32"}


def test_an_integer_becomes_a_float_only_where_it_must():
    sample = from_data(Sample, {"dtype": "f16", "times": {"a": [2]}, "value": 2})
    assert (type(sample.times["a"][0]), type(sample.value)) == (float, int)


def test_unknown_fields_are_refused_only_when_strict():
    assert from_data(Pointer, {"buffer": "x", "new": 1}) == Pointer("x")
    with pytest.raises(InputError, match="'new' is unknown"):
        from_data(Pointer, {"buffer": "x", "new": 1}, strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "f17"}, "dtype: expected one of f64"),
        ({"times": {"a": [1, "2"]}}, "times.a[1]: expected a number, found '2'"),
        ({"times": {"a": [10**400]}}, "times.a[0]: expected a number"),
        ({"value": True}, "value: expected an integer or text or a list or a number, found True"),
        ({"value": ["+", 1, ["**", 2, 3]]}, "value[2][0]: expected one of +"),
        ({"launch": {}}, "launch: the field 'arguments' is missing"),
        ({"launch": to_data(LAUNCH) | {"grid": [1, 1]}}, "launch.grid: expected a list of 3"),
        ({"launch": to_data(LAUNCH) | {"arguments": [{"kind": []}]}}, "launch.arguments[0].kind: expected"),
    ],
)
def test_a_bad_field_is_named(change, message):
    with pytest.raises(InputError) as caught:
        from_data(Sample, {"dtype": "f16"} | change)
    assert str(caught.value).startswith(message)


def test_endless_nesting_is_refused():
    size = 1
    for _ in range(5000):
        size = ["+", 1, size]
    with pytest.raises(InputError, match="nested too deeply"):
        from_data(Integer, {"size": size})
