"""`compile FOLDER --quantize`, and folders that come quantised."""

import json

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.build.sources import read_source
from kimectl.passes.pipeline import lower
from kimectl.plan.file import read_plan
from kimectl.tensorio.safetensors import read_tensors, write_tensors
from kimectl.tensorio.values import whole
from tests.decoder_folders import DECODERS, assert_steps_accurate, seeded_decoder
from tests.host.quantized_samples import with_zero_points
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
    """Layer 0 is quantised, with one of its matrices reordered if the layout can be. Layer 1 is not."""
    model = seeded_decoder(tmp_path, family)
    tensors = {
        name: each.astype(np.float16) for name, each in read_tensors(tmp_path / "model.safetensors").items()
    }
    matrices = [name for name in tensors if ".0." in name and tensors[name].ndim == 2]
    for seed, name in enumerate(matrices):
        turn = np.transpose if family == "GPT2" else np.asarray
        shape, reordered = turn(tensors.pop(name)).shape, layout == "gptq" and seed == 0
        codes, settings, values = with_zero_points(
            layout, shape, 4, 32, name.removesuffix("weight"), reordered=reordered, seed=seed
        )
        tensors |= codes
        model.state_dict()[name].copy_(torch.tensor(turn(values)))
    write_tensors(tmp_path / "model.safetensors", tensors)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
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
