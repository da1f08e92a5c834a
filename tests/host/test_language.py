"""Views, lookups, truths, packed sequences, attention and blocks mean what they do in NumPy and PyTorch."""

import numpy as np
import pytest

from kimectl.base.errors import InputError
from kimectl.base.sizes import canonical, format_shape
from kimectl.ir import ops
from kimectl.ir.evaluation import run_graph
from kimectl.passes.partition import lookups
from kimectl.passes.pipeline import lower
from kimectl.planner.signature import signature
from kimectl.spec.check import check_spec
from kimectl.spec.load import spec_from_dict
from kimectl.spec.rows import row_dependence

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 5, 24))
IDS = np.array([3, 0, 8, 8, 1, 2, 7])
ENDS = np.array([3, 3, 6], np.int32)
DIMS = {"b": [4], "t": [8], "n": [16], "s": [4], "width": 24}
TENSORS = {
    "x": (["b", "t", 24], X),
    "ids": (["n"], IDS),
    "ends": (["s"], ENDS),
    "p": (["n", 2, 4], RANDOM.standard_normal((7, 2, 4))),
    "keep": (["b", "t"], X[..., 0] > 0),
    "table": ([9, 24], RANDOM.standard_normal((9, 24))),
}
VALUES = {name: value for name, (_, value) in TENSORS.items()}


def spec_of(lines, dtype="f64", **more):
    inputs = {
        name: {"shape": shape, "dtype": dtype if value.dtype.kind == "f" else value.dtype.name}
        for name, (shape, value) in TENSORS.items()
    }
    weights = {"table": inputs.pop("table")}
    lines = lines if isinstance(lines, dict) else {"y": lines}
    return spec_from_dict(
        {"dtype": dtype, "dims": DIMS, "inputs": inputs, "weights": weights, "ops": lines} | more
    )


def value_of(lines, given=(), **more):
    """As it is written and after the passes, which must agree."""
    spec, values = spec_of(lines, **more), VALUES | dict(given)
    written, lowered = (run_graph(graph, values)["y"] for graph in (spec.graph, lower(spec).graph))
    np.testing.assert_allclose(lowered.reshape(written.shape), written, rtol=1e-12)
    return written


@pytest.mark.parametrize(
    "text",
    [
        *(
            "x[..., 8:16]",
            "x[:, 0]",
            "x[:, -1]",
            "x[:, 1:, ::5]",
            "x[None, ..., -3:, None]",
            "x[1, :-1][:, 2:-2:3]",
        ),
        *("x.T[:, 3]", "(x * 2)[..., :4] + x[..., 4:8]", "x[:, 0, 0]", "table[:, None, 2] * table[0]"),
        *("x > 0.5", "(x < 0) | ~(x <= 1) & keep[..., None]", "ids != 8", "where(keep[..., None], x, -1.0)"),
        *("ids * 3 - 1", "argmax(x, axis=-1)", "log(abs(x))", "arange(24) * x"),
    ],
)
def test_a_line_means_what_numpy_makes_of_it(text):
    names = VALUES | {name: getattr(np, name) for name in ("where", "argmax", "log", "arange")}
    wanted = eval(text.replace(".T", ".mT"), {}, names)
    found = value_of(text)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    np.testing.assert_allclose(found, wanted, rtol=1e-14)


P, TABLE = VALUES["p"], VALUES["table"]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("reshape(x, [t * b, 3, -1])", X.reshape(10, 3, 8)),
        ("reshape(permute(x, [1, 0, 2]), [-1, width])", X.transpose(1, 0, 2).reshape(10, 24)),
        ("reshape(x[..., 8:], [b, t, 2, 8])", X[..., 8:].reshape(2, 5, 2, 8)),
        ("concat([table[None, :1], x], axis=1)", np.concatenate([np.tile(TABLE[:1], (2, 1, 1)), X], 1)),
        ("concat([-x[..., 12:], x[..., :12]], axis=-1)", np.concatenate([-X[..., 12:], X[..., :12]], -1)),
        ("x + table[:t]", X + TABLE[:5]),
        ("embedding(ids, table)", TABLE[IDS]),
        ("embedding(8 - ids, table[:, 2])", TABLE[8 - IDS, 2]),
        ("sum(p, ends=ends)", np.stack([P[:3].sum(0), 0 * P[0], P[3:6].sum(0)])),
        ("mean(p, ends=ends)", np.stack([P[:3].mean(0), 0 * P[0], P[3:6].mean(0)])),
        ("amax(p, ends=ends)", np.stack([P[:3].max(0), 0 * P[0], P[3:6].max(0)])),
        ("first(p, ends) + 2 * last(p, ends)", np.stack([P[0] + 2 * P[2], 0 * P[0], P[3] + 2 * P[5]])),
        ("layer_norm(x, table[0], eps=0)", (X - X.mean(-1)[..., None]) / X.std(-1)[..., None] * TABLE[0]),
        ("x if width % 3 == 0 else unknown", X),
    ],
)
def test_a_line_has_its_value(text, wanted):
    np.testing.assert_allclose(value_of(text), wanted, rtol=1e-12)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_multiplies_pairs_as_complex_numbers(interleaved):
    first, second = (slice(0, 4, 2), slice(1, 4, 2)) if interleaved else (slice(0, 2), slice(2, 4))
    turned = (P[..., first] + 1j * P[..., second]) * np.exp(1j * IDS[:, None, None] * np.array([1, 0.1]))
    for options in ("theta=100", "frequencies=c"):
        constants = {"c": {"values": [1, 0.1], "dtype": "f64"}}
        found = value_of(f"rope(p, ids, {options}, interleaved={interleaved})", constants=constants)
        np.testing.assert_allclose(found[..., first] + 1j * found[..., second], turned)


@pytest.mark.parametrize(
    ("options", "sees"),
    [
        ("", lambda query, key: key >= 0),
        (", causal=True", lambda query, key: key <= query + 1),
        (", window=1", lambda query, key: abs(key - query - 1) <= 1),
        (", window=[2, 9], causal=True", lambda query, key: (key <= query + 1) & (key >= query - 1)),
    ],
)
def test_attention_is_pytorchs_with_queries_aligned_to_the_last_key(options, sees):
    torch = pytest.importorskip("torch")
    lines = {
        "h": "reshape(x, [b, t, 6, 4])",
        "y": f"attention(h[:, 1:, :4], h[:, :, 4:], h[:, :, :2], bias=x[0, :, 0]{options})",
    }
    h = torch.tensor(X).view(2, 5, 6, 4).transpose(1, 2)
    bias = (
        torch.tensor(X[0, :, 0])
        .where(sees(torch.arange(4)[:, None], torch.arange(5)), -torch.inf)
        .expand(4, 5)
    )
    wanted = torch.nn.functional.scaled_dot_product_attention(
        h[:, :4, 1:], h[:, 4:], h[:, :2], bias, enable_gqa=True
    )
    np.testing.assert_allclose(value_of(lines), wanted.transpose(1, 2), rtol=1e-10)


def test_packed_sequences_attend_alone_whatever_the_others_hold():
    spoilt = P.copy()
    spoilt[:3] = spoilt[6] = np.nan
    found = value_of("attention(p, p, p, ends=ends, softcap=2)", {"p": spoilt})
    powers = np.exp(2 * np.tanh(np.einsum("qhd,khd->hqk", P[3:6], P[3:6]) / 4))
    np.testing.assert_allclose(
        found[3:6], np.einsum("hqk,khd->qhd", powers / powers.sum(-1)[..., None], P[3:6])
    )
    assert np.isnan(found[:3]).all() and not found[6].any()


def test_a_masked_key_may_hold_nan_and_a_query_that_sees_nothing_gives_zero():
    keep = np.array([[True, False, True, True, False], [False] * 5])
    lines = {"h": "reshape(x, [b, t, 2, 12])", "y": "attention(h, h, h, mask=keep[:, None, None])"}
    clean, spoilt = (
        value_of(lines, {"keep": keep, "x": np.where(keep[..., None], X, fill)}) for fill in (1, np.nan)
    )
    assert (clean[keep] == spoilt[keep]).all() and not spoilt[1].any()


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        *(
            ("ids + 1", "i64"),
            ("ids[1:]", "i64"),
            ("ends[:1] * 2", "i32"),
            ("sum(keep)", "i32"),
            ("~keep", "bool"),
        ),
        *(
            ("ids * 1.0", "bf16"),
            ("ids / 2", "bf16"),
            ("where(x > 0.5, 1, 0)", "i32"),
            ("argmax(x * 0.5) + 1", "i64"),
        ),
        *(("where(keep, 1.0, 0)", "bf16"), ("where(keep, 0, -inf)", "bf16"), ("embedding(ids, ends)", "i32")),
        *(
            ("cast(x, f32)[0]", "f32"),
            ("first(ids, ends)", "i64"),
            ("mean(ids, ends=ends)", "bf16"),
            ("(x > 0)[0]", "bool"),
        ),
    ],
)
def test_a_line_has_its_dtype_also_when_it_is_read_back(text, dtype):
    spec = spec_of(text, "bf16")
    assert {str(each.outputs[0].dtype) for each in (spec, check_spec(spec.document, "plan"))} == {dtype}


@pytest.mark.parametrize(
    ("text", "given", "cause"),
    [
        ("embedding(ids + 1, table)", {}, "the id 9 is outside its table, which has 9 rows"),
        ("embedding(ids - 1, table)", {}, "the id -1 is outside"),
        ("sum(p, ends=ends)", {"ends": ENDS[::-1]}, "a sequence ends at 3"),
        ("attention(p, p, p, ends=ends)", {"ends": ENDS + 2}, "ends at 8.* 0 to 7"),
        ("attention(p, p, p, ends=ends, bias=table[None, :2, :2])", {}, "3 tokens, but its bias covers 2"),
        ("ids + 1", {"ids": IDS + 2**60}, r"past 2\^53"),
    ],
)
def test_values_that_cannot_be_used_are_reported(text, given, cause):
    with pytest.raises(InputError, match=cause):
        run_graph(spec_of(text).graph, VALUES | given)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x[..., 24]", r"\[24\] lies inside an axis of 24"),
        ("x[..., :25]", "lies inside"),
        ("x[..., 4:4]", "size 0"),
        ("x[:, 8]", "does not at b=4 t=8"),
        ("table[t:]", "may shrink"),
        ("table[ids]", r"embedding\(ids, table\)"),
        ("x[0, 0, 0, 0]", "too few axes"),
        ("x[..., ::-1]", "a step is a number from 1 up"),
        ("reshape(x, [b, 24])", r"b \* t \* 24 elements"),
        ("reshape(x, [-1, 5])", "do not fit"),
        ("permute(x, [0, 1, 1])", "each axis"),
        ("concat([x, table[None]])", "differ on axis 1"),
        ("concat([ids, ends])", "i64 and ends .* is i32"),
        ("embedding(x, table)", "ids must be integers"),
        ("where(x, x, x)", "must be bool"),
        ("keep and keep", r"& \| ~"),
        ("0 < x < 1", "two values at a time"),
        ("x if keep else -x", "fixed dims"),
        ("rope(p, ends)", r"must broadcast to \[n\]"),
        ("rope(p, ids, size=3)", "must be even"),
        ("attention(p, p, p)", "packed sequences need ends="),
        ("attention(p[:, :1], p, p, ends=ends)", "must divide"),
        ("attention(x[:, :, None], x[:, :, None], x[:, :, None], mask=keep)", r"mask\[:, None, None, :\]"),
        ("attention(x[:, :, None], x[:, :, None], x[:, :, None], mask=x[0, :, 0])", "must be bool"),
        ("linear(keep, keep)", "must be"),
    ],
)
def test_a_wrong_line_names_its_cause(text, cause):
    with pytest.raises(InputError, match=rf"^spec \(ops.y\): .*{cause}"):
        spec_of(text)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([[1, 2], [3]], "of one length"),
        ([], "not empty"),
        ([1, "two"], "expected a number"),
        ([1, [2]], "expected a number"),
        ([2**31], "does not fit i32"),
        ({"values": [1.5], "dtype": "i8"}, "does not fit i8"),
        ({"values": [1e6], "dtype": "f16"}, "does not fit f16"),
    ],
)
def test_a_wrong_constant_names_its_cause(values, cause):
    with pytest.raises(InputError, match=cause):
        spec_of("x * c", constants={"c": values})


def test_work_on_constants_and_weights_is_folded():
    lines = {
        "d": "abs(arange(4)[:, None] - arange(4))",
        "bias": "embedding(embedding(d, c), table[:, 0])",
        "y": "p[:, :1] + bias",
    }
    found = value_of(lines, constants={"c": [0, 1, 5, 5]})
    distance = abs(np.arange(4)[:, None] - np.arange(4))
    np.testing.assert_allclose(found, P[:, :1] + TABLE[np.array([0, 1, 5, 5])[distance], 0])
    assert len(lower(spec_of(lines, constants={"c": [0, 1, 5, 5]})).tasks) == 1


def test_sizes_that_are_equal_compare_equal():
    assert canonical(("*", ("+", "a", 1), "b")) == canonical(("+", "b", ("*", "b", "a")))
    assert (
        format_shape(spec_of("concat([x[:, 1:], x, x[:, :1]], axis=1)").outputs[0].shape) == "[b, t * 2, 24]"
    )


def test_a_line_that_needs_a_row_puts_a_condition_on_calls():
    assert [each.holds for each in spec_of("x[:, 2]").conditions] == [("<=", 0, ("+", "t", -3))]
    assert not spec_of("x + table[:t]").conditions


@pytest.mark.parametrize(
    ("lines", "launches"),
    [
        ({"h": "reshape(x, [-1, 24])", "y": "linear(h[:, 8:], table[:, 8:])"}, 1),
        ("linear(x[:, 0], table)", 1),
        ("reshape(linear(x, table), [b, t, 3, 3])", 1),
        ("gelu(linear(x, table[:4])) * linear(x, table[4:8])", 1),
        (
            {
                "s": "embedding(ids, table) + embedding(ids, table[:, ::1])",
                "y": "layer_norm(s, table[0], table[1])",
            },
            1,
        ),
        ("rms_norm(concat([table[None, :1], x], axis=1), table[0])", 1),
        (
            {
                "h": "reshape(x, [b, t, 3, 1, 8])",
                "a": "attention(h[:, :, 0], h[:, :, 1], h[:, :, 2])",
                "y": "reshape(a, [b, t, 8])",
            },
            1,
        ),
        ("linear(x[..., 1:9], table[:, :8])", 2),
        ("linear(x[0], table)[:, :2] + 1", 2),
    ],
)
def test_views_and_lookups_cost_no_launch(lines, launches):
    assert len(lower(spec_of(lines, "bf16")).tasks) == launches


def test_tasks_that_read_different_parts_do_not_share_a_kernel():
    texts = ["x[..., :8] * x[..., 8:16] + x[..., :8]", "x[..., :8] * x[..., 8:16] + x[..., 8:16]"]
    texts += ["x[..., 8:16] * x[..., :8] + x[..., 8:16]", "rope(p, ids)", "rope(p, ids, theta=5)"]
    assert len({signature(lower(spec_of(text)).tasks[0]) for text in texts}) == len(texts)


@pytest.mark.parametrize(
    ("text", "independent"),
    [
        *(("embedding(ids, table)", True), ("rope(p, ids)", True), ("reshape(p, [n, 8])[:, 1:]", True)),
        *(("attention(p, p, p, ends=ends)", False), ("ids + arange(n)", False), ("ids + ids[0]", False)),
        *(
            ("concat([ids[1:], ids[:1]])", False),
            ("embedding(ids, p)", False),
            ("reshape(p, [2, n, 4])[0]", False),
        ),
        ("attention(p[None], p[None], p[None])[0]", False),
    ],
)
def test_rows_merge_only_where_they_are_independent(text, independent):
    assert bool(row_dependence(spec_of(text), "n")) is not independent


def test_device_sizes_takes_packed_sequences_and_refuses_other_mixing():
    assert spec_of("mean(attention(p, p, p, ends=ends), ends=ends)", device_sizes=True).device_sizes
    for text, cause in [("x + 1", "first axis"), ("sum(ids)", "along 'n'"), ("p - p[:1]", "along 'n'")]:
        with pytest.raises(InputError, match=f"the line 'y' cannot run: .*{cause}"):
            spec_of(text, device_sizes=True)


BLOCK = {
    "repeat": 3,
    "weights": {"w": {"shape": [24], "from": "w.{layer}"}, "extra": {"shape": [24], "if": "layer == 1"}},
    "ops": {"scaled": "h * w + layer", "h": "scaled + extra if layer == 1 else scaled"},
}


def test_a_block_carries_its_lines_from_round_to_round():
    lines = {"h": "x + 1", "layer": BLOCK, "y": "h"}
    sources = {each.name: each.source for each in spec_of(lines).weights[1:]}
    assert sources == {
        "layer.0.w": "w.0",
        "layer.1.w": "w.1",
        "layer.1.extra": "layer.1.extra",
        "layer.2.w": "w.2",
    }
    found = value_of(lines, dict(zip(sources, TABLE, strict=False)))
    np.testing.assert_allclose(found, ((X + 1) * TABLE[0] * TABLE[1] + 1 + TABLE[2]) * TABLE[3] + 2)


def test_blocks_nest_and_weights_of_one_source_are_one():
    inner = {
        "repeat": "i + 1",
        "weights": {"w": {"shape": [24], "from": "shared"}},
        "ops": {"x": "x + w * j"},
    }
    lines = {"i": {"repeat": 3, "ops": {"j": inner}}, "y": "x"}
    spec = spec_of(lines)
    assert [each.name for each in check_spec(spec.document, "plan").weights] == ["table", "i.0.j.0.w"]
    np.testing.assert_allclose(value_of(lines, {"i.0.j.0.w": TABLE[0]}), X + 4 * TABLE[0])


def test_integers_stay_integers_in_a_block():
    spec = spec_of({"i": {"repeat": 2, "ops": {"ends": "ends * 1001"}}, "y": "ends + 0"}, "bf16")
    assert run_graph(spec.graph, VALUES)["y"].tolist() == (ENDS * 1001**2).tolist()


@pytest.mark.parametrize(
    ("lines", "more", "cause"),
    [
        ({"h": "x", "layer": BLOCK}, {}, "ends in a block"),
        ({"h": "x", "layer": BLOCK}, {"outputs": ["h"]}, "a block replaces 'h'"),
        ({"h": "x", "layer": BLOCK, "y": "scaled"}, {}, "unknown tensor 'scaled'"),
        ({"layer": BLOCK, "y": "x"}, {}, r"unknown tensor 'h'.*\(in layer.0.scaled\)"),
        ({"width": BLOCK, "y": "x"}, {}, "already a dim"),
        ({"i": {"repeat": 1, "ops": {"table": "x"}}, "y": "x"}, {}, "already that of a weight"),
        ({"i": {"repeat": "t", "ops": {"x": "x"}}, "y": "x"}, {}, "must be fixed"),
        ({"i": {"repeat": 4000, "ops": {"j": {"repeat": 4000, "ops": {}}}}, "y": "x"}, {}, "limit of 4096"),
    ],
)
def test_a_wrong_block_names_its_cause(lines, more, cause):
    with pytest.raises(InputError, match=cause):
        spec_of(lines, **more)


def test_a_kernel_hides_a_function_of_its_name():
    sizes = {"output": ["n", 2, 4], "arguments": ["out", "x"], "grid": ["n"], "block": [8]}
    kernel = {"source": "a.cu", "function": "f", "inputs": ["x"], "reference": "x * 2", **sizes}
    spec = spec_of("attention(rope(p))", kernels={"rope": kernel, "attention": kernel})
    np.testing.assert_allclose(run_graph(spec.graph, VALUES)["y"], 4 * P)


def test_ropes_scale_multiplies_the_columns_that_turn():
    plain, scaled = (value_of(f"rope(p, ids, size=2{option})") for option in ("", ", scale=1.5"))
    np.testing.assert_allclose(scaled, plain * [1.5, 1.5, 1, 1])


def test_an_embedding_works_out_its_own_ids_and_shares_a_products_table():
    line = "embedding(where(ids < 3, ids + 1, embedding(clamp(ids - 2, min=0), ids)), table)"
    np.testing.assert_array_equal(value_of(line), TABLE[np.where(IDS < 3, IDS + 1, IDS[(IDS - 2).clip(0)])])
    assert len(lower(spec_of(line)).tasks) == 1
    tied = lower(spec_of("linear(embedding(ids, table), table)", "bf16")).graph
    assert tied.weights[0].layout == "tiled"


@pytest.mark.parametrize(
    "ids", ["ids", "ids[::2] + 1", "where(ids < 3, ids, embedding(clamp(ids - 2, min=0), ids))"]
)
def test_of_a_quantised_table_only_the_rows_taken_are_expanded(ids):
    weights = {"table": {"shape": [10, 32], "quantize": "int8"}}
    spec = spec_of(f"embedding({ids}, table)", "bf16", weights=weights)
    given, lowered = (
        VALUES | {"table": RANDOM.standard_normal((10, 32)).astype(spec.dtype.numpy)},
        lower(spec),
    )
    assert run_graph(lowered.graph, given)["y"].tobytes() == run_graph(spec.graph, given)["y"].tobytes()
    assert all(task.output.shape[0] != 10 for task in lowered.tasks)
    # A launch reads an embedding along its rows, so each that is not inside other ids has that axis.
    read = [node for task in lowered.tasks for node in lookups(task.value) if node.op is ops.EMBEDDING]
    assert all(node.shape[:-1] == node.args[0].shape for node in read)
