"""The table of ATen ops against PyTorch, both as exported and after its decompositions."""

import warnings

import pytest

from kimectl.importers.traced.writer import write_spec
from tests.exported_cases import F, check, exported, randn, torch
from tests.imported_checks import assert_close, launches, results

read_program = pytest.importorskip("kimectl.importers.exported.program").read_program

UNARY = "abs neg sigmoid tanh exp erf sin cos tan atan sinh asinh expm1 floor ceil round trunc sign frac"
POSITIVE = "log log2 log10 log1p sqrt rsqrt reciprocal exp2"
ACTIVATIONS = (
    "relu relu6 silu gelu mish hardswish hardsigmoid hardtanh elu selu celu softplus logsigmoid glu softsign"
)
BINARY = (
    "add sub mul div maximum minimum remainder fmod floor_divide lt le gt ge eq ne logical_and logical_xor"
)


def elementwise(x, y):
    return [
        *(getattr(torch, name)(x) for name in UNARY.split()),
        *(getattr(torch, name)(x.abs() + 0.1) for name in POSITIVE.split()),
        *(getattr(F, name)(x) for name in ACTIVATIONS.split()),
        *(getattr(torch, name)(x, y) for name in BINARY.split()),
        *(F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), F.threshold(x, 0.5, 2), F.prelu(x, y[:1])),
        *(2 - x, 2**x, x.abs() ** y, torch.add(x, y, alpha=3), torch.lerp(x, y, 0.3), torch.addcmul(x, x, y)),
        *(
            x.clamp(-1, 0.5),
            x.clamp(min=y),
            x.clamp(1, -1),
            torch.where(x > 0, x, 2),
            x.masked_fill(y < 0, 7),
        ),
        *(torch.nan_to_num(x.log(), 3), x.log().isfinite(), x.half(), x.double(), x.bool(), x.int()),
    ]


def integers(x, y):
    a, b = (x * 3).long(), (y.abs() * 2).long() + 1
    small = a.abs().to(torch.uint8)
    return [
        *(a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a.fmod(b), a / b, a**2, a * 0.5, -a.int()),
        *(small * 100, small - 7, small > 300, (a > 0) + (b > 1), ~(a > 0) ^ (b > 1), (a > 0).sum(1)),
        *(a.cumsum(1), a.amax(0), a @ a.mT, F.one_hot(a.abs() % 3, 3), a.clamp(0, 2), torch.diff(a, dim=1)),
    ]


def reductions(x, y):
    return [
        *(x.sum(), x.sum((0, 2)), x.mean(1, True), x.prod(-1), x.amin((1, 2)), x.logsumexp(1), x.max()),
        *(*x.max(1), x.argmin(), x.argmax(0, True), (x > 2).any(1), (x > -2).all(), x.cumsum(0)),
        *(x.var(1), x.std((0, 1), correction=0), *torch.var_mean(x, 2), x.norm(dim=1), x.norm(1, -1)),
        *(x.softmax(0), x.log_softmax(-1), F.normalize(x, dim=1), F.layer_norm(x, x.shape[-1:], y, y)),
        *(F.rms_norm(x, x.shape[-1:]), F.cosine_similarity(x, x + 1, -1)),
    ]


def products(x, y):
    square = y[:, None] * y.flip(0)
    return [
        *(
            x @ y,
            y @ square,
            x @ square,
            x @ x.mT,
            F.linear(x, square, y),
            torch.addmm(y, x[0], square, beta=2),
        ),
        *(
            torch.baddbmm(x[..., :1], x, x.mT, alpha=0.5),
            torch.outer(y, y),
            torch.einsum("bik,bjk->bji", x, x),
        ),
        *(torch.einsum("...k,kj,j", x, square, y), torch.einsum("bik,cjk->bc", x, x)),
        *(torch.einsum("kk,bik->bi", square, x), torch.einsum("kk", square)),
    ]


def moves(x, y):
    ids = (y.abs() * 2).long() % 3
    return [
        *(x[1], x[:, -2:], x[..., 1:100:2], x[:, None, 1:], x.permute(2, 0, 1), x.movedim(0, -1), x.flip(1)),
        *(*x.split([1, 5], -1), *x.chunk(4, -1), x.flatten(0, 1), x.unflatten(-1, (2, 3)), x.roll(2, -1)),
        *(
            torch.stack([x, -x], 2),
            torch.cat([x, x[:, :1].long()], 1),
            x.repeat(2, 1, 2),
            x.tril(1),
            x.triu(),
        ),
        *(x.repeat_interleave(2, -1), x[..., ids - 1], x.index_select(2, ids), x[ids % 2, ids - 1]),
        *(x[ids % 2, :, ids], x.gather(2, x.abs().long() % 6), F.embedding(ids, x[0]), x.unfold(2, 3, 2)),
        *(x.new_ones(x.shape[1], 2), torch.full_like(x, 3), torch.arange(2, x.shape[1] + 5, 1) * 0.5),
        *(torch.eye(3), torch.linspace(0, 1, 7), F.pad(x, (2, -1, 0, 1), value=3), x / x.shape[1] ** 0.5),
    ]


@pytest.mark.parametrize("ops", [elementwise, integers, reductions, products, moves])
def test_ops_match_torch(ops):
    assert launches(check(ops, 2 * randn(2, 4, 6), randn(6, seed=1), error=1e-5).spec)


@pytest.mark.parametrize("ops", [reductions, products, moves])
def test_ops_match_torch_at_other_sizes(ops):
    y = randn(6, seed=1)
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    module = type("Ops", (torch.nn.Module,), {"forward": lambda self, x, y: ops(x, y)})()
    program = torch.export.export(module, (randn(3, 5, 6), y), dynamic_shapes=[axes, None])
    found = write_spec(read_program(program, {"batch": [4], "length": [9]}))
    x = randn(4, 7, 6)
    for (name, got), wanted in zip(results(found, {"x": x, "y": y}).items(), ops(x, y), strict=True):
        assert_close(got, wanted, 1e-5, name)


def on_images(x, w, v):
    return [
        *(F.conv2d(x, w, v, 2, 1), F.conv2d(x, w[..., :2, :2], padding="same", dilation=(1, 3))),
        *(F.conv2d(x[0], w[:, :2], groups=2), F.conv1d(x[:, :, 0], w[:, :, 0], stride=2)),
        *(F.conv3d(x[:, :, None], w[:, :, None]), F.conv_transpose2d(x, w, v, 2, 1, 1)),
        *(F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
        *(F.max_pool1d(x[0], 2), F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, (1, 3))),
        *(F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        *(F.interpolate(x, (3, 9), mode="bilinear", align_corners=True), F.interpolate(x, 5, mode="area")),
        *(F.pad(x, (1, 2, 2, 0), mode=mode) for mode in ("reflect", "replicate", "circular")),
        *(F.group_norm(x, 2, v, v), F.instance_norm(x), F.batch_norm(x, v, v.abs(), v, v)),
        *(F.batch_norm(x, None, None, v, training=True), F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)),
        F.channel_shuffle(x, 2),
    ]


IMAGES = randn(2, 4, 8, 6), randn(4, 4, 3, 3), randn(4)


def test_ops_on_images_match_torch():
    assert launches(check(on_images, *IMAGES, error=1e-5).spec)


def test_the_core_ops_that_torch_decomposes_into_match_too():
    def mixed(x, w, v):
        rows = F.layer_norm(x, [6]).flatten(2)
        attended = F.scaled_dot_product_attention(*[rows[:, None]] * 3, is_causal=True)
        return [*on_images(x, w, v)[:11], F.group_norm(x, 2), F.linear(rows.mT, w[..., 0, 0], v), attended]

    with warnings.catch_warnings(action="ignore"):
        found = write_spec(read_program(exported(mixed, *IMAGES).run_decompositions()))
    assert "causal=True" in found.text
    for got, wanted in zip(
        results(found, dict(zip("xwv", IMAGES, strict=True))).values(), mixed(*IMAGES), strict=True
    ):
        assert_close(got, wanted, 1e-5)


def test_writes_in_place_reach_every_view():
    def written(x):
        y = x.clone().relu_().add_(1)
        row, before = y[0], y * 2
        y[:, 1:5:2] = x[:, :2]
        y[1] *= 3
        y[y > 4] = 0.5
        return y, row, before

    check(written, randn(3, 6))


def test_both_sides_of_a_condition_and_regions_without_gradients_run():
    def choosing(x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            x = x + 1
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    found = check(choosing, randn(4).abs())
    assert_close(results(found, {"x": torch.full([4], -3.0)})["output"], torch.full([4], -2.0).cos())
