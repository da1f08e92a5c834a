"""Whole models' adapters, as PEFT itself saves and merges them."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.checkpoints.loading import load_values
from kimectl.checkpoints.refit import refit
from kimectl.plan.file import read_plan
from kimectl.spec.check import check_spec
from kimectl.tensorio.safetensors import read_tensors, write_tensors
from kimectl.tensorio.values import values_sha256
from tests.adapters import adapted, assert_same_weights, held, merged
from tests.decoder_folders import seeded_decoder
from tests.model_folders import assert_accurate, batch_for, plan_of, seeded

pytest.importorskip("peft")

TEXT = "BertForSequenceClassification"
ATTENTION = ["q_proj", "v_proj"]
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The folder, the model and the plan of a family."""
    made = {}

    def of(family):
        if family not in made:
            folder = tmp_path_factory.mktemp(family)
            model = seeded(folder, family) if "For" in family else seeded_decoder(folder, family)
            made[family] = folder, model, plan_of(folder)
        return made[family]

    return of


def filled(plan, path):
    return replace(plan, values=load_values(plan.weights, path))


def respecified(plan, change):
    document = json.loads(json.dumps(plan.spec))
    change(document)
    return replace(plan, spec=document, weights=check_spec(document, "edited").weights, values={})


def add_head(document, entry):
    document["weights"]["head"] = document["weights"]["words"] | entry
    document["ops"]["logits"] = json.loads(
        json.dumps(document["ops"]["logits"]).replace("words", "cast(head, f32)")
    )


CASES = {
    "plain": ("Llama", {"target_modules": ATTENTION}),
    "rsLoRA on every layer": ("Llama", {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": (
        "Llama",
        {
            "target_modules": r".*\.(q|o|up)_proj",
            "use_rslora": True,
            "rank_pattern": {"^model.layers.1.self_attn.q_proj": 2, "q_proj": 8, "p_proj": 3},
            "alpha_pattern": {r"layers\.0\..*o_proj": 40, "mlp.up_proj": 0.5},
        },
    ),
    "some layers": (
        "Llama",
        {"target_modules": ATTENTION, "layers_to_transform": [1], "exclude_modules": ["v_proj"]},
    ),
    "embedding and head": ("Llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "saved modules": ("Llama", {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "norm"]}),
    "DoRA": ("Llama", {"target_modules": ["embed_tokens", "q_proj", "down_proj"], "use_dora": True}),
    "trained biases": ("Qwen2", {"target_modules": ATTENTION, "bias": "all"}),
    "biases of its own": ("Qwen2", {"target_modules": ATTENTION, "lora_bias": True}),
    "tied and saved": (
        "Qwen2",
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "fused": ("Phi3", {"target_modules": ["qkv_proj", "gate_up_proj", "o_proj"]}),
    "fan_in_fan_out": ("GPT2", {"target_modules": "all-linear", "bias": "lora_only"}),
    "fan_in_fan_out, all square": ("GPT2", {"target_modules": ["attn.c_proj", "wpe"]}),
    "fan_in_fan_out with DoRA": ("GPT2", {"target_modules": ["c_proj", "c_fc"], "use_dora": True}),
    "stacks": (
        "Qwen3Moe",
        {"target_modules": ATTENTION, "target_parameters": STACKS, "rank_pattern": {"gate_up_proj": 2}},
    ),
    "one stack": ("Qwen3Moe", {"target_modules": [], "target_parameters": STACKS[1:]}),
    "stacks and routers": ("Qwen3Moe", {"target_modules": ["gate", "gate_proj", "up_proj", "down_proj"]}),
    "a classifier": (TEXT, {"task_type": "SEQ_CLS", "bias": "all"}),
    "convolutions": ("ResNetForImageClassification", {"target_modules": ["convolution"]}),
    "convolutions with DoRA": (
        "ResNetForImageClassification",
        {"target_modules": ["convolution"], "use_dora": True},
    ),
    **{
        f"started as {start}": ("Llama", {"target_modules": ATTENTION, "init_lora_weights": start})
        for start in ("gaussian", "orthogonal", "mica", "nora")
    },
}


@pytest.mark.parametrize(("family", "config"), CASES.values(), ids=CASES)
def test_the_weights_are_those_that_peft_merges(base, tmp_path, family, config):
    folder, model, plan = base(family)
    merged(adapted(model, tmp_path / "adapter", **config)).save_pretrained(tmp_path / "merged")
    found = refit(plan, folder, lora=tmp_path / "adapter")
    assert_same_weights(found, filled(plan, tmp_path / "merged"), plan)
    assert found.key == plan.key


def test_a_loaded_model_gives_what_the_unmerged_adapter_does(base, tmp_path):
    folder, model, plan = base(TEXT)
    tuned = adapted(model, tmp_path, task_type="SEQ_CLS", target_modules="all-linear", bias="all")
    loaded, batch = kimectl.load_model(plan, device="cpu"), batch_for(model, (9, 4))
    for weights in (folder, model.state_dict()):
        loaded.plan.refit(weights, lora=tmp_path)
        assert_accurate(loaded(**batch), tuned, batch)
        loaded.plan.refit(weights)
        assert_accurate(loaded(**batch), model, batch)


def test_an_adapter_brings_the_classifier_that_its_base_lacks(base, tmp_path):
    _, model, plan = base(TEXT)
    merged(adapted(model, tmp_path / "adapter", task_type="SEQ_CLS")).save_pretrained(tmp_path / "merged")
    model.bert.save_pretrained(tmp_path / "bare")
    found = refit(plan, tmp_path / "bare", lora=tmp_path / "adapter")
    assert_same_weights(found, filled(plan, tmp_path / "merged"), plan)


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ATTENTION, "modules_to_save": ["lm_head"]},
    ],
    ids=["embedding", "head", "saved head"],
)
def test_half_of_a_tied_pair_changes_only_where_the_plan_holds_both(base, tmp_path, config):
    import torch

    folder, model, plan = base("Qwen2")
    tuned = adapted(model, tmp_path, **config)
    with pytest.raises(InputError, match=r"tied tensors differ.*'words'"):
        refit(plan, folder, lora=tmp_path)
    with torch.no_grad():
        words = tuned.get_input_embeddings()(torch.arange(model.config.vocab_size))
        head = tuned.get_output_embeddings()(torch.eye(model.config.hidden_size)).T
    # A head of another type is a weight of its own, as a quantised one is.
    for entry in ({"from": "lm_head.weight"}, {"dtype": "f16"}):
        found = held(refit(respecified(plan, partial(add_head, entry=entry)), folder, lora=tmp_path))
        assert np.abs(found["words"] - found["head"]).max() > 1e-2
        np.testing.assert_allclose(found["words"], words, atol=1e-6, equal_nan=False)
        np.testing.assert_allclose(found["head"], head, atol=1e-3, equal_nan=False)


def test_a_tied_pair_that_shares_its_adapter_gets_it_once(base, tmp_path):
    import torch

    folder, model, plan = base("Qwen2")
    tuned = adapted(model, tmp_path, target_modules=["embed_tokens", "lm_head"], ensure_weight_tying=True)
    with torch.no_grad():
        head = tuned.get_output_embeddings()(torch.eye(model.config.hidden_size)).T
    found = held(refit(plan, folder, lora=tmp_path))["words"]
    np.testing.assert_allclose(found, head, atol=1e-6, equal_nan=False)
    assert np.abs(found - held(plan)["words"]).max() > 1e-2


def test_an_untied_head_leaves_gpt2s_flag_wrong_for_its_square_layers(tmp_path):
    model = seeded_decoder(tmp_path / "base", "GPT2", tie_word_embeddings=False)
    plan = plan_of(tmp_path / "base")
    merged(adapted(model, tmp_path / "a", target_modules=["c_proj", "lm_head"])).save_pretrained(
        tmp_path / "m"
    )
    assert not json.loads((tmp_path / "a/adapter_config.json").read_text())["fan_in_fan_out"]
    assert_same_weights(
        refit(plan, tmp_path / "base", lora=tmp_path / "a"), filled(plan, tmp_path / "m"), plan
    )
    adapted(model, tmp_path / "b", target_modules=["attn.c_proj", "lm_head"])
    with pytest.raises(InputError, match="either way round"):
        refit(plan, tmp_path / "base", lora=tmp_path / "b")


def test_experts_merge_from_a_plan_and_from_an_adapter_of_single_experts(base, tmp_path):
    folder, model, plan = base("Qwen3Moe")
    merged(adapted(model, tmp_path / "a", target_modules=[], target_parameters=STACKS[1:])).save_pretrained(
        tmp_path / "merged"
    )
    wanted = filled(plan, tmp_path / "merged")
    plan.save(tmp_path / "base.kime")
    assert_same_weights(refit(plan, tmp_path / "base.kime", lora=tmp_path / "a"), wanted, plan)
    # As PEFT saved them while each expert was a module.
    stacked, count = read_tensors(tmp_path / "a/adapter_model.safetensors"), model.config.num_experts
    single = {
        key.replace(".lora_", f".{index}.down_proj.lora_"): (
            np.split(array, count)[index] if "lora_A" in key else array[:, index::count]
        )
        for key, array in stacked.items()
        for index in range(count)
    }
    write_tensors(tmp_path / "a/adapter_model.safetensors", single)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "target_modules": ["down_proj"]}
    (tmp_path / "a/adapter_config.json").write_text(json.dumps(config))
    for weights in (folder, tmp_path / "base.kime"):
        assert_same_weights(refit(plan, weights, lora=tmp_path / "a"), wanted, plan)


def test_transformers_state_dict_gives_experts_from_its_stacks(base, tmp_path):
    folder, model, plan = base("Qwen3Moe")
    adapted(model, tmp_path / "a", target_modules=ATTENTION, target_parameters=STACKS)
    loaded, tensors = kimectl.load(replace(plan, values={}), "cpu"), model.state_dict()
    loaded.refit(tensors, lora=tmp_path / "a")
    loaded.save(tmp_path / "tuned.kime")
    assert_same_weights(read_plan(tmp_path / "tuned.kime"), refit(plan, folder, lora=tmp_path / "a"), plan)
    scales = {"model.layers.0.mlp.experts.down_proj_scale": np.ones(4)}
    with pytest.raises(InputError, match="lacks 3 of"):
        loaded.refit(tensors | scales)


@pytest.mark.parametrize(("family", "stacks"), [("Qwen2", None), ("Qwen3Moe", STACKS)])
def test_quantised_weights_get_the_codes_of_the_merged_model(base, tmp_path, family, stacks):
    folder, model, _ = base(family)

    def quantise(block):
        for name, entry in block.get("weights", {}).items():
            if name in ("q_w", "gates_w", "downs_w"):
                entry["quantize"] = "int4"
        for inner in block["ops"].values():
            if isinstance(inner, dict) and "ops" in inner:
                quantise(inner)

    plan = respecified(plan_of(folder, "bf16"), quantise)
    tuned = adapted(model, tmp_path / "a", target_modules=ATTENTION, target_parameters=stacks)
    merged(tuned.double()).save_pretrained(tmp_path / "merged")
    found, wanted = refit(plan, folder, lora=tmp_path / "a"), filled(plan, tmp_path / "merged")
    assert any(weight.quantization and weight.adapted for weight in found.weights)
    for weight in plan.weights:
        assert values_sha256(weight, found.values[weight.name]) == values_sha256(
            weight, wanted.values[weight.name]
        )
    filled(plan, folder).save(tmp_path / "small.kime")
    with pytest.raises(InputError, match=r"holds only quantised.*unquantised model"):
        refit(plan, tmp_path / "small.kime", lora=tmp_path / "a")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"init_lora_weights": "pissa"}, "`init_lora_weights` is 'pissa'"),
        ({"init_lora_weights": "olora"}, "`init_lora_weights` is 'olora'"),
        ({"trainable_token_indices": [3]}, "`trainable_token_indices` is"),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "`alora_invocation_tokens` is"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "`layer_replication` is"),
    ],
)
def test_what_a_sum_cannot_give_is_refused_by_name(base, tmp_path, config, cause):
    folder, model, plan = base("Llama")
    adapted(model, tmp_path, target_modules=ATTENTION, **config)
    with pytest.raises(InputError, match=f"adapter_config.json: {cause}"):
        refit(plan, folder, lora=tmp_path)


def test_other_methods_and_pickles_are_refused(base, tmp_path):
    import copy

    import peft

    folder, model, plan = base("Llama")
    peft.get_peft_model(copy.deepcopy(model), peft.IA3Config()).save_pretrained(tmp_path / "ia3")
    with pytest.raises(InputError, match="`peft_type` is 'IA3'"):
        refit(plan, folder, lora=tmp_path / "ia3")
    adapted(model, tmp_path / "safe").save_pretrained(tmp_path / "pickled", safe_serialization=False)
    with pytest.raises(InputError, match=r"adapter_model\.bin is a pickle"):
        refit(plan, folder, lora=tmp_path / "pickled")


def test_the_command_swaps_adapters_in_place(base, tmp_path, cli):
    folder, model, plan = base("Llama")
    plan.save(tmp_path / "model.kime")
    adapted(model, tmp_path / "first", target_modules="all-linear")
    merged(adapted(model, tmp_path / "second", 2, target_modules=ATTENTION)).save_pretrained(
        tmp_path / "merged"
    )
    assert "merged first into 14" in cli("refit", "model.kime", "--weights", folder, "--lora", "first").stdout
    assert (
        "merged second into 4" in cli("refit", "model.kime", "--weights", folder, "--lora", "second").stdout
    )
    assert_same_weights(read_plan(tmp_path / "model.kime"), filled(plan, tmp_path / "merged"), plan)
    assert "--lora needs --weights" in cli("refit", "model.kime", "--lora", "first").stderr
