"""The references of convolutions, pooling and means, against PyTorch in float64."""

import numpy as np
import pytest

from kimectl.ir.evaluation import run_graph
from kimectl.spec.check import check_spec

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def assert_gives(line, expected, **tensors):
    inputs = {name: list(tensor.shape) for name, tensor in tensors.items()}
    spec = check_spec({"dtype": "f64", "inputs": inputs, "ops": {"y": line}}, "test")
    result = run_graph(spec.graph, {name: tensor.detach().numpy() for name, tensor in tensors.items()})["y"]
    assert result.shape == spec.outputs[0].shape == expected.shape, line
    np.testing.assert_allclose(result, expected.detach().numpy(), rtol=1e-11, atol=1e-11, err_msg=line)


def last(image):
    return image.movedim(1, -1)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions_and_their_gradients_on_random_geometries(rank):
    random = np.random.default_rng(rank)
    for _ in range(60):
        taps, stride, dilation = random.integers(1, [[5], [5], [4]], (3, rank))
        padding = random.integers(0, 5, rank)
        extents = np.maximum(1, dilation * (taps - 1) + 1 - 2 * padding) + random.integers(0, 6, rank)
        groups, depth, filters = (random.choice(each) for each in ([1, 1, 2, 3], [1, 3, 20], [1, 2, 7]))
        x, w = (
            torch.tensor(random.standard_normal(shape), requires_grad=True)
            for shape in ((random.integers(1, 4), groups * depth, *extents), (groups * filters, depth, *taps))
        )
        name, options = f"conv{rank}d", (stride.tolist(), padding.tolist(), dilation.tolist(), int(groups))
        y = getattr(functional, name)(x, w, None, *options)
        dy = torch.tensor(random.standard_normal(y.shape))
        dx, dw = torch.autograd.grad(y, (x, w), dy)
        text = ", ".join(map(str, options))
        assert_gives(f"{name}(x, w, {text})", last(y), x=last(x), w=w)
        assert_gives(f"{name}_dgrad(dy, w, {text}, size={extents.tolist()})", last(dx), dy=last(dy), w=w)
        assert_gives(f"{name}_wgrad(x, dy, {text}, size={taps.tolist()})", dw, x=last(x), dy=last(dy))


def test_a_data_gradient_of_default_size_is_a_transposed_convolution():
    torch.manual_seed(0)
    dy, w = torch.randn(2, 6, 4, 5).double(), torch.randn(6, 2, 3, 2).double()
    expected = functional.conv_transpose2d(dy, w, stride=(2, 3), padding=(1, 0), groups=2, dilation=2)
    assert_gives("conv2d_dgrad(dy, w, (2, 3), (1, 0), 2, 2)", last(expected), dy=last(dy), w=w)


def test_max_pool_pads_with_minus_infinity_and_passes_nan():
    random = np.random.default_rng(0)
    for _ in range(60):
        kernel, stride = random.integers(1, 5, (2, 2))
        padding = random.integers(0, kernel // 2 + 1)
        x = torch.tensor(random.standard_normal((2, 3, *(kernel + random.integers(0, 6, 2)))) - 3)
        x[0, 0, 0, 0], x[1, 1] = np.nan, -np.inf
        options = [kernel.tolist(), stride.tolist(), padding.tolist()][: random.integers(1, 4)]
        expected = functional.max_pool2d(x, *options)
        assert_gives(f"max_pool2d(x, {', '.join(map(str, options))})", last(expected), x=last(x))


@pytest.mark.parametrize("axis", [-1, 0, [1, 2], [-2, 1], [0, 1, 2, 3]])
def test_mean(axis):
    x = torch.tensor(np.random.default_rng(0).standard_normal((2, 3, 4, 5)))
    assert_gives(f"mean(relu(x), axis={axis})", x.relu().mean(axis), x=x)


def test_a_channels_first_input_runs_at_any_batch_size():
    document = {
        "dtype": "f64",
        "dims": {"batch": [8]},
        "inputs": {"x": {"shape": ["batch", 3, 5, 4], "layout": "nchw"}},
        "weights": {"w": [3, 3, 3, 3]},
        "ops": {"y": "conv2d(x, w, padding=1) + x"},
    }
    torch.manual_seed(0)
    x, w = torch.randn(3, 3, 5, 4).double(), torch.randn(3, 3, 3, 3).double()
    result = run_graph(check_spec(document, "test").graph, {"x": x.numpy(), "w": w.numpy()})["y"]
    np.testing.assert_allclose(result, last(functional.conv2d(x, w, padding=1) + x), atol=1e-12)
