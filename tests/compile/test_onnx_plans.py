"""ONNX models through the planner and NVRTC: some of ONNX's node tests, MiniLM's file, and the commands."""

import json

import numpy as np
import pytest

pytest.importorskip("onnx")

import kimectl
from kimectl.base.targets import DEFAULT_TARGET
from kimectl.bench.workloads import read_workloads
from kimectl.build.sources import read_source
from kimectl.families.table import ranked_choices
from kimectl.passes.pipeline import lower
from kimectl.tensorio.safetensors import read_tensors, write_tensors
from tests.model_folders import MINILM, downloaded
from tests.onnx_cases import sample
from tests.onnx_models import by_onnxruntime, normal, on_cpu, onnx_model, padded_batch, published_minilm


def test_each_op_finds_kernels_and_a_sample_compiles():
    cases = list(sample(1, seed=1))
    assert len(cases) > 140
    for case in cases:
        tasks = lower(case.imported.spec).tasks
        assert all(ranked_choices(task, {}, DEFAULT_TARGET, 1) for task in tasks), case.name
    for case in cases[:24]:
        assert case.compiled("sm_90a").programs[0].kernels, case.name


@pytest.fixture(scope="module")
def minilm():
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("onnxruntime")
    return published_minilm()


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), ("f16", 5e-3)])
def test_minilm_agrees_with_onnxruntime(minilm, dtype, tolerance):
    plan = on_cpu(minilm, dtype)
    assert [each.name for each in plan.outputs] == ["last_hidden_state"]
    for lengths in ([11, 0, 4], [1]):
        inputs = padded_batch(lengths, max(lengths))
        found, wanted = plan(inputs), by_onnxruntime(minilm, inputs)["last_hidden_state"]
        assert (found.shape, found.dtype) == (wanted.shape, np.float16 if dtype else np.float32)
        errors = np.linalg.norm(found - wanted, axis=(1, 2)) / np.linalg.norm(wanted, axis=(1, 2))
        assert (errors < tolerance).all()


def test_minilm_has_about_the_launches_of_its_folder_and_takes_the_folders_weights(minilm, tmp_path):
    folder = downloaded(MINILM)
    ours, theirs = (read_source(each, print, dtype="f16") for each in (minilm, folder))
    assert [ours.imported.text.count(f" {op}(") for op in ("attention", "layer_norm", "gelu")] == [6, 13, 6]
    assert len(lower(ours.spec).tasks) <= len(lower(theirs.spec).tasks) + 5
    inputs, plan = padded_batch([6, 3], 6), on_cpu(minilm)
    before = plan(inputs)
    with pytest.raises(kimectl.InputError, match=r"query\.inferred_weight.*export the new model"):
        plan.refit(folder)
    text = read_source(minilm, print).imported.text
    (spec := tmp_path / "plain.yaml").write_text(text.replace(".inferred_", "."))
    plan = on_cpu(spec, None, minilm)
    plan.refit({each.source: np.zeros(each.stored_shape, np.float32) for each in plan.weights})
    assert not plan(inputs).any()
    plan.refit(folder)
    np.testing.assert_array_equal(plan(inputs), before)


FILTER = "(float[n, 2, side, 4] x) => (float[] y) { y = Conv<group = 2>(x, val_1) }"
SCALED = "(float[n, 4] x) => (float[n, 4] y) { y = Mul(x, val_1) }"


def test_compile_refit_init_and_run(run_line, tmp_path):
    def result(plan):
        status, _, errors = run_line(f"run {plan} --device cpu --inputs in.safetensors -o out.safetensors")
        assert not status, errors
        return read_tensors(tmp_path / "out.safetensors")["y"]

    x, first, second = normal(3, 4), normal(4), normal(4, seed=1)
    write_tensors(tmp_path / "in.safetensors", {"x": x})
    onnx_model(SCALED, {"val_1": first}, tmp_path / "model.onnx")
    onnx_model(SCALED.replace("val_1", "val_7"), {"val_7": second}, tmp_path / "other.onnx")
    for line, plan, factors in (
        ("compile model.onnx --set n=4", "model.kime", first),
        ("compile model.onnx --set n=4", "model.onnx", first),  # over a plan that holds weights
        ("refit model.kime --weights other.onnx", "model.kime", second),
        ("compile model.onnx --set n=4 --weights other.onnx -o both.kime", "both.kime", second),
        ("compile model.onnx --set n=4 --strip -o bare.kime", None, None),
        ("refit bare.kime --weights other.onnx", "bare.kime", second),
        ("init edited.yaml --model model.onnx --set n=4", None, None),
        ("compile edited.yaml --weights other.onnx", "edited.kime", second),
        ("compile model.onnx other.onnx --set n=4 -o plans", "plans/other.kime", second),
    ):
        status, _, errors = run_line(line)
        assert not status, errors
        if plan:
            np.testing.assert_array_equal(result(plan), x * factors, line)
    assert kimectl.load(tmp_path / "edited.kime", "cpu").buckets == [{"n": 4}]
    assert kimectl.compile(tmp_path / "model.onnx", dtype="f16", dims={"n": 4}).inputs[0].dtype.bytes == 2


def test_the_other_commands_take_an_onnx_file(run_line, tmp_path):
    onnx_model(SCALED.replace("n,", "2,"), {"val_1": normal(4)}, tmp_path / "model.onnx")
    image = onnx_model(FILTER, {"val_1": normal(2, 1, 3, 3)}, tmp_path / "image.onnx")
    assert json.loads(run_line("inspect model.onnx --json")[1])["name"] == "model"
    for line, shown in (
        ("inspect model.onnx --graph", "1 launch"),
        ("gate model.onnx model.onnx --static", "pass"),
        ("run image.onnx --device cpu --set side=5 --set n=2", "[2, 2, 3, 2]"),
    ):
        status, output, errors = run_line(line)
        assert not status and shown in output.lower(), output + errors
    (workload,) = read_workloads([image], [], "f16", {"side": 5, "n": 2})
    assert (workload.sizes, workload.spec.inputs[0].shape) == ({"n": 2}, ("n", 2, 5, 4))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile model.onnx -o model.onnx", "it is the input"),
        ("compile model.onnx -o other.onnx", "a plan is not a .onnx file"),
        ("compile model.onnx --locks", "name a lock for model.onnx with --lock"),
        ("compile model.onnx --quantize int8", "--quantize is for a model's folder"),
        ("compile absent.onnx", "cannot read absent.onnx"),
        ("compile .", "did you mean model.onnx?"),
        ("init --set n=4", "--set needs an ONNX file"),
    ],
)
def test_a_wrong_command_is_refused_and_loses_nothing(line, message, run_line, tmp_path):
    content = onnx_model(SCALED, {"val_1": normal(4)}, tmp_path / "model.onnx").read_bytes()
    status, _, errors = run_line(line)
    assert (status, message in errors) == (2, True), errors
    assert (tmp_path / "model.onnx").read_bytes() == content
