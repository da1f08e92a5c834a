"""Folders that the real quantisers write give exactly the weights that those libraries read back.

Each test skips without its library.
"""

import numpy as np
import pytest

from kimectl.build.sources import read_source
from kimectl.tensorio.values import whole
from tests.decoder_folders import seeded_decoder

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SAMPLES = np.random.default_rng(0).integers(0, 256, (8, 64)).tolist()


@pytest.fixture
def base(tmp_path):
    model = seeded_decoder(tmp_path / "base", intermediate_size=256, num_hidden_layers=1)
    model.half().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def assert_reads(folder, model, dequantized, scheme, rtol=0):
    """`dequantized(module)` is the library's [N, K]. With no `scheme`, they are to be expanded."""
    warnings = []
    source = read_source(folder, warnings.append)
    matrices = [each for each in source.spec.weights if each.source.endswith("_proj.weight")]
    assert [each.quantization and each.quantization.scheme for each in matrices] == [scheme] * 7
    assert any("expanded" in each for each in warnings) == (not scheme)
    values = source.values()
    for weight in matrices:
        wanted = dequantized(model.get_submodule(weight.source.removesuffix(".weight")))
        found = whole(weight, values[weight.name])
        np.testing.assert_allclose(found, wanted.detach().half().numpy(), rtol, rtol / 1e4, equal_nan=False)


@pytest.mark.parametrize(
    ("scheme", "form", "weights"),
    [
        ("int4", "pack", {"num_bits": 4, "group_size": 64}),
        ("uint4", "pack", {"num_bits": 4, "group_size": 32, "symmetric": False}),
        ("uint8", "pack", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("int8", "int", {"num_bits": 8, "strategy": "channel"}),
        ("uint8", "int", {"num_bits": 8, "group_size": 64, "symmetric": False}),
        ("fp8", "float", {"num_bits": 8, "type": "float", "strategy": "channel"}),
        ("fp8", "float", {"num_bits": 8, "type": "float", "strategy": "tensor"}),
    ],
)
def test_compressed_tensors(base, tmp_path, scheme, form, weights):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    library.apply_quantization_config(
        model, library.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        parts = module.weight.detach().reshape(*module.weight_scale.shape, -1)
        scales, zeros = calculate_qparams(parts.amin(-1), parts.amax(-1), module.quantization_scheme.weights)
        module.weight_scale.data.copy_(scales)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=f"{form}-quantized")
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "small")
    compressor.update_config(tmp_path / "small")
    compressor.decompress_model(model)
    assert_reads(tmp_path / "small", model, lambda module: module.weight, scheme)


@pytest.mark.parametrize(
    ("preset", "scheme"),
    [("W4A16", "int4"), ("W4A16_ASYM", "uint4"), ("W8A16", "int8"), ("W8A8", "int8"), ("FP8_BLOCK", "fp8")],
)
def test_llm_compressor(base, tmp_path, preset, scheme):
    library = pytest.importorskip("llmcompressor")
    from llmcompressor.modifiers.quantization import QuantizationModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    library.oneshot(
        model=model, recipe=QuantizationModifier(targets="Linear", scheme=preset, ignore=["lm_head"])
    )
    model.save_pretrained(tmp_path / "small", save_compressed=True)
    expanding = transformers.CompressedTensorsConfig(run_compressed=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "small", quantization_config=expanding
    )
    assert_reads(tmp_path / "small", model, lambda module: module.weight, scheme)


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("int4", {"bits": 4, "group_size": 64}),
        ("uint4", {"bits": 4, "group_size": 32, "sym": False}),
        ("uint4", {"bits": 4, "group_size": 32, "sym": False, "format": "gptq_v2"}),
        ("int8", {"bits": 8, "group_size": 128, "format": "gptq_v2"}),
        ("uint8", {"bits": 8, "group_size": -1, "sym": False, "act_group_aware": False}),
        (None, {"bits": 4, "group_size": 32, "sym": False, "desc_act": True}),
    ],
)
def test_gptq_model(base, tmp_path, monkeypatch, scheme, settings):
    model = gptq_model(base, tmp_path, monkeypatch, "torch", **settings)
    assert_reads(tmp_path / "small", model, lambda module: module.dequantize_weight().T, scheme)


def gptq_model(base, tmp_path, monkeypatch, backend, **settings):
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # it needs two, and takes half of the cores
    monkeypatch.chdir(tmp_path)  # for its logs
    library = pytest.importorskip("gptqmodel")
    config = library.QuantizeConfig(device="cpu", offload_to_disk=False, **{"desc_act": False} | settings)
    model = library.GPTQModel.load(str(base), config, dtype=torch.float16)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in SAMPLES])
    model.save(str(tmp_path / "small"))
    return library.GPTQModel.load(
        str(tmp_path / "small"), device="cpu", backend=backend, dtype=torch.float16
    ).model


def test_gptq_models_fp8_scales_divide(base, tmp_path, monkeypatch):
    model = gptq_model(base, tmp_path, monkeypatch, "auto", bits=8, quant_method="fp8", format="fp8")
    # Its loader rounds the scales to f16.
    assert_reads(tmp_path / "small", model, lambda module: module.dequantize_weight().T, "fp8", rtol=3e-3)


def test_auto_awq(base, tmp_path):
    library = pytest.importorskip("awq")
    from awq.utils.packing_utils import dequantize_gemm

    model = library.AutoAWQForCausalLM.from_pretrained(str(base), device_map="cpu")
    settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model.quantize(tokenizer, quant_config=settings, calib_data=SAMPLES, max_calib_seq_len=64)
    model.save_quantized(str(tmp_path / "small"))

    def dequantized(module):
        return dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, 64).T

    assert_reads(tmp_path / "small", model.model, dequantized, "uint4")
