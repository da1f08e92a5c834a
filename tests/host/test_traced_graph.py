"""The graph that the importers share: views, sizes, refusals and the spec's text. None of it needs torch."""

import numpy as np
import pytest

from kimectl import InputError
from kimectl.base.dtypes import DType
from kimectl.base.sizes import canonical
from kimectl.importers.traced import images, known, maths, views
from kimectl.importers.traced.graph import Traced, Unsupported, UnsupportedModel
from kimectl.importers.traced.writer import import_model, write_spec
from kimectl.spec.load import load_spec
from tests.imported_checks import assert_close, launches, results

F32 = DType.F32


def random_step(rng, value, array):
    """One op of a few kinds, on the value and on NumPy's array."""
    axis, kind = int(rng.integers(value.rank)), rng.integers(9)
    if kind < 2:
        order = rng.permutation(value.rank).tolist()
        return views.permute(value, order), array.transpose(order)
    if kind == 2 and axis + 1 < value.rank > 2:
        joined = (*array.shape[:axis], -1, *array.shape[axis + 2 :])
        return views.flatten(value, axis, axis + 1), array.reshape(joined)
    if kind == 3 and value.rank < 6 and array.shape[axis] % 2 == 0:
        split = (*array.shape[:axis], 2, -1, *array.shape[axis + 1 :])
        return views.reshape(value, split), array.reshape(split)
    if kind == 4 and value.rank < 6:
        shape = (*array.shape[:axis], int(rng.integers(1, 3)), *array.shape[axis:])
        return views.expand(views.unsqueeze(value, axis), shape), np.broadcast_to(
            np.expand_dims(array, axis), shape
        )
    if kind == 5:
        cut = slice(*(int(each) for each in rng.integers(-7, 8, 2)), int(rng.choice([-2, -1, 1, 1, 2])))
        if (part := array[(slice(None),) * axis + (cut,)]).size:
            return views.slice_axis(value, axis, cut.start, cut.stop, cut.step), part
    if kind == 6:
        op, function = [("sum", np.sum), ("amax", np.max), ("mean", np.mean)][rng.integers(3)]
        return value - maths.reduce(op, value, [axis], True) * 0.5, array - function(
            array, axis, keepdims=True
        ) / 2
    if kind == 7:
        return views.concat([value, -value], axis), np.concatenate([array, -array], axis)
    other = rng.normal(size=[size if rng.random() < 0.5 else 1 for size in array.shape[axis:]]).astype("f4")
    return maths.elementwise("tanh", value + value.graph.constant(other)), np.tanh(array + other)


@pytest.mark.parametrize("seed", range(6))
def test_random_views_and_work_keep_their_values_through_the_passes(seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        traced, x = Traced("random"), rng.normal(size=rng.choice([1, 2, 3, 4], 4)).astype("f4")
        value, array = traced.input("x", x.shape, F32), x
        for _ in range(10):
            value, array = random_step(rng, value, array)
        traced.output("y", value)
        np.testing.assert_allclose(results(write_spec(traced), {"x": x})["y"], array, atol=1e-4)


def test_arithmetic_on_a_shape_stays_symbolic():
    traced = Traced("shapes")
    batch, length = traced.dims.declare("batch", 0), traced.dims.declare("length", 1)
    shape = traced.sizes([batch, length, 12])
    rows = maths.reduce("prod", views.narrow(shape, 0, 0, 2), keepdims=True)
    half = maths.elementwise("trunc_divide", maths.take(shape, traced.constant([-1]), wrap=True), 2)
    target = views.concat([rows, half, traced.constant([-1])], 0)
    target = maths.where(maths.elementwise("equal", target, -1), 2, target)
    assert known.known_sizes(target, "the shape") == [canonical(("*", batch, length)), 6, 2]
    with pytest.raises(Unsupported, match="the shape must follow from constants and shapes"):
        known.known_sizes(traced.input("x", [2], DType.I64), "the shape")


def test_a_line_can_compute_with_a_dynamic_size():
    traced = Traced("sized")
    x = traced.input("x", [rows := traced.dims.declare("rows", 0)], F32)
    traced.output("y", x / traced.number(rows, F32))
    assert results(write_spec(traced), {"x": np.full(5, 10.0)})["y"].tolist() == [2] * 5


def test_a_truth_about_a_size_is_not_taken_for_a_constant():
    traced = Traced("sized")
    x = traced.input("x", [rows := traced.dims.declare("rows", 0)], F32)
    last = maths.reduce("amax", maths.arange(traced, 0, rows, 1, DType.I64))
    for name, count in ("direct", traced.number(rows, DType.I64)), ("counted", last + 1):
        traced.output(name, maths.where(maths.elementwise("equal", count, 20), x, 0.0))
    assert all(each.all() for each in results(write_spec(traced), {"x": np.ones(20)}).values())


@pytest.mark.parametrize(
    ("axis", "facts", "buckets"),
    [
        (0, {}, [1, 8, 64]),
        (1, {}, [32, 128, 512]),
        (0, {"high": 32}, [1, 8, 32]),
        (0, {"example": 100}, [1, 8, 64, 100]),
        (1, {"low": 40, "high": 2048}, [128, 512, 2048]),
        (1, {"high": 2**63 - 1}, [32, 128, 512]),
    ],
)
def test_default_buckets_follow_the_range(axis, facts, buckets):
    traced = Traced("dims")
    traced.dims.declare("n", axis, **facts)
    assert traced.dims.buckets == {"n": buckets}


def test_a_table_that_is_cut_to_a_length_ends_its_default_buckets():
    traced = Traced("places")
    x = traced.input("x", [1, length := traced.dims.declare("length", 1)], F32)
    table = traced.weight("table", [1, 100], F32, lambda: np.ones((1, 100), "f4"))
    traced.output("y", x + views.slice_axis(table, 1, 0, length))
    assert write_spec(traced).spec.dims == {"length": (32, 100)}


def convolved(dims):
    traced = Traced("net", given=dims)
    shape = [traced.dims.declare("batch", 0), 3, traced.dims.declare("side", 2), 8]
    x, w = (
        traced.input("x", shape, F32),
        traced.weight("w", [4, 3, 3, 3], F32, lambda: np.ones((4, 3, 3, 3), "f4")),
    )
    with traced.at("Conv", "stem"):
        traced.output("y", images.convolution(x, w))
    return traced


def test_one_size_is_one_bucket_unless_the_model_needs_it_fixed():
    spec = import_model(convolved, {"batch": 4, "side": "8"}).spec
    assert spec.dims == {"batch": (4,)} and spec.inputs[0].shape == ("batch", 3, 8, 8)
    with pytest.raises(UnsupportedModel, match=r"give .*side.* one size"):
        import_model(convolved)
    with pytest.raises(InputError, match="no dynamic axis 'bacth'; did you mean 'batch'"):
        import_model(convolved, {"bacth": 4, "side": 8})
    with pytest.raises(InputError, match="takes a size from 1 up"):
        import_model(convolved, {"batch": [0]})


def test_one_error_lists_the_front_ends_refusals_and_the_checkers():
    traced = Traced("net")
    x = traced.input("x", [rows := traced.dims.declare("rows", 0), 4], F32)
    for place in ("first", "second"):
        traced.unsupported("NonZero", place, "a spec has no such op")
    with traced.at("Slice", "third"):
        traced.output("y", views.narrow(x, 0, 100, 1) + traced.unknown([rows, 4], F32))
    with pytest.raises(UnsupportedModel) as refused:
        write_spec(traced)
    text = str(refused.value)
    assert "net has 3 ops" in text and "NonZero: a spec has no such op\n    at first; second" in text
    assert "Slice: it must hold that" in text and text.endswith("at third")


def test_any_name_stays_text(tmp_path):
    odd = ["a: b\n# {c}", "lambda", "*", "null", "é"]
    traced, warnings = Traced('a "model":\n#', "from\nsomewhere"), []
    total = traced.input("input.1", [traced.dims.declare("a batch", 0), 2], F32)
    total += traced.input("input_1", [2], F32)
    for index, name in enumerate(odd):
        with traced.at("Add", name, name):
            total = views.flip(total + traced.weight(name, [2], F32, np.full(2, index, "f4").view), [1])
    traced.output("7", total)
    traced.output("input_1", traced.inputs["input_1"])
    imported = write_spec(traced, warn=warnings.append)
    assert [each.name for each in imported.spec.inputs] == ["input.1", "input_1"]
    (path := tmp_path / "spec.yaml").write_text(imported.text, encoding="utf-8")
    assert load_spec(path).document == imported.spec.document
    given = {"input.1": np.zeros((3, 2)), "input_1": np.ones(2)}
    assert (results(imported, given)["7"] == 11).all()
    assert len(warnings) == 1 and "so 'input_1' is input_1_" in warnings[0]


def test_a_weight_that_is_read_both_ways_is_stored_once():
    traced, matrix = Traced("tied"), np.random.default_rng(0).normal(size=(8, 16)).astype("f4")
    w = traced.weight("tied.weight", matrix.shape, F32, matrix.view)
    traced.output("y", maths.matmul(maths.linear(traced.input("x", [3, 16], F32), w), w))
    imported = write_spec(traced)
    assert len(imported.spec.weights) == 1 and len(launches(imported.spec)) == 2
    assert_close(results(imported, {"x": np.ones((3, 16))})["y"], np.ones((3, 16)) @ matrix.T @ matrix)


@pytest.mark.parametrize(
    ("dtype", "wanted"),
    [(DType.I32, [-2, 0, 2, 300]), (DType.U8, [254, 0, 2, 44]), (DType.BOOL, [True, False, True, True])],
)
def test_a_cast_has_the_rules_of_c(dtype, wanted):
    traced = Traced("cast")
    traced.output("y", maths.cast(traced.input("x", [4], F32), dtype))
    assert results(write_spec(traced), {"x": np.array([-2.7, 0, 2.7, 300])})["y"].tolist() == wanted
