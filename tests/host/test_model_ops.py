"""The ops of imported models: their references against PyTorch, their passes, and their errors."""

import itertools
import re

import numpy as np
import pytest

from kimectl.base.errors import InputError
from kimectl.ir.evaluation import run_graph
from kimectl.passes.pipeline import lower
from kimectl.spec.check import check_spec
from kimectl.spec.load import spec_from_dict
from tests.documents import typed
from tests.host.test_passes import check_passes
from tests.model_op_cases import EXTREMES, GROUPS, SPECIAL, extremes, sample, special_values
from tests.random_model_ops import random_model_spec


def spec_of(line, dtype="bf16", **keys):
    inputs = {
        "x": ["m", 6, 8],
        "image": ["m", 6, 5, 8],
        "ids": typed("i32", 4),
        "mask": typed("bool", "m", 6),
    }
    document = {"dtype": dtype, "dims": {"m": [4]}, "inputs": inputs, "weights": {"w": [8, 4, 3, 3]}}
    return spec_from_dict(document | {"ops": {"y": line}, **keys})


def assert_like_torch(group, arrays):
    torch = pytest.importorskip("torch")
    from kimectl.bench.peers.torch_model import prepared, torch_model

    spec, tensors = group.spec("f64"), {name: torch.tensor(array) for name, array in arrays.items()}
    ours = run_graph(spec.graph, arrays)
    peer = torch_model(spec, False, False)(prepared(spec, tensors))
    names = {"torch": torch, "F": torch.nn.functional, **tensors}
    for (line, written), (name, result) in zip(group.lines.items(), ours.items(), strict=True):
        wanted = eval(written, names).numpy()
        assert result.shape == wanted.shape == peer[name].shape, line
        np.testing.assert_allclose(result, wanted, rtol=1e-9, atol=1e-12, err_msg=line)
        known = ~np.isnan(result)
        np.testing.assert_allclose(
            peer[name].numpy()[known], result[known], 1e-6, 1e-9, err_msg=f"peer: {line}"
        )


@pytest.mark.parametrize(("group", "values"), [(EXTREMES, extremes), (SPECIAL, special_values)])
def test_awkward_values_agree_with_torch(group, values):
    assert_like_torch(group, {name: array.astype(np.float64) for name, array in values().items()})


@pytest.mark.parametrize("seed", range(60))
def test_the_passes_keep_the_values_of_random_lines(seed):
    document, sizes = random_model_spec(seed)
    check_passes(check_spec(document, "random"), sizes)


@pytest.mark.parametrize("name", GROUPS)
def test_a_group_agrees_with_torch(name):
    group = GROUPS[name]
    assert_like_torch(group, sample(group.spec("f64"), group.sizes[0]))


@pytest.mark.parametrize("name", GROUPS)
def test_the_passes_keep_a_groups_values(name):
    for dtype in GROUPS[name].dtypes:
        check_passes(GROUPS[name].spec(dtype), GROUPS[name].sizes[0])


@pytest.mark.parametrize(
    ("line", "dtype"),
    [
        *((line, "i32") for line in ("ids // 2", "ids % 3", "ids ** 2", "2 ** ids", "maximum(ids, 0)")),
        *((line, "bf16") for line in ("ids ** -1", "pow(ids, -2)", "ids ** 0.5", "ids // 2.0", "floor(x)")),
        *(
            (line, "i32")
            for line in ("cumsum(mask)", "cumsum(ids)", "amin(ids)", "prod(ids, 0)", "arange(2, 9)")
        ),
        *((line, "i32") for line in ("pad(ids, [[1, 1]])", "flip(ids, 0)", "expand(0, [m, 2])")),
        *((line, "i64") for line in ("argmin(x * 0.5)", "argmax(x, axis=0, keepdims=True)")),
        *((line, "bf16") for line in ("mean(ids)", "expand(0.0, [m])", "gather(x, cast(x, i32), 1)")),
        *((line, "bool") for line in ("isnan(x)", "mask ^ ~mask", "any(x, [1, 2], True)", "flip(mask, 1)")),
    ],
)
def test_a_line_has_the_dtype_of_its_values(line, dtype):
    assert str(spec_of(line).outputs[0].dtype) == dtype


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x ^ mask", "`x` must be bool"),
        ("x * (1 // 0)", "`1 // 0` is not a finite number"),
        ("x * pow(-1, 0.5)", "is not a finite number"),
        ("softplus(x, beta=0)", "beta is 0, but it cannot be 0"),
        ("elu(x, alpha=x)", "alpha must be a number"),
        ("sum(x, 3)", "x [m, 6, 8] has no axis 3"),
        ("amin(x, [1, -2])", "axis [1, -2] must list one axis or more, each once"),
        ("argmax(x, [0, 1])", "argmax takes one axis"),
        ("softmax(x, [0, 1])", "softmax takes one axis"),
        ("arange(0, 4, 0)", "other than 0"),
        ("arange(4, 2)", "an axis would have size -2"),
        ("arange(0, 4, size=4)", "write arange(size), or"),
        ("arange(3000000000, 3000000002)", "does not fit in an i32"),
        ("gather(x, ids, 0)", "must have the same number of axes"),
        ("gather(x[:, :2, 0], cast(mask, i32), 0)", "fit axis 1"),
        ("index_select(x, x, 1)", "ids must be integers"),
        ("expand(x, [m, 12, 8])", "only an axis of 1 grows"),
        ("expand(x, [8])", "must list a size for each axis"),
        ("pad(x, [1, 1, 2])", "[before, after] for each of the 3 axes"),
        ("pad(ids, [[1, 1]], value=0.5)", "is i32, which cannot hold the value 0.5"),
        ("pad(ids, [[1, 1]], 'edge', 1)", "a value is for the mode constant"),
        ("pad(ids, [[1, 1]], 'mirror')", "mode must be constant or reflect or edge or wrap"),
        ("pad(ids, [[-3, -1]])", "an axis would have size 0"),
        ("avg_pool2d(x, 2)", "x must be [N, H, W, C]"),
        ("avg_pool2d(image, 2, padding=2)", "more than half of the kernel"),
        ("max_pool2d(image, 3, dilation=3)", "the output is empty"),
        ("max_pool2d(image, 2, ceil_mode=2)", "ceil_mode must be false or true"),
        ("adaptive_avg_pool2d(image, [2, 0])", "size 0 is outside the range"),
        ("interpolate(mask, 4)", "with 1 to 3 spatial axes"),
        ("interpolate(image, [4, 4, 4])", "must be one number, or a list of 2"),
        ("interpolate(image, 4, 'area')", "mode must be nearest or"),
        ("interpolate(image, 4, align_corners=True)", "align_corners is for the modes linear and cubic"),
        ("interpolate(image, 4, scale=[2, 0])", "scale must be one positive number"),
        ("group_norm(image, 3)", "groups=3 does not divide the 8 channels"),
        ("group_norm(image, 2, ids)", "ids [4] must be [8]"),
        ("instance_norm(permute(x, [1, 0, 2]))", "with only N bucketed"),
        ("conv_transpose2d(image[..., :4], w)", "w must be [4, K / groups, R, S]"),
        (
            "conv_transpose2d(image, w, stride=2, output_padding=2)",
            "must be below the stride or the dilation",
        ),
        ("conv_transpose2d(image, w, padding=4)", "the output is empty"),
        ("conv_transpose2d(image, w, ids[:3])", "the bias must be [4]"),
        ("max(x, 0)", "write maximum(a, b)"),
    ],
)
def test_a_bad_call_is_refused(line, message):
    with pytest.raises(InputError, match=re.escape(message)):
        spec_of(line)


def test_a_position_bias_is_folded_whole():
    lowered = lower(GROUPS["position bias"].spec("bf16"))
    (task,) = lowered.tasks
    assert [node.op.name for node in task.value.walk()] == ["add", "tensor", "tensor"]
    assert task.operands[1].role == "fold"


def test_a_range_that_starts_at_a_bucketed_size_is_not_folded():
    assert lower(spec_of("x * (arange(m, m + 8) * 2)")).folds == ()


@pytest.mark.parametrize(
    ("line", "launches"),
    [
        ("sqrt(sum(x * x * mask[..., None], axis=1))", 1),
        ("exp(log_softmax(x / 2, axis=0))", 1),
        ("amax(x, axis=[1, 2])", 1),
        ("sum(x, axis=[0, 2])", 2),
        ("sum(expand(image[:, :1, :1], [m, 32, 32, 8]), axis=[1, 2])", 1),
        ("sum(expand(image[:, :1, :1], [m, 33, 32, 8]), axis=[1, 2])", 2),
        ("silu(group_norm(image, 2)) + image", 3),
        ("relu(avg_pool2d(image, 2)) * 2", 1),
        ("interpolate(image[:, :3], [6, 5]) + image", 1),
        ("relu(pad(x, [[0, 0], [1, 1], [0, 0]], 'reflect')) + index_select(x, ids, 1)[:, :1]", 2),
        ("softmax(flip(x, 1) + expand(x[:, :1], [m, 6, 8]))", 1),
    ],
)
def test_work_around_an_op_shares_its_launch(line, launches):
    assert len(lower(spec_of(line)).tasks) == launches


@pytest.mark.parametrize(
    "line",
    [
        "cumsum(x, 0)",
        "softmax(x, 0)",
        "sum(x, 0)",
        "flip(x, 0)",
        "log_softmax(x[:, 0, 0])",
        "arange(m, 0, -1)",
    ],
)
def test_device_sizes_refuses_work_along_a_bucketed_axis(line):
    with pytest.raises(InputError, match="depend on each other"):
        spec_of(line, device_sizes=True)


def test_an_id_outside_its_axis_is_a_fault():
    spec = spec_of("index_select(x, ids, 1)")
    with pytest.raises(InputError, match="the id 6 is outside"):
        run_graph(spec.graph, sample(spec, {"m": 2}) | {"ids": np.int32([0, 5, 6, 1])})


def test_an_empty_axis_gives_each_reductions_identity():
    names = ("sum", "prod", "amin", "logsumexp", "any", "all", "argmax")
    specs = [spec_of(f"{name}(x, 0)", "f32") for name in names]
    found = [run_graph(spec.graph, sample(spec, {"m": 0}))["y"][0, 0] for spec in specs]
    assert found == [0, 1, np.inf, -np.inf, False, True, 0]


@pytest.mark.parametrize("name", ["max_pool1d", "avg_pool1d"])
def test_every_small_window_agrees_with_torch(name):
    torch = pytest.importorskip("torch")
    for extent, kernel, stride, padding, flag, ceil in itertools.product(
        (1, 4, 5), (1, 2, 3, 6), (1, 2, 4), (0, 1), (False, True), (False, True)
    ):
        options = {"ceil_mode": ceil} | (
            {"dilation": 1 + flag} if name == "max_pool1d" else {"count_include_pad": flag}
        )
        named = ", ".join(f"{key}={each}" for key, each in options.items())
        line = f"{name}(x, {kernel}, {stride}, {padding}, {named})"
        document = {"dtype": "f64", "inputs": {"x": [1, extent, 1]}, "ops": {"y": line}}
        x = np.random.default_rng(0).normal(size=(1, 1, extent))
        try:
            wanted = getattr(torch.nn.functional, name)(torch.tensor(x), kernel, stride, padding, **options)
        except RuntimeError:
            with pytest.raises(InputError):
                spec_from_dict(document)
            continue
        result = run_graph(spec_from_dict(document).graph, {"x": x.swapaxes(1, 2)})["y"]
        np.testing.assert_allclose(result.swapaxes(1, 2), wanted, err_msg=f"{line} of {extent}", strict=True)
