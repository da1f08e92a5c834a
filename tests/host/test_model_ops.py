"""The ops of imported models: their references against PyTorch, their passes, and their errors."""

import re

import numpy as np
import pytest

from kimectl.base.errors import InputError
from kimectl.ir.evaluation import run_graph
from kimectl.spec.load import spec_from_dict
from tests.documents import typed
from tests.host.test_passes import check_passes
from tests.model_op_cases import EXTREMES, GROUPS, extremes, sample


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


def test_functions_agree_with_torch_over_the_whole_range():
    assert_like_torch(EXTREMES, {name: array.astype(np.float64) for name, array in extremes().items()})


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
        *((line, "bool") for line in ("isnan(x)", "mask ^ ~mask")),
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
        ("max(x, 0)", "write maximum(a, b)"),
    ],
)
def test_a_bad_call_is_refused(line, message):
    with pytest.raises(InputError, match=re.escape(message)):
        spec_of(line)
