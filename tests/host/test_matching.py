"""Which tensor gives which weight. Each tensor here is filled with a number of its own, which tells."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

import kimectl
from kimectl import InputError
from kimectl.plan.file import read_plan
from kimectl.spec.check import check_spec
from kimectl.tensorio.values import whole
from tests.host.sample_plans import plan_of

FC = {"w": "fc.weight", "b": "fc.bias"}
LAYER = {"w": "layers.0.fc.weight"}
MLP = {"up": "model.layers.0.mlp.up.weight", "down": "model.layers.0.mlp.down.weight"}
MLPS = [f"model.layers.{n}.{m}.weight" for n in (0, 1, 10) for m in ("mlp.up", "mlp.down", "attn.o")]


def plan_for(weights):
    fields = {name: {"from": each} if isinstance(each, str) else each for name, each in weights.items()}
    document = {"dtype": "f32", "inputs": {"x": [2]}, "ops": {"y": "x * 2"}}
    return plan_of(check_spec(document | {"weights": {n: {"shape": [2]} | fields[n] for n in fields}}, "s"))


@pytest.fixture
def refit_from(tmp_path):
    """The key that each weight came from. `keys` is a list, or a dict that gives some of the tensors."""

    def refit(kind, weights, keys, **options):
        names = list(keys)
        tensors = {key: np.full(2, index + 1, np.float32) for index, key in enumerate(names)}
        if isinstance(keys, dict):
            tensors |= {key: tensor for key, tensor in keys.items() if tensor is not None}
        source = tensors
        if kind == "file":
            save_file(tensors, source := tmp_path / "model.safetensors", options.pop("metadata", None))
        plan = kimectl.load(plan_for(weights), "cpu")
        if kind == "module":
            torch = pytest.importorskip("torch")
            from kimectl.torch import PlanModule

            PlanModule(plan).refit({key: torch.from_numpy(each) for key, each in tensors.items()}, **options)
        else:
            plan.refit(source, **options)
        plan.save(tmp_path / "plan.kime")
        saved = read_plan(tmp_path / "plan.kime")
        held = (weight for weight in saved.weights if weight.name in saved.values)
        return [names[int(n) - 1] for each in held for n in whole(each, saved.values[each.name]).flat[::2]]

    return refit


@pytest.fixture(params=["file", "dict", "module"])
def refit(request, refit_from):
    return lambda *given, **options: refit_from(request.param, *given, **options)


def under(prefix, names):
    return [prefix + name for name in names]


@pytest.mark.parametrize(
    ("weights", "wanted", "others"),
    [
        (FC, ["fc.weight", "fc.bias"], ["fc2.weight", "head.bias", "logit_scale", "ema.fc.weight"]),
        (FC, ["w", "b"], []),
        (FC, ["w", "fc.bias"], []),
        (FC, under("_orig_mod.", FC.values()), ["_orig_mod.head.weight"]),
        (FC, under("module._orig_mod.", FC.values()), []),
        (FC, under("module.", FC.values()), []),
        (FC, under("bert.", FC.values()), ["cls.predictions.bias"]),
        (FC, under("my_net.", FC.values()), ["my_net.head.weight"]),
        (FC, ["fc.weight", "fc.bias"], under("_orig_mod.", FC.values())),
        (FC, ["fc.gamma", "fc.beta"], []),
        (FC, ["bert.fc.gamma", "bert.fc.beta"], ["cls.bias"]),
        (FC, ["weight", "bias"], []),
        ({"g": "norm.gamma"}, ["norm.weight"], []),
        (LAYER, ["layers.0._orig_mod.fc.weight"], ["layers.1._orig_mod.fc.weight"]),
        (LAYER, ["model.layers.0.fc.weight"], ["model.layers.1.fc.weight", "lm_head.weight"]),
        ({"w": "_orig_mod.fc.weight"}, ["fc.weight"], ["head.weight"]),
        ({"w": "bert.fc.weight"}, ["fc.weight"], ["head.weight"]),
        ({"w": "my_net.layers.1.fc.weight"}, ["layers.1.fc.weight"], []),
        ({"w": "bert.attention.output.weight"}, ["attention.output.weight"], ["output.weight"]),
        ({"w": "model.norm.weight", "h": "lm_head.weight"}, ["norm.weight", "lm_head.weight"], []),
        ({"w": "fc.weight", "tied": "fc.weight"}, ["fc.weight", "tied"], []),
        ({"w": "fc.weight", "tied": "fc.weight"}, ["w", "tied"], []),
        ({"w": "block.gamma"}, ["block.gamma"], ["block.conv.weight", "block.norm.bias"]),
        ({"w": "table.0"}, ["table.0"], ["table.1"]),
    ],
)
def test_names_that_leave_no_doubt(refit, weights, wanted, others):
    assert refit(weights, others + wanted) == wanted


@pytest.mark.parametrize(
    ("weights", "keys", "message"),
    [
        (FC, under("model.", FC.values()) + under("ema.", FC.values()), "under 'ema.', 'model.'; only one"),
        (FC, under("layers.3.", FC.values()), "under 'layers.3.', which may be another layer"),
        (FC, under("layer3.", FC.values()), "under 'layer3.', which may be another layer"),
        (FC, [*under("vision.", FC.values()), "text.proj.weight"], "under 'vision.', which may be"),
        (
            {"w": "model.fc.weight"},
            ["fc.weight", "module.model.fc.weight"],
            "'module.', and without 'model.'",
        ),
        (FC, ["fc.weight", "module.fc.bias"], "lacks 1 of 2"),
        (LAYER, ["layers.1.fc.weight", "layers.2.fc.weight"], "under 'layers.' there is '1', '2'$"),
        (LAYER, ["layers.1.w"], "lacks 1 of 1"),
        (LAYER, ["layers.1.fc.weight", "w"], "does not take 'w', which beside .* may be something else"),
        ({"bias": "head.bias"}, ["fc.weight", "bias"], "does not take 'bias'"),
        ({"a": "fc.weight", "scale": "fc.weight"}, ["fc.weight", "fc2.weight", "scale"], "not take 'scale'"),
        ({"w": "mtp.layers.0.fc.weight"}, ["layers.0.fc.weight", "layers.1.fc.weight"], "lacks 1 of 1"),
        ({"w": "encoder.layers.0.fc.weight"}, ["decoder.layers.0.fc.weight"], "lacks 1 of 1"),
        ({"w": "decoder.layers.0.fc.weight"}, ["layers.0.fc.weight", "layers.1.fc.weight"], "lacks 1 of 1"),
        ({"w": "model.layers.9.norm.weight"}, ["layers.0.norm.weight", "norm.weight"], "lacks 1 of 1"),
        ({"w": "model.norm.weight"}, ["model.layers.0.weight", "norm.weight"], "lacks 1 of 1"),
        ({"w": "pool.norm.weight"}, ["layers.0.weight", "norm.weight"], "lacks 1 of 1"),
        ({"w": "output.dense.weight"}, ["attention.output.dense.weight", "up.weight"], "lacks 1 of 1"),
    ],
)
def test_a_prefix_picks_no_layer_and_no_sub_model(refit, weights, keys, message):
    with pytest.raises(InputError, match=message):
        refit(weights, keys)


def test_only_a_dict_may_be_one_modules_own(refit_from):
    assert refit_from("dict", MLP, ["up.weight", "down.weight"]) == ["up.weight", "down.weight"]
    with pytest.raises(InputError, match="lacks 2 of 2"):
        refit_from("file", MLP, ["up.weight", "down.weight"])


def test_a_partial_refit_shifts_names_only_by_a_wrapper(refit):
    assert refit(FC, ["module.fc.bias"], partial=True) == ["module.fc.bias"]
    with pytest.raises(InputError, match="lacks 2 of 2"):
        refit(FC, ["attention.fc.bias"], partial=True)


@pytest.mark.parametrize("prefix", ["model.layers.1.mlp.", "model.layers.1."])
@pytest.mark.parametrize("tool", ["", "_orig_mod."])
def test_a_given_prefix_replaces_that_of_the_spec(refit, prefix, tool):
    wanted = under(f"{tool}model.layers.1.mlp.", ["up.weight", "down.weight"])
    assert refit(MLP, under(tool, MLPS), prefix=prefix) == wanted


@pytest.mark.parametrize("prefix", ["model.layers.2.mlp.", "model.layers.1.attn.", "model.layers.1"])
def test_a_wrong_prefix_takes_nothing(refit, prefix):
    with pytest.raises(InputError, match="lacks 2 of 2"):
        refit(MLP, MLPS, prefix=prefix)


@pytest.mark.parametrize(
    ("source", "other", "suggested"),
    [
        ("layers.0.attn.q_proj.weight", "layers.0.attn.k_proj.weight", False),
        ("layers.0.mlp.up_proj.weight", "layers.0.mlp.gate_proj.weight", False),
        ("layers.1.fc.weight", "layers.11.fc.weight", False),
        ("block.fc1.weight", "block.fc2.weight", False),
        ("encoder.norm.weight", "decoder.norm.weight", False),
        ("bn.running_mean", "bn.running_var", False),
        ("LayerNorm.weight", "LayerNorm.beta", False),
        ("layer.0.fc.weight", "layers.0.fc.weight", True),
        ("layers.0.up_porj.weight", "layers.0.up_proj.weight", True),
        ("a.layernorm.weight", "a.LayerNorm.weight", True),
        ("fc.wieght", "fc.weight", True),
    ],
)
def test_a_hint_mends_only_a_slip(refit, source, other, suggested):
    with pytest.raises(InputError) as caught:
        refit({"w": source}, [other, "more.weight"])
    assert ("did you mean" in str(caught.value)) == suggested


@pytest.mark.parametrize(
    "extra",
    [
        "bias",
        "weight_scale",
        "weight_scale_inv",
        "input_scale",
        "weight_zero_point",
        "weight_g_idx",
        "pre_quant_scale",
        "v_input.weight",
        "hadamard",
        "gamma",
        "never_heard_of",
    ],
)
@pytest.mark.parametrize("prefix", ["", "module."])
def test_an_unused_tensor_is_refused_until_the_spec_ignores_it(refit, extra, prefix):
    keys = under(prefix, ["fc.weight", f"fc.{extra}", f"fc2.{extra}"])
    with pytest.raises(InputError, match=rf"leaves '{keys[1]}' unused.*`ignore: \[{extra}\]` to 'w'"):
        refit({"w": "fc.weight"}, keys)
    for ignore in ([extra], f"{extra[:2]}*"):
        assert refit({"w": {"from": "fc.weight", "ignore": ignore}}, keys) == keys[:1]


def test_ignore_holds_for_one_layer_and_is_no_part_of_the_key(refit):
    weights = {"w": {"from": "fc.weight", "ignore": "bias"}, "v": "fc2.weight"}
    with pytest.raises(InputError, match=r"'v' .* leaves 'fc2\.bias' unused"):
        refit(weights, ["fc.weight", "fc.bias", "fc2.weight", "fc2.bias"])
    assert plan_for(weights).key == plan_for(weights | {"w": "fc.weight"}).key


@pytest.mark.parametrize(("name", "extra"), [("w", "w_scale"), ("k", "k_scale"), ("w", "w_bias")])
def test_the_rule_holds_under_a_weights_own_name(refit, name, extra):
    with pytest.raises(InputError, match=f"leaves '{extra}' unused"):
        refit({name: "fc.weight"}, [name, extra])


@pytest.mark.parametrize(
    ("extra", "tensor"),
    [
        ("num_batches_tracked", np.array(7)),
        ("position_ids", np.arange(2)),
        ("rotary_emb.inv_freq", None),
        ("k_scale", None),
        ("v_scale", None),
        ("weight_shape", np.array([2])),
        ("weight_zero_point", np.zeros(2, np.int8)),
        ("input_zero_point", np.zeros(1, np.float32)),
        ("weight_g_idx", np.arange(64) // 32),
        ("weight_g_idx", np.full(64, -1)),
    ],
)
def test_harmless_tensors_pass(refit, extra, tensor):
    assert refit({"w": "fc.weight"}, {"fc.weight": None, f"fc.{extra}": tensor}) == ["fc.weight"]


@pytest.mark.parametrize(
    ("keys", "form"),
    [
        (["fc.qweight", "fc.qzeros", "fc.scales", "fc.g_idx"], "as GPTQ \\("),
        (["fc.qweight", "fc.qzeros", "fc.scales"], "GPTQ or AWQ"),
        (["model.fc.qweight", "model.fc.qzeros"], "GPTQ or AWQ"),
        (["fc.weight", "fc.weight.absmax", "fc.weight.quant_state.bitsandbytes__nf4"], "bitsandbytes' NF4"),
        (["fc.weight", "fc.SCB"], "bitsandbytes' int8"),
        (["fc.weight_blocks", "fc.weight_scales"], "MXFP4"),
        ({"fc.weight_packed": np.ones(1, np.uint8), "fc.weight_scale": np.ones(1, np.uint8)}, "MXFP4"),
        (["fc.weight", "fc.weight_scale", "fc.weight_scale_2"], "NVFP4"),
        (["fc.weight", "fc.lora_A.weight", "fc.lora_B.weight"], "LoRA.*merge_and_unload"),
        (["fc.base_layer.weight", "fc.lora_A.default.weight"], "LoRA"),
        (["fc.weight", "base_model.model.fc.lora_A.weight"], "LoRA"),
        (["fc.weight_g", "fc.weight_v"], "weight norm"),
        (["fc.parametrizations.weight.original0"], "weight norm"),
    ],
)
@pytest.mark.parametrize("partial", [False, True])
def test_other_forms_are_refused_by_name(refit, keys, form, partial):
    keys = (keys if isinstance(keys, dict) else dict.fromkeys(keys)) | {"norm.weight": None}
    with pytest.raises(InputError, match=form):
        refit({"w": "fc.weight", "g": "norm.weight"}, keys, partial=partial)


def test_an_adapter_is_seen_from_under_a_prefix(refit):
    keys = [*MLPS, "base_model.model.model.layers.1.mlp.up.lora_A.weight"]
    with pytest.raises(InputError, match="LoRA"):
        refit(MLP, keys, prefix="model.layers.1.")
    assert refit(MLP, keys, prefix="model.layers.0.") == list(MLP.values())


def test_an_adapter_is_seen_beside_a_name_with_no_layer(refit):
    with pytest.raises(InputError, match="LoRA"):
        refit({"w": "w"}, ["w", "w.lora_A.weight"])


def test_the_config_tells_awq_from_gptq(refit_from, tmp_path):
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "awq"}}')
    with pytest.raises(InputError, match="quantised as AWQ"):
        refit_from("file", FC, ["fc.qweight"])


def test_experts(refit):
    stack = {"shape": [2, 2], "from": "experts.*.up.weight"}
    keys = [f"model.experts.{index}.{name}.weight" for name in ("up", "down") for index in range(3)]
    assert refit({"w": stack | {"shape": [3, 2]}}, keys) == keys[:3]
    with pytest.raises(InputError, match=rf"takes 2 experts, and leaves '{keys[2]}'.*\[surplus_experts\]"):
        refit({"w": stack}, keys)
    some = {"w": stack | {"ignore": "surplus_experts"}}
    assert refit(some, [*keys, "model.experts.2.up.bias"]) == keys[:2]
    with pytest.raises(InputError, match=r"leaves 'model\.experts\.1\.up\.bias' unused"):
        refit(some, [*keys, "model.experts.1.up.bias"])
    with pytest.raises(InputError, match=r"is absent, but its layer has 'experts\.1\.up\.weight'"):
        refit({"w": stack, "b": "b"}, ["b", "experts.1.up.weight"], partial=True)


@pytest.mark.parametrize("kind", ["dict", "module"])
@pytest.mark.parametrize(
    ("weights", "keys", "partial", "message"),
    [
        ({"w": "a.w", "bias": "b.bias"}, ["w", "bais"], True, "no weight 'bais'; did you mean 'bias'"),
        (FC, ["w", "b", "c"], False, "no weight 'c'; its weights are 'w', 'b'"),
        (FC, ["fc.weight", "offset"], True, "no weight 'offset'"),
        (FC, ["fc.weight", "fc.bais"], True, "'fc.bais' unused"),
        (MLP, [MLP["up"], "model.layers.0.mlp.dwon.weight"], True, f"did you mean '{MLP['down']}'"),
        (MLP, [MLP["up"], "model.layers.0.down.weight"], True, "no weight 'model.layers.0.down.weight'"),
        (MLP, [MLP["up"], "model.layers.1.mlp.down.weight"], True, "no weight 'model.layers.1.mlp.down"),
        (FC, ["w", "fc.weight"], True, "'w' is given twice"),
        ({"w": "fc.weight", "v": "w"}, ["w"], True, "both a weight's name and another weight's source"),
        (FC, ["w"], False, "lacks 1 of 2 weights:\n.*'b'.*\npass partial=True"),
        (FC, [], True, "lacks 2 of 2"),
    ],
)
def test_a_small_dict_holds_no_wrong_key(refit_from, kind, weights, keys, partial, message):
    with pytest.raises(InputError, match=message):
        refit_from(kind, weights, keys, partial=partial)


def test_a_partial_refit_ignores_other_layers(refit):
    keys = [key for key in MLPS if "down" not in key]
    assert refit(MLP, [*keys, "cls_token"], partial=True) == [MLP["up"]]
    assert refit(MLP, [MLP["up"], "model.layers.1.mlp.up.weight"], partial=True) == [MLP["up"]]


def test_tied_tensors_under_their_other_names(refit_from):
    metadata = {"format": "pt", "head.weight": "embed.weight"}
    assert refit_from("file", {"w": "head.weight"}, ["embed.weight"], metadata=metadata) == ["embed.weight"]


HEAD, TIED = "lm_head.weight", {"tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("config", "source", "keys", "wanted"),
    [
        (TIED, HEAD, ["model.embed_tokens.weight"], 0),
        (TIED, "model.embed_tokens.weight", [HEAD], 0),
        (TIED, HEAD, ["encoder.embed_tokens.weight", "shared.weight"], 1),
        (TIED, HEAD, ["module.model.embed_tokens.weight", f"module.{HEAD}"], 1),
        ({"text_config": TIED}, HEAD, ["model.language_model.embed_tokens.weight"], 0),
        ({"architectures": ["GPT2LMHeadModel"]}, HEAD, ["wpe.weight", "wte.weight"], 1),
        ({"architectures": ["LlamaModel"]}, HEAD, ["embed_tokens.weight"], "lacks"),
        ({"tie_word_embeddings": False}, HEAD, ["model.embed_tokens.weight"], "lacks"),
        (TIED, HEAD, ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"], "lacks"),
        (TIED, f"draft.{HEAD}", ["model.embed_tokens.weight"], "lacks"),
        (TIED, HEAD, ["wte.weight", "wte.weight_scale"], "'wte.weight_scale' unused"),
        (TIED, HEAD, ["wte.weight", "lm_head.bias"], "'lm_head.bias' unused"),
        (TIED, HEAD, ["wte.weight", "lm_head.qweight"], "GPTQ"),
        ([], HEAD, ["wte.weight"], "config.json is not a model's config"),
    ],
)
def test_a_head_that_the_config_ties(refit_from, tmp_path, config, source, keys, wanted):
    (tmp_path / "config.json").write_text(json.dumps(config))
    if isinstance(wanted, int):
        assert refit_from("file", {"w": source}, keys) == [keys[wanted]]
    else:
        with pytest.raises(InputError, match=re.escape(wanted)):
            refit_from("file", {"w": source}, keys)


def test_the_config_names_the_base_models_prefix(refit_from, tmp_path):
    keys = ["wav2vec2.fc.weight", "wav2vec2.fc.bias", "head.weight"]
    with pytest.raises(InputError, match="lacks 2 of 2"):
        refit_from("file", FC, keys)
    (tmp_path / "config.json").write_text('{"model_type": "wav2vec2"}')
    assert refit_from("file", FC, keys) == keys[:2]


def test_another_programs_config_does_not_stop_a_refit(refit_from, tmp_path):
    (tmp_path / "config.json").write_text("// not JSON")
    assert refit_from("file", FC, ["fc.bias"], partial=True) == ["fc.bias"]


def test_names_reach_a_message_without_control_characters(refit):
    for keys in (["fc.weight", "fc.\x1b[2J"], ["\x1b[2J.weight", "a.b"], ["\x1b1.fc.weight"]):
        with pytest.raises(InputError, match=r"\\x1b") as caught:
            refit({"w": "fc.weight"}, keys)
        assert "\x1b" not in str(caught.value)
