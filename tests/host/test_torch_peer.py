"""The PyTorch peer's translation of specs, on the CPU against the reference."""

import fcntl
import re

import numpy as np
import pytest

from kimectl.base.files import PLANS
from kimectl.ir import ops
from kimectl.ir.evaluation import run_graph
from kimectl.ir.node import OPS
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.verify.samples import distributions, random_array
from tests.documents import typed
from tests.fused_specs import FUSED, random_graph
from tests.random_specs import KINDS, random_spec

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


def assert_agrees(document, stack=False, fuse=False, allowed=1e-10):
    from kimectl.bench.peers.torch_model import prepared, torch_model
    from kimectl.bench.peers.torch_products import torch_dtype

    spec = check_spec({"dtype": "f64", **document}, "test")
    spread = distributions(spec)
    arrays = {each.name: random_array(each, spread[each.name], {}) for each in (*spec.inputs, *spec.weights)}
    given = {
        each.name: torch.tensor(arrays[each.name].astype(np.float64)).to(torch_dtype(each.dtype))
        for each in (*spec.inputs, *spec.weights)
    }
    tensors = prepared(spec, given)
    model = torch_model(spec, stack, fuse)
    model(tensors)  # The second call would show an input that the first one overwrote.
    results = model(tensors)
    for name, expected in run_graph(spec.graph, arrays).items():
        assert results[name].shape == expected.shape
        result, expected = results[name].double(), expected.astype(np.float64)
        np.testing.assert_allclose(result, expected, atol=allowed, err_msg=document["ops"][name])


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


def lines(*texts):
    ops = {f"y{index}": text for index, text in enumerate(texts)}
    return {"ops": ops, "outputs": list(ops)}


@pytest.mark.parametrize("fuse", [False, True])
def test_layouts_row_ops_and_epilogues(fuse):
    inputs = {"a": [2, 3, 5], "b": [2, 5, 4], "c": [3, 4], "x": [3, 5], "alpha": [1]}
    document = lines(
        "matmul(a, b)",
        "matmul(b.T, a.T)",
        "(2 * matmul(x, b) + alpha * c).T",
        "(matmul(x, w.T) + v).T",
        "x.T",
        "softmax(a) + sum(a, keepdims=True)",
        "amax(a) * mean(a)",
        "mean(a, axis=[0, 1], keepdims=True)",
        "gelu(linear(a, w) + v)",
        "relu(linear(x, w) + v)",
        "linear(x, w) + v + c",
        "cast(a * 100, i8)",
        "cast(a * 500, fp8_e4m3)",
    )
    assert_agrees({"inputs": inputs, "weights": {"w": [4, 5], "v": [4]}, **document}, fuse=fuse)


@pytest.mark.parametrize("stack", [False, True])
def test_grouped_products(stack):
    inputs = {"x": [40, 16], "ends": typed("i32", 3)}
    weights = {"gate": [3, 8, 16], "up": [3, 8, 16], "p": [5, 16], "q": [12, 3], "r": [8, 9]}
    document = lines(
        "silu(grouped_linear(x, gate, ends)) * grouped_linear(x, up, ends)",
        "grouped_linear(x, [p, q, r], ends)",
    )
    assert_agrees({"dtype": "f32", "inputs": inputs, "weights": weights, **document}, stack, allowed=1e-5)


@pytest.mark.parametrize(
    "line", ["linear(x, w) * rows * columns", "columns * (one * linear(x, w))", "linear(x, w) * one * one"]
)
def test_fp8_products(line):
    inputs = {"x": typed("fp8_e4m3", 2, 16, 32), "rows": [2, 16, 1]}
    weights = {"w": typed("fp8_e4m3", 48, 32), "columns": [48], "one": [1]}
    assert_agrees({"dtype": "f32", "inputs": inputs, "weights": weights, **lines(line)}, allowed=1e-4)


@pytest.mark.parametrize("seed", range(30))
def test_lines_that_a_plan_fuses_are_fused_and_stacked_for_the_peer_too(seed):
    document = random_graph(seed) | {"dtype": "f64", "dims": {"m": 5}}
    document["weights"]["small"] = [64, 64]
    document["ops"] = {name: re.sub(r"f16|f32", "f64", line) for name, line in document["ops"].items()}
    assert_agrees(document, stack=True, fuse=True, allowed=1e-8)


def test_q_k_and_v_with_their_biases_are_one_call(monkeypatch):
    calls, linear = [], torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda *given: calls.append(len(given)) or linear(*given)
    )
    assert_agrees(FUSED["qkv"].document | {"dtype": "f64", "dims": {"m": 5}}, stack=True)
    assert calls == [3, 3]  # the model runs twice


def test_the_same_weights_may_be_stacked_for_two_inputs():
    lines = {"a": "linear(x, u) * linear(x, v)", "y": "linear(a, u) * linear(a, v)"}
    assert_agrees({"inputs": {"x": [3, 8]}, "weights": {"u": [8, 8], "v": [8, 8]}, "ops": lines}, stack=True)


def test_integer_products():
    inputs = {"x": typed("i8", 32, 16), "w": typed("i8", 24, 16), "b": typed("i8", 16, 8)}
    assert_agrees({"dtype": "i32", "inputs": inputs, **lines("linear(x, w)", "matmul(x, b)")}, allowed=0)


@pytest.mark.parametrize(
    "seed", [seed for seed in range(8 * len(KINDS)) if seed % len(KINDS) >= KINDS.index("view")]
)
def test_views_lookups_and_sequences_agree(seed):
    document, (_, dims) = random_spec(seed, lines=1)
    tensors = {
        section: {
            name: each | {"dtype": "f64"} if "f" in each["dtype"] else each
            for name, each in document[section].items()
        }
        for section in ("inputs", "weights")
    }
    assert_agrees(
        document | tensors | {"dtype": "f64", "dims": dims}, allowed=2e-3 if "rope" in str(document) else 1e-6
    )


def test_every_op_has_a_call():
    from kimectl.bench.peers.torch_calls import ALONG_AXES, FUNCTIONS

    special = {"cast", "scaled_linear", "ragged_linear", "attention", *ALONG_AXES}
    special.add("sample")  # for which the peer is left out
    special |= {name for name, op in OPS.items() if isinstance(op, ops.FreeView | ops.Lookup | ops.Pooling)}
    windows = {"group_norm", "channels_last"} | {
        name for name, op in OPS.items() if isinstance(op, ops.WindowOp)
    }
    assert {name for name, op in OPS.items() if not op.internal} <= FUNCTIONS.keys() | special | windows


@pytest.mark.parametrize(
    "name, count", [("llama3-8b-mlp", 4), ("bert-ffn", 2), ("qwen3-moe-experts", 2), ("fp8-linear", 1)]
)
def test_only_spellings_that_differ_race(name, count):
    from kimectl.bench.peers.torch_model import spellings

    assert len(spellings(load_spec(PLANS / f"{name}.yaml"))) == count


def test_inductor_holds_the_lock_while_it_times_even_when_timings_nest(tmp_path, monkeypatch):
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    from tests.perf.worker import autotune_in_turns

    def is_held():
        with open(tmp_path / "lock") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda work, **_: work())
    monkeypatch.setattr(config, "compile_threads", config.compile_threads)
    autotune_in_turns(tmp_path / "lock")
    assert benchmarker.benchmark(lambda: benchmarker.benchmark(is_held, device="cuda"), device="cuda")
    assert not is_held()
