"""Each peer does the work that it is timed for. Their results are checked against the reference."""

import pytest

from kimectl.bench.peers.cublaslt import CublasLtPeer
from kimectl.spec.check import check_spec
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tools import DeviceTools

FP8 = {"x": ("fp8_e4m3", 64, 512), "w": ("fp8_e4m3", 256, 512)}
INT8 = {"x": ("i8", 64, 256), "w": ("i8", 128, 256)}
EXPERTS = {"x": ("bf16", 300, 128), "ends": ("i32", 4), "w": ("bf16", 4, 64, 128), "u": ("bf16", 4, 64, 128)}
DENSE = {"x": ("f16", 64, 256), "w": ("f16", 128, 256), "v": ("f16", 128), "r": ("f16", 64, 128)}
# A line, its type and its tensors. Those named w, u and v are weights.
CASES = {
    "fp8 rows": ("linear(x, w) * s * v", "bf16", FP8 | {"s": ("f32", 64, 1), "v": ("f32", 256)}),
    "fp8 tensors": ("linear(x, w) * s * v", "bf16", FP8 | {"s": ("f32", 1), "v": ("f32", 1)}),
    "fp8 blocks": ("scaled_linear(x, w, s, v)", "bf16", FP8 | {"s": ("f32", 64, 4), "v": ("f32", 2, 4)}),
    "int8": ("linear(x, w)", "i32", INT8),
    "tf32": ("matmul(a, b, precision=tf32)", "f32", {"a": ("f32", 64, 256), "b": ("f32", 256, 128)}),
    "batched": ("matmul(a.T, b).T", "bf16", {"a": ("bf16", 3, 256, 64), "b": ("bf16", 3, 256, 128)}),
    "experts": ("silu(grouped_linear(x, w, ends)) * grouped_linear(x, u, ends)", "bf16", EXPERTS),
    "gelu": ("gelu(linear(x, w) + v)", "f16", DENSE),
    "residual": ("linear(x, w) + v + r", "f16", DENSE),
    "to f32": ("linear(x, w)", "f32", DENSE),
    "softmax": ("softmax(x) * amax(x, keepdims=True)", "f16", DENSE),
    "wgrad": ("conv2d_wgrad(x, d, padding=1)", "bf16", dict.fromkeys("xd", ("bf16", 2, 8, 8, 64))),
}
WHOLE = ("fp8 rows", "fp8 tensors", "int8", "tf32", "batched", "to f32")


@pytest.fixture(scope="module")
def tools():
    return DeviceTools()


def oracle_of(tools, name):
    line, dtype, tensors = CASES[name]
    document = {"dtype": dtype, "inputs": {}, "weights": {}, "ops": {"y": line}}
    for key, (element, *shape) in tensors.items():
        document["weights" if key in ("w", "u", "v") else "inputs"][key] = {"shape": shape, "dtype": element}
    return DeviceReference(
        tools, check_spec({key: value for key, value in document.items() if value}, name), {}
    )


def assert_replays(tools, side):
    side.replay.launch()
    tools.stream.synchronize()
    assert side.error < 0.02 and side.failures == ()


@pytest.mark.parametrize("name", [*WHOLE, "fp8 blocks", "gelu"])
def test_cublaslt(tools, name):
    peer = CublasLtPeer(tools)
    side = peer.side(oracle_of(tools, name), 1)
    assert side.note == ("" if name in WHOLE else "products only")
    assert_replays(tools, side)


def test_cublaslt_takes_a_quantised_weight_dequantised(tools):
    weights = {"w": {"shape": [128, 256], "quantize": "int4", "group": 128}}
    document = {"dtype": "bf16", "inputs": {"x": [16, 256]}, "weights": weights, "ops": {"y": "linear(x, w)"}}
    reference, peer = DeviceReference(tools, check_spec(document, "int4"), {}), CublasLtPeer(tools)
    assert 0.08 < reference.quantization_error < 0.15
    assert_replays(tools, peer.side(reference, 1))


@pytest.mark.parametrize("name", CASES)
def test_torch(tools, name, monkeypatch):
    import torch

    from kimectl.bench.peers.pytorch import TorchPeer

    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)  # to have it restored
    assert_replays(tools, TorchPeer(tools, compiled=False).side(oracle_of(tools, name), 1))
