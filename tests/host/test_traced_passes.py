"""What the passes recognise, and that 16 bits are safe. Each case is PyTorch's own spelling and result."""

import math

import numpy as np
import pytest

from kimectl import InputError
from kimectl.base.dtypes import DType
from kimectl.build.sources import read_source
from kimectl.importers.traced import masks
from tests.exported_cases import F, as_module, check, imported, nn, randn, torch
from tests.imported_checks import assert_close, launches, ops_of, results

LOWEST = torch.finfo(torch.float32).min


def ops(found):
    return set(ops_of(found.spec)) - {"tensor", "number", "cast", "reshape", "permute"}


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("gelu", lambda x: x * 0.5 * (1 + torch.erf(x / 1.4142135))),
        ("gelu", lambda x: (torch.erf(x * 0.70710678) + 1) * x * 0.5),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
        ("gelu_tanh", lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))),
        ("silu", lambda x: torch.sigmoid(x) * x),
        ("hardswish", lambda x: x * F.relu6(x + 3) / 6),
        ("softmax", lambda x: (e := (x - x.amax(-1, True)).exp()) / e.sum(-1, True)),
        ("rms_norm", lambda x: x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-6)),
        ("rms_norm", lambda x: x / torch.sqrt((x * x).sum(-1, True) / 16 + 1e-6)),
        ("layer_norm", lambda x: (x - x.mean(-1, True)) / torch.sqrt(x.var(-1, False, True) + 1e-5)),
        ("layer_norm", lambda x: (d := x - x.mean(1, True)) * (d.square().mean(1, True) + 1e-5) ** -0.5),
    ],
)
def test_a_spelled_out_function_becomes_one_op(name, spelling):
    assert ops(check(spelling, 3 * randn(2, 5, 16))) - {"transpose", "channels_last"} == {name}


@pytest.mark.parametrize(
    "lookalike",
    [
        lambda x: x * torch.sigmoid(1.702 * x),
        lambda x: x * 0.5 * (1 + torch.erf(x / 1.42)),
        lambda x: x * torch.rsqrt(x.pow(2).sum(-1, True) + 1e-6),
        lambda x: x / (x.pow(2).mean(-1, True).sqrt() + 0.1),
        lambda x: x.exp() / x.exp().sum(0, True).sum(-1, True),
    ],
)
def test_what_only_resembles_one_is_left(lookalike):
    assert not ops(check(lookalike, 3 * randn(2, 5, 16))) & {"silu", "gelu", "rms_norm", "softmax"}


def test_a_norm_takes_its_gain_and_shift_across_casts():
    def norm(x, gamma, beta):
        centred = x.float() - x.float().mean(-1, True)
        return gamma * (centred * torch.rsqrt(centred.pow(2).mean(-1, True) + 1e-5)).half() + beta

    assert ops(check(norm, *(randn(*each).half() for each in ([3, 16], [16], [16])), error=1e-3)) == {
        "layer_norm"
    }


@pytest.mark.parametrize("source", [torch.float16, torch.float32])
def test_squares_do_not_overflow_in_a_norm_that_is_not_recognised(source):
    def norm(x):
        squares = x.float() ** 2
        return (x / (squares.mean(-1, True).sqrt() + 1e-6) + 1e-9 * squares.flip(0)).to(x.dtype)

    x = (300 + randn(4, 16)).to(source)
    assert "rms_norm" not in ops(check(norm, x, dtype="f16", error=1e-3))


def test_raw_scores_do_not_overflow_where_they_are_stored():
    def weights(q, k, mask):
        return torch.softmax((q @ k.mT).flip(-1) / 1e5 + (1 - mask) * LOWEST, -1)

    mask = torch.tensor([[1.0, 1, 0, 1], [0, 0, 0, 0]])[:, None]
    check(weights, 200 + randn(2, 4, 16), 200 + randn(2, 4, 16), mask, dtype="f16", error=1e-3)


def test_a_stream_that_only_rms_norms_read_may_pass_the_largest_f16():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(2))

        def forward(self, x):
            for layer in self.layers:
                x = x + 3e3 * layer(F.rms_norm(x, [16])).relu() * 100
            return F.rms_norm(x, [16])

    check(Stream(), randn(4, 16), dtype="f16", error=2e-3)


def test_one_infinity_tightens_the_clamp_of_a_whole_tensor():
    def guarded(x, w):
        y = x + F.linear(x, w)
        bound = torch.where(y.isinf().any(), 64504.0, 65504.0)
        return y.clamp(-bound, bound)

    x = randn(4, 16).half()
    x[0, :3] = torch.tensor([6e4, -6e4, 32640])
    check(guarded, x, torch.eye(16).half(), error=0)


def test_integers_that_need_all_64_bits_are_refused():
    ids = torch.tensor([5, 2**21])
    check(lambda ids: (ids * 1000003 + 7) % 1000 * ids, ids, error=0)
    with pytest.raises(InputError, match=r"aten.mul: its integers may pass 2\^53"):
        imported(lambda ids: (ids * 1000003 + 7) * 1000003 % 1000, ids)


OVERFLOWS = {
    "sum": lambda a, b: a + b,
    "product": lambda a, b: (a * b).float(),
    "negative": lambda a, b: -a,
    "power": lambda a, b: a**5 + 3 ** (b % 30),
    "hash": lambda a, b: (a * 1000003 + b) % 97,
    "along an axis": lambda a, b: a.abs().cumsum(0, dtype=torch.int32),
    "narrowed": lambda a, b: (a.long() * 1000).int(),
    "matrices": lambda a, b: (a // 4096)[None] @ (b // 4096)[:, None],
    "bytes": lambda a, b: a.byte().sum(0, dtype=torch.uint8) + b.byte().cumsum(0, dtype=torch.uint8),
}


@pytest.mark.parametrize("name", OVERFLOWS)
def test_narrow_integers_wrap_round(name):
    a = torch.tensor([2**31 - 1, -(2**31), 5, -77777, 123456789], dtype=torch.int32)
    check(OVERFLOWS[name], a, a.flip(0), error=0)


LARGE, EDGE = [3, 2**30 + 1, 2**30], [2**53 - 1, 2, 1 - 2**53]
GROWING = {
    "a remainder": (lambda a: a * a % 1000, LARGE),
    "a product as a float": (lambda a: (a * a).float(), LARGE),
    "prod": (lambda a: a.prod(), LARGE),
    "from a float": (lambda a: (a.float() * 2.0**30).long() % 7, LARGE),
    "a fill": (lambda a: a.masked_fill(a > 99, 2**63 - 1), LARGE),
    "a fill as a float": (lambda a: a.masked_fill(a > 99, 2**63 - 1).flip(0).float(), LARGE),
    "sums that are compared": (lambda a: a + 2 > a + 1, EDGE),
    "a sum as a float": (lambda a: (a + a).flip(0).float(), EDGE),
    "a small step": (lambda a: a + 2, EDGE),
    "there and back": (lambda a: (a + 2).flip(0) - 5, EDGE),
    "terms that cancel": (lambda a: a.sum().float(), EDGE),
    "a running sum": (lambda a: a.cumsum(0)[2:] > 1, EDGE),
    "a row by a column": (lambda a: a[None, 1:] @ torch.stack([a[1], -a[2] - 2])[:, None], LARGE),
    "an id that cancels": (lambda a: F.embedding((a * a - (a + 1) * (a - 1)), torch.eye(4)), LARGE),
    "a product that wraps": (lambda a: a * a > 0, [3, 2**32 - 1, 5]),
    "a place": (lambda a: (a * 3).argmax(), [1, 2**52, 2**52 + 1]),
}


@pytest.mark.parametrize("name", GROWING)
def test_an_i64_that_passes_2_to_the_53_in_a_call_is_reported(name):
    growing, values = GROWING[name]
    found = check(growing, torch.tensor([3, -5, 7]), error=0)
    with pytest.raises(InputError, match=r"^an i64 result has reached 2\^53"):
        results(found, {"a": torch.tensor(values)})


@pytest.mark.parametrize(
    "harmless",
    [
        lambda a: (1 - a).float(),
        lambda a: a * 4 + 1 > 0,
        lambda a: a == 2**63 - 1,
        lambda a: (a + a).clamp(-9, 9),
    ],
)
def test_an_i64_needs_no_check_where_its_rounding_changes_nothing(harmless):
    assert "embedding" not in ops(check(harmless, torch.tensor(EDGE), error=0))


@pytest.mark.parametrize("source", [torch.float32, torch.float16])
def test_a_float_is_rounded_as_in_the_source_before_it_becomes_an_integer(source):
    check(lambda x: ((x * 10).long(), (x / 0.01 + 1).int()), (torch.arange(100) / 100).to(source), error=0)


def test_constants_do_not_saturate_as_they_are_folded():
    ids = torch.ones(4, dtype=torch.int32)
    check(
        lambda ids: ids + (torch.arange(4, dtype=torch.int32) * 2**29).cumsum(0, dtype=torch.int32),
        ids,
        error=0,
    )
    with pytest.raises(InputError, match=r"may pass 2\^53"):
        imported(lambda ids: ids * 2 ** torch.arange(58, 62), ids)


def test_positions_from_a_mask_need_no_check():
    table = randn(65, 4)
    mask = torch.tensor([[1, 0, 1], [1, 1, 0]])
    found = check(lambda m: F.embedding(m.cumsum(1) * m, table), mask, then=[mask.repeat(2, 2)])
    assert found.text.count("embedding(") == 1


@pytest.mark.parametrize(
    "scaling",
    [
        lambda x: (p := x * x.flip(0)) / p.abs().amax(-1, True),
        lambda x: (p := x * 1e-10) / p.abs().amax(-1, True),
        lambda x: (p := x.relu().clamp(min=1e-9)).log() + p.flip(0).log(),
        lambda x: (p := (x / 50).softmax(-1)).log() + p.flip(0),
    ],
)
def test_divisors_and_logarithms_keep_their_range_in_f16(scaling):
    check(scaling, (300 * randn(4, 64)).half().float(), dtype="f16", error=2e-3)


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x, y: (e := (x - y.amax(1, True)).exp()) / e.sum(1, True),
        lambda x, y: F.rms_norm(x, [4]).to(torch.float8_e4m3fn).float() * y[0],
        lambda x, y: torch.round(x * 6) / 6 * torch.sigmoid(x),
        lambda x, y: ((x @ x.mT).masked_fill(y > -9, -1e4) + y.round()).softmax(-1) @ x,
        lambda x, y: (x @ x.mT).masked_fill(y > 0, -1e4).masked_fill(y <= 0, -1e9).softmax(-1) @ x,
    ],
    ids=["a shift along another axis", "FP8", "steps", "a bias after a fill", "two fills"],
)
def test_a_near_miss_keeps_its_values(near_miss):
    check(near_miss, randn(4, 4, 4), randn(4, 4, seed=3))


def test_angles_stay_in_f32():
    class Embedding(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("frequencies", 0.77 ** torch.arange(8.0))

        def forward(self, steps):
            angles = steps[:, None].float() * self.frequencies
            return torch.cat([angles.sin(), angles.cos()], -1)

    check(Embedding(), torch.tensor([3, 999, 5001]), dtype="f16", error=1e-3)


def test_a_whole_number_from_a_logarithm_has_the_sources_rounding():
    def ranges(x):
        distances = torch.arange(1, x.shape[0] + 1).float()
        return x + (torch.log(distances / 8) / math.log(128 / 8) * 8).long()

    check(ranges, torch.zeros(2000, dtype=torch.long), dtype="f16", error=0)


def heads(x, count=4):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def attending(scoring):
    def attend(q, k, v, mask):
        scores = scoring(heads(q) @ heads(k).transpose(-1, -2), mask[:, None, None])
        return (scores.softmax(-1) @ heads(v)).transpose(1, 2).flatten(2)

    return attend


def lower(scores, diagonal=0):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).tril(diagonal)


SCORINGS = {
    "unscaled": (lambda s, m: s, "scale=1.0"),
    "scaled": (lambda s, m: s / math.sqrt(8), "4, 8]))"),
    "capped": (lambda s, m: torch.tanh(s * 0.3 / 5) * 5, "softcap=5.0"),
    "causal": (lambda s, m: (s * 0.3).masked_fill(~lower(s), -math.inf), "causal=True"),
    "causal, added": (lambda s, m: s + torch.full(s.shape[-2:], LOWEST).triu(1), "causal=True"),
    "window": (lambda s, m: s.masked_fill(~(lower(s, 1) & ~lower(s, -3)), LOWEST), "window=[2, 1]"),
    "nothing hidden": (lambda s, m: s + (1 - torch.ones_like(m)) * LOWEST, "4, 8]), scale=1.0)"),
    "padding, added": (lambda s, m: s + (1.0 - m.float()) * LOWEST, "mask=reshape("),
    "padding, -10000": (lambda s, m: s + (1.0 - m.float()) * -1e4, "bias="),
    "padding, -1e9": (lambda s, m: s + (1.0 - m.float()) * -1e9, "bias="),
    "padding, filled": (lambda s, m: s.masked_fill(m == 0, LOWEST), "[batch, 1, 1, length]"),
    "padding, filled with -1e9": (lambda s, m: s.masked_fill(m == 0, -1e9), "bias="),
    "padding, twice": (
        lambda s, m: s + (t := 1.0 - m.expand(s.shape)).masked_fill(t.bool(), LOWEST),
        "mask=",
    ),
    "causal padding": (lambda s, m: s + torch.where(lower(s) & m.bool(), 0, LOWEST), "bias="),
    "strictly causal": (lambda s, m: s.masked_fill(~lower(s, -1), LOWEST), "bias="),
}


@pytest.mark.parametrize("name", SCORINGS)
def test_attention_is_one_op_and_a_fully_padded_row_matches(name):
    scoring, spelt = SCORINGS[name]

    def inputs(batch, length):
        mask = (torch.arange(length) >= torch.tensor([[length], [0], [2]])[:batch]).long()
        return *(randn(batch, length, 32, seed=seed) for seed in range(3)), mask

    # The source rounds the scores of a row that it hides with -10000.
    found = check(
        attending(scoring), *inputs(2, 6), then=inputs(3, 9), error=1e-3 if "10000" in name else 2e-6
    )
    assert spelt in found.text and not ops(found) & {"softmax", "matmul"}
    assert "permute(" not in found.text


FILLS = {
    "added": lambda s, m, fill: s + (1.0 - m.float()) * fill,
    "chosen and added": lambda s, m, fill: s + torch.where(m.bool(), 0.0, fill),
    "an added triangle": lambda s, m, fill: s + torch.full(s.shape[-2:], fill).triu(1),
    "filled": lambda s, m, fill: s.masked_fill(m == 0, fill),
    "filled, then scaled": lambda s, m, fill: s.masked_fill(m == 0, fill) / 2,
    "filled, then causal": lambda s, m, fill: s.masked_fill(m == 0, fill).masked_fill(~lower(s), -math.inf),
    "a filled triangle": lambda s, m, fill: s.masked_fill(~lower(s), fill),
}


@pytest.mark.parametrize("fill", [-1e4, -1e9, -1e30])
@pytest.mark.parametrize("name", FILLS)
def test_a_key_with_a_fill_wins_over_scores_that_are_lower_still(name, fill):
    q, k = torch.ones(2, 6, 32), torch.zeros(2, 6, 32)
    k[:, :4], mask = fill, (torch.arange(6) < torch.tensor([[4], [0]])).long()
    attend = attending(lambda s, m: FILLS[name](s, m, fill))
    found = check(attend, q, k, randn(2, 6, 32), mask)
    assert ("attention" in ops(found)) is (name != "a filled triangle")


def test_a_given_bias_may_lower_the_visible_keys_as_far_as_a_triangle_does():
    attend = attending(lambda s, m: s + torch.full(s.shape[-2:], LOWEST).triu(1) + m)
    mask = torch.tensor([[LOWEST, LOWEST, 0, 0, 0, 0]])
    check(attend, *(randn(1, 6, 32, seed=seed) for seed in range(3)), mask)


def test_a_factor_may_make_the_lowest_fill_a_small_one():
    mask = torch.tensor([[0, 1e-38, 2e-38, 0, 0, 1]])
    check(attending(lambda s, m: s + m * LOWEST), *(randn(1, 6, 32, seed=seed) for seed in range(3)), mask)


LEVELS = {
    "lowest": lambda s, m: s + (1.0 - m.float()) * LOWEST,
    "-10000": lambda s, m: s + (1.0 - m.float()) * -1e4,
    "inverted first": lambda s, m: s + (1 - m).float() * -1e30,
    "with a bias": lambda s, m: s + (torch.arange(144.0).sin().view(4, 6, 6) + (1.0 - m.float()) * LOWEST),
    "two masks": lambda s, m: s + (m == 0).float() * -1e4 + (m.flip(-1) != 1).float() * -1e4,
    "a constant": lambda s, m: s + (1 - (lower(s).long() + torch.eye(6).long()).float()) * -1e4,
}


@pytest.mark.parametrize("name", LEVELS)
@pytest.mark.parametrize("step", [1, 0.25])
def test_a_mask_may_hold_more_than_0_and_1(name, step, monkeypatch):
    monkeypatch.setattr(masks, "_LARGEST_BIAS", 0)
    mask = torch.tensor([[1, 1, 0, 2, 2, 1], [0] * 6, [1, 1, 1, 0, 0, 0], [2, 2, 2, 2, 0, 2]]) * step
    found = check(
        attending(LEVELS[name]), *(randn(4, 6, 32, seed=seed) for seed in range(3)), mask, error=2e-3
    )
    assert "attention" in ops(found)


def test_a_constant_is_not_judged_by_sizes_that_miss_its_change():
    def attend(x):
        places = torch.arange(x.shape[1])
        return (x @ x.mT).masked_fill(~lower(x @ x.mT) & (places * 0 + x.shape[1] != 21), -math.inf).softmax(
            -1
        ) @ x

    check(attend, randn(2, 9, 8), then=[randn(1, 21, 8)], error=1e-5)
    for is_early in (lambda places: places.float() < 1e4, lambda places: places // 100 < 100):
        module = as_module(lambda x: x * is_early(torch.arange(x.shape[0])), 1)  # noqa: B023
        program = torch.export.export(module, (randn(5),), dynamic_shapes=[{0: torch.export.Dim("n")}])
        found = read_source(program, pytest.fail, dims={"n": [20000]}).imported
        assert_close(results(found, {"x": randn(12000)})["output"], module(randn(12000)))


def test_rope_whose_frequencies_follow_the_length_keeps_them():
    def turned(x, positions):
        places = torch.arange(x.shape[1])
        angles = positions[..., None] * (0.5 ** torch.arange(4.0) * torch.where(places.max() > 30, 0.5, 1.0))
        angles = torch.cat([angles, angles], -1)
        return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()

    long = randn(1, 40, 8), torch.arange(40)[None]
    check(turned, randn(2, 5, 8), torch.arange(10).view(2, 5), then=long)


def test_a_row_with_no_key_gives_zeros_in_scaled_dot_product_attention():
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask & lower(q @ q.mT), enable_gqa=True)

    mask = torch.tensor([[True] * 5, [False, False, True, True, True]])[:, None, None]
    found = check(attend, randn(2, 4, 5, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8, seed=1), mask)
    assert "mask=mask, causal=True" in found.text and "expand" not in found.text


def test_causal_attention_with_more_keys_is_aligned_as_in_torch():
    check(
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True), randn(2, 3, 8), randn(2, 5, 8)
    )


def test_attention_that_no_kernel_takes_stays_products():
    found = check(F.scaled_dot_product_attention, randn(2, 3, 8), randn(2, 5, 8), randn(2, 5, 4))
    assert ops(found) >= {"softmax", "matmul"}


def turned(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-second, first], -1) * torch.cat([sin, sin], -1)


def turned_by_pairs(x, cos, sin):
    first, second = x[..., ::2], x[..., 1::2]
    return torch.stack([first * cos - second * sin, second * cos + first * sin], -1).flatten(-2)


def turned_in_part(x, cos, sin):
    return torch.cat([turned(x[..., :4], cos[..., :2], sin[..., :2]), x[..., 4:]], -1)


@pytest.mark.parametrize("turn", [turned, turned_by_pairs, turned_in_part])
@pytest.mark.parametrize("kind", ["computed", "table", "squared"])
def test_rope_is_recognised_by_the_values_of_its_tables(turn, kind):
    frequencies = torch.tensor([1.0, 0.3, 0.02, 0.001])
    table = torch.arange(50.0)[:, None] ** (1 + (kind == "squared")) * frequencies
    cosines, sines = table.cos(), table.sin()

    def rotate(x, positions):
        if kind == "computed":
            angles = positions[:, None, :, None] * frequencies
            return turn(x, angles.cos(), angles.sin())
        return turn(x, F.embedding(positions, cosines)[:, None], F.embedding(positions, sines)[:, None])

    found = check(rotate, randn(2, 3, 5, 8), torch.tensor([[0, 1, 2, 3, 4], [49, 7, 7, 0, 30]]), error=1e-5)
    assert (ops(found) - {"transpose"} == {"rope"}) is (kind != "squared")
    assert turn is not turned or "neg" not in ops(found)


def test_permutations_cancel_through_an_image_network():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.up = nn.Conv2d(8, 8, 3), nn.ConvTranspose2d(16, 8, 2, 2)
            self.norm, self.slope = nn.BatchNorm2d(8), nn.PReLU(8)

        def forward(self, x):
            x = self.slope(self.norm(self.stem(x)))
            x = torch.cat([F.max_pool2d(x, 2), F.avg_pool2d(F.pad(x, (1, 0, 0, 1), mode="reflect"), 2)], 1)
            x = self.up(x * x.mean((2, 3), True).sigmoid())
            return F.interpolate(x, scale_factor=2.0, mode="bilinear").softmax(1)[:, :4]

    found = check(Network(), randn(2, 8, 10, 10))
    assert "layout: nchw" in found.text and found.text.count("permute(") == 1
    assert "batch_norm" not in {node.op.name for task in launches(found.spec) for node in task.value.walk()}


def test_multihead_attention_needs_no_copy():
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    assert all(task.op for task in launches(check(layer, randn(2, 5, 32), then=[randn(3, 7, 32)]).spec))


def test_dtype_converts_matrices_inputs_and_outputs_but_keeps_small_vectors():
    layer = nn.Linear(16, 16)
    layer.bias.data.fill_(1e-9)
    found = imported(layer, randn(2, 16), dtype=torch.bfloat16)
    assert {each.dtype for each in (*found.spec.inputs, *found.spec.outputs)} == {DType.BF16}
    assert {each.name: each.dtype for each in found.spec.weights} == {"weight": DType.BF16, "bias": DType.F32}
    assert_close(results(found, {"input": np.zeros((2, 16))})["output"], np.full((2, 16), 1e-9), 1e-2)
