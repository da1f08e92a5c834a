"""The launches that read lossless weights, and such plans' files and folders."""

import json

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.base.targets import TARGETS
from kimectl.build.sources import read_source
from kimectl.passes.pipeline import lower
from kimectl.plan.file import read_plan
from kimectl.planner.selection import Selection
from kimectl.spec.load import spec_from_dict
from tests.decoder_folders import DECODERS, quantized_decoder, seeded_decoder
from tests.host.product_specs import GATED_GROUPS
from tests.lossless_cases import BF16, experts, few_lossless_rows, mixed, product, tables, with_values


def families(spec, arch="sm_90a"):
    """Of its launches, none of which may spill or serialise wgmma."""
    selection = Selection(spec, lower(spec, TARGETS[arch]), TARGETS[arch])
    selection.choose_by_model()
    assert not any(selection.built[site].spill_penalty for site in selection.sites)
    return [selection.choices[site].family for site in selection.sites]


@pytest.mark.parametrize(
    "document",
    [
        product(1000, 2048, [4, 2000], "silu(linear(x, w)) * linear(x, v)"),
        experts(GATED_GROUPS, [8, 2000], 16, 192, 256),
    ],
    ids=["gated", "experts"],
)
def test_hopper_decodes_in_registers_at_any_size(document):
    assert families(spec_from_dict(document)) == ["decode", "decode"]


@pytest.mark.parametrize("name", ["residual", "gated", "siblings"])
def test_a_few_rows_are_one_gemv_with_their_norm(name):
    assert families(few_lossless_rows(name)) == ["gemv"]


def test_other_readers_and_other_gpus_expand():
    assert families(spec_from_dict(tables(77, 203)), "sm_80").count("dequantize") == 2
    assert "dequantize" in families(spec_from_dict(product(77, 203, [5])), "sm_80")


def test_files_and_refits_deal_in_plain_values(cli, tmp_path):
    w, x, document = mixed((640, 256)), np.eye(256).astype(BF16), product(640, 256, [256])
    with_values(kimectl.compile(document, arch="sm_90a"), w=w).save(tmp_path / "lossless.kime")
    plain = kimectl.compile(document | {"weights": {"w": [640, 256]}}, arch="sm_90a")
    for plan in (plain, tmp_path / "lossless.kime"):
        with kimectl.load(plan, "cpu") as loaded:
            loaded.refit(tmp_path / "lossless.kime")
            np.testing.assert_array_equal(loaded(x=x).T, w)
    (shown,) = json.loads(cli("inspect", "lossless.kime", "--json").stdout)["weights"]
    assert (shown["layout"], shown["bytes"], shown["device_bytes"]) == ("lossless", w.nbytes, 267_264)


def test_a_folder_keeps_five_launches_a_layer(cli, tmp_path):
    pytest.importorskip("transformers")
    seeded_decoder(tmp_path / "m", num_hidden_layers=3, tie_word_embeddings=True)
    sizes = ("--set", "tokens=1", "--set", "sequences=1")
    done = cli("compile", "m", "--quantize", "lossless", "--arch", "sm_90a", *sizes)
    assert (done.returncode, done.stderr) == (0, "")
    assert "22 lossless weights" in done.stdout and "quantisation error" not in done.stdout
    steps = read_plan(tmp_path / "m.kime").programs[0].buckets[0].steps
    layer = [step.choice.split()[0] for step in steps if step.line.startswith("layer.1.")]
    assert layer == ["gemv", "split_attention", "gemv", "gemv", "gemv"]


@pytest.mark.parametrize("family", DECODERS)
def test_no_family_expands_a_matrix_on_hopper(tmp_path, family):
    pytest.importorskip("transformers")
    seeded_decoder(tmp_path, family, num_hidden_layers=1)
    spec = read_source(tmp_path, print, {"tokens": [1, 2048], "sequences": [8]}, quantize="lossless").spec
    assert sum(weight.lossless for weight in spec.weights) >= 5
    expanded = [task.output.shape for task in lower(spec).tasks if str(task.op) == "dequantize"]
    assert expanded in ([], [("tokens", 128)])  # the rows of a tied embedding


def test_a_folder_loses_no_bits_unasked(tmp_path):
    pytest.importorskip("transformers")
    seeded_decoder(tmp_path / "f16").half().save_pretrained(tmp_path / "f16")
    with pytest.raises(InputError, match=r"is for bf16, and .* would run in f16; .* --dtype bf16"):
        read_source(tmp_path / "f16", print, quantize="lossless")
    assert read_source(tmp_path / "f16", print, dtype="bf16", quantize="lossless").spec.weights
    quantized_decoder(tmp_path / "gptq", "gptq")
    with pytest.raises(InputError, match="quantised already"):
        read_source(tmp_path / "gptq", print, quantize="lossless")
