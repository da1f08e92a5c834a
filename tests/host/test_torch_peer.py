"""The PyTorch peer's translation of specs, on the CPU against the reference."""

import numpy as np
import pytest

from kimectl.bench.samples import distributions, random_array
from kimectl.spec.check import check_spec
from kimectl.spec.reference import run_reference

torch = pytest.importorskip("torch")

NORM = "m, v, g, b"
LINES = [
    "{conv}",
    "relu({conv})",
    "relu(b + {conv})",
    "relu({conv} + b + r)",
    f"batch_norm({{conv}}, {NORM})",
    f"relu(r + batch_norm({{conv}} + g, {NORM}, eps=0.5))",
    f"relu(batch_norm({{conv}}, {NORM}) + batch_norm({{conv}}, b, v, m, g))",
    f"batch_norm({{conv}} + r, {NORM}) + r",
    "silu({conv} * g) + b",
    "conv{rank}d(x, w * 2, {options})",
    "conv{rank}d_dgrad(r, w, {options}, size=7)",
    "relu(conv{rank}d_dgrad(r, -w, {options}, size=7) + x)",
    "conv{rank}d_wgrad(x, r, {options}, size=3)",
    "mean({conv}, axis=[0, 1])",
]


def assert_agrees(document, stack=False, fuse=False):
    from kimectl.bench.peers.torch_model import prepared, torch_model

    spec = check_spec({"dtype": "f64", **document}, "test")
    spread = distributions(spec)
    arrays = {each.name: random_array(each, spread[each.name], {}) for each in (*spec.inputs, *spec.weights)}
    tensors = prepared(spec, {name: torch.tensor(array) for name, array in arrays.items()})
    model = torch_model(spec, stack, fuse)
    model(tensors)  # The second call would show an input that the first one overwrote.
    results = model(tensors)
    for name, expected in run_reference(spec, arrays).items():
        assert results[name].shape == expected.shape
        np.testing.assert_allclose(results[name], expected, atol=1e-10, err_msg=document["ops"][name])


def convolutions(rank):
    options = f"stride={[2, 1, 2][:rank]}, padding={[1, 2, 1][:rank]}, dilation={[1, 2, 1][:rank]}, groups=2"
    conv = f"conv{rank}d(x, w, {options})"
    ops = {
        f"y{index}": line.format(conv=conv, rank=rank, options=options) for index, line in enumerate(LINES)
    }
    return {
        "inputs": {"x": {"shape": [2, 4, *[7] * rank], "layout": "nchw"}, "r": [2, *[4, 7, 4][:rank], 6]},
        "weights": {"w": [6, 2, *[3] * rank], **{name: [6] for name in "mvgb"}},
        "ops": ops,
        "outputs": list(ops),
    }


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(rank):
    assert_agrees(convolutions(rank))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_arguments_of_cudnns_fused_calls(rank):
    """PyTorch has these two ops only for CUDA, so the test gives them their meaning on the CPU."""
    calls = []

    def add_relu(x, w, z, alpha, bias, stride, padding, dilation, groups):
        calls.append(x.movedim(1, -1).is_contiguous() and w.movedim(1, -1).is_contiguous())
        y = torch.convolution(x, w, bias, stride, padding, dilation, False, [0] * len(stride), groups)
        return torch.relu(y + alpha * z)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_convolution_add_relu", add_relu, "CPU")
        library.impl("cudnn_convolution_relu", lambda x, w, *rest: add_relu(x, w, 0, 0, *rest), "CPU")
        assert_agrees(convolutions(rank), fuse=True)
    assert calls == [True] * 10


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("fuse", [False, True])
def test_pooling_and_products(stack, fuse):
    ops = {
        "p": "max_pool2d(x, [3, 2], stride=2, padding=1)",
        "f": "mean(p, axis=[1, 2])",
        "h": "silu(linear(f, gate)) * linear(f, up)",
        "y": "linear(h, down) + f",
    }
    weights = {"gate": [8, 4], "up": [8, 4], "down": [4, 8]}
    document = {"inputs": {"x": [2, 7, 6, 4]}, "weights": weights, "ops": ops, "outputs": ["p", "y"]}
    assert_agrees(document, stack, fuse)
