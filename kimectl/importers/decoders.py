"""Each decoder's config, as the checked values that its template takes. Defaults are transformers'."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from kimectl.checkpoints.starter import ACTIVATIONS
from kimectl.importers.card import GENERATION, Generating, Packing
from kimectl.importers.families import (
    MOST_LAYERS,
    Family,
    Network,
    full_layers,
    layer_condition,
    read_activation,
)
from kimectl.importers.fields import Fields
from kimectl.importers.rotary import read_rotary
from kimectl.ir.ops.products import MOST_GROUPS
from kimectl.ir.ops.sequences import LARGEST_HEAD

_LONGEST = 1 << 20  # a step's page table has room for the whole context, for each sequence

_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "eos_token_id": 2,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "eos_token_id": None,
}
_QWEN3_MOE = _QWEN | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
}
_GEMMA2 = _LLAMA | {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "final_logit_softcapping": 30,
    "attn_logit_softcapping": 50,
    "eos_token_id": 1,
}
_PHI3 = _LLAMA | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 32000,
}
# What the template does unless a family says otherwise.
_PLAIN = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias", "qk_norm", "gemma", "fused"), False)
_PLAIN |= dict.fromkeys(("softcap", "final_softcap", "query_scalar", "experts"), False)


def _layers(config: Fields, key: str, default: int | None = None) -> int:
    if (layers := config.size(key, default)) > MOST_LAYERS:
        raise config.error(key, f"past the limit of {MOST_LAYERS}")
    return layers


def _refuse_variants(config: Fields) -> None:
    """transformers reads these from any model's config."""
    config.refuse(is_causal=True, is_encoder_decoder=False, add_cross_attention=False, pruned_heads=None)
    config.refuse(attention_chunk_size=None, num_kv_shared_layers=0, per_layer_config=None)


def _head_size(config: Fields, key: str, size: int) -> int:
    if not 0 < size <= LARGEST_HEAD:
        raise config.error(key, f"so a head has {size} columns, and attention takes 1 to {LARGEST_HEAD}")
    return size


def _rotary_decoder(config: Fields, sliding: list[bool], **features: Any) -> Network:
    """Llama and its relatives. `sliding` says which layers have the config's window, if it has one."""
    _refuse_variants(config)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if heads % (kv_heads := config.size("num_key_value_heads", heads)):
        raise config.error(
            "num_key_value_heads", f"which does not divide the `num_attention_heads` of {heads}"
        )
    stating = "head_dim" if config.get("head_dim") else "num_attention_heads"
    head_size = _head_size(config, stating, config.size("head_dim", max(hidden // heads, 1)))
    if head_size % 2:
        raise config.error(stating, f"so a head has {head_size} columns, and RoPE turns them in pairs")
    stated = config.unrecorded().size("max_position_embeddings", least=2)
    rotary = read_rotary(config, head_size, stated, is_phi=features.get("fused", False))
    longest = min(rotary.longest, _LONGEST)

    if full_layers(config, [not each for each in sliding]) != [not each for each in sliding]:
        raise config.error("layer_types", "which this model's layers do not follow")
    window = config.unrecorded().size("sliding_window") if any(sliding) else longest
    sliding = [each and window < longest for each in sliding]
    config.taken["layer_types"] = ["sliding_attention" if each else "full_attention" for each in sliding]
    config.taken["sliding_window"] = window if any(sliding) else None

    values: dict[str, Any] = _PLAIN | {
        "vocabulary": config.size("vocab_size"),
        "layers": len(sliding),
        "hidden": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "inner": config.size("intermediate_size"),
        "eps": config.number("rms_norm_eps", 1e-6),
        "context": longest,
        "window": config.taken["sliding_window"],
        "is_sliding": "" if all(sliding) else layer_condition(sliding),
        "rotary": rotary,
        "frequencies": None if rotary.slowing is None else [str(np.float32(f)) for f in rotary.frequencies],
        **features,
    }
    if "activation" not in values:
        values["activation"] = read_activation(config, "hidden_act", "silu")
    if rotary.longest < stated:
        values["caveat"] = (
            f"changes its RoPE's frequencies past {longest} tokens, so the plan takes no longer sequence"
        )
    return Network(values, Packing(longest, hole_span=values["window"]), Generating(longest))


def _all_layers(config: Fields, slide: object) -> list[bool]:
    return [bool(slide)] * _layers(config, "num_hidden_layers")


def _typed_layers(config: Fields, usual: list[bool]) -> list[bool]:
    return [not full for full in full_layers(config, [not each for each in usual])]


def _attention_bias(config: Fields) -> dict[str, bool]:
    return dict.fromkeys(("qkv_bias", "out_bias"), config.flag("attention_bias", False))


def _llama(config: Fields, tensors: Container[str]) -> Network:
    # Its layers ignore a window, but transformers' cache does not.
    if config.get("sliding_window") is not None:
        sizes = config.unrecorded()
        if sizes.size("sliding_window") < sizes.size("max_position_embeddings"):
            config.refuse(sliding_window=None)
    biases = _attention_bias(config) | {"mlp_bias": config.flag("mlp_bias", False)}
    return _rotary_decoder(config, _all_layers(config, False), **biases)


def _mistral(config: Fields, tensors: Container[str]) -> Network:
    usual = _all_layers(config, config.get("sliding_window") is not None)
    return _rotary_decoder(config, _typed_layers(config, usual))


def _qwen_slides(config: Fields) -> bool:
    return config.unrecorded().flag("use_sliding_window", False) and config.get("sliding_window") is not None


def _qwen_layers(config: Fields) -> list[bool]:
    first, slides = config.unrecorded().size("max_window_layers", 28, least=0), _qwen_slides(config)
    usual = [each and layer >= first for layer, each in enumerate(_all_layers(config, slides))]
    if any(sliding := _typed_layers(config, usual)) and not slides:
        raise config.error("layer_types", "but there is no window without `use_sliding_window`")
    return sliding


def _qwen2(config: Fields, tensors: Container[str]) -> Network:
    return _rotary_decoder(config, _qwen_layers(config), qkv_bias=True)


def _qwen3(config: Fields, tensors: Container[str]) -> Network:
    return _rotary_decoder(config, _qwen_layers(config), qk_norm=True, **_attention_bias(config))


def _qwen3_moe(config: Fields, tensors: Container[str]) -> Network:
    sliding = _all_layers(config, _qwen_slides(config))
    key = "num_experts" if config.get("num_experts") is not None else "num_local_experts"
    count = config.taken["num_experts"] = config.unrecorded().size(key, 128, least=0)
    if count > MOST_GROUPS:
        raise config.error(key, f"past the limit of {MOST_GROUPS}")
    step, listed = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    if not isinstance(listed, list) or not all(type(layer) is int for layer in listed):
        raise config.error("mlp_only_layers", "but must be a list of layers' numbers")
    config.taken["mlp_only_layers"] = sorted(listed)
    sparse = [count > 0 and layer not in listed and (layer + 1) % step == 0 for layer in range(len(sliding))]
    features: dict[str, Any] = {"qk_norm": True, **_attention_bias(config)}
    if any(sparse):
        if (chosen := config.size("num_experts_per_tok", 8)) > count:
            raise config.error("num_experts_per_tok", f"but there are only {count} experts")
        features["activation"] = ACTIVATIONS[config.choice("hidden_act", "silu", ("silu", "swish"))]
        features["experts"] = {
            "count": count,
            "chosen": chosen,
            "inner": config.size("moe_intermediate_size", 768),
            "normalize": config.flag("norm_topk_prob", False),
            "layers": sparse,
            "others": (others := [not each for each in sparse]),
            "is_dense": layer_condition(others),
            # transformers 5 holds them so in memory, and may save them so.
            "stacked": f"layers.{sparse.index(True)}.mlp.experts.gate_up_proj" in tensors,
        }
        if features["experts"]["stacked"]:
            features["caveat"] = (
                "joins all experts' gate and up matrices in one tensor, which the plan holds twice and never "
                "quantises; save it with save_original_format=True"
            )
    return _rotary_decoder(config, sliding, **features)


def _gemma2(config: Fields, tensors: Container[str]) -> Network:
    config.refuse(use_bidirectional_attention=False)
    usual = [layer % 2 == 0 for layer in range(_layers(config, "num_hidden_layers"))]
    caps = {"softcap": "attn_logit_softcapping", "final_softcap": "final_logit_softcapping"}
    return _rotary_decoder(
        config,
        _typed_layers(config, usual),
        gemma=True,
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        query_scalar=config.positive("query_pre_attn_scalar", 256),
        **{name: config.positive(key) for name, key in caps.items() if config.get(key) is not None},
        **_attention_bias(config),
    )


def _phi3(config: Fields, tensors: Container[str]) -> Network:
    return _rotary_decoder(config, _all_layers(config, config.get("sliding_window") is not None), fused=True)


def _gpt2(config: Fields, tensors: Container[str]) -> Network:
    _refuse_variants(config)
    hidden, heads, layers = (
        config.size("n_embd", 768),
        config.size("n_head", 12),
        _layers(config, "n_layer", 12),
    )
    places = config.size("n_positions", 1024)
    if hidden % heads:
        raise config.error("n_head", f"which does not divide the `n_embd` of {hidden}")
    config.refuse(hidden_size=hidden, num_attention_heads=heads, num_hidden_layers=layers)
    config.refuse(max_position_embeddings=places, sliding_window=None)
    longest = min(places, _LONGEST)
    values = {
        "vocabulary": config.size("vocab_size", 50257),
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "head_size": _head_size(config, "n_head", hidden // heads),
        "inner": config.size("n_inner", 4 * hidden),
        "activation": read_activation(config, "activation_function", "gelu_new"),
        "eps": config.number("layer_norm_epsilon", 1e-5),
        "places": places,
        "context": longest,
        "scaled": config.flag("scale_attn_weights", True),
        "scaled_by_layer": config.flag("scale_attn_by_inverse_layer_idx", False),
    }
    return Network(values, Packing(longest), Generating(longest))


def _reader(
    read: Callable[[Fields, Container[str]], Network], defaults: Mapping[str, Any]
) -> Callable[[Fields, str, Container[str]], Network]:
    """These defaults are for absent fields. Null has another meaning, such as no window."""

    def with_defaults(config: Fields, task: str, tensors: Container[str]) -> Network:
        config.data = {**defaults, **config.data}
        config.flag("tie_word_embeddings", False)
        return read(config, tensors)

    return with_defaults


def _family(title: str, classes: str, tokenizer: str, read: Any, defaults: Mapping[str, Any]) -> Family:
    heads = {"ForCausalLM": GENERATION}
    reader = _reader(read, defaults)
    return Family(title, "llama", reader, classes, heads, "model.", "embed_tokens.weight", tokenizer)


# By `model_type`.
DECODERS = {
    "llama": _family("Llama", "Llama", "PreTrained", _llama, _LLAMA),
    "mistral": _family("Mistral", "Mistral", "PreTrained", _mistral, _MISTRAL),
    "qwen2": _family("Qwen2", "Qwen2", "Qwen2", _qwen2, _QWEN),
    "qwen3": _family("Qwen3", "Qwen3", "Qwen2", _qwen3, _QWEN | {"head_dim": 128}),
    "qwen3_moe": _family("Qwen3-MoE", "Qwen3Moe", "Qwen2", _qwen3_moe, _QWEN3_MOE),
    "gemma2": _family("Gemma 2", "Gemma2", "Gemma", _gemma2, _GEMMA2),
    "phi3": _family("Phi-3", "Phi3", "PreTrained", _phi3, _PHI3),
    "gpt2": Family(
        "GPT-2",
        "gpt2",
        _reader(_gpt2, {"eos_token_id": 50256, "tie_word_embeddings": True}),
        "GPT2",
        {"LMHeadModel": GENERATION},
        prefix="transformer.",
        landmark="wte.weight",
        tokenizer="GPT2",
    ),
}
