"""Seeded decoders on the CPU reference against transformers, and the configs that are refused."""

import json
from functools import partial

import pytest
import yaml

import kimectl
from kimectl import InputError
from kimectl.importers.card import read_card
from kimectl.importers.families import layer_condition
from kimectl.importers.folder import read_folder
from tests.decoder_folders import CHAT_TEMPLATE, DECODERS, EOS, assert_steps_accurate, seeded_decoder
from tests.model_folders import plan_of, seeded, write_json

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SMALL = {"tokens": 128, "sequences": 128}
TRAINED = {"original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | TRAINED
YARN = {"rope_type": "yarn", "factor": 4.0} | TRAINED
LONGROPE = {"type": "longrope", "short_factor": [1 + i / 8 for i in range(12)], "long_factor": [9.0] * 12}
MIXED = ["full_attention", "sliding_attention"]

assert_two_steps_accurate = partial(assert_steps_accurate, steps=[(40, 3), (1, 2)])


def loaded(folder, dtype="f32"):
    return kimectl.load(plan_of(folder, dtype, **SMALL), device="cpu")


def from_folder(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", trust_remote_code=False
    )


def edit_config(folder, *dropped, **fields):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in dropped}
    (folder / "config.json").write_text(json.dumps(kept | fields))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: each.clone() for name, each in safetensors.load_file(path).items()}
    safetensors.save_file(change(tensors), path, {"format": "pt"})


@pytest.mark.parametrize("family", DECODERS)
def test_each_family_is_as_accurate_as_transformers(family, tmp_path):
    original = seeded_decoder(tmp_path, family)
    for dtype in ("f32", "bf16", "f16"):
        assert_steps_accurate(loaded(tmp_path, dtype), original, dtype)


def test_the_comparison_fails_for_a_window_that_is_one_key_wider(tmp_path):
    original = seeded_decoder(tmp_path, "Mistral")
    edit_config(tmp_path, sliding_window=25)
    with pytest.raises(AssertionError, match="off by"):
        assert_two_steps_accurate(loaded(tmp_path, "bf16"), original, "bf16")


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "relu2", "rms_norm_eps": 0.01}),
        ("Llama", {"tie_word_embeddings": True, "num_key_value_heads": 4, "head_dim": 24}),
        ("Llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}),
        ("Mistral", {"sliding_window": None, "head_dim": 16}),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
        ("Qwen2", {"use_sliding_window": False, "sliding_window": 9, "max_window_layers": 0}),
        ("Qwen3", {"use_sliding_window": True, "sliding_window": 2, "layer_types": MIXED[::-1]}),
        ("Qwen3", {"attention_bias": True, "rope_parameters": YARN | {"rope_theta": 1e6}}),
        ("Qwen3Moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9}),
        ("Qwen3Moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("Qwen3Moe", {"mlp_only_layers": [0, 1]}),
        ("Gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "layer_types": MIXED}),
        ("Gemma2", {"attention_bias": True, "tie_word_embeddings": False}),
        ("Phi3", {"partial_rotary_factor": 0.75, "sliding_window": 30}),
        ("GPT2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 96, "activation_function": "relu"}),
        ("GPT2", {"scale_attn_weights": False, "n_head": 16, "tie_word_embeddings": False}),
    ],
)
def test_a_configs_options_are_honoured(family, config, tmp_path):
    original = seeded_decoder(tmp_path, family, **config)
    assert_two_steps_accurate(loaded(tmp_path), original)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("Llama", {"rope_theta": 500, "rope_scaling": None}),
        ("Llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("Llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
        ("Llama", {"rope_scaling": LLAMA3, "rope_theta": 5e5}),
        ("Qwen2", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False}}),
        ("Qwen2", {"rope_scaling": YARN | {"attention_factor": 0.8, "beta_fast": 8.0, "beta_slow": 2.0}}),
        ("Mistral", {"sliding_window": 9, "layer_types": MIXED, "head_dim": 32}),
        ("Phi3", {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}),
        ("Gemma2", {"hidden_act": "gelu"}),
        ("Phi3", {"rope_scaling": LONGROPE, "partial_rotary_factor": 0.75} | TRAINED),
    ],
)
def test_configs_in_the_spelling_of_transformers_4(family, fields, tmp_path):
    seeded_decoder(tmp_path, family)
    edit_config(tmp_path, "rope_parameters", "layer_types", "dtype", **fields)
    assert_two_steps_accurate(loaded(tmp_path), from_folder(tmp_path))


@pytest.mark.parametrize("family", DECODERS)
def test_absent_fields_have_transformers_defaults(family, tmp_path):
    kind = getattr(transformers, f"{family}Config")
    write_json(tmp_path / "bare/config.json", model_type=kind.model_type)
    kind().save_pretrained(tmp_path / "whole")
    bare, whole = (read_folder(tmp_path / name, config_only=True) for name in ("bare", "whole"))
    assert bare.card.maths == whole.card.maths and bare.card.generating == whole.card.generating


@pytest.mark.parametrize(
    ("fields", "longest", "window"),
    [
        ({"model_type": "mistral"}, 512, None),
        ({"model_type": "mistral", "sliding_window": 511}, 512, 511),
        ({"model_type": "gemma2", "sliding_window": 9}, 512, 9),
        ({"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2}}, 512, None),
        ({"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4}}, 2048, None),
        (
            {"model_type": "phi3", "head_dim": 24, "rope_scaling": LONGROPE | {"type": "su"}} | TRAINED,
            128,
            None,
        ),
    ],
)
def test_the_context_is_the_longest_for_which_the_plan_is_right(fields, longest, window, tmp_path):
    write_json(tmp_path / "config.json", max_position_embeddings=512, num_hidden_layers=2, **fields)
    model, warned = read_folder(tmp_path, config_only=True), []
    assert (model.card.generating.longest, model.card.packing.hole_span) == (longest, window)
    assert yaml.safe_load(model.text(None, False, warned.append))["dims"]["context"] == longest
    assert [f"past {longest} tokens" in each for each in warned] == [True] * (longest < 512)


def test_the_inputs_follow_the_dims_that_are_set(tmp_path):
    write_json(tmp_path / "config.json", model_type="llama", num_hidden_layers=1)
    model = read_folder(tmp_path, config_only=True)
    spec = model.spec(print, dims={"sequences": "4,512", "context": 130})
    shapes = {each.name: each.shape for each in spec.inputs}
    assert (shapes["previous_ids"], shapes["page_table"]) == ((512,), ("sequences", 3))
    with pytest.raises(InputError, match="context of 2048 tokens"):
        model.spec(print, dims={"context": 2049})


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}),
        ("llama", {"hidden_act": "xielu"}),
        ("llama", {"is_causal": False}),
        ("llama", {"attention_chunk_size": 64}),
        ("llama", {"num_kv_shared_layers": 1}),
        ("llama", {"per_layer_config": {"1": {"intermediate_size": 8}}}),
        ("llama", {"sliding_window": 64}),
        ("llama", {"layer_types": MIXED}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"num_key_value_heads": 5}),
        ("llama", {"head_dim": 512}),
        ("llama", {"head_dim": 33}),
        ("llama", {"num_hidden_layers": 10**9}),
        ("llama", {"rope_theta": 0}),
        ("llama", {"rope_scaling": "linear"}),
        ("llama", {"rope_scaling": {"rope_type": "proportional"}}),
        ("llama", {"rope_scaling": {"type": "linear"}}),
        ("llama", {"rope_scaling": LLAMA3 | {"high_freq_factor": 0.5}}),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
        ("gemma2", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}),
        ("gemma2", {"use_bidirectional_attention": True}),
        ("gemma2", {"attn_logit_softcapping": 0}),
        ("mistral", {"sliding_window": 0}),
        ("qwen2", {"layer_types": MIXED}),
        ("qwen3", {"layer_types": ["linear_attention"] * 2}),
        ("qwen3_moe", {"hidden_act": "gelu"}),
        ("qwen3_moe", {"num_experts_per_tok": 129}),
        ("qwen3_moe", {"mlp_only_layers": 1}),
        ("phi3", {"rope_scaling": LONGROPE}),
        ("phi3", {"rope_scaling": LLAMA3}),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}),
        ("phi3", {"partial_rotary_factor": 0.01}),
        ("gpt2", {"add_cross_attention": True}),
        ("gpt2", {"pruned_heads": {"0": [1]}}),
        ("gpt2", {"hidden_size": 64}),
        ("gpt2", {"n_head": 7}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model_type, fields, tmp_path):
    depth = {"n_layer" if model_type == "gpt2" else "num_hidden_layers": 2}
    write_json(tmp_path / "config.json", model_type=model_type, **depth | fields)
    with pytest.raises(InputError, match=rf"config\.json: `{next(iter(fields))}`"):
        read_folder(tmp_path, config_only=True)


def test_a_bias_that_the_config_does_not_explain_is_refused(tmp_path):
    seeded_decoder(tmp_path, "Qwen2")
    edit_config(tmp_path, model_type="llama", architectures=["LlamaForCausalLM"])
    with pytest.raises(InputError, match=r"q_proj\.bias' unused"):
        plan_of(tmp_path, **SMALL)


def test_a_tied_head_is_stored_once_under_either_name_unless_it_differs(tmp_path):
    seeded_decoder(tmp_path, "Qwen2")
    table = "model.embed_tokens.weight"
    for change, tied in (
        (lambda tensors: tensors | {"lm_head.weight": tensors[table].clone()}, True),
        (lambda tensors: tensors | {"lm_head.weight": -tensors[table]}, False),
        (lambda tensors: {name: each for name, each in tensors.items() if name != table}, True),
    ):
        edit_tensors(tmp_path, change)
        assert ("head" not in {each.name for each in plan_of(tmp_path, **SMALL).weights}) == tied
        assert_two_steps_accurate(loaded(tmp_path), from_folder(tmp_path))


def test_gpt2s_first_checkpoints_have_no_prefix_and_hold_their_masks(tmp_path):
    original = seeded_decoder(tmp_path, "GPT2")
    masks = {f"h.{layer}.attn.bias": torch.ones(1, 1, 8, 8).tril() for layer in range(2)}
    edit_tensors(tmp_path, lambda found: masks | {k.removeprefix("transformer."): found[k] for k in found})
    assert_two_steps_accurate(loaded(tmp_path), original)


def test_experts_saved_as_transformers_5_holds_them(tmp_path):
    original = seeded_decoder(tmp_path, "Qwen3Moe")
    original.save_pretrained(tmp_path, save_original_format=False)
    warned = []
    assert "gate_up_proj" in read_folder(tmp_path).text("bf16", False, warned.append) and "twice" in warned[0]
    assert_two_steps_accurate(loaded(tmp_path), original)


@pytest.mark.parametrize("family", ["Qwen2", "Qwen3Moe", "Phi3", "GPT2"])
def test_quantising_takes_the_layers_products_and_the_head(family, tmp_path):
    original = seeded_decoder(tmp_path, family)
    # Each row is then whole numbers of a power of two, which int8 holds exactly.
    for name, tensor in original.state_dict().items():
        if tensor.ndim > 1:
            rows = tensor.T if ".c_" in name else tensor
            rows.copy_((rows * 256).round().clamp(-127, 127) / 256)[..., 0] = 127 / 256
    original.save_pretrained(tmp_path)
    (tmp_path / "spec.yaml").write_text(read_folder(tmp_path).text(None, False, print, "int8"))
    plan = plan_of(tmp_path / "spec.yaml", None, tmp_path)
    whole = {each.name.split(".")[-1] for each in plan.weights if each.shape[1:] and not each.quantization}
    assert whole - {"places", "router_w"} == (set() if original.config.tie_word_embeddings else {"words"})
    assert_two_steps_accurate(kimectl.load(plan, device="cpu"), original, "bf16")


def test_an_encoder_is_not_quantised(tmp_path):
    seeded(tmp_path, "BertModel")
    with pytest.raises(InputError, match="--quantize is for decoders"):
        read_folder(tmp_path).text("f16", False, print, "int8")


def test_a_checkpoint_may_quantise_a_matrix_in_only_some_layers(tmp_path):
    original = seeded_decoder(tmp_path, "Phi3")
    name = "model.layers.1.mlp.gate_up_proj.weight"
    matrix = original.state_dict()[name]
    codes = (matrix * 256).round().clamp(-127, 127)
    matrix.copy_(codes / 256)
    scales = torch.full((len(codes), 1), 1 / 256)
    edit_tensors(tmp_path, lambda tensors: tensors | {name: codes.to(torch.int8), f"{name}_scale": scales})
    edit_config(
        tmp_path, quantization_config={"quant_method": "compressed-tensors", "format": "int-quantized"}
    )
    assert [each.source for each in plan_of(tmp_path, None, **SMALL).weights if each.quantization] == [name]
    assert_two_steps_accurate(loaded(tmp_path, "bf16"), original, "bf16")
    with pytest.raises(InputError, match="quantised in f32"):
        loaded(tmp_path, "f32")


def test_a_fine_tune_brings_its_weights_template_and_stop_ids(tmp_path):
    seeded_decoder(tmp_path / "base", rope_parameters=LLAMA3 | {"rope_theta": 5e5})
    tuned = seeded_decoder(tmp_path / "tuned", seed=1, rope_parameters=LLAMA3 | {"rope_theta": 5e5})
    edit_config(tmp_path / "tuned", "rope_parameters", rope_scaling=LLAMA3, rope_theta=5e5)
    edit_config(tmp_path / "tuned", max_position_embeddings=256)
    write_json(tmp_path / "tuned/generation_config.json", eos_token_id=[EOS, 9])
    plan = loaded(tmp_path / "base")
    assert read_card(plan.assets).generating.chat_template == CHAT_TEMPLATE
    (tmp_path / "tuned/chat_template.jinja").write_text("new")
    plan.refit(tmp_path / "tuned")
    assert_two_steps_accurate(plan, tuned)
    found = read_card(plan.assets).generating
    assert (found.longest, found.stop_ids, found.chat_template) == (256, (EOS, 9), "new")

    tuned.save_pretrained(tmp_path / "alone")
    plan.refit(tmp_path / "alone")
    found = read_card(plan.assets).generating
    assert (found.chat_template, found.special_tokens["eos_token"]) == ("new", "</s>")

    edit_config(tmp_path / "tuned", rope_scaling=LLAMA3 | {"factor": 32.0})
    with pytest.raises(InputError, match="`rope_scaling`"):
        plan.refit(tmp_path / "tuned")


def test_the_printed_spec_takes_the_folder_as_its_weights(tmp_path, cli):
    original = seeded_decoder(tmp_path / "tiny", "Gemma2")
    assert cli("init", "edited.yaml", "--model", "tiny").returncode == 0
    assert len((tmp_path / "edited.yaml").read_text().splitlines()) < 80
    plan = plan_of(tmp_path / "edited.yaml", None, tmp_path / "tiny")
    assert read_card(plan.assets).generating.stop_ids == (EOS,)
    assert_two_steps_accurate(kimectl.load(plan, device="cpu"), original)


def test_a_condition_holds_in_exactly_the_chosen_layers():
    for bits in range(1 << 6):
        holds = [bool(bits >> layer & 1) for layer in range(6)]
        assert [eval(layer_condition(holds), {"layer": layer}) for layer in range(6)] == holds


def test_a_refused_class_is_named_whole(tmp_path):
    write_json(tmp_path / "config.json", model_type="llama", architectures=["LlamaForSequenceClassification"])
    with pytest.raises(InputError, match="LlamaForSequenceClassification"):
        read_folder(tmp_path, config_only=True)
