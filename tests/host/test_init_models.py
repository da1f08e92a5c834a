"""The specs that `init` writes, beside the blocks of tiny seeded models from transformers."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kimectl.base.errors import InputError
from kimectl.cli.app import app
from kimectl.spec.load import load_spec
from tests.host.sample_plans import plan_of

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from kimectl.torch import PlanModule  # noqa: E402

COMMON = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 32}
ENCODER = COMMON | {"intermediate_size": 48}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
OPT = COMMON | {"ffn_dim": 48, "word_embed_proj_dim": 16}
T5 = {"d_model": 16, "d_ff": 48, "d_kv": 8, "num_heads": 2, "num_layers": 2, "vocab_size": 32}
VISION = ENCODER | {"image_size": 8, "patch_size": 4}
TOKENS = {"input_ids": torch.arange(3, 9)[None]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(family, **options):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **options)).eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(0, 0.5)
    model.save_pretrained("model")
    return model


def started(*words):
    """In f32, so that the two forms of GELU can be told apart."""
    CliRunner().invoke(app, ["init", "--weights", "model", *words], catch_exceptions=False)
    text = Path("spec.yaml").read_text()
    assert "guess" not in text
    Path("spec.yaml").write_text(text.replace("dtype: bf16", "dtype: f32"))
    module = PlanModule(plan_of(load_spec("spec.yaml")), "cpu")
    module.plan.refit("model")
    return module


def assert_agrees(module, model, run):
    """What enters the block's first product and leaves its last, while `run` calls the model."""
    layers = [each.source.removesuffix(".weight") for each in module.plan.weights if len(each.shape) == 2]
    seen = []
    for name in (layers[0], layers[-1]):
        model.get_submodule(name).register_forward_hook(lambda _, x, y: seen.append((x[0], y.clone())))
    run()
    x, y = seen[0][0].flatten(0, -2), seen[1][1].flatten(0, -2)
    assert (module(x) - y).norm() < 1e-5 * y.norm()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, DECODER) for family in ("llama", "gemma", "gemma2", "gemma3_text", "phi", "starcoder2")),
        ("opt", OPT),
        ("opt", OPT | {"activation_function": "gelu"}),
        ("gpt2", COMMON),
        ("bloom", COMMON),
        ("gpt_neox", ENCODER),
        ("persimmon", ENCODER),
        ("bert", ENCODER),
        *(("t5", T5 | {"feed_forward_proj": name}) for name in ("relu", "gated-gelu", "gated-silu")),
        *(
            ("llama", DECODER | {"hidden_act": name})
            for name in ("gelu_fast", "gelu_10", "quick_gelu", "relu6", "hardswish", "leaky_relu", "linear")
        ),
    ],
)
def test_the_block_is_the_models(family, options):
    model = saved(family, **options)
    inputs = TOKENS | ({"decoder_input_ids": TOKENS["input_ids"]} if family == "t5" else {})
    assert_agrees(started(), model, lambda: model(**inputs))


@pytest.mark.parametrize("tower", ["text", "vision"])
def test_each_tower_has_its_own_activation(tower):
    model = saved("clip", text_config=ENCODER | {"hidden_act": "relu"}, vision_config=VISION)
    module = started("--match", f"{tower}_model")
    assert_agrees(module, model, lambda: model(**TOKENS, pixel_values=torch.randn(1, 3, 8, 8)))


def test_gemmas_first_configs_mean_the_tanh_form():
    model, path = saved("gemma", **DECODER), Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_act": "gelu"}))
    assert_agrees(started(), model, lambda: model(**TOKENS))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"hidden_act": "laplace"}, "names the activation 'laplace'"),
        ("llama", {"swiglu_limit": 7.0}, "sets `swiglu_limit`"),
        ("bitnet", {}, r"'layers\.0\.mlp\.ffn_sub_norm\.weight' inside its feed-forward block"),
    ],
)
def test_a_block_that_it_cannot_write_is_refused(family, options, message):
    saved(family, **DECODER | options)
    with pytest.raises(InputError, match=message):
        started()
    assert not Path("spec.yaml").exists()


def test_the_spec_takes_any_layer_of_a_state_dict():
    model, x = saved("gemma", **DECODER), torch.randn(4, 16)
    module = started()
    with_head = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    for layer, state, options in [
        (1, model.state_dict(), {"prefix": "layers.1.mlp."}),
        (0, with_head, {}),
        (1, with_head, {"prefix": "model.layers.1."}),
        (0, model.layers[0].mlp.state_dict(), {}),
        (1, with_head, {"dims": {"layer": 1}}),
    ]:
        module.refit(state, **options)
        torch.testing.assert_close(module(x), model.layers[layer].mlp(x), rtol=1e-4, atol=1e-4)
