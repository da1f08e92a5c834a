"""Whole ONNX graphs: their dynamic axes, their arithmetic on shapes, their names, and what is refused."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator  # noqa: E402

from kimectl import InputError  # noqa: E402
from kimectl.build.sources import read_source  # noqa: E402
from tests.onnx_models import encoder_model, normal, on_cpu, onnx_model, padded_batch  # noqa: E402


@pytest.fixture
def write(tmp_path):
    return lambda graph, tensors=None, **more: onnx_model(graph, tensors, tmp_path / "model.onnx", **more)


def spec_of(path, warn=print, **dims):
    return read_source(path, warn, dims).spec


def assert_as_defined(path, plan, **inputs):
    (wanted,) = ReferenceEvaluator(str(path)).run(None, inputs)
    np.testing.assert_allclose(plan(inputs), wanted, rtol=1e-4, atol=1e-5, strict=True, equal_nan=False)


def test_arithmetic_on_shapes_is_folded_over_the_dims(write):
    path = write("""
    (float[batch, length, 6] x) => (float[] y)
    <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] two = {2}, int64[2] kept = {-1, 3}>
    {
        s = Shape(x)  b = Gather(s, zero)  n = Gather(s, one)  rows = Mul(b, n)  r = Unsqueeze(rows, first)
        w = Shape<start = -1>(x)  half = Div(w, two)  target = Concat<axis = 0>(r, two, half)
        apart = Reshape(x, target)
        places = Range(zero, rows, one)  p = Cast<to = 1>(places)  tail = Constant<value_ints = [1, 2]>()
        column = Unsqueeze(p, tail)
        ones = ConstantOfShape<value = int64[1] {1}>(two)  minus = Neg(ones)  is_kept = Equal(kept, minus)
        wide = Where(is_kept, ones, kept)  spread = Expand(column, wide)
        y = Add(apart, spread)
    }""")
    spec, plan = spec_of(path), on_cpu(path)
    assert (dict(spec.dims), spec.weights) == ({"batch": (1, 8, 64), "length": (32, 128, 512)}, ())
    assert len(spec.lines) <= 3
    for shape in ((1, 1, 6), (3, 5, 6)):
        assert_as_defined(path, plan, x=normal(*shape))


def test_an_encoder_is_right_with_padding_and_a_fully_padded_row(tmp_path):
    path = encoder_model(tmp_path / "model.onnx")
    assert read_source(path, print).imported.text.count(": attention(") == 1
    assert_as_defined(path, on_cpu(path), **padded_batch([5, 0, 9], 9, vocabulary=100, types=False))


@pytest.mark.parametrize(("order", "is_view"), [("b, n", True), ("n, b", False)])
def test_a_gather_of_every_place_in_order_is_a_view(order, is_view, write):
    rows, columns = order.split(", ")
    path = write(f"""
    (float[batch, length] x) => (float[] y) <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{-1}}> {{
        s = Shape(x)  b = Gather(s, zero)  n = Gather(s, one)  flat = Reshape(x, last)
        r = Range(zero, {rows}, one)  c = Range(zero, {columns}, one)  down = Unsqueeze(r, last)
        starts = Mul({"down" if is_view else "c"}, n)  ids = Add({"c" if is_view else "down"}, starts)
        taken = Gather(flat, ids)  y = Relu(taken)
    }}""")
    assert ("arange" not in read_source(path, print).imported.text) == is_view
    assert_as_defined(path, on_cpu(path), x=normal(3, 5))


SUM = "(float[{}] a, float[{}] b) => (float[] y) {{ y = Add(a, b) }}"


@pytest.mark.parametrize(
    ("shapes", "given", "dims"),
    [
        (("?, ?", "?, ?"), {}, {"batch": (1, 8, 64), "axis1": (32, 128, 512)}),
        (("unk__1, 4", "unk__2, 4"), {"batch": "2,4"}, {"batch": (2, 4)}),
        (("-1, 4", "1, 4"), {"a_0": 3}, {"a_0": (3,)}),
        (('"batch size", 4', "1, 4"), {"batch size": [2, 5]}, {"batch_size": (2, 5)}),
        (('2, "past + 1"', "2, 1"), {"past_1": [9]}, {"past_1": (9,)}),
        (("class, 4", "class, 4"), {}, {"class_": (1, 8, 64)}),
    ],
)
def test_the_dims_of_dynamic_axes(shapes, given, dims, write):
    assert dict(spec_of(write(SUM.format(*shapes)), **given).dims) == dims


def test_axes_that_must_be_equal_become_one_dim_with_a_warning(write):
    warnings = []
    assert list(spec_of(write(SUM.format("s0, 4", "s1, 4")), warnings.append).dims) == ["s0"]
    assert "needs 's1' equal to 's0'" in warnings[0]


def test_an_axis_that_is_arithmetic_on_another_needs_that_one_fixed(write):
    path = write("""
    (float[past] old, float[1] new, float["past + 1"] mask) => (float[] y)
    { all = Concat<axis = 0>(old, new)  y = Mul(all, mask) }""")
    with pytest.raises(InputError, match="give past one size"):
        spec_of(path)
    assert_as_defined(path, on_cpu(path, past=3), old=normal(3), new=normal(1), mask=normal(4))


def test_an_image_needs_its_size_and_keeps_its_layout(write):
    graph = "(float[n, 2, height, width] x) => (float[] y) { y = Conv<pads = [1, 0, 0, 1]>(x, w) }"
    path = write(graph, {"w": normal(3, 2, 2, 2)})
    with pytest.raises(InputError, match="give height and width one size, with dims= or --set"):
        spec_of(path)
    with pytest.raises(InputError, match="no dynamic axis 'hieght'; did you mean 'height'"):
        spec_of(path, hieght=5)
    assert_as_defined(path, on_cpu(path, n=4, height=5, width=6), x=normal(3, 2, 5, 6))


def test_a_branch_on_a_shape_is_chosen_while_compiling(write):
    path = write("""
    (float[2, n] x) => (float[] y) <int64[1] four = {4}> {
        s = Shape<start = 1>(x)  is_short = Less(s, four)
        y = If(is_short) <
            then_branch = short() => (float[] a) { a = Mul(x, w) },
            else_branch = long() => (float[] b) <float half = {0.5}> { c = Relu(x)  b = Mul(c, half) }
        >
    }""", {"w": normal(2, 1)})  # fmt: skip
    with pytest.raises(InputError, match="If: its condition must be fixed; give n one size"):
        spec_of(path)
    for size in (3, 5):
        assert_as_defined(path, on_cpu(path, n=size), x=normal(2, size))


def test_functions_sequences_and_constant_ops(write):
    path = write(
        """(float[n, 3] x) => (float[] y) <int64 last = {-1}, bool[3] flags = {1, 0, 1}> {
            parts = SplitToSequence<axis = 1, keepdims = 0>(x)  part = SequenceAt(parts, last)
            turned = local.leaky<slope = 0.25>(part)  more = SequenceInsert(parts, turned, last)
            joined = ConcatFromSequence<axis = 1, new_axis = 1>(more)
            places = NonZero(flags)  y = Gather<axis = 1>(joined, places)
        }""",
        functions="""<domain: "local", opset_import: ["" : 21]>
        leaky <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""",
    )
    x = normal(4, 3)
    wanted = np.stack([x[:, 0], np.maximum(x[:, 2], x[:, 2] / 4)], 1)[:, None]
    np.testing.assert_allclose(on_cpu(path)(x=x), wanted, strict=True)


def test_one_error_lists_every_node_that_is_refused_and_no_dead_one(write):
    path = write("""
    (float[n, 4, 4] x, int64[1] count) => (float[] y, float[] z, uint32[] bits) {
        dead = Bernoulli(x)
        ["/head/det"] d = Det(x)
        odd = Relu<slope = 2>(d)
        ["/head/again"] e = Det(x)
        bits = Cast<to = 12>(e)
        ["/tail/custom"] c = local.Mystery(odd)
        later = Exp(c)  y = Bernoulli(later)
        ["/tail/shape"] z = Expand(d, count)
    }""")
    with pytest.raises(InputError) as raised:
        spec_of(path)
    assert str(raised.value).splitlines() == [
        f"{path} has 7 ops that kimectl cannot run:",
        "  Det: kimectl has no such op",
        "    at node '/head/det'; node '/head/again'",
        "  Relu: its attribute slope is not supported",
        "    at node 2, which gives 'odd'",
        "  Cast: kimectl has no uint32",
        "    at node 4, which gives 'bits'",
        "  local.Mystery: kimectl has no such op",
        "    at node '/tail/custom'",
        "  Bernoulli: kimectl has no such op",
        "    at node 7, which gives 'y'",
        "  Expand: its shape must follow from constants and shapes, not from a tensor's values",
        "    at node '/tail/shape'",
        "Nodes that need more of these results than is known were checked only for their op.",
    ]


def test_arithmetic_with_a_constant_that_is_not_exact_is_refused(write):
    path = write("(int64[4] x) => (int64[4] y) <int64 prime = {2305843009213693951}> { y = Mod(x, prime) }")
    with pytest.raises(InputError, match="Mod: its integers may pass 2"):
        spec_of(path)


@pytest.mark.parametrize(
    ("node", "wanted"),
    [("Add(x, x)", [-2, 14, -10]), ("ReduceSum(x)", [2**31 - 1]), ("ReduceProd(x)", [-(2**31)])],
)
def test_an_i32_overflows_as_in_onnxruntime(write, node, wanted):
    plan = on_cpu(write(f"(int32[3] x) => (int32[] y) {{ y = {node} }}"))
    assert plan(x=np.array([2**31 - 1, 7, -5], np.int32)).tolist() == wanted


def test_inputs_and_outputs_keep_names_that_are_no_identifiers(write):
    path = write("""
    (float[2] "input.1") => (float[2] "495", float[2] "a/b:0")
    { "495" = Relu("input.1")  "a/b:0" = Neg("495") }""")
    plan = on_cpu(path)
    assert {name: list(each) for name, each in plan({"input.1": np.float32([-1, 2])}).items()} == {
        "495": [0, 2],
        "a/b:0": [0, -2],
    }


@pytest.mark.parametrize("name", ["a: b\n# c", "{layer}*", "x) + 1", "\x1b[2J", "é" * 300, "if"])
def test_any_text_is_only_a_name(name, tmp_path):
    model = onnx_model(
        "(float[n, 4] x) => (float[n, 3] y) { h = MatMul(x, w)  y = Relu(h) }", {"w": normal(4, 3)}
    )
    graph, (product, relu) = model.graph, model.graph.node
    graph.input[0].name = product.input[0] = graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    graph.initializer[0].name = product.input[1] = f"{name}w"
    graph.output[0].name = relu.output[0] = f"{name}y"
    product.name = f"/{name}/MatMul"
    onnx.save(model, path := tmp_path / f"{name[:20]}.onnx")
    plan, x = on_cpu(path), normal(2, 4)
    plan.refit(path)
    np.testing.assert_allclose(plan({plan.inputs[0].name: x}), np.maximum(x @ normal(4, 3), 0), rtol=1e-5)
