"""Products of quantised weights: decoded in registers on Hopper, and expanded for every other reader."""

import numpy as np
import pytest

import kimectl
from kimectl.checkpoints.loading import host_values
from kimectl.families.table import Choice
from kimectl.passes.pipeline import lower
from kimectl.planner.assemble import assemble_plan
from kimectl.planner.selection import Selection
from kimectl.spec.load import load_spec
from kimectl.tensorio.values import whole
from kimectl.verify.once import with_random_weights
from tests.gpu.checks import assert_every_kind_is_right, assert_right
from tests.gpu.test_products import GATED, PLAIN, RESIDUAL, product
from tests.host.quantized_samples import embedding_spec

KINDS = [
    ("int4", "bf16", 128, 384),
    ("int4", "f16", 96, 288),
    ("uint4", "bf16", 128, 384),
    ("uint4", "f16", 32, 160),
    ("uint8", "bf16", 64, 320),
    ("uint8", "f16", 256, 256),
    ("fp4", "bf16", 32, 160),
    ("fp4", "f16", 64, 192),
    ("int8", "bf16", 416, 416),
    ("int8", "f16", 64, 320),
    ("fp8", "bf16", 256, 512),
    ("fp8", "f16", 32, 32),
]


def quantized(line, buckets, n, k, scheme, group, **more):
    spec = product(line, buckets, n, k, **more)
    spec["weights"] |= {name: {"shape": [n, k], "quantize": scheme, "group": group} for name in "wv"}
    return spec


@pytest.mark.parametrize(("scheme", "dtype", "group", "k"), KINDS)
def test_decoded_and_expanded_values_are_exactly_the_hosts(compile_spec, scheme, dtype, group, k):
    plan = with_random_weights(
        compile_spec(
            dtype=dtype,
            inputs={"x": [k, k], "r": [203, k]},
            weights={"w": {"shape": [203, k], "quantize": scheme, "group": group}},
            ops={"decoded": "linear(x, w)", "expanded": "w + r"},
            outputs=["decoded", "expanded"],
        )
    )
    assert any(step.choice.startswith("decode") for step in plan.programs[0].buckets[0].steps)
    values = whole(plan.weights[0], plan.values["w"])
    with kimectl.load(plan) as loaded:
        outputs = loaded(x=np.eye(k).astype(values.dtype), r=np.zeros_like(values))
    for name, found in (("expanded", outputs["expanded"]), ("decoded", outputs["decoded"].T)):
        np.testing.assert_array_equal(found.astype(np.float32), values.astype(np.float32), name)


@pytest.mark.parametrize(
    ("line", "scheme", "dtype", "group", "m", "n", "k"),
    [
        (RESIDUAL, "int4", "bf16", 128, 13, 328, 4096),
        (GATED, "fp4", "f16", 32, 60, 203, 2208),
        (RESIDUAL, "int8", "f16", 1344, 250, 520, 1344),
        (GATED, "fp8", "bf16", 64, 700, 712, 320),
        (PLAIN, "int4", "bf16", 128, 2100, 4104, 512),
    ],
)
def test_every_kind_of_configuration_is_right(write_spec, gpu, line, scheme, dtype, group, m, n, k):
    assert_every_kind_is_right(write_spec(**quantized(line, [m], n, k, scheme, group, dtype=dtype)), gpu, m)


@pytest.mark.parametrize(("n", "k"), [(1, 32), (127, 96), (50257, 128), (64, 14336)])
def test_any_size_is_right(compile_spec, n, k):
    plan = compile_spec(**quantized(RESIDUAL, [1, 16, 300], n, k, "int4", 32))
    assert_right(plan, *({"m": m} for m in (0, 1, 9, 16, 17, 300)))


def test_a_pair_of_different_kinds_is_right(compile_spec):
    spec = quantized(GATED, [20], 72, 256, "int4", 128)
    spec["weights"]["v"]["quantize"] = "int8"
    assert_right(compile_spec(**spec), {"m": 20})


@pytest.mark.parametrize(("shortcut", "depth"), [(0, 2), (1, 1), (1, 2)])
def test_int4_is_exact_on_both_sides_of_the_shortcuts_limit(write_spec, gpu, shortcut, depth):
    spec = load_spec(write_spec(**quantized(PLAIN, [16], 256, 512, "int4", 128)))
    selection = Selection(spec, lower(spec), gpu.target)
    (site,) = selection.sites
    settings = {"tile_m": 16, "split": 2, "resident": 1, "shortcut": shortcut, "depth": depth}
    choice = Choice("decode", {**selection.ranked(site)[0].settings, **settings})
    selection.choose(site, choice, *selection.build([(site, choice)]))

    # A warp decodes 16 rows of a group. Here the groups' scales are tiny, large, near 1/32, and mixed.
    random = np.random.default_rng(0)
    largest = np.tile([2.0**-100, 300, 7 * 255 / 256 / 32, 7 / 32], (256, 1))
    largest[128::5, 0] = 1
    given = random.uniform(-1, 1, (256, 4, 128))
    given[..., 0] = 1
    weight = next(each for each in spec.weights if each.name == "w")
    given = (given * largest[..., None]).reshape(256, 512).astype(weight.dtype.numpy)
    values = {each.name: host_values(each, np.zeros(each.shape, given.dtype)) for each in spec.weights}
    values["w"] = host_values(weight, given)
    others = {"r": np.zeros((16, 256), given.dtype), "scale": np.zeros((16, 1), np.float32)}
    with kimectl.load(assemble_plan(spec, [selection], values)) as loaded:
        found = [loaded(x=x, **others) for x in np.eye(512).astype(given.dtype).reshape(-1, 16, 512)]
    expected = whole(weight, values["w"]).astype(np.float32)
    np.testing.assert_array_equal(np.concatenate(found).T.astype(np.float32), expected)


@pytest.mark.parametrize(
    ("ids", "scheme", "id_type"), [("ids", "int8", "i64"), ("clamp(ids[1:], min=0, max=299)", "uint4", "i32")]
)
def test_an_embedding_takes_rows_of_a_quantised_table(compile_spec, ids, scheme, id_type):
    assert_right(compile_spec(**embedding_spec(ids, scheme=scheme, id_type=id_type)))


def test_an_id_outside_a_quantised_table_is_reported(compile_spec):
    plan = with_random_weights(compile_spec(**embedding_spec()))
    with kimectl.load(plan) as loaded, pytest.raises(kimectl.InputError, match="300"):
        loaded(ids=np.full(37, 300))
