"""ONNX's own node tests on the GPU, and a small encoder.

It runs one case of each op. With KIMECTL_TEST_ONNX_ALL=1 it runs them all, in about ten core-minutes.
"""

import json
import os
from functools import cache

import numpy as np
import pytest

pytest.importorskip("onnx")

import kimectl
from kimectl.base.errors import KimeError
from tests.gpu.checks import by_name
from tests.onnx_cases import sample
from tests.onnx_models import encoder_model, padded_batch

IS_ALL = os.environ.get("KIMECTL_TEST_ONNX_ALL") == "1"
# Each worker that gets a share generates all the cases, which takes seconds.
SHARES = 32 if IS_ALL else 2
# The cases' own 1e-7 leaves f32 sums of numbers near 1 no room, and attention rounds its weights to 16 bits.
LEAST_ATOL = {"float16": 2e-3, "bfloat16": 2e-2}


@cache
def chosen():
    return list(sample(None if IS_ALL else 1))


def fault_on_the_gpu(case):
    try:
        plan = case.compiled()
        results = {each.name: np.zeros(each.shape, each.dtype.numpy) for each in plan.outputs}
        with kimectl.load(plan) as loaded:
            loaded({name: np.array(value) for name, value in case.feed.items()}, out=results)
    except KimeError as error:
        return str(error)
    return case.fault(results, max(LEAST_ATOL.get(each.dtype.name, 1e-5) for each in results.values()))


@pytest.mark.parametrize("share", range(SHARES))
def test_node_cases(share):
    cases = chosen()[share::SHARES]
    assert len(cases) > 20
    assert {case.name: fault for case in cases if (fault := fault_on_the_gpu(case))} == {}


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-4), ("f16", 3e-2)])
def test_an_encoder_with_padding_and_a_fully_padded_row_then_refitted(dtype, tolerance, tmp_path):
    first, second = (encoder_model(tmp_path / f"{seed}.onnx", seed) for seed in (0, 1))
    plan = kimectl.compile(first, dtype=dtype, dims={"batch": 4, "length": 64}, warn=lambda message: None)
    with kimectl.load(plan) as loaded, kimectl.load(plan, "cpu") as reference:
        for weights, lengths in ((first, [40, 0, 7]), (first, [3]), (second, [64, 1, 0, 33])):
            inputs = padded_batch(lengths, max(lengths), vocabulary=100, types=False)
            for each in (loaded, reference):
                each.refit(weights)
            found, wanted = (by_name(plan, each(inputs))["y"] for each in (loaded, reference))
            np.testing.assert_allclose(found, wanted, atol=tolerance, rtol=tolerance, equal_nan=False)


@pytest.mark.lengthy
def test_the_commands_tune_and_time_an_onnx_file(tmp_path, cli):
    model = encoder_model(tmp_path / "model.onnx")
    sizes = ("--set", "batch=4", "--set", "length=64")
    for words in (
        ("compile", model, "--dtype", "f16", *sizes, "--tune", "--lock", "tuned.lock", "-o", "tuned.kime"),
        ("run", "tuned.kime", "--check"),
        ("bench", model, *sizes, "--json", "bench.json"),
        ("profile", model, *sizes),
        ("gate", model, model, "--max-slowdown", "90%", "--max-processes", 6),
    ):
        done = cli(*words, timeout=240)
        assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "tuned.lock").read_text())["choices"]
    assert json.loads((tmp_path / "bench.json").read_text())["cases"][0]["timings"]
