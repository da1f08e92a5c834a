"""Seeded decoders that transformers writes, and comparisons of a plan's steps with its logits."""

import json
import string
from pathlib import Path

import numpy as np

from kimectl.tensorio.safetensors import read_tensors, write_tensors
from tests.host.quantized_samples import with_zero_points
from tests.model_folders import ERROR_RATIO, F32_ERROR, outputs_of, relative_error, write_json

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

# How many tokens each of three sequences takes in each step. They cross pages and windows.
PREFILL = (70, 1, 29)
CACHED = [(1, 1, 1), (0, 40, 33), (1, 1, 1), (1, 0, 1), (1, 1, 1)]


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


def quantized_decoder(folder, layout, family="Llama"):
    """Layer 0 is quantised, with one of its matrices reordered if the layout can be. Layer 1 is not.

    Returns transformers' model with the same values, and the names of the quantised matrices.
    """
    import torch

    model = seeded_decoder(folder, family)
    tensors = {
        name: each.astype(np.float16) for name, each in read_tensors(folder / "model.safetensors").items()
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
    write_tensors(folder / "model.safetensors", tensors)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return model, matrices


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


def stepped_logits(plan, ids, steps):
    """For each step of a loaded plan, the logits of all its tokens. `ids` has a row for each sequence."""
    shapes = {each.name: each.shape for each in plan.inputs}
    done, width = np.zeros(len(ids), int), -(-ids.shape[1] // 64)
    for counts in steps:
        places = [np.arange(start, start + count) for start, count in zip(done, counts, strict=True)]
        tokens, done = sum(counts), done + counts
        rows = max(tokens, len(ids))  # the further sequences are empty
        table = np.full((rows, shapes["page_table"][1]), -1, "i4")
        table[: len(ids), :width] = np.arange(len(ids) * width).reshape(width, -1).T[::-1]
        new = np.concatenate([own[each] for own, each in zip(ids, places, strict=True)])
        # The first token's id comes from the last slot.
        previous, carried = np.zeros(shapes["previous_ids"], "i8"), np.full(tokens, -1, "i4")
        previous[-1], carried[0], new[0] = new[0], len(previous) - 1, 0
        outputs = plan(
            input_ids=new,
            position_ids=np.concatenate(places),
            carried=carried,
            previous_ids=previous,
            ends=np.pad(np.cumsum(counts), (0, rows - len(ids)), "edge").astype("i4"),
            lengths=np.pad(done, (0, rows - len(ids))).astype("i4"),
            page_table=table,
            logit_rows=np.arange(rows, dtype="i4") % tokens,
            temperature=np.zeros(rows, "f4"),
            top_k=np.zeros(rows, "i4"),
            top_p=np.ones(rows, "f4"),
            seeds=np.zeros(rows, "i8"),
        )
        assert np.array_equal(outputs["next_ids"], outputs["logits"].argmax(-1))
        yield outputs["logits"][:tokens]


def assert_steps_accurate(plan, model, dtype="f32", device="cpu", ids=None, steps=(PREFILL, *CACHED)):
    """The first step's logits, and the cached steps' apart, are as close to f32 as they should be."""
    import torch

    ends = np.cumsum(steps, axis=0)
    if ids is None:
        ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(len(ends[-1]), ends.max()))
    found = list(stepped_logits(plan, ids, steps))

    def theirs(dtype, device):
        logits = outputs_of(model, {"input_ids": torch.tensor(ids)}, dtype, device)["logits"].float().cpu()
        spans = (zip(logits, end - counts, end, strict=True) for counts, end in zip(steps, ends, strict=True))
        return [np.concatenate([own[start:stop] for own, start, stop in each]) for each in spans]

    exact, peer = theirs("f32", "cpu"), None if dtype == "f32" else theirs(dtype, device)
    for name, part in (("prefill", slice(1)), ("cached steps", slice(1, None))):
        wanted = np.concatenate(exact[part])
        allowed = ERROR_RATIO * relative_error(np.concatenate(peer[part]), wanted) if peer else F32_ERROR
        error = relative_error(np.concatenate(found[part]), wanted)
        assert error <= allowed, f"{type(model).__name__}'s {name}: off by {error:.3g}, not {allowed:.3g}"
