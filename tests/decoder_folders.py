"""Seeded decoders that transformers writes, and comparisons of a plan's steps with its logits."""

import string
from pathlib import Path

from tests.model_folders import write_json

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
VOCABULARY, BOS, EOS = 320, 256, 257

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
_SIZES = _COMMON | {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
# By the start of the classes' names.
DECODERS = {
    "Llama": _SIZES | {"head_dim": 64},
    "Mistral": _SIZES | {"sliding_window": 24},
    "Qwen2": _SIZES | {"tie_word_embeddings": True},
    "Qwen3": _SIZES | {"head_dim": 128},
    "Qwen3Moe": _SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "Gemma2": _SIZES
    | {"head_dim": 64, "sliding_window": 24, "query_pre_attn_scalar": 48}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "Phi3": _SIZES | {"original_max_position_embeddings": 512},
    "GPT2": _COMMON | {"n_embd": 128, "n_head": 2, "n_layer": 2, "n_positions": 512},
}


def seeded_decoder(folder, family="Llama", seed=0, **config):
    """Saves a small f32 model, with a tokenizer of bytes and a chat template. Returns transformers' model."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    kind = getattr(transformers, "GPT2LMHeadModel" if family == "GPT2" else f"{family}ForCausalLM")
    # Only eager attention has soft-capping.
    model = kind(kind.config_class(**DECODERS[family] | config, attn_implementation="eager"))
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim == 1:
            tensor.copy_(0.1 * noise + (name.endswith("weight") and family != "Gemma2"))
        else:
            tensor.copy_(noise * tensor.shape[0 if ".c_" in name else -1] ** -0.5)
    model.save_pretrained(folder)
    add_byte_tokenizer(folder)
    return model.eval()


def add_byte_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    letters = string.ascii_letters + string.digits
    vocabulary = {piece: index for index, piece in enumerate(pieces + [f"Ġ{each}" for each in letters])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("Ġ", each) for each in letters]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    write_json(
        Path(folder, "tokenizer_config.json"),
        tokenizer_class="PreTrainedTokenizerFast",
        chat_template=CHAT_TEMPLATE,
        bos_token="<s>",
        **dict.fromkeys(("eos_token", "unk_token", "pad_token"), "</s>"),
    )


def assert_same_tokens(folder, texts):
    """Of a folder that has been read."""
    import tokenizers
    import transformers

    found = tokenizers.Tokenizer.from_str(folder.tokenizer.decode())
    wanted = transformers.AutoTokenizer.from_pretrained(folder.path)
    assert folder.card.generating.special_tokens == wanted.special_tokens_map
    for text in texts:
        ids = wanted.encode(text)
        assert found.encode(text).ids == ids
        for skip in (False, True):
            assert found.decode(ids, skip) == wanted.decode(ids, skip_special_tokens=skip)
