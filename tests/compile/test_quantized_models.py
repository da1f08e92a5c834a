"""`compile FOLDER --quantize`, and folders that come quantised."""

import pytest

import kimectl
from kimectl import InputError
from kimectl.build.sources import read_source
from kimectl.passes.pipeline import lower
from kimectl.plan.file import read_plan
from kimectl.tensorio.values import whole
from tests.decoder_folders import DECODERS, assert_steps_accurate, quantized_decoder, seeded_decoder
from tests.model_folders import plan_of

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")


def test_the_command_quantises_a_folder_and_reports_each_kind_of_matrix_once(cli, tmp_path):
    model = seeded_decoder(tmp_path / "m")
    sizes = ("--set", "tokens=256", "--set", "sequences=256")
    done = cli("compile", "m", "--quantize", "int4", "--arch", "sm_90a", *sizes)
    assert (done.returncode, done.stderr) == (0, "")
    assert "layer.*.down_w: int4 in groups of 64, quantisation error up to 1" in done.stdout
    assert "head: int8 in groups of 128" in done.stdout and done.stdout.count("quantisation error") == 8
    plan = read_plan(tmp_path / "m.kime")
    for weight in plan.weights:
        model.state_dict()[weight.source].copy_(
            torch.tensor(whole(weight, plan.values[weight.name]).astype("f4"))
        )
    with kimectl.load(plan, "cpu") as loaded:
        assert_steps_accurate(loaded, model, "bf16")


@pytest.mark.parametrize("family", DECODERS)
def test_no_family_expands_a_matrix_on_hopper(tmp_path, family):
    seeded_decoder(tmp_path, family, num_hidden_layers=1)
    spec = read_source(tmp_path, print, {"tokens": [1, 2048], "sequences": [8]}, quantize="int4").spec
    assert sum(bool(weight.quantization) for weight in spec.weights) >= 5
    expanded = [task.output.shape for task in lower(spec).tasks if str(task.op) == "dequantize"]
    assert expanded in ([], [("tokens", 128)])  # the rows of a tied embedding


@pytest.mark.parametrize(("layout", "family"), [("gptq", "Qwen2"), ("awq", "Phi3"), ("gptq", "GPT2")])
def test_a_folder_that_comes_quantised_gives_transformers_logits(tmp_path, layout, family):
    model, matrices = quantized_decoder(tmp_path, layout, family)
    plan = plan_of(tmp_path, None)
    assert sum(bool(weight.quantization) for weight in plan.weights) == len(matrices) - (layout == "gptq")
    with kimectl.load(plan, "cpu") as loaded:
        assert_steps_accurate(loaded, model, "f16")


def test_the_option_is_for_folders_in_16_bits(tmp_path):
    with pytest.raises(InputError, match="--quantize is for a model's folder; in a spec, write `quantize:`"):
        kimectl.compile({"dtype": "f16", "inputs": {"x": [4]}, "ops": {"y": "x"}}, quantize="int8")
    with pytest.raises(InputError, match="quantize takes"):
        kimectl.compile(tmp_path, quantize=4)
    seeded_decoder(tmp_path)
    with pytest.raises(InputError, match="cannot run quantised in f32"):
        kimectl.compile(tmp_path, arch="sm_90a", dtype="f32", quantize="int8")
