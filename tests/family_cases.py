"""Tiny specs with ragged edges, among which every family has work."""

from kimectl.base.files import PLANS
from kimectl.families.table import FAMILIES, Choice
from kimectl.passes.pipeline import lower
from kimectl.planner.selection import Selection
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from tests.decoding_specs import CACHED, FEW_ROWS, cached_spec, few_rows
from tests.documents import typed
from tests.folded_norms import RESIDUAL, spec_of
from tests.lossless_cases import few_lossless_rows, lossless
from tests.state_cases import cached, mixture, sampler


def case(lines, inputs, weights=None, m=70, **keys):
    ops = {f"y{index}": line for index, line in enumerate(lines)}
    document = {"dtype": "bf16", "dims": {"m": [m]}, "inputs": inputs, "weights": weights, "ops": ops}
    return check_spec(document | {"outputs": list(ops), **keys}, "case")


def cases():
    """Groups of specs. Each group is checked in a process of its own."""
    x, image = {"x": ["m", 200]}, {"x": ["m", 9, 7, 24]}
    ends, dy = {"e": typed("i32", 3)}, {"dy": ["m", 5, 4, 40]}
    return {
        "products": [
            case(["gelu(linear(x, w) + b)"], x, {"w": [139, 200], "b": [139]}, m=300),
            case(
                ["silu(linear(x, u)) * linear(x, v)"],
                {"x": ["m", 2049]},
                {"u": [72, 2049], "v": [72, 2049]},
                m=5,
            ),
        ],
        "layouts": [
            case(["(a.T @ b + 2 * c).T"], {"a": [3, 72, "m"], "b": [3, 72, 40], "c": ["m", 40]}),
            case(["grouped_linear(x, w, e)"], x | ends, {"w": [3, 72, 200]}),
            case(["grouped_linear(x, [u, v, u], e)"], x | ends, {"u": [72, 200], "v": [24, 40]}),
        ],
        "bytes": [
            case(
                ["scaled_linear(x, w, r, c)"],
                {"x": typed("e4m3", "m", 256), "r": typed("f32", "m", 2)},
                {"w": typed("e4m3", 136, 256), "c": typed("f32", 2, 2)},
            ),
            case(["cast(linear(x, w), i32)"], {"x": typed("u8", "m", 77)}, {"w": typed("i8", 21, 77)}),
            case(
                ["linear(x, w)", "w + 1"],
                {"x": ["m", 384]},
                {"w": typed("bf16", 72, 384, quantize="int4")},
                m=5,
            ),
            case(["linear(x, w)"], {"x": ["m", 96]}, {"w": typed("bf16", 77, 96, quantize="int8")}, m=300),
        ],
        "f32": [case(["linear(x, w) + 1"], {"x": ["m", 77]}, {"w": [21, 77]}, dtype="f32")],
        "convolutions": [
            case(
                ["conv2d(x, w, 2, 1)", "conv2d_dgrad(dy, w, 2, 1)", "conv2d_wgrad(x, dy, 2, 1, size=3)"],
                image | dy,
                {"w": [40, 24, 3, 3]},
                m=4,
            ),
        ],
        "grouped convolutions": [
            case(
                ["conv2d(x, w, 2, 1, groups=3) + dy", "conv2d_dgrad(dy, w, 2, 1, groups=3) + x"],
                {"x": ["m", 9, 7, 72], "dy": ["m", 5, 4, 120]},
                {"w": [120, 24, 3, 3]},
                m=4,
            ),
            case(["conv1d(x, w, groups=4) + b"], {"x": ["m", 37, 128]}, {"w": [96, 32, 3], "b": [96]}, m=4),
            # Only the portable family takes this one.
            case(["conv3d(x, w, groups=2)"], {"x": ["m", 3, 4, 5, 48]}, {"w": [80, 24, 2, 2, 2]}, m=4),
        ],
        "images": [
            case(
                ["conv2d(x, w, 2, 3)"],
                {"x": typed("bf16", "m", 3, 19, 17, layout="nchw")},
                {"w": [24, 3, 7, 7]},
                m=4,
            ),
            case(
                ["conv2d(x, w, padding=1, groups=24)", "max_pool2d(x, 3, 2, 1)", "mean(x, [1, 2])"],
                image,
                {"w": [24, 1, 3, 3]},
                m=4,
            ),
            case(["conv2d(x, w, padding=1, groups=12)"], image, {"w": [24, 2, 3, 3]}, m=4),
        ],
        "rows": [
            case(["layer_norm(x, g, g)", "x.T * 2", "tanh(x) + g", "sum(x)"], {"x": ["m", 77]}, {"g": [77]}),
            case(["softmax(x, 1)"], {"x": [3, "m", 21]}),
            case(["softmax(x)"], {"x": [3, "m"]}, m=40001),
            load_spec(PLANS / "custom-rms-norm.yaml", {"tokens": [16]}),
        ],
        "attention": [
            case(["attention(q, k, k, ends=e, window=9)"], {"q": ["m", 4, 40], "k": ["m", 2, 40]} | ends),
            case(
                ["attention(q, q, q, causal=True, bias=b, mask=b > 0)"],
                {"q": [2, "m", 2, 64], "b": [2, "m", "m"]},
            ),
        ],
        "decoding": [
            check_spec(document, "case")
            for document in (
                cached(size=21, page_size=5, width=60, dims={"tokens": [70], "sequences": [3], "pages": 200}),
                sampler(40_001, rows=[5]),
                mixture(hidden=72),
            )
        ],
        "few tokens": [
            few_rows(*FEW_ROWS["siblings"]),
            cached_spec(*CACHED["partly turned"], tokens=[5]),
            cached_spec(*CACHED["normed, in groups of 7"], tokens=[70]),
        ],
        "lossless": [
            case(["linear(x, w)", "w + 1"], {"x": ["m", 200]}, {"w": lossless(77, 200)}, m=21),
            few_lossless_rows("siblings"),
        ],
        "folded norms": [spec_of(RESIDUAL, 1500, 384, "f16")],
        "library": [case(["x @ w"], x | {"w": [200, 72]}, cublaslt=True)],
    }


def offered(selection, site):
    """A choice of each family that can do a site's work, even where a better one hides it."""
    choices = [*selection.ranked(site), *selection.library_choices(site)]
    if not site.task.fused and not any(stored.quantization for stored in site.task.operands):
        for name, family in FAMILIES.items():
            candidates = (
                [] if name == "cublaslt" else family.candidates(site.task, site.dims, selection.target)
            )
            choices += [
                Choice(name, settings) for _, settings in sorted(candidates, key=lambda each: each[0])[:1]
            ]
    return {choice.family: choice for choice in reversed(choices)}.values()


def assignments(target):
    """(group, selection, site, choice) for each family, at the first site that it can do."""
    found = {}
    for group, specs in cases().items():
        for selection in (Selection(spec, lower(spec, target), target) for spec in specs):
            for site in selection.sites:
                for choice in offered(selection, site):
                    found.setdefault(choice.family, (group, selection, site, choice))
    return found
